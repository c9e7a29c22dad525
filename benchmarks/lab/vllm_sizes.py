"""Prints, for each config.json, the bytes of cache that vLLM's layers ask for.

It runs under vLLM's Python. Each model is built on PyTorch's meta device, so no weight is
allocated and no engine starts.
"""

import json
import sys
import tempfile
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

import torch
from transformers.utils import is_torchvision_available
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    init_distributed_environment,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import ModelRegistry
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.kv_cache_interface import AttentionSpec


def sizes(config: dict, folder: Path) -> dict[str, float]:
    # Quantized layers need GPU kernels, and remote code is not at hand.
    for part in (config, config.get("text_config", {})):
        part.pop("quantization_config", None)
        part.pop("auto_map", None)
    # vLLM would otherwise inspect each class in a process of its own, which is slow.
    name = config["architectures"][0]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    (folder / "config.json").write_text(json.dumps(config))
    settings = EngineArgs(
        model=str(folder),
        dtype="bfloat16",
        skip_tokenizer_init=True,
        language_model_only=True,
        enforce_eager=True,
        enable_prefix_caching=False,
        max_model_len=4096,
    ).create_engine_config()
    with set_current_vllm_config(settings), set_default_torch_dtype(torch.bfloat16):
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        destroy_model_parallel()
        ensure_model_parallel_initialized(1, 1)
        with torch.device("meta"):
            initialize_model(settings)
        found = {"full": 0.0, "windowed": 0.0, "state": 0.0}
        for layer in settings.compilation_config.static_forward_context.values():
            if not hasattr(layer, "get_kv_cache_config"):
                continue
            if not (cache := layer.get_kv_cache_config(settings)):
                continue
            spec = cache.spec
            if isinstance(spec, AttentionSpec):
                kind = "full" if "FullAttention" in repr(cache) else "windowed"
                found[kind] += spec.unpadded_page_size_bytes / spec.block_size
            else:
                found["state"] += spec.real_page_size_bytes
    return found


def allow_image_modules() -> None:
    """Multimodal models import torchvision, which the CPU install lacks. No image is read here."""
    if not is_torchvision_available():
        for part in (
            "",
            ".io",
            ".transforms",
            ".transforms.functional",
            ".transforms.v2",
            ".transforms.v2.functional",
        ):
            name = f"torchvision{part}"
            sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None))


def main() -> None:
    allow_image_modules()
    with tempfile.TemporaryDirectory() as scratch:
        for number, path in enumerate(map(Path, sys.argv[1:])):
            folder = Path(scratch, str(number))
            folder.mkdir()
            try:
                result: dict = sizes(json.loads(path.read_text()), folder)
            except Exception as error:
                result = {"error": f"{type(error).__name__}: {error}"[:300]}
            print(json.dumps({"config": path.name, **result}), flush=True)


if __name__ == "__main__":
    main()
