# Prefill and decode on AWS, with hand-offs over EFA. Install the EFA device plugin first.
apiVersion: elasticpd.dev/v1alpha1
kind: InferenceCluster
metadata: {name: efa}
spec:
  model: {name: Qwen/Qwen3-32B}
  pools:
  - {name: prefill, role: prefill, gpus: 4}
  - {name: decode, role: decode, gpus: 4}
  kvTransfer:
    rdmaResource: vpc.amazonaws.com/efa
    # Each pod's share of its node's cards: a p5.48xlarge has four for each GPU.
    rdmaDevices: 16
    config: {backends: [LIBFABRIC]}
