"""Serves score and rerank. A pair's score is the share of its tokens that both sides have."""

from aiohttp import web

from epd_lab.engine.api.bodies import Body, Rerank, Sampling, Score, read_body
from epd_lab.engine.api.errors import ApiError
from epd_lab.engine.api.frontend import FRONTEND
from epd_lab.engine.api.generation import Generation
from epd_lab.engine.api.replies import json_reply


async def score(request: web.Request) -> web.Response:
    body = await read_body(request, Score)
    scores, generation = await _scores(request, body, body.queries, body.documents)
    data = [{"index": i, "object": "score", "score": each} for i, each in enumerate(scores)]
    reply = {"id": generation.id, "object": "list", "created": generation.created}
    usage = {**_usage(generation), "completion_tokens": 0}
    return json_reply(reply | {"model": generation.model, "data": data, "usage": usage})


async def rerank(request: web.Request) -> web.Response:
    body = await read_body(request, Rerank)
    scores, generation = await _scores(request, body, body.query, body.documents)
    documents = _as_list(body.documents)
    results = []
    for index in sorted(range(len(scores)), key=lambda i: -scores[i])[: body.top_n or None]:
        document = {"document": {"text": documents[index], "multi_modal": None}}
        shown = {} if body.return_documents is False else document
        results.append({"index": index, **shown, "relevance_score": scores[index]})
    reply = {"id": generation.id, "model": generation.model, "usage": _usage(generation)}
    return json_reply(reply | {"results": results})


async def _scores(
    request: web.Request, body: Body, queries: str | list[str], documents: str | list[str]
) -> tuple[list[float], Generation]:
    frontend = request.app[FRONTEND]
    left, right = (
        [frontend.encode(text, add_special_tokens=False) for text in _as_list(texts)]
        for texts in (queries, documents)
    )
    if not right or len(left) not in (1, len(right)):
        raise ApiError("Input lengths must be either 1:1, 1:N or N:N")
    pairs = list(zip(left * (len(right) // len(left)), right, strict=True))
    prefill_only, prompts = Sampling(model=body.model, max_tokens=1), [a + b for a, b in pairs]
    async with frontend.generate(request, prefill_only, prompts, "score-") as generation:
        await generation.collect()
    return [len({*a} & {*b}) / len({*a, *b}) for a, b in pairs], generation


def _as_list(texts: str | list[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else texts


def _usage(generation: Generation) -> dict[str, int]:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), generation.prompt_tokens)
