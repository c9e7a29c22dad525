import base64
import re
import shutil

import pytest

from epd_core.objectives import Objectives
from epd_lab.runs.file import append, write_run
from epd_lab.runs.model import Run, RunEnd, RunStart
from epd_lab.textfile import writing
from tests.lab.lab_helpers import lab, lab_json, mooncake_row, row, run_file, write_jsonl

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    """Four requests complete, with a TTFT of 1 to 4 s. The fifth fails."""
    rows = [row(n, float(n), n / 100, cached_tokens=100 * n, queue_s=0.5) for n in (1, 2, 3, 4)]
    objectives = Objectives(ttft_s=1.0, tpot_s=0.025)
    return run_file(tmp_path / "run.jsonl", [*rows, row(5, None)], objectives=objectives)


def test_quantiles_interpolate_linearly_over_completed_requests(capsys, run):
    summary = lab_json(capsys, "report", run)
    expected = {"count": 4, "mean": 2.5, "p50": 2.5, "p90": 3.7, "p99": 3.97, "max": 4}
    assert summary["ttft_s"] == pytest.approx(expected)
    assert summary["completion_rate"] == 0.8
    assert summary["failures"] == {"HTTP 503: full": 1}
    assert summary["cache_hit_rate"] == 0.25
    assert list(summary["breakdown"]) == ["queue_s"]


def test_attainment_counts_failures_and_flags_replace_recorded_objectives(capsys, run):
    assert lab_json(capsys, "report", run)["attainment"]["both"] == 0.2
    met = lab_json(capsys, "report", run, "--ttft-per-1k", "2s")["attainment"]
    assert (met["ttft"], met["tpot"], met["both"]) == (0.6, 0.4, 0.4)


def test_a_pause_that_the_mean_hides_is_shown_and_misses_max_stall(capsys, tmp_path):
    rows = [row(0, max_gap_s=0.02), row(1, max_gap_s=3.0), row(2, 0.1, None, output_tokens=1)]
    run = run_file(tmp_path / "run", [*rows, row(3, max_gap_s=0.5)])
    assert re.search(r"Longest pause +3.00 s", lab(capsys, "report", run)[1])
    met = lab_json(capsys, "report", run, "--tpot", "25ms", "--max-stall", "500ms")["attainment"]
    assert (met["ttft"], met["tpot"], met["stall"], met["both"]) == (1, 1, 0.75, 0.75)


@pytest.mark.parametrize("command", ["report", "compare"])
def test_max_stall_is_not_passed_by_a_run_that_recorded_no_pauses(capsys, run, command):
    runs = [run] if command == "report" else [run, shutil.copy(run, run.with_name("other"))]
    code, _, err = lab(capsys, command, *runs, "--max-stall", "1s")
    assert code == 2
    assert "does not record its pauses" in err


def test_attainment_is_shown_by_prompt_length_with_the_longest_tenth_apart(capsys, tmp_path):
    rows = [row(n, 9.0 if n == 20 else 0.1, prompt_tokens=100 * n) for n in range(1, 21)]
    run = run_file(tmp_path / "run", rows, objectives=Objectives(ttft_s=1.0))
    groups = lab_json(capsys, "report", run)["by_prompt_length"]
    assert [group["sent"] for group in groups] == [5, 5, 5, 3, 2]
    assert [group["attainment"] for group in groups] == [1, 1, 1, 1, 0.5]
    assert re.search(r"1,900 to 2,000 +2 +100.0% .* 50.0%", lab(capsys, "report", run)[1])


def test_the_latency_table_names_the_completion_rate(capsys, run):
    _, out, _ = lab(capsys, "report", run)
    assert re.search(r"Latency \(80.0% completed\).*\nTTFT +2.50 s +2.50 s +3.70 s +3.97 s", out)


def test_engine_means_cover_only_the_run(capsys, tmp_path):
    def metrics(total_s, count):
        name = "vllm:request_queue_time_seconds"
        return {"e": {f"{name}_sum": total_s, f"{name}_count": count}}

    start = RunStart(source="replay", engine_metrics=metrics(100, 10))
    write_run(tmp_path / "r", Run(start, [row(0)], RunEnd(engine_metrics=metrics(106, 13))))
    assert lab_json(capsys, "report", tmp_path / "r")["engine_times"]["e"]["mean_wait_s"] == 2


@pytest.mark.parametrize("connector", ["nixl", "mooncake"])
def test_an_engines_transfer_time_is_read_from_either_connector(capsys, tmp_path, connector):
    name = f"vllm:{connector}_xfer_time_seconds"
    end = RunEnd(engine_metrics={"e": {f"{name}_sum": 1, f"{name}_count": 4}})
    start = RunStart(source="replay", engine_metrics={"e": {}})
    write_run(tmp_path / "r", Run(start, [row(0)], end))
    times = lab_json(capsys, "report", tmp_path / "r")["engine_times"]["e"]
    assert times["mean_transfer_s"] == 0.25


def test_a_killed_run_is_read_up_to_its_last_whole_row(capsys, run):
    lines = run.read_text().splitlines()
    for cut in range(1, len(lines[3])):
        run.write_text("\n".join([*lines[:3], lines[3][:cut]]))
        summary = lab_json(capsys, "report", run)
        assert summary["sent"] == 2
        assert "no end record" in summary["warnings"][0]


def test_a_killed_gzipped_run_is_read_too(capsys, tmp_path):
    with writing(tmp_path / "run.gz") as stream:
        append(stream, [RunStart(source="replay"), row(0), row(1)])
        assert lab_json(capsys, "report", tmp_path / "run.gz")["sent"] == 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":2', "version 2"),
        ('"id":"2"', '"id":"1"', "line 3: request '1' appears twice"),
        ('"ttft_s":2.0', '"ttft_s":-2.0', "line 3: "),
        ('"ttft_s":2.0,', "", "line 3: a request with status ok needs `ttft_s`"),
        ('"id":"2"', '"id":', "line 3: "),
    ],
)
def test_a_damaged_run_is_refused_by_line(capsys, run, old, new, message):
    run.write_text(run.read_text().replace(old, new))
    code, _, err = lab(capsys, "report", run)
    assert code == 2
    assert message in err


def test_traces_runs_and_joined_runs_are_not_mistaken_for_each_other(capsys, run, tmp_path):
    trace = write_jsonl(tmp_path / "t", [mooncake_row(0, 1, [1])])
    assert "is not a run file" in lab(capsys, "report", trace)[2]
    assert "is a run, not a trace" in lab(capsys, "trace", run)[2]
    assert "also an input" in lab(capsys, "report", run, "--html", run)[2]
    run.write_text(run.read_text() * 2)
    assert "a second run starts here" in lab(capsys, "report", run)[2]


@pytest.mark.parametrize(
    ("rows", "plot_count"),
    [
        ([row(0, engine="$d", prefill_engine="p", prefill_s=0.05), row(1, 9.0), row(2, None)], 7),
        ([row(0, 0.0, None, output_tokens=1)], 4),
        ([row(0, None)], 2),
    ],
    ids=["mixed", "one instant token", "nothing completed"],
)
def test_the_page_is_self_contained_and_escapes_what_it_shows(capsys, tmp_path, rows, plot_count):
    run = run_file(tmp_path / "run", rows, label="<script>", objectives=Objectives(1, 0.1, 0.02))
    lab_json(capsys, "report", run, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert [source.partition(",")[0] for source in sources] == [
        "data:image/svg+xml;base64"
    ] * plot_count
    assert all(b"<svg" in base64.b64decode(source.partition(",")[2]) for source in sources)
    assert "&lt;script&gt;" in page
    assert "<script" not in page
