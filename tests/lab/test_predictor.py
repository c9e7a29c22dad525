import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epd_core.predictor import Curve, MeasuredRange
from epd_core.profiles import shipped_names, shipped_profile
from epd_lab.errors import InputError
from epd_lab.profiles import load_profile

H20 = shipped_profile("h20-qwen3-30b")
EVERY_PREDICTOR = [p for n in shipped_names() for p in shipped_profile(n).predictors.values()]
tokens = st.integers(0, 300_000)


def test_the_benchmark_profile_has_its_fixed_physics():
    predictor = H20.predictor()
    prefill_ms = sum(0.0404 * q + 2.99e-6 * (q * q + 2 * q * c) for q, c in [(700, 90_000), (5, 0)])
    rest_ms = 5.6 + 0.26 * 40 + 2.5e-5 * 300_000
    step_s = predictor.step_s([(700, 90_000), (5, 0)], 40, 300_000)
    assert step_s == pytest.approx((prefill_ms + rest_ms) / 1000)
    assert predictor.transfer_s(10_000) == pytest.approx(0.05 + 10_000 * 96 * 1024 / 6e9)
    assert (predictor.request_overhead_s, predictor.kv_pool_tokens) == (0.042, 415_000)
    assert (H20.max_num_batched_tokens, H20.max_num_seqs, H20.max_model_len) == (8192, 256, 262_144)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.sampled_from(EVERY_PREDICTOR), st.tuples(*[tokens] * 4), st.tuples(*[tokens] * 4))
def test_more_work_never_takes_less_time(predictor, work, more):
    def step_s(new, cached, batch, context):
        return predictor.step_s([(new, cached)], batch, context)

    assert 0 <= step_s(*work) <= step_s(*map(sum, zip(work, more, strict=True))) + 1e-9


@pytest.mark.parametrize("new", [1, 8192, 8193, 50_000])
def test_a_whole_prefill_costs_the_sum_of_its_chunks(new):
    predictor = H20.predictor()
    chunks = [(min(8192, new - done), 777 + done) for done in range(0, new, 8192)]
    assert predictor.prefill_s(new, 777) == pytest.approx(
        sum(predictor.step_s([c]) for c in chunks)
    )


def test_scaling_multiplies_every_time_and_nothing_else():
    predictor = H20.predictor()
    slow = predictor.scaled(3)
    assert slow.step_s([(9, 99)], 5, 999) == pytest.approx(3 * predictor.step_s([(9, 99)], 5, 999))
    assert slow.transfer_s(9) == pytest.approx(3 * predictor.transfer_s(9))
    assert (slow.kv_pool_tokens, slow.measured) == (predictor.kv_pool_tokens, predictor.measured)


@pytest.mark.parametrize(
    ("at", "seconds"),
    [((0, 1), (2, 1)), ((1, 2), (0, 1)), ((0, 0), (0, 1)), ((0,), (0,)), ((0, 1), (-1, 0))],
)
def test_a_curve_that_could_mislead_is_refused(at, seconds):
    with pytest.raises(ValueError, match="curve"):
        Curve(at, seconds)


def test_use_beyond_what_was_measured_is_named():
    used = MeasuredRange(prompt_tokens=100, cached_tokens=5, batch=9)
    assert MeasuredRange(prompt_tokens=100, batch=8).exceeded_by(used) == [
        "cached_tokens reached 5, but was never measured",
        "batch reached 9, but was measured only up to 8",
    ]


@pytest.mark.parametrize("name", shipped_names())
def test_a_shipped_profile_says_where_it_comes_from(name):
    profile = load_profile(name)
    assert profile.name == name
    assert all((profile.source, profile.measured, profile.estimated))
    assert not any("assumed" in text for text in profile.estimated)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_profile_reads_back_the_same(tmp_path, encoding):
    (tmp_path / "p.json").write_text(H20.to_json().decode(), encoding=encoding)
    assert load_profile(str(tmp_path / "p.json")) == H20


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"version": 1', '"version": 2', "version 2"),
        ('"latency_s": 0.05', '"latency_s": -1', "latency_s"),
        ('"latency_s": 0.05', '"latency_s": Infinity', "latency_s"),
        ('"latency_s": 0.05', '"latency_s": 1e999', "1e999 is out of range"),
        ('"kv_pool_tokens": 415000', '"kv_pool_tokens": 0', "kv_pool_tokens"),
        ('"per_cached_s"', '"per_cashed_s"', "per_cashed_s"),
    ],
)
def test_a_bad_profile_is_refused_with_its_cause(tmp_path, old, new, complaint):
    (tmp_path / "p.json").write_text(json.dumps(msgspec.to_builtins(H20)).replace(old, new))
    with pytest.raises(InputError, match=complaint):
        load_profile(str(tmp_path / "p.json"))
