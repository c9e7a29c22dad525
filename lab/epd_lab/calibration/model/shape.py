"""A whole model's sizes, as the sums over its layers."""

from dataclasses import dataclass

from epd_lab.calibration.model.blocks import Cache


@dataclass(frozen=True)
class Weights:
    parameters: int = 0
    bytes: float = 0.0

    def plus(self, parameters: int, bits: float) -> "Weights":
        return Weights(self.parameters + parameters, self.bytes + parameters * bits / 8)


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    layers: int
    hidden_size: int
    heads: int
    max_model_len: int
    # Every token goes through these weights.
    shared: Weights
    # These are the weights of all routed experts together.
    experts: Weights
    # A step does not read these through: the embeddings, and an image encoder.
    idle: Weights
    active_expert_share: float
    caches: tuple[Cache, ...]
    state_bytes: int
    has_fp8_kv: bool
    # A profile's costs are linear in the context. Costs that are not are averaged over this length.
    context_tokens: int
    # Each of these is a reason to distrust the sizes.
    doubts: tuple[str, ...]

    @property
    def parameters(self) -> int:
        return self.shared.parameters + self.experts.parameters + self.idle.parameters

    @property
    def active_parameters(self) -> float:
        return self.shared.parameters + self.experts.parameters * self.active_expert_share

    @property
    def stored_bytes(self) -> float:
        return self.shared.bytes + self.experts.bytes + self.idle.bytes

    def bytes_read(self, tokens: int) -> float:
        """Returns the weights that a step reads. More tokens reach more experts."""
        reached = 1 - (1 - self.active_expert_share) ** tokens
        return self.shared.bytes + self.experts.bytes * reached

    @property
    def kv_bytes_per_token(self) -> int:
        """The KV that grows with the context, or that of the windows if there is no other."""
        growing = sum(cache.bytes_per_token for cache in self.caches if not cache.window)
        return round(growing or sum(cache.bytes_per_token for cache in self.caches))

    @property
    def bytes_per_request(self) -> float:
        """What a request holds besides the KV that grows: its windows and its recurrent state."""
        return self.state_bytes + sum(c.bytes_per_token * (c.window or 0) for c in self.caches)

    @property
    def is_linear(self) -> bool:
        return not self.state_bytes and not any(c.window or c.top_k for c in self.caches)

    @property
    def attention_flops_per_pair(self) -> float:
        return sum(c.flops_per_pair * c.read_share(self.context_tokens) for c in self.caches)

    def held_bytes_per_token(self, tensor_parallel: int = 1) -> float:
        """Returns the memory that a request holds on all GPUs, over its tokens."""
        shares = [cache.stored_share(self.context_tokens) for cache in self.caches]
        return self._per_token(shares, tensor_parallel)

    def read_bytes_per_token(self, tensor_parallel: int = 1) -> float:
        """Returns the memory that a request's step reads on all GPUs, over its tokens."""
        shares = [cache.read_share(self.context_tokens) for cache in self.caches]
        return self._per_token(shares, tensor_parallel)

    def _per_token(self, shares: list[float], tensor_parallel: int) -> float:
        return self.state_bytes / self.context_tokens + sum(
            cache.bytes_per_token * share * max(1, tensor_parallel / cache.shards)
            for cache, share in zip(self.caches, shares, strict=True)
        )
