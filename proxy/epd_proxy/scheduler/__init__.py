"""Decides when and where requests run. It does no I/O, so the simulator runs this same code.

`admission` keeps a request until the fleet's `policy` places it. From then on it is an
`InFlightRequest`, from which its engines' load is derived until it finishes.
"""

from epd_proxy.scheduler.engines import Engine, Load, Stage
from epd_proxy.scheduler.fleet import POLICIES, Fleet, place
from epd_proxy.scheduler.inflight import InFlightRequest
from epd_proxy.scheduler.requests import Hold, Placement, Refusal, Request
from epd_proxy.scheduler.settings import Disaggregate, Settings

__all__ = [
    "POLICIES",
    "Disaggregate",
    "Engine",
    "Fleet",
    "Hold",
    "InFlightRequest",
    "Load",
    "Placement",
    "Refusal",
    "Request",
    "Settings",
    "Stage",
    "place",
]
