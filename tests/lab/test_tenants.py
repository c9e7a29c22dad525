"""Tenants in the simulator, which runs the router's own shares, limits and pauses."""

import json

import pytest

from epd_lab.traces.generate import fixed
from epd_lab.traces.write import write_trace
from tests.lab.lab_helpers import lab, lab_json

SLOW_FLEET = ("--layout=combined=2", "--routers=2", "--time-scale=3")
OBJECTIVES = ("--ttft=2s", "--tpot=50ms")


@pytest.fixture
def simulate(tmp_path, capsys):
    shapes = {
        "usual": (512, 64),
        "long": (512, 600),
        "cold": (2048, 16),
        "cached": (4224, 64, 4096),
    }
    for name, shape in shapes.items():
        write_trace(tmp_path / name, fixed(300, 1, *shape))

    def run(listed, *traffic, duration_s=30, slots=8):
        flags = [f"--tenant={each.replace('trace=', f'trace={tmp_path}/')}" for each in traffic]
        if listed:
            (tmp_path / "tenants").write_text(json.dumps({"tenants": listed}))
            flags.append(f"--tenants={tmp_path / 'tenants'}")
        load = (
            f"--trace={tmp_path / 'usual'}",
            "--rate=1",
            f"--duration={duration_s}",
            "--queue-timeout=3s",
        )
        flags.append(f"--max-num-seqs={slots}")
        return lab_json(capsys, "simulate", *load, *SLOW_FLEET, *OBJECTIVES, *flags)["tenants"]

    return run


def test_a_light_tenant_is_served_beside_a_flood_only_where_routers_know_tenants(simulate):
    # Without tenants, the light one's chance is the share of all requests that the engines serve.
    traffic = "heavy,rate=20", "light"
    assert simulate([], *traffic, duration_s=10)["light"]["attainment"] < 0.7
    listed = [{"name": "heavy"}, {"name": "light"}]
    assert simulate(listed, *traffic, duration_s=10)["light"]["attainment"] >= 0.9


def test_weights_divide_engine_time_and_a_cached_prompt_is_cheap(simulate):
    listed = [{"name": "a", "weight": 3}, {"name": "b"}]
    got = simulate(listed, "a,rate=8,trace=cached", "b,rate=2,trace=cold")
    assert got["a"]["engine_s"] / got["b"]["engine_s"] == pytest.approx(3, rel=0.15)
    each_s = {name: own["engine_s"] / own["completed"] for name, own in got.items()}
    assert each_s["a"] < each_s["b"]
    assert got["a"]["cache_hit_rate"] > 0.9


def test_batch_streams_make_way_for_a_higher_class(simulate):
    listed = [{"name": "batch", "priority": 1}, {"name": "chat"}]
    got = simulate(listed, "batch,rate=2,trace=long", "chat,rate=2")
    assert got["chat"]["attainment"] > 0.9
    assert (got["batch"]["pauses"] > 10, got["chat"]["pauses"]) == (True, 0)


def test_batch_streams_make_way_where_they_slow_the_steps_too(simulate):
    listed = [{"name": "batch", "priority": 1}, {"name": "chat"}]
    traffic = "batch,rate=8,trace=long", "chat,rate=3"
    assert simulate(listed, *traffic, duration_s=8, slots=256)["chat"]["attainment"] > 0.9


def test_a_token_limit_holds_over_both_routers(simulate):
    got = simulate([{"name": "a", "tokensPerMinute": 60 * 576}], "a,rate=10")
    assert got["a"]["completed"] == pytest.approx(30 + 5, abs=3)


def test_a_tenant_that_the_file_lacks_is_named(tmp_path, capsys):
    (tmp_path / "tenants").write_text("tenants: [{name: a}]")
    flags = "--trace=none", "--tenant=b", f"--tenants={tmp_path / 'tenants'}"
    code, _, said = lab(capsys, "simulate", *SLOW_FLEET, *flags)
    assert (code, "does not list b" in said) == (2, True)
