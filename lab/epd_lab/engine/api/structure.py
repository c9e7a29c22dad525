"""Reads from a request what shapes its answer: reasoning, tool calls and a grammar."""

from argparse import Namespace

from epd_lab.engine.api.bodies import Conversation, Sampling
from epd_lab.engine.api.errors import invalid
from epd_lab.engine.text.model import call_of, document_of
from epd_lab.engine.text.parsing import Parser

STREAMING_TOOL_PARSER = "hermes"


def thinks(flags: Namespace, chat: Conversation | None) -> bool:
    if chat is None or not flags.reasoning_parser:
        return False
    variables = (flags.default_chat_template_kwargs or {}) | chat.template_variables()
    return bool(variables.get("enable_thinking", True))


def parser_for(flags: Namespace, chat: Conversation | None, in_reasoning: bool) -> Parser:
    if chat is None:
        return Parser()
    return Parser(
        in_reasoning=in_reasoning,
        hides_reasoning=not chat.include_reasoning,
        finds_calls=bool(flags.enable_auto_tool_choice and chat.tools)
        and chat.tool_choice != "none",
        holds_calls=flags.tool_call_parser != STREAMING_TOOL_PARSER,
    )


def constrained_text(body: Sampling, chat: Conversation | None) -> str | None:
    """Returns a text that the request's grammar allows, or None if it has no grammar."""
    functions = [tool["function"] for tool in chat.tools or ()] if chat else []
    match chat.tool_choice if chat and functions else None:
        case "required":
            return call_of(functions[0])
        case {"function": {"name": name}} | {"name": name}:
            if named := [function for function in functions if function["name"] == name]:
                return call_of(named[0])
            raise invalid(
                "`tool_choice` does not match any of the specified `tools`", "tool_choice"
            )
    match body.structured_outputs or body.response_format:
        case {"json_schema": {"schema": schema}} | {"schema": schema} | {"json": dict(schema)}:
            return document_of(schema)
        case {"choice": [str(first), *_]}:
            return first
        case {"type": "json_object" | "json_schema"} | {"json_object": True}:
            return document_of({})
    return None
