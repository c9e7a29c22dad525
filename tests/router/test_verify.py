import asyncio
import json
import os
import shutil
from types import SimpleNamespace

import msgspec
import pytest

from epd_core.profiles import shipped_profile
from epd_core.router_state import EngineState
from epd_core.trials import Counters, Generated
from epd_lab import cli
from epd_lab.verification import checks, plan, verdicts
from epd_lab.verification.routers import Place
from epd_lab.verification.verdicts import Texts
from tests.support.engines import tokenizer_folder
from tests.support.rig import name
from tests.support.scripted import hangs, replies

pytestmark = pytest.mark.slow
CPU_TIER = {
    "kv_connector": "OffloadingConnector",
    "kv_connector_extra_config": {"cpu_bytes_to_use": 2 << 30},
}


@pytest.fixture
def verify(rig, capsys):
    async def run(router, *flags):
        argv = ["verify", f"--router={router.admin_url}", *flags]
        code = await asyncio.to_thread(cli.main, argv)
        return code, capsys.readouterr().out

    return run


async def engine(rig, *flags, **options):
    usual = f"--tokenizer={tokenizer_folder()}", "--max-model-len=1200"
    return await rig.simulated(*usual, *flags, kv_events=True, **options)


async def router_for(rig, *flags, tokenizer=None, **engines):
    router = await rig.router(f"--tokenizer={tokenizer or tokenizer_folder()}", *flags, **engines)
    await router.until_state(tokenizer="mismatch" if tokenizer else "ready")
    for each in await router.engines():
        await router.until_engine(each, kv_events="exact", metrics_stale=False)
    return router


def failures(report):
    return {c["name"]: c for c in json.loads(report)["checks"] if c["status"] == "FAIL"}


@pytest.mark.parametrize("connector", ["nixl", "mooncake"])
async def test_a_sound_cluster_passes_and_is_left_idle(rig, verify, connector):
    prefill = await engine(rig, kv_role="kv_producer", connector=connector)
    ranks = ["-dp=2"] if connector == "mooncake" else []
    decode = await engine(rig, *ranks, kv_role="kv_consumer", connector=connector)
    router = await router_for(rig, f"--connector={connector}", prefill=prefill, decode=decode)
    code, report = await verify(router, "--json")
    passed = {c["name"] for c in json.loads(report)["checks"] if c["status"] == "PASS"}
    assert (code, failures(report)) == (0, {})
    assert passed >= {"engine", "tokenizer", "hand-off", "same-text", "cache-device", "resume"}
    assert "List:" not in report
    assert not prefill.server.engine.busy


async def test_a_slow_link_and_a_wrong_tokenizer_are_named(rig, verify, tmp_path):
    profile = msgspec.to_builtins(shipped_profile("h20-qwen3-30b"))
    for predictor in profile["predictors"].values():
        predictor["transfer"]["per_token_s"] *= 400
    (tmp_path / "tcp.json").write_bytes(msgspec.json.encode(profile))
    wrong = shutil.copytree(tokenizer_folder(), tmp_path / "wrong")
    settings = json.loads((wrong / "tokenizer.json").read_text())
    (wrong / "tokenizer.json").write_text(
        json.dumps(settings | {"normalizer": {"type": "Lowercase"}})
    )
    prefill = await engine(rig, f"--profile={tmp_path / 'tcp.json'}", kv_role="kv_producer")
    decode = await engine(rig, kv_role="kv_consumer")
    router = await router_for(rig, tokenizer=wrong, prefill=prefill, decode=decode)
    code, report = await verify(router, "--json")
    failed = failures(report)
    assert (code, failed.keys()) == (1, {"link", "tokenizer"})
    assert "like TCP" in failed["link"]["detail"]
    assert "rdmaResource" in failed["link"]["fix"]
    assert "router.tokenizer" in failed["tokenizer"]["fix"]


@pytest.mark.parametrize("policy", ["fail", "recompute"])
async def test_one_broken_pair_is_named_even_if_it_answers(rig, verify, policy):
    prefill, sound = [await engine(rig, kv_role=role) for role in ("kv_producer", "kv_consumer")]
    transfer = {"kv_load_failure_policy": policy}
    odd = await engine(rig, "--kv-cache-dtype=fp8", kv_role="kv_consumer", transfer=transfer)
    router = await router_for(rig, prefill=prefill, decode=[sound, odd])
    code, report = await verify(router)
    assert (code, report.count("[FAIL]")) == (1, 1)
    assert (
        f"[FAIL] hand-off      {name(prefill)} -> {name(odd)}\n       the pair is broken" in report
    )
    assert f"[PASS] same-text     {name(prefill)} -> {name(sound)}" in report


async def test_a_sender_s_old_failure_does_not_break_its_mooncake_pair(rig, verify):
    worn, busy = [await engine(rig, kv_role="kv_both", connector="mooncake") for _ in "ab"]
    router = await router_for(rig, "--connector=mooncake", combined=[worn, busy])
    worn.server.engine.connector.failed_transfers.inc()
    for _ in range(100):
        busy.server.engine.connector.count_transfer(1000, 0.001)
    _, report = await verify(router, "--json")
    assert "hand-off" not in failures(report)


def test_a_pool_that_can_pair_with_none_is_named_though_the_others_can():
    usual = {"routable": True, "draining": False, "requests": 0}
    states = [
        EngineState(id=name, name=name, role=role, kv_role=kv_role, pairing_key=key, **usual)
        for name, role, kv_role, key in [
            ("p", "prefill", "kv_producer", "a"),
            ("d", "decode", "kv_consumer", "a"),
            ("odd", "decode", "kv_consumer", "b"),
            ("whole", "combined", None, "c"),
        ]
    ]
    routers = SimpleNamespace(
        states=lambda: [SimpleNamespace(engines=states)], predicted_host_tokens=float, places={}
    )
    line = next(checks.Verification(routers, evict=False)._check_pairs())
    assert (line.check, line.subject, line.verdict.status) == ("hand-off", "odd", "WARN")


async def test_an_evicted_prompt_is_predicted_in_the_cpu_tier(rig, verify):
    flags = "--num-gpu-blocks-override=100", "--block-size=16"
    tiered = await engine(rig, *flags, kv_role="kv_both", transfer=CPU_TIER)
    router = await router_for(rig, "--connector=none", "--profile=h20-qwen3-30b", combined=tiered)
    _, report = await verify(router, "--evict", "--json")
    lines = {each["name"]: each for each in json.loads(report)["checks"]}
    assert lines["cache-host"]["status"] == "PASS"
    assert lines["cache-host"]["figures"]["real_tokens"] > 400
    (predictor,) = shipped_profile("h20-qwen3-30b").predictors.values()
    step_s = lines["profile"]["figures"]["profile_step_s"]
    assert step_s == pytest.approx(predictor.decode_step_s(1, 50), rel=0.01)


def test_a_profile_that_is_far_from_the_measured_times_is_a_warning():
    near, far = ({"prefill": (0.3, 0.25), "step": (0.02, step_s)} for step_s in (0.03, 0.005))
    assert verdicts.profile(near, is_named=True, load=0).status == "PASS"
    verdict = verdicts.profile(far, is_named=True, load=0)
    assert verdict.status == "WARN"
    assert "4.00 times the profile's" in verdict.detail


async def test_an_engines_own_words_stay_out_of_the_report(rig, verify):
    failing = await rig.scripted()
    failing.on_probe = replies({"error": {"message": "the token is hf_secret"}}, 500)
    code, report = await verify(await rig.router(combined=failing))
    assert code == 1
    assert f"{name(failing)} answered 500" in report
    assert "hf_secret" not in report


async def test_a_router_runs_one_bounded_trial_at_a_time(rig):
    stuck = await rig.scripted()
    stuck.on_probe = hangs
    router = await rig.router(combined=stuck)
    (listed,) = await router.state("engines")
    trial = {"type": "generate/1", "engine": listed["id"], "seed": 1, "salt": 1, "words": 1}

    async def status(**changes):
        return (await router.call("POST", f"{router.admin_url}/trial", json=trial | changes)).status

    assert [await status(words=4001), await status(engine="gone")] == [400, 410]
    assert await status(prefill=listed["id"]) == 400
    both = [asyncio.create_task(status()) for _ in range(2)]
    (refused,), (hanging,) = await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
    hanging.cancel()
    assert [refused.result(), await status()] == [429, 429]


async def test_a_cluster_is_reached_by_kubectl_whose_refusals_are_passed_on(
    rig, tmp_path, monkeypatch, capsys
):
    router = await rig.router(
        "--connector=none", combined=await rig.simulated("--max-model-len=200")
    )
    pod = {
        "metadata": {"name": "chat-router-1", "labels": {"elasticpd.dev/component": "router"}},
        "spec": {"containers": [{"ports": [{"name": "admin", "containerPort": 9000}]}]},
        "status": {"conditions": [{"type": "Ready", "status": "True"}]},
    }
    forwarding = f"Forwarding from {router.admin_url.removeprefix('http://')} -> 9000"
    (tmp_path / "kubectl").write_text(
        f"""#!/bin/sh
        case "$*" in
        "--namespace=a get pods --selector=elasticpd.dev/cluster=other"*) echo '{{"items": []}}' ;;
        *"get pods"*) echo '{json.dumps({"items": [pod]})}' ;;
        *"=a port-forward"*"pod/chat-router-1 :9000") echo '{forwarding}'; exec sleep 99;;
        *) echo 'error: pods/portforward is forbidden' >&2; exit 1 ;;
        esac"""
    )
    (tmp_path / "kubectl").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for flags, code, said in [
        ("--cluster=chat -n a", 0, "1 of 1 generate text"),
        ("--cluster=chat -n b", 2, "cannot port-forward to chat-router-1: error: pods/portforward"),
        ("--cluster=other -n a", 2, "no ready router of other in namespace a"),
        ("--cluster=chat -n a --timeout=0.001", 1, "[FAIL] unfinished"),
    ]:
        assert await asyncio.to_thread(cli.main, ["verify", *flags.split()]) == code
        assert said in "".join(capsys.readouterr())


async def test_the_data_port_is_refused_by_name(rig, capsys):
    router = await rig.router(combined=await rig.scripted())
    assert await asyncio.to_thread(cli.main, ["verify", f"--router={router.url}"]) == 2
    assert "admin port; give --router the --admin-port" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("texts", "status"),
    [
        (Texts("one two three four", "one two three five", "one two six seven"), "PASS"),
        (Texts("noise", "one two three four", "one two three five"), "FAIL"),
        (Texts("", "one two three four", "one two three four"), "FAIL"),
        (Texts("noise", "one two three four", "other weights"), "WARN"),
    ],
)
def test_rounding_is_told_from_wrong_kv(texts, status):
    assert verdicts.same_text([texts] * 3).status == status


@pytest.mark.parametrize(
    ("bytes_per_s", "prefill_s", "status"),
    [(2e10, 0.3, "PASS"), (4e9, 0.1, "PASS"), (1e9, 0.3, "WARN"), (1e9, 0.1, "FAIL")],
)
def test_a_link_is_judged_without_its_fixed_cost(bytes_per_s, prefill_s, status):
    runs, total = [], Counters()
    for size in (5e6, 5e6, 5e6, 2e8, 2e8):
        seconds = 0.08 + size / bytes_per_s
        total = Counters(
            total.transfers + 1, total.transfer_bytes + size, total.transfer_s + seconds
        )
        runs.append(Generated(prefill_s=prefill_s, duration_s=seconds, counters=total))
    verdict = verdicts.link(runs, same_node=False)
    assert (verdict.status, verdict.figures["bytes_per_s"]) == (status, pytest.approx(bytes_per_s))


def test_every_engine_is_in_a_pair_and_a_link_is_timed_across_nodes():
    roles = [("prefill", "kv_producer")] * 3 + [("decode", "kv_consumer")] * 20
    usual = {"routable": True, "draining": False, "requests": 0}
    states = [
        EngineState(id=str(i), pod=str(i), role=role, kv_role=kv_role, **usual)
        for i, (role, kv_role) in enumerate(roles)
    ]
    places = {s.pod: Place(s.role, "near" if int(s.id) < 10 else "far") for s in states}
    engines = plan.engines_of(states, places)
    pairs = plan.covering_pairs(engines)
    assert (len(pairs), len({engine.id for pair in pairs for engine in pair})) == (20, 23)
    ((prefill, decode),) = plan.kinds_of_pair(engines)
    assert prefill.node != decode.node
