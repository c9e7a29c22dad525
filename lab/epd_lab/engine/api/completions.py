"""Serves /v1/completions."""

from aiohttp import web

from epd_lab.engine.api.bodies import Completion, read_body
from epd_lab.engine.api.frontend import FRONTEND
from epd_lab.engine.api.generation import text_of
from epd_lab.engine.api.openai_format import Format, ending
from epd_lab.engine.api.replies import Events, json_reply, stream
from epd_lab.engine.sequence import Json, Sequence
from epd_lab.engine.text.answer import Token


async def completions(request: web.Request) -> web.StreamResponse:
    frontend = request.app[FRONTEND]
    body = await read_body(request, Completion)
    prompts = frontend.encode_prompts(body.prompt, body.add_special_tokens)
    async with frontend.generate(request, body, prompts, "cmpl-") as generation:
        reply = Format(generation, body, frontend.config, is_chat=False)
        echoes = [
            frontend.tokenizer.decode(sequence.prompt_ids) if body.echo else ""
            for sequence in generation.sequences
        ]
        if body.stream:
            return await stream(request, _chunks(reply, echoes))
        choices = zip(generation.sequences, echoes, await generation.collect(), strict=True)
        return json_reply(reply.whole([_choice(reply, *choice) for choice in choices]))


def _choice(reply: Format, sequence: Sequence, echo: str, tokens: list[Token]) -> Json:
    return {
        "index": sequence.index,
        "text": echo + text_of(tokens),
        **ending(tokens[-1]),
        "token_ids": reply.ids([token.id for token in tokens]),
        "prompt_logprobs": None,
        "prompt_token_ids": reply.ids(sequence.prompt_ids),
        "routed_experts": None,
        "weight_versions": None,
    }


async def _chunks(reply: Format, echoes: list[str]) -> Events:
    unstarted = dict(enumerate(echoes))
    async for sequence, token, _ in reply.generation.tokens():
        echo = unstarted.pop(sequence.index, None)
        choice = {
            "index": sequence.index,
            "text": (echo or "") + token.text,
            **ending(token),
            "prompt_token_ids": None if echo is None else reply.ids(sequence.prompt_ids),
            "token_ids": reply.ids([token.id]),
            "weight_versions": None,
        }
        yield reply.token_chunk(choice, sequence, token)
    if reply.final_usage:
        yield reply.usage_chunk()
