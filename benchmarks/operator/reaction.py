"""Latencies: from an edit to a pod, and from a pod's change to the router."""

import asyncio
import statistics
import subprocess
import sys
import time
from pathlib import Path

import httpx
import numpy

from benchmarks.operator.common import LIMIT_S, cluster, plain_pod, pod_births
from e2e.sandbox.host import free_ports
from epd_core import labels
from epd_core.resource import KIND
from tests.support.engines import engine_process

POLL_S = 0.005


async def first_pod(server, api, edits):
    """Scale-ups by one, each from rest."""
    server.create_namespace("edits")
    delays = []
    async with pod_births(server, "edits", labels.CLUSTER) as births:
        await api.create(cluster("edits", "chat", 1))
        await births.get()
        for replicas in range(2, edits + 2):
            await asyncio.sleep(0.5)
            began = time.monotonic()
            await api.patch(KIND, "edits", "chat", {"spec": cluster("", "", replicas)["spec"]})
            delays.append(await births.get() - began)
    await api.delete(KIND, "edits", "chat")
    return {"median": round(statistics.median(delays), 3), "max": round(max(delays), 3)}


async def router_acts(server, api, pods):
    """From sending the write to seeing it in the router's /state, polling included."""
    server.create_namespace("routed")
    data_port, admin_port = free_ports(2)
    command = [Path(sys.executable).with_name("epd-proxy"), "--model=sim", "--namespace=routed"]
    command += [f"--selector={labels.CLUSTER}=chat", f"--port={data_port}"]
    router = await asyncio.create_subprocess_exec(
        *command, f"--admin-port={admin_port}", env=server.env, stderr=subprocess.DEVNULL
    )
    delays = {"ready": [], "terminating": []}
    try:
        with engine_process() as engine:
            async with (
                httpx.AsyncClient(base_url=f"http://127.0.0.1:{admin_port}") as admin,
                asyncio.timeout(LIMIT_S),
            ):
                await _until_ready(admin)
                for number in range(pods):
                    await _live_and_die(api, admin, f"engine-{number}", engine.port, delays)
    finally:
        router.kill()
        await router.wait()
    return {
        change: {f"p{q}": round(1000 * numpy.percentile(times, q), 1) for q in (50, 99)}
        for change, times in delays.items()
    }


async def _live_and_die(api, admin, name, port, delays):
    own = {labels.CLUSTER: "chat", labels.ROLE: "combined"}
    pod = plain_pod("routed", name, labels=own, annotations={labels.SERVED_NAME: "sim"})
    ports = [{"name": labels.HTTP_PORT, "containerPort": port}]
    pod["spec"]["containers"][0] |= {"name": labels.ENGINE_CONTAINER, "ports": ports}
    # With a node, a deleted pod stays Terminating.
    pod["spec"]["nodeName"] = "absent"
    await api.create(pod)
    ready = {"podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]}
    writes = {
        "ready": lambda: api.patch_status("Pod", "routed", name, {"status": ready}),
        "terminating": lambda: api.delete("Pod", "routed", name),
    }
    for change, write in writes.items():
        began = time.monotonic()
        await write()
        while True:
            engines = (await admin.get("/state")).json()["engines"]
            if any(e["pod"] == name and e["routable"] for e in engines) == (change == "ready"):
                break
            await asyncio.sleep(POLL_S)
        delays[change].append(time.monotonic() - began)
    await api.delete("Pod", "routed", name, gracePeriodSeconds=0)


async def _until_ready(admin):
    while True:
        try:
            if (await admin.get("/readyz")).is_success:
                return
        except httpx.TransportError:
            pass
        await asyncio.sleep(0.2)
