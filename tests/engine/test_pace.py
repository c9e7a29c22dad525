import asyncio
import time

import pytest

from epd_lab.engine.pace import Pace

pytestmark = pytest.mark.steady


async def steps_during_one_long_step(own, other):
    """Counts a rank's short steps while another rank takes one of a hundred times the length."""
    long_step, steps = asyncio.create_task(other.step(0.2, after_idle=True)), 0
    while not long_step.done():
        await own.step(0.002, after_idle=not steps)
        steps += 1
    return steps


async def test_ranks_that_share_experts_wait_for_the_slowest():
    shared = Pace(is_shared=True)
    assert await steps_during_one_long_step(shared, shared) <= 2
    assert await steps_during_one_long_step(Pace(), Pace()) > 2


async def test_ranks_in_lockstep_take_each_step_together_and_not_in_turn():
    pace, began = Pace(is_shared=True), time.monotonic()

    async def rank():
        for step in range(5):
            await pace.step(0.04, after_idle=not step)

    await asyncio.gather(rank(), rank())
    assert round((time.monotonic() - began) / 0.04) == 5
