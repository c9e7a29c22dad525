import asyncio
import subprocess
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from epd_proxy.cli import read_config
from tests.support.rig import chat, long_chat, name, until
from tests.support.scripted import ROLE_ONLY, fails, streams, token

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACED = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
ROOT = "POST /v1/chat/completions"


class Collector:
    """An OTLP receiver."""

    def __init__(self):
        self.spans, self.received, self.open = [], b"", asyncio.Event()
        self.open.set()

    async def receive(self, request):
        await self.open.wait()
        self.received += (body := await request.read())
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.spans += [span for scope in resource.scope_spans for span in scope.spans]
        return web.Response()

    async def trace(self):
        """The request's span, and its children in the order of their start."""
        (root,) = await until(lambda: [span for span in self.spans if span.name == ROOT])
        children = [span for span in self.spans if span is not root]
        assert {span.parent_span_id for span in children} == {root.span_id}
        return root, sorted(children, key=lambda span: span.start_time_unix_nano)


def attributes(span):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}


@pytest.fixture
async def collector(rig, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    collector, app = Collector(), web.Application()
    app.router.add_post("/v1/traces", collector.receive)
    server = await rig.stack.enter_async_context(TestServer(app))
    collector.flag = f"--tracing-endpoint=http://127.0.0.1:{server.port}"
    return collector


async def test_the_queue_and_each_leg_are_under_the_clients_span(rig, collector):
    prefill, decode = await rig.scripted(fails(500)), await rig.scripted()
    other = await rig.scripted(fails(500))
    flags = collector.flag, "--disaggregate=always"
    router = await rig.router(*flags, prefill=[prefill, other], decode=decode)
    other.script = prefill.script
    headers = {**TRACED, "authorization": "Bearer sesame"}
    assert (await router.post(long_chat(stream=True), headers=headers)).is_whole_stream

    root, children = await collector.trace()
    assert (root.trace_id.hex(), root.parent_span_id.hex()) == (TRACE, PARENT)
    assert [span.name for span in children] == ["queue", "prefill", "queue", "prefill", "decode"]
    assert [span.status.code == Status.STATUS_CODE_ERROR for span in children] == [0, 1, 0, 0, 0]
    assert attributes(root).items() >= {"epd.attempts": 2, "http.response.status_code": 200}.items()
    assert attributes(children[-1])["epd.engine"] == name(decode)
    parents = decode.calls[0].request.headers.getall("traceparent")
    assert parents == [f"00-{TRACE}-{children[-1].span_id.hex()}-01"]
    assert b"word word" not in collector.received
    assert b"sesame" not in collector.received


async def test_a_span_counts_the_tokens_of_a_stream_that_asks_for_no_usage(rig, collector):
    turns = [asyncio.Event() for _ in range(5)]
    steps = (step for turn in turns for step in (token(), turn))
    engine = await rig.scripted(streams(ROLE_ONLY, *steps))
    router = await rig.router(collector.flag, combined=engine)
    response = await router.open_stream(chat(stream=True), headers=TRACED)
    for turn in [asyncio.Event(), *turns[:-1], asyncio.Event()]:
        await response.content.readuntil(b"\n\n")
        turn.set()
    response.close()
    root, _ = await collector.trace()
    assert attributes(root)["gen_ai.usage.output_tokens"] == 5


async def test_a_resume_spans_the_pause_that_the_client_saw(rig, collector):
    engines = [await rig.simulated("--sim-time-scale=0.3") for _ in range(2)]
    router = await rig.router(collector.flag, "--connector=none", combined=engines)
    async with await router.open_stream(chat(stream=True, max_tokens=200)) as stream:
        await stream.content.readline()
        (first,) = (each for each in engines if name(each) == stream.headers["x-epd-engine"])
        await first.server.close()
        assert (await stream.content.read()).endswith(b"[DONE]\n\n")

    root, children = await collector.trace()
    (resume,) = (span for span in children if span.name == "resume")
    broken, last = (span for span in children if span.name == "whole")
    assert attributes(broken)["error.type"] == "connection-lost"
    assert "epd.method" in attributes(resume)
    assert last.start_time_unix_nano < resume.end_time_unix_nano < last.end_time_unix_nano
    assert not root.parent_span_id
    assert not root.status.code


async def test_a_refusal_ends_the_queues_span_as_a_failure(rig, collector):
    engine = await rig.scripted()
    await engine.stop()
    router = await rig.router(collector.flag, "--queue-timeout=50ms", combined=engine, wait=False)
    assert (await router.post(chat(), headers={"traceparent": "00-nonsense"})).status == 503
    root, (queue,) = await collector.trace()
    assert (attributes(queue)["error.type"], root.status.code) == (
        "rejected",
        Status.STATUS_CODE_ERROR,
    )


async def test_the_clients_choice_to_sample_overrides_the_ratio(rig, collector):
    engine = await rig.scripted()
    router = await rig.router(collector.flag, "--tracing-sample-ratio=0", combined=engine)
    unsampled = {"traceparent": f"00-{TRACE}-{PARENT}-00"}
    for headers in ({}, unsampled, TRACED):
        await router.post(chat(), headers=headers)
    _, children = await collector.trace()
    assert [span.name for span in children] == ["queue", "whole"]
    ours, theirs, _ = (call.request.headers["traceparent"] for call in engine.calls)
    assert int(ours.rpartition("-")[2], 16) & 1 == 0
    assert theirs == unsampled["traceparent"]


async def test_a_collector_that_hangs_holds_up_no_request(rig, collector):
    collector.open.clear()
    router = await rig.router(collector.flag, combined=await rig.scripted())
    assert {(await router.post(chat())).status for _ in range(20)} == {200}
    assert collector.spans == []
    collector.open.set()
    await until(lambda: len(collector.spans) == 60)


@pytest.mark.parametrize(
    "flag",
    [
        "--tracing-endpoint=collector:4318",
        "--tracing-endpoint=grpc://collector:4317",
        "--tracing-endpoint=http://user:secret@collector",
        "--tracing-endpoint=http://collector:port",
        "--tracing-sample-ratio=nan",
    ],
)
def test_a_bad_flag_is_refused_by_name(flag, capsys):
    with pytest.raises(SystemExit):
        read_config(["--model=m", "--engine=combined=127.0.0.1:1", flag])
    said = capsys.readouterr().err.splitlines()[-1]
    assert flag.partition("=")[0] in said
    assert "secret" not in said


@pytest.mark.slow
def test_the_sdk_is_not_even_imported_when_tracing_is_off():
    code = (
        "import sys; from epd_proxy import app, cli;"
        "app.Router(cli.read_config(['--model=m', '--engine=combined=127.0.0.1:1']));"
        "sys.exit(any(name.startswith('opentelemetry') for name in sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
