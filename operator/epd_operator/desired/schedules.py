"""Checks a pool's schedules, and says which of them holds at a given time."""

from collections.abc import Iterable
from datetime import UTC, datetime
from difflib import get_close_matches
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from epd_core.resource.base import seconds
from epd_core.resource.spec import Schedule
from epd_operator.errors import SpecError

_ANY_TIME = datetime(2026, 1, 1, tzinfo=UTC)


def check_schedule(schedule: Schedule, field: str) -> None:
    try:
        next(CronSim(schedule.cron, _ANY_TIME))
    except CronSimError as error:
        fields = "minute, hour, day of the month, month and day of the week"
        problem = f"{str(error).lower()} in {schedule.cron!r}; the fields are {fields}"
        raise SpecError(f"{field}.cron", problem) from None
    except StopIteration:
        raise SpecError(f"{field}.cron", f"no day matches {schedule.cron!r}") from None
    if schedule.time_zone not in _zones().values():
        close = get_close_matches(schedule.time_zone.lower(), _zones(), n=1)
        example = _zones()[close[0]] if close else "Europe/Paris"
        problem = f"there is no zone {schedule.time_zone}; give an IANA name, such as {example}"
        raise SpecError(f"{field}.timeZone", problem)


def highest_open(schedules: Iterable[Schedule], now: float) -> Schedule | None:
    """Nothing is remembered, so an operator that was down at the start still finds the window."""
    return max((s for s in schedules if _is_open(s, now)), key=lambda s: s.min, default=None)


def _is_open(schedule: Schedule, now: float) -> bool:
    earliest = now - seconds(schedule.duration)
    since = datetime.fromtimestamp(earliest, ZoneInfo(schedule.time_zone))
    # In an hour that the clocks repeat, the library may offer a start from its first round.
    starts = (start.timestamp() for start in CronSim(schedule.cron, since))
    first = next((start for start in starts if start > earliest), None)
    return first is not None and first <= now


@cache
def _zones() -> dict[str, str]:
    """Maps each zone's name in lower case to the name. `localtime` would be the operator's."""
    return {name.lower(): name for name in available_timezones() - {"localtime"}}
