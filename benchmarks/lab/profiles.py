"""Held-out errors on published measurements: python -m benchmarks.lab.profiles FOLDER [--ship]

FOLDER holds the four CSV files named below. --ship rewrites the profiles that are fitted to them.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.lab.common import lab
from epd_core import profiles
from epd_lab.reports.tables import Table, percent_text

FILES = [
    "h20-qwen3-30b.csv",
    "h100-qwen3-32b-vllm.csv",
    "splitwise.csv",
    "a800-qwen3-30b-attention.csv",
]
SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size")
HEADS = {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}
CONFIGS = {
    "Qwen/Qwen3-32B": ((64, 5120, 25600, 151936), 40960, "qwen3"),
    "meta-llama/Llama-2-70b-hf": ((80, 8192, 28672, 32000), 4096, "llama"),
}
AICONFIGURATOR = "Fitted to vLLM 0.12 runs published by ai-dynamo/aiconfigurator (Apache-2.0)"
SPLITWISE = "Fitted to times published by splitwise-sim (MIT), not known to be vLLM's"


def ship(folder: Path, scratch: Path) -> None:
    def write(name: str, model: str, source: str, file: str, *where: str) -> None:
        sizes, longest, family = CONFIGS[model]
        config = scratch / "config.json"
        fields = dict(zip(SIZES, sizes, strict=True)) | HEADS | {"model_type": family}
        config.write_text(json.dumps(fields | {"max_position_embeddings": longest}))
        lab(
            *("calibrate", "--csv", folder / file, *(f"--where={each}" for each in where)),
            *("--model", model, "--config", config, "--gpu", name.partition("-")[0]),
            *("--source", source, "--max-model-len", longest),
            *("--output", Path(profiles.__file__).with_name(f"{name}.json")),
        )

    qwen, llama = CONFIGS
    write("h100-qwen3-32b", qwen, AICONFIGURATOR, FILES[1], "precision=")
    for gpu in ("a100", "h100"):
        where = "model=llama2-70b", f"hardware={gpu}-80gb"
        write(f"{gpu}-llama2-70b", llama, SPLITWISE, FILES[2], *where)


def error_rows(path: Path) -> list[list[str]]:
    """Each term, over all the file's models, GPUs and tensor-parallel sizes."""
    by_term = defaultdict(list)
    for calibration in lab("calibrate", "--csv", path)["calibrations"]:
        for error in calibration["errors"]:
            by_term[error["term"]].append(error)
    rows = []
    for term, errors in by_term.items():
        points = sum(error["points"] for error in errors)
        mean = sum(error["mean"] * error["points"] for error in errors) / points
        worst = max(error["max"] for error in errors)
        rows.append([path.name, term, str(points), percent_text(mean), percent_text(worst)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ship", action="store_true")
    args = parser.parse_args()
    if args.ship:
        with tempfile.TemporaryDirectory() as scratch:
            ship(args.folder, Path(scratch))
    else:
        rows = [row for name in FILES for row in error_rows(args.folder / name)]
        print(Table(["File", "term", "points", "mean error", "worst"], rows))


if __name__ == "__main__":
    main()
