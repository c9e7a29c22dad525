"""Turns a `vllm serve` command line and environment into the settings of an engine."""
