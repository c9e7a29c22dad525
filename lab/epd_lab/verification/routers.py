"""Reaches the routers' admin ports. A port-forward does that whatever the network policies say."""

import contextlib
import json
import re
import select
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import httpx
import msgspec

from epd_core import labels, trials
from epd_core.router_state import RouterState
from epd_lab.errors import InputError

_KUBECTL_S = 30.0
# A trial has a few legs, and each has its own limit in the router.
_TRIAL_S = 3 * trials.LEG_TIMEOUT_S
_BUSY_RETRY_S = 0.5
_FORWARDING = re.compile(r"Forwarding from (127\.0\.0\.1:\d+)")
_PREDICTED_HOST = re.compile(r"^epd_router_predicted_host_tokens_total (\S+)", re.MULTILINE)

_Result = TypeVar("_Result")


class EngineFailedError(Exception):
    def __init__(self, failure: trials.Failure) -> None:
        super().__init__(f"{failure.engine} {failure.why}")
        self.engine, self.status = failure.engine, failure.status


class EngineGoneError(Exception):
    """The engine restarted or began to drain while it was being checked."""


class StoppedError(Exception):
    """No further trial can be run."""


class Place(NamedTuple):
    pool: str
    node: str


@dataclass
class Routers:
    """The first of them runs the trials."""

    client: httpx.Client
    urls: Sequence[str]
    deadline: float
    # The keys are the engines' pods.
    places: dict[str, Place] = field(default_factory=dict)

    def states(self) -> list[RouterState]:
        return [_decoded(self._call("GET", f"{url}/state"), RouterState) for url in self.urls]

    def predicted_host_tokens(self) -> float:
        pages = (self._call("GET", f"{url}/metrics").text for url in self.urls)
        return sum(float(value) for page in pages for value in _PREDICTED_HOST.findall(page))

    def run(self, trial: trials.Trial, shape: type[_Result]) -> _Result:
        while time.monotonic() < self.deadline:
            reply = self._call("POST", self.urls[0] + trials.PATH, msgspec.json.encode(trial))
            if reply.status_code == 502:
                raise EngineFailedError(_decoded(reply, trials.Failure, 502))
            if reply.status_code == 410:
                raise EngineGoneError
            if reply.status_code in (400, 404):
                raise InputError("the router does not know this trial; use its release's epd-lab")
            if reply.status_code != 429:
                return _decoded(reply, shape)
            time.sleep(_BUSY_RETRY_S)
        raise StoppedError("--timeout has passed")

    def _call(self, method: str, url: str, body: bytes | None = None) -> httpx.Response:
        timeout_s = _TRIAL_S if body else _KUBECTL_S
        try:
            return self.client.request(method, url, content=body, timeout=timeout_s)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise StoppedError(f"a router cannot be reached ({type(error).__name__})") from None


def _decoded(reply: httpx.Response, shape: type[_Result], status: int = 200) -> _Result:
    if reply.status_code == status:
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.json.decode(reply.content, type=shape)
    path = reply.request.url.path
    raise StoppedError(
        f"{path} got {reply.status_code}, and not the reply of a router's admin port"
    )


@contextlib.contextmanager
def forwarded(name: str, namespace: str | None) -> Iterator[tuple[list[str], dict[str, Place]]]:
    """Gives the URLs of a cluster's ready routers, and where its engines run."""
    kubectl = ["kubectl", *([f"--namespace={namespace}"] if namespace else [])]
    pods = _pods(kubectl, name)
    routers = [
        pod for pod in pods if _label(pod, labels.COMPONENT) == labels.ROUTER and _ready(pod)
    ]
    if not routers:
        where = f"namespace {namespace}" if namespace else "the current namespace"
        raise InputError(f"found no ready router of {name} in {where}")
    places = {
        pod["metadata"]["name"]: Place(_label(pod, labels.POOL), pod["spec"].get("nodeName", ""))
        for pod in pods
    }
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(_forward(kubectl, pod)) for pod in routers], places


def _pods(kubectl: list[str], name: str) -> list[Any]:
    command = [*kubectl, "get", "pods", f"--selector={labels.CLUSTER}={name}", "--output=json"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, timeout=_KUBECTL_S)
    except OSError as error:
        raise InputError(f"--cluster needs kubectl on the PATH: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise InputError(f"kubectl listed no pods in {_KUBECTL_S:g} s") from None
    if listed.returncode:
        raise InputError(f"cannot list the pods: {_last_line(listed.stderr)}")
    return list(json.loads(listed.stdout)["items"])


def _label(pod: Any, name: str) -> str:
    return str(pod["metadata"]["labels"].get(name, ""))


def _ready(pod: Any) -> bool:
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", ())}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


@contextlib.contextmanager
def _forward(kubectl: list[str], pod: Any) -> Iterator[str]:
    name = pod["metadata"]["name"]
    ports = (port for each in pod["spec"]["containers"] for port in each.get("ports", ()))
    admin_port = next(port["containerPort"] for port in ports if port.get("name") == "admin")
    command = [*kubectl, "port-forward", "--address=127.0.0.1", f"pod/{name}", f":{admin_port}"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            assert process.stdout
            has_spoken = select.select([process.stdout], [], [], _KUBECTL_S)[0]
            if not (found := _FORWARDING.match(process.stdout.readline() if has_spoken else "")):
                process.terminate()
                why = _last_line(process.communicate()[1])
                raise InputError(f"cannot port-forward to {name}: {why}")
            yield f"http://{found[1]}"
        finally:
            process.terminate()


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2] or "kubectl gave no reason"
