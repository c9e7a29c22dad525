"""What the latency model learns from traffic that shows little, in virtual time."""

from dataclasses import replace

import pytest
from msgspec import structs

from epd_core.predictor import TransferCost
from epd_lab.simulation.run import Simulation
from epd_lab.simulation.setup import Setup, parse_layout
from epd_lab.traces import generate
from epd_lab.traces.generate import Phase
from tests.router.scheduler.world import OBJECTIVES, PREDICTOR, PROFILE, SETTINGS, World


def learnt(output_tokens, start=PREDICTOR, layout="combined=2", profile=PROFILE, **conditions):
    """Gives the rows, and the timing that the router ends with."""
    plan = [Phase(12, 1.0, tokens, output_tokens) for tokens in (2000, 12_000, 6000) * 3]
    settings = replace(SETTINGS, predictors=(start,))
    setup = Setup(profile, parse_layout(layout, 1), settings, kv_block_size=1024, **conditions)
    simulation = Simulation(generate.phases(plan), setup)
    rows, fleet = simulation.run(OBJECTIVES).rows, simulation.cluster.routers[0].fleet
    return rows, fleet.latency_model.timing(next(iter(fleet.engines.values())))


@pytest.mark.parametrize("error", [0.3, 3])
@pytest.mark.parametrize(("output_tokens", "streamed"), [(200, False), (24, True)])
def test_unstreamed_and_short_answers_correct_a_wrong_profile(error, output_tokens, streamed):
    _, timing = learnt(output_tokens, PREDICTOR.scaled(error), streamed=streamed, step_noise=0.1)
    assert timing.prefill_s(8000, 0) == pytest.approx(PREDICTOR.prefill_s(8000), rel=0.15)
    assert timing.step_s(1, 8000) == pytest.approx(PREDICTOR.decode_step_s(1, 8000), rel=0.2)


def test_with_speculation_the_time_of_a_token_is_learnt_and_not_that_of_a_step():
    rows, timing = learnt(300, tokens_per_step=3)
    assert {row.output_tokens for row in rows} == {300}
    assert timing.step_s(1, 8000) == pytest.approx(PREDICTOR.decode_step_s(3, 8000) / 3, rel=0.2)


@pytest.mark.parametrize("streamed", [True, False])
def test_a_link_that_is_too_slow_for_the_objective_gets_no_hand_off(streamed):
    slow = structs.replace(PREDICTOR, transfer=TransferCost(0.05, 2e-3))
    profile = structs.replace(PROFILE, predictors={1: slow})
    rows, _ = learnt(100, layout="prefill=1,decode=2", profile=profile, streamed=streamed)
    assert [row for row in rows if row.prefill_engine] == []


def pulls(world, seconds, then):
    for _ in range(8):
        flight = world.put(10_000, "a", "b")
        world.now_s += 1
        flight.prefilled()
        world.fleet.observe(world["b"], running=0, waiting=1, kv_usage=0)
        world.now_s += seconds
        then(flight)
        flight.finish()
    return world.fleet.latency_model.timing(world["b"]).transfer_s(10_000)


def test_a_pull_that_is_given_up_shows_that_the_link_is_slow_but_never_that_it_is_fast():
    assert pulls(World("prefill", "decode"), 20, lambda _: None) > 10
    assert pulls(World("prefill", "decode"), 0.01, lambda _: None) > PREDICTOR.transfer_s(10_000)


def test_only_the_part_of_a_pull_that_no_prefill_explains_is_the_link_s():
    world = World("prefill", "decode")

    def behind_a_prefill(flight):
        other = world.put(20_000, "b")
        world.now_s += 2
        other.first_token()
        flight.first_token()
        other.finish()

    assert pulls(world, 0, behind_a_prefill) < 0.3
    assert pulls(world, 5, behind_a_prefill) == pytest.approx(5, rel=0.4)
