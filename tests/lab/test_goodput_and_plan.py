import json

import pytest
import yaml

from epd_core.profiles import shipped_profile
from epd_core.resource import InferenceCluster
from epd_lab.cli import main
from epd_lab.engine.options.config import configure
from epd_lab.simulation.goodput import highest_passing
from epd_lab.simulation.planning import splits
from epd_lab.traces.generate import fixed
from epd_lab.traces.write import write_trace
from tests.lab.lab_helpers import lab, lab_json

pytestmark = pytest.mark.slow

LEAST_WORK = "--policy", "least-work"


@pytest.fixture
def trace(tmp_path):
    write_trace(tmp_path / "trace.jsonl", fixed(100, 1, 4096, 64))
    return "--trace", tmp_path / "trace.jsonl"


@pytest.mark.parametrize("limit", [0.03, 0.99, 1, 7.3, 500])
@pytest.mark.parametrize("stride", [1.08, 2])
def test_the_search_ends_just_under_the_limit(limit, stride):
    assert limit / 1.02 <= highest_passing(lambda rate: rate <= limit, 1, 0.02, stride) <= limit


def test_nine_in_ten_meet_the_objectives_at_the_goodput_and_not_above(trace, capsys):
    common = *trace, "--layout=combined=1", "--ttft=1s", "--tpot=25ms", "--duration=100s"
    found = lab_json(capsys, "goodput", *common)

    def attained(rate):
        return lab_json(capsys, "simulate", *common, "--rate", rate)["attainment"]["both"]

    assert attained(found["goodput_rps"]) >= 0.9 > attained(found["goodput_rps"] * 1.2)


def test_a_short_trace_cannot_hide_a_growing_queue(tmp_path, capsys):
    write_trace(tmp_path / "t.jsonl", fixed(10, 1, 8192, 1))
    argv = "goodput", "--trace", tmp_path / "t.jsonl", "--layout=combined=1", "--ttft=10s"
    capacity_rps = 1 / shipped_profile("h20-qwen3-30b").predictor().prefill_s(8192)
    assert lab_json(capsys, *argv)["goodput_rps"] == pytest.approx(capacity_rps, rel=0.1)


def test_objectives_that_no_rate_meets_give_zero_and_no_plan(trace, capsys):
    found = lab_json(capsys, "goodput", *trace, "--layout=combined=1", "--tpot=1ms")
    assert found["goodput_rps"] == 0
    assert "missed even at" in found["warnings"][-1]
    code, out, err = lab(capsys, "plan", *trace, "--gpus=1", "--tpot=1ms")
    assert (code, out, "loosen them, or raise --gpus" in err) == (1, "", True)


def test_the_search_shows_each_rate_that_it_tries(trace, capsys):
    argv = "goodput", *trace, "--layout=combined=1", "--ttft=1s", "--duration=10s"
    trials = lab_json(capsys, *argv)["trials"]
    assert lab(capsys, *argv)[2].count(" requests/s: ") == len(trials)


def test_goodput_needs_objectives(trace, capsys):
    code, _, err = lab(capsys, "goodput", *trace, "--layout=combined=1")
    assert (code, "--ttft" in err) == (2, True)


def test_splits_stay_within_the_budget_and_waste_no_engine():
    assert [(p.engines, d.engines) for p, d in splits(8, 4, 1)] == [(1, 4)]
    assert [(p.engines, d.engines) for p, d in splits(9, 2, 4)] == [(2, 1)]
    assert [(p.engines, d.engines) for p, d in splits(3, 1, 1)] == [(2, 1), (1, 2)]


def test_a_tight_tpot_is_planned_as_a_split_that_can_be_applied(trace, capsys):
    argv = "--gpus=3", "--ttft=2s", "--tpot=9ms", "--duration=30s", "--name=docs", *LEAST_WORK
    code, out, _ = lab(capsys, "plan", *trace, *argv, "--overload-factor=3")
    cluster = InferenceCluster.model_validate(yaml.safe_load(out))
    assert (code, cluster.metadata.name) == (0, "docs")
    assert (cluster.spec.slo.ttft, cluster.spec.slo.tpot) == ("2s", "9ms")
    router = cluster.spec.router
    assert (router.policy, router.tuning.overload_factor) == ("least-work", 3)
    assert [(pool.role, pool.replicas) for pool in cluster.spec.pools] == [
        ("prefill", 2),
        ("decode", 1),
    ]


def test_a_loose_tpot_is_planned_as_combined_and_long_waits_make_it_unreliable(trace, capsys):
    argv = "--gpus=2", "--ttft=5s", "--tpot=1s", "--duration=30s", *LEAST_WORK
    plan = lab_json(capsys, "plan", *trace, *argv, "--max-num-seqs=256")
    assert (plan["layout"], plan["reliable"]) == ("combined=2", False)
    assert plan["wait_p99_s"] > 1


def test_a_clear_winner_at_a_modest_rate_is_reliable_and_too_high_a_rate_fails(trace, capsys):
    argv = "plan", *trace, "--gpus=2", "--ttft=1s", "--tpot=1s", "--duration=20s", *LEAST_WORK
    assert lab_json(capsys, *argv, "--rate=1")["reliable"] is True
    assert "of the 99 requests/s" in lab_json(capsys, *argv, "--rate=99", code=1)["failure"]


def test_a_winner_that_a_small_error_would_unseat_is_unreliable(trace, capsys):
    lone_step_s = shipped_profile("h20-qwen3-30b").predictor().decode_step_s(1, 4128)
    argv = "--gpus=2", f"--tpot={lone_step_s * 1.03:f}s", "--duration=40s", *LEAST_WORK
    plan = lab_json(capsys, "plan", *trace, *argv)
    assert plan["reliable"] is False
    assert "decode +5%" in plan["doubts"][0]


def test_the_search_covers_tensor_parallelism(trace, capsys):
    argv = "--profile=h100-qwen3-32b", "--gpus=4", "--ttft=1s", "--tpot=13ms", "--duration=20s"
    plan = lab_json(capsys, "plan", *trace, *argv, *LEAST_WORK)
    assert plan["resource"]["spec"]["pools"] == [
        {"name": "combined", "role": "combined", "replicas": 1, "gpus": 4}
    ]
    assert "combined=2:tp2" in [candidate["layout"] for candidate in plan["candidates"]]


def test_engines_start_with_the_arguments_of_a_plan(trace, capsys):
    argv = "--gpus=1", "--ttft=9s", "--duration=5s", "--max-num-batched-tokens=100", *LEAST_WORK
    plan = lab_json(capsys, "plan", *trace, *argv)
    arguments = plan["resource"]["spec"]["engine"]["args"]
    engine = configure(arguments, {})
    assert (engine.flags.max_model_len, engine.limits.max_num_seqs <= 100) == (-1, True)
    assert "overstates goodput" in plan["warnings"][0]
    code, _, err = lab(capsys, "plan", *trace, *argv, "--max-num-seqs=64,128")
    assert (code, "vLLM refuses" in err) == (2, True)


def test_prompts_that_the_model_cannot_hold_are_named_as_the_cause(trace, capsys):
    argv = "--profile=a100-llama2-70b", "--gpus=2", "--ttft=1h", "--duration=5s", *LEAST_WORK
    code, _, err = lab(capsys, "plan", *trace, *argv)
    assert (code, "longer than max-model-len" in err, "loosen" in err) == (1, True, False)


def test_a_higher_attainment_gives_a_lower_goodput_and_a_percentage_is_refused(trace, capsys):
    argv = "goodput", *trace, "--layout=combined=1", "--ttft=1s", "--duration=60s", *LEAST_WORK
    usual, strict = (lab_json(capsys, *argv, *more) for more in ((), ["--attainment=0.99"]))
    assert 0 < strict["goodput_rps"] < usual["goodput_rps"]
    with pytest.raises(SystemExit):
        main([*map(str, argv), "--attainment=99"])
    assert "such as 0.99" in capsys.readouterr().err


def test_a_plan_has_the_smallest_tier_that_holds_what_comes_back(tmp_path, capsys):
    # Each of 12 prompts comes back after all the others, which is three times the KV pool.
    lengths = {"input_length": 2049, "output_length": 1}
    rows = (
        lengths | {"timestamp": 1000 * n, "hash_ids": [5 * (n % 12) + block for block in range(5)]}
        for n in range(1000)
    )
    path, profile = tmp_path / "returning.jsonl", tmp_path / "small.json"
    path.write_text("\n".join(map(json.dumps, rows)))
    profile.write_bytes(shipped_profile("h20-qwen3-30b").to_json().replace(b"415000", b"8200"))
    argv = "plan", "--trace", path, "--profile", profile, "--gpus=1", "--ttft=2s", "--duration=6s"
    argv += "--kv-block-size=512", "--max-num-seqs=256", *LEAST_WORK
    plan = lab_json(capsys, *argv)
    assert plan["resource"]["spec"]["kvStore"] == {"cpu": {"size": "4Gi"}}
    none, double, fourfold, *_ = plan["cpu_tiers"]
    assert none["hit_rate"] == double["hit_rate"] == 0 < fourfold["hit_rate"]
    assert "kvStore" not in lab_json(capsys, *argv, "--cpu-cache-tokens=0")["resource"]["spec"]
