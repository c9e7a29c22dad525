"""Says which ways of continuing a request can be right, and in which order to try them.

To *extend* is to make the delivered text part of the prompt. To *replay* is to generate the answer
again from its start. Either way, whatever the engine generates twice must come out the same.
"""

import random
from typing import NamedTuple

import msgspec
from msgspec import Raw

from epd_proxy.api import bodies
from epd_proxy.api.bodies import Fields
from epd_proxy.api.routes import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Route
from epd_proxy.resume.reasons import Cut

# These act on the output alone, or describe tokens that the router never saw. vLLM also ignores
# the ids of a prompt, with no error, beside `echo` and `return_prompt_text`.
_REPLAY_OPTIONS = {
    *("frequency_penalty", "presence_penalty", "bad_words", "repetition_detection"),
    *("thinking_token_budget", "truncate_prompt_tokens", "use_beam_search", "suffix"),
    *("echo", "return_prompt_text", "return_token_ids", "return_token_offsets"),
    *("return_weight_versions", "enable_response_messages", "previous_input_messages"),
    *("logprobs", "prompt_logprobs", "prompt_embeds", "mm_payload", "vllm_xargs"),
}
_STOP_FIELDS = ("stop", "stop_sequences")
_PLAIN = {"type": "text"}
_UNSET = (b"null", b"false", b"[]", b"{}", b'""')
# A zero turns these off. For the other options it is a value.
_OFF_AT_ZERO = ("frequency_penalty", "presence_penalty")
# A quote inside a string is escaped, so only a key or a whole value can be one of these.
_MEDIA_MARKERS = (b'"image_url"', b'"video_url"', b'"audio_url"', b'"input_audio"')
# vLLM rewrites these in ways that the chat which stands in for a request could not follow.
_TOOL_MARKERS = (
    *(b'"additional_tools"', b'"custom_tool_call"', b'"tool_search_call"'),
    *(b'"tool_addition"', b'"tool_removal"', b'"tool_reference"'),
)
# Four tokens reach back past a token that the engine had sent only a part of.
_OVERLAP_TOKENS = 4


class _Tool(msgspec.Struct):
    type: str


class Method(NamedTuple):
    # This many of the last tokens are generated again. None stands for all of them.
    overlap_tokens: int | None

    @property
    def name(self) -> str:
        return "replay" if self.overlap_tokens is None else "extend"


REPLAY = Method(None)


def needs_its_engine(fields: Fields) -> bool:
    """The earlier turns of a stored response are in one engine's memory."""
    return _is_set(fields, "previous_response_id") or _is_set(fields, "background")


def why_only_replay(route: Route, fields: Fields, is_text: bool = False) -> Cut | None:
    """`is_text` says that the prompt is known to have no media, which saves reading it."""
    if not bodies.is_usual(fields) and (cut := _why_options_need_replay(route, fields)):
        return cut
    if route is not COMPLETIONS and not is_text:
        # This quick look only decides on a seed. `continuation` reads every part.
        prompt = bytes(fields.get("messages") or fields.get("input") or b"")
        if any(prompt.find(marker) >= 0 for marker in _MEDIA_MARKERS):
            return Cut.MEDIA
        if route is not CHAT and any(prompt.find(marker) >= 0 for marker in _TOOL_MARKERS):
            return Cut.OPTIONS
        if route is RESPONSES and not _has_only_functions(fields):
            return Cut.OPTIONS
    return None


def _has_only_functions(fields: Fields) -> bool:
    try:
        tools = msgspec.json.decode(fields.get("tools", b"null"), type=list[_Tool] | None)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return False
    return all(tool.type == "function" for tool in tools or ())


def _why_options_need_replay(route: Route, fields: Fields) -> Cut | None:
    if _is_constrained(fields):
        return Cut.CONSTRAINED
    if bodies.why_unsplittable(route, fields) in ("several-choices", "prompt-list"):
        return Cut.SEVERAL_CHOICES
    # vLLM also takes 0 and "false" for false.
    if bodies.scalar(fields, "include_reasoning") not in (None, True):
        return Cut.REASONING
    if any(_is_set(fields, name) for name in _REPLAY_OPTIONS.intersection(fields)):
        return Cut.OPTIONS
    # This is how Messages spells a thinking budget.
    thinking = bodies.scalar(fields, "thinking")
    if isinstance(thinking, dict) and thinking.get("type") == "enabled":
        return Cut.OPTIONS
    if bodies.scalar(fields, "truncation") == "auto":
        return Cut.OPTIONS
    # Stop strings that are too large to read here cannot be watched for at the joint.
    if any(_is_set(fields, name) and bodies.scalar(fields, name) is None for name in _STOP_FIELDS):
        return Cut.OPTIONS
    if "logprobs" in str(bodies.scalar(fields, "include")):
        return Cut.OPTIONS
    return None


def seed_for(route: Route, fields: Fields, is_text: bool = False) -> Raw | None:
    """Returns a seed for a sampled request whose answer may have to be replayed.

    Others get none, because a seed takes a whole batch off vLLM's fastest sampler.
    """
    if route is MESSAGES or _is_repeatable(fields) or needs_its_engine(fields):
        return None
    # vLLM gives each prompt the same seed, so equal prompts would get equal samples.
    if bodies.has_list_of_prompts(route, fields):
        return None
    if _is_set(fields, "tools") or why_only_replay(route, fields, is_text):
        return Raw(b"%d" % random.getrandbits(31))
    return None


def methods(route: Route, fields: Fields, in_tool_call: bool, seed_is_ours: bool) -> list[Method]:
    if why_only_replay(route, fields):
        return [REPLAY]
    overlapping, abutting = Method(_OVERLAP_TOKENS), Method(0)
    if _is_repeatable(fields):
        # A replay takes as long as the answer has, so it is only for text that has to be the same.
        if seed_is_ours and not in_tool_call:
            return [overlapping, abutting, REPLAY]
        return [overlapping, REPLAY, abutting]
    # Sampled text seldom repeats. But with stop strings the engine holds back a number of
    # characters, so the text may end inside a token, and the whole token is worth one try.
    first = Method(1) if stop_strings(fields) else abutting
    # At the very end of the reasoning, only a token that comes again shows that the joint is sound.
    return [first, abutting, abutting, Method(1), REPLAY]


def stop_strings(fields: Fields) -> list[str]:
    stop = bodies.scalar(fields, "stop") or bodies.scalar(fields, "stop_sequences") or []
    return [each for each in (stop if isinstance(stop, list) else [stop]) if isinstance(each, str)]


def _is_repeatable(fields: Fields) -> bool:
    is_greedy = bodies.scalar(fields, "temperature") == 0 or bodies.scalar(fields, "top_k") == 1
    return is_greedy or bodies.scalar(fields, "seed") not in (None, -1)


def _is_set(fields: Fields, name: str) -> bool:
    if (raw := fields.get(name)) is None or (len(raw) <= 5 and bytes(raw) in _UNSET):
        return False
    return name not in _OFF_AT_ZERO or bodies.scalar(fields, name) != 0


def _is_constrained(fields: Fields) -> bool:
    """A grammar starts again with each request. A schema too large to read here is one too."""
    if _is_set(fields, "structured_outputs"):
        return True
    if _is_set(fields, "response_format") and bodies.scalar(fields, "response_format") != _PLAIN:
        return True
    for name in ("text", "output_config"):
        if _is_set(fields, name):
            config = bodies.scalar(fields, name)
            if not isinstance(config, dict) or config.get("format") not in (None, _PLAIN):
                return True
    choice = bodies.scalar(fields, "tool_choice")
    kind = choice.get("type") if isinstance(choice, dict) else choice
    return _is_set(fields, "tool_choice") and kind not in ("auto", "none")
