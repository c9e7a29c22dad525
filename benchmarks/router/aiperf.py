"""NVIDIA's aiperf, as a user would run it, against the router and simulated engines."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.router import peers
from benchmarks.router.client import fetch
from benchmarks.router.processes import LOAD_CORES, ROUTER_CORES, running
from benchmarks.router.report import Section, Target
from benchmarks.router.routers import our_command
from benchmarks.router.workload import MODEL, TOKENIZER
from e2e.sandbox.host import free_ports

_REQUESTS = 200
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
_TIMEOUT_S = 420


async def measure(_: int) -> Section:
    program = peers.python_peer("aiperf") / "aiperf"
    port, admin_port = free_ports(2)
    with contextlib.ExitStack() as stack:
        engines = [await _start_engine(stack, role) for role in _KV_ROLES]
        command = our_command(port, admin_port, engines)
        router = stack.enter_context(running("The router", command, ROUTER_CORES))

        async def is_serving() -> bool:
            await fetch(port, "/health")
            return True

        await router.wait_until("start", is_serving)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        results = await _profile(program, port, folder)
    answered = results["request_count"]["avg"]
    figures = {"answered": answered, "tokens per answer": results["output_sequence_length"]["avg"]}
    target = Target("Requests that failed", _REQUESTS - answered, 0, "")
    return Section(
        "aiperf, streamed chat through a simulated hand-off", {"aiperf": figures}, [target]
    )


async def _start_engine(stack: contextlib.ExitStack, role: str) -> str:
    port, side_channel_port = free_ports(2)
    transfer = json.dumps({"kv_connector": "NixlConnector", "kv_role": _KV_ROLES[role]})
    command = [
        *("env", "VLLM_NIXL_SIDE_CHANNEL_HOST=127.0.0.1"),
        f"VLLM_NIXL_SIDE_CHANNEL_PORT={side_channel_port}",
        *(sys.executable, "-m", "epd_lab", "engine", MODEL, "--host", "127.0.0.1", "--port", port),
        *("--kv-transfer-config", transfer),
    ]
    engine = stack.enter_context(running(f"The {role} engine", command, LOAD_CORES))
    await engine.wait_until("start", lambda: fetch(port, "/v1/models"))
    return f"{role}=http://127.0.0.1:{port}"


async def _profile(program: Path, port: int, folder: Path) -> dict[str, dict[str, float]]:
    command = [
        *(program, "profile", "--model", MODEL, "--tokenizer", TOKENIZER),
        *("--url", f"http://127.0.0.1:{port}", "--endpoint-type", "chat", "--streaming"),
        *("--concurrency", 16, "--request-count", _REQUESTS, "--isl", 1000, "--osl", 64),
        *("--extra-inputs", "ignore_eos:true", "--use-server-token-count"),
        # It would otherwise look for exporters on ports that are not ours.
        *("--no-gpu-telemetry", "--no-server-metrics"),
        *("--ui-type", "none", "--workers-max", 1, "--artifact-dir", folder),
    ]
    with running("aiperf", command, LOAD_CORES | ROUTER_CORES) as aiperf:
        await aiperf.wait_for_exit(_TIMEOUT_S)
    results: dict[str, dict[str, float]] = json.loads(
        (folder / "profile_export_aiperf.json").read_text()
    )
    return results
