"""The pod watch, against a real API server."""

import asyncio
import threading

import pytest

from epd_core import labels
from tests.support.api_tap import ApiTap
from tests.support.rig import QUICK_CHECKS, chat, long_chat, needs_ipv6, until
from tests.support.scripted import DONE, hangs, streams, token


async def test_ready_pods_of_this_model_become_engines(rig, pods):
    router = await pods.router()
    await router.until_state(synced=True, engines=[])
    assert (await router.admin("/readyz")).status == 200
    assert (await router.get("/health")).status == 503
    engine = await rig.scripted()
    await pods.add("other-model", engine, served="other")
    await pods.add("a", engine, ready=False)
    await router.until_engine("a", routable=False)
    await pods.set_status("a", ready=True)
    state = await router.until_engine("a", routable=True)
    assert (state["pod"], state["id"]) == ("a", f"{state['uid']}:0")
    assert list(await router.engines()) == ["a"]
    assert (await router.post(chat())).engine == "a"


async def test_engines_pair_only_within_a_pairing_key(rig, pods):
    await asyncio.gather(
        pods.add("p", await rig.scripted(), "prefill", key="old"),
        pods.add("d-new", await rig.scripted(), "decode", key="new"),
        pods.add("d-old", await rig.scripted(), "decode", key="old"),
    )
    router = await pods.router()
    await router.until_state(synced=True)
    for _ in range(3):
        answer = await router.post(long_chat())
        assert (answer.headers["x-epd-prefill-engine"], answer.engine) == ("p", "d-old")


async def test_a_deleted_pod_that_is_still_ready_gets_nothing_new_and_finishes(pods):
    release = asyncio.Event()
    router, _ = await pods.serving(streams(token(), release, token(), DONE))
    stream = await router.open_stream()
    await pods.kubectl("delete", "pod", "a", "--wait=false")
    await router.until_engine("a", routable=False, draining=True, requests=1)
    assert (await router.post(chat())).status == 503
    await pods.remove("a")
    await router.until_state(engines=[])
    release.set()
    assert await stream.read() == token() * 2 + DONE


async def test_a_drain_can_be_undone(pods):
    router, _ = await pods.serving()
    await pods.kubectl("label", "pod", "a", f"{labels.DRAINING}=true")
    await router.until_engine("a", routable=False, draining=True)
    await pods.kubectl("label", "pod", "a", f"{labels.DRAINING}-")
    await router.until_engine("a", routable=True, draining=False)


@pytest.mark.parametrize("change", ["container restarts", "a new pod gets the IP"])
async def test_no_cache_affinity_or_load_carries_over(pods, change):
    router, engine = await pods.serving(streams(token(), hangs))
    request, session = long_chat(stream=True), {"x-session-id": "s"}
    stream = await router.open_stream(request, headers=session)
    uid = (await router.until_engine("a", requests=1))["uid"]
    assert (await router.post(request, headers=session)).headers["x-epd-cached-tokens"] != "0"
    if change == "container restarts":
        await pods.set_status("a", restarts=1)
        state = await router.until_engine("a", id=f"{uid}:1", routable=True)
    else:
        await pods.set_status("a", ready=False, ip=None)
        await pods.add("b", engine)
        state = await router.until_engine("b", routable=True)
    assert state["requests"] == 0
    headers = (await router.post(request, headers=session)).headers
    assert (headers["x-epd-cached-tokens"], headers["x-epd-reason"]) == (
        "0",
        "least-work; combined",
    )
    stream.close()


async def test_serving_goes_on_without_the_api_server_and_catches_up_afterwards(pods, caplog):
    router, _ = await pods.serving()
    pods.relay.cut()
    await until(lambda: "pod watch interrupted" in caplog.text)
    await pods.remove("a")
    assert (await router.post(chat())).status == 200
    assert (await router.admin("/readyz")).status == 200
    pods.relay.is_cut = False
    await router.until_state(engines=[])


async def test_a_silent_watch_is_replaced(pods, caplog):
    router, _ = await pods.serving(timeouts={"watch_s": 1, "watch_grace_s": 1})
    pods.relay.swallow_open_connections()
    await pods.remove("a")
    await router.until_state(engines=[])
    await until(lambda: "pod watch interrupted" in caplog.text)


async def test_a_watch_that_resumes_too_late_lists_again(pods, tmp_path, monkeypatch, caplog):
    # A restarted API server has no history, so it answers 410 to an old version.
    await asyncio.to_thread(pods.apiserver.stop)
    await asyncio.to_thread(pods.apiserver.start)
    is_late = threading.Event()

    def resume_from_long_ago(call):
        if call.is_watch and is_late.is_set():
            is_late.clear()
            pods.apiserver.kubectl("-n", pods.namespace, "delete", "pod", "a", "--force")
            call.query["resourceVersion"] = "1"

    tap = pods.rig.stack.enter_context(ApiTap(pods.apiserver, tmp_path))
    tap.spoil = resume_from_long_ago
    monkeypatch.setenv("KUBECONFIG", str(tap.client.kubeconfig))
    router, _ = await pods.serving(timeouts={"watch_s": 1, "watch_grace_s": 60})
    is_late.set()
    await router.until_state(engines=[])
    assert "too old" in str([vars(record).get("why") for record in caplog.records])


async def test_a_router_that_cannot_list_pods_is_not_ready_and_says_why(pods, monkeypatch, caplog):
    nobody = await asyncio.to_thread(pods.apiserver.as_service_account, pods.namespace, "default")
    monkeypatch.setenv("KUBECONFIG", str(nobody.kubeconfig))
    router = await pods.router()
    await until(lambda: any("forbidden" in str(vars(record)) for record in caplog.records))
    assert (await router.admin("/readyz")).status == 503


async def test_a_restart_that_the_kubelet_has_not_counted_yet_carries_nothing_over(pods):
    router, engine = await pods.serving(timeouts=QUICK_CHECKS)
    engine.report()
    engine.gauges["process_start_time_seconds"] = 1
    before = await router.until_engine("a", metrics_stale=False)
    await router.post(chat(), headers={"x-session-id": "s"})
    assert await router.state("conversations") == 1
    engine.gauges["process_start_time_seconds"] = 2
    await router.until_state(conversations=0)
    await router.until_engine("a", id=before["id"], routable=True)


@needs_ipv6
async def test_a_pod_with_an_ipv6_address_serves(pods):
    engine = await pods.rig.scripted(host="::1")
    await pods.add("a", engine, ready=False)
    await pods.set_status("a", ip="::1")
    router = await pods.router()
    await router.until_engine("a", routable=True, url=engine.url)
    assert (await router.post(chat())).status == 200
