"""`make local`, and what `make demo` and `make down` do where the sandbox cannot run."""

import os
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from e2e import chat, demo
from e2e.sandbox.cluster import Sandbox
from e2e.sandbox.host import REPO, SandboxError, exit_with, run

pytestmark = pytest.mark.slow

LOCAL = (sys.executable, "-m", "e2e.local")


def test_local_answers_and_exits_when_not_on_a_terminal():
    output = run(*LOCAL).stdout
    assert re.search(r"^Answer.*:( ?\w+){5}", output, re.MULTILINE)
    assert re.search(rf"{chat.TRANSFERRED_BYTES} [1-9]", output)


def test_local_keeps_serving_and_then_ends_its_processes():
    command = [*LOCAL, "--no-once"]
    with subprocess.Popen(command, cwd=REPO, stdout=subprocess.PIPE, text=True) as process:
        try:
            curl = next(line for line in process.stdout if "curl" in line)
            children = psutil.Process(process.pid).children()
            assert chat.is_healthy(re.search(r"http://[\d.:]+", curl)[0])
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait() == 0
    assert [child.is_running() for child in children] == [False] * 3


def test_local_refuses_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run(*LOCAL, f"--port={taken.getsockname()[1]}", check=False)
    assert (result.returncode, "already in use" in result.stderr) == (2, True)


@pytest.mark.parametrize(("platform", "need"), [("linux", "root"), ("darwin", "Linux")])
def test_a_missing_prerequisite_is_one_sentence(platform, need, monkeypatch, capsys):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(sys, "platform", platform)
    with pytest.raises(SystemExit, match="2"):
        exit_with(demo.main)
    [line] = capsys.readouterr().err.splitlines()
    assert f"needs {need}" in line
    assert "`make local`" in line


def test_down_without_root_touches_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    sandbox = Sandbox(tmp_path / ".sandbox")
    sandbox.down()
    sandbox.folder.mkdir()
    with pytest.raises(SandboxError, match="sudo make down"):
        sandbox.down()
    assert sandbox.folder.exists()
