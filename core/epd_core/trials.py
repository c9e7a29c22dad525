"""What `epd-lab verify` asks of a router's `POST /trial`, and what it is told.

The router makes up the prompts and measures. The lab judges. No reply holds an engine's own words
about an error, since the report is meant to be shared.
"""

from typing import Annotated

from msgspec import Meta, Struct, field

PATH = "/trial"
MAX_WORDS = 4000
LEG_TIMEOUT_S = 60.0

_Seed = Annotated[int, Meta(ge=0, le=2**62)]


class Generate(Struct, tag="generate/1"):
    """Asks for greedy text from one engine, or through a hand-off if there is a `prefill`."""

    engine: str
    # Equal seeds give equal prompts, and only equal salts share a cache.
    seed: _Seed
    salt: _Seed
    words: Annotated[int, Meta(ge=1, le=MAX_WORDS)]
    max_tokens: Annotated[int, Meta(ge=1, le=64)] = 1
    prefill: str | None = None
    # From this word on, the prompt differs from the others of its seed.
    fork_at: Annotated[int, Meta(ge=0)] | None = None


class Tokenize(Struct, tag="tokenize/1"):
    engine: str


class Resume(Struct, tag="resume/1"):
    """Cuts a stream of `source` in half, and continues it on `engine`."""

    engine: str
    source: str


Trial = Generate | Tokenize | Resume


class Counters(Struct):
    """These are sums since the engines' start, and so they include other requests."""

    transfers: float = 0
    transfer_bytes: float = 0
    transfer_s: float = 0
    failed_transfers: float = 0
    # These two are None if the engine does not count them.
    pulled_tokens: float | None = None
    host_tokens: float | None = None


class Generated(Struct, kw_only=True):
    text: str = ""
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    # The router expected these before it sent the prompt. None means that it could only estimate.
    predicted_cached_tokens: int | None = None
    predicted_host_tokens: int = 0
    # The first is the prefill leg's time, if there is one, and the second the last leg's.
    prefill_s: float = 0
    duration_s: float = 0
    # The profile gives the request this long, before any correction.
    profile_s: float | None = None
    profile_is_named: bool = False
    counters: Counters = field(default_factory=Counters)


class Tokenized(Struct):
    # Engines that tokenize alike have equal digests.
    digest: str
    max_model_len: int | None
    # These kinds of prompt get other tokens from the router. None means that it has no tokenizer.
    differing: list[str] | None


class Resumed(Struct):
    # This is "overlap", "abut", "replay", "disabled" or "none".
    method: str
    # This says why the method before it did not work.
    why: str = ""


class Failure(Struct):
    """It comes with the status 502. `why` continues a sentence whose subject is the engine."""

    engine: str
    why: str
    status: int | None = None
