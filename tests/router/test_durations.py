import pytest

from epd_core.durations import parse_duration
from epd_core.resource.base import seconds
from epd_proxy.cli import read_config

STATIC = ["--model=m", "--engine=combined=http://127.0.0.1:1"]
SPELLINGS = {"2m": 120, "30": 30, "1.5s": 1.5, "1m30s": 90, "250ms": 0.25, "1e2": 100, "1e2s": 100}


@pytest.mark.parametrize(("text", "value_s"), SPELLINGS.items())
def test_every_timeout_of_the_router_takes_every_spelling(text, value_s):
    flags = [f"--{name}={text}" for name in ("queue-timeout", "idle-timeout", "shutdown-delay")]
    config = read_config([*STATIC, *flags])
    assert config.queue_timeout_s == config.idle_timeout_s == config.shutdown_delay_s == value_s
    config = read_config([*STATIC, "--queue-timeout=1h", f"--max-hold={text}"])
    assert config.scheduler.max_hold_s == value_s


@pytest.mark.parametrize("text", ["", "-1", "-1s", "nan", "inf", "9" * 400 + "s", "1,5", "2 days"])
def test_a_text_that_is_no_duration_is_named(text):
    with pytest.raises(ValueError, match="is not a duration"):
        parse_duration(text, bare_seconds=True)


def test_a_latency_needs_its_unit(capsys):
    with pytest.raises(SystemExit):
        read_config([*STATIC, "--tpot=25"])
    assert "a number and a unit" in capsys.readouterr().err


def test_the_resource_gives_whole_seconds():
    assert repr(seconds("1h30m5s")) == "5405"
