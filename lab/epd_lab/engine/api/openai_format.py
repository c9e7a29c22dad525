"""What the replies of the chat and the completions routes share."""

from dataclasses import dataclass

from epd_lab.engine.api.bodies import Sampling
from epd_lab.engine.api.generation import Generation
from epd_lab.engine.options.config import Config
from epd_lab.engine.options.parser import VLLM_VERSION
from epd_lab.engine.sequence import Json, Sequence
from epd_lab.engine.text.answer import Token

FINGERPRINT = {"system_fingerprint": f"vllm-{VLLM_VERSION}-simulated"}


@dataclass
class Format:
    generation: Generation
    body: Sampling
    config: Config
    is_chat: bool

    def __post_init__(self) -> None:
        options, forced = self.body.stream_options, self.config.flags.enable_force_include_usage
        self.final_usage = bool(forced or (options and options.include_usage))
        self.running_usage = bool(
            forced or (options and options.include_usage and options.continuous_usage_stats)
        )

    def ids(self, token_ids: list[int]) -> list[int] | None:
        return token_ids if self.body.return_token_ids else None

    def whole(self, choices: list[Json], **extra: object) -> Json:
        return {
            **self._head("chat.completion", choices),
            "service_tier": None,
            **FINGERPRINT,
            "usage": self.full_usage(),
            **extra,
            "kv_transfer_params": self.generation.reply_params,
            "ec_transfer_params": None,
            "metrics": self._timings(),
        }

    def chunk(self, choices: list[Json]) -> Json:
        return self._head("chat.completion.chunk", choices)

    def token_chunk(self, choice: Json, sequence: Sequence, token: Token) -> Json:
        chunk = self.chunk([choice])
        if self.running_usage:
            chunk["usage"] = self.generation.usage() | {
                "completion_tokens_details": self._reasoning()
            }
        if token.finish_reason and not self.final_usage:
            chunk |= FINGERPRINT
        chunk["kv_transfer_params"] = sequence.reply_params if token.finish_reason else None
        return chunk

    def usage_chunk(self) -> Json:
        usage = self.generation.usage()
        if details := self._details():
            usage["prompt_tokens_details"] = {k: v for k, v in details.items() if v is not None}
        if reasoning := self._reasoning():
            usage["completion_tokens_details"] = reasoning
        timings = self._timings()
        return (
            self.chunk([])
            | {"usage": usage}
            | FINGERPRINT
            | ({"metrics": timings} if timings else {})
        )

    def full_usage(self) -> Json:
        details = {
            "prompt_tokens_details": self._details(),
            "completion_tokens_details": self._reasoning(),
        }
        return self.generation.usage() | details

    def _reasoning(self) -> Json | None:
        counted = self.is_chat and self.config.flags.reasoning_parser
        return {"reasoning_tokens": self.generation.reasoning_tokens} if counted else None

    def _details(self) -> Json | None:
        if not self.config.flags.enable_prompt_tokens_details:
            return None
        return {
            "cached_tokens": self.generation.cached_tokens,
            "created_cache_tokens": self.generation.created_cache_tokens if self.is_chat else None,
            "multimodal_tokens": None,
        }

    def _timings(self) -> Json | None:
        sequence, *others = self.generation.sequences
        if others or not (self.config.flags.enable_per_request_metrics and sequence.first_token_s):
            return None
        gaps = sequence.generated_tokens - 1
        decode_ms = 1000 * (sequence.last_token_s - sequence.first_token_s)
        return {
            "time_to_first_token_ms": 1000 * (sequence.first_token_s - sequence.scheduled_s),
            "generation_time_ms": decode_ms,
            "queue_time_ms": 1000 * (sequence.scheduled_s - sequence.queued_s),
            "mean_itl_ms": decode_ms / gaps if gaps else None,
        }

    def _head(self, chat_object: str, choices: list[Json]) -> Json:
        return {
            "id": self.generation.id,
            "object": chat_object if self.is_chat else "text_completion",
            "created": self.generation.created,
            "model": self.generation.model,
            "choices": choices,
        }


def ending(token: Token) -> Json:
    return {
        "logprobs": None,
        "finish_reason": token.finish_reason,
        "stop_reason": token.stop_reason,
    }
