"""The flags that `simulate`, `goodput` and `plan` share."""

import argparse
from dataclasses import replace

from epd_core.objectives import Objectives
from epd_core.profiles import DEFAULT_PROFILE, ProfileError, shipped_names
from epd_core.tuning import add_tuning_flags, tuned
from epd_lab import flags
from epd_lab.errors import InputError
from epd_lab.profiles import load_profile
from epd_lab.reports.tables import warn
from epd_lab.simulation.goodput import Workload
from epd_lab.simulation.setup import Setup, parse_layout
from epd_lab.traces.options import add_trace_flags, trace_from
from epd_lab.traces.schedule import Pacing
from epd_proxy.scheduler.fleet import POLICIES
from epd_proxy.scheduler.settings import Disaggregate, Settings

MAX_ROUTERS = 64


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that hold for any layout."""
    group = parser.add_argument_group("engines and routers")
    group.add_argument(
        "--profile",
        default=DEFAULT_PROFILE,
        metavar="NAME_OR_FILE",
        help=f"a file from `calibrate`, or {', '.join(shipped_names())} (default: %(default)s)",
    )
    group.add_argument(
        "--policy", choices=list(POLICIES), default=Settings().policy, help="default: %(default)s"
    )
    for flag, text in (
        ("--routers", "router replicas (default: 1)"),
        ("--max-num-batched-tokens", "tokens in one step (default: the profile's)"),
        ("--kv-block-size", "tokens in a KV block (default: from 16, as the prompts allow)"),
    ):
        group.add_argument(flag, type=flags.positive_int, metavar="N", help=text)
    group.add_argument(
        "--cpu-cache-tokens",
        type=_tokens,
        metavar="N",
        help="tokens in each engine's CPU tier (default: none, and `plan` chooses)",
    )
    group.add_argument(
        "--time-scale",
        type=flags.positive_float,
        default=1.0,
        metavar="FACTOR",
        help="engines take this many times as long as the profile says",
    )
    add_tuning_flags(parser)


def _tokens(text: str) -> int:
    return 0 if text.strip() == "0" else flags.positive_int(text)


def add_layout_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("layout")
    group.add_argument(
        "--layout",
        required=True,
        metavar="ROLE=COUNT,...",
        help="as in combined=8 or prefill=5,decode=3; decode=2:tp4 gives each engine four GPUs",
    )
    group.add_argument(
        "--disaggregate",
        choices=[str(mode) for mode in Disaggregate],
        default="auto",
        help="as the router's flag (default: auto)",
    )
    for flag, text in (
        ("--max-num-seqs", "requests that one engine runs at once (default: the profile's)"),
        ("--kv-pool-tokens", "KV capacity of one engine (default: the profile's)"),
    ):
        group.add_argument(flag, type=flags.positive_int, metavar="N", help=text)


def add_workload_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of the commands that choose the rate themselves."""
    add_trace_flags(parser)
    parser.add_argument(
        "--duration",
        type=flags.seconds,
        help="how long each rate is tried (default: the whole trace, repeated if it is short)",
    )
    parser.add_argument(
        "--pacing",
        choices=[str(pacing) for pacing in Pacing],
        help="when later turns go out (default: think times, if the trace has them)",
    )
    parser.add_argument("--seed", type=int, default=0, help="for arrivals that the trace lacks")
    flags.add_objectives(parser)


def workload(args: argparse.Namespace) -> Workload:
    trace = trace_from(args)
    warn(trace.notes)
    return Workload(trace, Pacing(args.pacing) if args.pacing else None, args.duration, args.seed)


def required_objectives(args: argparse.Namespace) -> Objectives:
    if objectives := flags.objectives(args):
        return objectives
    raise InputError("give the objectives to meet, as in --ttft 2s --ttft-per-1k 200ms --tpot 25ms")


def setup_without_pools(
    args: argparse.Namespace, queue_timeout_s: float = Setup.queue_timeout_s
) -> Setup:
    if (args.routers or 1) > MAX_ROUTERS:
        raise InputError(f"--routers is limited to {MAX_ROUTERS}")
    if not 0.001 <= args.time_scale <= 1000:
        raise InputError("--time-scale must be from 0.001 to 1000")
    profile = load_profile(args.profile)
    predictors = tuple(profile.predictors.values())
    settings = Settings(args.policy, objectives=flags.objectives(args), predictors=predictors)
    return Setup(
        profile,
        pools=(),
        settings=tuned(settings, args, queue_timeout_s),
        queue_timeout_s=queue_timeout_s,
        routers=args.routers or 1,
        max_num_batched_tokens=args.max_num_batched_tokens,
        cpu_cache_tokens=args.cpu_cache_tokens or 0,
        kv_block_size=args.kv_block_size,
        time_scale=args.time_scale,
    )


def setup(args: argparse.Namespace, queue_timeout_s: float = Setup.queue_timeout_s) -> Setup:
    base = setup_without_pools(args, queue_timeout_s)
    pools = parse_layout(args.layout, min(base.profile.predictors))
    try:
        for pool in pools:
            base.profile.predictor(pool.tensor_parallel)
    except ProfileError as error:
        raise InputError(f"--layout: {error}") from None
    check_slots(args.max_num_seqs or base.slots, base)
    return replace(
        base,
        pools=pools,
        settings=replace(base.settings, disaggregate=Disaggregate(args.disaggregate)),
        max_num_seqs=args.max_num_seqs,
        kv_pool_tokens=args.kv_pool_tokens,
    )


def check_slots(max_num_seqs: int, base: Setup) -> None:
    if max_num_seqs > base.step_tokens:
        raise InputError(
            f"--max-num-seqs {max_num_seqs} is above the {base.step_tokens:,} tokens of a step, "
            "which vLLM refuses; raise --max-num-batched-tokens"
        )
