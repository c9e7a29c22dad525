"""The two headers by which an endpoint's router tells a cluster's whose request it passes on."""

from functools import lru_cache

import msgspec

from epd_core.tenants import MAX_TENANTS, Terms
from epd_proxy.errors import HttpError

KEY_HEADER, TENANT_HEADER = b"x-epd-forward-key", b"x-epd-tenant"
_ISOLATE = "isolate-cache"


def tenant_value(terms: Terms) -> bytes:
    """Limits stay behind, since they hold where the key is checked."""
    value = f"{terms.name};weight={terms.weight:g};priority={terms.priority}"
    return (f"{value};{_ISOLATE}" if terms.isolate_cache else value).encode()


@lru_cache(maxsize=2 * MAX_TENANTS)
def read_tenant(value: bytes) -> Terms:
    """A parameter that a later release adds is skipped."""
    name, *parameters = (part.strip() for part in value.decode("latin-1").split(";"))
    given = dict(each.partition("=")[::2] for each in parameters)
    fields: dict[str, object] = {key: given[key] for key in given.keys() & {"weight", "priority"}}
    fields |= {"name": name, "isolateCache": _ISOLATE in given}
    try:
        return msgspec.convert(fields, Terms, strict=False)
    except msgspec.ValidationError as error:
        raise HttpError(400, f"The {TENANT_HEADER.decode()} header is wrong: {error}.") from None
