"""A model's chat template, rendered as `transformers` renders it for vLLM."""

import json
from collections.abc import Mapping
from copy import deepcopy
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from epd_proxy.prompt import chat
from epd_proxy.prompt.chat import Json, NotTokenizableError

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_POSITIONS = frozenset({"first", "last", "index", "index0"})
# transformers appends this to a message that is to be continued, and cuts the text there.
_CONTINUE_TAG = "CONTINUE_FINAL_MESSAGE_TAG "


class ChatTemplate:
    """A model may have a second template, `tool_use`, for requests that have tools."""

    def __init__(
        self, source: str, special_tokens: Mapping[str, str], tool_use: "ChatTemplate | None" = None
    ) -> None:
        self._tool_use = tool_use
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            special_tokens, raise_exception=_raise_exception, strftime_now=_strftime_now
        )
        self._template = environment.from_string(source)
        # Each rendering copies the globals, and Jinja's ChainMap makes that half of a short one.
        self._template.globals = dict(self._template.globals)
        self._knows_developer_role = '"developer"' in source or "'developer'" in source
        # This is a first guess. The check against the engine tries the other form too.
        self.loops_over_content = _loops_over_content(environment.parse(source))
        self.merges_system: bool = _refuses_later_system(source) or bool(
            tool_use and tool_use.merges_system
        )

    def render(self, request: Json, content_as_parts: bool) -> str:
        if request.get("chat_template"):  # Never run a template that a client sent.
            raise NotTokenizableError
        if self._tool_use and request.get("tools") is not None:
            return self._tool_use.render(request, content_as_parts)
        messages = chat.conversation(request["messages"], content_as_parts)
        if not self._knows_developer_role:
            messages = chat.without_developer_role(messages)
        if not request.get("continue_final_message"):
            return self._template.render(_variables(request), messages=messages)
        final = deepcopy(messages[-1])
        holder, key = (final["content"][-1], "text") if content_as_parts else (final, "content")
        holder[key] += _CONTINUE_TAG
        text = self._template.render(_variables(request), messages=[*messages[:-1], final])
        end = text.rindex(_CONTINUE_TAG.strip())
        return text[:end] if text.startswith(_CONTINUE_TAG, end) else text[:end].rstrip()


def _variables(request: Json) -> Json:
    """The request's own fields win over its `chat_template_kwargs`, and null means unset."""
    given, tools = request.get("chat_template_kwargs") or {}, request.get("tools")
    variables = {
        "documents": None,
        "tools": None if tools is None else [chat.tool(tool) for tool in tools],
        **{name: value for name, value in given.items() if value not in (None, "auto")},
        "add_generation_prompt": request.get("add_generation_prompt", True),
    }
    if (documents := request.get("documents")) is not None:
        variables["documents"] = documents
    if effort := request.get("reasoning_effort"):
        variables["reasoning_effort"] = effort
        if "enable_thinking" not in given:
            variables["enable_thinking"] = effort != "none"
    return variables


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # `message.role` and `loop.first` are most of a template's work, and need no check.
        kind = type(obj)
        if kind is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        if kind is LoopContext and attribute in _LOOP_POSITIONS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training, and changes nothing in it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuses_later_system(source: str) -> bool:
    """vLLM tries this with none of the template's usual variables, so their lack counts too."""
    bare = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols]
    )
    turns = [{"role": role, "content": "t"} for role in ("system", "user") * 2]
    try:
        bare.from_string(source).render(messages=turns, add_generation_prompt=False)
    except Exception:  # A template may fail in any way.
        return True
    return False


def _loops_over_content(root: nodes.Template) -> bool:
    return any(_is_content(loop.iter) for loop in root.find_all(nodes.For))


def _is_content(node: nodes.Node | None) -> bool:
    match node:
        case nodes.Name(name="content") | nodes.Getattr(attr="content"):
            return True
        case nodes.Getitem(arg=nodes.Const(value="content")):
            return True
        case nodes.Filter() | nodes.Getitem(arg=nodes.Slice()):
            return _is_content(node.node)
    return False


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
