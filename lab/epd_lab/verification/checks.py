"""Runs the checks, one request at a time. An engine that fails the first sits out the rest."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from epd_core.roles import Role
from epd_core.router_state import RouterState
from epd_core.trials import MAX_WORDS, Generate, Generated, Resume, Resumed, Tokenize, Tokenized
from epd_lab.verification import plan, verdicts
from epd_lab.verification.plan import Engine
from epd_lab.verification.routers import EngineFailedError, EngineGoneError, Routers, StoppedError
from epd_lab.verification.verdicts import Status, Texts, Verdict

_SHORT_WORDS = 150
_ANSWER_TOKENS = 24
_TRIES = 3
# KV events leave an engine with its next step, and are soon at the router.
_EVENTS_S = 0.3
_LEAST_HOST_TOKENS = 10_000
_TOKENIZER_FIX = (
    "set router.tokenizer to the tokenizer and chat template that the engines use "
    "(docs/prefix-cache.md)"
)


class Line(NamedTuple):
    check: str
    subject: str
    verdict: Verdict


class Verification:
    def __init__(self, routers: Routers, evict: bool) -> None:
        self._routers, self._evict = routers, evict
        self._states = routers.states()
        self._host_before = self._host_tokens(self._states)
        self._engines = plan.engines_of(self._states[0].engines, routers.places)
        self._words = MAX_WORDS

    def lines(self) -> Iterator[Line]:
        try:
            yield from self._check_engines()
            if not self._engines:
                return
            yield from self._check_tokenizers()
            yield from self._check_pairs()
            for engine in plan.one_of_each_pool(self._engines):
                yield _line("cache-device", engine.name, self._device_hits, engine)
                yield _line("profile", engine.name, self._profile, engine)
                if engine.state.role != Role.PREFILL:
                    yield self._check_resume(engine)
            yield from self._check_host_tier()
        except StoppedError as error:
            fix = "run it again, with a longer --timeout if that has passed"
            yield Line("unfinished", "", Verdict(Status.FAIL, str(error), fix))

    def _generate(self, engine: Engine, words: int | None = None, **terms: Any) -> Generated:
        """Without a seed the prompt is new, and without a salt nothing of it is cached."""
        terms = {"seed": _new(), "salt": _new(), "words": words or self._words} | terms
        return self._routers.run(Generate(engine.id, **terms), Generated)

    def _check_engines(self) -> Iterator[Line]:
        listed, self._engines = [each for each in self._engines if not each.state.draining], []
        for engine in listed:
            line = _line("engine", engine.name, self._answers, engine)
            if line.verdict.status is Status.PASS:
                self._engines.append(engine)
            else:
                yield line
        detail = f"{len(self._engines)} of {len(listed)} generate text"
        if self._engines:
            yield Line("engine", "", Verdict(Status.PASS, detail))
        else:
            fix = "see kubectl describe inferencecluster; one that is at zero needs a request first"
            yield Line(
                "engine", "", Verdict(Status.FAIL, f"{detail}, so nothing else was tried", fix)
            )

    def _answers(self, engine: Engine) -> Verdict:
        if not engine.state.routable:
            # The reason may quote the engine, so it stays out of the report.
            fix = "see why_unroutable in the router's /state; if it is only loading, run this again"
            return Verdict(Status.FAIL, "the router sends it no requests", fix)
        try:
            self._generate(engine, words=20, max_tokens=4)
        except EngineFailedError as error:
            if error.status == 401:
                fix = "put the keys in router.apiKeySecret, and take --api-key off the engines"
                return Verdict(Status.WARN, "it asks for a key, so it cannot be tried", fix)
            if error.status in (404, 501):
                fix = (
                    "it must serve the router's model; one for embeddings or scores cannot be tried"
                )
                return Verdict(Status.WARN, f"it answers {error.status} to a completion", fix)
            raise
        return Verdict(Status.PASS, "")

    def _check_tokenizers(self) -> Iterator[Line]:
        results: list[tuple[Engine, Tokenized]] = []

        def ask(engine: Engine) -> Verdict:
            results.append((engine, self._routers.run(Tokenize(engine.id), Tokenized)))
            return Verdict(Status.PASS, "")

        for engine in {each.server: each for each in self._engines}.values():
            if (line := _line("tokenizer", engine.name, ask, engine)).verdict.status != Status.PASS:
                yield line
        for _, result in results:
            # A word may take two tokens.
            room = ((result.max_model_len or 4 * MAX_WORDS) - 4 * _ANSWER_TOKENS) // 2
            self._words = max(1, min(self._words, room))
        if results:
            yield Line("tokenizer", "", _tokenizers(results, self._states))

    def _check_pairs(self) -> Iterator[Line]:
        if not (pairs := plan.covering_pairs(self._engines)):
            is_needed = {each.state.role for each in self._engines} >= {Role.PREFILL, Role.DECODE}
            fix = "see PoolsCannotPair in the cluster's conditions" if is_needed else ""
            status = Status.FAIL if is_needed else Status.SKIP
            yield Line("hand-off", "", Verdict(status, "no two engines can pair", fix))
            return
        if alone := plan.unpaired(self._engines, pairs):
            names = ", ".join(engine.name for engine in alone)
            fix = "see PoolsCannotPair in the cluster's conditions, or wait for a rollout to end"
            yield Line("hand-off", names, Verdict(Status.WARN, "no engine can pair with it", fix))
        broken: set[tuple[str, str]] = set()
        for pair in pairs:
            line = _line("hand-off", _arrow(*pair), self._hands_off, *pair)
            if line.verdict.status is not Status.PASS:
                broken.add((pair[0].id, pair[1].id))
                yield line
        if sound := len(pairs) - len(broken):
            detail = f"{sound} of {len(pairs)} pairs move KV, which take in every engine that can"
            yield Line("hand-off", "", Verdict(Status.PASS, detail))
        for pair in plan.kinds_of_pair(self._engines, broken):
            yield _line("link", _arrow(*pair), self._link, *pair)
            yield _line("same-text", _arrow(*pair), self._same_text, *pair)

    def _hands_off(self, prefill: Engine, decode: Engine) -> Verdict:
        words = min(_SHORT_WORDS, self._words)
        try:
            # Mooncake counts on the sender, so only two runs of the same pair can be compared.
            before = self._generate(decode, words, prefill=prefill.id)
            after = self._generate(decode, words, prefill=prefill.id)
            why = verdicts.no_transfer(before, after)
        except EngineFailedError as error:
            why = str(error)
        if why:
            return Verdict(Status.FAIL, f"the pair is broken: {why}", verdicts.TRANSFER_FIX)
        return Verdict(Status.PASS, "")

    def _link(self, prefill: Engine, decode: Engine) -> Verdict:
        sizes = [min(_SHORT_WORDS, self._words // 8 + 1)] * verdicts.SHORT_RUNS + [
            self._words
        ] * _TRIES
        runs = [self._generate(decode, words, prefill=prefill.id) for words in sizes]
        if why := verdicts.no_transfer(*runs[-2:]):
            return Verdict(Status.FAIL, f"the pair is broken: {why}", verdicts.TRANSFER_FIX)
        return verdicts.link(runs, same_node=bool(prefill.node) and prefill.node == decode.node)

    def _same_text(self, prefill: Engine, decode: Engine) -> Verdict:
        tries: list[Texts] = []
        while len(tries) < _TRIES and not (tries and tries[-1].agreement == 1):
            terms = {"seed": _new(), "max_tokens": _ANSWER_TOKENS}
            ways = (decode, prefill.id), (prefill, None), (decode, None)
            runs = (self._generate(engine, prefill=source, **terms) for engine, source in ways)
            tries.append(Texts(*(run.text for run in runs)))
        return verdicts.same_text(tries)

    def _device_hits(self, engine: Engine) -> Verdict:
        """Events may be late, or a busy engine may evict the prompt, so a miss is tried again."""
        for attempt in range(1, _TRIES + 1):
            terms = {"seed": _new(), "salt": _new()}
            runs: list[Generated] = []
            for fork_at in (None, self._words // 2, None):
                time.sleep(_EVENTS_S * attempt if runs else 0)
                runs.append(self._generate(engine, fork_at=fork_at, **terms))
            verdict = verdicts.device_hits(runs, engine.state.kv_events)
            if verdict.status is not Status.FAIL:
                break
        return verdict

    def _profile(self, engine: Engine) -> Verdict:
        def quickest(**terms: Any) -> Generated:
            runs = (self._generate(engine, **terms) for _ in range(2))
            return min(runs, key=lambda run: run.duration_s)

        times_s: dict[str, tuple[float, float | None]] = {}
        run = quickest()
        times_s["prefill"] = run.duration_s, run.profile_s
        if engine.state.role != Role.PREFILL:
            one, many = (quickest(words=20, max_tokens=n) for n in (1, 1 + _ANSWER_TOKENS))
            step_s = max(0.0, many.duration_s - one.duration_s) / _ANSWER_TOKENS
            times_s["step"] = (
                step_s,
                ((many.profile_s or 0) - (one.profile_s or 0)) / _ANSWER_TOKENS,
            )
        return verdicts.profile(times_s, run.profile_is_named, engine.load)

    def _check_resume(self, source: Engine) -> Line:
        if not (target := plan.successor(source, self._engines)):
            return Line("resume", source.name, Verdict(Status.SKIP, "no other engine is like it"))

        def resume() -> Verdict:
            return verdicts.resumed(self._routers.run(Resume(target.id, source.id), Resumed))

        return _line("resume", _arrow(source, target), resume)

    def _check_host_tier(self) -> Iterator[Line]:
        states = self._routers.states()
        sound = {engine.id for engine in self._engines}
        now = plan.engines_of(states[0].engines, self._routers.places)
        tiered = [each for each in now if each.id in sound and each.state.host_cache_tokens]
        after = self._host_tokens(states)
        predicted, real = (b - a for a, b in zip(self._host_before, after, strict=True))
        if tiered and self._evict:
            for engine in plan.one_of_each_pool(tiered):
                yield _line("cache-host", engine.name, self._host_hits, engine)
        elif min(predicted, real) >= 0 and max(predicted, real) >= _LEAST_HOST_TOKENS:
            yield Line("cache-host", "", verdicts.host_hits(predicted, real, of_traffic=True))
        else:
            unused = "too few requests used the CPU tier meanwhile; --evict tries it"
            detail = unused if tiered else "no engine reports blocks in a CPU tier"
            yield Line("cache-host", "", Verdict(Status.SKIP, detail))

    def _host_hits(self, engine: Engine) -> Verdict:
        terms = {"seed": _new(), "salt": _new()}
        before = self._generate(engine, **terms)
        for _ in range((engine.state.kv_capacity_tokens or 0) // before.prompt_tokens + 2):
            before = self._generate(engine)
        time.sleep(_EVENTS_S)
        after = self._generate(engine, **terms)
        if after.predicted_cached_tokens is None:
            return Verdict(Status.SKIP, "the router cannot predict it without the tokenizer")
        counted = (after.counters.host_tokens or 0) - (before.counters.host_tokens or 0)
        # Other requests add to the engine's counter.
        real = min(counted, after.cached_tokens or 0)
        return verdicts.host_hits(after.predicted_host_tokens, real, of_traffic=False)

    def _host_tokens(self, states: list[RouterState]) -> tuple[float, float]:
        """Gives the hits in CPU tiers that all routers predicted, and that the engines had."""
        real = sum(engine.hit_tokens.get("host", 0) for engine in states[0].engines)
        return self._routers.predicted_host_tokens(), real


def _tokenizers(results: list[tuple[Engine, Tokenized]], states: list[RouterState]) -> Verdict:
    wrong = [(engine, result.differing) for engine, result in results if result.differing]
    if len(wrong) == len(results):
        kinds = " and ".join(sorted({kind for _, differing in wrong for kind in differing}))
        detail = f"the router has the wrong tokenizer or template: {kinds} prompts get other tokens"
        return Verdict(Status.FAIL, detail, _TOKENIZER_FIX)
    usual = Counter(result.digest for _, result in results).most_common(1)[0][0]
    if odd := [e for e, _ in wrong] or [e for e, result in results if result.digest != usual]:
        detail = (
            f"{', '.join(each.name for each in odd)}: another tokenizer than the other engines'"
        )
        return Verdict(
            Status.FAIL, detail, "give every pool the same --tokenizer and --chat-template"
        )
    statuses = {state.tokenizer for state in states}
    if lacking := statuses & {"no_tokenizer", "load_failed", "loading"}:
        detail = f"a router has no tokenizer ({min(lacking)}), so it estimates cache hits"
        return Verdict(
            Status.WARN, detail, f"{_TOKENIZER_FIX}; a gated one needs model.tokenSecret"
        )
    if "mismatch" in statuses:
        detail = "the trial's prompts agree, but an engine has counted other tokens in a client's"
        return Verdict(Status.WARN, detail, "look for `engine counts other` in the routers' logs")
    return Verdict(Status.PASS, "the router's tokens are those of every engine")


def _line(check: str, subject: str, measure: Callable[..., Verdict], *engines: Engine) -> Line:
    try:
        verdict = measure(*engines)
    except EngineFailedError as error:
        verdict = Verdict(Status.FAIL, str(error), f"read the log of {error.engine}")
    except EngineGoneError:
        verdict = Verdict(Status.WARN, "an engine restarted or left meanwhile", "run it again")
    return Line(check, subject, verdict)


def _arrow(source: Engine, target: Engine) -> str:
    return f"{source.name} -> {target.name}"


def _new() -> int:
    return secrets.randbits(62)
