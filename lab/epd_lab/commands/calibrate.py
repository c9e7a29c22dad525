"""`epd-lab calibrate`: fits a profile to a live endpoint or a CSV, or estimates one."""

import argparse
import asyncio
from dataclasses import replace
from pathlib import Path

from epd_lab import flags
from epd_lab.calibration import live, roofline
from epd_lab.calibration.assembly import Calibration, EngineSpec, from_measurements, from_roofline
from epd_lab.calibration.fitting import TooFewSamplesError
from epd_lab.calibration.model.reading import KV_CACHE_DTYPES, read_model_shape
from epd_lab.calibration.model.shape import ModelShape
from epd_lab.calibration.tables import read_measurements
from epd_lab.errors import InputError
from epd_lab.reports.tables import Table, percent_text, print_json, warn
from epd_lab.textfile import check_output, writing

GATE_PERCENT = 5.0
ROOFLINE_SIZES = (1, 2, 4, 8)
REUSES = (0.0, 0.5, 0.9, 0.99, 0.999)
# The flags that mean something for one source only.
SOURCE_FLAGS = {
    "csv": ("where",),
    "endpoint": ("decode_endpoint", "max_prompt_tokens", "repeats"),
    "config": ("kv_cache_dtype",),
}


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    _check(args)
    spec = _engine_spec(args)
    bounds = _bounds(args, spec)
    calibrations = _calibrate(args, spec)
    if args.output:
        if len(calibrations) > 1:
            found = "; ".join(f"{c.profile.model} on {c.profile.gpu}" for c in calibrations)
            raise InputError(f"a profile holds one model and GPU; pick with --where from: {found}")
        with writing(args.output) as stream:
            stream.write(calibrations[0].profile.to_json())
    gate = args.gate / 100
    errors = [error for calibration in calibrations for error in calibration.errors]
    passed = all(error.mean <= gate for error in errors) if errors else None
    warn(dict.fromkeys(warning for each in calibrations for warning in each.warnings))
    sizes = _sizes(spec.shape) if spec.shape else None
    if args.json:
        document = {"gate": gate, "passed": passed, "calibrations": calibrations, "bounds": bounds}
        print_json({"version": 1, **document, "model": sizes})
    else:
        parts = [_calibration_text(calibration, gate) for calibration in calibrations]
        parts += [_sizes_text(sizes)] if sizes else []
        print("\n\n".join([*parts, *([_bounds_text(bounds)] if bounds else [])]))
    return 1 if passed is False else 0


def _check(args: argparse.Namespace) -> None:
    for source, names in SOURCE_FLAGS.items():
        for name in names:
            if getattr(args, name) and not getattr(args, source):
                raise InputError(f"--{name.replace('_', '-')} goes with --{source}")
    if args.endpoint and not args.model:
        raise InputError("--endpoint needs --model")
    if args.csv and args.tensor_parallel:
        raise InputError("a CSV gives its own tensor-parallel sizes; pick rows with --where")
    if args.output:
        check_output(args.output, *filter(None, (args.csv, args.config)))
        if args.output.suffix == ".gz":
            raise InputError("a profile is read as plain JSON; give --output a name without .gz")


def _engine_spec(args: argparse.Namespace) -> EngineSpec:
    if args.csv:
        source = f"Measurements in {args.csv.name}"
    else:
        source = "Probes of a live endpoint" if args.endpoint else "A roofline estimate"
    return EngineSpec(
        name=args.output.stem if args.output else "unsaved",
        source=args.source or source,
        model=args.model,
        shape=read_model_shape(args.config, args.kv_cache_dtype or "auto", args.prompt_tokens)
        if args.config
        else None,
        gpu=_gpu(args),
        kv_pool_tokens=args.kv_pool_tokens,
        max_model_len=args.max_model_len,
        max_num_seqs=args.max_num_seqs,
        max_num_batched_tokens=args.max_num_batched_tokens,
    )


def _gpu(args: argparse.Namespace) -> roofline.Gpu | None:
    names = ("tflops", "bandwidth_gb_s", "memory_gib")
    figures = {name: value for name in names if (value := getattr(args, name))}
    if listed := roofline.GPUS.get((args.gpu or "").lower()):
        return replace(listed, **figures)
    if len(figures) == len(names):
        return roofline.Gpu(args.gpu or "unknown", **figures)
    if args.gpu or figures:
        raise InputError(
            f"a GPU other than {', '.join(roofline.GPUS)} needs all of --tflops, "
            "--bandwidth-gb-s and --memory-gib"
        )
    return None


def _calibrate(args: argparse.Namespace, spec: EngineSpec) -> list[Calibration]:
    if not args.csv and not args.endpoint:
        if not (spec.shape and spec.gpu):
            raise InputError("give --endpoint, or --csv, or --config and --gpu for an estimate")
        sizes = [args.tensor_parallel] if args.tensor_parallel else ROOFLINE_SIZES
        return [from_roofline(spec, sizes)]
    if args.csv:
        groups = read_measurements(args.csv, dict(args.where))
    else:
        limits = args.tensor_parallel or 1, args.max_prompt_tokens or 32768, args.repeats or 3
        target = live.ProbeTarget(args.endpoint, args.model, *limits, args.decode_endpoint)
        try:
            spec, found = asyncio.run(live.measure(target, spec))
        except TooFewSamplesError as error:
            raise InputError(f"the probes do not make a profile: {error}") from None
        groups = [found]
    calibrations, problems = [], []
    for found in groups:
        try:
            calibrations.append(from_measurements(spec, found))
        except TooFewSamplesError as error:
            problems.append(f"{found.model} on {found.gpu} gets no profile: {error}")
    if not calibrations:
        raise InputError("; ".join(problems))
    calibrations[0].warnings += problems
    return calibrations


def _bounds(args: argparse.Namespace, spec: EngineSpec) -> list[roofline.PrefillBound]:
    if not (spec.shape and spec.gpu):
        if args.reuse is not None or args.prompt_tokens:
            raise InputError("--reuse and --prompt-tokens need --config and --gpu")
        return []
    tokens = args.prompt_tokens or min(32768, spec.shape.max_model_len)
    reuses = REUSES if args.reuse is None else [args.reuse]
    return [roofline.prefill_bound(spec.shape, spec.gpu, tokens, reuse) for reuse in reuses]


def _calibration_text(calibration: Calibration, gate: float) -> str:
    profile = calibration.profile
    lines = [f"{profile.model} on {profile.gpu}. {profile.source}."]
    lines += [f"  measured   {text}" for text in profile.measured]
    lines += [f"  estimated  {text}" for text in profile.estimated]
    if not calibration.errors:
        return "\n".join([*lines, "", "Nothing was held out, so the error is unknown."])
    rows = [
        [
            f"tp{error.tensor_parallel} {error.term}",
            str(error.points),
            *map(percent_text, (error.mean, error.median, error.p90, error.max)),
            "pass" if error.mean <= gate else "FAIL",
        ]
        for error in calibration.errors
    ]
    headers = ["Held-out error", "points", "mean", "median", "p90", "max", f"mean <= {gate:.1%}"]
    return "\n".join([*lines, "", str(Table(headers, rows))])


def _sizes(shape: ModelShape) -> dict[str, int]:
    return {
        "parameters": shape.parameters,
        "active_parameters": round(shape.active_parameters),
        "weight_bytes": round(shape.stored_bytes),
        "kv_bytes_per_token": shape.kv_bytes_per_token,
        "bytes_per_request": round(shape.bytes_per_request),
    }


def _sizes_text(sizes: dict[str, int]) -> str:
    return (
        f"The model has {sizes['parameters'] / 1e9:,.1f}B parameters, of which "
        f"{sizes['active_parameters'] / 1e9:,.1f}B are active, in "
        f"{sizes['weight_bytes'] / 2**30:,.1f} GiB. "
        f"Its KV takes {sizes['kv_bytes_per_token']:,} bytes a token."
    )


def _bounds_text(bounds: list[roofline.PrefillBound]) -> str:
    rows = [
        [f"{b.reuse:.1%}", f"{b.new_tokens:,}", f"{b.flops_per_byte:,.0f}", b.bound] for b in bounds
    ]
    tokens = bounds[0].new_tokens + bounds[0].cached_tokens
    return (
        f"Prefill of {tokens:,} tokens is compute-bound above "
        f"{bounds[0].ridge_flops_per_byte:,.0f} FLOP a byte:\n"
        f"{Table(['Reuse', 'new tokens', 'FLOP a byte', 'bound by'], rows)}"
    )


def _condition(text: str) -> tuple[str, str]:
    column, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not COLUMN=VALUE")
    return column.strip(), value.strip()


def _share(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share from 0 to 1")
    return value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="epd-lab calibrate",
        description="Fit a profile to a live endpoint or a CSV, or estimate one from --config and "
        "--gpu. Exits with 1 when a held-out error is over the gate; the profile is still written.",
    )
    count, figure = flags.positive_int, flags.positive_float
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--endpoint", metavar="URL", help="probe this engine, which must be idle")
    source.add_argument(
        "--csv", type=Path, metavar="FILE", help="fit the measurements in this file"
    )
    add = parser.add_argument
    add("--output", type=Path, metavar="FILE", help="write the profile here")
    add(
        "--gate",
        type=figure,
        default=GATE_PERCENT,
        metavar="PERCENT",
        help="the largest mean error that passes (default: 5)",
    )
    add("--source", metavar="TEXT", help="record this as the origin of the measurements")
    add(
        "--where",
        type=_condition,
        action="append",
        default=[],
        metavar="COLUMN=VALUE",
        help="use only these rows of the CSV; may be repeated",
    )
    flags.add_json(parser)
    add = parser.add_argument_group("probes").add_argument
    add("--max-prompt-tokens", type=count, metavar="N", help="the longest probe (default: 32768)")
    add("--repeats", type=count, metavar="N", help="repeat each probe N times (default: 3)")
    add("--decode-endpoint", metavar="URL", help="time KV transfer to this second NIXL engine")
    add = parser.add_argument_group("the engine").add_argument
    add("--model", metavar="NAME", help="the model's name, as served")
    add("--config", type=Path, metavar="FILE", help="the model's config.json")
    add(
        "--kv-cache-dtype",
        choices=KV_CACHE_DTYPES,
        help="vLLM's flag of this name (default: auto, which follows the checkpoint)",
    )
    add(
        "--tensor-parallel",
        type=count,
        metavar="N",
        help="the engine's GPUs (default: 1; an estimate tries 1 to 8)",
    )
    add(
        "--kv-pool-tokens",
        type=count,
        metavar="N",
        help="the KV pool's size (default: from /metrics, or estimated)",
    )
    add(
        "--max-model-len",
        type=count,
        metavar="N",
        help="the longest context (default: the endpoint's or the model's)",
    )
    add(
        "--max-num-seqs",
        type=count,
        default=256,
        metavar="N",
        help="the engine's limit (default: 256)",
    )
    add(
        "--max-num-batched-tokens",
        type=count,
        default=8192,
        metavar="N",
        help="the engine's limit (default: 8192)",
    )
    add = parser.add_argument_group("the GPU and its roofline").add_argument
    add("--gpu", metavar="NAME", help=f"{', '.join(roofline.GPUS)}, or another with its figures")
    add("--tflops", type=figure, metavar="X", help="the GPU's dense 16-bit TFLOPS")
    add("--bandwidth-gb-s", type=figure, metavar="X", help="the GPU's memory bandwidth")
    add("--memory-gib", type=figure, metavar="X", help="the GPU's memory size")
    add(
        "--prompt-tokens",
        type=count,
        metavar="N",
        help="your usual prompt length, for the estimate and its bounds",
    )
    add(
        "--reuse",
        type=_share,
        metavar="SHARE",
        help="take this share of that prompt as cached, as in 0.9",
    )
    return parser
