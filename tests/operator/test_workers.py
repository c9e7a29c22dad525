import asyncio

import pytest

from epd_operator.runtime.workers import Workers

KEY = ("default", "chat")


class Counting:
    def __init__(self):
        self.passes, self.has_run = 0, asyncio.Event()

    async def reconcile(self):
        self.passes += 1
        self.has_run.set()
        # A worker that wrongly goes on ends after its second pass, so that the test does not hang.
        return 3600 if self.passes == 1 else None

    def mark_stale(self, kind):
        pass

    def close(self):
        pass


@pytest.mark.parametrize("steps", range(3))
async def test_no_pass_follows_a_wake_that_comes_as_the_operator_stops_leading(steps):
    reconciler = Counting()
    workers = Workers(lambda key, wake: reconciler)
    async with workers.leading():
        workers.wake(KEY, None)
        await reconciler.has_run.wait()
        workers.wake(KEY, None)
        for _ in range(steps):
            await asyncio.sleep(0)
    assert reconciler.passes == 1
