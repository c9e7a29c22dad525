"""The simulated fleet: engines that start, drain and end, and the routers that know of them."""

from collections import Counter

from epd_core.roles import Role
from epd_lab.engine.core import Limits
from epd_lab.errors import InputError
from epd_lab.simulation.clock import Clock
from epd_lab.simulation.engine import Engine
from epd_lab.simulation.router import Router
from epd_lab.simulation.setup import Setup
from epd_proxy.scheduler.duties import REVIEW_INTERVAL_S, DutyAssigner

DRAIN_CHECK_S = 1.0


class Cluster:
    def __init__(self, setup: Setup, block_size: int, clock: Clock) -> None:
        self.setup, self.block_size, self.clock = setup, block_size, clock
        self.routers = [Router(setup, clock) for _ in range(setup.routers)]
        # This lists every engine that has held GPUs, also those that are starting or have ended.
        self.engines: list[Engine] = []
        self._started: Counter[Role] = Counter()
        for pool in setup.pools:
            for _ in range(pool.engines):
                self.start_engine(pool.role, pool.tensor_parallel, setup.pod_start_s)
        fleet = self.routers[0].fleet
        if setup.routers > 1 and fleet.follows_peers and setup.peer_delay_s is not None:
            for router in self.routers:
                others = [other for other in self.routers if other is not router]
                router.publish_to(others, setup.peer_delay_s)
        if fleet.follows_duties:
            self._review_duties(DutyAssigner([router.fleet for router in self.routers]))

    def start_engine(self, role: Role, tensor_parallel: int, start_s: float) -> Engine:
        """It holds its GPUs from now on, and serves once `start_s` has passed."""
        setup = self.setup
        predictor = setup.profile.predictor(tensor_parallel).scaled(setup.time_scale)
        pool_tokens = setup.kv_pool_tokens or predictor.kv_pool_tokens
        if not (blocks := pool_tokens // self.block_size):
            raise InputError(
                f"a KV pool of {pool_tokens:,} tokens holds no block of {self.block_size:,}; "
                "raise --kv-pool-tokens, or lower --kv-block-size"
            )
        host_blocks = setup.cpu_cache_tokens // self.block_size
        limits = Limits(blocks, self.block_size, setup.slots, setup.step_tokens, host_blocks)
        host_load = setup.profile.host_load(tensor_parallel, setup.time_scale)
        name = f"{role}-{self._started[role]}"
        self._started[role] += 1
        engine = Engine(name, role, tensor_parallel, predictor, limits, self.clock, host_load)
        engine.step_noise, engine.tokens_per_step = setup.step_noise, setup.tokens_per_step
        self.engines.append(engine)
        self.clock.after(start_s, self._announce, engine)
        return engine

    def drain_engine(self, engine: Engine) -> None:
        """It takes no new request, and gives up its GPUs after its last one."""
        routers = [router for router in self.routers if engine.name in router.engines]
        views = [router.fleet.engines[engine.name] for router in routers]
        for view in views:
            view.routable = False
        if any(view.legs for view in views):
            self.clock.after(DRAIN_CHECK_S, self.drain_engine, engine)
        elif engine.ended_s is None:
            engine.ended_s = self.clock.now_s
            for router in routers:
                router.remove_engine(engine)

    @property
    def gpu_seconds(self) -> float:
        now_s = self.clock.now_s
        return sum(
            e.gpus * ((now_s if e.ended_s is None else e.ended_s) - e.created_s)
            for e in self.engines
        )

    def _review_duties(self, assigner: DutyAssigner) -> None:
        assigner.review()
        self.clock.after(REVIEW_INTERVAL_S, self._review_duties, assigner)

    def _announce(self, engine: Engine) -> None:
        if engine.ended_s is None:
            for router in self.routers:
                router.add_engine(engine)
