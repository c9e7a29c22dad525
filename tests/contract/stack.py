"""A prefill engine, a decode engine and routers, as processes, with the operator's arguments.

The engines are simulated, unless `python -m tests.vllm` has named a real vLLM in the environment.
"""

import json
import os
import re
import shutil
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from e2e.sandbox.host import free_port
from epd_core.roles import Role
from epd_operator.desired.engine_command import EnginePorts, engine_commands
from tests.support.cpu_vllm import BLOCK_SIZE, CPU_ARGS, CPU_VARIABLES
from tests.support.engines import HOST, RunningEngine, killed_at_exit, tokenizer_folder
from tests.support.vllm_install import MODEL

ROOT = Path(__file__).parents[2]
TOOLS_TEMPLATE = ROOT / "tests" / "router" / "cache" / "data" / "tools.jinja"
REAL_VLLM_VARIABLE = "EPD_TEST_VLLM"
REAL_VLLM = os.environ.get(REAL_VLLM_VARIABLE)
SERVED_NAME = "smol"
# Small enough for a test to fill.
KV_BLOCKS = 40
TIMEOUT_S = 400 if REAL_VLLM else 60

# What a user would write in `spec.engine.args`.
USER_ARGS = [
    f"--max-model-len={KV_BLOCKS * BLOCK_SIZE * 3 // 4}",
    f"--num-gpu-blocks-override={KV_BLOCKS}",
    "--max-num-seqs=8",
    "--enable-auto-tool-choice",
    "--tool-call-parser=pythonic",
]
# With these and `reciting_tokenizer`, an engine reasons and calls tools when told what to recite.
PARSERS = ["--reasoning-parser=qwen3", "--tool-call-parser=hermes"]
if REAL_VLLM:
    PARSERS += ["--enable-trace-replay", "--middleware=tests.vllm.reciting.Middleware"]
# The parsers need these tokens, which take the places of some that no test uses.
MARKERS = {
    "<repo_name>": "<think>",
    "<reponame>": "</think>",
    "<file_sep>": "<tool_call>",
    "<filename>": "</tool_call>",
}
CPU_TRANSFER = {"nixl": {"num_threads": 0}, "mooncake": {}}
# The pod sets these to its own address.
POD_VARIABLES = {"VLLM_HOST_IP": HOST, "VLLM_NIXL_SIDE_CHANNEL_HOST": HOST}


def eventually(condition, what):
    deadline = time.monotonic() + TIMEOUT_S
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if condition():
                return
        time.sleep(0.05)
    raise TimeoutError(f"gave up waiting until {what}")


def client_for(port):
    return httpx.Client(base_url=f"http://{HOST}:{port}", timeout=TIMEOUT_S, trust_env=False)


def tools_tokenizer(folder):
    """The model's tokenizer. Its own template drops tools, so it gets one that prints them."""
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        shutil.copyfile(tokenizer_folder() / name, folder / name)
    shutil.copy(TOOLS_TEMPLATE, folder / "chat_template.jinja")
    return folder


def reciting_tokenizer(folder):
    """The same, with tokens for reasoning and tool calls. As in Qwen's, they are not special."""
    tools_tokenizer(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        text = (folder / name).read_text()
        for old, new in MARKERS.items():
            text = text.replace(f'"{old}"', f'"{new}"')
        settings = json.loads(text)
        for token in settings.get("added_tokens") or settings["added_tokens_decoder"].values():
            token["special"] &= token["content"] not in MARKERS.values()
        settings.pop("additional_special_tokens", None)
        (folder / name).write_text(json.dumps(settings))
    return folder


def _resource(connector, tokenizer):
    return {
        "apiVersion": "elasticpd.dev/v1alpha1",
        "kind": "InferenceCluster",
        "metadata": {"name": "contract"},
        "spec": {
            "model": {"name": MODEL, "servedName": SERVED_NAME},
            "engine": {"args": [*USER_ARGS, f"--tokenizer={tokenizer}"]},
            "pools": [{"name": role, "role": role, "replicas": 1} for role in Role],
            "kvTransfer": {"connector": connector},
        },
    }


def on_cpu(argv, connector):
    argv = [*argv, *CPU_ARGS]
    place = argv.index("--kv-transfer-config") + 1
    transfer = json.loads(argv[place]) | {"kv_buffer_device": "cpu"}
    transfer.setdefault("kv_connector_extra_config", {}).update(CPU_TRANSFER[connector])
    argv[place] = json.dumps(transfer)
    return argv


def _program(argv):
    """Real vLLM has a private network. The simulated one has none, so it stays on loopback."""
    if REAL_VLLM:
        return [REAL_VLLM, *argv]
    argv = [re.sub(r"tcp://\*:\d+", f"tcp://{HOST}:*", argument) for argument in argv]
    return [sys.executable, "-m", "epd_lab", "engine", *argv, f"--host={HOST}"]


@contextmanager
def _engine(role, connector, tokenizer, flags):
    engine = RunningEngine.on_free_ports()
    ports = EnginePorts(
        http=engine.port,
        kv_events=engine.kv_events_port,
        kv_replay=engine.kv_replay_port,
        side_channel=free_port(),
        bootstrap=engine.bootstrap_port,
    )
    command = engine_commands(_resource(connector, tokenizer), ports)[role]
    program = _program(on_cpu([*command.argv[1:], *flags], connector))
    environ = os.environ | command.env | POD_VARIABLES | CPU_VARIABLES
    if REAL_VLLM:
        environ["PYTHONPATH"] = str(ROOT)
    with killed_at_exit(program, env=environ) as engine.process:
        try:
            yield engine
        finally:
            kill(engine)


def kill(engine):
    """Sends SIGKILL to the server and to its child, vLLM's engine core."""
    if engine.process.poll() is None:
        server = psutil.Process(engine.process.pid)
        for process in [server, *server.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@dataclass
class Router:
    http: httpx.Client
    admin: httpx.Client

    def state(self):
        return self.admin.get("/state").json()

    def knows_the_caches(self):
        state = self.state()
        exact = all(e["routable"] and e["kv_events"] == "exact" for e in state["engines"])
        return exact and state["tokenizer"] == "ready"


@contextmanager
def router_for(engines, tokenizer, *flags):
    port, admin_port = free_port(), free_port()
    command = [
        *(sys.executable, "-m", "epd_proxy", f"--model={SERVED_NAME}", f"--host={HOST}"),
        *(f"--port={port}", f"--admin-port={admin_port}", f"--tokenizer={tokenizer}", *flags),
        *(f"--engine={role}={e.url},bootstrap={e.bootstrap_port}" for role, e in engines.items()),
    ]
    with killed_at_exit(command), client_for(port) as http, client_for(admin_port) as admin:
        router = Router(http, admin)
        eventually(router.knows_the_caches, "the router follows KV events with its tokenizer")
        yield router


@dataclass
class Stack:
    prefill: RunningEngine
    decode: RunningEngine
    # Hands off every request that it can.
    router: Router
    # Straight to the engines.
    to_prefill: httpx.Client
    to_decode: httpx.Client

    def is_idle(self):
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        engines = (self.prefill, self.decode)
        return not any(engine.metric(f"vllm:{gauge}") for engine in engines for gauge in gauges)

    def pulled_tokens(self):
        return self.decode.metric(
            "vllm:prompt_tokens_by_source_total", source="external_kv_transfer"
        )


@contextmanager
def running_engines(roles, connector, tokenizer, *flags, each=None):
    """All engines get `flags`. `each` has a list of further flags for each one."""
    with ExitStack() as exits:
        engines = [
            exits.enter_context(_engine(role, connector, tokenizer, [*flags, *own]))
            for role, own in zip(roles, each or [()] * len(roles), strict=True)
        ]
        for engine in engines:
            engine.wait_until_healthy(TIMEOUT_S)
        yield engines


@contextmanager
def running_stack(connector, tokenizer):
    with ExitStack() as exits:
        roles = "prefill", "decode"
        started = exits.enter_context(running_engines(roles, connector, tokenizer))
        engines = dict(zip(roles, started, strict=True))
        flags = f"--connector={connector}", "--disaggregate=always"
        router = exits.enter_context(router_for(engines, tokenizer, *flags))
        clients = [exits.enter_context(client_for(engine.port)) for engine in engines.values()]
        yield Stack(*engines.values(), router, *clients)
