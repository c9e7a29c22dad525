"""Checks the sizes of real models: python -m benchmarks.lab.model_sizes FOLDER [--vllm PYTHON]

FOLDER holds the files OWNER--NAME_config.json, as the aiconfigurator-core package ships them.
Parameters are compared with the published counts, and with --vllm, the caches with vLLM's own.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from epd_lab.calibration.model.reading import read_model_shape
from epd_lab.reports.tables import UNKNOWN, Table, percent_text

# These are billions of parameters, as each model's name or its makers' announcement gives them.
PUBLISHED = {
    "meta-llama--Meta-Llama-3.1-70B": 70,
    "meta-llama--Llama-4-Maverick-17B-128E-Instruct": 400,
    "mistralai--Mixtral-8x7B-v0.1": 46.7,
    "Qwen--Qwen3-32B": 32,
    "Qwen--Qwen3-235B-A22B": 235,
    "Qwen--Qwen3-VL-30B-A3B-Instruct": 30,
    "Qwen--Qwen3.5-27B": 27,
    "Qwen--Qwen3.5-35B-A3B": 35,
    "deepseek-ai--DeepSeek-V3": 671,
    "deepseek-ai--DeepSeek-V3.2": 671,
    "deepseek-ai--DeepSeek-V4-Flash": 284,
    "openai--gpt-oss-120b": 117,
    "google--gemma-4-26B-A4B": 26,
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8": 120,
    "nvidia--Nemotron-H-56B-Base-8K": 56,
    "nvidia--Llama-3_3-Nemotron-Super-49B-v1": 49,
    "MiniMaxAI--MiniMax-M2.5": 230,
    "nvidia--MiniMax-M3-NVFP4": 428,
    "XiaomiMiMo--MiMo-V2-Flash": 309,
    "moonshotai--Kimi-K2-Instruct": 1000,
    "moonshotai--Kimi-K3": 2800,
    "zai-org--GLM-5.2": 744,
}
PARAMETER_TOLERANCE = 0.05
VLLM_VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}


def ask_vllm(python: str, paths: list[Path]) -> dict[str, Any]:
    command = [python, "-P", Path(__file__).with_name("vllm_sizes.py"), *paths]
    environment = os.environ | VLLM_VARIABLES
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    answers = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    return {answer["config"]: answer for answer in answers}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--vllm", metavar="PYTHON", help="the Python that has vLLM installed")
    args = parser.parse_args()
    paths = [args.folder / f"{name}_config.json" for name in PUBLISHED]
    answers = ask_vllm(args.vllm, paths) if args.vllm else {}
    rows, agreed = [], True
    for path, (name, billions) in zip(paths, PUBLISHED.items(), strict=True):
        shape = read_model_shape(path, "bfloat16")
        error = shape.parameters / 1e9 / billions - 1
        agreed &= abs(error) <= PARAMETER_TOLERANCE
        ours = {
            "full": shape.kv_bytes_per_token,
            "windowed": round(sum(c.bytes_per_token for c in shape.caches if c.window)),
            "state": shape.state_bytes,
        }
        answer, verdict = answers.get(path.name, {}), UNKNOWN
        if "error" in answer:
            print(f"vLLM cannot build {name} here: {answer['error']}", file=sys.stderr)
        elif answer:
            other = [f"{key} {answer[key]:,.0f}" for key in ours if round(answer[key]) != ours[key]]
            verdict = ", ".join(other) or "equal"
            agreed &= not other
        counts = f"{shape.parameters / 1e9:,.1f}", f"{billions:,}", percent_text(error, signed=True)
        rows.append([name.split("--")[1], *counts, *(f"{n:,}" for n in ours.values()), verdict])
    headers = ["Model", "billions", "published", "error", "KV bytes", "windowed", "state", "vLLM's"]
    print(Table(headers, rows))
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
