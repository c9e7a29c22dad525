"""Gives new engines the pairing key that their running partners carry.

Pools that can hand off share the key of the first of them. An edit to one pool can change that key
without restarting the others, whose labels would then match no new engine's.
"""

from collections.abc import Sequence
from dataclasses import replace

from epd_core import labels
from epd_core.roles import Connector
from epd_operator.desired.names import digest
from epd_operator.desired.pairing import sizes_fit
from epd_operator.desired.target import Target
from epd_operator.manifest import merge
from epd_operator.observed.facts import Engine


def with_running_keys(target: Target, engines: Sequence[Engine]) -> Target:
    fallback = target.fallback and with_running_keys(target.fallback, engines)
    keys = _keys_in_use(replace(target, fallback=fallback), engines)
    pools = tuple(replace(pool, pairing_key=keys[pool.pairing_key]) for pool in target.pools)
    templates = {
        pool.name: merge(
            target.templates[pool.name],
            {"metadata": {"labels": {labels.PAIRING_KEY: pool.pairing_key}}},
        )
        for pool in pools
    }
    return replace(target, pools=pools, templates=templates, fallback=fallback)


def _keys_in_use(target: Target, engines: Sequence[Engine]) -> dict[str, str]:
    """Maps each key of the spec to the key that its engines are to have. No two get the same."""
    carried = {
        (engine.pool, engine.revision): engine.pairing_key
        for engine in sorted(engines, key=lambda engine: (engine.created_at, engine.name))
        if engine.kv_role and engine.pairing_key
    }
    keys: dict[str, str] = {}
    for pool in target.pools:
        key = carried.get((pool.name, pool.revision))
        if key and pool.connector is not Connector.NONE and key not in keys.values():
            keys.setdefault(pool.pairing_key, key)
    for pool in target.pools:
        # A key sees no parallel size and not every spelling of a flag, so an edit may not move it.
        unfit = {
            earlier.pairing_key
            for earlier in (target.fallback.pools if target.fallback else ())
            for each in target.pools
            if each.pairing_key == pool.pairing_key
            and not (earlier.kv_format == each.kv_format and sizes_fit(earlier.side, each.side))
        }
        key = pool.pairing_key
        while key in keys.values() or key in unfit:
            key = digest(key)
        keys.setdefault(pool.pairing_key, key)
    return keys
