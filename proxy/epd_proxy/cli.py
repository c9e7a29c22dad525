"""epd-proxy: routes OpenAI-style requests to vLLM engines."""

import argparse
import asyncio
import contextlib
import ctypes
import gc
import logging
import resource
import signal
import sys
from collections import Counter
from dataclasses import fields, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import uvloop

from epd_core.flags import add_objectives, objectives, positive_seconds, seconds, whole_number
from epd_core.predictor import Predictor
from epd_core.profiles import ProfileError, find_profile
from epd_core.roles import Connector
from epd_core.tenants import POD_FORWARD_KEY_FILE
from epd_core.tuning import add_tuning_flags, tuned
from epd_proxy.app import Router
from epd_proxy.clusters.routes import parse_route_flags
from epd_proxy.config import Config
from epd_proxy.endpoint_app import EndpointRouter
from epd_proxy.engines.specs import parse_engine_flag
from epd_proxy.errors import UsageError
from epd_proxy.scheduler import POLICIES, Disaggregate, Settings
from epd_proxy.telemetry.lines import LineWriter
from epd_proxy.telemetry.logs import log_to

logger = logging.getLogger(__name__)

_DEFAULTS = Config(model="")
# These are the numbers of mallopt's parameters.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
# kube-proxy usually stops sending connections to a terminating pod well within this time.
_POD_SHUTDOWN_DELAY_S = 5.0
# Nothing replaces a static engine, so a longer wait would only look like a hang.
_STATIC_OUTAGE_S = 5.0
_WITH_ROUTES = {
    *("route", "route_file", "host", "port", "admin_port", "peers", "shutdown_delay_s"),
    *("api_key_file", "tenants", "forward_key_file", "max_connections", "max_body_memory_mib"),
    *("request_log", "log_level", "tracing_endpoint", "tracing_sample_ratio"),
}
_POD_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def main(argv: list[str] | None = None) -> int:
    diagnostics = LineWriter(sys.stderr.fileno())
    try:
        config = read_config(argv)
        log_to(diagnostics, config.log_level)
        _raise_open_file_limit()
        _tune_malloc()
        # The loop needs the interpreter's lock for each callback, also while a thread tokenizes.
        sys.setswitchinterval(0.001)
        uvloop.run(_serve(config))
    except UsageError as error:
        print(f"epd-proxy: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except Exception:
        logger.exception("router failed")
        return 1
    finally:
        diagnostics.close()
    return 0


async def _serve(config: Config) -> None:
    """The first signal drains. A second one ends the router at once."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    kind = EndpointRouter if config.routes or config.route_file else Router
    async with kind(config).running() as router, asyncio.TaskGroup() as group:
        # What exists now lives for ever. Without it, a full collection has little to scan.
        gc.freeze()
        # A batch of KV events makes a thousand short-lived lists, which must not start collections.
        gc.set_threshold(5000)
        background = group.create_task(router.watch_background_work())
        await signals.get()
        endings = [group.create_task(router.drain()), group.create_task(signals.get())]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        for task in (background, *endings):
            task.cancel()


def _raise_open_file_limit() -> None:
    """Each stream takes two descriptors, and the usual soft limit is 1024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _tune_malloc() -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        # Left alone, glibc keeps the memory of freed bodies of up to 32 MiB.
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, 16 << 20)
        # The index can then use the memory that a backlog of events had in ZeroMQ's thread.
        mallopt(_M_ARENA_MAX, 1)


def read_config(argv: list[str] | None) -> Config:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.route or arguments.route_file:
        _refuse_engine_flags(parser, arguments)
    elif not arguments.model:
        raise UsageError("--model is required, except with --route")
    if arguments.selector is not None and arguments.connector:
        raise UsageError("--connector goes with --engine: pods name their connector in a label")
    if arguments.selector == "":
        raise UsageError("--selector is empty")
    if arguments.namespace and not arguments.selector:
        raise UsageError("--namespace goes with --selector")
    if arguments.tokenizer_revision and not arguments.tokenizer:
        raise UsageError("--tokenizer-revision goes with --tokenizer")
    if arguments.tracing_sample_ratio is not None and not arguments.tracing_endpoint:
        raise UsageError("--tracing-sample-ratio goes with --tracing-endpoint")
    connector = Connector(arguments.connector or Connector.NIXL)
    engines = tuple(parse_engine_flag(text, connector) for text in arguments.engine or ())
    for name, times in Counter(engine.name for engine in engines).items():
        if times > 1:
            raise UsageError(f"--engine names {name} twice; for both sides, its role is combined")
    settings = Settings(
        policy=arguments.policy,
        disaggregate=Disaggregate(arguments.disaggregate),
        max_engine_requests=arguments.max_engine_requests,
        step_tokens=arguments.max_num_batched_tokens,
        objectives=objectives(arguments),
        predictors=_predictors(arguments.profile),
    )
    config = Config(
        model=arguments.model or "",
        routes=parse_route_flags(arguments.route) if arguments.route else (),
        engines=engines,
        namespace=_own_namespace(),
        forward_key_file=Path(POD_FORWARD_KEY_FILE) if arguments.selector else None,
        shutdown_delay_s=_POD_SHUTDOWN_DELAY_S if arguments.selector else 0.0,
        outage_timeout_s=_STATIC_OUTAGE_S
        if engines and arguments.queue_timeout_s is None
        else None,
    )
    # Each flag that was given sets the field of its name.
    given = {field.name: getattr(arguments, field.name, None) for field in fields(Config)}
    config = replace(config, **{k: v for k, v in given.items() if v not in (None, "")})
    return replace(config, scheduler=tuned(settings, arguments, config.queue_timeout_s))


def _refuse_engine_flags(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    for action in parser._actions:
        is_given = getattr(arguments, action.dest, action.default) != action.default
        if is_given and action.dest not in _WITH_ROUTES:
            flag = action.option_strings[0]
            raise UsageError(f"{flag} has no use with --route: give it to the clusters' routers")


def _predictors(name_or_path: str | None) -> tuple[Predictor, ...]:
    try:
        return tuple(find_profile(name_or_path).predictors.values()) if name_or_path else ()
    except ProfileError as error:
        raise UsageError(f"--profile: {error}") from None


def _own_namespace() -> str:
    try:
        return _POD_NAMESPACE_FILE.read_text().strip()
    except OSError:
        return _DEFAULTS.namespace


def _name(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _host(text: str) -> str:
    """An empty host, as from an unset variable, would open the admin port on every address."""
    try:
        _name(text).encode("idna")
    except UnicodeError:
        raise argparse.ArgumentTypeError(f"{text!r} is no host name or address") from None
    return text


def _address(text: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.port and parts.hostname.encode("idna"):
            return parts.hostname, parts.port
    raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT")


def _collector(text: str) -> str:
    """The text is not repeated, since it may hold a password."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(text)
        if "@" in parts.netloc:
            raise argparse.ArgumentTypeError("put its credentials in OTEL_EXPORTER_OTLP_HEADERS")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return text
    raise argparse.ArgumentTypeError("it must look like http://HOST:4318")


def _ratio(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is no number from 0 to 1")


def _add(
    group: "argparse._ActionsContainer",
    flag: str,
    kind: Any,
    text: str,
    unit: str = "",
    **more: Any,
) -> None:
    """Add a flag that sets the field of `Config` with its name and `unit`."""
    name = flag.removeprefix("--").replace("-", "_") + unit
    if (default := getattr(_DEFAULTS, name, None)) and "default:" not in text:
        text += f" (default: {default})"
    more.setdefault("metavar", {"_s": "DURATION", "_mib": "MIB"}.get(unit))
    group.add_argument(flag, dest=name, type=kind, help=text, **more)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="epd-proxy", description=__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('elasticpd')}")
    add, port = partial(_add, parser), whole_number(0, 65535)
    add("--model", _name, "the model that the engines serve", metavar="NAME")
    add("--host", _host, "the address of both ports; 0.0.0.0 and :: each mean IPv4 and IPv6")
    add("--port", port, "the port for clients")
    add("--admin-port", port, "the port of /metrics and /state", metavar="PORT")
    _add_discovery_flags(parser)
    _add_placement_flags(parser)
    add_objectives(parser)
    add_tuning_flags(parser)
    _add_serving_flags(parser)
    return parser


def _add_discovery_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("engines")
    source = group.add_mutually_exclusive_group(required=True)
    engine = (
        "a prefill, decode or combined engine; repeat for each. Append ,bootstrap=PORT if its "
        "Mooncake bootstrap port is not 8998, and ,lockstep if its ranks share experts"
    )
    _add(source, "--engine", str, engine, action="append", metavar="ROLE=URL")
    _add(source, "--selector", str, "watch the pods with these labels", metavar="LABELS")
    route = (
        "stand in front of other routers, in place of --model and --engine; repeat for each. "
        "Append ,weight=N to split a model, and ,name=NAME or ,served-name=NAME"
    )
    _add(source, "--route", str, route, action="append", metavar="MODEL=URL")
    _add(source, "--route-file", Path, "such routes in YAML, read again on change", metavar="PATH")
    _add(group, "--namespace", str, "the namespace of those pods (default: the router's own)")
    connector = "how static engines transfer KV (default: nixl)"
    _add(group, "--connector", str, connector, choices=[kind.value for kind in Connector])


def _add_placement_flags(parser: argparse.ArgumentParser) -> None:
    add, usual = partial(_add, parser.add_argument_group("placement")), _DEFAULTS.scheduler
    policy = "how an engine is chosen (default: %(default)s)"
    add("--policy", str, policy, choices=POLICIES, default=usual.policy)
    split = "when to split a request between two engines (default: %(default)s)"
    modes = [mode.value for mode in Disaggregate]
    add("--disaggregate", str, split, choices=modes, default=usual.disaggregate.value)
    add("--profile", str, "where predictions start (default: a roofline)", metavar="NAME_OR_FILE")
    peers = "admin ports of the other routers; a name may have many addresses, ours included"
    add("--peers", _address, peers, action="append", metavar="HOST:PORT")
    tokenizer = "the tokenizer for exact cache matches (default: estimate them)"
    add("--tokenizer", str, tokenizer, metavar="FILE_OR_HUB_ID")
    add("--tokenizer-revision", str, "the revision of a hub's tokenizer", metavar="REVISION")
    most = "the most requests on one engine (default: until its own queue is long)"
    add("--max-engine-requests", whole_number(1), most, metavar="N")
    step = "the engines' flag of this name, by which --max-stall is kept"
    add(
        "--max-num-batched-tokens",
        whole_number(1),
        step,
        default=Settings().step_tokens,
        metavar="N",
    )


def _add_serving_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("serving")
    add = partial(_add, group)
    add("--api-key-file", Path, "a file of one key a line, read again on change", metavar="PATH")
    tenants = "a YAML file of tenants with their keys, shares and limits, read again on change"
    add("--tenants", Path, tenants, metavar="FILE")
    forward = "the keys by which a cluster's routers know an endpoint's"
    forward += f" (default: with --selector, {POD_FORWARD_KEY_FILE}, which may be missing)"
    add("--forward-key-file", Path, forward, metavar="PATH")
    embeds = "pass on prompt_embeds and parts such as image_embeds, which can crash an engine"
    group.add_argument("--allow-embeds", action="store_true", help=embeds)
    cut = "end a stream whose engine fails with an error, and do not continue it on another"
    group.add_argument("--no-resume", dest="resume", action="store_false", help=cut)
    add("--max-connections", whole_number(1), "the most connections at work", metavar="N")
    add("--max-body-memory", whole_number(1), "the memory for all request bodies", "_mib")
    add("--max-queue", whole_number(0), "the most requests that wait", metavar="N")
    usual = f"{_DEFAULTS.queue_timeout_s:g}s, or {_STATIC_OUTAGE_S:g}s when every --engine is down"
    add("--queue-timeout", seconds, f"how long a request may wait (default: {usual})", "_s")
    add("--idle-timeout", positive_seconds, "how long an engine may be silent", "_s")
    delay = "after SIGTERM, accept until no client has come for this long"
    add("--shutdown-delay", seconds, f"{delay} (default: 5s with --selector, else 0)", "_s")
    add("--request-log", str, "append a JSON line for each request; - is stdout", metavar="PATH")
    collector = "send OpenTelemetry spans to this OTLP/HTTP receiver, as in http://collector:4318"
    add("--tracing-endpoint", _collector, collector, metavar="URL")
    ratio = "the share of requests without a traceparent that are traced"
    add("--tracing-sample-ratio", _ratio, ratio, metavar="RATIO")
    levels = ("info", "warning", "error")
    add("--log-level", str, "the least severe diagnostics on stderr", choices=levels)
