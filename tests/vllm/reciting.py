"""A middleware that makes real vLLM recite, as the simulated engine does. It runs inside vLLM.

A small model cannot reason or call tools. So when a prompt holds RECITE«text», the sampler is made
to pick that text's tokens and then EOS. Everything after the sampler is vLLM's own.
"""

import re

from vllm.v1.engine.async_llm import AsyncLLM

DIRECTIVE = re.compile("RECITE«([^»]*)»")


def recite(tokenizer, params, prompt):
    texts = DIRECTIVE.findall(tokenizer.decode(prompt))
    if texts and params.structured_outputs is None:
        script = tokenizer.encode(texts[-1], add_special_tokens=False)
        said = max(n for n in range(len(script) + 1) if prompt[len(prompt) - n :] == script[:n])
        params.trace_decode_token_ids = [*script[said:], tokenizer.eos_token_id]


async def add_request(engine, request, *arguments, original=AsyncLLM._add_request, **options):
    # The trace is set after vLLM has read the request, which would drop its stop conditions.
    recite(engine.tokenizer, request.sampling_params, list(request.prompt_token_ids))
    return await original(engine, request, *arguments, **options)


AsyncLLM._add_request = add_request


class Middleware:
    """It passes every request on. Naming it makes vLLM import this module."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        await self.app(scope, receive, send)
