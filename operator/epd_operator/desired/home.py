"""Gives an engine a home that any user can write, and that outlives a restart of its container.

vLLM, the hub's client, Triton and FlashInfer all keep their caches under it.
"""

from pathlib import PurePosixPath

from epd_core import labels
from epd_core.resource import Spec
from epd_operator.desired.model_files import CACHE_PATH, model_source
from epd_operator.manifest import Manifest, merge, named

HOME = "/var/lib/engine"
VOLUME = "engine-home"
# PyTorch asks for the user's name, and an arbitrary UID has none in /etc/passwd.
HOME_VARIABLES = [{"name": "HOME", "value": HOME}, {"name": "USER", "value": "vllm"}]
# Without this note, the Cluster Autoscaler never empties a node whose pod has a volume on its disk.
DISPOSABLE = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"

# This is a link and not VLLM_CACHE_ROOT for two reasons. vLLM crashes on a cache that it cannot
# write, and only the pod can tell whether it can. And the rest of that root describes one node.
SHARE_COMPILE_CACHE = """\
import os, shutil, sys
shared = f"{sys.argv[1]}/compiled-{os.getuid()}"
link = os.path.expanduser("~/.cache/vllm/torch_compile_cache")
try:
    if os.path.islink(link):
        os.unlink(link)
    os.makedirs(shared, exist_ok=True)
    if os.access(shared, os.W_OK) and shutil.disk_usage(shared).free > int(sys.argv[2]):
        os.makedirs(os.path.dirname(link), exist_ok=True)
        os.symlink(shared, link)
except OSError:
    pass
"""
COMPILE_CACHE_ROOM_BYTES = 4 * 2**30
SHARING_HOOK = {
    "exec": {
        "command": ["python3", "-c", SHARE_COMPILE_CACHE, CACHE_PATH, str(COMPILE_CACHE_ROOM_BYTES)]
    }
}


def with_home(pod: Manifest, spec: Spec) -> Manifest:
    """Whatever the pod already says wins, so a template can replace the volume or the hook."""
    engine = named(pod["spec"]["containers"], labels.ENGINE_CONTAINER)
    if _keeps_own_home(engine, spec):
        return pod
    is_mounted = any(mount["mountPath"] == HOME for mount in engine.get("volumeMounts", []))
    mounts = [] if is_mounted else [{"name": VOLUME, "mountPath": HOME}]
    variables = [v for v in HOME_VARIABLES if not named(engine.get("env"), v["name"])]
    container: Manifest = {
        "name": labels.ENGINE_CONTAINER,
        "env": variables,
        "volumeMounts": mounts,
    }
    if spec.model.cache and "postStart" not in engine.get("lifecycle", {}):
        container["lifecycle"] = {"postStart": SHARING_HOOK}
    volume = named(pod["spec"].get("volumes"), VOLUME) or {"name": VOLUME, "emptyDir": {}}
    disposable = ",".join(filter(None, [_note(pod, DISPOSABLE), VOLUME]))
    return merge(
        pod,
        {
            "metadata": {"annotations": {DISPOSABLE: disposable}},
            "spec": {"containers": [container], "volumes": [volume]},
        },
    )


def _note(pod: Manifest, key: str) -> str:
    return str(pod["metadata"].get("annotations", {}).get(key, ""))


def _keeps_own_home(engine: Manifest, spec: Spec) -> bool:
    """Returns whether the user has put something in the image's home that vLLM should find."""
    variables = {variable["name"] for variable in engine.get("env", [])}
    paths = [PurePosixPath(str(mount["mountPath"])) for mount in engine.get("volumeMounts", [])]
    is_offline = bool(variables & {"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})
    is_in_image = is_offline and model_source(spec).is_on_hub and not spec.model.cache
    elsewhere = [path for path in paths if not path.is_relative_to(HOME)]
    is_mounted = any(path.is_relative_to(home) for path in elsewhere for home in ("/root", "/home"))
    return "HOME" in variables or is_in_image or is_mounted
