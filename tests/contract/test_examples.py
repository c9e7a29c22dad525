"""The engines of every example start with arguments that vLLM accepts."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from epd_lab.engine.options.config import configure
from epd_lab.errors import InputError
from epd_operator.desired.engine_command import engine_commands, member_arguments
from tests.contract.stack import CPU_VARIABLES, REAL_VLLM, ROOT

pytestmark = [pytest.mark.slow] if REAL_VLLM else []

BAD_FLAGS = [
    ["--no-such-flag"],
    ["--max-num-seqs=many"],
    ["--dtype=float8"],
    ["--kv-transfer-config={"],
    ['--kv-transfer-config={"kv_connector":"NixlConnector"}'],
    ['--kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"producer"}'],
    ['--kv-events-config={"enabled":true}'],
    ["--enable-auto-tool-choice"],
]
GOOD_FLAGS = [
    ["--max_model_len=32K", "-tp", "1", "-O3", "--no-enable-prefix-caching"],
    ["--kv-events-config.topic", "kv", "--kv_events_config.hwm=5", "--disable-log-requests"],
]


def ask_real_parser(question, output, stdin=""):
    script = ROOT / "tests" / "vllm" / "real_parser.py"
    command = [Path(REAL_VLLM).with_name("python"), "-P", script, question, output]
    subprocess.run(command, input=stdin, text=True, check=True, env=os.environ | CPU_VARIABLES)
    return output.read_text()


def simulated_error(argv):
    try:
        configure(argv, {})
    except InputError as error:
        return str(error)
    return None


def errors_of(commands, scratch):
    if REAL_VLLM:
        return json.loads(ask_real_parser("check", scratch / "errors", json.dumps(commands)))
    return [simulated_error(argv) for argv in commands]


def example_commands():
    for path in sorted((ROOT / "examples").glob("*.yaml")):
        for document in yaml.safe_load_all(path.read_text()):
            if document and document["kind"] == "InferenceCluster":
                commands = engine_commands(document)
                for pool in document["spec"]["pools"]:
                    argv, nodes = commands[pool["name"]].argv[1:], pool.get("nodes", 1)
                    for rank in range(nodes):
                        yield member_arguments(argv, rank, "leader") if nodes > 1 else argv


def test_the_examples_command_lines_are_accepted_and_bad_ones_are_not(tmp_path):
    examples = list(example_commands())
    assert any("--headless" in argv for argv in examples)
    good = examples + [["serve", "model", *flags] for flags in GOOD_FLAGS]
    commands = good + [["serve", "model", *flags] for flags in BAD_FLAGS]
    verdicts = list(zip(commands, errors_of(commands, tmp_path), strict=True))
    assert [(argv, error) for argv, error in verdicts if (argv in good) == bool(error)] == []
