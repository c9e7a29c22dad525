"""Engine pods on a real API server. It has no kubelet, so the tests write pod status."""

import asyncio
import contextlib
import json
from urllib.parse import urlsplit

from epd_core import labels
from epd_core.roles import KV_ROLE_OF, Role


class Relay:
    """Stands between the router and the API server, and can cut or swallow the connection."""

    def __init__(self, url):
        self.target = urlsplit(url)
        self.is_cut = False
        self._swallowed = set()
        self._writers = set()

    async def start(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"https://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def cut(self):
        self.is_cut = True
        for writer in self._writers:
            writer.close()

    def swallow_open_connections(self):
        self._swallowed = set(self._writers)

    def close(self):
        self.cut()
        self._server.close()

    async def _serve(self, reader, writer):
        if self.is_cut:
            writer.close()
            return
        far = await asyncio.open_connection(self.target.hostname, self.target.port)
        self._writers |= {writer, far[1]}
        await asyncio.gather(self._copy(reader, far[1]), self._copy(far[0], writer))

    async def _copy(self, reader, writer):
        with contextlib.suppress(ConnectionError, RuntimeError):
            while data := await reader.read(65536):
                if writer not in self._swallowed:
                    writer.write(data)
        if writer not in self._swallowed:
            writer.close()


class Pods:
    def __init__(self, rig, apiserver, namespace, relay=None, cluster="c", connector="nixl"):
        self.rig = rig
        self.apiserver = apiserver
        self.namespace = namespace
        self.relay = relay
        self.cluster, self.connector = cluster, connector

    async def kubectl(self, *args, stdin=None):
        await asyncio.to_thread(self.apiserver.kubectl, "-n", self.namespace, *args, stdin=stdin)

    async def add(
        self, name, engine, role="combined", key="k", served="sim", ready=True, weights=""
    ):
        pod_labels = {
            labels.CLUSTER: self.cluster,
            labels.ROLE: role,
            labels.KV_ROLE: KV_ROLE_OF[Role(role)],
            labels.CONNECTOR: self.connector,
            labels.PAIRING_KEY: key,
            labels.WEIGHTS_KEY: weights,
        }
        port = {"name": labels.HTTP_PORT, "containerPort": engine.port}
        container = {"name": labels.ENGINE_CONTAINER, "image": "vllm", "ports": [port]}
        if self.connector == "mooncake":
            bootstrap = {"name": labels.BOOTSTRAP_PORT, "containerPort": engine.bootstrap_port}
            container["ports"].append(bootstrap)
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": name,
                "labels": pod_labels,
                "annotations": {labels.SERVED_NAME: served},
            },
            # With a node, a deleted pod stays Terminating until it is forced.
            "spec": {"containers": [container], "nodeName": "absent"},
        }
        await self.kubectl("create", "-f-", stdin=json.dumps(pod))
        await self.set_status(name, ready=ready)

    async def set_status(self, name, ready=True, ip="127.0.0.1", restarts=0):
        container = {
            "name": labels.ENGINE_CONTAINER,
            "image": "vllm",
            "imageID": "",
            "ready": ready,
        }
        status = {
            "podIP": ip,
            "podIPs": [{"ip": ip}] if ip else None,
            "conditions": [{"type": "Ready", "status": str(ready)}],
            "containerStatuses": [{**container, "restartCount": restarts}],
        }
        patch = json.dumps({"status": status})
        await self.kubectl(
            "patch", "pod", name, "--subresource=status", "--type=merge", "-p", patch
        )

    async def remove(self, name):
        await self.kubectl("delete", "pod", name, "--force", "--wait=false")

    async def router(self, *flags, **options):
        selector = f"--selector={labels.CLUSTER}={self.cluster}"
        return await self.rig.router(selector, f"--namespace={self.namespace}", *flags, **options)

    async def serving(self, *script, **options):
        engine = await self.rig.scripted(*script)
        await self.add("a", engine)
        router = await self.router("--queue-timeout=0", **options)
        await router.until_engine("a", routable=True)
        return router, engine
