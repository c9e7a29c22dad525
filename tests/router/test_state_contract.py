"""The router and the operator may be of different releases, in either order."""

import json
from pathlib import Path

import pytest

from epd_core import labels
from epd_core.roles import Connector, KvRole, Role
from epd_operator.observed.facts import Router, Work
from epd_operator.observed.routing import with_state
from tests.support.rig import long_chat
from tests.support.scripted import fails

# What the router of release 0.1.0 answered, with one stream open and one engine down.
RELEASED = Path(__file__).parents[1] / "fixtures" / "released" / "state.json"


@pytest.fixture
def released():
    return json.loads(RELEASED.read_text())


def read(state):
    return with_state(Router("r", "192.0.2.1", ready=True), state)


def shape(value, path=""):
    """The path and the JSON type of every value that is not null."""
    if isinstance(value, dict):
        return {found for key, each in value.items() for found in shape(each, f"{path}.{key}")}
    if isinstance(value, list):
        return {found for each in value for found in shape(each, f"{path}[]")}
    return set() if value is None else {(path, float if type(value) is int else type(value))}


def test_the_operator_reads_a_released_router(released):
    router = read(released)
    _, streaming, down = router.engines.values()
    kv_usage = released["engines"][1]["kv_usage"]
    assert streaming.work == Work(1, 1, 0, 768, running=1, waiting=0, kv_usage=kv_usage)
    assert (streaming.routable, down.routable, down.work.running) == (True, False, None)
    assert router.traffic.demand._asdict() == released["demand"]
    assert router.traffic.recent._asdict() == released["recent"] | {"stall_missed": 0}
    assert router.traffic.transfer_tokens_per_s == released["transfer_tokens_per_s"]


def test_the_operator_skips_what_a_later_router_adds(released):
    before = read(released)
    for part in (released, released["recent"], released["demand"], *released["engines"]):
        part["later"] = {"of": ["any shape"]}
    released["engines"][0] |= {"role": "encode", "duty": "draft", "kv_events": "tiered"}
    assert read(released) == before


def test_an_engine_whose_requests_are_not_reported_is_not_taken_for_idle(released):
    del released["engines"][1]["requests"]
    with pytest.raises(ValueError, match="missing required field `requests`"):
        read(released)


async def test_a_released_operator_finds_every_field_that_it_knows(rig, released):
    prefill = await rig.simulated(kv_role="kv_producer")
    decode, broken = await rig.simulated(kv_role="kv_consumer"), await rig.scripted(fails(500))
    broken.on_probe = fails(500)
    flags = "--ttft=2s", "--tpot=25ms", "--disaggregate=always"
    router = await rig.router(*flags, prefill=prefill, decode=[broken, decode])
    while not (state := await router.state())["set_aside_pairs"] or not state["recent"]["met"]:
        await router.post(long_chat(stream=True))
    while not await router.state("transfer_tokens_per_s"):
        await router.post(long_chat(stream=True))
    await broken.stop()
    await router.until_engine(broken, routable=False)
    state = await router.state()
    assert shape(released) <= shape(state)
    assert released["engines"][0].keys() <= state["engines"][0].keys()


@pytest.mark.parametrize(
    ("connector", "kv_role", "expected"),
    [
        ("nixl", "kv_both", (Connector.NIXL, KvRole.BOTH)),
        ("later", "kv_both", (Connector.NONE, None)),
        ("nixl", "later", (Connector.NONE, None)),
        ("none", "kv_both", (Connector.NONE, None)),
    ],
)
def test_a_pod_hands_off_only_with_a_known_connector_and_kv_role(connector, kv_role, expected):
    pod = {labels.ROLE: "decode", labels.CONNECTOR: connector, labels.KV_ROLE: kv_role}
    read = labels.read_engine_labels(pod | {labels.DUTY: "prefill"})
    assert (read.role, read.duty, read.connector, read.kv_role) == (Role.DECODE, None, *expected)
