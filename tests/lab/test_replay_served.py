"""The commands end to end, against the real router and simulated engines."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from e2e.sandbox.host import free_port
from epd_lab.runs.file import read_run
from epd_lab.traces.load import load_trace
from tests.lab.lab_helpers import agent_record, lab_process, mooncake_row, write_jsonl
from tests.support.engines import MODEL
from tests.support.rig import Rig, until

pytestmark = pytest.mark.slow


@pytest.fixture
async def rig():
    async with AsyncExitStack() as stack:
        yield Rig(stack)


@pytest.fixture
def trace(tmp_path):
    return write_jsonl(tmp_path / "trace", [agent_record(name, [0, 0, 0]) for name in "ab"])


async def replay(trace, url, *flags):
    """The exit code and standard error. The run is the file `run` beside the trace."""
    output = trace.with_name("run")
    required = [f"--trace={trace}", f"--endpoint={url}", f"--model={MODEL}", f"--output={output}"]
    process = await lab_process("replay", *required, *flags)
    _, err = await process.communicate()
    return process.returncode, err.decode()


def rows(trace):
    return {row.id: row for row in read_run(trace.with_name("run")).rows}


async def test_later_turns_hit_the_cache_and_a_second_run_is_called_warm(rig, trace):
    router = await rig.router(combined=[await rig.simulated(), await rig.simulated()])
    code, err = await replay(trace, router.url)
    assert (code, "warm" in err) == (0, False)
    assert [rows(trace)[f"a/{turn}"].cached_tokens for turn in range(3)] == [0, 64, 128]
    assert all(row.output_tokens == 3 and row.engine for row in rows(trace).values())

    assert "started warm" in (await replay(trace, router.url))[1]
    assert "started warm" not in (await replay(trace, router.url, "--seed=1"))[1]


async def test_hand_offs_are_broken_down_and_the_routers_log_is_a_trace(rig, tmp_path):
    prefill = await rig.simulated(kv_role="kv_producer")
    decode = await rig.simulated(kv_role="kv_consumer")
    log = tmp_path / "log"
    flags = ["--disaggregate=always", f"--request-log={log}"]
    router = await rig.router(*flags, prefill=prefill, decode=decode)
    records = [mooncake_row(0, 1100, [0, 1, 2], 5), mooncake_row(50, 700, [0, 3], 6)]
    trace = write_jsonl(tmp_path / "trace", records)

    code, err = await replay(trace, router.url, "--metrics", prefill.url, "--metrics", decode.url)
    assert code == 0, err
    for row in rows(trace).values():
        assert row.prefill_engine != row.engine
        stages = [row.queue_s, row.prefill_s, row.transfer_s, row.first_token_s or 0]
        assert sum(stages) == pytest.approx(row.ttft_s)
    metrics = read_run(tmp_path / "run").end.engine_metrics
    assert metrics[decode.url]["vllm:nixl_xfer_time_seconds_count"] == 2

    await until(lambda: log.read_text().count("/v1/completions") == 2)
    logged = sorted(load_trace(log).requests(), key=lambda request: request.id)
    assert [(r.prompt_tokens, r.output_tokens) for r in logged] == [(1100, 5), (700, 6)]
    assert logged[0].blocks[0] == logged[1].blocks[0]


async def test_a_run_in_which_nothing_completes_exits_with_1(rig, trace):
    engine = await rig.simulated("--max-model-len=32")
    code, err = await replay(trace, engine.url, "--request-limit=2")
    assert code == 1
    assert "2 requests are longer than the model's 32 tokens" in err
    assert [row.error[:8] for row in rows(trace).values()] == ["HTTP 400"] * 2


async def test_a_wrong_address_or_model_is_refused_before_the_last_run_is_overwritten(rig, trace):
    engine, nowhere = await rig.simulated(), f"127.0.0.1:{free_port()}"
    trace.with_name("run").write_text("precious")
    refusals = await asyncio.gather(
        replay(trace, nowhere),
        replay(trace, engine.url, "--model=other"),
        replay(trace, engine.url, f"--metrics={nowhere}"),
    )
    causes = ["cannot reach", f"serves {MODEL}, not other", "found no vLLM metrics"]
    for (code, err), cause in zip(refusals, causes, strict=True):
        assert code == 2
        assert cause in err
    assert trace.with_name("run").read_text() == "precious"
