"""Real vLLM with two data-parallel ranks, as the operator starts it, behind the router."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from epd_operator.desired.engine_command import (
    OWN_ADDRESS,
    EnginePorts,
    engine_commands,
    member_arguments,
)
from epd_operator.desired.stopping import AWAIT_IDLE
from epd_operator.desired.target import resolve
from tests.contract.stack import (
    POD_VARIABLES,
    REAL_VLLM,
    SERVED_NAME,
    TIMEOUT_S,
    USER_ARGS,
    client_for,
    eventually,
    kill,
    on_cpu,
    router_for,
    tools_tokenizer,
)
from tests.contract.test_examples import ask_real_parser
from tests.support.clusters import manifest, pool
from tests.support.cpu_vllm import BLOCK_SIZE, CPU_VARIABLES
from tests.support.engines import HOST, RunningEngine, events_of, killed_at_exit, tokenizer_folder
from tests.support.rig import words
from tests.support.vllm_install import MODEL

pytestmark = pytest.mark.slow

# The follower has an address of its own, as its pod would.
ADDRESSES = HOST, "127.0.0.2"


@pytest.fixture
def tokenizer(tmp_path_factory):
    return tools_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@contextmanager
def two_pod_engine(tokenizer):
    """Yields the leader and the follower."""
    resource = manifest(
        pool(dataParallel=2, nodes=2, gpus=0),
        model={"name": MODEL, "servedName": SERVED_NAME},
        engine={"args": [*USER_ARGS, f"--tokenizer={tokenizer}"]},
        kvTransfer={"connector": "nixl"},
    )
    pods = [RunningEngine.on_free_ports() for _ in ADDRESSES]
    command = engine_commands(resource, EnginePorts(http=pods[0].port))["main"]
    with ExitStack() as exits:
        for node, (pod, address) in enumerate(zip(pods, ADDRESSES, strict=True)):
            argv = member_arguments(on_cpu(command.argv[1:], "nixl"), node, "localhost")
            program = [REAL_VLLM, *(word.replace(OWN_ADDRESS, address) for word in argv)]
            environ = os.environ | command.env | dict.fromkeys(POD_VARIABLES, address)
            pod.process = exits.enter_context(killed_at_exit(program, env=environ | CPU_VARIABLES))
            exits.callback(kill, pod)
        pods[0].wait_until_healthy(TIMEOUT_S)
        yield pods


def complete(router, prompt, tokens=1):
    body = {"model": SERVED_NAME, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    reply = router.http.post("/v1/completions", json=body | {"ignore_eos": True})
    assert reply.status_code == 200, reply.text
    return reply


def rank_of(reply, header="x-epd-engine"):
    return reply.headers[header].rpartition("/")[2]


def hits_of(reply):
    """The tokens that the router predicted to be cached, and those that were."""
    real = reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    return int(reply.headers["x-epd-cached-tokens"]), real


def check_cache_hits(engine, tokenizer):
    with router_for({"combined": engine}, tokenizer, "--policy=round-robin") as router:
        prompts, hits = [words(count) for count in (70, 130, 200)], []
        # With three prompts and two ranks, each prompt comes to the other rank in the next round.
        for prompt in prompts * 4:
            reply = complete(router, prompt)
            hits.append((rank_of(reply), *hits_of(reply)))
        print("rank, predicted, real:", hits)
        assert all(predicted == real for _, predicted, real in hits)
        assert [real >= 2 * BLOCK_SIZE for _, _, real in hits] == [False] * 6 + [True] * 6

        def agrees():
            """The index is what each rank published, and the hits are what each one counted."""
            return all(
                rank["indexed_blocks"]
                and rank["hit_tokens"].get("device") == sum(h[2] for h in hits if h[0] == str(at))
                for at, rank in enumerate(router.state()["engines"][0]["ranks"])
            )

        assert len(router.state()["engines"][0]["ranks"]) == 2
        eventually(agrees, "the router has read each rank's counters")

    with router_for({"combined": engine}, tokenizer) as router:
        # A new router learns each rank's cache from its events alone.
        predicted, real = hits_of(complete(router, prompts[2]))
        assert 0 < predicted == real
        with ThreadPoolExecutor() as threads:
            replies = threads.map(lambda _: complete(router, words(), 16), range(2))
            assert set(map(rank_of, replies)) == {"0", "1"}
        (state,) = router.state()["engines"]
        pair = {"prefill": state["id"], "decode": state["id"]}
        assert router.admin.post("/probe", json=pair).json()["ok"]
    for rank in "01":
        pulled = {"engine": rank, "source": "external_kv_transfer"}
        assert engine.metric("vllm:prompt_tokens_by_source_total", **pulled) >= 200


def test_two_ranks_on_two_nodes_serve_hand_off_and_finish_their_streams(tokenizer):
    with two_pod_engine(tokenizer) as (leader, _), client_for(leader.port) as client:
        check_cache_hits(leader, tokenizer)
        body = {"prompt": "Once", "max_tokens": 60, "ignore_eos": True, "stream": True}
        on_follower = {"X-data-parallel-rank": "1"}
        with client.stream("POST", "/v1/completions", json=body, headers=on_follower) as stream:
            chunks = stream.iter_text()
            text = next(chunks)
            subprocess.run([sys.executable, "-c", AWAIT_IDLE, str(leader.port), "2", "60"])
            leader.process.terminate()
            text += "".join(chunks)
        assert events_of(text)[-1]["choices"][0]["finish_reason"] == "length"
        assert leader.process.wait(TIMEOUT_S) == 0


@pytest.fixture
def tiny_experts(tmp_path):
    """The configuration of a mixture-of-experts model of two layers."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer_folder() / name, tmp_path / name)
    config = json.loads((tokenizer_folder() / "config.json").read_text()) | {
        "architectures": ["MixtralForCausalLM"],
        "model_type": "mixtral",
        "num_hidden_layers": 2,
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def test_vllm_puts_the_ranks_on_the_gpus_that_the_operator_asks_for(tiny_experts, tmp_path):
    layouts = [
        ({"dataParallel": 16, "gpus": 8}, [range(8), range(8, 16)]),
        ({"args": ["-dp=4", "-dpl=2", "-tp=2"]}, [[0, 1], [2, 3]]),
        ({"dataParallel": 2, "gpus": 2}, [[0], [0], [1], [1]]),
    ]
    commands, expected = [], []
    for fields, pods in layouts:
        resource = manifest(
            pool(nodes=len(pods), **fields),
            model={"name": str(tiny_experts)},
            engine={"args": ["--enable-expert-parallel"]},
        )
        argv, gpus = engine_commands(resource)["main"].argv[1:], resolve(resource).pools[0].gpus
        for node, ranks in enumerate(pods):
            commands.append(member_arguments(argv, node, "leader"))
            place = {"ranks": list(ranks), "meets_at": "leader" if node else OWN_ADDRESS}
            expected.append(place | {"gpus": gpus, "leader_serves_all": True})
    assert json.loads(ask_real_parser("ranks", tmp_path / "out", json.dumps(commands))) == expected
