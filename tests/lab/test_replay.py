"""Replay against a scripted endpoint, which can be slow or broken on demand."""

import asyncio
import itertools
import json
import signal
from dataclasses import dataclass, field

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from epd_lab.replay import validity
from epd_lab.replay.client import Client, base_url
from epd_lab.replay.player import ClientLimits, Player
from epd_lab.runs.file import read_run
from epd_lab.traces import generate
from epd_lab.traces.load import load_trace
from epd_lab.traces.model import Request
from epd_lab.traces.schedule import Pacing
from tests.lab.lab_helpers import agent_record, lab_process, mooncake_row, row, write_jsonl

pytestmark = pytest.mark.slow


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


TOKEN = event(choices=[{"text": "a", "finish_reason": None}])
LAST = event(choices=[{"text": "b c", "finish_reason": "length"}])
USAGE = {"completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 16}}
WHOLE = [TOKEN, LAST[:9], LAST[9:], event(choices=[], usage=USAGE), b"data: [DONE]\n\n"]


@dataclass
class Endpoint:
    url: str = ""
    status: int = 200
    headers: dict = field(default_factory=dict)
    parts: list = field(default_factory=lambda: WHOLE)
    # Requests with these ids get one token and then nothing.
    hanging: set = field(default_factory=set)
    hung: asyncio.Event = field(default_factory=asyncio.Event)
    seen: list = field(default_factory=list)

    async def complete(self, request):
        self.seen.append((request.headers, await request.json()))
        response = web.StreamResponse(status=self.status, headers=self.headers)
        await response.prepare(request)
        if request.headers["X-Request-Id"] in self.hanging:
            await response.write(TOKEN)
            self.hung.set()
            await asyncio.Event().wait()
        for part in self.parts:
            await asyncio.sleep(0.005)
            await response.write(part)
        return response


@pytest.fixture
async def endpoint():
    endpoint, app = Endpoint(), web.Application()
    app.router.add_post("/v1/completions", endpoint.complete)
    async with TestServer(app) as server:
        endpoint.url = str(server.make_url(""))
        yield endpoint


async def complete(endpoint, **options):
    async with Client(endpoint.url, "m", **options) as client:
        return await client.complete(Request("r", 100, 3), session="s")


async def play(endpoint, tmp_path, records, pacing=Pacing.THINK_TIMES, **limits):
    """The rows, in the order in which they were sent."""
    trace, rows = load_trace(write_jsonl(tmp_path / "trace", records)), []
    async with Client(endpoint.url, "m") as client:
        await Player(client, pacing, ClientLimits(**limits), rows.append).play(trace)
    return sorted(rows, key=lambda row: row.sent_s)


def end_s(row):
    return row.sent_s + row.e2e_s


async def test_a_request_asks_for_exact_lengths_and_tokens_are_counted_by_usage(endpoint):
    got = await complete(endpoint, api_key="key")
    [(headers, body)] = endpoint.seen
    assert (len(body["prompt"]), body["max_tokens"], body["ignore_eos"]) == (100, 3, True)
    assert (headers["Authorization"], headers["X-Session-Id"]) == ("Bearer key", "s")
    assert (got.status, got.output_tokens, got.cached_tokens) == ("ok", 3, 16)
    assert 0 < got.ttft_s <= got.ttft_s + 2 * got.tpot_s <= got.e2e_s


async def test_a_hand_offs_stages_add_up_to_its_ttft(endpoint):
    endpoint.headers = {
        "x-epd-engine": "d",
        "x-epd-prefill-engine": "p",
        "x-epd-cached-tokens": "32",
        "Server-Timing": "queue;dur=1, prefill;dur=2.5",
    }
    got = await complete(endpoint)
    assert (got.engine, got.prefill_engine, got.predicted_cached_tokens) == ("d", "p", 32)
    assert (got.queue_s, got.prefill_s) == (0.001, 0.0025)
    assert got.transfer_s == pytest.approx(got.ttft_s - 0.0035)


async def test_an_engines_own_timings_split_waiting_from_prefill(endpoint):
    metrics = {"queue_time_ms": 1.0, "time_to_first_token_ms": 2.0}
    endpoint.parts = [TOKEN, LAST, event(choices=[], usage=USAGE, metrics=metrics)]
    got = await complete(endpoint)
    assert (got.wait_s, got.prefill_s) == (0.001, 0.002)
    assert got.first_token_s == pytest.approx(got.ttft_s - 0.003)


@pytest.mark.parametrize(
    ("status", "parts", "error"),
    [
        (429, [b'{"error": {"message": "queue full"}}'], "HTTP 429: queue full"),
        (502, [b"Bad\n", b"Gateway"], "HTTP 502: Bad Gateway"),
        (200, [TOKEN], "ended before its last token"),
        (200, [TOKEN, b"data: [DONE]\n\n"], "ended before its last token"),
        (200, [TOKEN, event(error={"message": "engine died"})], "engine died"),
        (200, [event(choices=[{"finish_reason": "abort"}])], "ended the request: abort"),
        (200, [b"data: {nonsense\n\n"], "not a completion chunk"),
    ],
)
async def test_anything_short_of_a_whole_answer_is_a_failure(endpoint, status, parts, error):
    endpoint.status, endpoint.parts = status, parts
    got = await complete(endpoint)
    assert got.status == "error"
    assert error in got.error


async def test_a_stalled_stream_times_out(endpoint):
    endpoint.hanging = {"r"}
    assert (await complete(endpoint, timeout_s=0.05)).status == "timeout"


async def test_turns_wait_for_the_last_answer_and_then_think(endpoint, tmp_path):
    first, second = await play(endpoint, tmp_path, [agent_record("a", [0, 9000], think_s=0.2)])
    assert second.sent_s >= end_s(first) + 0.2
    assert (second.conversation, second.turn) == ("a", 1)


async def test_timestamps_are_kept_but_never_let_turns_overlap(endpoint, tmp_path):
    records = [agent_record("a", [0, 0, 0.3], think_s=9000)]
    first, second, third = await play(endpoint, tmp_path, records, Pacing.TIMESTAMPS)
    assert second.sent_s >= end_s(first)
    assert third.sent_s >= 0.3


async def test_a_failed_turn_does_not_end_its_conversation(endpoint, tmp_path):
    endpoint.status = 500
    assert len(await play(endpoint, tmp_path, [agent_record("a", [0, 0])])) == 2


async def test_a_session_keeps_its_place_while_it_thinks(endpoint, tmp_path):
    records = [agent_record(name, [0, 0.1], think_s=0.1) for name in "ab"]
    rows = await play(endpoint, tmp_path, records, Pacing.TIMESTAMPS, sessions=1)
    assert [row.id for row in rows] == ["a/0", "a/1", "b/0", "b/1"]
    assert rows[3].sent_s >= rows[2].held_s + 0.1, "being held must not squeeze its turns together"


async def test_the_concurrency_limit_holds_requests_back(endpoint, tmp_path):
    rows = await play(endpoint, tmp_path, [mooncake_row(0, 9, [n]) for n in range(4)], requests=1)
    assert all(later.sent_s >= end_s(earlier) for earlier, later in itertools.pairwise(rows))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
async def test_a_stopped_replay_keeps_its_rows(endpoint, tmp_path, stop):
    trace, output = write_jsonl(tmp_path / "t", [agent_record("a", [0, 0, 0])]), tmp_path / "run"
    endpoint.hanging = {"a/1"}
    flags = [f"--trace={trace}", f"--endpoint={endpoint.url}", "--model=m", f"--output={output}"]
    process = await lab_process("replay", *flags)
    await endpoint.hung.wait()
    process.send_signal(stop)
    _, err = await process.communicate()

    run = read_run(output)
    assert run.end.interrupted
    assert b"Traceback" not in err
    expected = (-stop, ["ok"]) if stop == signal.SIGKILL else (130, ["ok", "cancelled"])
    assert (process.returncode, [row.status for row in run.rows]) == expected


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({}, None),
        ({"lag_s": 0.5}, "client lagged"),
        ({"held_s": 2.0}, "held back"),
        ({"output_tokens": 2}, "ignore_eos"),
    ],
)
def test_a_run_warns_when_its_figures_cannot_be_trusted(fields, warning):
    warnings = validity.after_run(generate.fixed(1, 1.0, 1000, 11), [row(0, **fields)])
    assert [warning in text for text in warnings] == [True] * bool(warning)


@pytest.mark.parametrize("text", ["h:8", "http://h:8/", "http://h:8/v1", "h:8/v1/completions"])
def test_an_endpoint_may_be_spelled_in_several_ways(text):
    assert base_url(text) == "http://h:8"
