"""Runs one replay: it checks the endpoint, writes the run file and stops cleanly on a signal."""

import asyncio
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import msgspec

from epd_lab.errors import InputError
from epd_lab.replay import validity
from epd_lab.replay.client import Client
from epd_lab.replay.engines import MetricsScraper
from epd_lab.replay.player import ClientLimits, Player
from epd_lab.reports.tables import warn
from epd_lab.runs.file import append
from epd_lab.runs.model import EngineMetrics, Row, Run, RunEnd, RunStart
from epd_lab.textfile import writing
from epd_lab.traces.model import Trace
from epd_lab.traces.schedule import Pacing


@dataclass(frozen=True)
class Replay:
    trace: Trace
    pacing: Pacing
    limits: ClientLimits
    start: RunStart
    output: Path
    # Without any, the endpoint itself is tried: it may be an engine.
    engine_urls: Sequence[str]
    warnings: Sequence[str]


async def record_replay(replay: Replay, client: Client) -> Run:
    async with client, aiohttp.ClientSession() as session:
        model = await client.check()
        scraper = MetricsScraper(session, replay.engine_urls or [client.url])
        before = await _first_reading(scraper, replay.engine_urls)
        early = [*replay.warnings, *validity.before_run(replay.trace, model.max_model_len, before)]
        warn(early)
        start = msgspec.structs.replace(replay.start, engine_metrics=before)
        rows: list[Row] = []
        with writing(replay.output) as stream:

            def record(row: Row) -> None:
                rows.append(row)
                append(stream, [row])

            append(stream, [start])
            player = Player(client, replay.pacing, replay.limits, record)
            interrupted = await _play(player, replay.trace, rows, scraper)
            late = list(validity.after_run(replay.trace, rows))
            if interrupted:
                late.append("the run was interrupted; requests in flight count as cancelled")
            warn(late)
            figures = {"engines": scraper.figures()} if before else {}
            end = RunEnd(
                interrupted=interrupted,
                warnings=early + late,
                engine_metrics=await scraper.read(),
                figures=figures,
            )
            append(stream, [end])
    return Run(start, rows, end, str(replay.output))


async def _first_reading(scraper: MetricsScraper, required: Sequence[str]) -> EngineMetrics:
    metrics = await scraper.read()
    if silent := [url for url in required if url not in metrics]:
        raise InputError(f"--metrics: found no vLLM metrics at {silent[0]}/metrics")
    scraper.urls = list(metrics)
    return metrics


async def _play(player: Player, trace: Trace, rows: list[Row], scraper: MetricsScraper) -> bool:
    """Returns whether a signal cut the run short."""
    playing = asyncio.create_task(player.play(trace))
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, playing.cancel)
    helpers = [
        asyncio.create_task(scraper.sample_for_ever()),
        asyncio.create_task(_show_progress(player, rows, trace.request_count)),
    ]
    await asyncio.wait([playing])
    for helper in helpers:
        helper.cancel()
    await asyncio.wait(helpers)
    if playing.cancelled():
        return True
    error = playing.exception()
    # The caller reports the first error, such as a full disk.
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if error:
        raise error
    return False


async def _show_progress(player: Player, rows: Sequence[Row], total: int) -> None:
    terminal = sys.stderr.isatty()
    erase = "\r\x1b[K" if terminal else ""
    try:
        while True:
            await asyncio.sleep(0.5 if terminal else 10)
            line = (
                f"{player.now_s():,.0f} s: {len(rows):,} of {total:,} ended, "
                f"{sum(not row.ok for row in rows):,} failed, {len(player.in_flight):,} in flight"
            )
            print(erase + line, end="" if terminal else "\n", file=sys.stderr, flush=True)
    finally:
        print(erase, end="", file=sys.stderr, flush=True)
