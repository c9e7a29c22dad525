"""Decides which pools may hand off to each other, and gives each such set one key.

Running pods carry their key, so the way that a key is computed never changes. What must agree for
a hand-off is decided apart from that, and changes a key only where the two disagree.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from epd_core import vllm_flags
from epd_core.resource import Spec
from epd_core.roles import Connector, Role
from epd_operator.desired.names import digest
from epd_operator.manifest import Manifest, named

# Both sides of a hand-off must agree on these, or vLLM refuses it or garbles the text.
PLAIN_FLAGS = ("dtype", "kv-cache-dtype", "block-size", "quantization")
HYBRID_MANAGER = "disable-hybrid-kv-cache-manager"
KEYED_FLAGS = (
    *PLAIN_FLAGS,
    HYBRID_MANAGER,
    "attention-backend",
    "attention-config",
    "speculative-config",
    "hf-overrides",
)
KEYED_VARIABLES = ("VLLM_ATTENTION_BACKEND", "VLLM_KV_CACHE_LAYOUT")
KEYED_CONFIG = ("backends", "mooncake_protocol")
# These change the weights, or what the tokens of a stream mean.
WEIGHT_FLAGS = (
    *("dtype", "quantization", "hf-overrides", "revision", "code-revision", "load-format"),
    *("tokenizer", "tokenizer-revision", "chat-template", "lora-modules"),
    *("reasoning-parser", "tool-call-parser"),
)
CONV_LAYOUT = "VLLM_SSM_CONV_STATE_LAYOUT"

# These follow nixl/metadata.py and docs/features/nixl_connector_compatibility.md in vLLM 0.35.0.
ATTENTION_KEYS = ("backend", "backend_per_kind", "indexer_kv_dtype", "hisparse_config")
RECURRENT_FLAGS = ("mamba-cache-dtype", "mamba-ssm-cache-dtype")
DRAFT_KEYS = ("method", "model", "revision", "code_revision", "kv_cache_dtype")
DRAFTS_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix")


@dataclass(frozen=True)
class Side:
    """What a pool brings to a hand-off."""

    role: Role
    connector: Connector
    args: Sequence[str]
    engine: Manifest
    """What the user's templates say of the engine's container."""
    parallel_sizes: tuple[int, ...]
    """Its tensor and decode context parallelism."""


def pairing_keys(spec: Spec, sides: Sequence[Side]) -> list[str]:
    """Returns each side's key. Pools that can hand off take the key of the first of them."""
    sets: dict[str, list[Side]] = {}
    keys = []
    for side in sides:
        fitting = (k for k, others in sets.items() if all(_pair(spec, side, o) for o in others))
        key = next(fitting, None)
        if key is None:
            key = _own_key(spec, side)
            while key in sets:
                key = digest([key, kv_format(spec, side), side.parallel_sizes])
        sets.setdefault(key, []).append(side)
        keys.append(key)
    return keys


def weights_key(spec: Spec, args: Sequence[str]) -> str:
    """Unlike the pairing key, it stays the same across a new image or another KV layout."""
    flags = [flag for flag in vllm_flags.split(args)[1] if flag.name in WEIGHT_FLAGS]
    stated = {".".join([f.name, *f.keys]): f.text for f in flags if f.text != "auto"}
    return digest([spec.model.name, spec.model.revision, adapter_identities(spec), stated])


def adapter_identities(spec: Spec) -> list[list[str]]:
    return sorted([a.name, a.source, a.revision or ""] for a in spec.model.adapters)


def _pair(spec: Spec, one: Side, other: Side) -> bool:
    return kv_format(spec, one) == kv_format(spec, other) and sizes_fit(one, other)


def sizes_fit(one: Side, other: Side) -> bool:
    never_meet = one.role is other.role and one.role is not Role.COMBINED
    if never_meet or one.connector is not Connector.NIXL:
        return True
    sizes = zip(one.parallel_sizes, other.parallel_sizes, strict=True)
    return all(max(both) % min(both) == 0 for both in sizes)


def kv_format(spec: Spec, side: Side) -> str:
    """Hashes the settings of a pool that must be equal on the other side of a hand-off."""
    flags = vllm_flags.split(side.args)[1]
    values = {flag.name: flag.text for flag in flags}
    attention = vllm_flags.json_object(flags, "attention-config")
    attention = {"backend": values.get("attention-backend")} | attention
    draft = {"method": values.get("spec-method"), "model": values.get("spec-model")}
    draft |= vllm_flags.json_object(flags, "speculative-config")
    has_kv = draft["method"] not in DRAFTS_WITHOUT_KV and draft["model"] not in DRAFTS_WITHOUT_KV
    layout = {"name": CONV_LAYOUT, "value": "DS" if side.connector is Connector.NIXL else "SD"}
    settings = {
        "image": side.engine.get("image", spec.engine.image),
        "connector": side.connector,
        "flags": _stated(values, (*PLAIN_FLAGS, *RECURRENT_FLAGS)),
        "overrides": vllm_flags.json_object(flags, "hf-overrides"),
        "hybridManager": not vllm_flags.is_on(flags, HYBRID_MANAGER),
        "attention": _stated(attention, ATTENTION_KEYS),
        "draft": _stated(draft, DRAFT_KEYS) if has_kv else {},
        "env": [named(side.engine.get("env"), name) for name in KEYED_VARIABLES],
        "convLayout": named(side.engine.get("env"), CONV_LAYOUT) or layout,
    }
    return digest(settings)


def draft_tokens(side: Side) -> str:
    """A recurrent layer's state grows with this, and NIXL's handshake does not compare it."""
    flags = vllm_flags.split(side.args)[1]
    stated = vllm_flags.json_object(flags, "speculative-config").get("num_speculative_tokens")
    return str(stated or {flag.name: flag.text for flag in flags}.get("spec-tokens", ""))


def _stated(values: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: values[key] for key in keys if values.get(key) not in (None, "auto")}


def _own_key(spec: Spec, side: Side) -> str:
    """Changing these inputs would keep a running engine from pairing with a new one."""
    flags = {
        ".".join([flag.name, *flag.keys]).replace("_", "-"): flag.text
        for flag in vllm_flags.split(side.args)[1]
        if flag.name in KEYED_FLAGS and flag.spelled not in ("-sc", "-ac")
    }
    inputs = {
        "image": side.engine.get("image", spec.engine.image),
        "model": [spec.model.name, spec.model.revision, *adapter_identities(spec)],
        "connector": side.connector,
        "flags": {name: value for name, value in flags.items() if value != "auto"},
        "env": [named(side.engine.get("env"), name) for name in KEYED_VARIABLES],
    }
    return digest(inputs | _stated(spec.kv_transfer.config, KEYED_CONFIG))
