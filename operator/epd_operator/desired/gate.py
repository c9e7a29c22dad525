"""The init containers that hold an engine's pod back until its node has passed.

The scheduler has given the pod its GPUs by then, so a Job beside it could see none. The first
container therefore runs the checks that need a device, and the Job reports them with its own.
The second waits for a ticket, which the operator writes in an annotation. It marks the ticket as
used once the pod is through, since after a reboot the kubelet runs init containers again.
"""

from enum import StrEnum

from epd_core import labels
from epd_operator.desired.check_job import TOOL_MOUNT, Setup, tool_volume
from epd_operator.manifest import Manifest, merge

TICKET = f"{labels.GROUP}/gate"
DEVICES_CONTAINER = "precheck-devices"
GATE_CONTAINER = "precheck-gate"

TICKET_MOUNT = {"name": "precheck-ticket", "mountPath": "/run/elasticpd", "readOnly": True}
TICKET_FILE = "ticket"
# A standby operator leads within about 25 s, and one on the rebooted node needs longer.
OPERATOR_PATIENCE_S = 120


class Ticket(StrEnum):
    WAIT = "wait"
    OPEN = "open"
    USED = "used"
    """The pod has been through. If it finds this after a reboot, no operator has seen it since."""


# These are shell scripts, so that an image without python3 gets a report and no crash loop.
# This one always succeeds, because the operator judges the node, and a failure would restart it.
# On a node that has passed, the ticket often comes a moment after the start, and ends the checks.
# With no operator to judge a failure, it keeps trying, so that the gate is reached only by a pass.
CHECK_DEVICES = """\
ticket=$1 summary=$2
shift 2
says() { read -r word <"$ticket"; [ "$word" = "$1" ]; }
says open && exit 0
while :; do
  timeout -k 5 "$@" &
  checks=$!
  while kill -0 $checks 2>/dev/null; do
    says open && kill $checks && exit 0
    sleep 0.2
  done
  wait $checks
  code=$? ticks=0
  while [ $code != 0 ] && says used && [ $((ticks += 1)) -le 50 ]; do sleep 0.2; done
  [ $ticks -gt 50 ] || break
done
[ -s "$summary" ] || echo "exit $code" >"$summary"
exit 0
"""
WAIT_FOR_TICKET = """\
trap 'exit 143' TERM
ticket=$1 ticks=$(($2 * 5))
says() { read -r word <"$ticket"; [ "$word" = "$1" ]; }
says open || echo "Waiting for this node to pass precheck. See the InferenceCluster's status."
until says open; do
  if says used && [ $((ticks -= 1)) -le 0 ]; then
    echo "No operator answers. This pod has started on this node before, so it starts again."
    exit 0
  fi
  sleep 0.2
done
"""


def with_gate(cluster: str, template: Manifest, setup: Setup) -> Manifest:
    """The gate comes before the user's init containers, since those may fetch the model."""
    (check,) = setup.pod_spec["containers"]
    path = f"{TICKET_MOUNT['mountPath']}/{TICKET_FILE}"
    limit = ["/dev/termination-log", str(setup.timeout_s)]
    only = [f"--only={name}" for name in setup.device_checks]
    # Init containers reuse the devices and the requests of the engine, so they take no more room.
    devices = merge(check, {"volumeMounts": [TICKET_MOUNT, TOOL_MOUNT]}) | {
        "name": DEVICES_CONTAINER,
        "command": ["sh", "-c", CHECK_DEVICES, DEVICES_CONTAINER, path, *limit],
        "args": [*check["command"], *check["args"], *only],
    }
    shared = ("image", "imagePullPolicy", "resources", "securityContext")
    gate = {key: check[key] for key in shared if key in check} | {
        "name": GATE_CONTAINER,
        "command": ["sh", "-c", WAIT_FOR_TICKET, GATE_CONTAINER, path, str(OPERATOR_PATIENCE_S)],
        "volumeMounts": [TICKET_MOUNT],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    ticket = {"path": TICKET_FILE, "fieldRef": {"fieldPath": f"metadata.annotations['{TICKET}']"}}
    volumes = [
        {"name": TICKET_MOUNT["name"], "downwardAPI": {"items": [ticket]}},
        *([tool_volume(cluster)] if only else []),
    ]
    closed = {
        "metadata": {"annotations": {TICKET: Ticket.WAIT.value}},
        "spec": {"volumes": volumes},
    }
    pod = merge(template, closed)
    inits = [*([devices] if only else []), gate, *pod["spec"].get("initContainers", [])]
    return pod | {"spec": pod["spec"] | {"initContainers": inits}}
