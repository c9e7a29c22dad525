"""Says in status when the spec that runs is not the one that the user asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from epd_core import labels
from epd_core.resource.status import PoolStatus
from epd_operator.desired.history import RolloutFailure
from epd_operator.desired.target import Target
from epd_operator.observed.facts import Observed
from epd_operator.planning.course import Course
from epd_operator.reasons import Reason, Verdict


def amended_verdicts(
    verdicts: Mapping[str, Verdict], course: Course, observed: Observed
) -> dict[str, Verdict]:
    """`verdicts` describe the spec that runs. A fault of its own stays in Degraded's message."""
    amended, causes = dict(verdicts), []
    if course.invalid:
        said = "The spec is invalid, so this change is not applied. The last valid spec runs on."
        causes.append(Verdict(False, Reason.INVALID_SPEC, f"{course.invalid}. {said}"))
        amended["Accepted"] = causes[0]
    if course.served and (failure := course.history.failure):
        said = (
            _config_set_aside(course.accepted, failure)
            if course.tries_config
            else _rolled_back(course.accepted, course.served, failure, observed)
        )
        causes.append(Verdict(False, failure.reason, said))
    if causes:
        amended["Progressing"] = causes[0]
        causes += [verdicts["Degraded"]] if verdicts["Degraded"].holds else []
        amended["Degraded"] = Verdict(True, causes[0].reason, " ".join(c.message for c in causes))
    elif _is_held_without_fallback(verdicts["Progressing"], course, observed):
        said = "No earlier spec is on record, so a lost engine is replaced at the new revision."
        held = verdicts["Progressing"]
        amended["Progressing"] = replace(held, message=f"{held.message} {said}")
    return amended


def amended_pools(
    pools: Sequence[PoolStatus], course: Course, observed: Observed
) -> list[PoolStatus]:
    """After a failed rollout, `revision` and `updated` still refer to what the spec asks for."""
    if not course.history.failure:
        return list(pools)
    asked, amended = course.accepted.revisions, []
    for pool in pools:
        revision = asked.get(pool.name) if pool.revision else None
        own = (engine for engine in observed.engines if engine.pool == pool.name and engine.active)
        updated = sum(engine.revision == revision for engine in own)
        update = {"revision": revision or pool.revision, "updated": updated}
        amended.append(pool.model_copy(update=update))
    return amended


def _rolled_back(
    accepted: Target, served: Target, failure: RolloutFailure, observed: Observed
) -> str:
    failed = [p for p in accepted.pools if served.revisions.get(p.name) != p.revision]
    serving = [(engine.pool, engine.revision) for engine in observed.engines if engine.serving]
    counts = (
        f"{serving.count((p.name, p.revision))} of pool {p.name} at {p.revision}"
        for p in served.pools
    )
    return (
        f"The rollout of {', '.join(f'pool {p.name} to {p.revision}' for p in failed)} failed, "
        f"so it is rolled back. {failure.message} "
        f"Engines that serve at the earlier revision: {', '.join(counts)}. "
        "Correct the spec, or try it again with `kubectl annotate ic "
        f"{accepted.cluster.metadata.name} {labels.RESTART}=$(date +%s) --overwrite`."
    )


def _config_set_aside(accepted: Target, failure: RolloutFailure) -> str:
    return (
        "No node passed the edit of spec.precheck.config, so it is rolled back, and nodes are "
        f"checked as before. {failure.message} Correct the spec, or try it again with `kubectl "
        f"annotate ic {accepted.cluster.metadata.name} {labels.RECHECK}=$(date +%s) --overwrite`."
    )


def _is_held_without_fallback(progress: Verdict, course: Course, observed: Observed) -> bool:
    if progress.holds or course.history.served:
        return False
    asked = course.accepted.revisions
    return any(e.ready and e.revision != asked.get(e.pool) for e in observed.engines)
