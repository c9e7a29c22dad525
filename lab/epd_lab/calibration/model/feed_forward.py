"""Sizes one layer's MLP or mixture of experts."""

from epd_lab.calibration.model.blocks import Block, Module
from epd_lab.calibration.model.config import Config, ConfigError
from epd_lab.calibration.model.layout import expert_count

_WIDTH_KEYS = "intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner"
_DENSE_WIDTH_KEYS = "intermediate_size_mlp", "dense_intermediate_size"
_SHARED_WIDTH_KEYS = (
    *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
    *("shared_intermediate_size", "share_expert_dim", "share_expert_dims"),
)
_EXPERTS_PER_TOKEN_KEYS = (
    *("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts"),
    *("moe_top_k", "moe_topk", "moe_k", "num_selected_experts"),
)


def active_expert_share(config: Config) -> float:
    if not (count := expert_count(config)):
        # A dense model of a family that has experts may still carry their settings.
        config.get(*_EXPERTS_PER_TOKEN_KEYS, "moe_intermediate_size")
        return 0.0
    return min(1, config.size(*_EXPERTS_PER_TOKEN_KEYS) / count)


def mlp(config: Config, layer: int, width: int | None = None) -> Block:
    width = width or config.size(
        *_DENSE_WIDTH_KEYS,
        # Granite's dense hybrids have only the shared expert.
        *(() if expert_count(config) else ("shared_intermediate_size",)),
        *_WIDTH_KEYS,
        default=4 * config.hidden,
    )
    shares_kv = layer >= config.layers - config.size("num_kv_shared_layers", default=0)
    if shares_kv and config.get("use_double_wide_mlp"):
        width *= 2
    return Block(Module.MLP, _matrices(config) * config.hidden * width)


def experts(config: Config, layer: int) -> list[Block]:
    if not (count := expert_count(config)):
        raise ConfigError("some layers have experts, but the number of experts is missing")
    # These matter only to dense layers, of which there may be none.
    config.get(*_DENSE_WIDTH_KEYS)
    hidden, matrices = config.hidden, _matrices(config)
    width = config.size("moe_intermediate_size", "expert_intermediate_size", *_WIDTH_KEYS)
    # Latent experts work in fewer dimensions, between two projections that all tokens use.
    latent = config.size("moe_latent_size", "routed_expert_hidden_size", default=0)
    names = "n_shared_experts", "num_shared_experts", "num_shared_expert", "moe_num_shared_experts"
    shared_width = config.size(*_SHARED_WIDTH_KEYS, default=width * config.size(*names, default=0))
    return [
        Block(Module.ROUTED_EXPERTS, count * matrices * (latent or hidden) * width),
        Block(Module.SHARED_EXPERTS, hidden * (matrices * shared_width + 2 * latent)),
        *([mlp(config, layer)] if config.get("_mlp_beside_experts") else []),
    ]


def _matrices(config: Config) -> int:
    return 2 if config.get("_ungated_mlp") else 3
