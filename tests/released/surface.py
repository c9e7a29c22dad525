"""Lists the names that programs may rely on, one to a line.

At a release, `python -m tests.released.surface > tests/released/COMMIT.txt` pins them.
"""

import importlib
import json
import re
import sys
from pathlib import Path

import httpx
import yaml
from prometheus_client import generate_latest

from e2e import local
from e2e.sandbox.host import REPO, run, wait_for
from epd_core import labels
from epd_lab.cli import COMMANDS
from epd_operator.reasons import Reason


def flags():
    commands = [["epd-operator"], ["epd-proxy"], ["epd-precheck"]]
    commands += [["epd-lab", name] for name in COMMANDS]
    while commands:
        program, *words = commands.pop()
        text = run(Path(sys.executable).with_name(program), *words, "--help").stdout
        name = " ".join([program, *words])
        for nested in re.findall(r"^  \{([\w,-]+)\}", text, re.MULTILINE):
            commands += [[program, *words, word] for word in nested.split(",")]
        # An option's own line starts with it; descriptions are indented further.
        for line in re.findall(r"^  (-\S.*?)(?:  |$)", text, re.MULTILINE):
            for flag in re.findall(r"(?<![\w-])--[\w-]+", line):
                yield f"{name} {flag}"
                for choices in re.findall(r"\{([\w,-]+)\}", line):
                    yield from (f"{name} {flag}={choice}" for choice in choices.split(","))


def fields():
    definition = yaml.safe_load((REPO / "crds/inferenceclusters.yaml").read_text())["spec"]
    for version in definition["versions"]:
        yield from _schema_paths(version["name"], version["schema"]["openAPIV3Schema"])
    yield from (f"short name {name}" for name in definition["names"]["shortNames"])


def values():
    schema = json.loads((REPO / "helm/elasticpd/values.schema.json").read_text())
    return _schema_paths("values", schema)


def _schema_paths(path, schema):
    yield f"{path}: {schema.get('type', 'any')}"
    yield from (f"{path} = {choice}" for choice in schema.get("enum", ()))
    for name, child in schema.get("properties", {}).items():
        yield from _schema_paths(f"{path}.{name}", child)
    if "items" in schema:
        yield from _schema_paths(f"{path}[]", schema["items"])


def reasons():
    return (reason.value for reason in Reason)


def pod_labels():
    return (value for value in vars(labels).values() if str(value).startswith(f"{labels.GROUP}/"))


def operator_metrics():
    importlib.import_module("epd_operator.runtime.metrics")
    return _metric_names(generate_latest().decode(), "epd_operator_")


def router():
    """Reads the metrics, `/state` and the headers of a router that has made a hand-off."""
    with (
        local.Processes(Path(sys.executable).parent) as processes,
        httpx.Client(trust_env=False, timeout=60) as client,
    ):
        url, admin = local.serve(processes, 0, "--ttft=20s", "--tpot=1s")
        body = {"model": local.MODEL, "prompt": "word " * 600, "max_tokens": 4, "stream": True}
        reply = client.post(f"{url}/v1/completions", json=body)
        wait_for(lambda: "requests_total{" in client.get(f"{admin}/metrics").text, "the count")
        return [
            *(f"header {name}" for name in reply.headers if name.startswith(("x-", "server-"))),
            *_metric_names(client.get(f"{admin}/metrics").text, "epd_router_"),
            *_keys("/state", client.get(f"{admin}/state").json()),
        ]


def _metric_names(page, prefix):
    for name, kind in re.findall(rf"^# TYPE ({prefix}\w+) (\w+)", page, re.MULTILINE):
        if not name.endswith("_created"):
            yield f"{name} {kind}"


def _keys(path, value):
    yield path
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _keys(f"{path}.{key}", child)
    elif isinstance(value, list):
        for child in value:
            yield from _keys(f"{path}[]", child)


KINDS = (flags, fields, values, reasons, pod_labels, operator_metrics, router)


def lines(kind):
    return {f"{kind.__name__}\t{name}" for name in kind()}


if __name__ == "__main__":
    for each in KINDS:
        print(*sorted(lines(each)), sep="\n")
