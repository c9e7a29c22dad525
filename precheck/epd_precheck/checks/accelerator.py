"""Whether a driver works, and the cards are new enough."""

import re
from dataclasses import replace

from epd_precheck.config import Config
from epd_precheck.driver import Driver, NoDriver
from epd_precheck.results import Result, Status
from epd_precheck.units import version_key

_FIX_BY_SYMPTOM = {
    "version mismatch": "the loaded driver is not the installed one: reboot the node",
    "timed out": "look for Xid or PCIe errors in `dmesg`, then reboot the node",
    "not a valid field": "upgrade the NVIDIA driver: this one is too old to report compute_cap",
    "no devices": "give this container a GPU, and check that `lspci` lists the cards",
}


def accelerator_driver(driver: Driver | NoDriver, config: Config) -> Result:
    if isinstance(driver, NoDriver):
        return _no_driver(driver)
    if driver.platform == "nvidia":
        return _nvidia(driver, config.cuda_min_compute_cap)
    return _ascend(driver, config.ascend_min_hdk)


def _no_driver(absence: NoDriver) -> Result:
    if not absence.errors:
        return Result(
            Status.FAIL,
            "no driver",
            detail="neither nvidia-smi nor npu-smi is on PATH or in /usr/local/nvidia/bin",
            remediation="install the NVIDIA or Ascend driver; a container also needs the "
            "vendor's container runtime and a device",
            raw={"platform": "none"},
        )
    said = "; ".join(f"{tool}: {error}" for tool, error in absence.errors.items())
    fixes = (fix for symptom, fix in _FIX_BY_SYMPTOM.items() if symptom in said.lower())
    return Result(
        Status.FAIL,
        f"{' and '.join(absence.errors)} failed",
        detail=said,
        remediation=next(fixes, "load or reinstall the driver; `dmesg` says why it is not running"),
        raw={"platform": "nvidia" if "nvidia-smi" in absence.errors else "ascend", "stderr": said},
    )


def _nvidia(driver: Driver, floor: float) -> Result:
    caps = {
        cards: float(cards.compute_cap)
        for cards in driver.cards
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", cards.compute_cap)
    }
    lowest = min(caps.values(), default=None)
    listing = ", ".join(f"{c.count} x {c.name} ({c.compute_cap})" for c in driver.cards)
    found = Result(
        Status.PASS,
        f"compute_cap={'?' if lowest is None else lowest}",
        threshold=f"compute_cap >= {floor}",
        detail=f"driver {driver.version or 'unknown'}; {listing}",
        raw={
            "platform": "nvidia",
            "min_cap": lowest,
            "rows": [
                [cards.name, driver.version, cards.compute_cap]
                for cards in driver.cards
                for _ in range(cards.count)
            ],
        },
    )
    if old := [cards.name for cards, cap in caps.items() if cap < floor]:
        fix = f"use cards of compute capability {floor} or more in place of {', '.join(old)}"
    elif driver.complaint:
        found = replace(found, detail=f"nvidia-smi: {driver.complaint}; {found.detail}")
        fix = "look for Xid errors in `dmesg`, then reboot the node or replace the card"
    elif silent := [cards.name for cards in driver.cards if cards not in caps]:
        fix = f"{', '.join(silent)} reports no capability: check the card with `nvidia-smi -q`"
    else:
        return found
    return replace(found, status=Status.WARN, remediation=fix)


def _ascend(driver: Driver, floor: str) -> Result:
    found = Result(
        Status.PASS,
        f"HDK={driver.version or '?'}",
        threshold=f"HDK > {floor}",
        raw={"platform": "ascend", "hdk": driver.version or None},
    )
    if version_key(driver.version) > version_key(floor):
        return found
    return replace(
        found,
        status=Status.WARN,
        detail="" if driver.version else "`npu-smi info` names no HDK or driver version",
        remediation=f"upgrade the Ascend HDK to a version after {floor}",
    )
