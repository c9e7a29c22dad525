"""Reads the engines' own metrics before, during and after a run."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from epd_lab.runs.model import EngineMetrics

_KV_USAGE = "vllm:kv_cache_usage_perc"
_GAUGES = {
    "kv_usage": _KV_USAGE,
    "running": "vllm:num_requests_running",
    "waiting": "vllm:num_requests_waiting",
}
_INTERVAL_S = 1.0
_TIMEOUT = aiohttp.ClientTimeout(total=3.0)


def parse_metrics(text: str) -> dict[str, float]:
    """Returns vLLM's metrics, each summed over its labels, and without histogram buckets."""
    # Buckets are most of a page, and parsing them would hold up a replay's requests.
    lines = [
        line
        for line in text.splitlines()
        if line.startswith("vllm:")
        and not line.split("{")[0].split()[0].endswith(("_bucket", "_created"))
    ]
    samples = defaultdict(list)
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            if math.isfinite(sample.value):
                samples[sample.name].append(float(sample.value))
    return {name: (fmean if name == _KV_USAGE else sum)(v) for name, v in samples.items()}


class MetricsScraper:
    def __init__(self, session: aiohttp.ClientSession, urls: Iterable[str]) -> None:
        self._session = session
        self.urls = list(urls)
        self._gauges: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    async def read(self) -> EngineMetrics:
        """Leaves out an engine that does not answer, or has no vLLM metrics."""
        readings = await asyncio.gather(*map(self._read_one, self.urls))
        return {url: found for url, found in zip(self.urls, readings, strict=True) if found}

    async def _read_one(self, url: str) -> dict[str, float]:
        try:
            async with self._session.get(f"{url}/metrics", timeout=_TIMEOUT) as response:
                return parse_metrics(await response.text())
        except (aiohttp.ClientError, OSError, ValueError):
            return {}

    async def sample_for_ever(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_S)
            for url, metrics in (await self.read()).items():
                for name, metric in _GAUGES.items():
                    if metric in metrics:
                        self._gauges[url][name].append(metrics[metric])

    def figures(self) -> dict[str, dict[str, float]]:
        return {
            url: {f"{name}_max": max(values) for name, values in gauges.items()}
            | {f"{name}_mean": fmean(values) for name, values in gauges.items()}
            for url, gauges in self._gauges.items()
        }
