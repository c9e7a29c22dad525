"""Starts simulated engines on loopback, in this process or as processes of their own.

Both ways take `vllm serve` flags, which override the defaults here, and these options:

    kv_role    "kv_producer", "kv_consumer" or "kv_both"; without it there is no connector
    connector  "nixl" or "mooncake"
    transfer   further fields of --kv-transfer-config
    kv_events  whether to publish KV events
    env        environment variables
"""

import asyncio
import json
import os
import subprocess
import sys
import time
import urllib.request
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec
import zmq
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from e2e.sandbox.host import free_port
from epd_lab.engine.options.config import configure
from epd_lab.engine.server import Server
from tests.support.vllm_install import MODEL as REAL_MODEL

MODEL = "sim"
HOST = "127.0.0.1"
CONNECTORS = {"nixl": "NixlConnector", "mooncake": "MooncakeConnector"}
START_TIMEOUT_S = 90


@cache
def tokenizer_folder():
    """The tokenizer of the model that the recordings and the contract tests use."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(REAL_MODEL, allow_patterns=["tokenizer*.json", "config.json"]))


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as got:
        return got.read().decode()


def metric_value(exposition, name, **labels):
    """The sum of the samples of that name which have those labels."""
    values = [
        sample.value
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]
    assert values, f"no sample of {name} with {labels}"
    return sum(values)


def events_of(stream_text):
    """The JSON events of a server-sent stream."""
    data = (line[6:] for line in stream_text.splitlines() if line.startswith("data: "))
    return [json.loads(each) for each in data if each != "[DONE]"]


def replayed_batches(engine, first=0):
    """The number and the events of each batch, from the engine's replay socket."""
    source = json.loads(fetch(f"{engine.url}/kv_event_sources"))["0"]
    batches = []
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.rcvtimeo, dealer.linger = 30_000, 0
        dealer.connect(f"tcp://{HOST}:{port_of(source['replay_endpoint'])}")
        dealer.send_multipart([b"", first.to_bytes(8)])
        while (frames := dealer.recv_multipart())[-1]:
            batches.append((int.from_bytes(frames[-2]), msgspec.msgpack.decode(frames[-1])[1]))
    return batches


def port_of(endpoint):
    return int(endpoint.rpartition(":")[2])


@dataclass
class RunningEngine:
    port: int
    bootstrap_port: int
    kv_events_port: int
    kv_replay_port: int
    # One of these two is set.
    server: Server | None = None
    process: subprocess.Popen | None = None

    @classmethod
    def on_free_ports(cls, port=None):
        return cls(port or free_port(), free_port(), free_port(), free_port())

    @property
    def url(self):
        return f"http://{HOST}:{self.port}"

    def metric(self, name, **labels):
        if self.server:
            text = generate_latest(self.server.engine.metrics.registry).decode()
        else:
            text = fetch(f"{self.url}/metrics")
        return metric_value(text, name, **labels)

    def wait_until_healthy(self, timeout_s=START_TIMEOUT_S):
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            assert self.process.poll() is None, f"the engine exited with {self.process.returncode}"
            with suppress(OSError):
                fetch(f"{self.url}/health")
                return
            time.sleep(0.05)
        raise TimeoutError(f"{self.url} was not healthy after {timeout_s} s")


def command_line(
    engine, flags, kv_role=None, connector="nixl", transfer=None, kv_events=False, env=None
):
    argv = [MODEL, f"--host={HOST}", f"--port={engine.port}", "--enable-prompt-tokens-details"]
    if kv_role:
        settings = {"kv_connector": CONNECTORS[connector], "kv_role": kv_role, **(transfer or {})}
        argv.append(f"--kv-transfer-config={json.dumps(settings)}")
    if kv_events:
        events = {
            "enable_kv_cache_events": True,
            # vLLM binds only an endpoint with a wildcard; this one keeps it on loopback.
            "endpoint": f"tcp://{HOST}:*",
            "replay_endpoint": f"tcp://{HOST}:*",
        }
        argv.append(f"--kv-events-config={json.dumps(events)}")
    environ = {
        "VLLM_HOST_IP": HOST,
        "VLLM_NIXL_SIDE_CHANNEL_HOST": HOST,
        "VLLM_NIXL_SIDE_CHANNEL_PORT": "0",
        "VLLM_MOONCAKE_BOOTSTRAP_PORT": str(engine.bootstrap_port),
    }
    return [*argv, *map(str, flags)], environ | (env or {})


def note_event_ports(engine, source):
    engine.kv_events_port = port_of(source["endpoint"])
    engine.kv_replay_port = port_of(source["replay_endpoint"])


@asynccontextmanager
async def simulated_engine(*flags, port=None, **options):
    """`await engine.server.close()` is a kill, and `engine.server.terminate()` a SIGTERM."""
    engine = RunningEngine.on_free_ports(port)
    config = configure(*command_line(engine, flags, **options))
    async with Server(config) as server:
        engine.server = server
        if options.get("kv_events"):
            note_event_ports(engine, msgspec.to_builtins(server.engine.config.events))

        async def live():
            await server.run_to_end()
            await server.close()

        life = asyncio.create_task(live())
        try:
            yield engine
        finally:
            life.cancel()
            await asyncio.wait([life])


@contextmanager
def killed_at_exit(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def engine_process(*flags, port=None, wait=True, **options):
    """With `wait=False`, start several and then call `wait_until_healthy` on each."""
    engine = RunningEngine.on_free_ports(port)
    argv, environ = command_line(engine, flags, **options)
    command = [sys.executable, "-m", "epd_lab", "engine", *argv]
    with killed_at_exit(command, env=os.environ | environ) as engine.process:
        if wait:
            engine.wait_until_healthy()
            if options.get("kv_events"):
                note_event_ports(engine, json.loads(fetch(f"{engine.url}/kv_event_sources"))["0"])
        yield engine
