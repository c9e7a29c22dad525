"""Runs vLLM's own configuration, scheduler and connectors with no model, in vLLM's environment.

real_scheduler.py OUT, with a JSON list of jobs on stdin. A job has `argv`, `layers` and `prompts`.
For each, OUT gets its `error`, or its tier's size and each prompt's hits and batches of KV events.
"""

import json
import sys
import traceback
import types
from pathlib import Path

import msgspec
import torch
from vllm import SamplingParams
from vllm.distributed.kv_transfer.kv_connector.v1.example_connector import ExampleConnector
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import (
    MultiKVConnectorWorkerMetadata,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import (
    get_request_block_hasher,
    init_none_hash,
    resolve_kv_cache_block_sizes,
)
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, KVCacheTensor
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

# With these, a token's KV takes 1 KiB in each group of layers.
HEADS, HEAD_SIZE, WINDOW = 2, 64, 64
MAX_STEPS = 200


def stand_in_for_ucm():
    """UCM needs another Python and CUDA, so its class is vLLM's example of a storage connector."""
    module = types.ModuleType("ucm.integration.vllm.ucm_connector")
    module.UCMConnector = type("UCMConnector", (ExampleConnector,), {})
    sys.modules[module.__name__] = module


def configure(argv):
    parser, command = FlexibleArgumentParser(), ServeSubcommand()
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    args = parser.parse_args(argv)
    command.validate(args)
    args.model = args.model_tag
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config()
    config.kv_events_config.publisher = "null"
    return config


def cache_of(config, layers):
    cache = config.cache_config
    spec = AttentionSpec(
        block_size=cache.block_size, num_kv_heads=HEADS, head_size=HEAD_SIZE, dtype=torch.float32
    )
    kinds = {
        "full": FullAttentionManager.layer_config(spec),
        "window": SlidingWindowManager.layer_config(spec, sliding_window=WINDOW),
    }
    groups = [KVCacheGroup.from_layers({name: kinds[name]}) for name in layers]
    blocks = cache.num_gpu_blocks = cache.num_gpu_blocks_override
    page = spec.page_size_bytes
    tensors = [
        KVCacheTensor(size=page * blocks, layers=[n], layer_stride=page * blocks, block_stride=page)
        for n in layers
    ]
    return KVCacheConfig(num_blocks=blocks, kv_cache_tensors=tensors, kv_cache_groups=groups)


class Engine:
    """Its worker answers with token 7, and ends each copy in the step after the one that asked."""

    def __init__(self, config, layers):
        cache = cache_of(config, layers)
        block_size, hash_size = resolve_kv_cache_block_sizes(cache, config)
        self.scheduler = Scheduler(
            vllm_config=config,
            kv_cache_config=cache,
            structured_output_manager=StructuredOutputManager(config),
            collect_stats=True,
            block_size=block_size,
            hash_block_size=hash_size,
        )
        self.scheduler.kv_event_publisher = self
        self.hasher = get_request_block_hasher(hash_size, sha256)
        self.connectors = getattr(self.scheduler.connector, "_connectors", None)
        every = self.connectors or [self.scheduler.connector]
        self.place = [isinstance(each, OffloadingConnector) for each in every].index(True)
        self.tier = every[self.place].connector_scheduler
        self.batches, self.loads, self.stores, self.count = [], {}, {}, 0

    def publish(self, batch):
        self.batches.append(msgspec.msgpack.encode(batch).hex())

    def serve(self, tokens, salt):
        self.count, self.batches, hits = self.count + 1, [], {"device": 0, "host": 0}
        request = Request(
            request_id=str(self.count),
            prompt_token_ids=tokens,
            sampling_params=SamplingParams(max_tokens=20),
            pooling_params=None,
            cache_salt=salt,
            block_hasher=self.hasher,
        )
        self.scheduler.add_request(request)
        for _ in range(MAX_STEPS):
            if not (self.scheduler.has_requests() or self.loads or self.stores):
                return {"hits": hits, "batches": self.batches}
            for outputs in self.step().values():
                if stats := outputs.scheduler_stats:
                    hits["device"] += stats.prefix_cache_stats.hits
                    hits["host"] += stats.connector_prefix_cache_stats.hits
        raise TimeoutError(f"a prompt of {len(tokens)} tokens was not served")

    def step(self):
        scheduled = self.scheduler.schedule()
        asked = scheduled.kv_connector_metadata
        asked = asked.metadata[self.place] if self.connectors else asked
        done = OffloadingWorkerMetadata(dict.fromkeys(self.loads | self.stores, 1))
        if self.connectors:
            each = (done if n == self.place else None for n in range(len(self.connectors)))
            done = MultiKVConnectorWorkerMetadata(tuple(each))
        received = {job.req_id for job in self.loads.values()}
        self.loads, self.stores = asked.load_jobs, asked.store_jobs
        requests = [self.scheduler.requests[name] for name in scheduled.num_scheduled_tokens]
        output = ModelRunnerOutput(
            req_ids=[request.request_id for request in requests],
            sampled_token_ids=[[7] * (r.num_computed_tokens >= r.num_tokens) for r in requests],
            kv_connector_output=KVConnectorOutput(
                finished_recving=received, kv_connector_worker_meta=done
            ),
        )
        return self.scheduler.update_from_output(scheduled, output)


def run(job):
    try:
        engine = Engine(configure(job["argv"]), job["layers"])
        turns = [prompt | engine.serve(**prompt) for prompt in job["prompts"]]
    except (Exception, SystemExit):
        return {"error": traceback.format_exc()}
    (info,) = engine.tier.manager.config_info()
    return {"tier_bytes": int(info["cpu_kv_cache_size_bytes"]), "turns": turns}


if __name__ == "__main__":
    stand_in_for_ucm()
    init_none_hash(sha256)
    Path(sys.argv[1]).write_text(json.dumps([run(job) for job in json.load(sys.stdin)]))
