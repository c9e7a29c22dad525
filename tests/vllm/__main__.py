"""`make test-vllm`: installs vLLM, and runs the contract tests against it. Takes pytest's flags.

The transfer libraries open ports on every address, so the tests get a network of their own, with
only loopback. They get their own process namespace too, so that no engine outlives them.
Then vLLM runs in a pod of the sandbox, which stays up until `make down`.
With the one argument `record`, it records vLLM's streams for the simulated engine's tests instead.
"""

import os
import shutil
import subprocess
import sys

from e2e.sandbox import tools
from tests.contract.stack import REAL_VLLM_VARIABLE
from tests.support import vllm_install as install
from tests.support.cpu_vllm import ISOLATE

TESTS = [
    "tests/contract",
    "tests/vllm/check_flag_table.py",
    "tests/vllm/check_cpu_tier.py",
    "tests/vllm/check_verify.py",
    "tests/vllm/check_ranks.py",
]
IN_THE_SANDBOX = "e2e/check_real_vllm.py"
NO_TESTS = 5
PROGRAMS = {"g++": "g++", "unshare": "util-linux", "ip": "iproute2"}


def check_prerequisites():
    missing = [package for program, package in PROGRAMS.items() if not shutil.which(program)]
    if missing:
        sys.exit(f"Running vLLM needs Linux, with these installed: {' '.join(missing)}")
    if subprocess.run([*ISOLATE, "true"]).returncode:
        sys.exit("Running vLLM needs root, or unprivileged user namespaces.")


def main():
    check_prerequisites()
    install.install()
    # The tests that need an API server could not fetch one from their own network.
    tools.kubernetes()
    if subprocess.run([install.PYTHON, "-c", "import mooncake.engine"]).returncode:
        sys.exit("Mooncake does not load. It needs libibverbs (on Debian: libibverbs1).")
    environ = {REAL_VLLM_VARIABLE: str(install.HOME / "bin" / "vllm"), "HF_HUB_OFFLINE": "1"}
    pytest = [sys.executable, "-m", "pytest", "--timeout=900", *sys.argv[1:]]
    with_loopback = ["sh", "-c", 'ip link set lo up && "$@"', "sh"]

    def isolated(*command):
        return subprocess.run([*ISOLATE, *with_loopback, *command], env=os.environ | environ)

    if sys.argv[1:] == ["record"]:
        return isolated(sys.executable, "-m", "tests.vllm.record").returncode
    runs = isolated(*pytest, *TESTS), subprocess.run([*pytest, IN_THE_SANDBOX])
    codes = {run.returncode for run in runs}
    # With -k, one of the two may have nothing to run.
    return max(codes - {NO_TESTS}, default=NO_TESTS)


if __name__ == "__main__":
    sys.exit(main())
