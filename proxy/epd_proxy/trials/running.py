"""Serves `POST /trial`. One trial runs at a time, so that the admin port cannot be used as load."""

import asyncio
import re
import time
from collections.abc import Collection
from dataclasses import dataclass

import msgspec
import xxhash
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from epd_core.roles import Connector
from epd_core.trials import (
    Counters,
    Failure,
    Generate,
    Generated,
    Resume,
    Resumed,
    Tokenize,
    Tokenized,
    Trial,
)
from epd_proxy.api import bodies, events
from epd_proxy.api.routes import COMPLETIONS, TOKENIZE
from epd_proxy.config import Config
from epd_proxy.edge.limits import RETRY_SOON
from epd_proxy.engines.endpoint import Endpoint
from epd_proxy.errors import HttpError
from epd_proxy.prompt import PromptHasher, checking
from epd_proxy.scheduler import Fleet
from epd_proxy.scheduler.forecast.latency import predictor_for
from epd_proxy.scheduler.prefix_index import PrefixIndex
from epd_proxy.trials import resuming
from epd_proxy.trials.calls import TrialError, blaming, post
from epd_proxy.trials.prompts import copying_prompt
from epd_proxy.upstream.failures import UpstreamError

Result = Generated | Tokenized | Resumed | Failure

_METRICS_TIMEOUT_S = 10.0
_COUNTER_LINE = re.compile(
    rb"^vllm:(?:nixl_|mooncake_|prompt_tokens_)\w+_(?:sum|count|total)\b.*", re.MULTILINE
)
_decode = msgspec.json.Decoder(Trial).decode


class _Choice(msgspec.Struct):
    text: str


class _Reply(msgspec.Struct):
    """This has what is read of a completion, and of the reply of /tokenize."""

    choices: list[_Choice] = []
    max_model_len: int | None = None


@dataclass(eq=False)
class Trials:
    _config: Config
    # This is a live view of the engines that are listed.
    _endpoints: Collection[Endpoint]
    _fleet: Fleet
    _index: PrefixIndex
    _hasher: PromptHasher
    _running: asyncio.Task[Result | HttpError] | None = None

    async def run(self, body: bytes | bytearray) -> Result:
        try:
            trial: Trial = _decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise HttpError(400, f"This is no trial that the router knows: {error}.") from None
        if self._running and not self._running.done():
            raise HttpError(429, "Another trial is running.", RETRY_SOON)
        self._running = asyncio.create_task(self._result_of(trial))
        # A trial outlives its caller, since aborting a pull of KV can crash vLLM.
        if isinstance(result := await asyncio.shield(self._running), HttpError):
            raise result
        return result

    async def close(self) -> None:
        if self._running:
            self._running.cancel()
            await asyncio.wait([self._running])

    async def _result_of(self, trial: Trial) -> Result | HttpError:
        try:
            engine = self._find(trial.engine)
            match trial:
                case Generate():
                    return await self._generate(trial, engine)
                case Tokenize():
                    return await self._tokenize(engine)
                case Resume() if self._config.resume:
                    return await resuming.resume(
                        self._config.model, self._find(trial.source), engine
                    )
            return Resumed("disabled")
        except TrialError as error:
            return error.failure
        except UpstreamError as error:
            return HttpError(503, f"The engine {error}.")
        except HttpError as error:
            return error

    def _find(self, engine_id: str) -> Endpoint:
        for endpoint in self._endpoints:
            if endpoint.id == engine_id and endpoint.spec.host and not endpoint.spec.draining:
                return endpoint
        raise HttpError(410, "The engine has restarted, is draining or has gone.")

    async def _tokenize(self, engine: Endpoint) -> Tokenized:
        reply = _read(engine, await post(engine, TOKENIZE.path, b'{"prompt":"a"}'))
        if not (answers := await checking.ask_engine(engine.spec.url)):
            raise TrialError(engine, "did not answer /tokenize")
        differing = self._hasher.differing_from(answers)
        # An engine without a tool parser refuses the third probe, and may tokenize like the rest.
        digest = xxhash.xxh3_64_hexdigest(repr([answers.get("text"), answers.get("chat")]).encode())
        return Tokenized(
            digest, reply.max_model_len, None if differing is None else sorted(differing)
        )

    async def _generate(self, trial: Generate, engine: Endpoint) -> Generated:
        body = bodies.encode(
            {
                "model": self._config.model,
                "prompt": copying_prompt(trial.seed, trial.words, trial.fork_at),
                "cache_salt": f"verify-{trial.salt}",
                "max_tokens": trial.max_tokens,
                "temperature": 0,
                # The text must not be made of special tokens, which it would hide.
                "min_tokens": trial.max_tokens,
                "ignore_eos": True,
            }
        )
        fields, result = msgspec.json.decode(body, type=bodies.Fields), Generated()
        prompt = await self._hasher.hash(COMPLETIONS.path, fields)
        if not prompt.estimate_reason:
            hits = self._index.match(prompt)
            result.predicted_cached_tokens = hits.cached_tokens.get(engine.id, 0)
            result.predicted_host_tokens = hits.host_tokens.get(engine.id, 0)
        prefill = self._find(trial.prefill) if trial.prefill else None
        if prefill:
            began_at = time.monotonic()
            body = await _prefill(prefill, engine, fields)
            result.prefill_s = time.monotonic() - began_at
        began_at = time.monotonic()
        reply = await post(engine, COMPLETIONS.path, body)
        result.duration_s = time.monotonic() - began_at
        usage = events.read_usage(reply)
        result.text = "".join(choice.text for choice in _read(engine, reply).choices)
        result.prompt_tokens, result.cached_tokens = usage.prompt_tokens or 0, usage.cached_tokens
        result.profile_s = self._profile_s(engine, result, trial.max_tokens)
        result.profile_is_named = bool(self._fleet.settings.predictors)
        result.counters = await _counters(engine, prefill)
        return result

    def _profile_s(self, engine: Endpoint, result: Generated, output_tokens: int) -> float | None:
        """Returns None if the router makes no predictions."""
        if not (self._fleet.settings.predictors or self._fleet.latency_model):
            return None
        predictor = predictor_for(engine.view, self._fleet.settings)
        tokens, cached = result.prompt_tokens, result.cached_tokens or 0
        steps_s = (output_tokens - 1) * predictor.decode_step_s(1, tokens)
        return predictor.request_overhead_s + predictor.prefill_s(tokens - cached, cached) + steps_s


async def _prefill(prefill: Endpoint, decode: Endpoint, fields: bodies.Fields) -> bytes:
    """Returns the body of the decode leg."""
    sender, receiver = prefill.view, decode.view
    # Mooncake dies on a leg that its role forbids.
    fits = sender.can_send and receiver.can_receive and sender.pairing_key == receiver.pairing_key
    if not fits or prefill is decode:
        raise HttpError(400, "The engines' roles or pairing keys do not allow this hand-off.")
    with blaming(prefill):
        handoff = await prefill.begin_handoff()
    leg = handoff.prefill_body(COMPLETIONS, fields)
    body = handoff.decode_body(fields, await post(prefill, COMPLETIONS.path, leg, handoff.headers))
    if body is None:
        raise TrialError(prefill, "returned no transfer parameters")
    return body


def _read(engine: Endpoint, reply: bytes) -> _Reply:
    try:
        return msgspec.json.decode(reply, type=_Reply)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise TrialError(engine, "sent a reply that cannot be read") from None


async def _counters(engine: Endpoint, prefill: Endpoint | None) -> Counters:
    page, connector = await _metrics(engine), engine.spec.connector
    # NIXL counts a transfer on the engine that reads, and Mooncake on the one that writes.
    moved = await _metrics(prefill) if prefill and connector is Connector.MOONCAKE else page

    def total(samples: list[Sample], name: str, source: str | None = None) -> float | None:
        named = (sample for sample in samples if sample.name == f"vllm:{name}")
        values = [sample.value for sample in named if sample.labels.get("source") == source]
        return sum(values) if values else None

    return Counters(
        transfers=total(moved, f"{connector}_bytes_transferred_count") or 0,
        transfer_bytes=total(moved, f"{connector}_bytes_transferred_sum") or 0,
        transfer_s=total(moved, f"{connector}_xfer_time_seconds_sum") or 0,
        failed_transfers=total(moved, f"{connector}_num_failed_transfers_total") or 0,
        pulled_tokens=total(page, "prompt_tokens_by_source_total", "external_kv_transfer"),
        host_tokens=total(page, "prompt_tokens_cached_by_source_total", "host"),
    )


async def _metrics(engine: Endpoint) -> list[Sample]:
    with blaming(engine):
        page = (await engine.pool.call("/metrics", _METRICS_TIMEOUT_S)).body
    # The parser would hold up the streams for 16 ms with a whole page.
    wanted = b"\n".join(_COUNTER_LINE.findall(page)).decode(errors="replace")
    try:
        return [
            each for family in text_string_to_metric_families(wanted) for each in family.samples
        ]
    except ValueError:
        return []
