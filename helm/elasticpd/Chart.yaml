apiVersion: v2
name: elasticpd
description: An operator for elastic prefill/decode serving with vLLM
type: application
version: 0.2.0
appVersion: "0.2.0"
# Engine pods use the preStop `sleep` action.
kubeVersion: ">=1.30.0-0"
keywords: [vllm, llm, inference, operator]
