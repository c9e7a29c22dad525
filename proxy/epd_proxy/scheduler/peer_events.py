"""What routers tell each other of their requests.

An engine's metrics cannot show that another router has just sent it a prefill of twenty seconds.
The fields are a wire format: routers of two releases run side by side during an upgrade.
"""

from typing import Annotated

from msgspec import Meta, Struct

# An event with any other number is skipped as it is decoded.
Tokens = Annotated[int, Meta(ge=0, lt=2**31)]


class Started(Struct, tag="started", omit_defaults=True):
    flight: int
    # These are `Engine.name`s.
    prefill: str
    decode: str
    prompt_tokens: Tokens
    prefill_cached_tokens: Tokens
    decode_cached_tokens: Tokens
    prefill_host_tokens: Tokens = 0


class Prefilled(Struct, tag="prefilled", omit_defaults=True):
    flight: int
    # These are set if another engine decodes than `Started` said.
    decode: str = ""
    decode_cached_tokens: Tokens = 0


class FirstToken(Struct, tag="first-token"):
    flight: int
    seen: bool


class Finished(Struct, tag="finished"):
    flight: int
    output_tokens: Tokens | None


PeerEvent = Started | Prefilled | FirstToken | Finished
