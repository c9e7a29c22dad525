from pathlib import Path

import pytest

from epd_operator.crd import KINDS, resource_schema
from epd_operator.generate import generated_files
from epd_operator.reasons import Reason

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("path", "text"), generated_files().items(), ids=list(generated_files()))
def test_generated_files_match_the_models(path, text):
    assert (ROOT / path).read_text() == text, "run `make generate`"


def undescribed(schema, path):
    for name, field in schema.get("properties", {}).items():
        if not field.get("description"):
            yield f"{path}.{name}"
        yield from undescribed(field.get("items", field), f"{path}.{name}")


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_every_field_has_a_description(kind):
    assert list(undescribed(resource_schema(kind), "")) == []


def test_the_chart_s_pattern_finds_every_definition():
    found = (ROOT / "helm/elasticpd/files").glob("inference*.yaml")
    assert {path.stem for path in found} == {kind.plural for kind in KINDS}


def test_troubleshooting_explains_every_reason():
    page = (ROOT / "docs/troubleshooting.md").read_text()
    assert [reason for reason in Reason if f"`{reason}`" not in page] == []
