"""The flags and the resource take the same settings, within the same bounds."""

import argparse

import pytest
from pydantic import ValidationError

from epd_core.resource.router import Tuning
from epd_core.tuning import add_tuning_flags, options, tuned
from epd_proxy.scheduler import Settings

NUMBERS = [option for option in options() if not option.is_duration]


def from_flags(*arguments):
    parser = argparse.ArgumentParser(exit_on_error=False)
    add_tuning_flags(parser)
    return tuned(Settings(), parser.parse_args(arguments), queue_timeout_s=30)


def test_without_flags_the_settings_are_the_defaults():
    assert from_flags() == Settings()


@pytest.mark.parametrize("option", NUMBERS, ids=lambda option: option.name)
def test_the_router_takes_the_bounds_of_the_resource_and_nothing_beyond(option):
    flag = "--" + option.name.replace("_", "-")
    for bound, step in [(option.low, -1), *([(option.high, 1)] if option.high else [])]:
        value = getattr(Tuning(**{option.name: bound}), option.name)
        assert getattr(from_flags(f"{flag}={value}"), option.attribute) == bound
        with pytest.raises(ValidationError):
            Tuning(**{option.name: bound + step})
        with pytest.raises(argparse.ArgumentError, match=f"number from {option.low}"):
            from_flags(f"{flag}={bound + step}")


@pytest.mark.parametrize("text", ["nan", "inf", "many", ""])
def test_what_is_no_finite_number_is_refused(text):
    with pytest.raises(argparse.ArgumentError, match="is no number from 0 up"):
        from_flags(f"--offload-penalty={text}")
