"""A fleet on a clock that the test moves, with engines as fast as the shipped profile says."""

from dataclasses import replace

from epd_core.objectives import Objectives
from epd_core.profiles import DEFAULT_PROFILE, shipped_profile
from epd_core.roles import KV_ROLE_OF, Role
from epd_proxy.scheduler import Engine, Fleet, Placement, Request, Settings, place

PROFILE = shipped_profile(DEFAULT_PROFILE)
PREDICTOR = PROFILE.predictor()
OBJECTIVES = Objectives(ttft_s=2.0, ttft_per_1k_s=0.2, tpot_s=0.025)
SETTINGS = Settings(objectives=OBJECTIVES, predictors=(PREDICTOR,))


class World:
    def __init__(self, *roles, **settings):
        """The engines are named a, b, c and so on."""
        self.now_s = 100.0
        engines = [
            Engine(chr(ord("a") + index), Role(role), KV_ROLE_OF[Role(role)], "", 415_000)
            for index, role in enumerate(roles)
        ]
        self.fleet = Fleet(replace(SETTINGS, **settings), engines, lambda: self.now_s)

    def __getitem__(self, name):
        return self.fleet.engines[name]

    def request(self, tokens, **more):
        return Request(tokens, arrived_at=self.now_s, may_hold=True, **more)

    def place(self, tokens, **more):
        """Where it goes if it cannot be held."""
        return place(Request(tokens, **more), self.fleet)

    def put(self, tokens, prefill, decode=None):
        placement = Placement(self[prefill], self[decode or prefill], "test")
        return self.fleet.start(Request(tokens), placement)

    def streams(self, engine, count):
        flights = [self.put(100, engine) for _ in range(count)]
        for flight in flights:
            flight.first_token(seen=False)
        return flights

    def answers_have(self, tokens):
        for _ in range(100):
            self.fleet.latency_model.answers.add(tokens)


def where(placement):
    return placement.prefill.id + placement.decode.id
