"""The CPU tier against vLLM's own code. Runs only with real vLLM, so `make test` leaves it out.

With EPD_TEST_RECORD=1, it rewrites the recording that tests/router/cache/test_host_tier.py reads.
"""

import itertools
import json
import os
import random
import subprocess
from pathlib import Path

import pytest

from epd_core.quantities import MIB
from epd_core.roles import Role
from epd_lab.engine.core import Limits, Request, Scheduler
from epd_operator.desired.engine_command import engine_commands
from tests.contract.stack import REAL_VLLM, ROOT
from tests.engine.test_host_tier import serve
from tests.router.cache.support import CAPTURES, prompt_of
from tests.router.cache.test_host_tier import predicted_and_real
from tests.support.clusters import manifest, pool
from tests.support.cpu_vllm import CPU_VARIABLES
from tests.support.vllm_install import MODEL

pytestmark = pytest.mark.slow

BLOCK, GPU_BLOCKS, HOST_BLOCKS, ANSWER = 32, 24, 64, [7] * 20
ARGS = [f"--block-size={BLOCK}", f"--num-gpu-blocks-override={GPU_BLOCKS}", "--max-model-len=700"]
ARGS += ["--dtype=float32", "--enforce-eager", "--no-async-scheduling"]
# real_scheduler.py's blocks take 32 KiB.
TIER = {"cpu": {"size": "2Mi"}}


def run_in_vllm(jobs, folder):
    script, output = ROOT / "tests" / "vllm" / "real_scheduler.py", folder / "results.json"
    command = [Path(REAL_VLLM).with_name("python"), "-P", script, output]
    environ = os.environ | CPU_VARIABLES
    subprocess.run(command, input=json.dumps(jobs), text=True, check=True, env=environ)
    return json.loads(output.read_text())


def commands(*pools, args=(), **spec):
    resource = manifest(*pools, model={"name": MODEL}, engine={"args": [*ARGS, *args]}, **spec)
    return [command.argv[1:] for command in engine_commands(resource).values()]


def compositions():
    roles = [pool(str(role), role=str(role)) for role in Role]
    stores = TIER, TIER | {"ucm": {"claimName": "kv"}}
    transfers = [
        {"connector": "nixl"},
        {"connector": "mooncake"},
        {"rdmaResource": "vpc.amazonaws.com/efa", "config": {"backends": ["LIBFABRIC"]}},
        {"connector": "nixl", "config": {"kv_load_failure_policy": "recompute"}},
    ]
    for store, transfer in itertools.product(stores, transfers):
        yield from commands(*roles, kvStore=store, kvTransfer=transfer)
    for store in stores:
        yield from commands(kvStore=store)
    yield from commands(pool(replicas=2), args=["--kv-offloading-size=0.001953125"])


def conversations(turns):
    """Six at a time, under one system prompt or none, one of them with a salt."""
    source, prompts = random.Random(0), []
    histories = [[] for _ in range(6)]
    for _ in range(turns):
        number = source.randrange(len(histories))
        if not 0 < len(histories[number]) < 480:
            histories[number] = [9] * 70 * (number % 2)
        tokens = histories[number] + [source.randrange(10, 99)] * source.randrange(40, 150)
        # vLLM can load a prompt's last block too, which we never count on.
        tokens += [8] * (len(tokens) % BLOCK == 0)
        prompts.append({"tokens": tokens, "salt": None if number else "tenant"})
        histories[number] = tokens + ANSWER
    return prompts


def with_settings(argv, **settings):
    place = argv.index("--kv-transfer-config") + 1
    config = json.loads(argv[place])
    config["kv_connector_extra_config"] |= settings
    return [*argv[:place], json.dumps(config), *argv[place + 1 :]]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    (alone,), (paired,) = commands(kvStore=TIER), commands(pool(replicas=2), kvStore=TIER)
    variants = {
        "ours": (paired, ["full"]),
        "hashes only": (with_settings(alone, self_describing_kv_events=False), ["full"]),
        "chunks": (with_settings(alone, blocks_per_chunk=2), ["full"]),
        "sliding window": (
            [*alone, f"--num-gpu-blocks-override={2 * GPU_BLOCKS}"],
            ["window", "full"],
        ),
    }
    jobs = {
        name: {"argv": argv, "layers": layers, "prompts": conversations(300)}
        for name, (argv, layers) in variants.items()
    }
    for number, argv in enumerate(compositions()):
        jobs[number] = {"argv": argv, "layers": ["full"], "prompts": []}
    found = run_in_vllm(list(jobs.values()), tmp_path_factory.mktemp("vllm"))
    found = dict(zip(jobs, found, strict=True))
    if os.environ.get("EPD_TEST_RECORD"):
        lines = (json.dumps(turn, separators=(",", ":")) for turn in found["ours"]["turns"][:40])
        (CAPTURES / "kv-events-cpu-tier.jsonl").write_text("\n".join(lines) + "\n")
    return found


def test_vllm_accepts_every_composition_and_makes_a_tier_of_that_size(results):
    assert len(results) > 30
    assert [result["error"] for result in results.values() if "error" in result] == []
    assert {result["tier_bytes"] for result in results.values()} == {2 * MIB}


@pytest.mark.parametrize("variant", ["ours", "hashes only", "chunks"])
def test_the_index_predicts_each_hit_in_each_tier(results, variant):
    predicted, real, state = predicted_and_real(results[variant]["turns"], GPU_BLOCKS)
    assert (predicted, state) == (real, "exact")
    assert sum(host > 0 for _, host in real) > 100


def test_with_sliding_windows_the_prediction_is_an_upper_bound_and_says_so(results):
    predicted, real, state = predicted_and_real(results["sliding window"]["turns"], 2 * GPU_BLOCKS)
    assert state == "upper-bound"
    assert all(sum(ours) >= sum(theirs) for ours, theirs in zip(predicted, real, strict=True))
    assert sum(map(sum, predicted)) > sum(map(sum, real)) > 0


def test_the_simulated_engine_hits_where_vllm_does(results):
    # vLLM keeps one block of its pool empty.
    core, hits = Scheduler(Limits(GPU_BLOCKS - 1, BLOCK, 8, 2048, HOST_BLOCKS)), []
    for turn in (turns := results["ours"]["turns"]):
        hashes = prompt_of(turn["tokens"] + ANSWER, salt=turn["salt"]).hashes[1::2]
        serve(core, request := Request(len(turn["tokens"]), len(ANSWER), hashes))
        hits.append({"device": request.gpu_tokens, "host": request.host_tokens})
    assert hits == [turn["hits"] for turn in turns]
