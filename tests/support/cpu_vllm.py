"""What real vLLM needs to run on a CPU, in a network of its own."""

BLOCK_SIZE = 32
CPU_ARGS = [
    "--dtype=float32",
    "--enforce-eager",
    f"--block-size={BLOCK_SIZE}",
    "--kv-cache-memory-bytes=200000000",
]
CPU_VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": "lo",
    "HF_HUB_OFFLINE": "1",
}
ISOLATE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
