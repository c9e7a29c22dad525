"""Schedules raise a pool's floor by the clock of their time zone."""

from datetime import UTC, datetime

import pytest

from epd_core.resource.spec import Schedule
from epd_operator.desired.schedules import highest_open
from epd_operator.errors import SpecError
from tests.operator.building import target_of
from tests.operator.scaling.operated import MINUTE, Operated
from tests.support.clusters import pool

MORNINGS = {"cron": "30 7 * * 1-5", "duration": "10h", "timeZone": "Europe/Paris", "min": 4}


def utc(text):
    return datetime.fromisoformat(f"{text}Z").timestamp()


def scheduled(*schedules, name="main", least=1):
    return pool(name, autoscale={"min": least, "max": 8, "schedules": list(schedules)})


def windows(schedule, first_day, days):
    """Returns the minutes, in UTC, at which the window opens and closes."""
    start, edges, was_open = utc(f"{first_day} 00:00"), [], False
    schedules = [Schedule.model_validate(MORNINGS | schedule)]
    for now in range(int(start), int(start) + days * 86_400, 10 * MINUTE):
        if (is_open := highest_open(schedules, now) is not None) != was_open:
            was_open = is_open
            edges.append(f"{datetime.fromtimestamp(now, UTC):%d %H:%M}")
    return [f"{a} to {b}" for a, b in zip(edges[::2], edges[1::2], strict=True)]


# Paris goes from 02:00 to 03:00 on Sunday 28 March 2027, and from 03:00 to 02:00 on 31 October.
@pytest.mark.parametrize(
    ("schedule", "first_day", "days", "expected"),
    [
        ({}, "2027-03-26", 4, ["26 06:30 to 26 16:30", "29 05:30 to 29 15:30"]),
        ({}, "2027-10-29", 4, ["29 05:30 to 29 15:30", "01 06:30 to 01 16:30"]),
        # A start that the clocks skip comes as soon as they have jumped.
        ({"cron": "30 2 * * *", "duration": "1h"}, "2027-03-28", 1, ["28 01:00 to 28 02:00"]),
        # A start that they repeat comes once.
        ({"cron": "30 2 * * *", "duration": "20m"}, "2027-10-31", 1, ["31 00:30 to 31 00:50"]),
        # A window across the change lasts its duration.
        ({"cron": "0 22 * * sat"}, "2027-03-27", 2, ["27 21:00 to 28 07:00"]),
        ({"cron": "0 22 * * sat"}, "2027-10-30", 2, ["30 20:00 to 31 06:00"]),
        (
            {"cron": "0 12 * * *", "duration": "1h", "timeZone": "Australia/Lord_Howe"},
            "2027-04-03",
            2,
            ["03 01:00 to 03 02:00", "04 01:30 to 04 02:30"],
        ),
    ],
)
def test_a_window_follows_local_time_across_daylight_saving(schedule, first_day, days, expected):
    assert windows(schedule, first_day, days) == expected


def test_an_idle_pool_is_warmed_for_the_window_and_sleeps_after_it():
    world = Operated(scheduled(MORNINGS | {"duration": "20m"}, least=0))
    world.now = utc("2027-03-29 05:20")
    assert world.run(10 * MINUTE).size == 0
    assert world.run(5).size == 4
    scaling = world.status.last_scaling
    assert scaling.change == "main from 0 to 4"
    assert scaling.reason == 'the schedule "30 7 * * 1-5" asks for at least 4'
    world.restart_operator()
    world.run(19 * MINUTE)
    assert (world.status.engines, world.status.last_scaling) == ("4/4", scaling)
    assert world.run(2 * MINUTE).size == 0
    assert (world.engines, world.status.pools[0].sized_by) == ({}, None)


def test_traffic_takes_a_pool_above_its_window_and_holds_it_afterwards():
    world = Operated(scheduled(MORNINGS | {"duration": "10m", "min": 2}))
    world.now, world.decode = utc("2027-03-29 05:30"), 4.0
    during = world.run(9 * MINUTE).size
    assert during > 4
    assert world.run(3 * MINUTE).size == during


def test_the_highest_open_window_counts_and_takes_only_what_max_gpus_leaves():
    both = scheduled(MORNINGS | {"min": 2}, MORNINGS | {"min": 6})
    world = Operated(both, pool("fixed", replicas=2), maxGpus=5)
    world.now = utc("2027-03-29 09:00")
    assert world.run(2 * MINUTE).sizes == {"main": 3, "fixed": 2}
    assert world.status.pools[0].sized_by.endswith("at least 6, and maxGpus allows 3")
    assert world.condition("Degraded").status == "False"


@pytest.mark.parametrize(
    ("typo", "said"),
    [
        ({"cron": "7 30 * * *"}, r"\[1\].cron: bad hour"),
        ({"cron": "0 0 30 2 *"}, r"\[1\].cron: bad day-of-month"),
        ({"cron": "0 0 */31 2 1#5"}, r"\[1\].cron: no day matches"),
        ({"timeZone": "america/new york"}, r"\[1\].timeZone: .* such as America/New_York"),
        ({"timeZone": "Europe"}, "there is no zone Europe"),
        ({"timeZone": "localtime"}, "there is no zone localtime"),
    ],
)
def test_a_schedule_that_could_never_open_is_refused_by_name(typo, said):
    with pytest.raises(SpecError, match=said):
        target_of(scheduled(MORNINGS, MORNINGS | typo))
