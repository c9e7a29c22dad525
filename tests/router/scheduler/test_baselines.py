from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epd_core.roles import KV_ROLE_OF, KvRole, Role
from epd_proxy.scheduler import (
    POLICIES,
    Disaggregate,
    Engine,
    Fleet,
    Load,
    Refusal,
    Request,
    Settings,
    place,
)

ROLES = {"p": Role.PREFILL, "d": Role.DECODE, "c": Role.COMBINED}


def fleet_of(ids, **options):
    engines = [Engine(id_, ROLES[id_[0]], KV_ROLE_OF[ROLES[id_[0]]]) for id_ in ids.split()]
    return Fleet(Settings(**options), engines)


def start(fleet, tokens=1000, **fields):
    request = Request(tokens, **fields)
    return fleet.start(request, place(request, fleet))


def where(fleet, tokens=1000, **fields):
    placement = place(Request(tokens, **fields), fleet)
    return placement.prefill.id, placement.decode.id


def occupy(fleet, engine_id, streams, tokens=10):
    others = fleet.engines.keys() - {engine_id}
    for _ in range(streams):
        start(fleet, tokens, avoid_engines=others).first_token()


@pytest.mark.parametrize("policy", POLICIES)
def test_unrelated_prompts_spread_evenly(policy):
    fleet = fleet_of("c1 c2 c3 c4", policy=policy)
    assert set(Counter(start(fleet).placement.decode.id for _ in range(64)).values()) == {16}


@pytest.mark.parametrize("policy", POLICIES)
def test_idle_engines_take_turns(policy):
    fleet = fleet_of("c1 c2 c3", policy=policy)
    chosen = []
    for _ in range(6):
        flight = start(fleet)
        chosen.append(flight.placement.decode.id)
        flight.finish()
    assert chosen == ["c1", "c2", "c3"] * 2


def test_least_work_follows_the_cache_until_waiting_costs_more():
    fleet = fleet_of("c1 c2")
    cached = {"c2": 900}
    start(fleet, 500, avoid_engines={"c1"})
    assert where(fleet, cached_tokens=cached) == ("c2", "c2")
    start(fleet, 500, avoid_engines={"c1"})
    assert where(fleet, cached_tokens=cached) == ("c1", "c1")


def test_a_shared_prefix_does_not_pile_every_stream_on_one_engine():
    fleet = fleet_of("c1 c2")
    occupy(fleet, "c1", 17)
    placement = place(Request(1000, {"c1": 900}), fleet)
    assert (placement.decode.id, placement.reason) == ("c2", "overload")


def test_lmetric_weighs_the_work_by_the_requests():
    fleet = fleet_of("c1 c2", policy="lmetric")
    occupy(fleet, "c1", 5)
    occupy(fleet, "c2", 1)
    assert where(fleet, cached_tokens={"c1": 700}) == ("c2", "c2")
    assert where(fleet, cached_tokens={"c1": 900}) == ("c1", "c1")


@pytest.mark.parametrize("policy", ["sticky", "least-work"])
def test_affinity_holds_until_its_engine_is_overloaded_or_gone(policy):
    fleet = fleet_of("c1 c2 c3", policy=policy)
    start(fleet, conversation="a").finish()
    occupy(fleet, "c1", 4)
    assert where(fleet, conversation="a") == ("c1", "c1")
    occupy(fleet, "c1", 1)
    start(fleet, conversation="a").finish()
    assert where(fleet, conversation="a") == ("c2", "c2")
    fleet.remove("c2")
    assert where(fleet, conversation="a") == ("c3", "c3")


def test_a_conversation_without_a_name_is_known_by_its_prefix():
    fleet = fleet_of("c1 c2", policy="sticky")
    start(fleet, 5000, avoid_engines={"c1"})
    assert where(fleet, cached_tokens={"c1": 100, "c2": 800}) == ("c2", "c2")


def test_affinity_is_kept_apart_for_each_role():
    fleet = fleet_of("p1 p2 d1 d2", policy="sticky")
    start(fleet, conversation="a", avoid_engines={"p1", "d1"}).finish()
    start(fleet, 10, conversation="a").finish()
    assert where(fleet, conversation="a") == ("p2", "d2")


def test_affinity_forgets_the_oldest_conversations():
    fleet = fleet_of("c1 c2", max_conversations=10)
    for conversation in range(100):
        start(fleet, conversation=conversation).finish()
    assert len(fleet.decode_affinity) == len(fleet.prefill_affinity) == 10
    assert fleet.decode_affinity.home(99)
    assert not fleet.decode_affinity.home(0)


@pytest.mark.parametrize(
    ("engines", "mode", "request_", "whole_reason"),
    [
        ("p1 d1", "auto", Request(1000), None),
        ("p1 d1", "auto", Request(100), "short-prefill"),
        ("p1 d1", "auto", Request(1000, {"d1": 900}), "short-prefill"),
        ("c1 c2", "auto", Request(1000), "combined"),
        ("d1 d2", "auto", Request(1000), "no-prefill-engine"),
        ("p1 p2", "always", Request(1000), "no-decode-engine"),
        ("p1 d1", "auto", Request(1000, avoid_pairs={("p1", "d1")}), "no-pair"),
        ("p1 d1", "always", Request(1), None),
        ("c1 c2", "always", Request(1), None),
        ("c1", "always", Request(1000), "no-prefill-engine"),
        ("p1 d1", "always", Request(1000, unsplittable="prompt-list"), "prompt-list"),
        ("p1 d1", "never", Request(1000), "never"),
    ],
)
def test_when_a_request_is_split(engines, mode, request_, whole_reason):
    placement = place(request_, fleet_of(engines, disaggregate=Disaggregate(mode)))
    assert (placement.whole_reason, placement.split) == (whole_reason, whole_reason is None)


def test_the_decode_engine_with_kv_room_wins_over_the_conversations_own():
    fleet = fleet_of("p1 d1 d2")
    fleet.engines["d1"].kv_capacity_tokens = 1500
    start(fleet, conversation="a")
    assert where(fleet, conversation="a") == ("p1", "d2")


def test_load_follows_a_hand_off_and_returns_to_zero():
    fleet = fleet_of("p1 d1")
    prefill, decode = fleet.engines.values()
    flight = start(fleet, cached_tokens={"p1": 400})
    assert (prefill.load, decode.load) == (Load(1, 600, 0, 0, 1000), Load(1, 0, 0, 0, 1000))
    flight.prefilled()
    assert prefill.load == Load(1, 0, 0, 0, 1000)
    flight.first_token()
    assert (prefill.load, decode.load) == (Load(), Load(1, 0, 1, 1000, 1000))
    flight.finish()
    assert decode.load == Load()


def test_other_routers_requests_count_and_ours_do_not_count_twice():
    fleet = fleet_of("c1 c2")
    occupy(fleet, "c1", 3)
    fleet.observe(fleet.engines["c1"], running=3, waiting=0, kv_usage=0)
    fleet.observe(fleet.engines["c2"], running=5, waiting=0, kv_usage=0)
    assert [engine.load.requests for engine in fleet.engines.values()] == [3, 5]
    assert where(fleet) == ("c1", "c1")


def test_an_engine_with_stale_metrics_is_not_taken_for_idle():
    fleet = fleet_of("c1 c2 c3")
    busy, stale, calm = fleet.engines.values()
    fleet.observe(busy, running=9, waiting=0, kv_usage=0)
    fleet.observe(calm, running=2, waiting=0, kv_usage=0)
    fleet.observe_nothing(stale)
    assert where(fleet) == ("c3", "c3")


def test_an_engine_is_full_once_its_own_queue_is_long():
    fleet = fleet_of("c1", max_engine_waiting=4)
    fleet.observe(fleet.engines["c1"], running=8, waiting=2, kv_usage=0.5)
    flights = [start(fleet), start(fleet)]
    assert place(Request(10), fleet) is Refusal.FULL
    flights[0].finish()
    assert where(fleet) == ("c1", "c1")


ENGINES = st.tuples(
    st.sampled_from(Role), st.none() | st.sampled_from(KvRole), st.sampled_from("ab"), st.booleans()
)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    st.lists(ENGINES, max_size=6),
    st.sampled_from(list(POLICIES)),
    st.sampled_from(Disaggregate),
    st.lists(st.integers(0, 3000), min_size=1, max_size=8),
)
def test_any_fleet_serves_and_pairs_only_engines_that_can(specs, policy, mode, prompts):
    engines = [
        Engine(str(number), role, kv_role, key, routable=routable)
        for number, (role, kv_role, key, routable) in enumerate(specs)
    ]
    fleet = Fleet(Settings(policy, mode), engines)
    flights = []
    for tokens in prompts:
        request = Request(tokens, conversation=tokens % 3)
        placement = place(request, fleet)
        assert placement == place(request, fleet)
        assert (placement is Refusal.NO_ENGINE) == (not any(e.routable for e in engines))
        if placement is Refusal.NO_ENGINE:
            return
        prefill, decode = placement.prefill, placement.decode
        assert (prefill.routable, decode.routable) == (True, True)
        if placement.split:
            assert prefill.kv_role in (KvRole.PRODUCER, KvRole.BOTH)
            assert decode.kv_role in (KvRole.CONSUMER, KvRole.BOTH)
            assert prefill.pairing_key == decode.pairing_key
        flights.append(fleet.start(request, placement))
    for flight in flights:
        flight.finish()
    assert {engine.load for engine in engines} == {Load()}
