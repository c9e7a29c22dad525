import errno
import json
import logging
import os

import pytest

from epd_proxy.telemetry.lines import MAX_PENDING_BYTES, LineWriter
from tests.support.rig import chat, long_chat, name, until
from tests.support.scripted import fails


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture
async def guarded(rig, tmp_path):
    path = tmp_path / "keys"
    path.write_bytes(b"\xef\xbb\xbfone\r\n\r\n# retired\r\n two \r\n")
    engine = await rig.scripted()
    return await rig.router(f"--api-key-file={path}", combined=engine), engine, path


async def test_every_route_but_health_needs_a_key(guarded):
    router, engine, _ = guarded
    for headers in ({}, bearer(""), bearer("on"), bearer("# retired"), {"authorization": "one"}):
        assert (await router.post(chat(), headers=headers)).status == 401
    assert (await router.post(chat(), "/tokenize")).status == 401
    assert (await router.get("/v1/models")).status == 401
    assert (await router.get("/health")).status == 200
    assert engine.calls == []


async def test_a_key_admits_and_goes_no_further(guarded):
    router, engine, _ = guarded
    for headers in (bearer("one"), {"authorization": "bearer two"}, {"x-api-key": "one"}):
        assert (await router.post(chat(), headers=headers)).status == 200
        assert not any(key in engine.calls[-1].request.headers for key in headers)


async def test_without_keys_of_its_own_the_router_passes_the_clients_on(rig):
    engine = await rig.scripted()
    await (await rig.router(combined=engine)).post(chat(), headers=bearer("for-the-engine"))
    assert engine.calls[0].request.headers["authorization"] == "Bearer for-the-engine"


async def test_keys_rotate_without_a_restart_and_survive_a_missing_file(guarded, caplog):
    router, _, path = guarded

    async def admits(key):
        return (await router.post(chat(), headers=bearer(key))).status == 200

    path.unlink()
    await until(lambda: "not reloaded" in caplog.text)
    assert await admits("one")
    path.write_text("three")
    await until(lambda: admits("three"))
    assert not await admits("one")


async def test_the_request_log_has_each_requests_breakdown(rig, tmp_path):
    log = tmp_path / "requests.jsonl"
    prefill = await rig.simulated(kv_role="kv_producer")
    decode = await rig.simulated(kv_role="kv_consumer")
    flags = (f"--request-log={log}", "--disaggregate=always")
    router = await rig.router(*flags, prefill=prefill, decode=decode)
    request = long_chat(stream=True, max_tokens=9, ignore_eos=True)
    await router.post(request, headers={"x-request-id": "first", "x-session-id": "s"})
    await router.post({**request, "stream": False}, headers={"x-session-id": "s"})
    await router.post(b"{")
    await until(lambda: log.read_text().count("\n") == 3)
    cold, warm, bad = map(json.loads, log.read_text().splitlines())

    assert (cold["version"], cold["id"], cold["outcome"], cold["status"]) == (1, "first", "ok", 200)
    assert (cold["prefill_engine"], cold["decode_engine"]) == (name(prefill), name(decode))
    parts_s = cold["queue_s"] + cold["prefill_s"] + cold["transfer_s"]
    assert 0 < parts_s <= cold["ttft_s"] <= cold["duration_s"]
    assert (cold["output_tokens_estimated"], warm["output_tokens_estimated"]) == (True, False)
    assert 0 < cold["output_tokens"] <= warm["output_tokens"] == 9
    assert (cold["predicted_cached_tokens"], cold["cached_tokens"]) == (0, 0)
    assert min(warm["predicted_cached_tokens"], warm["cached_tokens"]) > 400
    assert cold["conversation"] == warm["conversation"] != "s"
    assert cold["block_hashes"] == warm["block_hashes"]
    assert len(cold["block_hashes"]) == cold["prompt_tokens"] // cold["block_tokens"]
    assert (bad["outcome"], bad["status"], bad["placement"]) == ("rejected", 400, None)


async def test_prompts_and_keys_reach_no_log_and_no_metric(rig, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "epd_proxy")
    log, keys = tmp_path / "requests.jsonl", tmp_path / "keys"
    keys.write_text("SECRET-key")
    engine = await rig.scripted(usual=fails(500))
    router = await rig.router(f"--request-log={log}", f"--api-key-file={keys}", combined=engine)
    headers = {**bearer("SECRET-key"), "x-session-id": "SECRET-session"}
    await router.post(chat("SECRET prompt"), headers=headers)
    await router.post(b'{"prompt": SECRET', headers=headers)
    await router.post(chat(), "/SECRET", headers=bearer("SECRET-wrong"))
    await until(lambda: log.read_text().count("\n") == 3)
    diagnostics = str([vars(record) for record in caplog.records])
    assert "attempt failed" in diagnostics
    # An engine's own message may quote the prompt.
    assert "scripted failure" not in diagnostics
    admin = (await router.admin("/metrics")).body + (await router.admin("/state")).body
    assert "SECRET" not in diagnostics + log.read_text() + admin.decode()


def test_a_log_that_nobody_reads_is_bounded_in_bytes():
    read_end, write_end = os.pipe()
    dropped = []
    writer = LineWriter(write_end, lambda lines, why: dropped.append(why))
    for _ in range(40):
        writer.write(b"x" * (MAX_PENDING_BYTES // 16))
    # The thread holds one batch, and the next one waits.
    assert len(dropped) >= 8
    assert set(dropped) == {"its reader is 8 MiB behind"}
    os.close(read_end)
    writer.close()
    os.close(write_end)


async def test_a_full_disk_leaves_whole_lines_and_a_diagnostic(rig, tmp_path, caplog, monkeypatch):
    log, write, disk_bytes = tmp_path / "requests.jsonl", os.write, 1000

    def write_what_fits(fd, data):
        if not os.path.samestat(os.fstat(fd), log.stat()):
            return write(fd, data)
        if (room := disk_bytes - log.stat().st_size) <= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(fd, data[:room])

    router = await rig.router(f"--request-log={log}", combined=await rig.scripted())
    monkeypatch.setattr(os, "write", write_what_fits)

    async def dropped_two():
        return await router.metric("request_log_dropped_lines_total") == 2

    for number in range(3):
        await router.post(chat(), headers={"x-request-id": str(number)})
    await until(dropped_two)
    disk_bytes = 10**6
    await router.post(chat(), headers={"x-request-id": "later"})
    await until(lambda: log.read_text().count("\n") == 2)
    assert [json.loads(line)["id"] for line in log.read_text().splitlines()] == ["0", "later"]
    warnings = [record.why for record in caplog.records if "losing lines" in record.message]
    assert warnings == ["No space left on device"]


async def test_half_a_line_from_an_earlier_router_spoils_no_new_one(rig, tmp_path):
    log = tmp_path / "requests.jsonl"
    log.write_text('{"version":1,"ty')
    router = await rig.router(f"--request-log={log}", combined=await rig.scripted())
    await router.post(chat())
    await until(lambda: log.read_text().count("\n") == 2)
    assert json.loads(log.read_text().splitlines()[1])["status"] == 200


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
async def test_a_key_file_opens_by_its_byte_order_mark(rig, tmp_path, encoding):
    (path := tmp_path / "keys").write_bytes("\ufeffone\r\n".encode(encoding))
    router = await rig.router(f"--api-key-file={path}", combined=await rig.scripted())
    assert (await router.post(chat(), headers=bearer("one"))).status == 200
