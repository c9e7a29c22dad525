"""Single decisions of the elastic policy."""

import gc
import weakref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epd_core.duties import Duty
from epd_core.objectives import Objectives
from epd_core.roles import Role
from epd_proxy.scheduler import Disaggregate, Hold, Placement, Refusal, place
from epd_proxy.scheduler.duties import DutyAssigner
from tests.router.scheduler.world import PREDICTOR, World, where

COMBINED = ["combined"] * 3


def test_an_idle_fleet_serves_a_request_whole():
    placement = World(*COMBINED).place(20_000)
    assert (placement.split, placement.whole_reason) == (False, "cheaper-whole")


def test_a_cached_prefix_draws_the_request():
    placement = World(*COMBINED).place(20_000, cached_tokens={"b": 19_000})
    assert (where(placement), placement.reason) == ("bb", "cache")


def test_a_cached_prefix_is_given_up_when_its_engine_would_miss_the_deadline():
    world = World(*COMBINED)
    world.put(100_000, "b")
    assert "b" not in where(world.place(8000, cached_tokens={"b": 7000}))


@pytest.mark.parametrize(("tpot_s", "engine"), [(0.012, "b"), (0.5, "a")])
def test_the_tpot_objective_decides_whether_streams_may_be_stalled_for_a_cache_hit(tpot_s, engine):
    world = World("combined", "combined", objectives=Objectives(10.0, None, tpot_s))
    world.answers_have(300)
    world.streams("a", 10)
    assert world.place(30_000, cached_tokens={"a": 10_000}).prefill.id == engine


def test_streams_that_are_ahead_of_their_objective_can_wait_for_a_prompt():
    world = World("combined", "combined")
    world.answers_have(150)
    world.streams("a", 10)
    prompt = {"tokens": 30_000, "cached_tokens": {"a": 10_000}}
    assert world.place(**prompt).prefill.id == "b"
    world.now_s += 5
    assert world.place(**prompt).prefill.id == "a"


def test_duties_make_a_hand_off_and_can_be_swapped():
    world = World("combined", "combined")
    for prefill, decode in ("ab", "ba"):
        world[prefill].duty, world[decode].duty = Duty.PREFILL, Duty.DECODE
        for name in "ab":
            world[name].changed()
        flights = world.streams(decode, 10)
        placement = world.place(30_000)
        assert (where(placement), placement.reason) == (prefill + decode, "prefill-engine")
        for flight in flights:
            flight.finish()


def test_a_decode_engine_computes_a_short_prompt_rather_than_wait_for_a_prefill_engine():
    world = World("prefill", "decode")
    world.put(60_000, "a", "b")
    assert where(world.place(500)) == "bb"


def test_a_stream_avoids_the_engine_whose_kv_memory_is_full():
    world = World("prefill", "decode", "decode", disaggregate=Disaggregate.ALWAYS)
    world.streams("c", 5)
    world.fleet.observe(world["b"], running=0, waiting=0, kv_usage=0.97)
    assert where(world.place(20_000)) == "ac"


def test_a_prompt_pushes_out_the_cache_that_has_been_idle_longest():
    world = World("combined", "combined")
    for engine in "ba":
        world.now_s += 600
        for tokens in (100_000, 101_000, 102_000, 103_000):
            request = world.request(tokens, cached_tokens={engine: tokens // 2})
            world.fleet.start(request, Placement(world[engine], world[engine], "test")).finish()
    # Ties would go to the engine that was used least lately.
    world["b"].last_turn = 1000
    assert where(world.place(60_000)) == "bb"


def test_a_held_request_takes_whichever_engine_turns_out_to_be_free_first():
    world = World("combined", "combined")
    world.put(12_000, "a")
    slower = world.put(16_000, "b")
    request = world.request(4000)
    hold = place(request, world.fleet)
    assert isinstance(hold, Hold)
    assert world.now_s < hold.retry_at <= world.now_s + 1
    world.now_s += 0.1
    slower.finish()
    assert where(place(request, world.fleet)) == "bb"


def chatting(*roles, **settings):
    """Short prompts have lately come twice a second."""
    world = World(*roles, **settings)
    for _ in range(40):
        world.now_s += 0.5
        flight = world.put(2000, "a")
        flight.first_token(seen=False)
        flight.finish(100)
    return world


def test_a_hopeless_request_leaves_the_last_engine_open_for_as_long_as_others_need_it():
    world = chatting("combined", "combined")
    running, request = world.put(120_000, "a"), world.request(120_000)
    assert place(request, world.fleet).is_late
    assert where(place(world.request(2000), world.fleet)) == "bb"
    world.now_s += 21
    assert isinstance(place(request, world.fleet), Hold)
    running.finish()
    assert place(request, world.fleet).reason == "held-too-long"


@pytest.mark.parametrize(
    ("waited_s", "more", "starts"),
    [
        (22, {}, False),
        (29, {}, True),
        (29, {"rivals": 20}, False),
        (29, {"has_tenant": True}, False),
    ],
)
def test_an_idle_engine_takes_a_prompt_that_is_about_to_be_refused(waited_s, more, starts):
    world = chatting("combined", "combined", "combined")
    world.put(120_000, "a")
    request = world.request(120_000, timeout_share=waited_s / 30, **more)
    request.arrived_at -= waited_s
    assert isinstance(place(request, world.fleet), Placement) is starts


@pytest.mark.parametrize(("streams", "starts"), [(1, True), (2, False)])
def test_a_coming_refusal_is_no_reason_to_make_several_running_streams_miss(streams, starts):
    world = chatting("combined", "combined")
    world.put(120_000, "a")
    world.streams("b", streams)
    request = world.request(20_000, timeout_share=0.98)
    request.arrived_at -= 29.4
    assert isinstance(place(request, world.fleet), Placement) is starts


def test_in_an_overload_a_trifling_harm_is_no_reason_to_pass_up_an_open_engine():
    world = World("combined", "combined")
    world.answers_have(300)
    world.put(4000, "a")
    world.streams("b", 1)
    assert where(place(world.request(4000, rivals=200), world.fleet)) == "bb"


@pytest.mark.parametrize(
    ("rivals", "waited_s", "starts"), [(200, 0, True), (200, 5, False), (5, 5, True)]
)
def test_in_an_overload_an_engine_opens_first_to_requests_in_time(rivals, waited_s, starts):
    world = World("combined")
    world.answers_have(300)
    world.now_s += world.put(4000, "a").first_token_in_s - 0.12
    request = world.request(4000, rivals=rivals)
    request.arrived_at -= waited_s
    assert isinstance(place(request, world.fleet), Placement) is starts


@pytest.mark.parametrize("tokens", [30_000, 125_000, 600_000])
@pytest.mark.parametrize("engines", [1, 2, 8])
@pytest.mark.parametrize("capacity", [0, 415_000, 1_000_000])
def test_no_prompt_is_held_on_an_idle_fleet(tokens, engines, capacity):
    world = chatting(*["combined"] * engines)
    for engine in world.fleet.engines.values():
        engine.kv_capacity_tokens = capacity
        engine.changed()
    assert isinstance(place(world.request(tokens), world.fleet), Placement)


@pytest.mark.parametrize(
    "settings",
    [
        {"objectives": Objectives(2.0, 0.2, 0.001)},
        {"objectives": Objectives(0.001)},
        {"objectives": Objectives(2.0, 0.2, None, 0.001)},
        {"predictors": (PREDICTOR.scaled(10),)},
    ],
    ids=["tpot", "ttft", "stall", "profile"],
)
def test_an_objective_that_cannot_be_met_holds_no_request(settings):
    world = chatting("combined", "combined", **settings)
    for name in "ab":
        world.streams(name, 10)
    assert isinstance(place(world.request(2000), world.fleet), Placement)


def test_a_stream_that_would_slow_all_past_their_tpot_waits_however_long_that_takes():
    world = World("combined")
    flights, request = world.streams("a", 70), world.request(100)
    world.now_s += 25
    assert isinstance(place(request, world.fleet), Hold)
    for flight in flights[:30]:
        flight.finish()
    assert isinstance(place(request, world.fleet), Placement)


def test_a_long_wait_does_not_earn_a_late_request_the_last_of_the_room():
    world = World("combined")
    world.streams("a", 60)
    request = world.request(100)
    world.now_s += 25
    assert isinstance(place(request, world.fleet), Hold)
    assert isinstance(place(world.request(100), world.fleet), Placement)


def test_an_engine_s_slots_are_learnt_from_its_queue_and_not_from_one_reading():
    world = World("combined")
    world.streams("a", 8)
    world.now_s, answers = world.now_s + 1, []
    for _ in range(3):
        waiting = world.put(100, "a")
        world.fleet.observe(world["a"], running=8, waiting=1, kv_usage=0.01)
        waiting.finish()
        answers.append(type(place(world.request(100), world.fleet)))
    assert answers == [Placement, Placement, Hold]


@pytest.mark.parametrize("lack", ["slots", "memory"])
@pytest.mark.parametrize("roles", [["combined"] * 14, ["decode"] * 14 + ["prefill"]])
def test_full_engines_with_quick_steps_do_not_hide_the_room_in_a_large_fleet(roles, lack):
    mode = Disaggregate.ALWAYS if "prefill" in roles else Disaggregate.AUTO
    world = World(*roles, objectives=Objectives(2.0, 0.2, 0.1), disaggregate=mode)
    for name in "abcd":
        for _ in range(4):
            world.put(102_000 if lack == "memory" else 10, name).first_token(seen=False)
        world[name].slots = 4 if lack == "slots" else None
    for name in "efghijklmn":
        world.streams(name, 60)
    world.now_s += 2
    assert place(world.request(10_000), world.fleet).decode.id not in "abcd"


@pytest.mark.parametrize(("step_tokens", "engine"), [(8192, "b"), (2048, "a")])
def test_a_prompt_keeps_off_streams_that_one_of_its_steps_would_stall(step_tokens, engine):
    objectives = Objectives(10.0, None, None, 0.5)
    world = World("combined", "combined", objectives=objectives, step_tokens=step_tokens)
    world.streams("a", 3)
    assert world.place(22_000, cached_tokens={"a": 10_000}).prefill.id == engine


@pytest.mark.parametrize(("rivals", "starts"), [(0, True), (10, False)])
def test_max_stall_costs_a_long_prompt_its_answer_only_in_an_overload(rivals, starts):
    world = World("combined", objectives=Objectives(2.0, 0.2, 0.025, max_stall_s=0.5))
    world.streams("a", 10)
    request = world.request(30_000, rivals=rivals)
    assert isinstance(place(request, world.fleet), Hold)
    world.now_s += 21
    assert isinstance(place(request, world.fleet), Placement) is starts


def test_a_request_waits_for_room_on_the_engine_that_has_its_prompt_while_it_has_the_time():
    world = chatting("combined", "combined")
    world.fleet.latency_model.workload.add_reuse(1000, 900, world.now_s)
    world.streams("a", 70)
    # With no connector, the prompt cannot be computed there and handed off.
    request = world.request(12_000, cached_tokens={"a": 11_000}, unsplittable="test")
    assert isinstance(place(request, world.fleet), Hold)
    world.now_s += 3.1
    placement = place(request, world.fleet)
    assert (where(placement), placement.reason) == ("bb", "least-work")


def test_streams_that_share_a_prefix_leave_room_that_their_lengths_do_not_show():
    world = World("combined", "combined", objectives=Objectives(2.0, 0.2, 0.1))
    for _ in range(20):
        world.put(21_000, "a").first_token(seen=False)
    prompt = {"tokens": 21_000, "cached_tokens": {"a": 20_000}, "live_tokens": {"a": 20_000}}
    assert world.place(**prompt).decode.id == "b"
    world.fleet.observe(world["a"], running=20, waiting=0, kv_usage=0.1)
    assert where(world.place(**prompt)) == "aa"


def test_an_engine_that_is_long_overdue_is_not_taken_for_idle():
    world = World("combined", "combined")
    world.put(500, "a")
    world.now_s += 8
    assert where(world.place(3000, cached_tokens={"a": 2000})) == "bb"


@pytest.mark.parametrize("policy", ["elastic", "threshold"])
def test_a_policy_keeps_nothing_of_an_engine_that_has_left(policy):
    world = World(*COMBINED, policy=policy)
    flight, gone = world.put(30_000, "a", "b"), weakref.ref(world["a"])
    world.place(100)
    world.fleet.remove("a")
    flight.prefilled()
    flight.finish(10)
    world.place(100)
    del flight
    gc.collect()
    assert gone() is None


def test_without_objectives_it_places_as_least_work_does():
    worlds = [
        World("prefill", "decode", "combined", policy=policy, objectives=Objectives())
        for policy in ("elastic", "least-work")
    ]
    for tokens in (100, 9000, 40_000, 300, 7000):
        requests = [world.request(tokens) for world in worlds]
        ours, theirs = (place(r, w.fleet) for r, w in zip(requests, worlds, strict=True))
        assert (where(ours), ours.reason) == (where(theirs), theirs.reason)
        for world, request, placement in zip(worlds, requests, (ours, theirs), strict=True):
            world.fleet.start(request, placement)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    roles=st.lists(st.sampled_from(list(Role)), min_size=1, max_size=30),
    mode=st.sampled_from(list(Disaggregate)),
    objectives=st.sampled_from(
        [Objectives(2.0, 0.2, 0.025), Objectives(ttft_s=0.0), Objectives(tpot_s=0.001)]
    ),
    prompts=st.lists(st.integers(0, 200_000), min_size=1, max_size=12),
    source=st.randoms(use_true_random=False),
)
def test_only_engines_that_can_pair_are_paired(roles, mode, objectives, prompts, source):
    world = World(*roles, disaggregate=mode, objectives=objectives)
    engines = list(world.fleet.engines.values())
    for engine in engines:
        engine.pairing_key = source.choice("xy")
        engine.routable = source.random() < 0.9
        engine.kv_role = engine.kv_role if source.random() < 0.9 else None
        engine.kv_capacity_tokens = source.choice([0, 415_000])
    world.fleet.set_aside_pairs = {(source.choice(engines).id, e.id) for e in engines}
    for tokens in prompts:
        request = world.request(tokens, unsplittable=source.choice([None, None, "several-choices"]))
        if isinstance(placement := place(request, world.fleet), Hold):
            assert world.now_s < placement.retry_at <= placement.until
            assert any(engine.legs for engine in engines)
            request.may_hold = False
            placement = place(request, world.fleet)
        if placement is Refusal.NO_ENGINE:
            assert not any(engine.routable for engine in engines)
            return
        prefill, decode = placement.prefill, placement.decode
        assert (prefill.routable, decode.routable) == (True, True)
        if placement.split:
            assert (prefill.can_send, decode.can_receive) == (True, True)
            assert prefill.pairing_key == decode.pairing_key
            assert (prefill.id, decode.id) not in world.fleet.set_aside_pairs
            assert (request.unsplittable, mode is Disaggregate.NEVER) == (None, False)
        elif decode.role is Role.PREFILL and mode is not Disaggregate.NEVER:
            assert all(engine.role is Role.PREFILL for engine in engines if engine.routable)
        flight = world.fleet.start(request, placement)
        if source.random() < 0.5:
            flight.prefilled()
            flight.first_token()


@pytest.mark.parametrize(("holders", "divides"), [("abcd", True), ("a", False)])
def test_a_system_prompt_that_every_engine_has_does_not_keep_a_fleet_undivided(holders, divides):
    world = World(*["combined"] * 4)
    for _ in range(200):
        world.now_s += 0.08
        request = world.request(6144, cached_tokens=dict.fromkeys(holders, 4096))
        flight = world.fleet.start(request, Placement(world["a"], world["a"], "test"))
        flight.first_token(seen=False)
        flight.finish(256)
    assert bool(DutyAssigner([world.fleet]).review().changes) is divides


@pytest.mark.parametrize(("token_s", "divides"), [(None, True), (1e-3, False)])
def test_a_fleet_is_not_divided_over_a_link_that_no_prompt_would_cross_in_time(token_s, divides):
    world = World(*["combined"] * 4)
    world.fleet.latency_model.timing(world["a"]).trust_link(token_s)
    for _ in range(200):
        world.now_s += 0.1
        flight = world.put(4096, "a")
        flight.first_token(seen=False)
        flight.finish(256)
    assert bool(DutyAssigner([world.fleet]).review().changes) is divides
