"""Writes the files that derive from the resources' models. Run from the repository's root."""

import json
from collections.abc import Iterator
from pathlib import Path

import yaml

from epd_operator.crd import KINDS, Kind, custom_resource_definition, resource_schema
from epd_operator.manifest import Manifest

NOTICE = "Generated from core/epd_core/resource by `make generate`. Do not edit."
REFERENCE_OPENING = f"""\
<!-- {NOTICE} -->
# The {{name}} resource

`apiVersion: elasticpd.dev/v1alpha1`, short name `{{short}}`. `kubectl explain {{short}}.spec` \
shows the same
text. Durations are written as `90s`, `10m` or `1h30m`. {{examples}}
"""
_EXAMPLES = {
    "InferenceCluster": "[examples/](../examples) has whole\nmanifests.",
    "InferenceEndpoint": "[The guide](endpoint.md) has a whole\nmanifest.",
}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def generated_files() -> dict[str, str]:
    files = {}
    for kind in KINDS:
        definition = custom_resource_definition(kind)
        text = f"# {NOTICE}\n" + yaml.dump(definition, Dumper=_Dumper, sort_keys=False, width=100)
        for folder in ("crds", "helm/elasticpd/files"):
            files[f"{folder}/{kind.plural}.yaml"] = text
        if kind.reference:
            files[kind.reference] = _reference(kind)
    return files


def _reference(kind: Kind) -> str:
    examples = _EXAMPLES[kind.name]
    sections = [REFERENCE_OPENING.format(name=kind.name, short=kind.short_name, examples=examples)]
    for name, schema in resource_schema(kind)["properties"].items():
        header = ["| Field | Type | Default | Meaning |", "|---|---|---|---|"]
        sections.append("\n".join([f"## {name}", "", *header, *_rows(schema, ""), ""]))
    return "\n".join(sections)


def _rows(schema: Manifest, prefix: str) -> Iterator[str]:
    for name, field in schema.get("properties", {}).items():
        default = "required" if name in schema.get("required", []) else ""
        if "default" in field and "properties" not in field:
            default = f"`{json.dumps(field['default']).strip(chr(34))}`"
        yield f"| `{prefix}{name}` | {_type(field)} | {default} | {field['description']} |"
        if field["type"] == "array":
            yield from _rows(field["items"], f"{prefix}{name}[].")
        else:
            yield from _rows(field, f"{prefix}{name}.")


def _type(field: Manifest) -> str:
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if field["type"] == "array":
        return f"list of {_type(field['items'])}"
    return str(field["type"])


if __name__ == "__main__":
    for path, text in generated_files().items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)
