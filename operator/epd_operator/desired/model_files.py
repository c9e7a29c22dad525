"""Says where the model and its adapters come from, and where engines find them."""

from dataclasses import dataclass
from pathlib import PurePosixPath

from epd_core.resource import Spec
from epd_core.resource.base import SecretKey
from epd_operator.manifest import Manifest

MAIN = "main"
CACHE_PATH = "/models"
CACHE_VOLUME = "models"
HUB_HOME = f"{CACHE_PATH}/huggingface"
# A link appears here once a download is whole. It also pins a branch to the commit it was at.
LINKS = f"{CACHE_PATH}/elasticpd"
# vLLM reads these straight into GPU memory with its streamer, so nothing is downloaded.
STREAMED = ("s3://", "gs://", "az://")
# This tells the download to keep the hub's shards beside Mistral's consolidated weights.
WITH_SHARDS = "--with-shards"


@dataclass(frozen=True)
class Source:
    field: str
    name: str
    """A hub id, an absolute path, or an object store's URI."""
    revision: str | None

    @property
    def is_path(self) -> bool:
        return self.name.startswith("/")

    @property
    def is_on_hub(self) -> bool:
        return not (self.is_path or self.name.lower().startswith(STREAMED))

    @property
    def cached_path(self) -> str:
        if not self.is_on_hub:
            return self.name
        return f"{LINKS}/{f'{self.name}@{self.revision or MAIN}'.replace('/', '--')}"

    @property
    def belongs_on_volume(self) -> bool:
        return PurePosixPath(self.cached_path).is_relative_to(CACHE_PATH)

    def location(self, spec: Spec) -> str:
        """Returns what vLLM is told to load."""
        return self.cached_path if spec.model.cache else self.name


def model_source(spec: Spec) -> Source:
    return Source("spec.model", spec.model.name, spec.model.revision)


def adapter_sources(spec: Spec) -> dict[str, Source]:
    return {
        adapter.name: Source(f"spec.model.adapters[{index}]", adapter.source, adapter.revision)
        for index, adapter in enumerate(spec.model.adapters)
    }


def token_variable(secret: SecretKey) -> Manifest:
    return {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": secret.model_dump()}}
