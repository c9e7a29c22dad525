"""Each router, started on the same core in front of stub engines of its own."""

import contextlib
import json
import sys
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.router import peers
from benchmarks.router.client import CHAT, fetch
from benchmarks.router.processes import LOAD_CORES, ROUTER_CORES, Process, running
from benchmarks.router.workload import MODEL, TOKENIZER, Conversation
from e2e import released
from e2e.sandbox.host import free_ports

OURS = "elasticpd"
WITH_OBJECTIVES = "elasticpd, objectives"
NO_RESUME = "elasticpd --no-resume"
# Each maps to the same configuration of the last release.
RELEASED = {OURS: released.COMMIT, WITH_OBJECTIVES: f"{released.COMMIT}, objectives"}
NGINX = "nginx"
CACHE_AWARE = ("vllm-router cache_aware", "sglang-router cache_aware")
ROUND_ROBIN = ("vllm-router round_robin", "sglang-router round_robin")
ENGINE_BLOCKS = 26_000
_ELASTICPD = {NO_RESUME, *RELEASED, *RELEASED.values()}
_OBJECTIVES = ("--ttft=2s", "--ttft-per-1k=200ms", "--tpot=50ms")

# Tuned for streaming: no buffering or logging, bodies in memory, upstream connections kept.
_NGINX_CONFIG = """
user root; daemon off; master_process off; pid {folder}/pid; error_log stderr error;
events {{ worker_connections 8192; }}
http {{
  access_log off; client_max_body_size 16m; client_body_buffer_size 2m; keepalive_requests 100000;
  client_body_temp_path {folder}/a; proxy_temp_path {folder}/b; fastcgi_temp_path {folder}/c;
  uwsgi_temp_path {folder}/d; scgi_temp_path {folder}/e;
  upstream engines {{ {servers} keepalive 256; }}
  server {{
    listen 127.0.0.1:{port} backlog=4096;
    location / {{
      proxy_pass http://engines; proxy_http_version 1.1; proxy_set_header Connection "";
      proxy_buffering off;
    }}
  }}
}}
"""


@dataclass
class Router:
    process: Process
    port: int
    admin_port: int
    engine_ports: list[int]

    async def state(self) -> dict[str, Any]:
        state: dict[str, Any] = json.loads(await fetch(self.admin_port, "/state"))
        return state

    async def engines(self) -> list[dict[str, Any]]:
        return list((await self.state())["engines"])

    async def is_exact(self) -> bool:
        """Everything is on: the tokenizer has been checked, and no KV event was missed."""
        feeds_exact = all(engine["kv_events"] == "exact" for engine in await self.engines())
        return feeds_exact and (await self.state())["tokenizer"] == "ready"

    async def answers(self) -> bool:
        return b"[DONE]" in await fetch(self.port, CHAT, Conversation(0, 0).body(1))


@contextlib.asynccontextmanager
async def stub_engines(
    count: int, capacity_blocks: int = ENGINE_BLOCKS, step_s: float = 0.02
) -> AsyncIterator[list[int]]:
    module = "benchmarks.router.stub_engines"
    command: list[object] = [sys.executable, "-m", module, count, capacity_blocks, step_s]
    with running("The stub engines", command, LOAD_CORES) as process:

        async def ports() -> list[int]:
            lines = [line for line in process.output().splitlines() if line.startswith("[")]
            return json.loads(lines[0]) if lines else []

        await process.wait_until("start", ports)
        yield await ports()


@contextlib.asynccontextmanager
async def start_router(name: str, engine_ports: list[int]) -> AsyncIterator[Router]:
    port, admin_port = free_ports(2)
    with tempfile.TemporaryDirectory() as folder:
        command = _command(name, port, admin_port, engine_ports, Path(folder))
        with running(name, command, ROUTER_CORES) as process:
            router = Router(process, port, admin_port, engine_ports)
            if name in _ELASTICPD:
                await process.wait_until("turn everything on", router.is_exact)
            yield router


def our_command(
    port: int, admin_port: int, engines: list[str], simulated_model: str | None = None
) -> list[object]:
    model = (
        ("--model", simulated_model)
        if simulated_model
        else ("--model", MODEL, "--tokenizer", TOKENIZER)
    )
    return [
        Path(sys.executable).with_name("epd-proxy"),
        *("--host", "127.0.0.1", "--port", port, "--admin-port", admin_port),
        *model,
        *(f"--engine={engine}" for engine in engines),
    ]


def _command(
    name: str, port: int, admin_port: int, engine_ports: list[int], folder: Path
) -> list[object]:
    urls = [f"http://127.0.0.1:{each}" for each in engine_ports]
    if name in _ELASTICPD:
        command = our_command(port, admin_port, [f"combined={url}" for url in urls])
        if name in (WITH_OBJECTIVES, RELEASED[WITH_OBJECTIVES]):
            command += _OBJECTIVES
        if name == NO_RESUME:
            command.append("--no-resume")
        if name in RELEASED.values():
            command = ["env", f"PYTHONPATH={released.python_path()}", *command]
        return command
    if name == NGINX:
        servers = " ".join(f"server 127.0.0.1:{each};" for each in engine_ports)
        config = folder / "nginx.conf"
        config.write_text(_NGINX_CONFIG.format(folder=folder, servers=servers, port=port))
        return [peers.nginx(), "-p", folder, "-e", "stderr", "-c", config]
    package, policy = name.split()
    return [
        *(
            peers.python_peer(package) / "python",
            "-m",
            f"{package.replace('-', '_')}.launch_router",
        ),
        *("--host", "127.0.0.1", "--port", port, "--policy", policy, "--log-level", "error"),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", admin_port),
        *("--worker-startup-check-interval", 1, "--worker-urls", *urls),
    ]
