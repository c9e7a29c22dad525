import asyncio
import contextlib
import json
import signal
import socket
import sys

import pytest

from epd_proxy.cli import main
from tests.support.rig import chat, until
from tests.support.scripted import DONE, after, hangs, streams, token

ENGINE = "--engine=combined=http://127.0.0.1:1"


async def start(rig, engine, *flags):
    argv = ["--model=sim", "--port=0", "--admin-port=0", f"--engine=combined={engine.url}", *flags]
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "epd_proxy", *argv, **pipes
    )

    async def stop():
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()

    rig.stack.push_async_callback(stop)
    while (line := json.loads(await process.stderr.readline()))["event"] != "listening":
        pass
    return process, await rig.client(line["port"], line["admin_port"])


async def until_unready(router):
    async def is_unready():
        return (await router.admin("/readyz")).status == 503

    await until(is_unready)


async def test_sigterm_lets_open_streams_finish_and_then_exits(rig):
    release = asyncio.Event()
    engine = await rig.scripted(streams(token(), release, token(), DONE), after(release))
    process, router = await start(rig, engine, "--request-log=-")
    stream = await router.open_stream()
    unanswered = router.send(chat())
    await until(lambda: len(engine.calls) == 2)
    process.terminate()
    await until_unready(router)
    assert (await router.admin("/livez")).status == 200
    release.set()
    assert await stream.read() == token() * 2 + DONE
    assert (await unanswered).headers["connection"] == "close"
    out, err = await process.communicate()
    assert process.returncode == 0
    assert [json.loads(line)["outcome"] for line in out.splitlines()] == ["ok", "ok"]
    assert {json.loads(line)["level"] for line in err.splitlines()} == {"info"}


async def test_requests_are_accepted_during_the_delay_and_a_second_signal_ends_it(rig):
    engine = await rig.scripted(streams(token(), hangs))
    process, router = await start(rig, engine, "--shutdown-delay=3600")
    stream = await router.open_stream()
    process.terminate()
    await until_unready(router)
    late = await router.post(chat())
    assert (late.status, late.headers["connection"]) == (200, "close")
    process.send_signal(signal.SIGINT)
    assert await process.wait() == 0
    stream.close()


async def test_the_port_stays_open_past_the_delay_while_clients_keep_coming(rig):
    engine = await rig.scripted(streams(token(), DONE))
    process, router = await start(rig, engine, "--shutdown-delay=3")
    process.terminate()
    await until_unready(router)
    for _ in range(40):
        assert (await router.post(chat())).status == 200
        await asyncio.sleep(0.1)
    assert await process.wait() == 0


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ([], "--engine --selector --route --route-file is required"),
        (["--engine=http://a:1"], "write ROLE=URL"),
        (["--engine=decode=https://a:1"], "http://HOST:PORT"),
        (["--engine=decode=http://a:99999"], "Port out of range"),
        (["--engine=decode=http://a:1,b=2"], "bootstrap=PORT"),
        (["--engine=decode=http://a..b:1"], "label empty"),
        (["--engine=decode=http://127.0.0.1:0"], "http://HOST:PORT"),
        (["--engine=decode=http://user@127.0.0.1:1"], "http://HOST:PORT"),
        ([ENGINE, "--host="], "--host: it is empty"),
        ([ENGINE, "--host=a..b"], "no host name"),
        ([ENGINE, "--model="], "--model: it is empty"),
        ([ENGINE, ENGINE], "twice"),
        ([ENGINE, "--selector=a=b"], "not allowed with"),
        ([ENGINE, "--policy=best"], "least-work"),
        ([ENGINE, "--port=70000"], "from 0 to 65535"),
        ([ENGINE, "--queue-timeout=nan"], "seconds"),
        ([ENGINE, "--api-key-file=/no/such/file"], "No such file"),
        ([ENGINE, "--api-key-file=/dev/null"], "holds no key"),
        ([ENGINE, "--forward-key-file=/no/such/file"], "No such file"),
        ([ENGINE, "--forward-key-file=/dev/null"], "holds no key"),
        ([ENGINE, "--request-log=/no/such/file"], "No such file"),
        (["--selector=a=b", "--connector=nixl"], "goes with --engine"),
    ],
)
def test_bad_usage_exits_2_and_names_the_cause(flags, complaint, run_main):
    status, err = run_main(*flags)
    assert status == 2
    assert complaint in err


@pytest.mark.parametrize("content", [None, b"", b"text", b"a: [", b"\xff\xfe\x00", b"kind: Config"])
def test_a_bad_kubeconfig_is_named(content, run_main, tmp_path, monkeypatch):
    path = tmp_path / "kubeconfig"
    if content is not None:
        path.write_bytes(content)
    monkeypatch.setenv("KUBECONFIG", str(path))
    status, err = run_main("--selector=a=b")
    assert status == 2
    assert "needs Kubernetes credentials" in err


def test_a_port_in_use_is_named(run_main):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, err = run_main(f"--engine=combined=127.0.0.1:{port}", f"--port={port}")
    assert status == 2
    assert f"{port}: Address already in use" in err


@pytest.fixture
def run_main(capfd, monkeypatch):
    # It would replace pytest's own log handlers.
    monkeypatch.setattr("epd_proxy.cli.log_to", lambda *_: None)

    def run(*flags):
        try:
            status = main(["--model=m", "--port=0", "--admin-port=0", *flags])
        except SystemExit as exit_:
            status = exit_.code
        return status, capfd.readouterr().err

    return run
