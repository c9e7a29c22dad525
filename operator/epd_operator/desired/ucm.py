"""Attaches Unified Cache Manager to an engine."""

from typing import Any

import yaml

from epd_core.labels import GROUP
from epd_core.resource.spec import Ucm
from epd_operator.errors import SpecError
from epd_operator.manifest import Manifest

STORE_PATH = "/kv-store"
CONFIG_FOLDER = "/etc/ucm"
CONFIG_FILE = "config.yaml"
# The file is projected from the pod's own annotation, so an edit never reaches a running engine.
CONFIG_ANNOTATION = f"{GROUP}/ucm-config"
BUFFER_KEY = "cache_buffer_capacity_gb"
DEFAULT_BUFFER_GIB = 32

CONNECTOR = {
    "kv_connector": "UCMConnector",
    "kv_connector_module_path": "ucm.integration.vllm.ucm_connector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"UCM_CONFIG_FILE": f"{CONFIG_FOLDER}/{CONFIG_FILE}"},
}


def buffer_gib(ucm: Ucm) -> int:
    """Returns the size of UCM's host buffer, which lives in /dev/shm for some models."""
    size = ucm.config.get(BUFFER_KEY, DEFAULT_BUFFER_GIB)
    if type(size) is not int or size < 1:
        raise SpecError(f"spec.kvStore.ucm.config.{BUFFER_KEY}", "give a whole number of GiB")
    return size


def config_text(ucm: Ucm) -> str:
    store: dict[str, Any] = {
        "store_pipeline": "Cache|Posix",
        "storage_backends": STORE_PATH,
        "io_direct": True,
        BUFFER_KEY: buffer_gib(ucm),
        **ucm.config,
    }
    connector = {"ucm_connector_name": "UcmPipelineStore", "ucm_connector_config": store}
    return yaml.safe_dump({"ucm_connectors": [connector]})


def pod_additions(ucm: Ucm, container: str) -> Manifest:
    source = {"fieldPath": f"metadata.annotations['{CONFIG_ANNOTATION}']"}
    patches = {"name": "ENABLE_UCM_PATCH", "value": "1"}
    mounts = [
        {"name": "kv-store", "mountPath": STORE_PATH},
        {"name": "ucm-config", "mountPath": CONFIG_FOLDER, "readOnly": True},
    ]
    return {
        "metadata": {"annotations": {CONFIG_ANNOTATION: config_text(ucm)}},
        "spec": {
            "containers": [{"name": container, "volumeMounts": mounts, "env": [patches]}],
            "volumes": [
                {"name": "kv-store", "persistentVolumeClaim": {"claimName": ucm.claim_name}},
                {
                    "name": "ucm-config",
                    "downwardAPI": {"items": [{"path": CONFIG_FILE, "fieldRef": source}]},
                },
            ],
        },
    }
