"""Streams outlive a killed engine and a drained one, as the official clients see it.

A real engine takes a minute to start, so one kill cuts streams of every kind at once. The engines
are pods of a real API server, which lets a test say when the router may use each of them.
"""

import asyncio
from contextlib import AsyncExitStack
from functools import partial
from typing import NamedTuple

import pytest

from tests.contract.clients import Reading
from tests.contract.stack import (
    PARSERS,
    REAL_VLLM,
    SERVED_NAME,
    TIMEOUT_S,
    kill,
    reciting_tokenizer,
    running_engines,
)
from tests.contract.traffic import PLAIN, ROUTES, body_for, story, tools_for
from tests.router.pods import Pods
from tests.support.engines import RunningEngine
from tests.support.rig import Rig

# The openai client calls its completions API deprecated, in this one word.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

COMPLETIONS, CHAT, RESPONSES, MESSAGES = ROUTES
# Answers must outlast the setting up of a failure. A real engine's are slow enough when short.
TOKENS, KV_BLOCKS = (56, 128) if REAL_VLLM else (160, 512)
# On a CPU, a step with many more tokens would last long enough to pass for a hang.
LIMITS = (
    f"--num-gpu-blocks-override={KV_BLOCKS}",
    "--max-num-seqs=32",
    "--max-num-batched-tokens=128",
)
SLOW, FAST = ([], []) if REAL_VLLM else (["--sim-time-scale=16"], ["--sim-time-scale=0"])
# Each stream has had this many deltas when its engine goes.
DELTAS = 6
WORDS = story("recited", TOKENS - 12).partition(": ")[2]
TALE = "Explain in detail how rivers shape valleys, step by step:"


class Engines(NamedTuple):
    victim: RunningEngine
    sender: RunningEngine
    survivor: RunningEngine


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = reciting_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    # The model does not know these tokens, and says nothing after them.
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("<think></think>", ""))
    return folder


@pytest.fixture(scope="module")
def engines(connector, tokenizer):
    roles, flags = ["combined"] * 3, (*PARSERS, *LIMITS)
    with running_engines(roles, connector, tokenizer, *flags, each=[SLOW, SLOW, FAST]) as started:
        yield Engines(*started)


class Site:
    """Starts routers, each with its own pods. One of them, the spare, is not ready at first."""

    def __init__(self, pods_of, tokenizer):
        self._pods_of, self._tokenizer = pods_of, tokenizer
        self.pods, self.routers = {}, {}

    async def start(self, name, disaggregate, **engines):
        pods = self.pods[name] = self._pods_of(cluster=name)
        for pod, (role, engine) in engines.items():
            await pods.add(f"{name}-{pod}", engine, role, served=SERVED_NAME, ready=pod != "spare")
        flags = f"--model={SERVED_NAME}", f"--tokenizer={self._tokenizer}"
        router = self.routers[name] = await pods.router(*flags, f"--disaggregate={disaggregate}")
        for pod in engines.keys() - {"spare"}:
            await router.until_engine(f"{name}-{pod}", routable=True)
        return router

    async def add_spares(self):
        await asyncio.gather(*(pods.set_status(f"{n}-spare") for n, pods in self.pods.items()))
        for name, router in self.routers.items():
            await router.until_engine(f"{name}-spare", routable=True)


@pytest.fixture
async def site(apiserver, namespace, connector, tokenizer, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(apiserver.kubeconfig))
    async with AsyncExitStack() as stack:
        yield Site(partial(Pods, Rig(stack), apiserver, namespace, connector=connector), tokenizer)


def tales():
    """The model's own greedy text, on each route, and after a reminder as coding agents send."""
    turns = [("user", "Hi"), ("assistant", "Yes?"), ("system", "Be thorough."), ("user", TALE)]
    reminded = [{"role": role, "content": said} for role, said in turns]
    return {
        (route, "text"): body_for(route, TALE, TOKENS, **({} if route == COMPLETIONS else PLAIN))
        for route in ROUTES
    } | {(MESSAGES, "reminded"): body_for(MESSAGES, "", TOKENS, **PLAIN, messages=reminded)}


def recitals():
    """Answers that are cut in their reasoning, in the text after it, and in a tool call."""
    call = f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{WORDS}"}}}}\n</tool_call>'
    texts = {
        "reasoning": f"<think>\n{WORDS}\n</think>\n\nA crab 🦀.",
        "after reasoning": f"<think>\nHm.\n</think>\n\nA crab 🦀 {WORDS}",
        "tool call": f"<think>Hm</think>{call}",
    }
    return {
        (route, kind): body_for(route, f"RECITE«{text}»", 2 * TOKENS)
        | ({"tools": tools_for(route)} if kind == "tool call" else {})
        for route in (CHAT, RESPONSES, MESSAGES)
        for kind, text in texts.items()
    }


class Streams:
    """A batch of answers under way. Its salt keeps it from the KV of batches with another."""

    def __init__(self, server, bodies, salt):
        self.readings = {
            case: Reading(server.url, case[0], body | {"cache_salt": salt})
            for case, body in bodies.items()
        }
        self._tasks = [asyncio.create_task(each.answer()) for each in self.readings.values()]

    async def under_way(self):
        async with asyncio.timeout(TIMEOUT_S):
            while any(reading.deltas < DELTAS for reading in self.readings.values()):
                ended, _ = await asyncio.wait(self._tasks, timeout=0.02)
                assert not ended, [task.result() for task in ended]
        return {reading.placement for reading in self.readings.values()}

    async def answers(self):
        results = await asyncio.gather(*self._tasks, return_exceptions=True)
        return dict(zip(self.readings, results, strict=True))


@pytest.fixture(scope="module")
def unbroken(engines):
    """Each answer as an engine gives it, with no router between."""

    async def ask():
        return await Streams(engines.survivor, tales() | recitals(), "whole").answers()

    return asyncio.run(ask())


def assert_as_unbroken(answers, unbroken):
    wrong = [f"{k}\n{got!r}\n{unbroken[k]!r}" for k, got in answers.items() if got != unbroken[k]]
    assert not wrong, "\n\n".join(wrong)


def pulled_tokens(engine):
    return engine.metric("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")


async def test_a_drained_engines_streams_move_with_their_kv(site, engines, unbroken):
    _, old, new = engines
    router = await site.start("c", "never", old=("combined", old), spare=("combined", new))
    before = pulled_tokens(new)
    streams = Streams(router, tales(), "moved")
    await streams.under_way()
    await site.add_spares()
    # So near a deadline, the streams all move at once. With no kubelet, the engine lives on.
    await site.pods["c"].kubectl("delete", "pod", "c-old", "--grace-period=2", "--wait=false")

    assert_as_unbroken(await streams.answers(), unbroken)
    assert await router.metric("moves_total", result="with-kv") == len(tales())
    # Each pull has a prompt, and at least the answer's first tokens.
    prompt_tokens = unbroken[COMPLETIONS, "text"]["usage"]["prompt_tokens"]
    assert pulled_tokens(new) - before > len(ROUTES) * prompt_tokens


async def test_streams_of_a_killed_engine_end_as_unbroken_ones_do(site, engines, unbroken):
    victim, sender, survivor = engines
    bodies = {"whole": tales() | recitals(), "split": tales()}
    await site.start("whole", "never", old=("combined", victim), spare=("combined", survivor))
    decoders = {"old": ("decode", victim), "spare": ("decode", survivor)}
    await site.start("split", "always", sender=("prefill", sender), **decoders)
    routers = site.routers
    batches = {name: Streams(router, bodies[name], name) for name, router in routers.items()}
    for placement, streams in batches.items():
        assert await streams.under_way() == {placement}
    await site.add_spares()
    kill(victim)

    for name, streams in batches.items():
        assert_as_unbroken(await streams.answers(), unbroken)
        assert await routers[name].metric("resumes_total") == len(bodies[name])
