"""`epd-lab diagnose`: explains slow first tokens."""

import argparse
import asyncio
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from epd_core.diagnosis import diagnose_slots
from epd_lab import flags
from epd_lab.diagnosis.evidence import DiagnosisReport, EngineSnapshot, diagnose_run
from epd_lab.diagnosis.watching import diagnose_urls
from epd_lab.errors import InputError
from epd_lab.reports.tables import UNKNOWN, Table, percent_text, print_json, time_text, warn
from epd_lab.runs.file import read_run
from epd_lab.runs.model import Run
from epd_lab.runs.summary import column

WINDOW_S = 30.0


@dataclass(frozen=True)
class Ranked:
    run: str
    label: str
    verdict: str
    required_slots: float | None
    ttft_s: float
    ttft_without_wait_s: float | None
    rank: int
    rank_without_wait: int | None


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    _check(args)
    runs = [read_run(path) for path in args.runs]
    reports = [diagnose_run(run, args.max_num_seqs) for run in runs] or [_without_runs(args)]
    ranking = _ranking(runs, reports) if len(runs) > 1 else []
    warnings = list(dict.fromkeys(text for report in reports for text in report.warnings))
    warn(warnings)
    if args.json:
        first = reports[0]
        engines = [{**asdict(e), "required_slots": e.required_slots} for e in first.engines]
        for engine in engines if first.snapshots else ():
            engine |= asdict(first.snapshots[engine["name"]])
        more = {"engines": engines, "ranking": ranking, "warnings": warnings}
        print_json({"version": 1, **asdict(first.diagnosis), **more})
        return 0
    titles = [f"{run.name}\n" for run in runs] or [""]
    parts = [title + _text(report) for title, report in zip(titles, reports, strict=True)]
    print("\n\n".join([*parts, *([_ranking_text(ranking)] if ranking else [])]))
    return 0


def _check(args: argparse.Namespace) -> None:
    figures = args.rate or args.residence
    if sum(map(bool, (args.runs, args.metrics, args.cluster, figures))) != 1:
        raise InputError(
            "give one of: run files; --cluster NAME; --metrics URL; "
            "or --rate, --residence and --max-num-seqs"
        )
    if figures and not (args.rate and args.residence and args.max_num_seqs):
        raise InputError("--rate, --residence and --max-num-seqs go together")
    if args.window and not (args.metrics or args.cluster):
        raise InputError("--window goes with --cluster or --metrics")
    if args.namespace and not args.cluster:
        raise InputError("--namespace goes with --cluster")


def _without_runs(args: argparse.Namespace) -> DiagnosisReport:
    window_s = args.window or WINDOW_S
    if args.metrics:
        return asyncio.run(diagnose_urls(args.metrics, args.max_num_seqs, window_s))
    if args.cluster:
        # The Kubernetes client takes seconds to import.
        from epd_lab.diagnosis.cluster import diagnose_cluster

        where = args.cluster, args.namespace
        return asyncio.run(diagnose_cluster(*where, args.max_num_seqs, window_s))
    return DiagnosisReport(diagnose_slots(args.rate, args.residence, args.max_num_seqs))


def _ranking(runs: list[Run], reports: list[DiagnosisReport]) -> list[Ranked]:
    ttfts_s = [fmean(column(run.rows, "ttft_s")) for run in runs]
    bare_s = [
        None if (wait_s := report.diagnosis.wait_s) is None else max(0.0, ttft_s - wait_s)
        for ttft_s, report in zip(ttfts_s, reports, strict=True)
    ]
    known_s = sorted(each for each in bare_s if each is not None)
    ranked = [
        Ranked(
            run=run.name,
            label=run.start.label,
            verdict=report.diagnosis.verdict,
            required_slots=report.diagnosis.required_slots,
            ttft_s=ttft_s,
            ttft_without_wait_s=without_s,
            rank=sorted(ttfts_s).index(ttft_s) + 1,
            rank_without_wait=None if without_s is None else known_s.index(without_s) + 1,
        )
        for run, report, ttft_s, without_s in zip(runs, reports, ttfts_s, bare_s, strict=True)
    ]
    return sorted(ranked, key=lambda each: each.rank)


def _text(report: DiagnosisReport) -> str:
    diagnosis = report.diagnosis
    parts = [f"{diagnosis.verdict}: {diagnosis.explanation}. {diagnosis.advice or ''}".rstrip()]
    if diagnosis.wait_s is not None:
        stages = [
            ["wait before first scheduling", time_text(diagnosis.wait_s)],
            ["prefill execution", time_text(diagnosis.prefill_s)],
            ["KV transfer", time_text(diagnosis.transfer_s)],
        ]
        engines = [
            [
                engine.name,
                f"{engine.arrival_rps:.3g}",
                time_text(engine.mean_residence_s),
                f"{engine.required_slots:.1f}",
                str(engine.max_num_seqs or UNKNOWN),
                percent_text(engine.kv_usage_max),
                f"{engine.preemptions:,.0f}",
            ]
            for engine in report.engines
        ]
        headers = ["requests/s", "residence", "slots needed", "max-num-seqs", "peak KV"]
        parts.append(str(Table(["Part of TTFT", "mean"], stages)))
        parts.append(str(Table(["Engine", *headers, "preemptions"], engines)))
    if report.snapshots:
        parts.append(_snapshots_text(report.snapshots))
    return "\n\n".join(parts)


def _snapshots_text(snapshots: dict[str, EngineSnapshot]) -> str:
    rows = [
        [
            name,
            each.role or UNKNOWN,
            each.duty or UNKNOWN,
            f"{each.running:.0f}",
            f"{each.waiting:.0f}",
            percent_text(each.kv_usage),
            percent_text(each.cache_hit_rate),
        ]
        for name, each in snapshots.items()
    ]
    return str(Table(["Now", "role", "duty", "running", "waiting", "KV", "cache hits"], rows))


def _ranking_text(ranking: list[Ranked]) -> str:
    rows = [
        [
            f"{each.run} ({each.label})" if each.label else each.run,
            each.verdict,
            time_text(each.ttft_s),
            str(each.rank),
            time_text(each.ttft_without_wait_s),
            str(each.rank_without_wait or UNKNOWN),
        ]
        for each in ranking
    ]
    return str(Table(["Run", "verdict", "mean TTFT", "rank", "without the wait", "rank"], rows))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="epd-lab diagnose",
        description="Explain slow first tokens, from runs, from live engines, or from a rate.",
    )
    add = parser.add_argument
    add("runs", nargs="*", type=Path, metavar="RUN", help="files from `replay` or `simulate`")
    add(
        "--max-num-seqs",
        type=flags.positive_int,
        metavar="N",
        help="each engine's limit on running requests",
    )
    flags.add_json(parser)
    add = parser.add_argument_group("live engines").add_argument
    add("--cluster", metavar="NAME", help="watch this InferenceCluster, through your kubeconfig")
    add("--namespace", "-n", help="the cluster's namespace (default: the kubeconfig's)")
    add(
        "--metrics",
        action="append",
        metavar="URL",
        help="watch this engine; repeat the flag for each",
    )
    add("--window", type=flags.seconds, help=f"how long to watch (default: {WINDOW_S:g}s)")
    add = parser.add_argument_group("slots alone, for one engine").add_argument
    add("--rate", type=flags.positive_float, metavar="RPS", help="arrivals a second")
    add(
        "--residence",
        type=flags.seconds,
        help="the time from first scheduling to the last token, as in 17.7s",
    )
    return parser
