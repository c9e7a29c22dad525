"""Plays the kubelet and the controllers for routers, on an API server that has neither."""

import json
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

from e2e.sandbox.host import free_port
from epd_operator.desired.router_pod import ADMIN_PORT
from epd_operator.observed.routers import SERVICE_NAME

_numbers = count()


class AdminPort:
    """A context manager. It answers /state on a loopback address of its own, and counts polls."""

    def __init__(self):
        # The port is fixed, so a free port's number makes the address differ from other tests'.
        self.ip = "127.77.{}.{}".format(*divmod(free_port(), 256))
        self.engines = []
        # These are further fields of /state.
        self.more = {}
        self.polls = 0
        admin = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                admin.polls += 1
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps({"engines": admin.engines, **admin.more}).encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer((self.ip, ADMIN_PORT), Handler)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


def now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def set_status(cluster, kind, name, **status):
    patch = json.dumps({"status": status})
    cluster.kubectl("patch", kind, name, "--subresource=status", "--type=merge", "--patch", patch)


def make_ready(cluster, pod, **status):
    ready = [{"type": "Ready", "status": "True", "lastTransitionTime": now()}]
    set_status(cluster, "pod", pod["metadata"]["name"], phase="Running", conditions=ready, **status)


def add_router(cluster):
    """Makes a pod from the Deployment's present template."""
    (deployment,) = cluster.wait(lambda: cluster.children("deployments"), "the Deployment")
    template = deployment["spec"]["template"]
    where = {"name": f"{cluster.name}-router-{next(_numbers)}", "namespace": cluster.namespace}
    metadata = {"labels": template["metadata"]["labels"], **where}
    cluster.kube.apply({"apiVersion": "v1", "kind": "Pod", **template, "metadata": metadata})
    return cluster.get("pod", where["name"])


def start_router(cluster, admin):
    make_ready(cluster, add_router(cluster), podIP=admin.ip, podIPs=[{"ip": admin.ip}])


def list_endpoint(cluster, ready=True):
    """Writes the Service's EndpointSlice. Nothing is ever sent to the address in it."""
    service = cluster.get("service", f"{cluster.name}-router")["metadata"]
    labels = service["labels"] | {SERVICE_NAME: service["name"]}
    cluster.kube.apply(
        {
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": service["name"], "namespace": cluster.namespace, "labels": labels},
            "addressType": "IPv4",
            "endpoints": [{"addresses": ["192.0.2.1"], "conditions": {"ready": ready}}],
        }
    )
