"""Measures a live engine through its serving path, one shape at a time, while it is idle."""

import asyncio
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import httpx
import numpy as np

from epd_core.profiles import DEFAULT_PROFILE, shipped_profile
from epd_lab.calibration.fitting import fit
from epd_lab.calibration.samples import Kind, Sample, merge_repeats, of_kind
from epd_lab.errors import InputError
from epd_lab.replay.client import Client
from epd_lab.runs.model import Row
from epd_lab.traces.model import Request
from epd_lab.traces.prompts import prompt_token_ids

SHORT_TOKENS = 16
DECODE_TOKENS = 32
# With this much output, a decoding request outlasts the prefills that are sent beside it.
BACKGROUND_TOKENS = 128
# Prompts are cached in whole blocks, and this is a multiple of every usual block size.
CACHE_UNIT = 128
MIN_PROMPT_TOKENS = 2 * CACHE_UNIT


@dataclass(frozen=True)
class ProbeLimits:
    prompt_tokens: int
    batch: int
    kv_pool_tokens: int
    step_tokens: int
    repeats: int


def _doublings(start: int, end: int) -> list[int]:
    return sorted({*(start << n for n in range(32) if start << n < end), end})


def _fresh(prompt_tokens: int, output_tokens: int = 1) -> Request:
    """Returns a prompt that no engine has seen. Its copies of any length share their tokens."""
    blocks = np.arange(-(-prompt_tokens // CACHE_UNIT), dtype=np.uint64)
    salt = secrets.randbits(63)
    return Request(
        f"probe-{salt:x}", prompt_tokens, output_tokens, 0.0, 0.0, blocks, CACHE_UNIT, salt
    )


class Prober:
    def __init__(self, client: Client, limits: ProbeLimits, report: Callable[[str], None]) -> None:
        self.samples: list[Sample] = []
        self.notes: list[str] = []
        self._client, self._limits, self._report = client, limits, report

    async def run(self) -> None:
        await self._complete(_fresh(CACHE_UNIT, 4))  # The first request pays for lazy set-up.
        for name, probe in (
            ("cold prefill", self._cold_prefill),
            ("prefill over cached tokens", self._warm_prefill),
            ("decode", self._decode),
            ("decode over a shared prefix", self._shared_decode),
            ("mixed steps", self._mixed),
        ):
            self._report(f"probing {name}")
            await probe()

    async def _complete(self, request: Request, started: asyncio.Event | None = None) -> Row:
        started = started or asyncio.Event()
        row = await self._client.complete(request, on_first_token=started.set)
        started.set()  # Nobody may go on waiting for a request that failed.
        if not row.ok:
            raise InputError(f"a probe of {request.prompt_tokens:,} tokens failed: {row.error}")
        return row

    async def _ttft_s(self, request: Request) -> float:
        return (await self._complete(request)).ttft_s or 0.0

    async def _cold_prefill(self) -> None:
        longest = self._limits.prompt_tokens
        lengths = {
            *_doublings(SHORT_TOKENS, longest),
            *_doublings(6 * SHORT_TOKENS, longest),
        }
        # Repeats go round by round, so that a passing disturbance touches each shape once.
        for _ in range(self._limits.repeats):
            for tokens in sorted(lengths | {min(longest, self._limits.step_tokens)}):
                seconds = await self._ttft_s(_fresh(tokens))
                self.samples.append(Sample(Kind.PREFILL, tokens, seconds=seconds))

    async def _warm_prefill(self) -> None:
        longest = self._limits.prompt_tokens
        units = {max(1, longest * eighths // 8 // CACHE_UNIT) for eighths in (1, 3, 6)}
        for cached in sorted(unit * CACHE_UNIT for unit in units):
            prefix = _fresh(cached)
            await self._complete(replace(prefix, prompt_tokens=cached + 1))
            max_new = min(longest - cached, self._limits.step_tokens)
            for new in [max(2, max_new // 16), max_new // 4, max_new] * self._limits.repeats:
                name = f"{prefix.id}-{len(self.samples)}"  # The id decides the prompt's tail.
                row = await self._complete(replace(prefix, id=name, prompt_tokens=cached + new))
                if row.cached_tokens == 0:
                    self.notes.append("the engine cached nothing: is prefix caching off?")
                    return
                hit = cached if row.cached_tokens is None else row.cached_tokens
                seconds = row.ttft_s or 0.0
                self.samples.append(Sample(Kind.PREFILL, cached + new - hit, hit, seconds=seconds))

    async def _decode(self) -> None:
        limits = self._limits
        for batch in _doublings(1, limits.batch):
            room = int(0.8 * limits.kv_pool_tokens / batch) - DECODE_TOKENS
            longest = min(room, limits.prompt_tokens, 4 * limits.prompt_tokens // batch)
            if room < SHORT_TOKENS:
                return
            for tokens in sorted(
                {
                    SHORT_TOKENS,
                    max(SHORT_TOKENS, longest // 2),
                    max(SHORT_TOKENS, longest),
                }
            ):
                if not await self._decode_shape(batch, tokens):
                    self.notes.append(
                        f"the engine did not run {batch} requests at once; give its --max-num-seqs"
                    )
                    return

    async def _shared_decode(self) -> None:
        """Repeats each batch's longest shape with one prefix, so that only the sharing differs."""
        longest: dict[int, int] = {}
        for sample in of_kind(self.samples, Kind.DECODE):
            tokens = sample.context_tokens // sample.batch - DECODE_TOKENS // 2
            longest[sample.batch] = max(longest.get(sample.batch, 0), tokens)
        for batch, tokens in longest.items():
            if batch > 1 and (shared := (tokens - 1) // CACHE_UNIT * CACHE_UNIT):
                await self._decode_shape(batch, tokens, shared)

    async def _decode_shape(self, batch: int, tokens: int, shared_tokens: int = 0) -> bool:
        requests = [_fresh(tokens, DECODE_TOKENS) for _ in range(batch)]
        if shared_tokens:
            prefix = _fresh(shared_tokens)
            requests = [replace(r, blocks=prefix.blocks, salt=prefix.salt) for r in requests]
        kind = Kind.SHARED_DECODE if shared_tokens else Kind.DECODE
        # With their prompts cached, the requests start decoding almost together.
        await asyncio.gather(*(self._complete(replace(r, output_tokens=1)) for r in requests))
        together = False
        for _ in range(self._limits.repeats):
            rows = await asyncio.gather(*map(self._complete, requests))
            # Only the last to start has no prefill among its steps.
            last = max(rows, key=lambda row: row.sent_s + (row.ttft_s or 0.0))
            first_end_s = min(row.sent_s + row.e2e_s for row in rows)
            if last.tpot_s and last.sent_s + (last.ttft_s or 0.0) < first_end_s:
                context = batch * (tokens + DECODE_TOKENS // 2)
                self.samples.append(Sample(kind, 0, shared_tokens, batch, context, last.tpot_s))
                together = True
        return together

    async def _mixed(self) -> None:
        limits = self._limits
        fallback = shipped_profile(DEFAULT_PROFILE).predictor()
        idle = fit(merge_repeats(self.samples), fallback, limits.step_tokens)
        max_new = min(limits.prompt_tokens, limits.step_tokens) // 2
        room = (limits.kv_pool_tokens - 2 * max_new) // (
            SHORT_TOKENS + BACKGROUND_TOKENS + CACHE_UNIT
        )
        largest = min(idle.measured.batch - 1, room, max_new)
        for batch in sorted({largest // 2, largest} - {0}) if largest > 0 else ():
            context = batch * 2 * SHORT_TOKENS
            # A request that arrives during a step waits, on average, for half of it.
            before_s = idle.request_overhead_s + idle.decode_step_s(batch, context) / 2
            for _ in range(limits.repeats):
                for new, ttft_s in await self._beside(batch, [max_new // 8, max_new // 2, max_new]):
                    if ttft_s > before_s:
                        sample = Sample(Kind.MIXED, new, 0, batch, context, ttft_s - before_s)
                        self.samples.append(sample)

    async def _beside(self, batch: int, lengths: list[int]) -> list[tuple[int, float]]:
        """Measures the TTFT of each length, for as long as `batch` other requests keep decoding."""
        started = [asyncio.Event() for _ in range(batch)]
        streams = [
            asyncio.create_task(self._complete(_fresh(SHORT_TOKENS, BACKGROUND_TOKENS), event))
            for event in started
        ]
        times_s = []
        try:
            for event in started:
                await event.wait()
            for new in filter(None, lengths):
                ttft_s = await self._ttft_s(_fresh(new))
                if not any(stream.done() for stream in streams):
                    times_s.append((new, ttft_s))
        finally:
            for stream in streams:
                stream.cancel()
            await asyncio.gather(*streams, return_exceptions=True)
        # This request gives the cancelled ones time to leave the batch.
        await self._complete(_fresh(SHORT_TOKENS, 2))
        return times_s


async def probe_transfer(
    http: httpx.AsyncClient, prefill_url: str, decode_url: str, model: str, limits: ProbeLimits
) -> list[Sample]:
    """Times a NIXL hand-off's decode leg, and subtracts the same request's time when cached."""

    async def timed(url: str, body: dict[str, Any]) -> tuple[float, dict[str, Any]]:
        started_s = time.monotonic()
        try:
            response = (await http.post(f"{url}/v1/completions", json=body)).raise_for_status()
            return time.monotonic() - started_s, response.json()
        except (httpx.HTTPError, ValueError) as error:
            raise InputError(f"a hand-off probe to {url} failed: {error}") from None

    samples = []
    for tokens in _doublings(CACHE_UNIT, limits.prompt_tokens) * limits.repeats:
        body = {"model": model, "prompt": prompt_token_ids(_fresh(tokens)), "max_tokens": 1}
        ask = {"do_remote_decode": True, "do_remote_prefill": False}
        _, reply = await timed(prefill_url, {**body, "kv_transfer_params": ask})
        if not (lease := reply.get("kv_transfer_params")):
            raise InputError(f"{prefill_url} offered no KV to pull: it needs the NIXL connector")
        pulled_s, _ = await timed(decode_url, {**body, "kv_transfer_params": lease})
        cached_s, _ = await timed(decode_url, body)
        if pulled_s > cached_s:
            samples.append(Sample(Kind.TRANSFER, tokens, seconds=pulled_s - cached_s))
    return samples
