"""Streams leave a simulated engine that drains, under a real API server, or that freezes."""

from functools import partial

import pytest

from epd_core import labels
from tests.support.rig import QUICK_CHECKS, Answer, chat, name, until
from tests.support.scripted import fails

TOKENS = 400
# A stream lasts about 13 s on the old engine.
SLOW = "--sim-time-scale=5"


class Drain:
    """A stream runs on the pod `old`, and `new` is the only other engine."""

    async def start(self, cluster, *flags, fields=None, old=(SLOW,), timeouts=None, **new_pod):
        self.old = await cluster.rig.simulated(*old, kv_role="kv_both")
        self.new = await cluster.rig.simulated(kv_role="kv_both")
        await cluster.add("old", self.old, weights="w")
        self.router = await cluster.router(*flags, timeouts={"finish_s": 0, **(timeouts or {})})
        await self.router.until_engine("old", routable=True)
        usage = {"include_usage": True}
        self.body = chat("word " * 200, stream=True, stream_options=usage, temperature=0)
        self.body |= {"max_tokens": TOKENS, "ignore_eos": True, **(fields or {})}
        self.stream = await self.router.open_stream(self.body)
        await cluster.add("new", self.new, **{"weights": "w", **new_pod})
        await self.router.until_engine("new", routable=True)
        return self

    async def moves(self):
        results = ("with-kv", "recomputed", "stayed")
        counts = {each: await self.router.metric("moves_total", result=each) for each in results}
        return {result: count for result, count in counts.items() if count}

    async def assert_stays(self):
        await self.router.until_engine("old", draining=True, requests=1)
        generated = partial(self.old.metric, "vllm:generation_tokens_total")
        before = generated()
        await until(lambda: generated() > before + 30)
        assert self.new.metric("vllm:prompt_tokens_total") == 0

    async def assert_whole(self):
        answer = Answer(200, {}, await self.stream.read())
        unbroken = await self.router.post(self.body)
        assert answer.is_whole_stream
        assert text_of(answer) == text_of(unbroken)
        assert answer.events[-1]["usage"]["completion_tokens"] == TOKENS
        await self.router.until_idle()


def text_of(answer):
    choices = (choice for event in answer.events for choice in event["choices"])
    return "".join(choice["delta"].get("content") or "" for choice in choices)


async def label_draining(cluster):
    await cluster.kubectl("label", "pod", "old", f"{labels.DRAINING}=true")


@pytest.mark.parametrize(("key", "result"), [("k", "with-kv"), ("new-image", "recomputed")])
async def test_a_stream_moves_with_its_kv_if_the_engines_pair(pods, key, result):
    drain = await Drain().start(pods, key=key)
    await label_draining(pods)
    await drain.assert_whole()
    assert await drain.moves() == {result: 1}
    pulled = drain.new.metric("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")
    assert (pulled > 200) is (result == "with-kv")


async def test_a_move_does_not_wait_for_a_slot_on_its_full_engine(pods):
    old = "--sim-time-scale=20", "--max-num-seqs=1"
    drain = await Drain().start(pods, old=old, timeouts={"lost_s": 1})
    await label_draining(pods)
    await drain.assert_whole()
    assert (await drain.moves())["recomputed"] == 1
    assert drain.old.metric("vllm:generation_tokens_total") < TOKENS


async def test_a_stream_of_a_decode_engine_is_recomputed_by_a_prefill_engine(pods):
    prefill = await pods.rig.simulated(kv_role="kv_producer")
    old = await pods.rig.simulated(SLOW, kv_role="kv_consumer")
    await pods.add("prefill", prefill, role="prefill", weights="w")
    await pods.add("old", old, role="decode", weights="w")
    router = await pods.router("--disaggregate=always", timeouts={"finish_s": 0})
    for each in ("prefill", "old"):
        await router.until_engine(each, routable=True)
    body = chat("word " * 200, stream=True, max_tokens=TOKENS, ignore_eos=True, temperature=0)
    stream = await router.open_stream(body)
    new = await pods.rig.simulated(kv_role="kv_consumer")
    await pods.add("new", new, role="decode", weights="w")
    await router.until_engine("new", routable=True)
    await label_draining(pods)
    assert Answer(200, {}, await stream.read()).is_whole_stream
    assert await router.metric("moves_total", result="recomputed") == 1
    assert new.metric("vllm:prompt_tokens_by_source_total", source="external_kv_transfer") > 200


@pytest.mark.parametrize("how", ["a short grace period", "an annotation"])
async def test_a_near_deadline_leaves_no_time_to_finish(pods, how):
    drain = await Drain().start(pods, timeouts={"finish_s": 3600})
    if how == "an annotation":
        await pods.kubectl("annotate", "pod", "old", f"{labels.VACATE_BY}=2020-01-01T00:00:00Z")
        await label_draining(pods)
    else:
        await pods.kubectl("delete", "pod", "old", "--grace-period=20", "--wait=false")
    await drain.assert_whole()
    assert await drain.moves() == {"with-kv": 1}


@pytest.mark.parametrize(("flags", "weights"), [((), "other"), (("--no-resume",), "w")])
async def test_a_stream_stays_if_the_weights_differ_or_resuming_is_off(pods, flags, weights):
    drain = await Drain().start(pods, *flags, weights=weights)
    await label_draining(pods)
    await drain.assert_stays()
    drain.stream.close()


async def test_an_answer_that_would_start_again_moves_only_for_a_near_deadline(pods):
    drain = await Drain().start(pods, fields={"frequency_penalty": 0.5})
    await label_draining(pods)
    await drain.assert_stays()
    await pods.kubectl("delete", "pod", "old", "--grace-period=20", "--wait=false")
    await drain.assert_whole()
    assert sum((await drain.moves()).values()) == 1
    assert drain.old.metric("vllm:generation_tokens_total") < TOKENS


async def test_a_stream_leaves_an_engine_that_stops_stepping_long_before_the_idle_timeout(rig):
    frozen, sound = await rig.simulated("--sim-hang-after=20"), await rig.simulated()
    flags = "--idle-timeout=3600", "--policy=round-robin"
    timeouts = QUICK_CHECKS | {"stall_s": 1}
    router = await rig.router(*flags, combined=[frozen, sound], timeouts=timeouts)
    body = chat(stream=True, max_tokens=40, temperature=0)
    resumed, unbroken = await router.post(body), await router.post(body)
    assert (resumed.engine, resumed.is_whole_stream) == (name(frozen), True)
    assert text_of(resumed) == text_of(unbroken)


async def test_a_stream_goes_on_where_it_is_if_the_other_engine_fails(pods):
    # The stream must outlast six calls of kubectl.
    drain = await Drain().start(pods, old=["--sim-time-scale=10"])
    await pods.remove("new")
    await pods.add("bad", await pods.rig.scripted(usual=fails(500)), weights="w")
    await drain.router.until_engine("bad", routable=True)
    await label_draining(pods)
    await until(drain.moves)
    assert (await drain.moves()).keys() == {"stayed"}
    await pods.add("good", drain.new, weights="w")
    await pods.remove("bad")
    await drain.assert_whole()
