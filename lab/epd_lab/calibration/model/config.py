"""Reads the settings of a config.json, and remembers which of them nobody asked for."""

import re
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from epd_lab.calibration.model.families import FAMILIES

# A multimodal model keeps its language model's settings under one of these keys.
_TEXT_KEYS = ("thinker_config", "text_config", "llm_config", "language_config")
_SIZE_KEY = re.compile(
    r"expert|moe|mamba|ssm_|linear_|_rank$|window|sparse|compress|kv_|head|hidden_size|intermediate"
    r"|layer.*(type|pattern|idx|indices|ids|config)|_layers$|(attn|attention|ffn)_(config|other)"
)
# These set how a model is trained, scaled or routed, or describe a draft model that is not loaded.
_OTHER_KEY = re.compile(
    r"^_|loss|coef|norm|bias|drop|eps|_act|dtype|scal|multiplier|rout(er|ing)|rope|mtp|nextn|init"
    r"|expert_group|kernels|overlap|chunk_size|time_step|hash_layers|capacity|(num|max)_window_layers"
    r"|vision|image|img_|projector|activation|ratio$"
)


class ConfigError(ValueError):
    """A config.json lacks a size, or describes a shape that cannot be sized."""


class Config:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = _flattened(fields)
        name = str(self._fields.get("model_type") or "")
        self.family = name.removesuffix("_text")
        self._defaults = FAMILIES.get(self.family, {})
        self._read: set[str] = set()

    def get(self, *names: str) -> Any:
        """Returns the value under the first of these spellings that has one, or else None."""
        self._read.update(names)
        sources = self._fields, self._defaults
        return next((s[name] for s in sources for name in names if s.get(name) is not None), None)

    def size(self, *names: str, default: int | None = None) -> int:
        """Returns a whole number. As in many configurations, zero stands for a missing value."""
        self._read.update(names)
        sources = self._fields, self._defaults
        value = next((s[name] for s in sources for name in names if s.get(name)), default)
        return whole(names[0], value)

    def sequence(self, *names: str) -> list[Any] | None:
        value = self.get(*names)
        if value is not None and not isinstance(value, list | str):
            raise ConfigError(f"{names[0]} is not a list")
        return None if value is None else list(value)

    def per_layer(self, *names: str) -> list[Any] | None:
        """Returns a list with an entry for each layer. A draft model's entries are left out."""
        if not (values := self.sequence(*names)):
            return None
        if len(values) < self.layers:
            name = next(name for name in names if self._fields.get(name))
            raise ConfigError(f"{name} has {len(values)} entries for {self.layers} layers")
        return values[: self.layers]

    def section(self, name: str) -> "Config":
        fields = self.get(name) or {}
        if not isinstance(fields, dict):
            raise ConfigError(f"{name} is not an object")
        return Config(fields)

    def of_layer(self, layer: int) -> "Config":
        """Returns the settings with those laid over them that only this layer has."""
        if not (own := self._layer_fields().get(layer)):
            return self
        config = Config(self._fields | own)
        config._read = self._read
        return config

    def _layer_fields(self) -> dict[int, dict[str, Any]]:
        return {int(layer): own for layer, own in (self.get("per_layer_config") or {}).items()}

    @property
    def layers(self) -> int:
        listed = self.sequence("layers_block_type", "hybrid_override_pattern")
        return self.size(
            "num_hidden_layers", "n_layer", "num_layers", default=len(listed) if listed else None
        )

    @property
    def hidden(self) -> int:
        return self.size("hidden_size", "n_embd", "n_embed")

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads", "n_head")

    def doubts(self) -> list[str]:
        """Returns the reasons to distrust the sizes. Call it after they have all been read."""
        doubts = []
        if self.family not in FAMILIES:
            subject = repr(self.family[:40]) if self.family else "a model with no model_type"
            doubts.append(
                f"the sizes of {subject} have not been checked, so compare the parameter count "
                "with the published one, and the KV pool with vLLM's log"
            )
        fields = ChainMap(self._fields, *self._layer_fields().values())
        unread = [
            name[:40]
            for name, value in fields.items()
            if value and name not in self._read
            if _SIZE_KEY.search(name) and not _OTHER_KEY.search(name)
        ]
        if unread:
            doubts.append(
                f"the sizes may be wrong: these settings are not understood: {', '.join(unread)}"
            )
        return doubts


def whole(name: str, value: object) -> int:
    if type(value) is not int or not 0 <= value < 2**31:
        raise ConfigError(f"{name} is missing, or is not a whole number")
    return value


def _flattened(fields: Mapping[str, Any]) -> dict[str, Any]:
    flat = dict(fields)
    for key in _TEXT_KEYS:
        if inner := flat.pop(key, None):
            if not isinstance(inner, dict):
                raise ConfigError(f"{key} is not an object")
            flat |= {name: value for name, value in inner.items() if value is not None}
    return flat
