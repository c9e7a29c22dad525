"""Request bodies for each route, and ways to read the replies."""

import random

from tests.contract.stack import SERVED_NAME
from tests.support.engines import events_of

WORDS = ["river", "stone", "house", "green", "small", "under", "tree", "dog", "sky", "runs"]
ROUTES = ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"]
PLAIN = {"chat_template_kwargs": {"enable_thinking": False}}


def story(seed, words=60):
    """A prompt of about that many tokens, which shares no block with another seed's."""
    source = random.Random(str(seed))
    return f"Story {source.randrange(10**6)}: {' '.join(source.choices(WORDS, k=words))}. In short,"


def body_for(route, prompt, tokens=6, **more):
    messages = [{"role": "user", "content": prompt}]
    fields = {
        "/v1/completions": {"prompt": prompt, "max_tokens": tokens},
        "/v1/chat/completions": {"messages": messages, "max_tokens": tokens},
        "/v1/responses": {"input": prompt, "max_output_tokens": tokens},
        "/v1/messages": {"messages": messages, "max_tokens": tokens},
    }
    return {"model": SERVED_NAME, "temperature": 0, **fields[route], **more}


def tools_for(route):
    city = {"type": "object", "properties": {"city": {"type": "string"}}}
    function = {"name": "weather", "description": "Gives the weather.", "parameters": city}
    tools = {
        "/v1/chat/completions": {"type": "function", "function": function},
        "/v1/responses": {"type": "function", "strict": False, **function},
        "/v1/messages": {
            "name": "weather",
            "description": "Gives the weather.",
            "input_schema": city,
        },
    }
    return [tools[route]]


def text_of(route, response):
    assert response.status_code == 200, response.text
    if "event-stream" in response.headers["content-type"]:
        return "".join(map(delta_of, events_of(response.text)))
    reply = response.json()
    if route == "/v1/responses":
        return reply["output"][0]["content"][0]["text"]
    if route == "/v1/messages":
        return reply["content"][0]["text"]
    choice = reply["choices"][0]
    return choice["message"]["content"] if "message" in choice else choice["text"]


def delta_of(event):
    match event:
        case {"error": error}:
            raise AssertionError(f"the stream failed: {error}")
        case (
            {"choices": [{"text": text}]}
            | {"choices": [{"delta": {"content": text}}]}
            | {"type": "response.output_text.delta", "delta": text}
            | {"type": "content_block_delta", "delta": {"text": text}}
        ):
            return text
    return ""
