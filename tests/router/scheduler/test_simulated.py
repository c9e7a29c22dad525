"""The whole policy on small simulated fleets, in virtual time."""

from dataclasses import replace

import pytest

from epd_core.autoscaler.load import Outcomes, measure
from epd_core.duties import Duty
from epd_core.objectives import Objectives
from epd_lab.runs.summary import attained_share
from epd_lab.simulation.run import Simulation
from epd_lab.simulation.setup import Setup, parse_layout
from epd_lab.traces import generate
from epd_lab.traces.generate import Phase
from tests.router.scheduler.world import OBJECTIVES, PREDICTOR, PROFILE, SETTINGS

pytestmark = pytest.mark.slow

UNIFORM = generate.fixed(400, 10.0, prompt_tokens=4096, output_tokens=256)


def simulation(trace, layout="combined=4", routers=1, **settings):
    setup = Setup(PROFILE, parse_layout(layout, 1), replace(SETTINGS, **settings), routers)
    return Simulation(trace, setup)


def attained(simulation):
    rows = simulation.run(OBJECTIVES).rows
    assert all(row.ok for row in rows)
    return attained_share(rows, OBJECTIVES)


def test_combined_engines_find_the_split_that_least_work_lacks():
    assert attained(simulation(UNIFORM, policy="least-work")) < 0.8
    assert attained(simulation(UNIFORM)) > 0.9


def test_three_routers_do_as_well_and_their_demands_add_up():
    one, three = simulation(UNIFORM), simulation(UNIFORM, routers=3)
    assert attained(three) > attained(one) - 0.08
    alone, together = (
        sum(router.fleet.demand().prefill_engines for router in each.cluster.routers)
        for each in (one, three)
    )
    assert together == pytest.approx(alone, rel=0.2)


def test_decode_engines_help_out_where_the_fixed_split_is_wrong():
    trace = generate.fixed(300, 6, prompt_tokens=4096, output_tokens=256)
    assert attained(simulation(trace, "prefill=1,decode=3", policy="least-work")) < 0.5
    assert attained(simulation(trace, "prefill=1,decode=3")) > 0.9


@pytest.mark.parametrize("predictors", [(), (PREDICTOR.scaled(0.5),), (PREDICTOR.scaled(2),)])
def test_predictions_correct_themselves(predictors):
    plan = [Phase(15, 1.2, tokens, 300) for tokens in (2000, 16_000, 6000) * 3]
    run = simulation(generate.phases(plan), "prefill=2,decode=1", predictors=predictors)
    attained(run)
    fleet = run.cluster.routers[0].fleet
    timing = fleet.latency_model.timing(fleet.engines["decode-0"])
    assert timing.prefill_s(12_000, 0) == pytest.approx(PREDICTOR.prefill_s(12_000), rel=0.1)
    assert timing.step_s(4, 32_000) == pytest.approx(PREDICTOR.decode_step_s(4, 32_000), rel=0.1)
    pulled_per_s = 1 / PREDICTOR.transfer.per_token_s
    assert fleet.latency_model.transfer_tokens_per_s == pytest.approx(pulled_per_s, rel=0.2)


def test_duties_follow_a_shift_in_the_load():
    run = simulation(generate.phases([Phase(40, 4, 8192, 32), Phase(40, 4, 4096, 1200)]))
    decoders = []

    def count():
        engines = run.cluster.routers[0].fleet.engines.values()
        decoders.append(sum(engine.duty is Duty.DECODE for engine in engines))

    for when_s in (38, 78):
        run.clock.at(when_s, count)
    assert attained(run) > 0.85
    assert decoders[0] == 1
    assert decoders[1] >= 3


def test_max_stall_refuses_no_rare_long_prompt_on_a_quiet_fleet():
    objectives = Objectives(2.0, 0.2, 0.025, max_stall_s=0.5)
    # These few streams are enough to put some on every engine.
    trace = generate.phases([Phase(25, 2, 500, 2500), Phase(0.5, 2, 20_000, 100)] * 3)
    rows = simulation(trace, "combined=8", objectives=objectives).run(objectives).rows
    assert any(row.prompt_tokens >= 20_000 for row in rows)
    assert all(row.ok for row in rows)
    assert max(row.max_gap_s for row in rows) < 0.5


def test_an_overload_is_refused_in_time_and_leaves_the_rest_served_and_no_aftermath():
    trace = generate.phases([Phase(45, 9, 4096, 256), Phase(50, 1.5, 4096, 256)])
    rows = simulation(trace, "combined=1").run(OBJECTIVES).rows
    # One engine keeps up with about 2.4 of these a second.
    assert sum(row.meets(OBJECTIVES) for row in rows if row.sent_s < 45) > 0.8 * 2.4 * 45
    refused = [row for row in rows if not row.ok]
    assert len(refused) > 150
    assert all("refused" in row.error and row.e2e_s <= 30 for row in refused)
    assert max(row.queue_s + row.wait_s for row in rows if row.ok) <= 30
    assert attained_share([row for row in rows if row.sent_s > 75], OBJECTIVES) >= 0.9


def test_the_simulated_router_has_the_real_one_s_cap_and_timeout():
    trace = generate.fixed(1100, 10_000, prompt_tokens=64, output_tokens=2000)
    run = simulation(trace, "combined=1", policy="least-work", max_engine_requests=1).run()
    full = [row.e2e_s for row in run.rows if "was full" in (row.error or "")]
    late = [row.e2e_s for row in run.rows if "timeout" in (row.error or "")]
    assert full == [0] * (1100 - 1 - 1024)
    assert len(late) > 1000
    assert late == pytest.approx([30] * len(late))


def test_the_autoscaler_is_shown_the_demand_that_was_refused():
    run, seen = simulation(generate.fixed(900, 9, 4096, 256), "combined=1"), []

    def read():
        router, rows = run.cluster.routers[0], [r for r in run.rows if r.sent_s + r.e2e_s > 35]
        late = sum(row.ok and not row.meets(OBJECTIVES) for row in rows)
        recent = Outcomes(len(rows), sum(row.meets(OBJECTIVES) for row in rows), late)
        counts = {"open_requests": 1, "queued": router.admission.queued, "has_objectives": True}
        seen.append(measure(router.fleet.demand(), [], recent, **counts).demand)

    run.clock.at(95, read)
    run.run(OBJECTIVES)
    # Two engines would be busy with these prompts alone.
    assert seen[0].prefill_engines == pytest.approx(9 * PREDICTOR.prefill_s(4096), rel=0.25)


def test_a_divided_pair_keeps_its_prefill_engine_busy_with_requests_that_are_in_time():
    rows = simulation(generate.fixed(420, 14, 4096, 256), "combined=2").run(OBJECTIVES).rows
    met = sum(row.meets(OBJECTIVES) for row in rows if 10 <= row.sent_s < 25)
    assert met > 0.9 * 15 / PREDICTOR.prefill_s(4096)
