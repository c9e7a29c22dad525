"""Holds what the resource's models share: naming, shared field types and CEL rules."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from epd_core.durations import parse_duration


class Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        extra="forbid",
        frozen=True,
    )


class Metadata(Model):
    model_config = ConfigDict(extra="ignore")

    name: str
    namespace: str = "default"
    uid: str = ""
    generation: int = 0
    annotations: dict[str, str] = Field(default_factory=dict)


def rules(*checks: tuple[str, str], added: Sequence[tuple[str, ...]] = ()) -> dict[str, Any]:
    """Returns schema entries for (CEL expression, message) pairs, which the API server enforces.

    An object may have been stored before an `added` rule existed, and some API servers would then
    refuse even a write of its status. So such a rule applies only when what it judges changes:
    the fields that are named after its message, or with none the whole value.
    """
    entries: list[dict[str, Any]] = [{"rule": rule, "message": text} for rule, text in checks]
    for rule, text, *fields in added:
        unchanged = " && ".join(map(_unchanged, fields)) or "oldSelf.value() == self"
        spared = f"oldSelf.hasValue() && {unchanged} || ({rule})"
        entries.append({"rule": spared, "message": text, "optionalOldSelf": True})
    return {"x-kubernetes-validations": entries}


def _unchanged(field: str) -> str:
    # The API server cannot price a comparison of two optional values, and refuses it.
    old, new = f"oldSelf.value().{field}", f"self.{field}"
    return f"(has({new}) ? has({old}) && {old} == {new} : !has({old}))"


def keyed_by(*keys: str) -> dict[str, Any]:
    """Returns schema entries for a list whose items are unique by these keys, and merge by them."""
    return {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": list(keys)}


def spelled(pattern: str, advice: str, max_length: int | None = None) -> Any:
    """Returns a field that matches the pattern. Without advice, a refusal would only quote that."""
    rule = rules((f"self.matches(r'{pattern}')", advice))
    return Field(pattern=pattern, max_length=max_length, json_schema_extra=rule)


DNS_LABEL = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"

_DURATION = r"^[1-9][0-9]{0,5}[hms]([0-9]{1,2}[ms]){0,2}$"
_LATENCY = r"^([1-9][0-9]{0,5}(\.[0-9]+)?|0\.[0-9]*[1-9][0-9]*)m?s$"
_LATENCY_OR_ZERO = r"^(0|[1-9][0-9]{0,5})(\.[0-9]+)?m?s$"
Duration = Annotated[str, spelled(_DURATION, "write a time above 0 as 90s, 10m or 1h30m", 32)]
Latency = Annotated[str, spelled(_LATENCY, "write a time above 0 as 25ms or 1.5s")]
LatencyOrZero = Annotated[str, spelled(_LATENCY_OR_ZERO, "write a time as 0s, 25ms or 1.5s")]
# A leading dash would be read as a flag.
Word = Annotated[str, Field(pattern=r"^[^-\s]\S*$", max_length=512)]
ObjectName = Annotated[str, Field(pattern=r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$", max_length=253)]
ResourceName = Annotated[str, Field(pattern=r"^[-.a-z0-9]+/[-._A-Za-z0-9]+$", max_length=253)]
FreeForm = dict[str, Any]


class SecretKey(Model):
    name: ObjectName
    """The name of a Secret in the cluster's namespace."""
    key: Annotated[str, Field(pattern=r"^[-._a-zA-Z0-9]+$", max_length=253)]
    """The key within that Secret."""


def seconds(duration: Duration) -> int:
    return round(parse_duration(duration))
