"""Specs that commit 5e7b66b ran. released_hashes.json holds what that commit computed for each."""

from tests.support.clusters import pool

LAYOUTS = {
    "lone": [pool()],
    "elastic": [pool(autoscale={"min": 0, "max": 8}, gpus=2)],
    "split": [pool("p", "prefill", gpus=2), pool("d", "decode", args=["-tp", "4"])],
    "unpaired": [pool("p", "prefill", nodes=2, gpus=8), pool("d", "decode", args=["-q=fp8"])],
}
MTP = '{"method": "mtp", "num_speculative_tokens": 2}'
ENGINE = {"name": "engine", "env": [{"name": "VLLM_KV_CACHE_LAYOUT", "value": "HND"}]}
POD = {"spec": {"containers": [ENGINE], "tolerations": [{"key": "spot"}]}}
ADAPTERS = [{"name": "sql", "source": "org/sql", "revision": "v1"}]
ARGUMENTS = {
    "plain": [],
    "dtypes": ["--dtype", "auto", "--kv_cache_dtype=fp8", "--block-size", "32"],
    "speculative": ["--speculative-config", MTP],
    "dotted": ["--speculative_config.method", "mtp", "--attention-config.flash_attn_version=3"],
    "short": ["-sc", MTP, "-ac.backend=FLASHINFER", "-O3"],
    "overrides": ['--hf-overrides={"a": 1} ', "--disable-hybrid-kv-cache-manager"],
    "offloading": ["--kv-offloading-size=16"],
    "sleep": ["--enable-sleep-mode"],
}
SETTINGS = {name: {"engine": {"args": args}} for name, args in ARGUMENTS.items()} | {
    "template": {"engine": {"podTemplate": POD, "gpuResource": "nvidia.com/mig-1g.10gb"}},
    "cache": {"model": {"name": "org/m", "cache": {"claimName": "c"}, "adapters": ADAPTERS}},
    "rdma": {"kvTransfer": {"rdmaResource": "rdma/ib"}},
    "mooncake": {"kvTransfer": {"connector": "mooncake"}},
    "ucm": {"kvStore": {"ucm": {"claimName": "kv"}}, "slo": {"tpot": "25ms"}},
}
SPECS = {
    f"{layout} {name}": {"pools": pools, **setting}
    for layout, pools in LAYOUTS.items()
    for name, setting in SETTINGS.items()
}
