"""Calibrates against an endpoint: it reads the engine's limits, and then probes the engine."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace

import httpx
from prometheus_client.parser import text_string_to_metric_families

from epd_lab.calibration.assembly import EngineSpec
from epd_lab.calibration.probing import (
    DECODE_TOKENS,
    MIN_PROMPT_TOKENS,
    ProbeLimits,
    Prober,
    probe_transfer,
)
from epd_lab.calibration.samples import Measurements
from epd_lab.errors import InputError
from epd_lab.replay.client import Client, base_url

PROBE_TIMEOUT_S = 600.0
ASSUMED_POOL_TOKENS = 100_000


@dataclass(frozen=True)
class ProbeTarget:
    endpoint: str
    model: str
    tensor_parallel: int
    max_prompt_tokens: int
    repeats: int
    decode_endpoint: str | None = None


async def measure(target: ProbeTarget, spec: EngineSpec) -> tuple[EngineSpec, Measurements]:
    api_key = os.environ.get("OPENAI_API_KEY")
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    decode_url = base_url(target.decode_endpoint) if target.decode_endpoint else None
    async with (
        Client(target.endpoint, target.model, api_key, PROBE_TIMEOUT_S) as client,
        httpx.AsyncClient(headers=headers, timeout=PROBE_TIMEOUT_S, trust_env=False) as http,
    ):
        model_len = (await client.check()).max_model_len
        pool, busy = await _pool_and_load(http, client.url)
        spec = replace(
            spec,
            max_model_len=spec.max_model_len or model_len,
            kv_pool_tokens=spec.kv_pool_tokens or pool,
        )
        limits = _limits(target, spec)
        prober = Prober(client, limits, lambda text: print(text, file=sys.stderr))
        await prober.run()
        samples = prober.samples
        if decode_url:
            samples += await probe_transfer(http, client.url, decode_url, target.model, limits)
    found = Measurements(target.model, notes=prober.notes)
    found.samples[target.tensor_parallel] = samples
    if busy:
        found.note(f"the engine was serving {busy} other requests, which inflates the times")
    return spec, found


def _limits(target: ProbeTarget, spec: EngineSpec) -> ProbeLimits:
    pool = spec.kv_pool_tokens or ASSUMED_POOL_TOKENS
    room = min(spec.max_model_len or pool, int(0.8 * pool)) - DECODE_TOKENS
    longest = min(target.max_prompt_tokens, room)
    if longest < MIN_PROMPT_TOKENS:
        raise InputError(f"probes need prompts of {MIN_PROMPT_TOKENS} tokens; only {longest} fit")
    step_tokens = spec.max_num_batched_tokens
    return ProbeLimits(longest, spec.max_num_seqs, pool, step_tokens, target.repeats)


def pool_tokens(cache_config: Mapping[str, str]) -> int:
    """Returns the KV pool's size from the labels of `vllm:cache_config_info`."""
    # Where layers differ, a token takes blocks in several groups, so the blocks overstate the pool.
    if (stated := cache_config.get("kv_cache_size_tokens", "")).isdecimal():
        return int(stated)
    return int(cache_config["block_size"]) * int(cache_config["num_gpu_blocks"])


async def _pool_and_load(http: httpx.AsyncClient, url: str) -> tuple[int | None, int]:
    """Returns the KV pool in tokens and the number of running requests, if /metrics has them."""
    pool, busy = None, 0
    try:
        text = (await http.get(f"{url}/metrics", timeout=10)).raise_for_status().text
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                if sample.name == "vllm:num_requests_running":
                    busy += int(sample.value)
                elif sample.name == "vllm:cache_config_info":
                    pool = pool_tokens(sample.labels)
    except (httpx.HTTPError, ValueError, KeyError):
        pass  # A router or a gateway has no such metrics. The profile then says "assumed".
    return pool, busy
