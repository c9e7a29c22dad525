"""One router in virtual time: the real admission and scheduler, told only what they hear live.

It knows its own requests, each engine's gauges as of the last reading, and the caches as of the
KV events that have arrived. It never sees an output length.
"""

from collections import Counter
from dataclasses import replace

from epd_core.roles import KV_ROLE_OF
from epd_lab.simulation.clock import Clock
from epd_lab.simulation.engine import Engine, EngineRequest
from epd_lab.simulation.setup import Setup
from epd_proxy.scheduler import engines as views
from epd_proxy.scheduler.admission import Admission, QueueLimits, Ticket
from epd_proxy.scheduler.fleet import Fleet
from epd_proxy.scheduler.lease import Lease
from epd_proxy.scheduler.peer_events import PeerEvent, Started
from epd_proxy.scheduler.peer_load import PeerLoad
from epd_proxy.scheduler.prefix_index import EngineCache, PrefixIndex

# A live router's probes of the link take about this long.
_PROBE_S = 1.0
# A reading is on average so much older than the look that a live router takes at it.
_READING_AGE_S = 0.5


class Router:
    def __init__(self, setup: Setup, clock: Clock) -> None:
        self.fleet = Fleet(
            replace(setup.settings, step_tokens=setup.step_tokens), clock=lambda: clock.now_s
        )
        limits = QueueLimits(timeout_s=setup.queue_timeout_s)
        self.admission = Admission(self.fleet, PrefixIndex(), limits, self._wake_at)
        self.engines: dict[str, Engine] = {}
        self._streams: dict[Lease, EngineRequest] = {}
        # These are not streamed, and were sent to that engine at that time.
        self._unseen: dict[Lease, tuple[Engine, float]] = {}
        if self.fleet.latency_model:
            self.fleet.latency_model.doubts_links = True
        self._setup, self._clock = setup, clock
        self._caches: dict[str, EngineCache] = {}
        self._readings: dict[str, tuple[int, int, float]] = {}
        self._polling, self._tick_s = False, 0.0

    def add_engine(self, engine: Engine) -> None:
        self.engines[engine.name] = engine
        capacity = engine.kv_capacity_tokens
        view = views.Engine(engine.name, engine.role, KV_ROLE_OF[engine.role])
        view.kv_capacity_tokens = capacity
        self.fleet.add(view)
        if (model := self.fleet.latency_model) and (timing := model.timing(view)).doubts_link:
            self._clock.after(_PROBE_S, timing.trust_link, engine.predictor.transfer.per_token_s)
        cache = self._caches[engine.name] = self.admission.index.add(engine.name, capacity)
        cache.follow(engine.announced_blocks, engine.core.limits.block_size, engine.host_view)
        self.admission.on_capacity()

    def remove_engine(self, engine: Engine) -> None:
        del self.engines[engine.name], self._caches[engine.name]
        self.fleet.remove(engine.name)
        self.admission.index.remove(engine.name)

    def publish_to(self, others: list["Router"], delay_s: float) -> None:
        loads = [(other, PeerLoad(other.fleet)) for other in others]

        def deliver(event: PeerEvent) -> None:
            for other, load in loads:
                load.apply(event)
                other.admission.on_capacity(work_ended=not isinstance(event, Started))

        self.fleet.publish = lambda event: self._clock.after(delay_s, deliver, event)

    def submit(self, ticket: Ticket) -> None:
        ticket.refresh = lambda _: self._receive_kv_events()
        self.admission.submit(ticket)
        if not self._polling:
            self._polling = True
            self._clock.after(self._setup.metrics_interval_s, self._poll)

    def served(self, engine: Engine) -> None:
        """The engine has a prompt. Its events say so in a moment, and none is ever lost."""
        cache, clock = self._caches[engine.name], self._clock
        clock.after(self._setup.event_delay_s, _confirm, cache, engine, clock.now_s)

    def sent(self, lease: Lease, leg: EngineRequest) -> None:
        """The leg that gives the answer is on its way."""
        if not self._setup.streamed:
            self._unseen[lease] = leg.engine, self._clock.now_s

    def first_token(self, lease: Lease, leg: EngineRequest) -> None:
        if self._setup.streamed:
            lease.first_token()
            self._streams[lease] = leg

    def finish(self, lease: Lease, output_tokens: int | None) -> None:
        self._streams.pop(lease, None)
        if self._unseen.pop(lease, None) and output_tokens:
            lease.first_token(seen=False)
        lease.finish(output_tokens)

    def _infer_first_tokens(self) -> None:
        """This is the live watchdog's rule: engines take the oldest first."""
        newer: Counter[Engine] = Counter()
        for lease, (engine, sent_s) in reversed(list(self._unseen.items())):
            is_due = self._clock.now_s - sent_s - _READING_AGE_S >= lease.first_token_in_s
            if is_due and engine.core.num_waiting <= newer[engine]:
                del self._unseen[lease]
                lease.first_token(seen=False)
            else:
                newer[engine] += 1

    def _wake_at(self, when_s: float) -> None:
        self._clock.at(max(when_s, self._clock.now_s), self._tick, when_s)
        self._tick_s = when_s

    def _tick(self, when_s: float) -> None:
        # The clock cannot cancel a call, so one that was replaced is skipped here.
        if when_s == self._tick_s:
            self.admission.tick()

    def _receive_kv_events(self) -> None:
        delivered_s = self._clock.now_s - self._setup.event_delay_s
        for engine in self.engines.values():
            engine.deliver_events(delivered_s)

    def _poll(self) -> None:
        """Reads the gauges. It pauses while nothing runs anywhere, which changes no reading."""
        busy = bool(self.admission.held or self.admission.queued)
        if self.fleet.latency_model:
            for lease, leg in self._streams.items():
                lease.streamed(leg.tokens_in(leg.engine.streamed_tokens(leg)))
        self._infer_first_tokens()
        for name, engine in self.engines.items():
            core, view = engine.core, self.fleet.engines[name]
            reading = len(core.running), core.num_waiting, core.pool.usage
            if view.legs or any(reading) or reading != self._readings.get(name):
                self._readings[name] = reading
                self.fleet.observe(view, *reading)
                busy = True
        self.admission.on_capacity()
        self._polling = busy or self._setup.routers > 1
        if self._polling:
            self._clock.after(self._setup.metrics_interval_s, self._poll)


def _confirm(cache: EngineCache, engine: Engine, served_s: float) -> None:
    engine.deliver_events(served_s)
    cache.drop_confirmed()
