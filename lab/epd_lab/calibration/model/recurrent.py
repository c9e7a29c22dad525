"""Sizes linear attention and Mamba, which keep a state for each request in place of KV."""

from epd_lab.calibration.model.blocks import Block, Module
from epd_lab.calibration.model.config import Config, ConfigError

_CONV_KERNEL_KEYS = "linear_conv_kernel_dim", "conv_kernel", "mamba_d_conv"


def recurrent(config: Config) -> Block:
    if config.get("linear_attn_config", "linear_num_heads"):
        return _kimi_delta(config)
    if config.get("linear_num_value_heads"):
        return _gated_delta_net(config)
    if config.get("mamba_d_state", "ssm_state_size"):
        return _mamba(config)
    raise ConfigError("the sizes of its linear-attention or Mamba layers are not understood")


def _gated_delta_net(config: Config) -> Block:
    key_size, heads = config.size("linear_key_head_dim"), config.size("linear_num_value_heads")
    keys = config.size("linear_num_key_heads") * key_size
    values = heads * config.size("linear_value_head_dim")
    parameters = config.hidden * (2 * keys + 3 * values + 2 * heads)
    state_bytes = _state_bytes(config, 2 * keys + values, values * key_size)
    return Block(Module.RECURRENT, parameters, state_bytes=state_bytes)


def _kimi_delta(config: Config) -> Block:
    hidden, linear = config.hidden, config.section("linear_attn_config")
    heads = config.size("linear_num_heads", default=0) or linear.size("num_heads")
    size = config.size("linear_head_dim", default=0) or linear.size("head_dim")
    width = heads * size
    low_rank = size * (hidden + width)
    gate = hidden * width if linear.get("use_full_rank_gate") else low_rank
    parameters = hidden * (4 * width + heads) + low_rank + gate
    # Checkpoints name these weights as they name attention's.
    state_bytes = _state_bytes(config, 3 * width, width * size)
    return Block(Module.ATTENTION, parameters, state_bytes=state_bytes)


def _mamba(config: Config) -> Block:
    hidden, state = config.hidden, config.size("mamba_d_state", "ssm_state_size")
    heads = config.size("mamba_num_heads", "mamba_n_heads", default=0)
    head_size = config.get("mamba_head_dim", "mamba_d_head")
    width = config.size("mamba_d_ssm", default=hidden * config.size("mamba_expand", default=2))
    if heads:
        width = heads * head_size if type(head_size) is int else width
        channels = width + 2 * state * config.size("mamba_n_groups", "n_groups", default=1)
        parameters = hidden * (channels + 2 * width + heads)
    else:
        # The first Mamba has no heads.
        channels, rank = width, config.size("mamba_dt_rank")
        parameters = width * (3 * hidden + 2 * rank + 3 * state)
    state_bytes = _state_bytes(config, channels, width * state)
    return Block(Module.RECURRENT, parameters, state_bytes=state_bytes)


def _state_bytes(config: Config, conv_channels: int, recurrent_values: int) -> int:
    dtype = config.get("mamba_ssm_cache_dtype", "mamba_ssm_dtype")
    is_float32 = dtype == "float32" if dtype else config.get("_float32_state")
    conv_values = conv_channels * (config.size(*_CONV_KERNEL_KEYS, default=4) - 1)
    return 2 * conv_values + (4 if is_float32 else 2) * recurrent_values
