"""Runs epd-precheck and `ucm-toolkit run precheck` alike, and compares what a script would read.

That is the exit code, the JSON keys at every level, and each check's severity and status. Exits
1 unless the differences are exactly those that docs/precheck.md lists.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.precheck.peers import ucm_environment
from epd_precheck.summary import build_zipapp
from tests.support.vendor_tools import H100, MISMATCH, NPU_TABLE, T4

OUR_OWN_CHECKS = {"cuda_compatibility", "cuda_init", "kv_transfer", "vllm_abort_race"}
SWEEP = "--only bandwidth --mount-path . --shard-sizes 64k --workers 1,2 --quick"
DRIVER = "--only accelerator_driver"
FILES = {
    "small.json": '{"shm_min_gib": 0.01}',
    "small.yaml": "shm_min_gib: 0.01\nkernel_min: '99.0'\n",
    "typo.json": '{"shm_min_gb": 0.01}',
    "broken.json": "{",
}
NPU_EXTRAS = {
    f"accelerator_driver.raw.{key}" for key in ("driver", "version", "tool", "raw_versions")
}


@dataclass(frozen=True)
class Case:
    arguments: str
    tool: str = "nvidia-smi"
    output: str = H100
    exit_code: int = 0
    differences: frozenset[str] | set[str] = frozenset()


def ascend(version: str) -> Case:
    output = NPU_TABLE.format(tool=version, version=version)
    return Case(DRIVER, "npu-smi", output, differences=NPU_EXTRAS)


CASES = [
    Case("", tool="no-tool"),
    Case(""),
    Case("--skip-bandwidth --skip kernel"),
    Case("--config small.json"),
    Case("--config small.yaml"),
    Case("--only kernel --kernel-min 99.0"),
    Case("--only KERNEL --only aio_resources --strict --verbose --no-color"),
    Case(DRIVER, output=H100 + T4),
    Case(f"{DRIVER} --cuda-min-compute-cap 7.5", output=T4),
    ascend("25.2.0"),
    ascend("25.5.2"),
    Case(f"{SWEEP} --threshold 0.0001 --strict"),
    Case(f"{SWEEP} --threshold 9999 --modes dump,read --block-number 4"),
    Case("--only bandwidth --mount-path missing"),
    Case("--only nothing"),
    Case("--engines uring"),
    Case("--shard-sizes 8x"),
    Case("--config missing.json"),
    Case("--config broken.json"),
    Case("--no-such-flag"),
    Case("--only memory_shm --strict", differences={"failed"}),
    Case("--only bandwidth --strict", differences={"exit code", "failed"}),
    Case("--config typo.json", differences={"exit code"}),
    Case("--workers 0", differences={"exit code"}),
    Case("--only kernel --skip kernel", differences={"exit code"}),
    Case(
        DRIVER,
        output=MISMATCH,
        exit_code=18,
        differences={"exit code", "failed", "warned"}
        | {f"accelerator_driver.{key}" for key in ("severity", "status", "raw.rc")},
    ),
    Case(
        DRIVER,
        output=H100 + "NVIDIA L4, 580.65.06, [N/A]\n",
        differences={"warned", "accelerator_driver.status"},
    ),
]


def key_paths(value: object, path: str) -> set[str]:
    if isinstance(value, dict):
        return {path}.union(*(key_paths(item, f"{path}.{key}") for key, item in value.items()))
    if isinstance(value, list):
        return {path}.union(*(key_paths(item, path) for item in value))
    return {path}


def observe(command: list, case: Case) -> dict[str, object]:
    """What a script could depend on, by name."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in FILES.items():
            Path(folder, name).write_text(text)
        tool = Path(folder, case.tool)
        tool.write_text(f"#!/bin/sh\nprintf %s {shlex.quote(case.output)}; exit {case.exit_code}\n")
        tool.chmod(0o755)
        argv = [*command, "--json", *case.arguments.split()]
        environment = {**os.environ, "PATH": folder}
        done = subprocess.run(argv, cwd=folder, env=environment, capture_output=True, text=True)
    seen: dict[str, object] = {"exit code": done.returncode}
    if done.returncode == 2:
        return seen
    # The toolkit prints its progress before the JSON.
    report = json.loads(done.stdout[done.stdout.index('{\n  "checks"') :])
    checks = [check for check in report["checks"] if check["name"] not in OUR_OWN_CHECKS]
    seen |= {**report, "checks": [check["name"] for check in checks]}
    if len(checks) < len(report["checks"]):
        # A warning from a check that the toolkit lacks is not a disagreement.
        seen["warned"] = any(check["status"] == "WARN" for check in checks)
    for check in checks:
        seen |= dict.fromkeys(key_paths(check, check["name"]), True)
        seen |= {f"{check['name']}.{key}": check[key] for key in ("severity", "status")}
    return seen


def differences(ours: dict[str, object], theirs: dict[str, object]) -> set[str]:
    """Keys that only we have break no script."""
    if 2 in (ours["exit code"], theirs["exit code"]):
        theirs = {"exit code": theirs["exit code"]}
    return {name for name, value in theirs.items() if ours.get(name) != value}


def main() -> int:
    programs = ucm_environment() / "bin"
    surprises = 0
    with tempfile.NamedTemporaryFile(suffix=".pyz") as zipapp:
        Path(zipapp.name).write_bytes(build_zipapp())
        for case in CASES:
            # In the toolkit's own Python, so that both see the same packages.
            ours = observe([programs / "python", zipapp.name], case)
            theirs = observe([programs / "ucm-toolkit", "run", "precheck"], case)
            found = differences(ours, theirs)
            unlisted = sorted(found ^ set(case.differences))
            surprises += bool(unlisted)
            verdict = f"UNEXPECTED {unlisted}" if unlisted else "as listed" if found else "same"
            codes = f"exit {ours['exit code']}/{theirs['exit code']}"
            print(f"{verdict:<10} {codes}  {case.tool} {case.arguments}")
    print(f"{len(CASES)} cases, {surprises} unexpected")
    return 1 if surprises else 0


if __name__ == "__main__":
    sys.exit(main())
