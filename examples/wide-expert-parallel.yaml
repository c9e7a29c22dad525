# DeepSeek-R1 with its experts spread over 16 GPUs on each side: two pods of eight H200s an engine.
# Create a ReadWriteMany claim named models first. DeepEP needs GPUDirect RDMA between the nodes.
apiVersion: elasticpd.dev/v1alpha1
kind: InferenceCluster
metadata: {name: deepseek}
spec:
  model:
    name: deepseek-ai/DeepSeek-R1
    cache: {claimName: models}
  engine:
    args: [--enable-expert-parallel, --max-model-len=65536, --reasoning-parser=deepseek_r1]
    startupTimeout: 60m
  pools:
  - name: prefill
    role: prefill
    nodes: 2
    gpus: 8
    dataParallel: 16
    args: [--all2all-backend=deepep_high_throughput]
  - name: decode
    role: decode
    nodes: 2
    gpus: 8
    dataParallel: 16
    args: [--all2all-backend=deepep_low_latency, --enable-dbo, --enable-eplb]
  kvTransfer: {rdmaResource: rdma/ib}
  slo: {ttft: 5s, tpot: 60ms}
