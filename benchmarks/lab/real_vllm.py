"""Calibrates a real vLLM on the CPU, then replays and simulates other workloads on it.

python -m benchmarks.lab.real_vllm        (it installs vLLM first, as `make test-vllm` does)
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.lab.agreement import wait_until_serving
from benchmarks.lab.common import lab, show_agreement
from epd_lab.profiles import load_profile
from epd_lab.traces.generate import fixed
from epd_lab.traces.write import write_trace
from tests.support import vllm_install as install
from tests.support.cpu_vllm import ISOLATE
from tests.support.engines import killed_at_exit

URL = "http://127.0.0.1:8000"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMITS = ["--max-num-seqs=8", "--max-num-batched-tokens=512"]
SERVE = [
    *("serve", MODEL, "--host=127.0.0.1", "--dtype=float32", "--enforce-eager", *LIMITS),
    *("--max-model-len=2048", "--block-size=32", "--kv-cache-memory-bytes=400000000"),
    "--enable-prompt-tokens-details",
    # Eight layers of the thirty keep the whole measurement to minutes on one core.
    *("--load-format=dummy", '--hf-overrides={"num_hidden_layers":8}'),
]
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
# Prompt, output and shared tokens: lengths that no probe has.
WORKLOADS = {"no reuse": (150, 20, 0), "shared prefix": (600, 20, 512)}
REPLAY_S = 90


def measure(folder: Path, load: float) -> bool:
    profile, target = folder / "cpu.json", ["--endpoint", URL, "--model", MODEL]
    fitted = lab("calibrate", *target, *LIMITS, "--max-prompt-tokens=768", "--output", profile)
    for error in fitted["calibrations"][0]["errors"]:
        print("held out: {term}, {points} points, mean {mean:.1%}, max {max:.1%}".format(**error))
    agreed, predictor = True, load_profile(str(profile)).predictor()
    for seed, (name, (prompt, output, shared)) in enumerate(WORKLOADS.items()):
        decode_s = output * predictor.decode_step_s(1, prompt)
        rate_rps = load / (predictor.prefill_s(prompt - shared, shared) + decode_s)
        requests = round(rate_rps * REPLAY_S)
        trace = folder / f"trace-{seed}.jsonl"
        write_trace(trace, fixed(requests, rate_rps, prompt, output, shared, seed))
        live = lab("replay", "--trace", trace, *target, "--output", folder / f"live-{seed}.jsonl")
        simulated = lab("simulate", "--trace", trace, "--layout=combined=1", "--profile", profile)
        agreed &= show_agreement(f"{name} at {rate_rps:.2f} requests/s", live, simulated)
    return agreed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--load", type=float, default=0.6, help="rate x a lone request's time")
    parser.add_argument("--keep", type=Path, help="a folder for the profile, the runs and the log")
    args = parser.parse_args()
    # vLLM opens ports on every address, so this runs again as process 1 of namespaces of its own.
    if os.getpid() != 1:
        install.install()
        again = [sys.executable, "-m", "benchmarks.lab.real_vllm", *sys.argv[1:]]
        return subprocess.run([*ISOLATE, *again]).returncode
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        command, environ = [install.HOME / "bin" / "vllm", *SERVE], os.environ | ENVIRONMENT
        with (
            (folder / "vllm.log").open("wb") as log,
            killed_at_exit(command, env=environ, stdout=log, stderr=log),
        ):
            wait_until_serving(URL)
            return 0 if measure(folder, args.load) else 1


if __name__ == "__main__":
    sys.exit(main())
