"""`epd-lab simulate`: runs a trace on simulated engines, in virtual time."""

import argparse
from dataclasses import replace
from pathlib import Path

import msgspec

from epd_core.autoscaler import Autoscaler
from epd_lab import flags
from epd_lab.commands import tenants
from epd_lab.errors import InputError
from epd_lab.reports.tables import print_json, warn
from epd_lab.reports.text import summary_text
from epd_lab.runs.file import write_run
from epd_lab.runs.summary import summarise
from epd_lab.simulation import options
from epd_lab.simulation.run import Simulation
from epd_lab.simulation.scaling import Decision, Scaler, parse_autoscale
from epd_lab.simulation.setup import Setup
from epd_lab.simulation.tenants import Tenants
from epd_lab.textfile import check_output
from epd_lab.traces.options import add_load_flags, load_settings, load_warnings, scheduled_trace


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    setup = replace(
        options.setup(args, args.queue_timeout),
        pod_start_s=0.0 if args.autoscale is not None else args.pod_start,
        request_timeout_s=args.request_timeout,
    )
    if args.output:
        check_output(args.output, args.trace, Path(args.profile))
    terms = tenants.tenant_terms(args)
    trace, pacing = tenants.tenants_trace(args) if args.tenant else scheduled_trace(args)
    simulation = Simulation(trace, setup, pacing)
    clients = Tenants(simulation, terms) if args.tenant else None
    scaler = _scaler(args, simulation)
    run = simulation.run(flags.objectives(args), args.label)
    run.start.settings.update(load_settings(args), request_timeout=args.request_timeout)
    run.end.warnings += load_warnings(args, trace)
    scaling = {}
    if scaler:
        scaling = {"gpu_hours": simulation.cluster.gpu_seconds / 3600, "scaling": scaler.decisions}
        run.end.figures.update(scaling)
    shares = tenants.by_tenant(run.rows, clients, run.start.objectives) if clients else {}
    if args.output:
        write_run(args.output, run)
    summary = summarise(run)
    warn(summary.warnings)
    if args.json:
        print_json(msgspec.to_builtins(summary) | scaling | ({"tenants": shares} if shares else {}))
    else:
        print(summary_text(summary))
        if shares:
            print(f"\n{tenants.tenants_table(shares)}")
        if scaler:
            print(_scaling_text(scaler.decisions, simulation.cluster.gpu_seconds))
    return 0 if summary.completed else 1


def _scaler(args: argparse.Namespace, simulation: Simulation) -> Scaler | None:
    if args.autoscale is None:
        if args.max_gpus:
            raise InputError("--max-gpus needs --autoscale")
        return None
    cluster = simulation.cluster
    pools = parse_autoscale(args.autoscale, cluster.setup.pools, args.max_gpus)
    return Scaler(cluster, simulation.rows, pools, Autoscaler(), args.pod_start, args.max_gpus)


def _scaling_text(decisions: list[Decision], gpu_seconds: float) -> str:
    lines = [f"\n{gpu_seconds / 3600:.2f} GPU-hours, {len(decisions)} scaling decisions"]
    for decision in decisions:
        sizes = ",".join(f"{name}={size}" for name, size in decision.targets.items())
        lines.append(f"{decision.at_s:8.0f} s  {sizes}: {decision.reason}")
    return "\n".join(lines)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="epd-lab simulate", description="Run a trace on simulated engines, in virtual time."
    )
    add_load_flags(parser)
    options.add_layout_flags(parser)
    options.add_engine_flags(parser)
    flags.add_objectives(parser)
    tenants.add_tenant_flags(parser)
    parser.add_argument(
        "--pod-start",
        type=flags.duration,
        default=0.0,
        metavar="DURATION",
        help="engines serve only after this long; with --autoscale, those that it adds",
    )
    parser.add_argument(
        "--autoscale",
        metavar="[ROLE=]MIN:MAX,...",
        help="run the operator's autoscaler from --layout, as in 1:8 or prefill=1:6,decode=1:3",
    )
    parser.add_argument(
        "--max-gpus", type=flags.positive_int, metavar="N", help="the autoscaler's budget"
    )
    parser.add_argument(
        "--request-timeout",
        type=flags.seconds,
        default=Setup.request_timeout_s,
        metavar="DURATION",
        help="a client gives up after this long (default: %(default)g s)",
    )
    parser.add_argument(
        "--queue-timeout",
        type=flags.seconds,
        default=Setup.queue_timeout_s,
        metavar="DURATION",
        help="as the router's flag (default: %(default)g s)",
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the run file here")
    parser.add_argument("--label", default="", help="names the configuration, for `compare`")
    flags.add_json(parser)
    return parser
