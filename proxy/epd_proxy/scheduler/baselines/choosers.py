"""Each function picks one engine from those that could take the work, and says why.

Its arguments are the request, the candidates (never empty), the id of the conversation's last
engine, and `Settings.overload_factor`.
"""

from collections.abc import Callable

from epd_core.roles import Role
from epd_proxy.scheduler.engines import Engine
from epd_proxy.scheduler.policy import Engines
from epd_proxy.scheduler.requests import Request

Choice = tuple[Engine, str]
Chooser = Callable[[Request, Engines, str | None, float], Choice]

# Ratios mean nothing on nearly idle engines, so the others count as at least this busy.
_AFFINITY_FLOOR_REQUESTS = 2
# This floor is higher, since giving up a cached prefix costs a whole prefill.
_CACHE_FLOOR_REQUESTS = 8


def least_work(request: Request, engines: Engines, home: str | None, factor: float) -> Choice:
    """Picks the least prefill left to do, counting this request's uncached tokens."""
    cached, at_home = request.cached_tokens, _healthy_home(engines, home, factor)

    def work(engine: Engine) -> tuple[int, bool, int, int]:
        left = engine.load.pending_prefill_tokens - cached.get(engine.id, 0)
        return left, engine is not at_home, engine.load.requests, engine.last_turn

    # Few engines tie, and building the whole key for each of hundreds is slow.
    lefts = [e.load.pending_prefill_tokens - cached.get(e.id, 0) for e in engines]
    least = min(lefts)
    best = min((e for e, left in zip(engines, lefts, strict=True) if left == least), key=work)
    if _overloaded(best, engines, factor, _CACHE_FLOOR_REQUESTS):
        return min((e for e in engines if e is not best), key=work), "overload"
    if cached.get(best.id):
        return best, "cache"
    return best, "affinity" if best is at_home else "least-work"


def lmetric(request: Request, engines: Engines, home: str | None, factor: float) -> Choice:
    """Picks the least prefill left times requests. Among idle engines, prefill left decides."""

    def score(engine: Engine) -> tuple[int, int, bool, int]:
        left = engine.load.pending_prefill_tokens + request.uncached_tokens(engine)
        return left * engine.load.requests, left, engine.id != home, engine.last_turn

    return min(engines, key=score), "lmetric"


def sticky(request: Request, engines: Engines, home: str | None, factor: float) -> Choice:
    """Picks the conversation's last engine until that is overloaded, and then the least work."""
    if engine := _healthy_home(engines, home, factor):
        return engine, "affinity"
    others = [engine for engine in engines if engine.id != home]
    best, reason = least_work(request, others, None, factor)
    return best, "overload" if len(others) < len(engines) else reason


def round_robin(request: Request, engines: Engines, home: str | None, factor: float) -> Choice:
    return min(engines, key=lambda engine: engine.last_turn), "round-robin"


def least_memory(request: Request, engines: Engines, home: str | None, factor: float) -> Choice:
    """Decode engines run out of KV memory first, and a cached prefix need not be transferred."""
    tokens, cached, decode = request.prompt_tokens, request.cached_tokens, Role.DECODE
    roomy = [
        engine
        for engine in engines
        if not (capacity := engine.kv_capacity_tokens) or engine.load.kv_tokens + tokens <= capacity
    ] or engines
    if engine := _healthy_home(roomy, home, factor):
        return engine, "affinity"

    def memory(engine: Engine) -> tuple[int, int, bool, int]:
        needed = engine.load.kv_tokens - cached.get(engine.id, 0)
        return needed, engine.load.requests, engine.role is not decode, engine.last_turn

    best = min(roomy, key=memory)
    if _overloaded(best, roomy, factor, _CACHE_FLOOR_REQUESTS):
        return min((e for e in roomy if e is not best), key=memory), "overload"
    return best, "least-memory"


def _healthy_home(engines: Engines, home: str | None, factor: float) -> Engine | None:
    for engine in engines if home is not None else ():
        if engine.id == home and not _overloaded(engine, engines, factor, _AFFINITY_FLOOR_REQUESTS):
            return engine
    return None


def _overloaded(engine: Engine, engines: Engines, factor: float, floor: int) -> bool:
    requests = engine.load.requests
    if len(engines) == 1 or requests <= factor * floor:
        return False
    mean_of_others = (sum(e.load.requests for e in engines) - requests) / (len(engines) - 1)
    return requests > factor * mean_of_others
