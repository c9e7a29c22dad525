"""Two combined engines take either side of a hand-off, with no restart."""

import pytest

from tests.contract.stack import client_for, eventually, router_for, running_engines
from tests.contract.traffic import ROUTES, body_for, story, text_of

pytestmark = pytest.mark.slow

COMPLETIONS = ROUTES[0]


def pulled_tokens(engine):
    return engine.metric("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")


def hand_off(sender, receiver, connector, tokenizer):
    """Through a router that gives them these sides. The answer must be that of one engine."""
    sides = {"prefill": sender, "decode": receiver}
    flags = f"--connector={connector}", "--disaggregate=always"
    body, before = body_for(COMPLETIONS, story(sender.port)), pulled_tokens(receiver)
    with router_for(sides, tokenizer, *flags) as router, client_for(sender.port) as direct:
        split = router.http.post(COMPLETIONS, json=body)
        assert (split.headers["x-epd-placement"], split.headers["x-epd-attempts"]) == ("split", "1")
        assert text_of(COMPLETIONS, split) == text_of(
            COMPLETIONS, direct.post(COMPLETIONS, json=body)
        )
    eventually(lambda: pulled_tokens(receiver) > before + 30, "the pull is counted")


def test_two_engines_swap_duties(connector, tokenizer):
    with running_engines(["combined"] * 2, connector, tokenizer) as (first, second):
        hand_off(first, second, connector, tokenizer)
        assert pulled_tokens(first) == 0
        hand_off(second, first, connector, tokenizer)
        eventually(
            lambda: not any(e.metric("vllm:kv_cache_usage_perc") for e in (first, second)),
            "both have freed the blocks",
        )
