"""Works out how many bits a checkpoint spends on each weight, and on each value of KV."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from epd_lab.calibration.model.blocks import Module
from epd_lab.calibration.model.config import Config, ConfigError

# vLLM serves a 32-bit checkpoint in 16 bits too, unless --dtype says otherwise.
PLAIN_BITS = 16
# The first name that a method or an algorithm contains gives its bits, with those of its scales.
_NAMED_BITS = {
    "nvfp4": 4.5,
    "mxfp4": 4.25,
    "mxfp8": 8.25,
    "w4": 4.125,
    "int4": 4.125,
    "fp8": 8,
    "int8": 8,
}
_SKIP_KEYS = (
    *("ignore", "ignored_layers", "exclude_modules"),
    *("modules_to_not_convert", "llm_int8_skip_modules"),
)
_PARENTS = "mlp", "block_sparse_moe", "feed_forward", "ffn", "mixer"
# A block counts as quantized like its output projection, which has one of these names.
_OUTPUT_NAMES = {
    Module.ATTENTION: ["self_attn.o_proj", "attn.wo_b", "mixer.o_proj"],
    Module.RECURRENT: ["linear_attn.out_proj", "mixer.out_proj", "mamba.out_proj"],
    Module.MLP: [f"{parent}.down_proj" for parent in _PARENTS],
    Module.SHARED_EXPERTS: [
        f"{parent}.shared_expert{s}.down_proj" for parent in _PARENTS for s in ("", "s")
    ],
    Module.ROUTED_EXPERTS: [
        f"{parent}.experts.0.{name}" for parent in _PARENTS for name in ("down_proj", "w2")
    ],
}
_ROOT = re.compile(r"((language_model|model|backbone)\.)*")


class _Patterns:
    """A list of modules, each given by its name, by a glob, or by `re:` and an expression."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._names: set[str] = set()
        globs, self._expressions = [], []
        for pattern in patterns:
            if pattern.startswith("re:"):
                self._expressions.append(re.compile(pattern[3:]))
            elif "*" in (name := _ROOT.sub("", pattern, count=1)):
                globs.append(fnmatch.translate(name))
            else:
                self._names.add(name)
        self._glob = re.compile("|".join(globs) or "(?!)")

    def covers(self, name: str) -> bool:
        parts = name.split(".")
        for end in range(1, len(parts) + 1):
            if self._glob.match(".".join(parts[:end])):
                return True
            if any(".".join(parts[start:end]) in self._names for start in range(end)):
                return True
        roots = "", "model.", "model.language_model.", "language_model.model."
        return any(each.match(root + name) for each in self._expressions for root in roots)


class Quantization:
    def __init__(self, config: Config) -> None:
        fields = config.get("quantization_config", "compression_config") or {}
        self._names = dict(_OUTPUT_NAMES)
        if config.get("_mlp_beside_experts"):
            # There, a pattern for `mlp` does not cover the experts.
            self._names[Module.ROUTED_EXPERTS] = ["experts.0.down_proj", "moe.experts.0.down_proj"]
        self._fields = fields = {**fields, **fields.get("quantization", {})}
        self._skipped = _Patterns(name for key in _SKIP_KEYS for name in fields.get(key) or ())
        self._expert_bits = _NAMED_BITS["mxfp4"] if config.get("expert_dtype") == "fp4" else None
        named: dict[float, list[str]] = defaultdict(list)
        for name, layer in (fields.get("quantized_layers") or {}).items():
            named[_required_bits(layer.get("quant_algo"))].append(name)
        general = None
        for group in (fields.get("config_groups") or {}).values():
            if not (weights := group.get("weights")):
                continue
            bits = _grouped_bits(weights.get("num_bits"), weights)
            targets = group.get("targets") or ["Linear"]
            named[bits] += targets
            general = bits if "Linear" in targets else general
        self._named = [(bits, _Patterns(names)) for bits, names in named.items()]
        self._general = _general_bits(fields, general, bool(named)) if fields else PLAIN_BITS

    def bits(self, module: Module, layer: int) -> float:
        names = [f"layers.{layer}.{name}" for name in self._names[module]]
        if (bits := self._named_bits(names)) is not None:
            return bits
        if any(map(self._skipped.covers, names)):
            # A checkpoint that was in fp8 before its experts were converted stays so elsewhere.
            return self._general if self._is_mixed_fp8 else PLAIN_BITS
        return (module is Module.ROUTED_EXPERTS and self._expert_bits) or self._general

    @property
    def head_bits(self) -> float:
        return self._named_bits(["lm_head"]) or PLAIN_BITS

    @property
    def has_fp8_kv(self) -> bool:
        """Whether the checkpoint asks for fp8 KV, which vLLM's `auto` then follows."""
        scheme = self._fields.get("kv_cache_scheme") or self._fields.get("kv_cache_quant_algo")
        bits = scheme.get("num_bits") if isinstance(scheme, dict) else _bits_of(scheme)
        if scheme and bits != 8:
            raise ConfigError("its KV quantization is not understood; give --kv-cache-dtype")
        return bool(scheme)

    @property
    def _is_mixed_fp8(self) -> bool:
        return self._fields.get("quant_method") == "fp8" and "quantized_layers" in self._fields

    def _named_bits(self, names: list[str]) -> float | None:
        if any(map(self._skipped.covers, names)):
            return None
        return next((bits for bits, named in self._named if any(map(named.covers, names))), None)


def _general_bits(fields: Mapping[str, Any], of_groups: float | None, has_names: bool) -> float:
    """Returns the bits of the linear layers that no list names."""
    method, algorithm = fields.get("quant_method"), fields.get("quant_algo")
    if "quantized_layers" in fields:
        return _bits_of(method) or PLAIN_BITS
    if of_groups or has_names:
        return of_groups or PLAIN_BITS
    if bits := fields.get("bits") or fields.get("w_bit"):
        return _grouped_bits(bits, fields)
    if fields.get("load_in_4bit") or fields.get("load_in_8bit"):
        return 4.5 if fields.get("load_in_4bit") else 8
    return _required_bits(algorithm or method)


def _grouped_bits(bits: Any, scheme: Mapping[str, Any]) -> float:
    if not isinstance(bits, int | float) or not 0 < bits <= 32:
        raise ConfigError("the quantization's number of bits is not from 1 to 32")
    group = scheme.get("group_size") or 0
    scale_bits = 8 if scheme.get("type") == "float" else 16
    return bits + (scale_bits / group if group > 0 else 0)


def _bits_of(name: object) -> float | None:
    return next((bits for part, bits in _NAMED_BITS.items() if part in str(name).lower()), None)


def _required_bits(name: object) -> float:
    if (bits := _bits_of(name)) is None:
        raise ConfigError(f"the size of a weight under quantization {name!r} is not known")
    return bits
