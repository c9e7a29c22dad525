from dataclasses import replace

import pytest

from epd_proxy.cli import read_config
from epd_proxy.endpoint_app import EndpointRouter
from epd_proxy.timeouts import Timeouts
from tests.support.rig import QUICK_CHECKS


@pytest.fixture
def start(rig):
    """Starts an endpoint's router. `split` gives the model `chat` its clusters and weights."""

    async def started(*flags, timeouts=None, **split):
        routes = [f"--route=chat={c.url},weight={w},name={name}" for name, (c, w) in split.items()]
        config = read_config(["--port=0", "--admin-port=0", *routes, *flags])
        router = EndpointRouter(
            replace(config, timeouts=Timeouts(**QUICK_CHECKS | (timeouts or {})))
        )
        await rig.stack.enter_async_context(router.running())
        client = await rig.client(router.port, router.admin_port)
        client.router = router
        return client

    return started
