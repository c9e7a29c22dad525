"""The formula of the `elastic` policy, and its weights. The unit is a missed request.

To compute a prompt for `work` seconds on engine P, and to decode it on engine D, costs

      delay * TTFT / limit + P(own TTFT is missed) + (lateness / max_hold)^2     its first token
    + work * (engine_second + cache_second * (1 + freshness of what it evicts))  work and cache
    + hand_off + cache_second * (the work that D would have had), if D is not P  the hand-off
    + balance * step / TPOT + (D's KV use past kv_full)^2 + off_duty, if D is a prefiller
    + least_worth, in an overload, if P has a backlog
    + the harm to others:
        streams on P that miss TPOT or maxStall after the stall
      + arrivals that miss while P is closed
      + KV memory that sharing a prefix with another engine's streams would have saved
      + NO_ROOM, if D's steps or either engine's memory cannot take one more

    engine_second = engine_worth * the fleet's busy share * requests per second and engine
    cache_second  = cache_worth * cached share^2 * (engine_second + 1 / limit)

The request starts when P has no backlog, and the harm is no more than the request is worth. That
rises to one as its time runs out, and falls with the number of others that could take its place.
Work that a wait for the engine with its cache would save counts as harm. Near its timeout, a
request may also shut out a few arrivals, since they would be late and it would have no answer.

The weights are shares, so the costs follow the objectives, the traffic and the engines' speed. They
are estimates and not measurements: check a change with `python -m benchmarks.placement`.
"""

from dataclasses import dataclass

# No request is worth this, so one that can be held never starts where there is no room.
NO_ROOM = 1000.0


@dataclass(frozen=True, slots=True)
class Weights:
    # A predicted time may be short by this share. A miss is certain `miss_ramp` margins further on.
    margin: float = 0.05
    miss_ramp: float = 1.5
    # Using the whole TTFT limit costs a tenth of a miss, so speed counts but never buys a miss.
    delay: float = 0.1
    # An engine at its TPOT objective costs just enough to spread the streams when all else ties.
    balance: float = 0.05
    # A hand-off is a second request and a second way to fail, so it loses ties.
    hand_off: float = 0.015
    # A stream keeps prompts off a prefill engine for as long as it runs. A miss is still worse.
    off_duty: float = 0.6
    # Of the requests that a lost second would have served or a lost cache saved, half still meet.
    engine_worth: float = 0.5
    cache_worth: float = 0.5
    # Under this cached share there is no cache worth protecting, and its terms are skipped.
    min_cached_share: float = 0.05
    # A cached prompt loses its worth over about this much idle time.
    cache_fade_s: float = 60.0
    # As in Erlang's loss formula, each spare engine cuts the arrivals that miss by a like factor.
    loss: float = 0.3
    loss_decay: float = 0.2
    # Long prompts come in bursts, so more of them find no engine than chance alone would have.
    burstiness: float = 1.5
    # From these shares of the KV pool on, memory has a price, and it is about to overflow.
    kv_scarce: float = 0.5
    kv_full: float = 0.85
    # In a full pool, a prefix that is held twice takes the room of another request.
    unshared: float = 1.0

    # An engine has room while its step, its longest pause and its memory stay within these shares.
    # A request that is late anyway has less, so that the last of the room goes to one that is not.
    room: float = 0.93
    late_room: float = 0.8
    # Prompts that have yet to come can be held, so one in time reckons with only half of them.
    sure_prefills: float = 0.5
    max_prefill_share: float = 0.7
    # By the time that a promised stream begins, another may have ended, so it counts as half.
    promised_stream: float = 0.5
    # However crowded an engine may get, its streams keep this share of their gain on the objective.
    min_gain_share: float = 0.1

    # A new request may do next to no harm, and under an overload none that could be measured.
    new_worth: float = 0.02
    least_worth: float = 0.002
    # A refusal is as bad as this many late answers. It counts from this share of the timeout on.
    refusal: float = 4.0
    refusal_near: float = 0.75
    # A request's worth is halved when this many others wait for each engine.
    rivals_per_engine: float = 1.5
    # With less time to spare than this, a request would probably miss, and gives way to others.
    guard_s: float = 0.3
    # In an overload, this share of the time that it had to spare on arrival is added.
    crowd_guard: float = 0.25
    # That begins with a line of this many times `rivals_per_engine`, which a burst seldom makes.
    guard_crowd: float = 6.0
    # An engine then opens to late requests this share of its lead later, so the others go first.
    late_lag: float = 0.5
    # A held request is tried often enough to see a change, and seldom enough to cost little CPU.
    retry_s: float = 0.25
    max_retry_s: float = 1.0
    # Routers hear of each other late, so those that act on one event would pick the same engine.
    # Each long prompt therefore waits for a different part of this share of its limit.
    stagger_share: float = 0.02
    max_stagger_s: float = 0.2


WEIGHTS = Weights()
