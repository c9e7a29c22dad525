"""`python -m benchmarks.rollout`: how long four engines take to roll under five-minute answers.

The operator's planner and the router are the real ones, and the engines are simulated. A model of
the kubelet starts and stops them. It exits 1 if a stream is lost.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import logging
import sys
import time
from dataclasses import replace

from epd_core.roles import Connector
from epd_operator.observed.facts import Router as ObservedRouter
from epd_operator.observed.routing import with_routing, with_state
from epd_proxy.app import Router
from epd_proxy.cli import read_config
from epd_proxy.engines.specs import parse_engine_flag
from epd_proxy.resume.reasons import Moved
from epd_proxy.timeouts import Timeouts
from tests.support.engines import MODEL
from tests.support.rig import Rig, chat
from tests.support.world import World

ENGINES, CLIENTS, ANSWER_S, EXIT_S = 4, 16, 300, 5
# Fewer and slower tokens than a real answer's keep the machine's own speed out of the result.
TOKENS = 3000
# This is a decode step of the simulated engine's default profile, with a few short streams.
STEP_S = 0.0066
POLL_S = 0.05


class Site(World):
    """Runs an engine for each of the planner's pods, and tells the router of them."""

    def __init__(self, rig, scale, load_s):
        super().__init__(gpus=ENGINES, c=ENGINES)
        self._rig, self._scale, self._load_s = rig, scale, load_s
        self._running, self._deleted_at, self._began_at = {}, {}, time.monotonic()
        for name in self.engines:
            self.change(name, created_at=-load_s, ready_since=None)

    async def step(self, router, client):
        self.now = (time.monotonic() - self._began_at) / self._scale
        for engine in list(self.engines.values()):
            await self._run_pod(engine)
        router.registry.replace_all(
            self._spec(engine) for engine in self.engines.values() if engine.uid in self._running
        )
        seen = [with_state(ObservedRouter("router", None, ready=True), await client.state())]
        self.engines = {name: with_routing(e, seen, self.now) for name, e in self.engines.items()}
        self.apply(self.plan())
        await asyncio.sleep(POLL_S)

    async def _run_pod(self, engine):
        if engine.terminating:
            if self.now >= self._deleted_at.setdefault(engine.uid, self.now) + EXIT_S:
                await self._running.pop(engine.uid).server.close()
                del self.engines[engine.name]
        elif engine.uid not in self._running and self.now >= engine.created_at + self._load_s:
            pace = f"--sim-time-scale={self._scale * ANSWER_S / TOKENS / STEP_S}"
            self._running[engine.uid] = await self._rig.simulated(pace, kv_role="kv_both")
            self.change(engine.name, ready_since=self.now)
        elif engine.node is None:
            self.change(engine.name, node="node")

    def _spec(self, engine):
        spec = parse_engine_flag(f"combined={self._running[engine.uid].url}", Connector.NIXL)
        return replace(spec, uid=engine.uid, is_pod=True, draining=engine.draining)


async def roll(flags, scale, load_s):
    async with contextlib.AsyncExitStack() as stack:
        rig = Rig(stack)
        argv = [f"--model={MODEL}", "--port=0", "--admin-port=0", "--engine=combined=x:1", *flags]
        timeouts = Timeouts(finish_s=Timeouts().finish_s * scale)
        router = Router(replace(read_config(argv), engines=(), timeouts=timeouts))
        await stack.enter_async_context(router.running())
        client, site = await rig.client(router.port, router.admin_port), Site(rig, scale, load_s)
        while site.count("serving") < ENGINES:
            await site.step(router, client)
        answers, done = [], asyncio.Event()

        async def ask(number):
            # The answers begin at even intervals, as they would on a fleet that had long been up.
            first = max(TOKENS * (number + 1) // CLIENTS, 1)
            for tokens in itertools.chain([first], itertools.repeat(TOKENS)):
                if done.is_set():
                    return
                usage, began = {"include_usage": True}, time.monotonic()
                body = chat(stream=True, max_tokens=tokens, ignore_eos=True, stream_options=usage)
                reply = await client.post(body)
                whole = reply.is_whole_stream
                whole = whole and reply.events[-1]["usage"]["completion_tokens"] == tokens
                answers.append((whole, (time.monotonic() - began) / scale * TOKENS / tokens))

        clients = asyncio.gather(*map(ask, range(CLIENTS)))
        await client.until_state(requests=CLIENTS)
        await site.step(router, client)
        began, site.revision = site.now, "B"
        while site.count("serving", revision="B") < ENGINES:
            await site.step(router, client)
        done.set()
        await clients
        lengths = sorted(seconds for _, seconds in answers)
        return {
            "rollout_s": round(site.now - began),
            "median_answer_s": round(lengths[len(lengths) // 2]),
            "streams": len(answers),
            "lost": sum(not whole for whole, _ in answers),
            "moves": {}
            if flags
            else {
                r: await client.metric("moves_total", result=r)
                for r in Moved
                if r is not Moved.PAUSED
            },
        }


async def compare(scale, load_s):
    waiting, moving = await asyncio.gather(*(roll(f, scale, load_s) for f in (["--no-resume"], [])))
    ratio = round(moving["rollout_s"] / waiting["rollout_s"], 3)
    return {"load_s": load_s, "no_resume": waiting, "default": moving, "ratio": ratio}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=0.1, help="real seconds for each one shown")
    parser.add_argument("--load-s", type=float, default=15, help="an engine's time to start")
    logging.disable(logging.WARNING)
    options = parser.parse_args()
    result = asyncio.run(compare(options.scale, options.load_s))
    print(json.dumps(result, indent=2))
    sys.exit(bool(result["no_resume"]["lost"] or result["default"]["lost"]))


if __name__ == "__main__":
    main()
