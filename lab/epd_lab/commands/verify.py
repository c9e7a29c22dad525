"""`epd-lab verify`: proves a live cluster with light traffic, and says how to mend what fails."""

import argparse
import contextlib
import re
import time
from collections import Counter
from dataclasses import asdict

import httpx

from epd_lab import flags
from epd_lab.errors import InputError
from epd_lab.reports.tables import print_json
from epd_lab.verification.checks import Line, Verification
from epd_lab.verification.routers import Place, Routers, StoppedError, forwarded
from epd_lab.verification.verdicts import Status

VERSION = 1
_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?")
_ROUTER_HINT = "give --router the --admin-port (9000 by default) of a router that has engines"


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    if args.namespace and not args.cluster:
        raise InputError("--namespace goes with --cluster")
    lines = []
    with contextlib.ExitStack() as stack:
        places: dict[str, Place] = {}
        urls = args.router
        if args.cluster:
            urls, places = stack.enter_context(forwarded(args.cluster, args.namespace))
        client = stack.enter_context(httpx.Client(trust_env=False))
        try:
            routers = Routers(client, urls, time.monotonic() + args.timeout, places)
            verification = Verification(routers, args.evict)
        except StoppedError as error:
            raise InputError(f"{error}; {_ROUTER_HINT}" if args.router else str(error)) from None
        for line in verification.lines():
            lines.append(line)
            if not args.json:
                print(_text(line), flush=True)
    counts = Counter(line.verdict.status for line in lines)
    failed, warned = bool(counts[Status.FAIL]), bool(counts[Status.WARN])
    if args.json:
        checks = [{"name": name, "subject": on, **asdict(verdict)} for name, on, verdict in lines]
        print_json({"version": VERSION, "checks": checks, "failed": failed, "warned": warned})
    else:
        result = "FAILED" if failed else "PASSED (with warnings)" if warned else "PASSED"
        tally = ", ".join(f"{counts[status]} {status.lower()}" for status in Status)
        print(f"\nResult: {result}  |  {tally}")
    return int(failed)


def _text(line: Line) -> str:
    verdict = line.verdict
    first, *rest = filter(
        None, (line.subject, verdict.detail, verdict.fix and f"fix: {verdict.fix}")
    )
    return "\n       ".join([f"[{verdict.status}] {line.check:<13} {first}", *rest])


def _name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise argparse.ArgumentTypeError(f"{text!r} is no Kubernetes name")
    return text


def _url(text: str) -> str:
    return (text if "://" in text else f"http://{text}").rstrip("/")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="epd-lab verify", description=__doc__)
    where = parser.add_mutually_exclusive_group(required=True)
    cluster = "the InferenceCluster, which is reached with kubectl"
    where.add_argument("--cluster", type=_name, metavar="NAME", help=cluster)
    router = "the admin port of a router, in place of --cluster; repeat it for each"
    where.add_argument("--router", type=_url, action="append", metavar="URL", help=router)
    namespace = "the cluster's namespace (default: kubectl's)"
    parser.add_argument("--namespace", "-n", type=_name, help=namespace)
    evict = "try the CPU tier, by pushing everything out of one GPU cache in each pool"
    parser.add_argument("--evict", action="store_true", help=evict)
    limit = "start no trial after this long (default: 10m)"
    parser.add_argument(
        "--timeout", type=flags.seconds, default=600, metavar="DURATION", help=limit
    )
    flags.add_json(parser)
    return parser
