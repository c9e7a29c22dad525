"""Records vLLM's streams of reasoning, tool calls, stop strings and continuations.

`python -m tests.vllm record` runs it, and rewrites tests/fixtures/vllm/streams.
"""

import json
import tempfile
from pathlib import Path

from tests.contract.stack import PARSERS, client_for, reciting_tokenizer, running_engines
from tests.contract.traffic import PLAIN, ROUTES, body_for, tools_for
from tests.engine.support import CAPTURES

COMPLETIONS, CHAT, RESPONSES, MESSAGES = ROUTES
NAMES = dict(zip(ROUTES, ("completions", "chat", "responses", "messages"), strict=True))
THOUGHT = "<think>\nI should look.\n</think>\n\n"
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
SCHEMA = {
    "type": "object",
    "properties": {"river": {"enum": ["Nile"]}},
    "required": ["river"],
    "additionalProperties": False,
}
FORMATS = {
    CHAT: {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    },
    RESPONSES: {"text": {"format": {"type": "json_schema", "name": "x", "schema": SCHEMA}}},
    MESSAGES: {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
}
FORCED = {CHAT: "required", RESPONSES: "required", MESSAGES: {"type": "any"}}


def cases(route):
    """Yields each case's name, the text to recite, its fields, and the part said before a cut."""
    stop = "stop_sequences" if route == MESSAGES else "stop"
    yield "text", "A crab 🦀 walks.", PLAIN, None
    yield "length", "One two three four five six.", PLAIN | {"tokens": 4}, None
    yield "stop", "One two three four five six.", PLAIN | {stop: ["ee fou"]}, None
    yield "continued", "One two three four.", PLAIN, "One two"
    if route in (COMPLETIONS, CHAT):
        yield "ids", "A crab 🦀 walks.", PLAIN | {"return_token_ids": True, stop: ["never"]}, None
    if route == COMPLETIONS:
        return
    tools, call = {"tools": tools_for(route)}, CALL % "Oslo"
    yield "reasoning", f"{THOUGHT}It is dry.", {}, None
    yield "reasoning-length", f"{THOUGHT}It is dry.", {"tokens": 4}, None
    yield "continued-in-reasoning", f"{THOUGHT}It is dry.", {}, "<think>\nI should"
    yield "continued-after-reasoning", f"{THOUGHT}It is dry.", {}, f"{THOUGHT}It"
    yield "tools", f"{THOUGHT}Wait.\n{call}\n{CALL % 'Rome'}", tools, None
    yield "tool-only", call, PLAIN | tools, None
    yield "tool-length", call, PLAIN | tools | {"tokens": 18}, None
    yield "continued-in-call", call, PLAIN | tools, call.partition(' "Oslo')[0]
    yield "continued-after-call", f"{call}\n{CALL % 'Rome'}", PLAIN | tools, call
    yield "grammar", None, PLAIN | FORMATS[route], None
    yield "continued-grammar", None, PLAIN | FORMATS[route], '{"riv'
    yield "forced-tool", None, PLAIN | tools | {"tool_choice": FORCED[route], "tokens": 30}, None
    if route == CHAT:
        ids = {"return_token_ids": True}
        yield "tools-ids", f"{THOUGHT}{call}", tools | ids, None
        yield "hidden-reasoning", f"{THOUGHT}Dry.", ids | {"include_reasoning": False}, None
        yield "continued-echo", "One two three.", PLAIN | {"return_prompt_text": True}, "One"


def request_for(client, route, text, fields, said):
    prompt = f"RECITE«{text}»" if text else "Name a river."
    body = body_for(route, prompt, **{"tokens": 80, "stream": True} | fields)
    if route in (COMPLETIONS, CHAT):
        body["stream_options"] = {"include_usage": True}
    if said is None:
        return body

    def tokens(**what):
        return client.post("/tokenize", json=what).json()["tokens"]

    if route == COMPLETIONS:
        return body | {"prompt": tokens(prompt=prompt) + tokens(prompt=said)}
    chat = {"messages": [{"role": "user", "content": prompt}]}
    chat |= {"tools": tools_for(CHAT)} if "tools" in fields else {}
    ids = tokens(**chat, chat_template_kwargs=fields.get("chat_template_kwargs"))
    return body | {"kv_transfer_params": {"prompt_token_ids": ids + tokens(prompt=said)}}


def record(client, folder):
    folder.mkdir(exist_ok=True)
    requests = []
    for route in ROUTES:
        for case, *details in cases(route):
            name, body = f"{NAMES[route]}-{case}", request_for(client, route, *details)
            # The salt keeps each case's count of cached tokens apart from the others'.
            body["cache_salt"] = name
            reply = client.post(route, json=body)
            print(name, reply.status_code, flush=True)
            (folder / f"{name}.sse").write_bytes(reply.content)
            requests.append(json.dumps({"name": name, "path": route, "request": body}))
            (folder / "requests.jsonl").write_text("\n".join(requests) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = reciting_tokenizer(Path(scratch))
        with (
            running_engines(["combined"], "mooncake", tokenizer, *PARSERS) as (engine,),
            client_for(engine.port) as http,
        ):
            record(http, CAPTURES / "streams")
