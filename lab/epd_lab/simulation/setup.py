"""What is simulated: the pools, their engines' limits, the routers and the delays between them."""

import re
from dataclasses import dataclass, field

from epd_core.profiles import Profile
from epd_core.roles import Role
from epd_lab.errors import InputError
from epd_proxy.scheduler.settings import Settings

MAX_ENGINES = 1024
_POOL = re.compile(r"\s*(\w+)\s*=\s*([0-9]{1,9})(?::tp([0-9]{1,4}))?\s*")


@dataclass(frozen=True)
class Pool:
    role: Role
    engines: int
    tensor_parallel: int

    @property
    def gpus(self) -> int:
        return self.engines * self.tensor_parallel

    def __str__(self) -> str:
        size = f":tp{self.tensor_parallel}" if self.tensor_parallel > 1 else ""
        return f"{self.role}={self.engines}{size}"


@dataclass(frozen=True)
class Setup:
    profile: Profile
    pools: tuple[Pool, ...]
    settings: Settings = field(default_factory=Settings)
    routers: int = 1
    # None takes the profile's value.
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_pool_tokens: int | None = None
    # Each engine keeps this many tokens in host memory too.
    cpu_cache_tokens: int = 0
    # None takes the coarsest block that is still small beside the trace's prompts.
    kv_block_size: int | None = None
    # The engines take this many times as long as the profile says.
    time_scale: float = 1.0
    # Each run of steps takes a random time, with this relative deviation.
    step_noise: float = 0.0
    # With speculative decoding, a step checks and gives so many tokens of each answer.
    tokens_per_step: int = 1
    # An answer that is not streamed shows the router nothing before its end.
    streamed: bool = True
    pod_start_s: float = 0.0
    # A router reads the engines' metrics this often, and KV events reach it this late.
    metrics_interval_s: float = 0.5
    event_delay_s: float = 0.02
    # A router hears of another's placements this late. None means never, as without `--peers`.
    peer_delay_s: float | None = 0.002
    request_timeout_s: float = 600.0
    # A request may wait in a router for this long.
    queue_timeout_s: float = 30.0

    @property
    def layout(self) -> str:
        return ",".join(map(str, self.pools))

    @property
    def gpus(self) -> int:
        return sum(pool.gpus for pool in self.pools)

    @property
    def slots(self) -> int:
        return self.max_num_seqs or min(self.profile.max_num_seqs, self.step_tokens)

    @property
    def step_tokens(self) -> int:
        return self.max_num_batched_tokens or self.profile.max_num_batched_tokens


def parse_layout(text: str, default_tensor_parallel: int) -> tuple[Pool, ...]:
    pools: dict[str, Pool] = {}
    for part in text.split(","):
        match = _POOL.fullmatch(part)
        if not match or match[1] not in list(Role):
            raise InputError(
                f"--layout: {part!r} is not ROLE=COUNT or ROLE=COUNT:tpSIZE with a role of "
                f"{', '.join(Role)}, as in combined=8 or prefill=5,decode=3"
            )
        if match[1] in pools:
            raise InputError(f"--layout names {match[1]} twice")
        size = int(match[3] or default_tensor_parallel)
        pools[match[1]] = Pool(Role(match[1]), int(match[2]), size)
    used = tuple(pool for pool in pools.values() if pool.engines)
    if all(pool.role is Role.PREFILL for pool in used):
        raise InputError("--layout needs at least one decode or combined engine")
    if sum(pool.engines for pool in used) > MAX_ENGINES:
        raise InputError(f"--layout has more than the limit of {MAX_ENGINES:,} engines")
    return used
