"""Facts about the accelerator's driver, from `nvidia-smi`, `npu-smi` or an earlier run."""

import json
import os
import re
from collections import Counter
from dataclasses import asdict, dataclass

from epd_precheck.commands import complaint, run_command
from epd_precheck.config import ConfigError
from epd_precheck.host import Host

# GKE mounts the driver here, and CUDA 12.8 and 12.9 images do not have the folder on PATH.
GKE_DRIVER = "usr/local/nvidia"
_FACTS_VERSION = 1
_NVIDIA_SMI = (
    "nvidia-smi",
    "--query-gpu=name,driver_version,compute_cap",
    "--format=csv,noheader,nounits",
)
_NPU_SMI = ("npu-smi", "info")
_NVIDIA_ROW = re.compile(r"(.+?)\s*,\s*([0-9][0-9.]*|\[[^\]]*\]|N/A)\s*,\s*([^,]+)")
# From the most exact source to the least. The banner's `npu-smi 25.5.2` is the tool's own version.
_HDK_LABELS = (r"HDK(?:[ _]Version)?", r"Driver[ _]Version", "Version")


@dataclass(frozen=True)
class Cards:
    """All the cards of one model."""

    name: str
    # As printed: "9.0", or "[N/A]".
    compute_cap: str
    count: int


@dataclass(frozen=True)
class Driver:
    platform: str
    # NVIDIA's driver version or Ascend's HDK version; empty if the tool did not say.
    version: str
    cards: tuple[Cards, ...] = ()
    # What the tool said if it listed cards and still failed, as when one has left the bus.
    complaint: str = ""

    def to_json(self) -> str:
        return json.dumps(
            {"version": _FACTS_VERSION, "driver": asdict(self)}, separators=(",", ":")
        )


@dataclass(frozen=True)
class NoDriver:
    # Why each installed tool gave no answer; empty if neither is installed.
    errors: dict[str, str]


class _ToolError(Exception):
    pass


def parse_facts(text: str) -> Driver:
    """The reverse of `Driver.to_json`."""
    try:
        document = json.loads(text)
        fields = document["driver"]
        driver = Driver(**{**fields, "cards": tuple(Cards(**cards) for cards in fields["cards"])})
        if document["version"] == _FACTS_VERSION and _is_sound(driver):
            return driver
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise ConfigError("--driver-facts: expected the driver_facts string of a --summary-file")


def _is_sound(driver: Driver) -> bool:
    texts = [driver.version, driver.complaint]
    texts += [text for cards in driver.cards for text in (cards.name, cards.compute_cap)]
    return (
        driver.platform == ("nvidia" if driver.cards else "ascend")
        and all(isinstance(text, str) for text in texts)
        and all(isinstance(cards.count, int) for cards in driver.cards)
    )


def read_driver(host: Host, timeout_s: float) -> Driver | NoDriver:
    """Asks NVIDIA's tool, then Ascend's, and believes the first that works."""
    mounted = host.root / GKE_DRIVER
    environ = {
        **host.environ,
        "PATH": f"{host.environ.get('PATH', os.defpath)}:{mounted / 'bin'}",
        "LD_LIBRARY_PATH": ":".join(map(str, [*host.library_path(), mounted / "lib64"])),
    }
    errors = {}
    for command, parse in ((_NVIDIA_SMI, _parse_nvidia), (_NPU_SMI, _parse_ascend)):
        try:
            return parse(*run_command(command, timeout_s, environ))
        except FileNotFoundError:
            continue
        except (_ToolError, OSError) as error:
            errors[command[0]] = str(error)
    return NoDriver(errors)


def _parse_nvidia(exit_code: int, lines: list[str]) -> Driver:
    rows = [row for line in lines if (row := _NVIDIA_ROW.fullmatch(line))]
    others = [line for line in lines if not _NVIDIA_ROW.fullmatch(line)]
    if not rows:
        raise _ToolError(complaint(exit_code, others))
    models = Counter((row[1][:80], row[3][:24]) for row in rows)
    lost_card = any("Unable to determine" in line for line in others)
    return Driver(
        platform="nvidia",
        version=next((row[2] for row in rows if row[2][0].isdigit()), ""),
        cards=tuple(Cards(name, cap, count) for (name, cap), count in models.items()),
        complaint=complaint(exit_code, others) if exit_code or lost_card else "",
    )


def _parse_ascend(exit_code: int, lines: list[str]) -> Driver:
    if exit_code or not lines:
        raise _ToolError(complaint(exit_code, lines))
    for label in _HDK_LABELS:
        # Release candidates read 24.1.rc2.
        pattern = rf"\b{label}[ \t:|=]*([0-9]+\.[0-9]+[\w.]*)"
        if match := re.search(pattern, "\n".join(lines), re.IGNORECASE):
            return Driver("ascend", match[1])
    return Driver("ascend", "")
