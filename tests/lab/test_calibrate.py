import asyncio
import json
from itertools import product

import msgspec
import pytest

from epd_core.predictor import MixedCost
from epd_core.profiles import shipped_profile
from epd_lab.calibration.closed_runs import simulated
from epd_lab.calibration.live import pool_tokens
from epd_lab.calibration.samples import ClosedRun, Kind, Sample
from epd_lab.errors import InputError
from epd_lab.profiles import load_profile
from tests.lab.lab_helpers import lab, lab_json, lab_process
from tests.support.engines import simulated_engine

pytestmark = pytest.mark.slow

H20 = shipped_profile("h20-qwen3-30b")
TRUTH = msgspec.structs.replace(H20.predictor(), mixed=MixedCost(0.003, 0.5))
HEADER = "kind,new_tokens,cached_tokens,batch,context_tokens,time_ms"
DECODES = ["decode,,,1,100,6", "decode,,,8,800,8"]
QWEN3_MOE = {
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "vocab_size": 151_936,
    "max_position_embeddings": 262_144,
}


def table(tmp_path, *lines, **options):
    path = tmp_path / "times.csv"
    path.write_text("\n".join(lines) + "\n", **options)
    return path


def true_rows():
    shapes = [Sample(Kind.PREFILL, 2**power) for power in range(6, 16)]
    shapes += [Sample(Kind.PREFILL, q, c) for q, c in product((100, 3000), (1024, 9000, 50_000))]
    shapes += [Sample(Kind.DECODE, 0, 0, n, n * c) for n, c in product((1, 8, 64), (100, 5000))]
    shapes += [Sample(Kind.MIXED, q, 0, n, n * 99) for q, n in product((100, 900), (4, 50))]
    shapes += [Sample(Kind.TRANSFER, tokens) for tokens in (512, 4096, 30_000)]
    return [
        f"{s.kind},{s.new_tokens},{s.cached_tokens},{s.batch},{s.context_tokens},"
        f"{1000 * s.predicted_s(TRUTH, 8192)}"
        for s in shapes
    ]


def fitted(capsys, path, *flags, size=1):
    output = path.with_name("fitted.json")
    code, _, err = lab(capsys, "calibrate", "--csv", path, "--output", output, *flags)
    assert code in (0, 1), err
    return load_profile(str(output)).predictor(size)


def ttft_ms(predictor, new, cached=0):
    return 1000 * (predictor.request_overhead_s + predictor.prefill_s(new, cached))


def test_a_fit_recovers_every_term_of_the_engine_that_made_the_data(tmp_path, capsys):
    path = table(tmp_path, HEADER, *true_rows())
    report = lab_json(capsys, "calibrate", "--csv", path)
    errors = {error["term"]: error["max"] for error in report["calibrations"][0]["errors"]}
    assert set(errors) == {"prefill", "prefill over cache", "decode", "mixed", "transfer"}
    assert max(errors.values()) < 0.02
    predictor, step = fitted(capsys, path), ([(777, 20_000), (50, 0)], 30, 90_000)
    assert predictor.step_s(*step) == pytest.approx(TRUTH.step_s(*step), rel=0.01)
    assert predictor.mixed.batch_scale == pytest.approx(0.5, abs=0.02)


def test_prefill_is_exact_at_its_anchors_and_a_jagged_one_fails_the_gate(tmp_path, capsys):
    anchors = {128: 50, 256: 51, 512: 140, 1024: 141, 2048: 400}
    path = table(tmp_path, HEADER, *DECODES, *(f"prefill,{q},,,,{t}" for q, t in anchors.items()))
    predictor = fitted(capsys, path)
    assert {q: ttft_ms(predictor, q) for q in anchors} == pytest.approx(anchors)
    assert lab_json(capsys, "calibrate", "--csv", path, code=1)["passed"] is False
    assert lab_json(capsys, "calibrate", "--csv", path, "--gate", 500)["passed"] is True


def test_repeats_count_by_their_median_and_a_dip_is_levelled(tmp_path, capsys):
    times = [(100, 20), (100, 20), (100, 900), (200, 60), (300, 50), (400, 90)]
    path = table(tmp_path, HEADER, *DECODES, *(f"prefill,{q},,,,{t}" for q, t in times))
    predictor = fitted(capsys, path)
    assert ttft_ms(predictor, 100) == pytest.approx(20)
    assert 50 < ttft_ms(predictor, 200) == pytest.approx(ttft_ms(predictor, 300))


def test_a_table_saved_by_a_spreadsheet_gives_the_same_fit(tmp_path, capsys):
    plain = fitted(capsys, table(tmp_path, HEADER, *true_rows()))
    rows = [row.replace(",", ";").replace(".", ",") for row in true_rows()]
    lines = ["Timings", "", HEADER.upper().replace(",", ";"), ";;;;;", *rows]
    assert fitted(capsys, table(tmp_path, *lines, encoding="utf-16", newline="\r\n")) == plain


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("prefill,100,,,,-3", "line 4: time_ms"),
        ("prefill,100,,,,nan", "line 4: time_ms"),
        ("prefill,1.5,,,,3", "line 4: new_tokens"),
        ('prefill,100,,,,"1,234"', "line 4: time_ms"),
        ("warm,100,,,,3", "line 4: kind"),
        ("prefill,100,3", "line 4: the row has 3 cells"),
        ("prefill,100,,,,3", "prefill needs two lengths"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, capsys, line, complaint):
    code, _, err = lab(capsys, "calibrate", "--csv", table(tmp_path, HEADER, *DECODES, line))
    assert (code, complaint in err) == (2, True), err


def test_published_figures_are_read_and_unused_rows_are_named(tmp_path, capsys):
    path = table(
        tmp_path,
        "quantity,tokens,value_ms,note",
        *("cold_prefill_ttft,1000,100,", "cold_prefill_ttft,4000,400,", "other,1,1,"),
        *("tpot_baseline,,5,1 decode", "tpot_baseline,,9,5 decodes", "kv_transfer_p50,1000,10,"),
    )
    predictor = fitted(capsys, path)
    assert predictor.decode_step_s(3, 0) == pytest.approx(0.007)
    assert predictor.transfer_s(2000) == pytest.approx(0.02)
    assert "rows of other were left out" in lab(capsys, "calibrate", "--csv", path)[2]


def test_a_table_of_several_gpus_needs_a_choice_before_it_is_saved(tmp_path, capsys):
    header = "model,hardware,prompt_size,batch_size,token_size,prompt_time,token_time"
    rows = [
        f"m,{gpu},{tokens},1,64,{tokens * slowness},{10 * slowness},4"
        for (gpu, slowness), tokens in product({"old": 2, "new": 1}.items(), (100, 200, 400))
    ]
    path = table(tmp_path, f"{header},tensor_parallel", *rows)
    code, _, err = lab(capsys, "calibrate", "--csv", path, "--output", tmp_path / "p.json")
    assert (code, "m on old; m on new" in err) == (2, True)
    predictor = fitted(capsys, path, "--where", "hardware=old", size=4)
    assert ttft_ms(predictor, 300) == pytest.approx(600)


def test_attention_times_give_the_terms_over_cached_tokens(tmp_path, capsys):
    header = "num_tensor_parallel_workers,batch_size,prefill_chunk_size,kv_cache_size,is_prefill"
    rows = [
        f"2,1,{q},{c},True,{1 + q / 100 + c / 1000 + q * c / 1e5},9"
        for q, c in product((64, 256, 1024), (0, 512, 2048))
    ]
    times = "time_stats.attn_prefill.median,time_stats.attn_decode.median"
    path = table(tmp_path, f"{header},{times}", *rows, "2,1,0,64,False,9,0.5")
    prefill = fitted(capsys, path, size=2).prefill
    assert (prefill.per_cached_s, prefill.per_new_cached_s) == pytest.approx((1e-6, 1e-8))


def test_a_fit_to_whole_runs_predicts_another_run(tmp_path, capsys):
    shapes = product((512, 2048), (64, 256), (8, 24))
    runs = [simulated(ClosedRun(*shape, 0, 0), H20.predictor(), H20) for shape in shapes]
    rows = [
        f"{r.input_tokens},{r.output_tokens},{r.concurrency},1,{r.ttft_s * 1e3},{r.tpot_s * 1e3}"
        for r in runs
    ]
    header = "isl,osl,batch_size,tp_size,silicon_ttft_ms,silicon_tpot_ms"
    predictor = fitted(capsys, table(tmp_path, header, *rows, "2048,256,48,1,60000,20"))
    assert predictor.measured.batch == 24  # the run that queued is left out
    unseen = ClosedRun(1200, 128, 16, 0, 0)
    truth, predicted = (simulated(unseen, each, H20) for each in (H20.predictor(), predictor))
    assert predicted.tpot_s == pytest.approx(truth.tpot_s, rel=0.1)
    assert predicted.ttft_s == pytest.approx(truth.ttft_s, rel=0.25)


def test_a_roofline_lands_near_the_measured_engine_and_says_what_bounds_it(tmp_path, capsys):
    config, output = tmp_path / "config.json", tmp_path / "estimate.json"
    config.write_text(json.dumps(QWEN3_MOE))
    report = lab_json(capsys, "calibrate", "--config", config, "--gpu", "H20", "--output", output)
    profile = load_profile(str(output))
    assert (profile.kv_bytes_per_token, profile.measured) == (96 * 1024, ())
    assert profile.predictor(1).prefill_s(32_768) == pytest.approx(4.52, rel=0.5)
    assert profile.predictor(1).kv_pool_tokens == pytest.approx(415_000, rel=0.4)
    assert profile.predictor(4).prefill_s(32_768) < profile.predictor(1).prefill_s(32_768) / 2
    bounds = {bound["reuse"]: bound["bound"] for bound in report["bounds"]}
    assert (bounds[0.0], bounds[0.999]) == ("compute", "memory")


@pytest.mark.parametrize(
    ("config", "flags", "complaint"),
    [
        (QWEN3_MOE, ["--gpu", "l4", "--tensor-parallel", 1], "weights do not fit"),
        (QWEN3_MOE, ["--gpu", "x9", "--tflops", 5], "--memory-gib"),
        ({"hidden_size": 5}, ["--gpu", "h20"], "num_hidden_layers"),
        (QWEN3_MOE, [], "--gpu"),
    ],
)
def test_an_estimate_that_cannot_be_made_says_why(tmp_path, capsys, config, flags, complaint):
    (tmp_path / "config.json").write_text(json.dumps(config))
    code, _, err = lab(capsys, "calibrate", "--config", tmp_path / "config.json", *flags)
    assert (code, complaint in err) == (2, True), err


async def test_probing_measures_every_term_and_reads_the_engines_limits(tmp_path):
    flags = "--sim-time-scale=0.3", "--max-model-len=600", "--num-gpu-blocks-override=500"
    async with (
        simulated_engine(*flags, kv_role="kv_both") as engine,
        simulated_engine(*flags, kv_role="kv_both") as decoder,
    ):
        process = await lab_process(
            *("calibrate", "--endpoint", engine.url, "--model=sim", "--max-num-seqs=4"),
            *("--decode-endpoint", decoder.url, "--repeats=2", "--output", tmp_path / "p.json"),
        )
        _, err = await asyncio.wait_for(process.communicate(), 150)
        assert process.returncode in (0, 1), err
        assert decoder.metric("vllm:nixl_xfer_time_seconds_count") >= 4
    profile = load_profile(str(tmp_path / "p.json"))
    predictor = profile.predictor()
    assert (profile.max_model_len, predictor.kv_pool_tokens) == (600, 500 * 16)
    assert (predictor.measured.batch, predictor.measured.cached_tokens) == (4, 384)
    assert "2 shared-decode" in profile.measured[0]
    assert ttft_ms(predictor, 512) >= 0.3 * 0.9 * ttft_ms(TRUTH, 512)


@pytest.mark.parametrize(("right", "wrong"), [("cached_tokens", "cached"), ("kind", "tp,kind")])
def test_a_misnamed_column_is_not_read_as_its_default(tmp_path, capsys, right, wrong):
    path = table(tmp_path, HEADER.replace(right, wrong), *true_rows())
    code, _, err = lab(capsys, "calibrate", "--csv", path)
    assert (code, "unknown column" in err) == (2, True), err


@pytest.mark.parametrize(("stated", "tokens"), [("2160", 2160), ("None", 4320)])
def test_the_engines_own_count_of_its_pool_comes_before_its_blocks(stated, tokens):
    labels = {"block_size": "32", "num_gpu_blocks": "135", "kv_cache_size_tokens": stated}
    assert pool_tokens(labels) == tokens


def test_a_further_column_beside_all_the_known_ones_is_ignored(tmp_path, capsys):
    plain = fitted(capsys, table(tmp_path, HEADER, *true_rows()))
    rows = [f"{row},,seen twice" for row in true_rows()]
    assert fitted(capsys, table(tmp_path, f"{HEADER},tensor_parallel,note", *rows)) == plain


@pytest.mark.parametrize(("name", "flags"), [("p.json", ["--reuse=0.5"]), ("p.json.gz", [])])
def test_bad_usage_leaves_an_earlier_profile_alone(tmp_path, capsys, name, flags):
    path, output = table(tmp_path, HEADER, *true_rows()), tmp_path / name
    output.write_text("earlier")
    code, _, _ = lab(capsys, "calibrate", "--csv", path, "--output", output, *flags)
    assert (code, output.read_text()) == (2, "earlier")


def test_an_output_that_cannot_be_written_is_refused_before_the_work(tmp_path, capsys):
    path = table(tmp_path, "not measurements")
    code, _, err = lab(capsys, "calibrate", "--csv", path, "--output", path / "p.json")
    assert (code, "cannot write" in err) == (2, True), err


def test_a_slip_in_an_edited_profile_is_named_by_its_line(tmp_path):
    (tmp_path / "p.json").write_text('{\n  "version": 1,\n  "name": mine\n}')
    with pytest.raises(InputError, match=r"\(line 3\)"):
        load_profile(str(tmp_path / "p.json"))


def test_the_shortest_cold_prompt_is_never_held_out(tmp_path, capsys):
    cold = "prefill,2048,,,,143", "prefill,4096,,,,264", "prefill,8192,,,,583"
    path = table(tmp_path, HEADER, *DECODES, *cold, "prefill,512,8192,,,95")
    report = lab_json(capsys, "calibrate", "--csv", path, "--gate=15")
    (error,) = report["calibrations"][0]["errors"]
    assert (error["term"], error["points"]) == ("prefill", 1)


def test_streams_that_share_a_prefix_are_fitted_and_simulated_at_their_own_cost(tmp_path, capsys):
    def row(batch):
        step_s = TRUTH.decode_step_s(batch, batch * 5000 - 0.75 * (batch - 1) * 4096)
        return f"shared-decode,,4096,{batch},{batch * 5000},{1000 * step_s}"

    def last_tpot_s(*blocks):
        trace, run = tmp_path / "trace.jsonl", tmp_path / "run.jsonl"
        lengths = {"timestamp": 0, "input_length": 4096, "output_length": 2000}
        trace.write_text("\n".join(json.dumps(lengths | {"hash_ids": b}) for b in blocks))
        flags = "--trace", trace, "--profile", tmp_path / "fitted.json", "--output", run
        assert lab(capsys, "simulate", "--layout=combined=1", *flags)[0] == 0
        return min(json.loads(line).get("tpot_s", 1) for line in run.read_text().splitlines())

    path = table(tmp_path, HEADER, *true_rows(), *map(row, (8, 32, 64)))
    assert fitted(capsys, path).decode.shared_context_scale == 0.25
    apart = last_tpot_s(*([8 * n + block for block in range(8)] for n in range(32)))
    saved_s = apart - last_tpot_s(*[list(range(8))] * 32)
    assert saved_s == pytest.approx(TRUTH.decode.context(0.75 * 31 * 4096), rel=0.1)


def test_a_profile_without_a_shared_prefix_term_stays_readable_by_the_last_release():
    assert b"shared_context_scale" not in H20.to_json()


@pytest.mark.parametrize("row", ["shared-decode,,,8,800,8", "shared-decode,,512,8,800,8"])
def test_a_shared_prefix_must_fit_in_every_context(tmp_path, capsys, row):
    code, _, err = lab(capsys, "calibrate", "--csv", table(tmp_path, HEADER, *true_rows(), row))
    assert (code, "shared prefix's length" in err) == (2, True), err
