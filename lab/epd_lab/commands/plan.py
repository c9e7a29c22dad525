"""`epd-lab plan`: searches layouts under a GPU budget and prints an InferenceCluster."""

import argparse
import re
import sys
from dataclasses import replace
from typing import Any

import yaml
from pydantic import ValidationError

from epd_core.objectives import Objectives
from epd_core.profiles import shipped_names
from epd_core.quantities import GIB
from epd_core.resource import API_VERSION, KIND, InferenceCluster
from epd_core.resource.base import DNS_LABEL
from epd_core.resource.router import Router, Tuning
from epd_core.roles import Role
from epd_lab import flags
from epd_lab.errors import InputError
from epd_lab.reports.tables import Table, print_json, warn
from epd_lab.reports.text import objectives_text
from epd_lab.simulation import options
from epd_lab.simulation.goodput import failures
from epd_lab.simulation.planning import SLOT_CHOICES, Candidate, Plan, Planner
from epd_lab.simulation.setup import Pool, Setup
from epd_lab.simulation.tier_sizing import TierTrial
from epd_proxy.scheduler.settings import Settings

MAX_GPUS = 512
CANDIDATES_SHOWN = 12


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    base, objectives = options.setup_without_pools(args), options.required_objectives(args)
    sizes, slots = _sizes(args, base), _slots(args, base)
    _resource(args, replace(base, pools=(Pool(Role.COMBINED, 1, 1),)))  # This fails early.
    workload = options.workload(args)
    planner = Planner(workload, base, objectives, _progress)
    tiers = planner.choose_tier(args.gpus, sizes[0]) if args.cpu_cache_tokens is None else []
    plan = planner.plan(args.gpus, sizes, slots, args.rate)
    winner = plan.ranking[0]
    failure = _failure(winner, args.rate)
    resource = _resource(args, winner.setup) if winner.goodput_rps else None
    warnings = [*workload.warnings, *winner.run.end.warnings, *failures(winner.run)]
    warn([*warnings, *(f"unreliable: {doubt}" for doubt in plan.doubts)])
    if args.json:
        print_json(
            {
                "version": 1,
                **_candidate_fields(winner),
                "failure": failure,
                "reliable": bool(resource) and not plan.doubts,
                "doubts": plan.doubts,
                "wait_p99_s": plan.wait_p99_s,
                "resource": resource,
                "candidates": [_candidate_fields(candidate) for candidate in plan.ranking],
                "cpu_tiers": [t._asdict() | {"size": _size(t.tokens, base)} for t in tiers],
                "warnings": warnings,
            }
        )
    elif resource:
        heading = f"Simulated on {base.profile.name}, for {objectives_text(objectives)}."
        comments = "\n\n".join(
            [heading, *_findings(plan), *_tier_findings(tiers, base)]
        ).splitlines()
        print("\n".join(f"# {line}".rstrip() for line in comments))
        print(yaml.safe_dump(resource, sort_keys=False), end="")
    if failure:
        print(f"epd-lab plan: {failure}", file=sys.stderr)
    return 1 if failure else 0


def _progress(text: str) -> None:
    print(text, file=sys.stderr)


def _sizes(args: argparse.Namespace, base: Setup) -> list[int]:
    if args.gpus > MAX_GPUS:
        raise InputError(f"--gpus is limited to {MAX_GPUS}")
    known = sorted(base.profile.predictors)
    wanted = args.tensor_parallel or known
    sizes = [size for size in wanted if size <= args.gpus]
    if not sizes or not set(wanted) <= set(known):
        raise InputError(
            f"{base.profile.name} has tensor-parallel sizes {', '.join(map(str, known))}; "
            f"the search needs one of them that fits in {args.gpus} GPUs"
        )
    return sizes


def _slots(args: argparse.Namespace, base: Setup) -> list[int]:
    """vLLM does not start with more slots than tokens in a step."""
    if args.max_num_seqs:
        options.check_slots(max(args.max_num_seqs), base)
        return list(args.max_num_seqs)
    return sorted({min(choice, base.step_tokens) for choice in SLOT_CHOICES})


def _failure(winner: Candidate, rate_rps: float | None) -> str | None:
    if not winner.goodput_rps:
        causes = "; ".join(failures(winner.run)) or "loosen them, or raise --gpus"
        return f"no layout meets the objectives, even at a very low rate; {causes}"
    if rate_rps and winner.goodput_rps < rate_rps:
        return f"the best layout carries {winner.goodput_rps:.3g} of the {rate_rps:g} requests/s"
    return None


def _resource(args: argparse.Namespace, setup: Setup) -> dict[str, Any]:
    model = args.model or setup.profile.model
    if model == "unknown":
        raise InputError(f"profile {setup.profile.name} names no model; give --model")
    router = _router(args, setup.settings)
    limits = [f"--max-num-seqs={setup.slots}", f"--max-num-batched-tokens={setup.step_tokens}"]
    # vLLM does not start if the model's full context is more than the KV pool holds.
    limits.append("--max-model-len=auto")
    if setup.profile.kv_cache_dtype == "fp8":
        limits.append("--kv-cache-dtype=fp8")
    pools = [
        {"name": str(p.role), "role": str(p.role), "replicas": p.engines, "gpus": p.tensor_parallel}
        for p in setup.pools
    ]
    spec: dict[str, Any] = {"model": {"name": model}, "engine": {"args": limits}, "pools": pools}
    if setup.cpu_cache_tokens:
        spec["kvStore"] = {"cpu": {"size": _size(setup.cpu_cache_tokens, setup)}}
    spec["slo"] = _slo(flags.objectives(args))
    resource = {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": {"name": args.name},
        "spec": {**spec, "router": router} if router else spec,
    }
    try:
        InferenceCluster.model_validate(resource)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    return resource


def _size(tokens: int, setup: Setup) -> str:
    return f"{-(-tokens * setup.profile.kv_bytes_per_token // GIB)}Gi"


def _slo(objectives: Objectives) -> dict[str, str]:
    limits_s = {
        "ttft": objectives.ttft_s,
        "ttftPer1kTokens": objectives.ttft_per_1k_s,
        "tpot": objectives.tpot_s,
        "maxStall": objectives.max_stall_s,
    }
    return {name: _latency(limit_s) for name, limit_s in limits_s.items() if limit_s}


def _latency(value_s: float) -> str:
    return f"{value_s:g}s" if value_s >= 1 else f"{value_s * 1000:g}ms"


def _router(args: argparse.Namespace, settings: Settings) -> dict[str, Any]:
    """Returns the simulated settings that differ from the router's defaults."""
    defaults = Settings()
    tuning = {
        field.alias or name: getattr(settings, name)
        for name, field in Tuning.model_fields.items()
        if getattr(settings, name, None) != getattr(defaults, name, None)
    }
    if settings.max_hold_s != defaults.max_hold_s:
        tuning["maxHold"] = _latency(settings.max_hold_s)
    fields = {
        "replicas": args.routers,
        "policy": settings.policy != Router().policy and settings.policy,
        "profile": args.profile in shipped_names() and args.profile,
        "tuning": tuning,
    }
    return {name: value for name, value in fields.items() if value}


def _candidate_fields(candidate: Candidate) -> dict[str, object]:
    return {
        "layout": candidate.setup.layout,
        "gpus": candidate.setup.gpus,
        "max_num_seqs": candidate.setup.slots,
        "cpu_cache_tokens": candidate.setup.cpu_cache_tokens,
        "goodput_rps": candidate.goodput_rps,
        "failed_at_rps": candidate.failed_rps,
    }


def _findings(plan: Plan) -> list[str]:
    rows = [
        [
            c.setup.layout,
            str(c.setup.gpus),
            str(c.setup.slots),
            f"under {c.failed_rps:.3g}" if c.goodput_rps is None else f"{c.goodput_rps:.3g}",
        ]
        for c in plan.ranking[:CANDIDATES_SHOWN]
    ]
    table = Table(["Layout", "GPUs", "max-num-seqs", "goodput, requests/s"], rows)
    trust = [f"UNRELIABLE: {doubt}." for doubt in plan.doubts]
    return [str(table), *(trust or ["The winner holds with service times wrong by 5%."])]


def _tier_findings(tiers: list[TierTrial], setup: Setup) -> list[str]:
    rows = [
        [
            _size(t.tokens, setup) if t.tokens else "none",
            f"{t.hit_rate:.0%}",
            f"{t.goodput_rps:.3g}",
        ]
        for t in tiers
    ]
    headers = ["CPU tier of a combined engine", "cache hits", "goodput, requests/s"]
    return [str(Table(headers, rows))] if len(tiers) > 1 else []


def _name(text: str) -> str:
    if not re.fullmatch(DNS_LABEL, text):
        raise argparse.ArgumentTypeError(f"{text!r} is not lower-case letters, digits and dashes")
    return text


def _counts(text: str) -> list[int]:
    return sorted({flags.positive_int(part.strip()) for part in text.split(",")})


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="epd-lab plan",
        description="Simulate layouts under a GPU budget, and print the one with the highest "
        "goodput as an InferenceCluster.",
    )
    options.add_workload_flags(parser)
    add = parser.add_argument
    add(
        "--gpus",
        "--max-gpus",
        type=flags.positive_int,
        required=True,
        help="use at most this many GPUs",
    )
    add(
        "--rate",
        type=flags.positive_float,
        metavar="RPS",
        help="exit with 1 if no layout carries this rate",
    )
    add(
        "--tensor-parallel",
        type=_counts,
        metavar="N,...",
        help="try these sizes (default: all in the profile)",
    )
    add(
        "--max-num-seqs",
        type=_counts,
        metavar="N,...",
        help="try these limits (default: 16 to 512, by doubling)",
    )
    add("--model", metavar="NAME", help="the resource's model (default: the profile's)")
    add("--name", type=_name, default="chat", help="the resource's name (default: chat)")
    options.add_engine_flags(parser)
    flags.add_json(parser)
    return parser
