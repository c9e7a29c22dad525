"""Works out the last spec that served from its pods, where a rollout began with none on record.

Release 0.1 kept no record. A pod shows its image, model and arguments, and its revision is a hash
of the spec, so a guess that reproduces the hash is right. Other kinds of edit cannot be undone.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product

from epd_core import labels
from epd_core.resource import InferenceCluster, Spec
from epd_operator.desired.history import History, StoredSpec
from epd_operator.desired.pools import resolve_pools
from epd_operator.desired.target import Target
from epd_operator.errors import SpecError
from epd_operator.manifest import Manifest, named
from epd_operator.observed.facts import Observed

RANK_ARGUMENTS = ("--node-rank=", "--master-addr=")


def with_recovered_spec(
    history: History, asked: Target, observed: Observed, pods: Sequence[Manifest]
) -> History:
    ready = [engine for engine in observed.engines if engine.ready]
    old = [engine for engine in ready if engine.revision != asked.revisions.get(engine.pool)]
    if history.served or not old:
        return history
    counts = Counter(engine.revision for engine in old)
    examples = {engine.pool: engine for engine in sorted(old, key=lambda e: counts[e.revision])}
    by_uid = {pod["metadata"]["uid"]: pod for pod in pods}
    spec, proven = asked.cluster.spec, set[str]()
    for name, engine in sorted(examples.items()):
        proven.add(engine.revision)
        guesses = [
            (g, _revisions(asked.cluster, g)) for g in _guesses(spec, name, by_uid[engine.uid])
        ]
        right = [(guess, revisions) for guess, revisions in guesses if proven <= revisions]
        if not right:
            return history
        # An argument may be the engines' or the pool's, and the other pools' pods tell which.
        spec, _ = max(right, key=lambda each: len(each[1] & {e.revision for e in ready}))
    return History(served=StoredSpec.of(asked.cluster).model_copy(update={"spec": spec}))


def _guesses(spec: Spec, pool_name: str, pod: Manifest) -> Iterator[Spec]:
    """Yields `spec` with the values that the pod shows, in every place that they may come from."""
    container = named(pod["spec"]["containers"], labels.ENGINE_CONTAINER)
    args = [arg for arg in container.get("args", []) if not arg.startswith(RANK_ARGUMENTS)]
    served_name = pod["metadata"].get("annotations", {}).get(labels.SERVED_NAME)
    names = dict.fromkeys([spec.model.name, *args[:1], served_name])
    served_names = dict.fromkeys([spec.model.served_name, served_name])
    images = dict.fromkeys([spec.engine.image, container["image"]])
    # The user's arguments come last.
    tails = [args[start:] for start in range(len(args) + 1)]
    for name, alias, image, tail in product(filter(None, names), served_names, images, tails):
        model = spec.model.model_copy(update={"name": name, "served_name": alias})
        engine = spec.engine.model_copy(update={"image": image})
        yield from _with_args(
            spec.model_copy(update={"model": model, "engine": engine}), pool_name, tail
        )


def _with_args(spec: Spec, pool_name: str, args: list[str]) -> Iterator[Spec]:
    for index, pool in enumerate(spec.pools):
        if pool.name != pool_name:
            continue
        shared, own = args[: len(args) - len(pool.args)], args[len(spec.engine.args) :]
        if [*shared, *pool.args] == args:
            yield spec.model_copy(
                update={"engine": spec.engine.model_copy(update={"args": shared})}
            )
        if [*spec.engine.args, *own] == args:
            pools = list(spec.pools)
            pools[index] = pool.model_copy(update={"args": own})
            yield spec.model_copy(update={"pools": pools})


def _revisions(cluster: InferenceCluster, spec: Spec) -> set[str]:
    try:
        return {pool.revision for pool in resolve_pools(cluster.model_copy(update={"spec": spec}))}
    except SpecError:
        return set()
