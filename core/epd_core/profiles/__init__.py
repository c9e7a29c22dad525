"""A profile times one model on one kind of GPU, with a predictor for each tensor-parallel size."""

import json
import math
from importlib import resources
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from epd_core.predictor import Predictor, TransferCost

VERSION = 1
DEFAULT_PROFILE = "h20-qwen3-30b"
# A load from the CPU tier. These are estimates for one GPU, well under the peak of PCIe 5.
HOST_LOAD_LATENCY_S, HOST_LOAD_BYTES_PER_S = 0.01, 20e9

Positive = Annotated[int, msgspec.Meta(gt=0)]


class ProfileError(ValueError):
    """A profile cannot be read, or lacks what was asked of it."""


class Profile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    version: int = VERSION
    name: str
    model: str
    gpu: str
    source: str
    measured: tuple[str, ...]
    estimated: tuple[str, ...]
    kv_bytes_per_token: Positive
    # This is left out of the file for 16-bit KV, so that earlier releases can read it.
    kv_cache_dtype: Literal["fp8"] | msgspec.UnsetType = msgspec.UNSET
    max_model_len: Positive
    max_num_seqs: Positive = 256
    max_num_batched_tokens: Positive = 8192
    predictors: Annotated[dict[Positive, Predictor], msgspec.Meta(min_length=1)]

    def predictor(self, tensor_parallel: int | None = None) -> Predictor:
        """Returns the predictor of that size, or the smallest one if no size is given."""
        size = min(self.predictors) if tensor_parallel is None else tensor_parallel
        if size not in self.predictors:
            sizes = ", ".join(map(str, sorted(self.predictors)))
            raise ProfileError(
                f"profile {self.name} has no tensor-parallel size {size}; it has {sizes}"
            )
        return self.predictors[size]

    def host_load(self, tensor_parallel: int, time_scale: float = 1.0) -> TransferCost:
        """Returns the cost of a load from the CPU tier. Each GPU reads its part at once."""
        per_token_s = self.kv_bytes_per_token / (HOST_LOAD_BYTES_PER_S * tensor_parallel)
        return TransferCost(HOST_LOAD_LATENCY_S * time_scale, per_token_s * time_scale)

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=2) + b"\n"


class _Versioned(msgspec.Struct):
    version: int


def decode_profile(text: str | bytes) -> Profile:
    try:
        # Python's JSON has NaN and Infinity. As text, they fail the check of their field's type.
        fields = json.loads(text, parse_constant=str, parse_float=_finite)
        version = msgspec.convert(fields, _Versioned).version
        if version == VERSION:
            return msgspec.convert(fields, Profile, str_keys=True)
    except json.JSONDecodeError as error:
        raise ProfileError(f"not a valid profile: {error.msg} (line {error.lineno})") from None
    except UnicodeDecodeError as error:
        raise ProfileError(f"not UTF-8 text: bad byte at offset {error.start}") from None
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise ProfileError(f"not a valid profile: {error}") from None
    raise ProfileError(f"profile version {version} is unknown; this build reads {VERSION}")


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"the number {text} is out of range")
    return value


def shipped_names() -> list[str]:
    files = (entry.name for entry in resources.files(__name__).iterdir())
    return sorted(name.removesuffix(".json") for name in files if name.endswith(".json"))


def shipped_profile(name: str) -> Profile:
    if name not in shipped_names():
        raise ProfileError(f"no profile is named {name!r}; shipped: {', '.join(shipped_names())}")
    return decode_profile(resources.files(__name__).joinpath(f"{name}.json").read_bytes())


def find_profile(name_or_path: str) -> Profile:
    """Returns the shipped profile of that name, or else reads the file at that path."""
    if name_or_path in shipped_names():
        return shipped_profile(name_or_path)
    path = Path(name_or_path)
    try:
        return decode_profile(path.read_bytes())
    except FileNotFoundError:
        raise ProfileError(
            f"profile {name_or_path!r} is neither a file nor one of: {', '.join(shipped_names())}"
        ) from None
    except OSError as error:
        raise ProfileError(f"cannot read {path}: {error.strerror}") from None
    except ProfileError as error:
        raise ProfileError(f"{path}: {error}") from None
