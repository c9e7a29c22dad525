"""What discovery says about an engine, and how `--engine` says it."""

import math
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from epd_core.duties import Duty
from epd_core.roles import KV_ROLE_OF, Connector, KvRole, Role
from epd_proxy.errors import UsageError
from epd_proxy.upstream.pool import authority

DEFAULT_BOOTSTRAP_PORT = 8998


@dataclass(frozen=True, slots=True)
class EngineSpec:
    # This is the pod's UID, or a static engine's address.
    uid: str
    name: str
    role: Role
    # This is empty while a pod has no IP.
    host: str
    port: int
    is_pod: bool = False
    restarts: int = 0
    ready: bool = True
    draining: bool = False
    # Its streams should have left by this Unix time.
    vacate_by: float = math.inf
    connector: Connector = Connector.NONE
    kv_role: KvRole | None = None
    pairing_key: str = ""
    weights_key: str = ""
    duty: Duty | None = None
    bootstrap_port: int = DEFAULT_BOOTSTRAP_PORT
    kv_events_port: int | None = None
    kv_replay_port: int | None = None
    # A pod says how many data-parallel ranks it serves. A static engine's metrics do.
    ranks: int = 1
    lockstep: bool = False
    # This is set where the spec stands for one of several ranks.
    rank: int | None = None

    @property
    def id(self) -> str:
        """The scheduler, /state and the operator all name the engine by this."""
        return self._with_rank(f"{self.uid}:{self.restarts}")

    @property
    def peer_name(self) -> str:
        """Routers name it to each other by this, since each counts a static engine's restarts."""
        return self._with_rank(self.uid)

    def of_rank(self, rank: int) -> "EngineSpec":
        return replace(self, rank=rank, name=f"{self.name}/{rank}") if self.ranks > 1 else self

    def _with_rank(self, name: str) -> str:
        return name if self.rank is None else f"{name}/{self.rank}"

    def has_weights_of(self, other: "EngineSpec") -> bool:
        """Whether a stream may pass between the two. The pairing key covers the image as well."""
        if self.weights_key and other.weights_key:
            return self.weights_key == other.weights_key
        return self.pairing_key == other.pairing_key

    def address(self, scheme: str, port: int) -> str:
        return f"{scheme}://{authority(self.host, port)}"

    @property
    def url(self) -> str:
        return self.address("http", self.port)

    @property
    def process(self) -> tuple[int, str, int, int]:
        """When this changes, nothing known about the engine holds any more."""
        return self.restarts, self.host, self.port, self.ranks


def parse_address(url: str, where: str) -> tuple[str, int]:
    """`where` opens the message of the error."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        host, port = parts.hostname, 80 if parts.port is None else parts.port
        (host or "").encode("idna")
    except ValueError as error:
        raise UsageError(f"{where}: {error}") from None
    has_more = parts.path.rstrip("/") not in ("", "/v1") or parts.query or "@" in parts.netloc
    if parts.scheme != "http" or not host or not port or has_more:
        raise UsageError(f"{where}: the URL must look like http://HOST:PORT")
    return host, port


def parse_engine_flag(text: str, connector: Connector) -> EngineSpec:
    """Reads `ROLE=URL[,bootstrap=PORT][,lockstep]`."""
    role_name, _, rest = text.partition("=")
    url, *options = rest.split(",")
    if role_name not in list(Role):
        raise UsageError(f"--engine {text}: write ROLE=URL, where ROLE is {', '.join(Role)}")
    host, port = parse_address(url, f"--engine {text}")
    others = ",".join(option for option in options if option != "lockstep")
    is_plain = set(options) <= {"lockstep"}
    bootstrap = str(DEFAULT_BOOTSTRAP_PORT) if is_plain else others.removeprefix("bootstrap=")
    if bootstrap == others or not bootstrap.isdecimal() or not 0 < int(bootstrap) < 65536:
        raise UsageError(f"--engine {text}: only ,bootstrap=PORT and ,lockstep may follow the URL")
    role, name = Role(role_name), authority(host, port)
    return EngineSpec(
        uid=name,
        name=name,
        role=role,
        host=host,
        port=port,
        connector=connector,
        kv_role=None if connector is Connector.NONE else KV_ROLE_OF[role],
        bootstrap_port=int(bootstrap),
        lockstep="lockstep" in options,
    )
