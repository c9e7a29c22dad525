"""`make local`: the router and simulated engines as plain processes. No root, no Kubernetes."""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

from e2e import chat
from e2e.sandbox.host import SandboxError, exit_with, free_ports, log_tail, say, wait_for

MODEL = "Qwen/Qwen3-8B"
HOST = "127.0.0.1"
KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


class Processes(ExitStack):
    """Commands from one folder. All of them end when the block does."""

    def __init__(self, programs: Path) -> None:
        super().__init__()
        self._programs = programs
        self._logs = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="elasticpd-")))
        self._running: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, program: str, args: list[str], env: Mapping[str, str]) -> None:
        with (self._logs / name).open("wb") as log:
            process = subprocess.Popen(
                [self._programs / program, *args],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._logs,
                env=os.environ | env,
            )
        self._running[name] = self.enter_context(process)
        self.callback(process.kill)

    def check(self) -> None:
        for name, process in self._running.items():
            if process.poll() is not None:
                raise SandboxError(f"The {name} exited:\n{log_tail(self._logs / name)}")

    def wait_until_healthy(self, url: str) -> None:
        def is_healthy() -> bool:
            self.check()
            return chat.is_healthy(url)

        wait_for(is_healthy, f"{url}/health")


def serve(processes: Processes, port: int = 0, *router_flags: str) -> tuple[str, str]:
    """Start an engine for each role, and the router. Return its data and admin URLs."""
    spare_port, admin_port, *ports = free_ports(2 + 2 * len(KV_ROLES))
    engines = {role: _start_engine(processes, role, ports.pop(), ports.pop()) for role in KV_ROLES}
    for url in engines.values():
        processes.wait_until_healthy(url)
    port = port or spare_port
    flags = [f"--host={HOST}", f"--port={port}", f"--admin-port={admin_port}", f"--model={MODEL}"]
    flags += ["--disaggregate=always", *(f"--engine={role}={url}" for role, url in engines.items())]
    processes.start("router", "epd-proxy", [*flags, *router_flags], {})
    url, admin_url = f"http://{HOST}:{port}", f"http://{HOST}:{admin_port}"
    processes.wait_until_healthy(url)

    def routes_to_all() -> bool:
        state = httpx.get(f"{admin_url}/state", trust_env=False).json()
        return sum(engine["routable"] for engine in state["engines"]) == len(engines)

    wait_for(routes_to_all, "the router to find every engine")
    return url, admin_url


def show_hand_off(url: str) -> None:
    hand_off = chat.stream_answer(url, MODEL)
    metrics = httpx.get(f"http://{hand_off.decode_engine}/metrics", trust_env=False)
    chat.report_transfer(hand_off, metrics.text)


def _start_engine(processes: Processes, role: str, port: int, side_channel_port: int) -> str:
    transfer = json.dumps({"kv_connector": "NixlConnector", "kv_role": KV_ROLES[role]})
    flags = [f"--host={HOST}", f"--port={port}", f"--kv-transfer-config={transfer}"]
    env = {
        "VLLM_NIXL_SIDE_CHANNEL_HOST": HOST,
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(side_channel_port),
    }
    args = ["engine", MODEL, "--enable-prompt-tokens-details", *flags]
    processes.start(f"{role} engine", "epd-lab", args, env)
    return f"http://{HOST}:{port}"


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m e2e.local", description=__doc__)
    parser.add_argument("--port", type=int, default=0, help="the router's (default: a free one)")
    parser.add_argument(
        "--once",
        action=argparse.BooleanOptionalAction,
        default=not (sys.stdin.isatty() and sys.stdout.isatty()),
        help="end after one answer (default: unless on a terminal)",
    )
    args = parser.parse_args()
    try:
        # Otherwise whatever holds the port would be taken for our router.
        socket.create_server((HOST, args.port)).close()
    except (OSError, OverflowError) as error:
        parser.error(f"cannot use --port {args.port}: {error}")
    return args


def main() -> None:
    args = _parse_arguments()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with Processes(Path(sys.executable).parent) as processes:
        say("Starting a prefill engine, a decode engine and the router")
        url, admin_url = serve(processes, args.port)
        show_hand_off(url)
        if args.once:
            print("\nTo keep them running: make local ARGS=--no-once")
            return
        with suppress(KeyboardInterrupt):
            print(f"\nTry these, or press Ctrl-C to end:\n\n  {chat.curl_command(url, MODEL)}")
            print(f"  curl {admin_url}/state\n  curl {admin_url}/metrics", flush=True)
            while True:
                time.sleep(1)
                processes.check()


if __name__ == "__main__":
    exit_with(main)
