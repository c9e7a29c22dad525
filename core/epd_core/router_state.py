"""A router's /state: the router encodes these types, and the operator decodes them.

The two may be of different releases. Unknown fields are skipped, and words such as a role are
plain strings, so a newer router can add either. A field has a default if an older router may lack
it. Those that decide a drain have none, since a missing count must not be read as an idle engine.
"""

from msgspec import Struct, field

VERSION = 1


class EngineState(Struct, kw_only=True):
    # The pod's UID and its restart count, as `uid:restarts`.
    id: str
    name: str = ""
    pod: str | None = None
    uid: str = ""
    url: str | None = None
    role: str = ""
    duty: str | None = None
    kv_role: str | None = None
    pairing_key: str = ""
    routable: bool
    why_unroutable: str | None = None
    draining: bool
    # These two are this router's share. The rest describe the whole engine.
    requests: int
    streams: int = 0
    foreign_requests: int = 0
    pending_prefill_tokens: int = 0
    metrics_stale: bool = True
    running: int | None = None
    waiting: int | None = None
    kv_usage: float | None = None
    kv_capacity_tokens: int | None = None
    kv_events: str = "unavailable"
    indexed_blocks: int = 0
    host_cache_tokens: int = 0
    # This is this router's share of the prefill that removing the engine would cause.
    cache_worth_s: float = 0
    # These are the engine's own counts since it started. The keys are vLLM's sources of a hit.
    looked_up_tokens: int = 0
    hit_tokens: dict[str, int] = {}
    kv_event_replays: int = 0
    kv_event_resets: int = 0
    unconfirmed_prompts: int = 0
    # An engine with several data-parallel ranks lists them, and its own figures add theirs up.
    ranks: list["EngineState"] = []


class RecentState(Struct):
    """The generation requests that ended in the last minute. Times are sums."""

    requests: int = 0
    met: int = 0
    ttft_missed: int = 0
    tpot_missed: int = 0
    ttft_s: float = 0
    transfer_s: float = 0
    stall_missed: int = 0


class DemandState(Struct):
    """This router's share of the engines that the traffic needs."""

    prefill_engines: float = 0
    decode_engines: float = 0
    mixing_engines: float = 0


class PairState(Struct):
    prefill: str
    decode: str


class RouterState(Struct, kw_only=True):
    version: int = VERSION
    model: str = ""
    policy: str = ""
    disaggregate: str = ""
    synced: bool = True
    tokenizer: str = ""
    connections: int = 0
    body_bytes: int = 0
    body_bytes_limit: int = 0
    reply_bytes: int = 0
    requests: int = 0
    tokenizing: int = 0
    queued: int = 0
    held: int = 0
    longest_wait_s: float = 0
    peers: int = 0
    recent: RecentState = field(default_factory=RecentState)
    # This says whether an engine computed any request in that minute, an embedding included.
    is_active: bool = False
    demand: DemandState | None = None
    transfer_tokens_per_s: float | None = None
    conversations: int = 0
    set_aside_pairs: list[PairState] = []
    engines: list[EngineState]
