import asyncio

import pytest

from e2e.sandbox.host import free_port
from epd_lab.engine.group import follow
from epd_lab.engine.options.config import configure
from epd_lab.errors import InputError
from tests.engine.support import complete, until
from tests.support.engines import HOST

pytestmark = pytest.mark.slow


@pytest.fixture
def flags():
    return ["-tp=2", "--nnodes=2", f"--master-addr={HOST}", f"--master-port={free_port()}"]


def follower(flags):
    return asyncio.create_task(follow(configure([*flags, "--node-rank=1", "--headless"], {})))


async def test_a_leader_without_its_follower_never_starts(start, flags):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(start(*flags), 0.3)


async def test_a_leader_serves_with_its_follower_and_dies_without(start, flags):
    following = follower(flags)
    leader = await start(*flags)
    assert (await complete(leader)).status == 200
    following.cancel()
    await until(leader.server.engine.dead.is_set)


async def test_a_follower_ends_with_its_leader(start, flags):
    following = follower(flags)
    (await start(*flags)).server.terminate()
    await until(following.done)
    assert following.exception() is None


@pytest.mark.parametrize(
    ("wrong", "said"),
    [("--nnodes=3", "must divide"), ("--node-rank=2", "must be below"), ("--headless", "exactly")],
)
def test_ranks_that_do_not_add_up_are_refused(flags, wrong, said):
    with pytest.raises(InputError, match=said):
        configure([*flags, wrong], {})
