"""The manual's manifests and commands are accepted, and its links lead somewhere."""

import argparse
import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from epd_core.resource import Spec
from epd_core.resource.endpoint import InferenceEndpoint
from epd_core.tenants import parse_tenants
from epd_lab import cli as lab
from epd_operator.desired.target import resolve
from epd_proxy.cli import read_config
from tests.support.clusters import manifest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SPEC_FIELDS = {field.alias or name for name, field in Spec.model_fields.items()}
CREATE = ("create", "--dry-run=server", "--output=json", "--filename=-")


def yaml_blocks(page):
    return re.findall(r"^```yaml\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def specs():
    for page in PAGES:
        for block in yaml_blocks(page):
            fragment = yaml.safe_load(block)
            if fragment.get("kind", "InferenceCluster") != "InferenceCluster":
                continue
            if "spec" in fragment or SPEC_FIELDS & fragment.keys():
                yield pytest.param(fragment.get("spec", fragment), id=page.stem)


@pytest.mark.parametrize("spec", list(specs()))
def test_each_fragment_of_a_spec_is_accepted(apiserver, spec):
    stored = apiserver.kubectl(*CREATE, stdin=json.dumps(manifest(**spec)))
    assert resolve(json.loads(stored.stdout)).pools


def test_the_endpoint_is_accepted(apiserver):
    stored = apiserver.kubectl(*CREATE, stdin=yaml_blocks(ROOT / "docs/endpoint.md")[0])
    assert InferenceEndpoint.model_validate_json(stored.stdout).spec.models


def test_the_values_for_monitoring_are_accepted(apiserver, tmp_path):
    (values := tmp_path / "values.yaml").write_text(yaml_blocks(ROOT / "docs/monitoring.md")[0])
    kinds = (
        f"--api-versions=monitoring.coreos.com/v1/{k}" for k in ("PodMonitor", "PrometheusRule")
    )
    rendered = apiserver.helm("template", ROOT / "helm/elasticpd", f"--values={values}", *kinds)
    assert "kind: PodMonitor" in rendered.stdout


def test_the_tenants_file_is_accepted():
    _, file = yaml_blocks(ROOT / "docs/tenants.md")
    assert parse_tenants(file.encode())


def commands(program):
    """These are the lines that run it, apart from those that show a choice of flags."""
    for page in PAGES:
        text = page.read_text().replace("\\\n", "")
        for line in re.findall(
            rf"^(?:    |\$ )?{program} ([^[\n]*?)(?: > .*)?$", text, re.MULTILINE
        ):
            yield pytest.param(shlex.split(line, comments=True), id=page.stem)


@pytest.mark.parametrize("argv", list(commands("epd-proxy")))
def test_each_command_of_the_router_is_accepted(argv):
    assert read_config(argv)


@pytest.mark.parametrize("argv", [c for c in commands("epd-lab") if c.values[0][0] != "engine"])
def test_each_command_of_the_lab_has_flags_that_exist(argv, monkeypatch):
    def parse_and_stop(parser, args):
        assert not parser.parse_known_args(args)[1]
        raise SystemExit("parsed")

    for method in ("parse_args", "parse_intermixed_args"):
        monkeypatch.setattr(argparse.ArgumentParser, method, parse_and_stop)
    with pytest.raises(SystemExit, match="parsed"):
        lab.main(argv)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
