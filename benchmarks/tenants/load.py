"""Two real routers in front of simulated engines, and tenants that send to them at random."""

import asyncio
import contextlib
import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import aiohttp

from benchmarks.lab.agreement import wait_until_serving
from e2e.sandbox.host import free_port
from epd_core.objectives import Objectives
from epd_lab.runs.model import Row, tpot_s
from tests.support.engines import MODEL, engine_process, killed_at_exit

ENGINES = ROUTERS = 2
OBJECTIVES = Objectives(ttft_s=2.0, tpot_s=0.05)
# Slow engines with few slots keep the traffic within what one core can play.
TIME_SCALE, SLOTS = 3.0, 8
_PEERS_JOIN_S = 2.5


class Sender(NamedTuple):
    name: str
    rate_rps: float
    prompt_tokens: int = 512
    output_tokens: int = 64
    # All of the tenant's prompts begin with the same so many tokens.
    shared_tokens: int = 0
    begins_s: float = 0.0


@contextlib.contextmanager
def fleet(tenants: Sequence[dict[str, object]], *flags: str) -> Iterator[list[str]]:
    """Gives the routers' addresses. Each tenant's key is its name."""
    with contextlib.ExitStack() as stack:
        sizes = f"--sim-time-scale={TIME_SCALE}", f"--max-num-seqs={SLOTS}"
        engines = [
            stack.enter_context(
                engine_process(*sizes, kv_role="kv_both", kv_events=True, wait=False)
            )
            for _ in range(ENGINES)
        ]
        for engine in engines:
            engine.wait_until_healthy()
        ports = [(free_port(), free_port()) for _ in range(ROUTERS)]
        command = [sys.executable, "-m", "epd_proxy", f"--model={MODEL}", "--log-level=warning"]
        command += [f"--engine=combined={engine.url}" for engine in engines]
        command += [f"--peers=127.0.0.1:{admin}" for _, admin in ports]
        command += [f"--ttft={OBJECTIVES.ttft_s}s", f"--tpot={OBJECTIVES.tpot_s}s", *flags]
        if tenants:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "tenants.yaml")
            path.write_text(json.dumps({"tenants": [t | {"keys": [t["name"]]} for t in tenants]}))
            command.append(f"--tenants={path}")
        for port, admin in ports:
            stack.enter_context(
                killed_at_exit([*command, f"--port={port}", f"--admin-port={admin}"])
            )
        urls = [f"http://127.0.0.1:{port}" for port, _ in ports]
        for url in urls:
            wait_until_serving(url)
        time.sleep(_PEERS_JOIN_S)
        yield urls


class Player:
    def __init__(self, urls: Sequence[str], session: aiohttp.ClientSession) -> None:
        self.rows: list[Row] = []
        self._urls, self._session, self._began_at = urls, session, time.monotonic()
        self._open: dict[asyncio.Task[None], Row] = {}

    @property
    def now_s(self) -> float:
        return time.monotonic() - self._began_at

    async def send(self, sender: Sender, until_s: float) -> None:
        rng, due_s = random.Random(sender.name), sender.begins_s
        shared = rng.choices(range(1000, 30_000), k=sender.shared_tokens)
        while (due_s := due_s + rng.expovariate(sender.rate_rps)) < until_s:
            await asyncio.sleep(due_s - self.now_s)
            own = rng.choices(range(1000, 30_000), k=sender.prompt_tokens - len(shared))
            # Answers of one length would end together, and free their slots in waves.
            tokens = round(sender.output_tokens * rng.uniform(0.5, 1.5))
            row = Row(
                id=str(len(self.rows)),
                tenant=sender.name,
                status="cancelled",
                sent_s=self.now_s,
                prompt_tokens=sender.prompt_tokens,
                output_tokens=0,
                e2e_s=0.0,
            )
            self.rows.append(row)
            task = asyncio.create_task(self._ask(rng.choice(self._urls), row, shared + own, tokens))
            self._open[task] = row
            task.add_done_callback(self._open.pop)

    async def finish(self) -> None:
        """Requests that can no longer be on time are dropped, and answers that began run out."""
        await asyncio.sleep(OBJECTIVES.ttft_s or 0)
        for task, row in self._open.items():
            if row.ttft_s is None:
                task.cancel()
        await asyncio.gather(*self._open, return_exceptions=True)

    async def _ask(self, url: str, row: Row, prompt: list[int], tokens: int) -> None:
        body = {"model": MODEL, "prompt": prompt, "max_tokens": tokens, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        headers, tail = {"authorization": f"Bearer {row.tenant}"}, b""
        async with self._session.post(f"{url}/v1/completions", json=body, headers=headers) as reply:
            row.status, row.error = "error", f"HTTP {reply.status}"
            if reply.status != 200:
                return
            row.ttft_s, last_s = self.now_s - row.sent_s, self.now_s
            async for piece in reply.content.iter_any():
                row.max_gap_s, last_s = max(row.max_gap_s or 0, self.now_s - last_s), self.now_s
                tail = tail[-2048:] + piece
        row.e2e_s, row.error = self.now_s - row.sent_s, "cut short"
        *_, last, done = (b"", b"", *tail.strip().split(b"\n\n"))
        if done == b"data: [DONE]" and (usage := json.loads(last[5:]).get("usage")):
            row.output_tokens = usage["completion_tokens"]
            row.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
            row.tpot_s = tpot_s(row.ttft_s, row.e2e_s, row.output_tokens)
            if row.output_tokens == tokens:
                row.status, row.error = "ok", None


async def play(urls: Sequence[str], senders: Sequence[Sender], duration_s: float) -> list[Row]:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        player = Player(urls, session)
        await asyncio.gather(*(player.send(sender, duration_s) for sender in senders))
        await player.finish()
        return player.rows
