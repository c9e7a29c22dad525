from dataclasses import replace

import pytest

from epd_core.profiles import shipped_profile
from epd_core.roles import Role
from epd_lab.runs.file import read_run
from epd_lab.runs.model import STAGES
from epd_lab.simulation import engine
from epd_lab.simulation.run import Simulation
from epd_lab.simulation.setup import Setup, parse_layout
from epd_lab.traces.generate import fixed
from epd_lab.traces.model import Conversation, Request, Trace
from epd_lab.traces.write import write_trace
from epd_proxy.scheduler import POLICIES, Disaggregate, Settings
from tests.lab.lab_helpers import agent_record, lab, lab_json, write_jsonl

H20 = shipped_profile("h20-qwen3-30b")
PREDICTOR = H20.predictor()


def setup(layout, **more):
    return Setup(H20, parse_layout(layout, 1), **more)


def requests(*shapes):
    """Each shape is (start, prompt tokens, output tokens)."""
    each = enumerate(shapes)
    return Trace(
        "t", "", tuple(Conversation(f"{n}", s, (Request(f"{n}", *r),)) for n, (s, *r) in each)
    )


def rows(trace, layout, **more):
    return sorted(Simulation(trace, setup(layout, **more)).run().rows, key=lambda row: row.sent_s)


def test_a_lone_request_takes_what_the_profile_says():
    (row,) = rows(requests((0, 20_000, 1001)), "combined=1")
    assert row.ttft_s == pytest.approx(0.042 + PREDICTOR.prefill_s(20_000))
    assert row.tpot_s == pytest.approx(PREDICTOR.decode_step_s(1, 20_499.5))


def test_a_hand_off_adds_the_transfer_and_one_decode_step():
    (row,) = rows(requests((0, 20_000, 10)), "prefill=1,decode=1")
    added_s = PREDICTOR.transfer_s(20_000) + PREDICTOR.decode_step_s(1, 19_999)
    assert row.ttft_s == pytest.approx(0.042 + PREDICTOR.prefill_s(20_000) + added_s)
    assert (row.prefill_engine, row.engine) == ("prefill-0", "decode-0")


def test_a_prefill_stalls_the_streams_beside_it_unless_it_runs_elsewhere():
    trace = requests((0, 1000, 500), (1, 30_000, 1))
    together, apart = rows(trace, "combined=1")[0], rows(trace, "prefill=1,decode=1")[0]
    stall_s = (together.tpot_s - apart.tpot_s) * 499
    assert stall_s == pytest.approx(PREDICTOR.prefill_s(30_000), rel=0.02)
    assert together.max_gap_s == pytest.approx(PREDICTOR.prefill_s(8192, 16_384), rel=0.02)
    assert apart.max_gap_s < 0.01


def test_a_preempted_stream_pauses_until_it_runs_again():
    first, second = rows(requests((0, 900, 900), (0, 900, 900)), "combined=1", kv_pool_tokens=3000)
    assert first.max_gap_s < 0.1
    assert second.max_gap_s > 250 * first.tpot_s


@pytest.mark.parametrize("layout", ["combined=1", "prefill=1,decode=1"])
def test_skipping_over_steps_changes_no_time(layout, monkeypatch):
    trace = fixed(60, 5, 900, 300)
    skipped = rows(trace, layout, kv_pool_tokens=8000)
    monkeypatch.setattr(engine, "MAX_STEPS_AT_ONCE", 1)
    stepped = rows(trace, layout, kv_pool_tokens=8000)
    assert [row.e2e_s for row in skipped] == pytest.approx([row.e2e_s for row in stepped])
    assert [row.max_gap_s for row in skipped] == pytest.approx([row.max_gap_s for row in stepped])


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("layout", ["combined=3", "prefill=1,decode=1,combined=1"])
@pytest.mark.parametrize("mode", Disaggregate)
def test_every_request_ends_accounted_for_and_leaves_nothing_behind(policy, layout, mode):
    config = setup(layout, settings=Settings(policy, mode), routers=2)
    simulation = Simulation(fixed(60, 20, 3000, 40, shared_prefix_tokens=1024), config)
    run = simulation.run()
    assert len(run.rows) == 60
    for row in run.rows:
        assert sum(getattr(row, stage) for stage in STAGES) == pytest.approx(row.ttft_s)
    assert all(e.is_idle and e.core.pool.usage == 0 for e in simulation.cluster.engines)
    views = [view for r in simulation.cluster.routers for view in r.fleet.engines.values()]
    assert not any(view.legs for view in views)


def test_a_full_pool_preempts_and_still_finishes():
    run = Simulation(fixed(8, 100, 500, 1500), setup("combined=1", kv_pool_tokens=6000)).run()
    assert all(row.ok and row.output_tokens == 1500 for row in run.rows)
    assert run.end.engine_metrics["combined-0"]["vllm:num_preemptions_total"] > 0


def test_leases_fill_the_prefill_engine_while_the_decoder_has_no_room():
    trace = requests(*((0.5 * n, 4000, 3000) for n in range(6)))
    run = Simulation(trace, setup("prefill=1,decode=1", kv_pool_tokens=10_000)).run()
    assert run.end.figures["engines"]["prefill-0"]["waited_s"]["kv-bound"] > 10


def test_placement_does_not_depend_on_output_lengths_yet_to_come():
    short, long = (requests(*((0, 999, out * n + 9) for n in range(9))) for out in (0, 300))
    engines = [{row.id: row.engine for row in rows(trace, "combined=3")} for trace in (short, long)]
    assert engines[0] == engines[1]


def test_a_router_learns_of_anothers_cache_only_when_the_events_arrive():
    trace = fixed(12, 0.2, 4200, 2, shared_prefix_tokens=4096)

    def unexpected_hits(delay_s):
        done = rows(trace, "combined=1", routers=3, event_delay_s=delay_s)
        return sum(row.cached_tokens > row.predicted_cached_tokens for row in done)

    assert unexpected_hits(0.0) < unexpected_hits(1000.0)


def test_requests_wait_for_a_starting_pod_until_the_queue_times_out():
    early, late = rows(requests((0, 100, 2), (40, 100, 2)), "combined=1", pod_start_s=60)
    assert "queue timeout" in early.error
    assert late.queue_s == pytest.approx(20)


def test_an_added_engine_serves_once_started_and_a_drained_one_finishes_first():
    simulation = Simulation(fixed(100, 2, 1000, 800), setup("combined=1"))
    cluster, clock = simulation.cluster, simulation.clock
    clock.at(5, cluster.start_engine, Role.COMBINED, 1, 10)
    clock.at(20, cluster.drain_engine, cluster.engines[0])
    done = simulation.run().rows
    assert all(row.ok for row in done)
    assert {row.engine for row in done if row.sent_s < 15} == {"combined-0"}
    assert {row.engine for row in done if row.sent_s > 20} == {"combined-1"}
    assert cluster.gpu_seconds == pytest.approx(cluster.engines[0].ended_s + clock.now_s - 5)


def test_requests_that_cannot_be_served_fail_without_stopping_the_rest():
    trace = requests((0, 300_000, 1), (1, 60_000, 1), (2, 100, 40_000), (3, 100, 2))
    config = setup("prefill=1,decode=1", kv_pool_tokens=50_000, request_timeout_s=20)
    done = {row.id: row for row in Simulation(trace, config).run().rows}
    assert [done[name].status for name in "0123"] == ["error", "error", "timeout", "ok"]


@pytest.mark.parametrize("timeout_s", [0.01, 0.1, 0.25, 0.3, 1])
def test_a_timeout_at_any_stage_of_a_hand_off_frees_its_blocks(timeout_s):
    config = replace(setup("prefill=1,decode=1"), request_timeout_s=timeout_s)
    simulation = Simulation(requests((0, 3000, 999), (5, 300_000, 1)), config)
    assert simulation.run().rows[0].status == "timeout"
    assert [engine.core.pool.usage for engine in simulation.cluster.engines] == [0, 0]


def test_a_conversation_waits_for_each_answer_and_reuses_its_cache(tmp_path, capsys):
    trace = write_jsonl(tmp_path / "t.jsonl", [agent_record("a", [0, 1, 2], think_s=7.0)])
    output = tmp_path / "run.jsonl"
    lab_json(capsys, "simulate", "--trace", trace, "--layout", "combined=4", "--output", output)
    first, second, third = read_run(output).rows
    assert second.sent_s == pytest.approx(first.e2e_s + 7)
    assert (third.engine, third.cached_tokens) == (first.engine, 128)


def test_the_command_is_repeatable_and_flags_extrapolation(tmp_path, capsys):
    write_trace(tmp_path / "t.jsonl", fixed(50, 30, 500, 200))
    argv = "simulate", "--trace", tmp_path / "t.jsonl", "--layout=combined=2", "--routers=3"
    summary = lab_json(capsys, *argv)
    assert summary == lab_json(capsys, *argv)
    assert summary["completed"] == 50
    assert "but was measured only up to 8" in summary["warnings"][0]


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--layout=prefill=3", "at least one decode"),
        ("--layout=combined=0", "at least one decode"),
        ("--layout=mixed=2", "ROLE=COUNT"),
        ("--layout=decode=1,decode=2", "twice"),
        ("--layout=combined=2:tp4", "no tensor-parallel size 4"),
        ("--layout=combined=99999", "limit"),
        ("--profile=h21", "h20-qwen3-30b"),
    ],
)
def test_a_bad_flag_is_named(tmp_path, capsys, flag, complaint):
    code, _, err = lab(capsys, "simulate", "--trace", tmp_path, "--layout=combined=1", flag)
    assert (code, complaint in err) == (2, True), err


def test_a_short_queue_timeout_shortens_holds_as_in_the_router(tmp_path, capsys):
    write_trace(tmp_path / "t.jsonl", fixed(2, 1, 100, 2))
    argv = "--trace", tmp_path / "t.jsonl", "--layout=combined=1", "--output", tmp_path / "r.jsonl"
    lab_json(capsys, "simulate", *argv, "--queue-timeout=5s")
    assert read_run(tmp_path / "r.jsonl").start.settings["max_hold_s"] == 4


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--kv-block-size=500000"], "holds no block"),
        (["--max-num-seqs=64", "--max-num-batched-tokens=32"], "vLLM refuses"),
    ],
)
def test_an_engine_that_could_not_start_is_not_simulated(tmp_path, capsys, flags, complaint):
    write_trace(tmp_path / "t.jsonl", fixed(2, 1, 100, 2))
    argv = "--trace", tmp_path / "t.jsonl", "--layout=combined=1"
    code, _, err = lab(capsys, "simulate", *argv, *flags)
    assert (code, complaint in err) == (2, True), err


def test_a_run_in_which_nothing_completes_exits_with_1_and_says_why(tmp_path, capsys):
    write_trace(tmp_path / "t.jsonl", fixed(2, 1, 1000, 2))
    argv = "--trace", tmp_path / "t.jsonl", "--layout=combined=1", "--kv-pool-tokens=500"
    summary = lab_json(capsys, "simulate", *argv, code=1)
    assert summary["failures"] == {"larger than an engine's KV pool": 2}


@pytest.mark.parametrize(
    "warning", ["all due at once", "changes think times", "an empty prompt or answer"]
)
def test_a_load_that_differs_from_the_recorded_traffic_is_warned_of(tmp_path, capsys, warning):
    empty = {"id": "b", "requests": [{"t": 0, "in": 0, "out": 1}]}
    trace = write_jsonl(tmp_path / "t.jsonl", [agent_record("a", [0, 1]), empty])
    argv = "--trace", trace, "--layout=combined=1", "--speedup=2", "--output", tmp_path / "run"
    assert warning in lab(capsys, "simulate", *argv)[2]
    assert any(warning in text for text in read_run(tmp_path / "run").end.warnings)


def test_compare_notices_simulations_at_unlike_rates(tmp_path, capsys):
    write_trace(tmp_path / "t.jsonl", fixed(4, 1, 100, 2))
    argv = "simulate", "--trace", tmp_path / "t.jsonl", "--layout=combined=1"
    for rate in "19":
        lab_json(capsys, *argv, "--rate", rate, "--output", tmp_path / rate)
    assert "the runs differ in rate" in lab(capsys, "compare", tmp_path / "1", tmp_path / "9")[1]
