import asyncio
import gc
import subprocess
import time
import uuid

import pytest

from tests.support import steady
from tests.support.apiserver import ApiServer

# This comes before the product is imported, since that keeps references to the clock.
time.monotonic = steady.clock

# These start processes, or serve on sockets by the real clock.
SLOW_FIXTURES = {"apiserver", "machine", "rig", "stack"}


@pytest.fixture(scope="session")
def apiserver(tmp_path_factory):
    """One API server for the whole run. A test that stops it must start it again."""
    with ApiServer(tmp_path_factory.mktemp("apiserver")) as server:
        yield server


@pytest.fixture
def namespace(apiserver):
    """The name of a new namespace on `apiserver`."""
    name = f"test-{uuid.uuid4().hex[:8]}"
    apiserver.create_namespace(name)
    return name


def pytest_asyncio_loop_factories(config, item):
    if item.get_closest_marker("steady"):
        return {"steady": steady.SteadyLoop}
    return {"asyncio": asyncio.new_event_loop}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported now lives to the end, and each sweep over it would stall a test's loop."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
    # A slow file that began last would keep one worker busy after the others have ended.
    slowest = {item.path for item in items if "apiserver" in item.fixturenames}
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path not in slowest, item.path not in slow))


@pytest.fixture(autouse=True)
def _quick_tests_start_no_process(request, monkeypatch):
    def refuse(_, args, *__, **___):
        pytest.fail(f"A test that starts a process needs pytest.mark.slow: {args}")

    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(subprocess.Popen, "__init__", refuse)
