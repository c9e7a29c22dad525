"""The operator, when the API server misbehaves or nothing happens at all."""

import time

import pytest

from e2e.sandbox.host import wait_for
from epd_operator.runtime.watches import OURS
from tests.operator.building import template
from tests.support.api_tap import HANG, LOSE_REPLY
from tests.support.clusters import pool


def wait_for_steps(tap, cluster, how_many):
    start, own = len(tap.calls), f"/{cluster.namespace}/inferenceclusters/{cluster.name}"
    wait_for(
        lambda: sum(call.path.endswith(own) for call in tap.calls[start:]) >= how_many, "more steps"
    )


def test_an_idle_cluster_causes_no_write_even_when_all_of_it_is_read_again(create, tap):
    # The server stores these as "1" and "1Gi".
    respelt = template(name="router", resources={"requests": {"cpu": 1, "memory": "1024Mi"}})
    cluster = create(pool("p", "prefill"), pool("d", "decode", 2), router={"podTemplate": respelt})
    cluster.wait_for_engines(3)
    cluster.wait_for("Progressing", "Scaling")

    wait_for_steps(tap, cluster, 2)
    start = len(tap.calls)
    kinds = "service,deployment,role,rolebinding,serviceaccount,pdb,networkpolicy"
    cluster.kubectl("annotate", kinds, "--all", "someone=else")
    wait_for_steps(tap, cluster, 2)
    assert any(call.path.endswith("/deployments") for call in tap.calls[start:])
    assert [call for call in tap.calls[start:] if call.is_write] == []


def test_status_rests_while_pods_are_refused(create, tap):
    cluster = create(pool(replicas=8), engine={"podTemplate": template(imagePullPolicy="Often")})
    cluster.wait_for("EnginesReady", "Refused", "Often")
    start = len(tap.calls)
    for nudge in range(4):
        cluster.annotate("nudge", nudge)
        wait_for_steps(tap, cluster, 1)
    written = [call.path for call in tap.calls[start:] if call.path.endswith("/status")]
    cluster.kubectl("delete", "ic", "chat")
    assert written == []


def test_other_people_s_pods_are_filtered_out_by_the_server(create, tap):
    create().wait_for_engines(1)
    reads = [call for call in tap.calls if call.method == "GET" and call.path.endswith("/pods")]
    assert any(call.is_watch for call in reads)
    assert all(OURS in call.query["labelSelector"] for call in reads)


def test_a_create_whose_reply_is_lost_makes_no_second_pod(create, tap):
    creates = []

    def lose_every_pod_s_reply(call):
        if call.method == "POST" and call.path.endswith("/pods") and "dryRun" not in call.query:
            creates.append(call)
            return LOSE_REPLY
        return None

    tap.spoil = lose_every_pod_s_reply
    cluster = create(pool(replicas=3))
    cluster.wait_for("Progressing", "Scaling")
    assert len(cluster.engines()) == len(creates) == 3


def test_calls_that_hang_for_one_cluster_do_not_hold_up_another(create, tap):
    tap.spoil = lambda call: HANG if "stuck" in call.path else None
    stuck = create(name="stuck")
    wait_for(lambda: any("stuck" in call.path for call in tap.calls), "a call to hang")
    create(name="free").wait_for_engines(1)
    assert stuck.engines() == []
    tap.heal()
    stuck.wait_for_engines(1)


@pytest.mark.parametrize("status", [403, 429])
def test_it_converges_after_a_spell_of_refusals(create, tap, status):
    cluster = create()
    cluster.wait_for_engines(1)
    began = time.monotonic()
    tap.spoil = lambda call: status
    cluster.edit(pools=[pool(replicas=2)])
    wait_for(lambda: sum(call.at > began for call in tap.calls) > 12, "several retries")
    tap.heal()
    cluster.wait_for_engines(2)


def test_it_converges_with_every_watch_silent(create, tap):
    cluster = create()
    cluster.wait_for_engines(1)
    tap.watches_are_silent = True
    cluster.edit(pools=[pool(replicas=2)])
    cluster.wait_for_engines(2)
