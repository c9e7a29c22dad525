"""An edit of precheck.config that no node passes does not cost the cluster its engines."""

from epd_core import labels
from epd_core.resource import Status
from epd_operator.desired.history import History, history_content, read_history
from epd_operator.observed.facts import Observed
from epd_operator.planning.analysis import analyse
from epd_operator.planning.course import follow_spec
from epd_operator.planning.course_status import amended_verdicts
from tests.operator.building import target_of
from tests.operator.site import BAD_DRIVER, Site
from tests.support.clusters import pool

TYPO, STRICTER = {"config": {"kernel_min": "51.5"}}, {"config": {"kernel_min": "5.15"}}


class Fleet(Site):
    """Every node fails the typo's check, and all but the last fail the stricter one."""

    def __init__(self):
        super().__init__(nodes=3, pools=[pool(replicas=2)])
        self.history = History()
        self.settle()

    def step(self, **edit):
        self.spec |= edit
        observed = Observed(self.now, tuple(self.engines.values()))
        course = follow_spec(self.history, target_of(**self.spec), observed, Status())
        self.target = course.target
        config = {"config": self.target.cluster.spec.precheck.config}
        failing = self.nodes if config == TYPO else ["n1", "n2"] if config == STRICTER else []
        self.faults = dict.fromkeys(failing, BAD_DRIVER)
        super().step()
        now = self.situation
        self.history = analyse(course, self.target, now.observed, None, now.plan.node_checks)
        verdicts = {"Progressing": now.progress, "Degraded": now.degraded}
        self.degraded = amended_verdicts(verdicts, course, now.observed)["Degraded"]

    def lose_an_engine(self):
        del self.engines[min(self.engines)]
        stored = read_history({"data": history_content(self.history)})
        assert stored == self.history

    @property
    def is_rolled_back(self):
        return "spec.precheck.config, so it is rolled back" in self.degraded.message


def test_a_typo_is_reported_and_is_rolled_back_once_it_keeps_an_engine_out():
    fleet = Fleet()
    fleet.settle(precheck=TYPO)
    assert (fleet.barred, fleet.precheck.reason) == ({"n1", "n2"}, "CheckFailed")
    assert not fleet.is_rolled_back
    fleet.lose_an_engine()
    fleet.settle()
    assert (len(fleet.hosts), fleet.barred, fleet.is_rolled_back) == (2, set(), True)
    assert "accelerator_driver is FAIL" in fleet.degraded.message

    # Scaling does not try it again, while a recheck does.
    fleet.settle(pools=[pool(replicas=3)])
    assert (len(fleet.hosts), fleet.is_rolled_back) == (3, True)
    fleet.settle(annotations={labels.RECHECK: "1"})
    assert (len(fleet.barred), fleet.is_rolled_back) == (3, False)
    fleet.settle(precheck={})
    assert (fleet.barred, fleet.degraded.holds) == (set(), False)


def test_a_stricter_check_that_some_node_passes_stays_and_becomes_the_way_back():
    fleet = Fleet()
    fleet.settle(precheck=STRICTER)
    fleet.lose_an_engine()
    fleet.settle()
    assert fleet.hosts == ["n2", "n3"]
    fleet.lose_an_engine()
    fleet.settle(pools=[pool(replicas=3)])
    assert (fleet.barred, fleet.is_rolled_back) == ({"n1", "n2"}, False)
    fleet.settle(precheck=TYPO)
    assert fleet.is_rolled_back
    assert fleet.target.cluster.spec.precheck.config == STRICTER["config"]


def test_a_typo_just_after_a_rollout_is_rolled_back_without_the_rollout():
    fleet = Fleet()
    fleet.settle(engine={"image": "next"})
    assert fleet.history.completed_at
    fleet.step(precheck=TYPO)
    fleet.lose_an_engine()
    fleet.settle()
    assert (len(fleet.hosts), fleet.is_rolled_back) == (2, True)
    assert fleet.target.cluster.spec.engine.image == "next"
