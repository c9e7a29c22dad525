"""Labels combined engines with prefill or decode duty, so that all routers divide them alike."""

from epd_core.duties import DutyEngine, assign_duties
from epd_core.roles import KvRole
from epd_operator.desired.target import Target
from epd_operator.observed.facts import Observed
from epd_operator.observed.routing import total_traffic
from epd_operator.planning.actions import SetDuty


def plan_duties(target: Target, observed: Observed) -> list[SetDuty]:
    spec = target.cluster.spec
    serving = {engine.id: engine for engine in observed.engines if engine.serving}
    wanted = spec.slo and spec.router.policy == "elastic" and spec.router.disaggregate != "never"
    # Across pairing keys, an engine with a duty could be left with nobody to hand off to.
    # An engine with no connector, such as the first of a cluster that grew, gets no duty anyway.
    keys = {engine.pairing_key for engine in serving.values() if engine.kv_role}
    if not wanted or len(keys) > 1:
        return [SetDuty(e, None, "engines are not divided now") for e in serving.values() if e.duty]
    traffic = total_traffic(observed.routers)
    if traffic is None or traffic.demand is None or not serving:
        return []
    candidates = [
        DutyEngine(
            engine.id, engine.role, engine.kv_role is KvRole.BOTH, engine.duty, engine.work.streams
        )
        for engine in serving.values()
    ]
    since_change_s = observed.now - max(engine.duty_since for engine in serving.values())
    planned = assign_duties(candidates, traffic.demand, since_change_s)
    return [SetDuty(serving[key], duty, planned.reason) for key, duty in planned.changes.items()]
