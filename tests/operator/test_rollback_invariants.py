"""A bad change never costs capacity, under random edits, pauses, losses and operator restarts."""

import random

import pytest

from tests.operator.spec_world import MINUTE, NEVER_WORKS, SpecWorld
from tests.support.clusters import pool
from tests.support.world import ROLES

pytestmark = pytest.mark.slow

BUDGETS = [(0, 1), (0, 1), (1, 0), (1, 1), (0, 3)]


class Incidents:
    """Each method that `STEPS` names is one thing that may befall a cluster which serves "A"."""

    STEPS = (
        "mistype",
        "contradict",
        "revert",
        "pause",
        "rebudget",
        "lose_one",
        "lose_all",
        "crash",
    )

    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        names = chance.sample(list(ROLES), chance.randint(1, 3))
        self.layout = {name: chance.randint(1, 3) for name in names}
        self.nodes, self.suffix, self.rollout = chance.choice([1, 1, 2]), "", {}
        gpus = self.nodes * (sum(self.layout.values()) + chance.choice([0, 0, 1, 9]))
        limit = chance.choice([{}, {"maxGpus": gpus}])
        self.world = SpecWorld(99 if limit else gpus, *self._pools(), **limit)

    def _pools(self, **fields):
        return [
            pool(name + self.suffix, ROLES[name].value, size, nodes=self.nodes, **fields)
            for name, size in self.layout.items()
        ]

    def mistype(self):
        self.suffix = self.random.choice(["", "", "", "-renamed"])
        self.world.edit(*self._pools(), image=self.random.choice(NEVER_WORKS))

    def contradict(self):
        self.world.edit(*self._pools(gpus=3, args=["-tp=2"]))

    def revert(self):
        self.suffix = ""
        self.world.edit(*self._pools(), image="A")

    def pause(self):
        self.rollout = self.rollout | {"paused": not self.rollout.get("paused")}
        self.world.edit(rollout=self.rollout)

    def rebudget(self):
        surge, unavailable = self.random.choice(BUDGETS)
        self.rollout = self.rollout | {"maxSurge": surge, "maxUnavailable": unavailable}
        self.world.edit(rollout=self.rollout)

    def lose_one(self):
        if self.world.engines:
            self.world.change(self.random.choice(list(self.world.engines)), terminating=True)

    def lose_all(self):
        self.world.lose("A")

    def crash(self):
        """The operator dies between two calls."""
        self.world.apply(self.world.plan()[: self.random.randint(0, 3)])
        self.world.restart_operator()


@pytest.mark.parametrize("seed", range(60))
def test_full_capacity_returns_at_the_old_revision_with_no_user_action_and_stays(seed):
    incidents = Incidents(seed)
    world, chance = incidents.world, incidents.random
    steps = [*chance.sample(["mistype", chance.choice(["pause", "rebudget"])], 2)]
    for step in steps + chance.choices(Incidents.STEPS, k=chance.randint(1, 8)):
        getattr(incidents, step)()
        world.run(chance.choice([0, 5, 10, 20, 90]))

    whole = {f"{name}:A": size for name, size in incidents.layout.items()}
    assert any(world.run(MINUTE).serving() == whole for _ in range(20)), world.engines
    serving = {engine.uid for engine in world.engines.values() if engine.serving}
    world.run(2 * MINUTE)
    assert {engine.uid for engine in world.engines.values() if engine.serving} == serving
    progress = world.condition("Progressing")
    is_asked_for = world.spec["engine"]["image"] == "A" and not world.course.invalid
    assert (progress.status, progress.reason == "Complete") == ("False", is_asked_for)
