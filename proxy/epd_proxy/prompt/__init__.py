"""Turns a request's body into its token count and chained block hashes."""

from epd_proxy.prompt.hasher import PromptHasher

__all__ = ["PromptHasher"]
