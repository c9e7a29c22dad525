"""What a tenant may have, and the file that lists tenants for the router and the lab."""

import re
from collections import Counter
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from epd_core.plain_yaml import YamlError, convert, load

MAX_TENANTS = 1000
MAX_WEIGHT = MAX_PRIORITY = 1000
MAX_LIMIT = 2_000_000_000
MAX_FILE_BYTES = 1 << 20
# The keys of `--api-key-file` belong to this tenant, where there are tenants.
DEFAULT = "default"
# A router's pod has the key here by which a namespace's clusters know its endpoints.
POD_FORWARD_KEY_FILE = "/etc/elasticpd/forward/key"

_NAME = re.compile(r"[A-Za-z0-9][-._A-Za-z0-9]{0,62}")
_Limit = Annotated[int, Meta(ge=1, le=MAX_LIMIT)]
_LIMIT_RULE = f"a whole number from 1 to {MAX_LIMIT}, in digits alone"
_RULES = {
    "tenants": "a list, in which each tenant begins with `- name:`",
    "version": "1",
    "name": "text",
    "weight": f"a number from {1 / MAX_WEIGHT} to {MAX_WEIGHT}",
    "priority": f"a whole number from -{MAX_PRIORITY} to {MAX_PRIORITY}",
    "tokensPerMinute": _LIMIT_RULE,
    "maxConcurrent": _LIMIT_RULE,
    "isolateCache": "true or false",
    "keys": "a list, as in [KEY1, KEY2]",
    "keyFile": "one path",
}


class TenantsError(ValueError):
    """The message never holds a key."""


class Terms(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    name: str
    weight: Annotated[float, Meta(ge=1 / MAX_WEIGHT, le=MAX_WEIGHT)] = 1.0
    # This is the tenant's class. Lower goes first, as in vLLM.
    priority: Annotated[int, Meta(ge=-MAX_PRIORITY, le=MAX_PRIORITY)] = 0
    tokens_per_minute: _Limit | None = None
    max_concurrent: _Limit | None = None
    isolate_cache: bool = False

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise ValueError("a name is 1 to 63 letters, digits, dots, dashes and underscores")


class Listed(Terms, frozen=True):
    keys: tuple[str, ...] = ()
    key_file: str | None = None

    @property
    def terms(self) -> Terms:
        return Terms(*msgspec.structs.astuple(self)[: len(Terms.__struct_fields__)])


class _File(msgspec.Struct, forbid_unknown_fields=True):
    tenants: list[dict[str, Any]]
    version: Annotated[int, Meta(ge=1, le=1)] = 1


def parse_tenants(content: bytes) -> list[Listed]:
    if len(content) > MAX_FILE_BYTES:
        raise TenantsError(f"it is over {MAX_FILE_BYTES} bytes")
    try:
        file = convert(load(content, "tenant"), _File, _RULES)
    except YamlError as error:
        raise TenantsError(str(error)) from None
    if len(file.tenants) > MAX_TENANTS:
        raise TenantsError(f"it lists over {MAX_TENANTS} tenants")
    listed = [_tenant(number, given) for number, given in enumerate(file.tenants, 1)]
    for name, times in Counter(each.name for each in listed).items():
        if times > 1:
            raise TenantsError(f"it lists the tenant {name} twice")
    return listed


def _tenant(number: int, given: dict[str, Any]) -> Listed:
    fields = {name: value for name, value in given.items() if value is not None}
    try:
        return convert(fields, Listed, _RULES)
    except YamlError as error:
        name = fields.get("name")
        who = name if isinstance(name, str) and _NAME.fullmatch(name) else f"number {number}"
        raise TenantsError(f"tenant {who}: {error}") from None
