"""Merges and compares Kubernetes objects, which are held as plain JSON."""

from typing import Any

Manifest = dict[str, Any]

# Kubernetes' strategic merge joins each of these lists by the given key, and replaces all others.
MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "resourceClaims": "name",
    "schedulingGates": "name",
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "ports": "containerPort",
    "hostAliases": "ip",
    "topologySpreadConstraints": "topologyKey",
}
# An object may hold only one field of each set, so setting one drops the others.
ALTERNATIVES = ({"value", "valueFrom"}, {"exec", "httpGet", "tcpSocket", "grpc", "sleep"})

# The user chooses the keys of these maps, so `env` in one of them is only a word.
FREE_MAPS = ("labels", "annotations", "nodeSelector", "matchLabels", "volumeAttributes", "options")


def dig(manifest: Any, *path: str) -> Any:
    """Returns the value at `path`, or None where any step is missing."""
    for step in path:
        if not isinstance(manifest, dict):
            return None
        manifest = manifest.get(step)
    return manifest


def named(items: list[Manifest] | None, name: str) -> Manifest:
    return next((item for item in items or [] if item.get("name") == name), {})


def merge(base: Manifest, patch: Manifest) -> Manifest:
    """Returns `patch` merged over `base`. A null removes a field, and `$patch: delete` an item.

    Raises ValueError, naming the field, where the two have different shapes.
    """
    replaced = {field for group in ALTERNATIVES if group & patch.keys() for field in group}
    merged = {key: value for key, value in base.items() if key in patch or key not in replaced}
    for key, value in patch.items():
        current = merged.get(key)
        if value is None:
            merged.pop(key, None)
        elif key in MERGE_KEYS:
            merged[key] = _merge_list(key, current or [], value)
        elif current is not None and shape(current) != shape(value):
            raise ValueError(f"{key} must be {shape(current)}")
        elif isinstance(value, dict) and key in FREE_MAPS:
            merged[key] = {k: v for k, v in ((current or {}) | value).items() if v is not None}
        elif isinstance(value, dict):
            merged[key] = merge(current or {}, value)
        else:
            merged[key] = value
    return merged


def shape(value: Any) -> str:
    if isinstance(value, dict):
        return "an object"
    return "a list" if isinstance(value, list) else "a single value"


def _merge_list(field: str, base: list[Manifest], patch: Any) -> list[Manifest]:
    key = MERGE_KEYS[field]
    if not isinstance(patch, list) or not all(isinstance(dig(i, key), str | int) for i in patch):
        raise ValueError(f"{field} must be a list whose items each have a {key}")
    items = {item[key]: item for item in base}
    for item in patch:
        current = items.get(item[key], {})
        if item.get("$patch") == "delete":
            items.pop(item[key], None)
            continue
        if field == "volumes" and len(item) > 1:
            # A volume has one source, so another kind of source replaces ours.
            current = {k: v for k, v in current.items() if k in item}
        items[item[key]] = merge(current, item)
    return list(items.values())


def satisfies(live: Any, wanted: Any) -> bool:
    """Returns whether `live` holds all of `wanted`, whatever defaults the server has added."""
    if isinstance(wanted, dict):
        return isinstance(live, dict | None) and all(
            satisfies((live or {}).get(key), value) for key, value in wanted.items()
        )
    if isinstance(wanted, list):
        live = live or []
        return len(live) == len(wanted) and all(map(satisfies, live, wanted))
    # The server leaves out most zero values.
    return bool(live == wanted) or (live is None and not wanted)
