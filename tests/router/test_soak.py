import gc
import operator

import pytest

from benchmarks.soak import problems, soak
from epd_core.roles import Role
from epd_proxy.context import RequestContext
from epd_proxy.edge.server import Connection
from epd_proxy.engines.endpoint import Endpoint
from tests.support.rig import long_chat, until

pytestmark = pytest.mark.slow


def test_cancels_and_kills_lose_no_request_and_leave_no_load():
    result = soak(requests=600, kills=2, clients=16, seed=0, roles=[Role.PREFILL, Role.DECODE])
    assert result["problems"] == []
    assert (result["kills"], result["peers"]) == (2, [1, 1])
    assert result["outcomes"]["shed"] > 0
    assert result["outcomes"]["ok"] > 400
    assert result["outcomes"]["cancelled"] > 30


def test_the_soak_reports_lost_requests_leftover_load_and_memory():
    result = {
        "requests": 100_000,
        "outcomes": {"ok": 1, "hung": 1, "error event": 1},
        "leftover_load": ["router requests: 1"],
        "peak_memory_mb": 1001,
        "memory_cap_mb": 1000,
        "memory_mb_by_tenth": list(range(50, 60)),
    }
    assert len(problems(result, [{"level": "error"}])) == 6


async def test_nothing_is_kept_of_finished_requests_or_engines_that_left(rig):
    def alive():
        gc.collect()
        objects = gc.get_objects()
        return [
            sum(type(o) is kind for o in objects) for kind in (Endpoint, RequestContext, Connection)
        ]

    before = alive()
    engine = await rig.scripted()
    engine.report()
    engine.gauges["process_start_time_seconds"] = 0
    router = await rig.router(combined=engine)
    for restart in (1, 2):
        for number in range(20):
            headers = {"x-session-id": f"{restart}-{number}", "connection": "close"}
            await router.post(long_chat(stream=True), headers=headers)
        engine.gauges["process_start_time_seconds"] = restart
        await router.until_engine(engine, id=f"127.0.0.1:{engine.port}:{restart}")
    # One engine remains, and so do the test's own connections to the admin port.
    most = [before[0] + 1, before[1], before[2] + 3]
    await until(lambda: all(map(operator.le, alive(), most)))
