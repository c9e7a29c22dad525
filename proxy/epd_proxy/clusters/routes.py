"""Reads an endpoint's routes, from `--route` or from `--route-file`."""

from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from epd_core.endpoint_state import MAX_WEIGHT, VERSION, ModelRoute
from epd_core.plain_yaml import YamlError, convert, load
from epd_proxy.engines.specs import parse_address
from epd_proxy.errors import UsageError
from epd_proxy.upstream.pool import authority

_MAX_FILE_BYTES = 1 << 20
_OPTIONS = {"weight": "weight", "name": "name", "served-name": "servedName"}
_RULES = {
    "routes": "a list, in which each route begins with `- model:`",
    "version": str(VERSION),
    "weight": f"a whole number from 0 to {MAX_WEIGHT}",
    **dict.fromkeys(("model", "url", "name", "servedName"), "text"),
}


class _File(msgspec.Struct, forbid_unknown_fields=True):
    routes: list[object]
    version: int = VERSION


def parse_route_flags(texts: Iterable[str]) -> tuple[ModelRoute, ...]:
    return _checked(map(_parse_flag, texts), "--route")


def read_route_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"--route-file {path}: {error.strerror}") from None
    if len(content) > _MAX_FILE_BYTES:
        raise UsageError(f"--route-file {path} is over {_MAX_FILE_BYTES} bytes")
    return content


def parse_route_file(path: Path, content: bytes) -> tuple[ModelRoute, ...]:
    source = f"--route-file {path}"
    try:
        parsed = convert(load(content, "route"), _File, _RULES)
    except YamlError as error:
        raise UsageError(f"{source}: {error}") from None
    if parsed.version != VERSION:
        raise UsageError(f"{source} has version {parsed.version}, and this router reads {VERSION}")
    numbered = enumerate(parsed.routes, 1)
    return _checked((_route(each, f"{source}: route {n}") for n, each in numbered), source)


def _parse_flag(text: str) -> ModelRoute:
    model, _, rest = text.partition("=")
    url, *options = rest.split(",")
    if not model or not url or "://" in model:
        raise UsageError(f"--route {text}: write MODEL=URL[,weight=N]")
    fields = {"model": model, "url": url}
    for option in options:
        name, _, value = option.partition("=")
        if name not in _OPTIONS or _OPTIONS[name] in fields:
            known = "weight=N, name=NAME and served-name=NAME"
            raise UsageError(f"--route {text}: only {known} may follow the URL, each once")
        fields[_OPTIONS[name]] = value
    return _route(fields, f"--route {text}")


def _route(given: object, source: str) -> ModelRoute:
    try:
        return convert(given, ModelRoute, _RULES)
    except YamlError as error:
        raise UsageError(f"{source}: {error}") from None


def _checked(given: Iterable[ModelRoute], source: str) -> tuple[ModelRoute, ...]:
    """Each route comes back with a name, and with its URL in one spelling."""
    routes: dict[tuple[str, str], ModelRoute] = {}
    urls: dict[str, str] = {}
    for route in given:
        address = authority(*parse_address(route.url, f"{source}: {route.model}={route.url}"))
        name, url = route.name or address, f"http://{address}"
        if urls.setdefault(name, url) != url:
            raise UsageError(f"{source}: {urls[name]} and {url} are both named {name}")
        if (route.model, url) in routes:
            raise UsageError(f"{source}: {route.model} goes to {url} twice; give it one weight")
        routes[route.model, url] = replace(route, name=name, url=url)
    if not routes:
        raise UsageError(f"{source} has no route")
    served = {route.model for route in routes.values() if route.weight}
    if idle := next((model for model, _ in routes if model not in served), None):
        raise UsageError(f"{source}: every weight of {idle} is 0, so nothing would serve it")
    return tuple(routes.values())
