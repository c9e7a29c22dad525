"""Gives routers their tenants and keys as files, which follow edits without a restart."""

from typing import NamedTuple

import yaml

from epd_core.resource.tenants import Tenant, Tenants
from epd_core.tenants import POD_FORWARD_KEY_FILE
from epd_operator.desired.names import digest
from epd_operator.manifest import Manifest

# By the key in this Secret, the routers of a namespace's clusters know those of its endpoints.
FORWARD_SECRET, FORWARD_ENTRY = "elasticpd-forward-key", "key"
LIST_VOLUME = "tenants"
_FOLDER = "/etc/elasticpd"
_FILE = "tenants.yaml"
_Dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


class KeyMounts(NamedTuple):
    volumes: list[Manifest]
    mounts: list[Manifest]
    # These are the router's flags, without their dashes.
    options: dict[str, str]


def list_suffix(tenants: Tenants) -> str:
    """Each set of Secrets has its own list, since routers can read only the keys they mount."""
    return f"-tenants-{digest(_secrets(tenants))}"


def tenants_config_map(metadata: Manifest, tenants: Tenants) -> Manifest:
    text = yaml.dump({"tenants": list(map(_entry, tenants))}, Dumper=_Dumper, sort_keys=False)
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {_FILE: text}}


def key_mounts(config_map_name: str, tenants: Tenants) -> KeyMounts:
    """Secrets are optional, so that one tenant's missing Secret shuts out no other.

    They are mounted whole, so that a further tenant in the same Secret changes no pod.
    """
    sources = {"forward": _secret(FORWARD_SECRET)}
    options = {"forward-key-file": POD_FORWARD_KEY_FILE}
    if tenants:
        sources[LIST_VOLUME] = {"configMap": {"name": config_map_name}}
        options["tenants"] = f"{_FOLDER}/{LIST_VOLUME}/{_FILE}"
    for name in _secrets(tenants):
        sources[_volume(name)] = _secret(name)
    volumes = [{"name": name, **source} for name, source in sources.items()]
    mounts = [{"name": n, "mountPath": f"{_FOLDER}/{n}", "readOnly": True} for n in sources]
    return KeyMounts(volumes, mounts, options)


def _secrets(tenants: Tenants) -> list[str]:
    return sorted({tenant.key_secret.name for tenant in tenants})


def _entry(tenant: Tenant) -> Manifest:
    terms = tenant.model_dump(exclude={"key_secret"}, exclude_defaults=True)
    secret = tenant.key_secret
    return terms | {"keyFile": f"{_FOLDER}/{_volume(secret.name)}/{secret.key}"}


def _secret(name: str) -> Manifest:
    return {"secret": {"secretName": name, "optional": True}}


def _volume(secret: str) -> str:
    """A volume's name is shorter than a Secret's, and has no dots."""
    return f"keys-{secret[:40].replace('.', '-')}-{digest(secret)}"
