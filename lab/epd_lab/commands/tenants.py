"""The flags by which `epd-lab simulate` gives its traffic to tenants, and their table."""

import argparse
from pathlib import Path
from typing import NamedTuple

import msgspec

from epd_core.objectives import Objectives
from epd_core.tenants import TenantsError, Terms, parse_tenants
from epd_lab import flags
from epd_lab.errors import InputError
from epd_lab.reports.tables import UNKNOWN, Table, percent_text, time_text
from epd_lab.runs.model import Row
from epd_lab.runs.summary import Stats, attained_share, column, stats, token_share
from epd_lab.simulation.tenants import Tenants
from epd_lab.textfile import read_text
from epd_lab.traces.model import Trace
from epd_lab.traces.options import scheduled_trace
from epd_lab.traces.schedule import Pacing, default_pacing
from epd_lab.traces.tenants import merged


class Traffic(NamedTuple):
    name: str
    # These take the place of the flags of their names.
    options: dict[str, object]


class TenantSummary(msgspec.Struct, frozen=True):
    sent: int
    completed: int
    attainment: float | None
    ttft_s: Stats | None
    cache_hit_rate: float | None
    # This is what the routers charged.
    engine_s: float | None
    pauses: int


def add_tenant_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("tenants").add_argument
    add(
        "--tenant",
        type=_traffic,
        action="append",
        metavar="NAME[,rate=RPS][,trace=FILE]",
        help="one tenant's traffic, by default as --trace and --rate say; repeat for each",
    )
    add(
        "--tenants",
        type=Path,
        metavar="FILE",
        help="the router's file, which needs no keys here (default: routers know no tenants)",
    )


def _traffic(text: str) -> Traffic:
    name, *pairs = text.split(",")
    options: dict[str, object] = {}
    for key, _, value in (pair.partition("=") for pair in pairs):
        if key not in ("rate", "trace") or key in options or not value:
            raise argparse.ArgumentTypeError(f"{text!r} is not NAME[,rate=RPS][,trace=FILE]")
        options[key] = flags.positive_float(value) if key == "rate" else Path(value)
    try:
        return Traffic(Terms(name).name, options)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{name!r}: {error}") from None


def tenant_terms(args: argparse.Namespace) -> list[Terms]:
    if not args.tenants:
        return []
    if not args.tenant:
        raise InputError("--tenants needs a --tenant for each that sends traffic")
    try:
        terms = [each.terms for each in parse_tenants(read_text(args.tenants).encode())]
    except TenantsError as error:
        raise InputError(f"--tenants {args.tenants}: {error}") from None
    if unlisted := {each.name for each in args.tenant} - {each.name for each in terms}:
        raise InputError(f"--tenants {args.tenants} does not list {min(unlisted)}")
    return terms


def tenants_trace(args: argparse.Namespace) -> tuple[Trace, Pacing]:
    traces = {}
    for number, (name, options) in enumerate(args.tenant):
        if name in traces:
            raise InputError(f"--tenant names {name} twice")
        if args.speedup and "rate" in options:
            raise InputError("--speedup does not go with a tenant's rate")
        own = argparse.Namespace(**vars(args) | options | {"seed": args.seed + number})
        traces[name] = scheduled_trace(own)[0]
    trace = merged(traces)
    return trace, Pacing(args.pacing) if args.pacing else default_pacing(trace)


def by_tenant(rows: list[Row], tenants: Tenants, goals: Objectives) -> dict[str, TenantSummary]:
    summaries = {}
    for name in sorted({row.tenant for row in rows if row.tenant}):
        own = [row for row in rows if row.tenant == name]
        done = [row for row in own if row.ok]
        summaries[name] = TenantSummary(
            sent=len(own),
            completed=len(done),
            attainment=attained_share(own, goals) if goals else None,
            ttft_s=stats(column(done, "ttft_s")),
            cache_hit_rate=token_share(done, "cached_tokens"),
            engine_s=tenants.engine_s.get(name),
            pauses=tenants.pauses[name],
        )
    return summaries


def tenants_table(summaries: dict[str, TenantSummary]) -> Table:
    headers = ["Tenant", "sent", "completed", "attainment", "TTFT p90", "cache hits"]
    rows = [
        [
            *(name, f"{own.sent:,}", f"{own.completed:,}", percent_text(own.attainment)),
            time_text(own.ttft_s.p90) if own.ttft_s else UNKNOWN,
            *(percent_text(own.cache_hit_rate), time_text(own.engine_s), f"{own.pauses:,}"),
        ]
        for name, own in summaries.items()
    ]
    return Table([*headers, "engine time", "pauses"], rows)
