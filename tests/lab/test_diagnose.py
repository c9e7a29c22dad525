import asyncio
import json
from contextlib import asynccontextmanager

import httpx
import msgspec
import pytest
from aiohttp import test_utils, web

from epd_core.predictor import TransferCost
from epd_core.profiles import shipped_profile
from epd_lab.diagnosis.cluster import diagnose_cluster
from epd_lab.diagnosis.watching import diagnose_urls
from epd_lab.errors import InputError
from epd_lab.runs.file import read_run, write_run
from epd_lab.traces.generate import fixed
from epd_lab.traces.write import write_trace
from tests.lab.lab_helpers import lab, lab_json, row, run_file
from tests.support.engines import fetch, simulated_engine

pytestmark = pytest.mark.slow

# A workload (requests, rate, prompt, output) and a cluster, each pair built to have one cause.
CAUSES = {
    "admission-bound": ((300, 4.5, 200, 900), ["--layout=combined=1", "--max-num-seqs=32"]),
    "kv-bound": ((150, 1, 8000, 2000), ["--layout=prefill=2,decode=1", "--kv-pool-tokens=90000"]),
    "prefill-bound": ((100, 1, 16_000, 8), ["--layout=combined=1"]),
    "transfer-bound": ((100, 1, 2000, 50), ["--layout=prefill=1,decode=1", "--profile=slow.json"]),
}


@pytest.fixture
def simulate(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    profile = shipped_profile("h20-qwen3-30b")
    slow = msgspec.structs.replace(profile.predictor(), transfer=TransferCost(0.05, 1e-3))
    (tmp_path / "slow.json").write_bytes(
        msgspec.structs.replace(profile, predictors={1: slow}).to_json()
    )

    def run(workload, flags, name="run"):
        trace, output = tmp_path / "trace.jsonl", tmp_path / name
        write_trace(trace, fixed(*workload))
        lab_json(capsys, "simulate", "--trace", trace, "--output", output, *flags)
        return output

    return run


@pytest.mark.parametrize(
    ("rate", "residence", "slots", "verdict"),
    [(4.5, "17.73s", 79.8, "admission-bound"), (2.25, "25.78s", 58.0, "slots-suffice")],
)
def test_required_slots_are_rate_times_residence(capsys, rate, residence, slots, verdict):
    argv = "--rate", rate, "--residence", residence, "--max-num-seqs", 64
    found = lab_json(capsys, "diagnose", *argv)
    assert (round(found["required_slots"], 1), found["verdict"]) == (slots, verdict)


@pytest.mark.parametrize("cause", CAUSES)
def test_a_run_built_to_have_one_cause_is_given_that_cause(simulate, capsys, cause):
    path = simulate(*CAUSES[cause])
    assert lab_json(capsys, "diagnose", path)["verdict"] == cause
    assert f"\n{cause}: " in lab(capsys, "diagnose", path)[1]


@pytest.mark.parametrize("cause", CAUSES)
def test_the_gauges_that_a_replay_records_are_enough(simulate, capsys, cause):
    path = simulate(*CAUSES[cause])
    run = read_run(path)
    for figures in run.end.figures["engines"].values():
        del figures["waited_s"]
    write_run(path, run)
    assert lab_json(capsys, "diagnose", path)["verdict"] == cause


def test_taking_the_wait_out_can_reverse_a_ranking(simulate, capsys):
    workload = CAUSES["admission-bound"][0]
    fast = simulate(workload, ["--layout=combined=1", "--max-num-seqs=32"], "fast-but-capped")
    slow = simulate(workload, ["--layout=combined=4", "--time-scale=2"], "slow")
    ranking = lab_json(capsys, "diagnose", fast, slow)["ranking"]
    ranks = [(each["run"], each["rank"], each["rank_without_wait"]) for each in ranking]
    assert ranks == [(str(slow), 1, 2), (str(fast), 2, 1)]


def test_a_run_without_engine_metrics_has_only_its_slots_checked(tmp_path, capsys):
    path = run_file(tmp_path / "run", [row(n, tpot_s=1.0) for n in range(101)])
    code, _, err = lab(capsys, "diagnose", path)
    assert (code, "--metrics" in err) == (2, True)
    found = lab_json(capsys, "diagnose", path, "--max-num-seqs=8")
    assert (found["verdict"], round(found["required_slots"])) == ("admission-bound", 10)


@pytest.mark.parametrize(
    "argv", [[], ["--rate=1"], ["run", "--cluster=chat"], ["run", "--window=1s"], ["--rate=-1"]]
)
def test_flags_that_do_not_make_one_question_are_refused(capsys, argv):
    assert lab(capsys, "diagnose", *argv)[0] == 2


@asynccontextmanager
async def queueing_engine(*flags):
    """Twelve clients, each asking again as soon as it is answered."""

    async def client(number):
        body = {"model": "sim", "prompt": [number] * 16, "max_tokens": 100, "ignore_eos": True}
        while True:
            await http.post(f"{engine.url}/v1/completions", json=body)
            answered.release()

    answered = asyncio.Semaphore(0)
    async with (
        simulated_engine("--sim-time-scale=0.2", "--max-model-len=128", *flags) as engine,
        httpx.AsyncClient(timeout=120, trust_env=False) as http,
    ):
        clients = [asyncio.create_task(client(number)) for number in range(12)]
        for _ in range(4):
            await answered.acquire()
        try:
            yield engine
        finally:
            for task in clients:
                task.cancel()
            await asyncio.wait(clients)


async def once_requests_finish(diagnose):
    while (finding := await diagnose()).diagnosis.verdict == "idle":
        pass
    return finding.diagnosis


@pytest.mark.steady
async def test_a_live_engine_short_of_memory_is_kv_bound():
    async with queueing_engine("--num-gpu-blocks-override=16") as engine:
        found = await once_requests_finish(lambda: diagnose_urls([engine.url], 256, 1.5))
    assert found.verdict == "kv-bound"


async def test_an_idle_engine_is_idle_and_a_closed_port_is_named():
    async with simulated_engine() as engine:
        assert (await diagnose_urls([engine.url], 8, 0.1)).diagnosis.verdict == "idle"
    with pytest.raises(InputError, match=f"cannot read the metrics of {engine.url}"):
        await diagnose_urls([engine.url], 8, 0.1)


async def test_a_cluster_is_read_through_the_pod_proxy_with_its_own_cap(tmp_path, monkeypatch):
    """The API server is a stand-in, since a real one refuses to proxy to loopback."""
    container = {
        "name": "engine",
        "args": ["--max-num-seqs=9", "--max-num-seqs", "2"],
        "ports": [{"name": "http", "containerPort": 8000}],
    }
    pod = {
        "metadata": {"name": "chat-0", "namespace": "team"},
        "spec": {"containers": [container]},
        "status": {"conditions": [{"type": "Ready", "status": "True"}]},
    }

    async def pods(request):
        found = "elasticpd.dev/cluster=chat," in request.query["labelSelector"]
        return web.json_response({"items": [pod] if found else []})

    async def metrics(_):
        return web.Response(text=await asyncio.to_thread(fetch, f"{engine.url}/metrics"))

    app = web.Application()
    app.router.add_get("/api/v1/namespaces/team/pods", pods)
    app.router.add_get("/api/v1/namespaces/team/pods/chat-0:8000/proxy/metrics", metrics)
    async with test_utils.TestServer(app) as api, queueing_engine("--max-num-seqs=2") as engine:
        kubeconfig = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "namespace": "team"}}],
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{api.port}"}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        found = await once_requests_finish(lambda: diagnose_cluster("chat", None, None, 1.5))
        with pytest.raises(InputError, match="no ready engine of other in namespace team"):
            await diagnose_cluster("other", None, None, 1)
    assert (found.verdict, found.max_num_seqs) == ("admission-bound", 2)
