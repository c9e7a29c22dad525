"""The routes that are forwarded. An engine's other paths can reset its cache or skip its key."""

import re
from dataclasses import dataclass, replace
from urllib.parse import unquote

import msgspec

from epd_proxy.errors import HttpError


@dataclass(frozen=True, slots=True)
class Route:
    path: str
    method: str = "POST"
    # This field caps the output. Only routes that have one generate, and can be split.
    limit_field: str | None = None
    # This matches a whole stream's last event. Generated text cannot: its newlines are escaped.
    ending: re.Pattern[bytes] = re.compile(rb"^data: ?\[DONE]", re.MULTILINE)
    # Named events carry an `event:` line, by which clients tell an error.
    named_events: bool = False
    # This many of a plain text stream's events carry no token.
    framing_events: int = 1
    # So many of them follow the last token.
    closing_events: int = 1
    # The API server answers the other routes by itself, even when the engine behind it is stuck.
    computes: bool = True

    def tokens_in(self, events: int) -> int:
        """Estimate the tokens of a stream that does not report its usage."""
        return max(1, events - self.framing_events)

    def error_event(self, error: HttpError) -> bytes:
        if not self.named_events:
            return b"data: %b\n\ndata: [DONE]\n\n" % msgspec.json.encode({"error": error.detail})
        return b"event: error\ndata: %b\n\n" % error.body


CHAT = Route("/v1/chat/completions", limit_field="max_tokens", framing_events=2)
COMPLETIONS = Route("/v1/completions", limit_field="max_tokens")
RESPONSES = Route(
    "/v1/responses",
    limit_field="max_output_tokens",
    ending=re.compile(rb'(?:"type": ?"|^event: ?)response\.(?:in)?complete', re.MULTILINE),
    named_events=True,
    framing_events=8,
    closing_events=4,
)
MESSAGES = Route(
    "/v1/messages",
    limit_field="max_tokens",
    ending=re.compile(rb'(?:"type": ?"|^event: ?)message_stop', re.MULTILINE),
    named_events=True,
    framing_events=5,
    closing_events=3,
)
EMBEDDINGS = Route("/v1/embeddings")
SCORE = Route("/score")
TOKENIZE = Route("/tokenize", computes=False)
MODELS = Route("/v1/models", method="GET", computes=False)
MODEL = replace(MODELS, path="/v1/models/{id}")
CANCEL_RESPONSE = Route("/v1/responses/{id}/cancel", computes=False)
FETCH_RESPONSE = replace(
    RESPONSES, path="/v1/responses/{id}", method="GET", limit_field=None, computes=False
)

ROUTES = {
    route.path: route
    for route in (
        *(CHAT, COMPLETIONS, RESPONSES, MESSAGES, EMBEDDINGS, SCORE),
        *map(Route, ("/v1/score", "/rerank", "/v1/rerank", "/v2/rerank")),
        *(TOKENIZE, MODELS, MODEL, FETCH_RESPONSE, CANCEL_RESPONSE),
        *(Route(path, computes=False) for path in ("/detokenize", "/v1/messages/count_tokens")),
    )
}
# A model's name may hold slashes, which some clients escape and some do not.
_PATTERNS = {
    re.compile(path.format(id="(.+)" if route is MODEL else "([^/]+)")): route
    for path, route in ROUTES.items()
    if "{id}" in path
}


def find_route(path: str) -> tuple[Route | None, str]:
    """Returns the route, and what stands for its `{id}`."""
    if route := ROUTES.get(path):
        return route, ""
    for pattern, route in _PATTERNS.items():
        if found := pattern.fullmatch(path):
            return route, unquote(found[1])
    return None, ""
