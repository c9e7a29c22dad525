"""Sizes a model from its Hugging Face config.json: its weights, its caches and its work."""
