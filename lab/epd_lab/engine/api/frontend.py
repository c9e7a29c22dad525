"""Turns a request into sequences, or refuses it as vLLM does. All the routes share it."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import cast

from aiohttp import web

from epd_lab.engine.api.bodies import Body, Conversation, Prompts, Sampling
from epd_lab.engine.api.errors import ApiError, invalid
from epd_lab.engine.api.generation import Generation
from epd_lab.engine.api.structure import constrained_text, parser_for, thinks
from epd_lab.engine.engine import Engine
from epd_lab.engine.sequence import EngineError, Sequence
from epd_lab.engine.text.answer import Answer, Stops, Token
from epd_lab.engine.text.model import Model
from epd_lab.engine.text.template import ChatTemplate
from epd_lab.engine.text.tokenizer import Tokenizer

# An answer ends after this many tokens if the request sets no limit.
NATURAL_ANSWER_TOKENS = 48
MAX_CHOICES = 16384
TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking", "tool_reference")
TRY_ELSEWHERE = "Please try again later or on a different instance."


class Frontend:
    def __init__(self, engine: Engine, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self.engine, self.config, self.tokenizer = engine, engine.config, tokenizer
        # A request is tracked by its connection, since each serves one request at a time.
        self.open_requests: set[object] = set()
        self._template = template
        self._model = Model(tokenizer)

    def model_of(self, body: Body) -> str:
        """Returns the model name that the reply carries."""
        names = self.config.served_names
        if body.model in self.config.adapters:
            return body.model
        if body.model and body.model not in names:
            message = f"The model `{body.model}` does not exist. Valid aliases: {', '.join(names)}."
            raise ApiError(message, 404, "model")
        return names[0]

    def encode_prompts(self, given: Prompts | None, add_special_tokens: bool) -> list[list[int]]:
        single = isinstance(given, str) or (given and isinstance(given[0], int))
        prompts = cast(list[str | list[int]], [given] if single else given)
        if not prompts or not all(prompts):
            message = "Either prompt or prompt_embeds must be provided and non-empty."
            raise invalid(message, "prompt")
        return [
            self.encode(each, add_special_tokens) if isinstance(each, str) else self.known(each)
            for each in prompts
        ]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            return self.tokenizer.encode(text, add_special_tokens)
        except (ValueError, TypeError) as error:
            raise ApiError(f"the prompt cannot be tokenized: {error}") from None

    def known(self, token_ids: list[int]) -> list[int]:
        size = self.tokenizer.vocab_size
        if size is not None and max(token_ids, default=0) >= size:
            raise ApiError(f"Token id {max(token_ids)} is out of vocabulary")
        return token_ids

    def encode_chat(self, chat: Conversation, add_special_tokens: bool = False) -> list[int]:
        if not chat.messages:
            raise invalid("`messages` must not be empty.", "messages")
        try:
            text = self._template.render(chat.messages, chat.tools, chat.template_variables())
        except ValueError as error:
            raise ApiError(str(error)) from None
        return self.encode(text, add_special_tokens)

    def chat_prompt(
        self, chat: Conversation, body: Sampling, wants_text: bool = False
    ) -> list[int]:
        """Token ids in `kv_transfer_params` replace the messages, unless ids cannot do."""
        ids = (body.kv_transfer_params or {}).get("prompt_token_ids")
        # The built-in tokenizer learns its words here, so the messages are encoded in any case.
        rendered = self.encode_chat(chat)
        if ids is None or wants_text or _has_media(chat):
            return rendered
        if not (
            isinstance(ids, list) and ids and all(type(i) is int and 0 <= i < 2**63 for i in ids)
        ):
            raise invalid(
                "`kv_transfer_params['prompt_token_ids']` must be a non-empty list "
                "of non-negative integers.",
                "kv_transfer_params.prompt_token_ids",
            )
        return self.known(ids)

    def generate(
        self,
        request: web.Request,
        body: Sampling,
        prompts: list[list[int]],
        id_prefix: str,
        chat: Conversation | None = None,
    ) -> Generation:
        """Raises ApiError, or returns a generation that starts when it is entered."""
        model, choices = self.model_of(body), 1 if body.n is None else body.n
        _check_sampling(body, choices)
        limits = [self._stops(body, prompt) for prompt in prompts]
        engine = self._rank_for(request)
        self._admit(engine, len(prompts) * choices)
        given_id = request.headers.get("X-Request-Id") or body.request_id
        request_id = id_prefix + (given_id or secrets.token_hex(8))
        priority = self._priority(request, body)
        output: asyncio.Queue[tuple[Sequence, Token] | EngineError] = asyncio.Queue()
        sequences: list[Sequence] = []
        flags = self.config.flags
        thinking = self._model.can_reason and thinks(flags, chat)
        for prompt, stops in zip(prompts, limits, strict=True):
            script = self._model.script(prompt, thinking, constrained_text(body, chat))
            for choice in range(choices):
                sequence = Sequence(
                    prompt_tokens=len(prompt),
                    output_tokens=stops.max_tokens,
                    priority=priority,
                    id=f"{request_id}-{len(sequences)}-{secrets.token_hex(4)}",
                    index=len(sequences),
                    output=output,
                    token_ids=list(prompt),
                    answer=Answer(self._model, prompt, script, stops, choice),
                    cache_salt=body.cache_salt,
                    adapter=model if model in self.config.adapters else None,
                    transfer_params=body.transfer_params,
                    arrived_s=time.monotonic(),
                )
                sequences.append(sequence)
        in_reasoning = thinking and not self._model.has_reasoned(prompts[0])
        parsers = [parser_for(flags, chat, in_reasoning) for _ in sequences]
        return Generation(engine, request_id, model, sequences, parsers, choices)

    def _stops(self, body: Sampling, prompt: list[int]) -> Stops:
        longest, wanted = self.config.max_model_len, body.max_tokens
        if wanted is not None and wanted > longest:
            message = f"max_tokens={wanted} cannot be greater than max_model_len={longest}."
            raise invalid(f"{message} Please request fewer output tokens.", "max_tokens", wanted)
        room = self._room_after(prompt)
        natural_end = NATURAL_ANSWER_TOKENS if wanted is None else None
        stops = Stops(
            max_tokens=room if wanted is None else min(wanted, room),
            min_tokens=body.min_tokens,
            ignore_eos=body.ignore_eos,
            eos_at=self.config.flags.sim_stop_after or natural_end,
            token_ids=body.stop_token_ids or (),
            keep_string=body.include_stop_str_in_output,
            strings=[body.stop] if isinstance(body.stop, str) else body.stop or (),
        )
        if stops.min_tokens > stops.max_tokens:
            raise ApiError(
                f"min_tokens must be less than or equal to max_tokens={stops.max_tokens}, "
                f"got {stops.min_tokens}."
            )
        if not all(stops.strings):
            raise ApiError("stop cannot contain an empty string.")
        return stops

    def _room_after(self, prompt: list[int]) -> int:
        longest = self.config.max_model_len
        if len(prompt) > longest:
            raise invalid(
                f"This model's maximum context length is {longest} tokens. However, your prompt "
                f"contains at least {longest + 1} input tokens, which exceeds this limit even "
                "without any output tokens. Please reduce the length of the input prompt.",
                "input_tokens",
                longest + 1,
            )
        if not 0 < len(prompt) < longest:
            raise ApiError(
                f"The prompt has {len(prompt)} tokens; with one output token it must fit "
                f"the maximum model length of {longest}, and it cannot be empty."
            )
        return longest - len(prompt)

    def _priority(self, request: web.Request, body: Sampling) -> int:
        if self.config.flags.scheduling_policy != "priority":
            return 0
        try:
            return int(request.headers.get("X-Vllm-Priority", body.priority))
        except ValueError:
            return body.priority

    def _rank_for(self, request: web.Request) -> Engine:
        ranks = self.engine.ranks
        try:
            asked = int(request.headers.get("X-data-parallel-rank", ""))
        except ValueError:
            return min(ranks, key=lambda rank: len(rank.live))
        if not 0 <= asked < len(ranks):
            raise ApiError(f"data_parallel_rank {asked} is out of range [0, {len(ranks)}).")
        return ranks[asked]

    def _admit(self, engine: Engine, sequences: int) -> None:
        flags, live = self.config.flags, engine.live
        if flags.max_num_queued_reqs and len(live) + sequences > flags.max_num_queued_reqs:
            self.engine.metrics.rejections["max_num_queued_reqs"].inc()
            message = "The engine is currently busy and cannot accept new requests."
            raise ApiError(f"{message} {TRY_ELSEWHERE}", 503)
        backlog = (each.prompt_tokens for each in live if not each.generated_tokens)
        if flags.max_num_queued_tokens and sum(backlog) >= flags.max_num_queued_tokens:
            self.engine.metrics.rejections["max_num_queued_tokens"].inc()
            message = "The engine has reached its prefill token backlog limit."
            raise ApiError(f"{message} {TRY_ELSEWHERE}", 503)


def _has_media(chat: Conversation) -> bool:
    lists = (m["content"] for m in chat.messages if isinstance(m.get("content"), list))
    parts = (part for content in lists for part in content if isinstance(part, dict))
    return any(part.get("type", "text") not in TEXT_PARTS for part in parts)


def _check_sampling(body: Sampling, choices: int) -> None:
    if body.stream_options is not None and not body.stream:
        raise invalid("Stream options can only be defined when `stream=True`.", "stream_options")
    ranges: dict[str, tuple[float | None, str, Callable[[float], bool]]] = {
        "max_tokens": (body.max_tokens, "at least 1", lambda value: value >= 1),
        "min_tokens": (body.min_tokens, "at least 0", lambda value: value >= 0),
        "n": (choices, f"from 1 to {MAX_CHOICES}", lambda value: 1 <= value <= MAX_CHOICES),
        "temperature": (body.temperature, "non-negative", lambda value: value >= 0),
        "top_p": (body.top_p, "in (0, 1]", lambda value: 0 < value <= 1),
    }
    for name, (value, rule, allows) in ranges.items():
        if value is not None and not allows(value):
            raise invalid(f"{name} must be {rule}, got {value}.", name, value)
    if choices > 1 and body.temperature == 0:
        raise ApiError(f"n must be 1 when using greedy sampling, got {choices}.")


FRONTEND = web.AppKey("frontend", Frontend)
