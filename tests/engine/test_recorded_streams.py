"""Streams of reasoning, tool calls, stop strings and continuations equal those of vLLM 0.35.0.

Both engines recite the same text, so the text and the token counts are compared too. Under a
grammar the real model chose its own tokens, so there the outcome is compared.
"""

import json

import pytest

from tests.contract.stack import reciting_tokenizer
from tests.contract.traffic import ROUTES, delta_of
from tests.engine.support import PARSERS, capture, send
from tests.support.engines import events_of

pytestmark = pytest.mark.slow

RECORDED = [json.loads(line) for line in capture("streams/requests.jsonl").splitlines()]
VOLATILE = {"id", "item_id", "call_id", "signature", "created", "created_at", "system_fingerprint"}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return reciting_tokenizer(tmp_path_factory.mktemp("tokenizer"))


def steady(value):
    if isinstance(value, dict):
        return {k: type(v) if k in VOLATILE else steady(v) for k, v in value.items()}
    return [steady(each) for each in value] if isinstance(value, list) else value


def naming_event(events):
    """The first event that names the tool, apart from those that repeat the request."""
    return steady(next(e for e in events if "response" not in e and "weather" in json.dumps(e)))


@pytest.mark.parametrize("route", ROUTES)
async def test_recited_streams(start, tokenizer, route):
    flags = "--served-model-name=smol", "--block-size=32", f"--tokenizer={tokenizer}"
    engine = await start(*flags, *PARSERS)
    for case in (each for each in RECORDED if each["path"] == route):
        reply = await send(engine, route, case["request"])
        recorded = events_of(capture(f"streams/{case['name']}.sse"))
        if case["name"].endswith("grammar"):
            documents = ("".join(map(delta_of, events)) for events in (reply.events, recorded))
            assert list(map(json.loads, documents)) == [{"river": "Nile"}] * 2, case["name"]
        elif case["name"].endswith("forced-tool"):
            assert naming_event(reply.events) == naming_event(recorded), case["name"]
        else:
            assert steady(reply.events) == steady(recorded), case["name"]
