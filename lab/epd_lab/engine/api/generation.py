"""The sequences of one HTTP request, from their submission until the handler leaves."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Self

from epd_lab.engine.api.errors import ApiError
from epd_lab.engine.engine import Engine
from epd_lab.engine.sequence import EngineError, Json, Sequence
from epd_lab.engine.text.answer import Token
from epd_lab.engine.text.parsing import Delta, Parser


class Generation:
    def __init__(
        self,
        engine: Engine,
        request_id: str,
        model: str,
        sequences: list[Sequence],
        parsers: list[Parser],
        choices: int,
    ) -> None:
        self.id, self.model, self.sequences = request_id, model, sequences
        self.parsers = parsers
        self.created = int(time.time())
        self.completion_tokens = 0
        self._engine = engine
        self._peeked: tuple[Sequence, Token] | None = None
        # The first choice of each prompt: a prompt counts once, however many choices it has.
        self._firsts = sequences[::choices]

    async def __aenter__(self) -> Self:
        # The profile pays for the serving path once, and a hand-off has paid on its first leg.
        if not self.sequences[0].transfer_params.get("do_remote_prefill"):
            await asyncio.sleep(self._engine.config.predictor.request_overhead_s)
        for sequence in self.sequences:
            self._engine.submit(sequence)
        return self

    async def __aexit__(self, *_: object) -> None:
        for sequence in self.sequences:
            self._engine.abort(sequence)

    async def begun(self) -> None:
        """Waits for the engine's first output: a token, or the error of a failed pull."""
        self._peeked = await self._receive()

    async def tokens(self) -> AsyncIterator[tuple[Sequence, Token, list[Delta]]]:
        unfinished = len(self.sequences)
        while unfinished:
            sequence, token = self._peeked or await self._receive()
            self._peeked = None
            if token.finish_reason == "error":
                raise ApiError("Internal server error", 500)
            self.completion_tokens += token.finish_reason != "abort"
            unfinished -= token.finish_reason is not None
            yield sequence, token, self.parsers[sequence.index].read(token)

    async def _receive(self) -> tuple[Sequence, Token]:
        item = await self.sequences[0].output.get()
        if isinstance(item, EngineError):
            raise ApiError(str(item), 500)
        return item

    async def collect(self) -> list[list[Token]]:
        """Waits for the end, and returns each choice's tokens."""
        choices: list[list[Token]] = [[] for _ in self.sequences]
        async for sequence, token, _ in self.tokens():
            choices[sequence.index].append(token)
        return choices

    @property
    def prompt_tokens(self) -> int:
        return sum(sequence.prompt_tokens for sequence in self._firsts)

    @property
    def reasoning_tokens(self) -> int:
        return sum(parser.reasoning_tokens for parser in self.parsers)

    @property
    def cached_tokens(self) -> int:
        return sum(
            each.reused_tokens if each.remote_cached_tokens is None else each.remote_cached_tokens
            for each in self._firsts
        )

    @property
    def created_cache_tokens(self) -> int:
        first, block_size = self.sequences[0], self._engine.config.limits.block_size
        full_blocks = min(first.prompt_tokens // block_size, len(first.block_hashes))
        return max(0, full_blocks * block_size - first.reused_tokens)

    @property
    def reply_params(self) -> Json | None:
        """Returns one sequence's transfer parameters, as vLLM does. The other leases expire."""
        return self.sequences[0].reply_params

    def usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "completion_tokens": self.completion_tokens,
        }


def text_of(tokens: list[Token]) -> str:
    return "".join(token.text for token in tokens)
