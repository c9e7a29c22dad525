from epd_core.duties import Demand, Duty, DutyEngine, assign_duties
from epd_core.roles import Role

LONG_AGO_S = 100


def fleet(decoding=0, size=8):
    duties = [Duty.DECODE] * decoding + [Duty.PREFILL if decoding else None] * (size - decoding)
    return [DutyEngine(str(n), Role.COMBINED, True, duty, 0) for n, duty in enumerate(duties)]


def after(engines, demand, since_change_s=LONG_AGO_S):
    changes = assign_duties(engines, demand, since_change_s).changes
    return [engine._replace(duty=changes.get(engine.id, engine.duty)) for engine in engines]


def decoders(engines):
    return [engine.id for engine in engines if engine.duty is Duty.DECODE]


def test_a_fleet_is_divided_only_when_mixing_wastes_enough_of_it():
    assert not assign_duties(fleet(), Demand(5, 2.5, 0.5), LONG_AGO_S).changes
    plan = assign_duties(fleet(), Demand(5, 2.5, 1.5), LONG_AGO_S)
    assert list(plan.changes.values()) == [Duty.DECODE] * 3 + [Duty.PREFILL] * 5
    assert plan.reason.endswith("3 of 8 combined engines decode")


def test_the_engines_with_the_most_streams_get_decode_duty():
    engines = [engine._replace(streams=int(engine.id)) for engine in fleet()]
    assert decoders(after(engines, Demand(5, 1.5, 2))) == ["6", "7"]


def test_demand_that_hovers_at_a_boundary_changes_duties_once():
    engines, counts = fleet(decoding=2), []
    for decode in [1.7, 1.8] * 10:
        engines = after(engines, Demand(4, decode, 2))
        counts.append(len(decoders(engines)))
    assert counts == [2] + [3] * 19


def test_full_decode_engines_get_another_if_the_prompts_can_spare_one():
    assert len(decoders(after(fleet(3), Demand(3.5, 2.9, 2)))) == 4
    assert len(decoders(after(fleet(3), Demand(5, 2.9, 2)))) == 3


def test_decode_duty_is_added_sooner_than_it_is_taken_away():
    assert len(decoders(after(fleet(3), Demand(3, 4.5, 2), since_change_s=3))) == 5
    assert len(decoders(after(fleet(3), Demand(3, 0.5, 2), since_change_s=3))) == 3
    assert decoders(after(fleet(3), Demand(3, 0.5, 2))) == ["0"]


def test_an_idle_fleet_gives_up_its_duties_after_a_while():
    assert after(fleet(3), Demand(), since_change_s=3) == fleet(3)
    assert after(fleet(3), Demand(3, 2.5, 0.5)) == fleet(3)
    assert after(fleet(3), Demand()) == fleet()


def test_both_sides_share_a_shortage():
    assert len(decoders(after(fleet(), Demand(12, 12, 4)))) == 4


def test_engines_with_a_fixed_role_count_and_never_get_a_duty():
    fixed = [DutyEngine(role, Role(role), False, None, 0) for role in ("prefill", "decode")]
    changes = assign_duties([*fixed, *fleet(size=3)], Demand(3, 1.5, 1), LONG_AGO_S).changes
    assert changes == {"0": Duty.DECODE, "1": Duty.PREFILL, "2": Duty.PREFILL}


def test_the_loss_of_the_last_decoder_is_made_good_at_once():
    assert len(decoders(after(fleet(1)[1:], Demand(5, 0.5, 2), since_change_s=0))) == 1


def test_an_engine_that_is_left_alone_does_both_at_once():
    assert after(fleet(1)[1:2], Demand(5, 1, 2), since_change_s=0)[0].duty is None
