"""The router's settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from epd_core.endpoint_state import ModelRoute
from epd_proxy.engines.specs import EngineSpec
from epd_proxy.scheduler import Settings
from epd_proxy.timeouts import Timeouts
from epd_proxy.upstream.budget import MAX_REPLY_BYTES


@dataclass(frozen=True, slots=True)
class Config:
    model: str
    host: str = "127.0.0.1"
    port: int = 8000
    admin_port: int = 9000
    # Engines are either listed here or found by the selector.
    engines: tuple[EngineSpec, ...] = ()
    selector: str | None = None
    namespace: str = "default"
    # With either of these the router stands in front of other routers, and has no engines.
    routes: tuple[ModelRoute, ...] = ()
    route_file: Path | None = None
    scheduler: Settings = field(default_factory=Settings)
    # These are the addresses of the routers' admin ports.
    peers: Sequence[tuple[str, int]] = ()
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    api_key_file: Path | None = None
    tenants: Path | None = None
    forward_key_file: Path | None = None
    allow_embeds: bool = False
    resume: bool = True
    max_connections: int = 16384
    max_body_memory_mib: int = 384
    max_queue: int = 1024
    # This rides out a short loss of every engine, and is under most clients' own timeouts.
    queue_timeout_s: float = 30.0
    # This shorter limit applies while there is no engine at all.
    outage_timeout_s: float | None = None
    idle_timeout_s: float = 60.0
    timeouts: Timeouts = field(default_factory=Timeouts)
    # All the replies in the router's memory share this limit.
    max_reply_bytes: int = MAX_REPLY_BYTES
    shutdown_delay_s: float = 0.0
    request_log: str | None = None
    tracing_endpoint: str | None = None
    tracing_sample_ratio: float = 1.0
    log_level: str = "info"
