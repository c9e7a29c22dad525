"""The ids of stored responses, which say where a response is and whose.

vLLM keeps a response in the memory of the engine that gave it, under the body's `request_id`. The
router chooses that id, so every router can find the engine without remembering anything. The id
needs no signature: an engine knows a response only by the whole of it, so one whose owner has been
altered names nothing.
"""

import hashlib
import re
import secrets

from epd_core import tenants

FIELD = "request_id"
_PREFIX = "resp_v1"
_OURS = re.compile(rf"{_PREFIX}(?P<random>\w{{24}})(?P<engine>\w{{12}})(?P<owner>\w{{16}})")


def new_id(engine_uid: str, tenant: str | None) -> str:
    random = secrets.token_hex(12)
    return f"{_PREFIX}{random}{engine_tag(engine_uid)}{_owner_tag(random, tenant)}"


def with_id(body: bytes, response_id: str) -> bytes:
    """Adds the id to an encoded object that has none."""
    comma = "," if len(body) > len(b"{}") else ""
    return f'{{"{FIELD}":"{response_id}"{comma}'.encode() + memoryview(body)[1:]


def engine_tag(engine_uid: str) -> str:
    return hashlib.blake2b(engine_uid.encode(), digest_size=6).hexdigest()


def engine_tag_in(response_id: str) -> str | None:
    """Returns None for an id that a client or an engine chose."""
    parts = _OURS.fullmatch(response_id)
    return parts["engine"] if parts else None


def belongs_to(response_id: str, tenant: str | None) -> bool:
    """An id that names no owner is open to the clients that belong to no named tenant."""
    if parts := _OURS.fullmatch(response_id):
        return parts["owner"] == _owner_tag(parts["random"], tenant)
    return tenant in (None, tenants.DEFAULT)


def may_choose(response_id: object, tenant: str | None) -> bool:
    """A client that could choose any id could replace another tenant's response."""
    is_plain = isinstance(response_id, str) and not response_id.startswith(_PREFIX)
    return is_plain and tenant in (None, tenants.DEFAULT)


def _owner_tag(random: str, tenant: str | None) -> str:
    return hashlib.blake2b(
        f"{random}{tenant or tenants.DEFAULT}".encode(), digest_size=8
    ).hexdigest()
