"""Answers `/v1/models/{id}` from a list of models, since vLLM has no such route."""

import contextlib
from typing import Any

import msgspec

from epd_proxy.errors import HttpError


class _Listing(msgspec.Struct):
    data: list[dict[str, Any]]


def card_of(listing: bytes, name: str) -> bytes:
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
        for card in msgspec.json.decode(listing, type=_Listing).data:
            if card.get("id") == name:
                return msgspec.json.encode(card)
    raise HttpError(404, f"The model `{name[:256]}` does not exist.")
