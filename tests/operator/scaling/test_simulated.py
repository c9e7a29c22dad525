"""`epd-lab simulate --autoscale`: the real autoscaler and scheduler over simulated engines."""

import json

import pytest

from epd_lab.cli import main

pytestmark = pytest.mark.slow

OBJECTIVES = ["--ttft=2s", "--ttft-per-1k=200ms", "--tpot=25ms"]


@pytest.fixture
def simulate(tmp_path, capsys):
    def simulated(phases, *flags):
        """Each phase is (from second, to second, seconds between requests, tokens in, out)."""
        rows = [
            {"timestamp": at_s * 1000, "input_length": prompt, "output_length": answer}
            for start_s, end_s, gap_s, prompt, answer in phases
            for at_s in range(start_s, end_s, gap_s)
        ]
        trace = tmp_path / "trace.jsonl"
        trace.write_text("".join(json.dumps(row | {"hash_ids": []}) + "\n" for row in rows))
        code = main(["simulate", f"--trace={trace}", "--block-size=512", *OBJECTIVES, *flags])
        output = capsys.readouterr()
        return json.loads(output.out) if "--json" in flags else (code, output.out + output.err)

    return simulated


def test_prefill_heavy_and_then_decode_heavy_traffic_each_grow_their_side(simulate):
    result = simulate(
        [(0, 500, 2, 40_000, 10), (500, 1000, 2, 20_000, 4000)],
        "--layout=prefill=1,decode=1",
        "--autoscale=1:8",
        "--pod-start=30s",
        "--policy=elastic",
        "--routers=3",
        "--json",
    )
    first = [d["targets"] for d in result["scaling"] if d["at_s"] < 500][-1]
    last = result["scaling"][-1]["targets"]
    assert first["prefill"] >= 4
    assert first["decode"] == 1
    assert last["decode"] >= 2
    assert last["prefill"] < first["prefill"]


@pytest.mark.parametrize(("start", "completed"), [("20s", 2), ("60s", 1)])
def test_a_request_at_zero_is_answered_if_an_engine_starts_in_time(simulate, start, completed):
    result = simulate(
        [(0, 3601, 3600, 1000, 10)],
        "--layout=combined=1",
        "--autoscale=0:2",
        f"--pod-start={start}",
        "--json",
    )
    assert [d["targets"]["combined"] for d in result["scaling"]] == [0, 1]
    assert result["completed"] == completed
    assert 300 < result["gpu_hours"] * 3600 < 420


def test_the_text_gives_each_decision_and_the_budget_holds(simulate):
    flags = "--layout=combined=1", "--autoscale=combined=1:8", "--max-gpus=2"
    code, text = simulate([(0, 200, 2, 40_000, 10)], *flags)
    assert code == 0
    assert "1 scaling decisions" in text
    assert "combined=2: with the reserve, prefill needs" in text


@pytest.mark.parametrize(
    ("flags", "saying"),
    [
        (["--autoscale=8"], "is not MIN:MAX"),
        (["--autoscale=4:2"], "MAX must be from 4"),
        (["--autoscale=decode=1:2"], "--layout has no engine"),
        (["--autoscale=3:4"], "outside its --autoscale bounds"),
        (["--autoscale=1:4", "--max-gpus=1"], "--max-gpus is 1"),
        (["--max-gpus=4"], "needs --autoscale"),
    ],
)
def test_bad_bounds_are_refused(simulate, flags, saying):
    code, text = simulate([(0, 2, 1, 100, 10)], "--layout=combined=2", *flags)
    assert code == 2
    assert saying in text
