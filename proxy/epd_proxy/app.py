"""Puts together a router that stands in front of engines."""

import asyncio
import logging
import time
from functools import partial

from epd_proxy.admin import EngineAdmin
from epd_proxy.config import Config
from epd_proxy.context import RequestContext
from epd_proxy.engines.link import LinkMeter
from epd_proxy.engines.models import ModelLists
from epd_proxy.engines.monitor import Monitor
from epd_proxy.engines.quarantine import Quarantine
from epd_proxy.engines.registry import Registry
from epd_proxy.peers import Peers
from epd_proxy.process import Process
from epd_proxy.prompt import PromptHasher
from epd_proxy.scheduler import Disaggregate, Fleet
from epd_proxy.scheduler.admission import QueueLimits
from epd_proxy.scheduler.duties import REVIEW_INTERVAL_S, DutyAssigner
from epd_proxy.scheduler.prefix_index import PrefixIndex
from epd_proxy.scheduler.tenants.turns import Turns
from epd_proxy.serving.admission import Admitter, admission_on_loop
from epd_proxy.serving.attempts import Attempt
from epd_proxy.serving.dispatcher import Dispatcher
from epd_proxy.serving.gateway import Gateway
from epd_proxy.serving.mover import Mover
from epd_proxy.serving.pauser import Pauser
from epd_proxy.serving.stored import StoredResponses
from epd_proxy.serving.tenancy import Tenancy
from epd_proxy.serving.watchdog import Watchdog
from epd_proxy.state import State
from epd_proxy.telemetry.attainment import Attainment
from epd_proxy.timeouts import LoopClock
from epd_proxy.trials.running import Trials
from epd_proxy.upstream.budget import ReplyBudget
from epd_proxy.upstream.pool import Pool

logger = logging.getLogger(__name__)

# Static engines that are up get this long to be seen, so that the first request finds them all.
_FIRST_CHECK_S = 1.0


class Router(Process):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        hasher = self._hasher = PromptHasher(
            config.model, config.tokenizer, config.tokenizer_revision
        )
        attainment = self._attainment = Attainment(config.scheduler.objectives)
        model, timeouts = config.model, config.timeouts
        replies = ReplyBudget(config.max_reply_bytes)

        clock = self._clock = LoopClock()
        fleet = self._fleet = Fleet(config.scheduler, clock=time.monotonic)
        index = PrefixIndex()
        limits = QueueLimits(
            config.max_queue,
            timeout_s=config.queue_timeout_s,
            outage_timeout_s=config.outage_timeout_s,
        )
        admission = admission_on_loop(fleet, index, limits)
        tenancy = self._tenancy = Tenancy(config, self._metrics, fleet)
        self._peers = Peers(tenancy.accounts, admission.on_capacity)

        monitor = Monitor(fleet, timeouts, clock, admission.on_capacity)
        quarantine = Quarantine(model, fleet, timeouts.first_probe_s)
        new_pool = partial(Pool, budget=replies, connect_s=timeouts.connect_s)
        registry = self.registry = Registry(
            fleet, index, monitor, quarantine, clock, new_pool, admission.on_capacity
        )
        models = ModelLists(model, registry.endpoints, timeouts.models_interval_s)

        admitter = Admitter(admission, models, limits.timeout_s, self._metrics.holds.inc)
        dispatcher = self._dispatcher = Dispatcher(
            config, admitter, registry, models, quarantine, replies, self._metrics, clock
        )
        admission.referee = Turns(admission, tenancy.accounts)
        self._pauser = Pauser(dispatcher, admission, tenancy, clock)
        stored = StoredResponses(registry, replies, config.idle_timeout_s)
        gateway = Gateway(
            config,
            models,
            registry,
            dispatcher,
            stored,
            hasher,
            tenancy,
            self._record,
            self._start_trace,
        )
        server = self._serve_data(gateway)
        state = State(model, registry, admission, dispatcher, replies, hasher, attainment, server)
        self._metrics.registry.register(state)
        trials = Trials(config, registry.endpoints, fleet, index, hasher)
        self._parts = trials, quarantine, registry
        self._serve_admin(EngineAdmin(model, registry, state, self._metrics, self._peers, trials))

    async def _start_background_work(self) -> None:
        config, registry, fleet = self._config, self.registry, self._fleet
        timeouts = config.timeouts
        watchdog = Watchdog(self._can_go_elsewhere, config.idle_timeout_s, timeouts)
        self._spawn(watchdog.run(self._dispatcher.attempts, self._clock))
        if fleet.latency_model and config.scheduler.disaggregate is not Disaggregate.NEVER:
            meter = LinkMeter(
                config.model, fleet, fleet.latency_model, registry.endpoints, timeouts
            )
            self._spawn(meter.run())
        if config.resume:
            mover = Mover(self._dispatcher, registry, self._metrics, self._clock, timeouts.finish_s)
            self._spawn(mover.run())
            if self._tenancy.has_files:
                self._spawn(self._pauser.run())
        if config.selector:
            # The Kubernetes client takes a second and 30 MB to import.
            from epd_proxy.engines.watching import PodWatch, load_credentials

            watch = PodWatch(registry, config.model, config.namespace, config.selector, timeouts)
            self._spawn(watch.run(await load_credentials()))
        else:
            registry.replace_all(config.engines)
            await registry.wait_for_first_checks(_FIRST_CHECK_S)
            if fleet.follows_duties:
                self._spawn(self._give_duties())
        self._spawn(self._hasher.run(lambda: [m.spec.url for m in registry.routable()]))
        self._follow_keys_and_peers(self._tenancy, self._peers, fleet.follows_peers)

    def _can_go_elsewhere(self, attempt: Attempt) -> bool:
        if not attempt.stream.started:
            return self.registry.has_alternative_to(attempt.endpoint)
        resumption, others = (
            attempt.stream.resumption,
            self.registry.with_weights_of(attempt.endpoint),
        )
        return bool(resumption and not resumption.cut and others)

    async def _give_duties(self) -> None:
        """For pods the operator does this, so that all routers agree."""
        assigner = DutyAssigner([self._fleet])
        while True:
            await asyncio.sleep(REVIEW_INTERVAL_S)
            if (plan := assigner.review()).changes:
                self._metrics.duty_changes.inc(len(plan.changes))
                logger.info("duties changed", extra={"why": plan.reason})

    def _record(self, context: RequestContext) -> None:
        super()._record(context)
        is_met = self._attainment.record(context)
        if context.tenant and is_met is not None:
            totals = self._tenancy.metrics.of(context.tenant.name)
            totals.objective_requests += 1
            totals.objective_met += is_met
