"""Gives the UCM configuration that the operator generates to UCM itself.

Only the volume's path is changed, to a temporary folder. Exits 1 if UCM refuses a
configuration or does not read one of its keys.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.precheck.peers import cuda_libraries, ucm_environment
from epd_core.resource.spec import Ucm
from epd_operator.desired import ucm
from epd_operator.desired.engine_command import engine_commands

USER_SETTINGS = {"cache_buffer_capacity_gb": 8, "posix_io_engine": "aio", "posix_capacity_gb": 100}
# The transfer connector, the user's settings, and whether UCM should take them.
CASES = [
    ("none", {}, True),
    ("nixl", {}, True),
    ("mooncake", USER_SETTINGS, True),
    ("none", {"cache_bufer_capacity_gb": 8}, False),
    ("none", {"store_pipeline": "Cache|Nothing"}, False),
]


def generated_connector(transfer: str, store: dict) -> dict:
    spec = {
        "model": {"name": "Qwen/Qwen3-8B"},
        "pools": [{"name": "main", "role": "combined", "replicas": 2}],
        "kvTransfer": {"connector": transfer},
        "kvStore": {"ucm": store},
    }
    resource = {
        "apiVersion": "elasticpd.dev/v1alpha1",
        "kind": "InferenceCluster",
        "metadata": {"name": "chat", "namespace": "default"},
        "spec": spec,
    }
    argv = engine_commands(resource)["main"].argv
    connector = json.loads(argv[argv.index("--kv-transfer-config") + 1])
    if connector["kv_connector"] == "MultiConnector":
        return connector["kv_connector_extra_config"]["connectors"][-1]
    return connector


def try_in_ucm(transfer: str, settings: dict) -> subprocess.CompletedProcess:
    environment = ucm_environment()
    store = {"claimName": "kv", "config": settings}
    connector = generated_connector(transfer, store)
    with tempfile.TemporaryDirectory() as folder:
        text = ucm.config_text(Ucm.model_validate(store))
        Path(folder, ucm.CONFIG_FILE).write_text(text.replace(ucm.STORE_PATH, folder))
        argument = json.dumps(connector).replace(ucm.CONFIG_FOLDER, folder)
        return subprocess.run(
            [environment / "bin/python", "-I", Path(__file__).with_name("ucm_store.py"), argument],
            cwd=folder,
            env={**os.environ, "LD_LIBRARY_PATH": str(cuda_libraries(environment))},
            capture_output=True,
            text=True,
        )


def main() -> int:
    surprises = 0
    for transfer, settings, is_valid in CASES:
        done = try_in_ucm(transfer, settings)
        verdict = f"refused: {done.stderr.splitlines()[-1:]}" if done.returncode else "accepted"
        if (done.returncode == 0) != is_valid:
            surprises += 1
            verdict = f"UNEXPECTEDLY {verdict}\n{done.stderr}"
        print(f"connector {transfer}, settings {settings}: {verdict}")
    return 1 if surprises else 0


if __name__ == "__main__":
    sys.exit(main())
