"""Brings one model or adapter into the hub's cache, and links to it once it is whole."""

import errno
import json
import os
import time
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, get_token, snapshot_download
from huggingface_hub import try_to_load_from_cache as cached_file

from epd_operator.desired.model_files import Source
from epd_operator.reasons import Problem, Reason

HUB_TIMEOUT_S = 20
# vLLM does not load these formats from a folder, and they often double a repository's size.
UNUSED = ("*.onnx", "*.onnx_data", "onnx/*", "*.h5", "*.msgpack", "*.ot", "*.tflite")
OTHER_RUNTIMES = ("original/*", "metal/*", "openvino/*", "coreml/*")
OLDER_WEIGHTS = ("pytorch_model*.bin", "adapter_model.bin", "consolidated*.pth", "*.gguf")
# Mistral's repositories hold the same weights in both forms. The shards' index is always kept, so
# that it shows later which files were left out.
CONSOLIDATED = "consolidated*.safetensors"
SHARDS, SHARD_INDEX = "model-*.safetensors", "model.safetensors.index.json"
# Another cluster's Job may be writing a temporary file that has changed more lately than this.
ABANDONED_S = 120


class DownloadError(Exception):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.problem = Problem(reason, message)


def fetch(source: Source, link: Path, with_shards: bool = False) -> str:
    """Returns what was done. A link that exists is trusted, so that no network is needed."""
    if link.exists():
        if source.is_path or not (with_shards and _lacks_shards(link)):
            return f"{source.name} is on the volume."
        # Engines run from this commit, so the branch is not followed.
        source = replace(source, revision=link.resolve().name)
    if source.is_path:
        message = (
            f"The cache volume has no {source.name}. Correct {source.field}, or copy it there."
        )
        raise DownloadError(Reason.MODEL_NOT_FOUND, message)
    begun = link.with_name(f"{link.name}.partial")
    try:
        link.parent.mkdir(parents=True, exist_ok=True)
        folder = _snapshot(source, begun, with_shards)
        temporary = link.with_name(f"{link.name}.{os.urandom(4).hex()}")
        temporary.symlink_to(os.path.relpath(folder, link.parent))
        temporary.replace(link)
        begun.unlink(missing_ok=True)
    except Exception as error:  # The hub, its client and the volume each have their own kinds.
        raise _explained(source, error) from error
    return f"{source.name} is on the volume, at commit {folder.name}."


def _snapshot(source: Source, begun: Path, with_shards: bool) -> Path:
    try:
        info = HfApi().model_info(source.name, revision=source.revision, timeout=HUB_TIMEOUT_S)
    except Exception as error:
        earlier = None if _is_refusal(error) or begun.exists() else _put_there(source)
        if earlier and not (with_shards and _lacks_shards(earlier)):
            return earlier
        raise
    begun.touch()
    files = _wanted([sibling.rfilename for sibling in info.siblings or ()], with_shards)
    print(f"Downloading {len(files)} files of {source.name} at commit {info.sha}.", flush=True)
    _remove_abandoned_files(source)
    folder = snapshot_download(source.name, revision=info.sha, allow_patterns=files, max_workers=4)
    # With the hub gone, the client answers with whatever it has.
    if missing := [name for name in files if not Path(folder, name).exists()]:
        raise ConnectionError(f"{missing[0]} did not arrive")
    _remove_abandoned_files(source)
    return Path(folder)


def _wanted(names: list[str], with_shards: bool) -> list[str]:
    has_safetensors = any(name.endswith(".safetensors") for name in names)
    skipped: tuple[str, ...] = UNUSED + OTHER_RUNTIMES + (OLDER_WEIGHTS if has_safetensors else ())
    if not with_shards and SHARD_INDEX in names and any(fnmatch(n, CONSOLIDATED) for n in names):
        skipped += (SHARDS,)
    return [name for name in names if not any(fnmatch(name, pattern) for pattern in skipped)]


def _lacks_shards(folder: Path) -> bool:
    index = folder / SHARD_INDEX
    return any(folder.glob(CONSOLIDATED)) and index.exists() and not _has_all_of(index)


def _has_all_of(index: Path) -> bool:
    names = set(json.loads(index.read_text())["weight_map"].values())
    return all((index.parent / name).exists() for name in names)


def _put_there(source: Source) -> Path | None:
    """Returns a snapshot that `hf download` or an engine left, if it has all its weights."""
    for config in ("config.json", "adapter_config.json", "params.json"):
        if isinstance(found := cached_file(source.name, config, revision=source.revision), str):
            folder = Path(found).parent
            if indexes := list(folder.glob("*.index.json")):
                is_in_one_file = (folder / "consolidated.safetensors").exists()
                whole = is_in_one_file or any(map(_has_all_of, indexes))
            else:
                whole = any(file.suffix in (".safetensors", ".bin") for file in folder.iterdir())
            return folder if whole else None
    return None


def _remove_abandoned_files(source: Source) -> None:
    """The client never takes up a file that a killed process left, nor deletes it."""
    blobs = Path(constants.HF_HUB_CACHE, f"models--{source.name.replace('/', '--')}", "blobs")
    for file in blobs.glob("*.incomplete"):
        is_superseded = (blobs / file.name.partition(".")[0]).exists()
        if is_superseded or time.time() - file.stat().st_mtime > ABANDONED_S:
            file.unlink(missing_ok=True)


def _is_refusal(error: Exception) -> bool:
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 404)


def _explained(source: Source, error: Exception) -> DownloadError:
    name, field = source.name, source.field
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        message = (
            f"{name} is gated. Accept its terms on the hub, and put that account's token in the "
            "Secret that spec.model.tokenSecret names."
        )
        return DownloadError(Reason.MODEL_ACCESS_DENIED, message)
    if status in (401, 403) and get_token():
        message = f"The hub refuses the token for {name}. Correct spec.model.tokenSecret's Secret."
        return DownloadError(Reason.MODEL_ACCESS_DENIED, message)
    if isinstance(error, errors.RevisionNotFoundError):
        message = f"{name} has no revision {source.revision}. Correct {field}.revision."
        return DownloadError(Reason.MODEL_NOT_FOUND, message)
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        message = (
            f"The hub has no {name}, or it is private. Correct {field}, or give "
            "spec.model.tokenSecret a token that can read it."
        )
        return DownloadError(Reason.MODEL_NOT_FOUND, message)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DownloadError(Reason.DOWNLOAD_FAILED, f"{name} does not fit. Enlarge the volume.")
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        message = (
            f"The cache volume cannot be written ({error.strerror}). Make it writable for the "
            "engines' user, or give the model's path on it."
        )
        return DownloadError(Reason.DOWNLOAD_FAILED, message)
    message = (
        f"{name} could not be downloaded ({type(error).__name__}). It is tried again; check the "
        "network, or set HF_ENDPOINT or HTTPS_PROXY in spec.engine.podTemplate."
    )
    return DownloadError(Reason.DOWNLOAD_FAILED, message)
