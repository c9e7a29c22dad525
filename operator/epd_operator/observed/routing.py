"""Joins what the routers say with the engines' pods."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec
from msgspec.structs import asdict

from epd_core.autoscaler import Outcomes
from epd_core.duties import Demand
from epd_core.router_state import EngineState, RouterState
from epd_operator.manifest import Manifest
from epd_operator.observed.facts import Engine, Observed, RoutedEngine, Router, Traffic, Work

# How long a router that is Ready but does not answer holds up a drain or a rollout. Its own
# probes normally end the doubt sooner. After this, vLLM's graceful shutdown protects its streams.
SILENCE_PATIENCE_S = 45


def with_state(router: Router, answer: Manifest) -> Router:
    """Reads a router's /state. Raises ValueError if the answer does not keep the contract."""
    state = msgspec.convert(answer, RouterState)
    engines = {e.id: RoutedEngine(e.routable, e.draining, _work(e)) for e in state.engines}
    traffic = Traffic(
        queued=state.queued,
        demand=Demand(**asdict(state.demand)) if state.demand else None,
        recent=Outcomes(**asdict(state.recent)),
        transfer_tokens_per_s=state.transfer_tokens_per_s,
        is_active=state.is_active,
    )
    return replace(router, engines=engines, traffic=traffic)


def total_traffic(routers: Sequence[Router]) -> Traffic | None:
    """Returns None unless every router in service answered, since a missing share is not idle."""
    shares = [router.traffic for router in routers if router.engines is not None]
    if not shares or any(router.ready and router.engines is None for router in routers):
        return None
    demands = [share.demand for share in shares if share.demand is not None]
    speeds = [share.transfer_tokens_per_s for share in shares if share.transfer_tokens_per_s]
    return Traffic(
        queued=sum(share.queued for share in shares),
        demand=Demand(*map(sum, zip(*demands, strict=True))) if demands else None,
        recent=Outcomes(*map(sum, zip(*(share.recent for share in shares), strict=True))),
        transfer_tokens_per_s=sum(speeds) / len(speeds) if speeds else None,
        is_active=any(share.is_active for share in shares),
    )


def with_routing(engine: Engine, routers: Sequence[Router], now: float) -> Engine:
    answering = [router for router in routers if router.engines is not None]
    views = [(router, (router.engines or {}).get(engine.id)) for router in answering]
    # A router that is still starting has not listed the pods, and gets no traffic.
    in_service = [view for router, view in views if router.ready and not router.terminating]
    silent = any(router.ready and router.engines is None for router in routers)

    def heard_from_all(since: float | None) -> bool:
        return since is not None and (not silent or now - since > SILENCE_PATIENCE_S)

    work = _joined([view.work for _, view in views if view])
    # After an outage of the control plane, sound nodes can read as lost, and all at once. Where
    # only the kubelet has died, Kubernetes deletes the pod after five minutes.
    outlives_node = engine.pods[0].lost and not engine.terminating and work.running is not None
    return replace(
        engine,
        work=work,
        lost=engine.lost and not outlives_node,
        routable=bool(in_service)
        and all(view and view.routable for view in in_service)
        and heard_from_all(engine.ready_since),
        set_aside=bool(in_service) and all(view and not view.routable for view in in_service),
        released=all(not view or (view.draining and not view.work.requests) for _, view in views)
        and heard_from_all(engine.draining_since),
    )


def awaits_routers(observed: Observed) -> bool:
    """Whether a router is about to report a change. A lasting fault is no reason to poll fast."""
    if all(router.engines is None for router in observed.routers):
        return False

    def is_joining(engine: Engine) -> bool:
        is_new = observed.now - (engine.ready_since or 0.0) < SILENCE_PATIENCE_S
        return engine.ready and not engine.routable and (is_new or not engine.set_aside)

    return any((e.draining and e.alive) or is_joining(e) for e in observed.engines)


def _joined(views: Sequence[Work]) -> Work:
    gauges = next((view for view in views if view.running is not None), Work())
    return replace(
        gauges,
        requests=sum(view.requests for view in views),
        cache_worth_s=sum(view.cache_worth_s for view in views),
        streams=sum(view.streams for view in views),
        pending_prefill_tokens=max((view.pending_prefill_tokens for view in views), default=0),
        prefilling=max((view.prefilling for view in views), default=0.0),
        indexed_blocks=max((view.indexed_blocks for view in views), default=0),
        host_cache_tokens=max((view.host_cache_tokens for view in views), default=0),
    )


def _work(engine: EngineState) -> Work:
    ranks = engine.ranks or [engine]
    return Work(
        requests=engine.requests,
        streams=engine.streams,
        pending_prefill_tokens=engine.pending_prefill_tokens,
        indexed_blocks=engine.indexed_blocks,
        running=engine.running,
        waiting=engine.waiting,
        kv_usage=engine.kv_usage,
        host_cache_tokens=engine.host_cache_tokens,
        # The autoscaler counts whole engines' time, and ranks compute side by side.
        cache_worth_s=engine.cache_worth_s / len(ranks),
        looked_up_tokens=engine.looked_up_tokens,
        hit_tokens=engine.hit_tokens,
        ranks=len(ranks),
        prefilling=sum(rank.pending_prefill_tokens > 0 for rank in ranks) / len(ranks),
    )
