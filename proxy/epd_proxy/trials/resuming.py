"""Continues half of a stream on another engine, with the code that a real break would run."""

import msgspec

from epd_core.trials import Resumed
from epd_proxy.api import bodies
from epd_proxy.api.bodies import Fields
from epd_proxy.api.routes import CHAT, COMPLETIONS, Route
from epd_proxy.engines.endpoint import Endpoint
from epd_proxy.resume import continuation
from epd_proxy.resume.methods import REPLAY, Method
from epd_proxy.resume.reasons import MismatchError
from epd_proxy.resume.transcript import Joint, Transcript
from epd_proxy.trials.calls import TrialError, post, whole_stream
from epd_proxy.trials.prompts import copying_prompt

_METHODS = {"overlap": Method(4), "abut": Method(0), "replay": REPLAY}
_WORDS, _TOKENS = 60, 32


async def resume(model: str, source: Endpoint, target: Endpoint) -> Resumed:
    route, text = CHAT, copying_prompt(0, _WORDS)
    fields = _request(model, messages=[{"role": "user", "content": text}])
    try:
        stream = await whole_stream(source, route.path, bodies.encode(fields))
    except TrialError as error:
        if error.failure.status != 400:
            raise
        # A base model has no chat template.
        route, fields = COMPLETIONS, _request(model, prompt=text)
        stream = await whole_stream(source, route.path, bodies.encode(fields))
    events = stream.split(b"\n\n")
    # The last three are the closing chunk, `[DONE]` and nothing.
    delivered = b"\n\n".join(events[: min(len(events) // 2, len(events) - 3)])
    why = ""
    for name, method in _METHODS.items():
        try:
            await _continue(target, route, fields, delivered, method)
        except MismatchError as error:
            # What follows a bracket may quote the engine.
            why = str(error).partition(" (")[0]
        else:
            return Resumed(name, why)
    return Resumed("none", why)


def _request(model: str, **prompt: object) -> Fields:
    # With `ignore_eos`, the text could hide special tokens, and then not be continued from.
    greedy = {"temperature": 0, "max_tokens": _TOKENS, "min_tokens": _TOKENS, "stream": True}
    return msgspec.json.decode(bodies.encode({"model": model, **prompt, **greedy}), type=Fields)


async def _continue(
    target: Endpoint, route: Route, fields: Fields, delivered: bytes, method: Method
) -> None:
    transcript = Transcript()
    continuation.SPLICES[route.path](transcript, Joint()).read(delivered)

    async def ask(path: str, body: bytes) -> bytes:
        try:
            return await post(target, path, body)
        except TrialError as error:
            if (error.failure.status or 500) >= 500:
                raise
            raise MismatchError(f"{path} {error}") from None

    body, splice = await continuation.build_by_asking(ask, route, fields, transcript, method)
    rest = splice.feed(await whole_stream(target, route.path, bodies.encode(body)))
    if not route.ending.search(rest):
        raise MismatchError("the new answer ends early")
