"""Reads the router's YAML files, which are short lists that people write."""

import re
from collections.abc import Mapping
from typing import TypeVar

import msgspec
import webencodings
import yaml

_MAX_DEPTH, _MAX_ITEMS = 8, 64
_STRAY = {r"^ *\t": "a tab", r"(^ *|[:-])\xa0": "a no-break space", "^```": "a Markdown fence"}
_NULL = ("", "~", "null", "Null", "NULL")
_FIELD_AT_FAULT = re.compile(r" - at `\$\.(\w+)")

_Struct = TypeVar("_Struct", bound=msgspec.Struct)


class _Loader(getattr(yaml, "CBaseLoader", yaml.BaseLoader)):  # type: ignore[misc]
    """Reads all but null as text, so that a key such as 0123, or the name `no`, stays as it is."""

    def construct_scalar(self, node: yaml.ScalarNode) -> str | None:
        return None if not node.style and node.value in _NULL else str(node.value)


class YamlError(ValueError):
    pass


def load(content: bytes, item: str) -> object:
    """`item` is what the file lists. An error never quotes the file."""
    try:
        text = webencodings.decode(content, "utf-8", errors="strict")[0]
        _check_shape(text, item)
        return yaml.load(text, _Loader)
    except UnicodeDecodeError:
        raise YamlError("it is not UTF-8 text") from None
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold a key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        why = _stray_character(text) or f"line {line} is not valid YAML: {error.problem}"
        raise YamlError(why) from None
    except yaml.YAMLError:
        raise YamlError("it holds a control character") from None


def convert(given: object, kind: type[_Struct], rules: Mapping[str, str]) -> _Struct:
    """`rules` says what each field must be, which tells a person more than its type does."""
    fields = kind.__struct_encode_fields__
    if not isinstance(given, dict):
        raise YamlError(f"it must hold `{fields[0]}:`")
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        why = str(error).replace("Object missing required", "it needs the")
        why = why.replace("Object contains", "it has the")
        if "unknown field" in why:
            why += f". The fields are {', '.join(fields)}"
        elif (at := _FIELD_AT_FAULT.search(why)) and at[1] in rules:
            why = f"`{at[1]}` must be {rules[at[1]]}"
        raise YamlError(why) from None


def _stray_character(text: str) -> str | None:
    """Names what pasted text often brings along, since the parser's own words would not."""
    for number, line in enumerate(text.splitlines(), 1):
        for pattern, what in _STRAY.items():
            if re.search(pattern, line):
                return f"line {number} has {what}, which YAML does not allow there"
    return None


def _check_shape(text: str, item: str) -> None:
    """The loader would let the last of two equal fields win, and crash on deep nesting."""
    # Each open mapping has its keys and values in turn. An open list has None.
    opened: list[list[str | None] | None] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionEndEvent):
            opened.pop()
        elif isinstance(event, yaml.NodeEvent):
            line = event.start_mark.line + 1 if event.start_mark else 1
            value = event.value if isinstance(event, yaml.ScalarEvent) else None
            if opened and (items := opened[-1]) is not None:
                if len(items) % 2 == 0 and value in items[::2]:
                    raise YamlError(f"line {line} repeats a field. Each {item} begins with `- `")
                items.append(value)
            if isinstance(event, yaml.CollectionStartEvent):
                opened.append([] if isinstance(event, yaml.MappingStartEvent) else None)
            if len(opened) > _MAX_DEPTH or any(len(each or ()) > _MAX_ITEMS for each in opened):
                raise YamlError(f"line {line} is not part of a list of {item}s")
