import contextlib
import logging

import pytest
import uvloop

from tests.router.pods import Pods, Relay
from tests.support.rig import Rig


def pytest_asyncio_loop_factories(config, item):
    """The router runs on uvloop, but that has a clock of its own."""
    return None if item.get_closest_marker("steady") else {"uvloop": uvloop.new_event_loop}


@pytest.fixture
async def rig(caplog):
    """Starts engines and routers, and fails the test if a router logged a bug of its own."""
    async with contextlib.AsyncExitStack() as stack:
        yield Rig(stack)
    bugs = [
        record
        for record in (*caplog.get_records("call"), *caplog.records)
        if record.levelno >= logging.ERROR and record.name.startswith(("epd_proxy", "asyncio"))
    ]
    assert not bugs


@pytest.fixture
async def pods(rig, apiserver, namespace, tmp_path, monkeypatch):
    relay = Relay(apiserver.url)
    await relay.start()
    rig.stack.callback(relay.close)
    original = apiserver.kubeconfig.read_text()
    assert apiserver.url in original
    (tmp_path / "kubeconfig").write_text(original.replace(apiserver.url, relay.url))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    return Pods(rig, apiserver, namespace, relay)
