"""Reads what `--config` names: a JSON or YAML file, or JSON itself.

Numbers stay as the text that was typed, so that an unquoted `kernel_min: 5.10` is not 5.1.
"""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from epd_precheck.config import ConfigError, Layer, read_layer

_MAX_BYTES = 2**20


def load_layer(source: str) -> Layer:
    is_inline = source.lstrip().startswith("{")
    try:
        document = _parse_json(source) if is_inline else _parse_file(Path(source))
        return read_layer(document)
    except (ConfigError, RecursionError) as error:
        cause = error if isinstance(error, ConfigError) else "nested too deeply"
        raise ConfigError(f"{'--config' if is_inline else source}: {cause}") from None


def _parse_file(path: Path) -> object:
    text = _read_text(path)
    if not text.strip():
        print(f"epd-precheck: note: {path} is empty", file=sys.stderr)
        return {}
    suffix = path.suffix.lower()
    if suffix == ".json" or (suffix not in (".yaml", ".yml") and text.lstrip().startswith("{")):
        return _parse_json(text)
    return _parse_yaml(text)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(error.strerror) from None
    if len(data) > _MAX_BYTES:
        raise ConfigError("larger than 1 MiB, so not a configuration file")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is not UTF-8: save the file as UTF-8") from None


def _without_repeats(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    mapping: dict[str, object] = {}
    for key, value in pairs:
        if key in mapping:
            raise ConfigError(f"{key}: given twice")
        mapping[key] = value
    return mapping


def _place(text: str, index: int) -> str:
    """Quotes the text around a syntax error, with what cannot be seen spelled out."""
    line = text.count("\n", 0, index) + 1
    return f" at line {line}, near {text[max(0, index - 30) : index + 20]!a}"


def _parse_json(text: str) -> object:
    try:
        return json.loads(text, parse_float=str, parse_int=str, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        place = _place(text, error.pos)
        raise ConfigError(f"not valid JSON{place}: {error.msg}") from None


def _parse_yaml(text: str) -> object:
    try:
        import yaml
    except ImportError:
        raise ConfigError("YAML needs PyYAML: install it, or write the file as JSON") from None

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            if isinstance(node, yaml.MappingNode):
                _without_repeats((str(key.value), None) for key, _ in node.value)
            return super().construct_mapping(node, deep)

    def as_text(loader: Loader, node: yaml.ScalarNode) -> str:
        return loader.construct_scalar(node)

    for kind in ("int", "float", "bool", "timestamp"):
        Loader.add_constructor(f"tag:yaml.org,2002:{kind}", as_text)
    try:
        documents = [found for found in yaml.load_all(text, Loader) if found is not None]
    except yaml.MarkedYAMLError as error:
        place = _place(text, error.problem_mark.index) if error.problem_mark else ""
        raise ConfigError(f"not valid YAML{place}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"not valid YAML: {str(error).splitlines()[0]}") from None
    if len(documents) > 1:
        raise ConfigError("holds several YAML documents: give each in a --config of its own")
    return documents[0] if documents else {}
