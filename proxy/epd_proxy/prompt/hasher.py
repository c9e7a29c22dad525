"""Chooses between exact hashes and the estimate, and between the event loop and a thread.

Small or mostly cached prompts are hashed on the loop. The rest go to the worker thread for their
size, which takes one at a time. A prompt is estimated if it would cost or wait too much, and while
the tokenizer loads.
"""

import asyncio
import contextlib
import itertools
import logging
import math
import time
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from msgspec import Raw

from epd_proxy.api.bodies import scalar
from epd_proxy.prompt import checking
from epd_proxy.prompt.allowance import Allowance, TooCostlyError
from epd_proxy.prompt.blocks import BLOCK_TOKENS, root_hash
from epd_proxy.prompt.chat import Json, NotTokenizableError
from epd_proxy.prompt.estimate import PROMPT_FIELDS, estimate
from epd_proxy.prompt.loading import load_in_background
from epd_proxy.prompt.model import ModelTokenizer, hash_token_ids
from epd_proxy.scheduler.prefix_index import Prompt

logger = logging.getLogger("epd_proxy.prompt")

# These come to a few milliseconds of work on the loop.
_LOOP_BYTES = 2 << 20
_LOOP_ALLOWANCE = (8192, 256, 32 << 10)
# Each worker takes prompts up to its size. One more worker only estimates the larger ones.
_WORKER_BYTES = (128 << 10, 1 << 20, 4 << 20)
_MAX_WAIT_S = 1.0
_MAX_WORK_S = 5.0
# A kind of prompt is called exact again once no engine has disagreed for this long.
_DISTRUST_S = 300.0
_READ_FIELDS = frozenset(PROMPT_FIELDS) | {
    *("add_generation_prompt", "add_special_tokens", "continue_final_message"),
    *("chat_template", "chat_template_kwargs", "documents", "reasoning", "reasoning_effort"),
    *("previous_response_id", "prompt_embeds", "truncate_prompt_tokens"),
    *("thinking", "output_config"),
}


class PromptHasher:
    def __init__(
        self,
        model: str,
        source: str | None = None,
        revision: str | None = None,
        check_interval_s: float = 60.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        # The gateway keeps a request here from the end of its body until its prompt is known.
        self.waiting: set[object] = set()
        self._status = "loading" if source else "no_tokenizer"
        self._model = model
        self._source = source
        self._revision = revision
        self._check_interval_s = check_interval_s
        self._clock = clock
        self._tokenizer: ModelTokenizer | None = None
        self._mismatched: frozenset[str] = frozenset()
        self._distrusted_until: dict[tuple[str, str], float] = {}
        self._workers = [asyncio.Lock() for _ in range(len(_WORKER_BYTES) + 1)]

    @property
    def status(self) -> str:
        is_distrusted = max(self._distrusted_until.values(), default=-math.inf) > self._clock()
        return "mismatch" if self._mismatched or is_distrusted else self._status

    def hash_now(self, path: str, fields: Mapping[str, Raw]) -> Prompt | None:
        """Return None if the work would hold up the event loop. The caller then awaits `hash`."""
        if _prompt_bytes(fields) <= _LOOP_BYTES:
            with contextlib.suppress(TooCostlyError):
                return self._hash(path, fields, Allowance(*_LOOP_ALLOWANCE))
        return None

    async def hash(
        self, path: str, fields: Mapping[str, Raw], max_wait_s: float = math.inf
    ) -> Prompt:
        size, reason = _prompt_bytes(fields), "too_costly"
        if size <= _WORKER_BYTES[-1]:
            worker = self._workers[bisect_left(_WORKER_BYTES, size)]
            work = partial(self._hash, path, fields, Allowance())
            try:
                return await _run_in_turn(worker, work, min(max_wait_s, _MAX_WAIT_S), _MAX_WORK_S)
            except (TooCostlyError, TimeoutError) as error:
                reason = "busy" if isinstance(error, TimeoutError) else reason
        work = partial(estimate, fields, self._root(fields), reason)
        return work() if size <= _LOOP_BYTES else await _run_in_turn(self._workers[-1], work)

    def confirm(self, path: str, kind: str, prompt: Prompt, engine_tokens: int | None) -> Prompt:
        """Return the prompt, which is no longer exact if its engine counted other tokens."""
        if engine_tokens in (None, prompt.tokens) or prompt.block_tokens != BLOCK_TOKENS:
            return prompt
        if not self._is_distrusted(path, kind):
            counts = {"route": path, "kind": kind, "ours": prompt.tokens, "engine": engine_tokens}
            logger.warning("engine counts other prompt tokens", extra=counts)
        if self._tokenizer:
            self._distrusted_until[path, kind] = self._clock() + _DISTRUST_S
        return replace(prompt, estimate_reason="mismatch")

    def differing_from(self, answers: dict[str, list[int]]) -> frozenset[str] | None:
        """Return the probes that an engine tokenized otherwise, or None with no tokenizer."""
        return checking.compare(self._tokenizer, answers)[1] if self._tokenizer else None

    async def run(self, engine_urls: Callable[[], Sequence[str]]) -> None:
        """Load the tokenizer, then keep checking it against the engines in turn."""
        if not self._source:
            return
        self._tokenizer = await self._load(self._source)
        self._status = "unchecked"
        failures = 0
        for turn in itertools.count():
            urls = engine_urls()
            if not urls:
                await asyncio.sleep(0.2)
            elif answers := await checking.ask_engine(urls[turn % len(urls)]):
                self._accept(*checking.compare(self._tokenizer, answers))
                failures = 0
                await asyncio.sleep(self._check_interval_s)
            else:
                failures += 1
                await asyncio.sleep(min(failures, self._check_interval_s))

    async def _load(self, source: str) -> ModelTokenizer:
        # A folder fills when the download Job ends, and looking at it troubles nobody.
        retry_s, longest_s = 2.0, 10 if source.startswith("/") else 600
        while True:
            try:
                return await load_in_background(source, self._revision)
            except Exception as error:  # The hub, the files and the template each have their own.
                if self._status != "load_failed":
                    message = "Cannot load the tokenizer %s, so cache hits are estimated: %s"
                    logger.warning(message, source, error)
                self._status = "load_failed"
            await asyncio.sleep(retry_s)
            retry_s = min(retry_s * 4, longest_s)

    def _accept(self, tokenizer: ModelTokenizer, mismatched: frozenset[str]) -> None:
        if mismatched - self._mismatched:
            logger.warning(
                "The tokenizer %s differs from the engine's for %s prompts, so their cache hits "
                "are estimated. Give the router the engine's tokenizer and chat template.",
                self._source,
                " and ".join(sorted(mismatched)),
            )
        self._tokenizer, self._mismatched, self._status = tokenizer, mismatched, "ready"

    def _is_distrusted(self, path: str, kind: str) -> bool:
        return self._distrusted_until.get((path, kind), -math.inf) > self._clock()

    def _root(self, fields: Mapping[str, Raw]) -> int:
        model = scalar(fields, "model")
        return root_hash(None if model == self._model else model, scalar(fields, "cache_salt"))

    def _hash(self, path: str, fields: Mapping[str, Raw], allowance: Allowance) -> Prompt:
        root = self._root(fields)
        try:
            return self._hash_tokens(path, fields, root, allowance)
        except TooCostlyError:
            raise
        except Exception as error:  # A body may have any shape, and a template fail in any way.
            reason = error.reason if isinstance(error, NotTokenizableError) else "unsupported"
        return estimate(fields, root, reason)

    def _hash_tokens(
        self, path: str, fields: Mapping[str, Raw], root: int, allowance: Allowance
    ) -> Prompt:
        tokenizer, kind = self._tokenizer, checking.kind_of(path, fields)
        if tokenizer is None and kind != "text":
            raise NotTokenizableError(self._status)
        # The messages stay undecoded for now, because most of a long chat need never be.
        body: Json = {
            name: raw if name == "messages" else allowance.decode(raw)
            for name, raw in fields.items()
            if name in _READ_FIELDS
        }
        if body.get("prompt_embeds") or body.get("truncate_prompt_tokens"):
            raise NotTokenizableError
        if prompt := hash_token_ids(body, root):
            return prompt
        if tokenizer is None or kind in self._mismatched:
            raise NotTokenizableError(self.status)
        prompt = tokenizer.hash_body(path, body, root, allowance)
        # These are still tokenized, so that each engine's count can be compared with ours.
        is_distrusted = self._distrusted_until and self._is_distrusted(path, kind)
        return replace(prompt, estimate_reason="mismatch") if is_distrusted else prompt


async def _run_in_turn(
    worker: asyncio.Lock,
    work: Callable[[], Prompt],
    wait_s: float | None = None,
    work_s: float | None = None,
) -> Prompt:
    """Run `work` in a thread. That cannot be stopped, so it holds the worker until it ends."""
    async with asyncio.timeout(wait_s):
        await worker.acquire()
    running = asyncio.get_running_loop().run_in_executor(None, work)
    running.add_done_callback(lambda _: worker.release())
    # An error that nobody waits for any more is not worth a log line.
    running.add_done_callback(asyncio.Future.exception)
    if not (await asyncio.wait([running], timeout=work_s))[0]:
        raise TooCostlyError
    return running.result()


def _prompt_bytes(fields: Mapping[str, Raw]) -> int:
    return sum([len(raw) for name, raw in fields.items() if name in _READ_FIELDS])
