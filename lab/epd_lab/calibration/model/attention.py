"""Sizes one layer's attention. The caches are those that vLLM allocates on a GPU."""

from epd_lab.calibration.model.blocks import Block, Cache, Module
from epd_lab.calibration.model.config import Config, ConfigError, whole
from epd_lab.calibration.model.layout import window_tokens

_KV_HEAD_KEYS = (
    *("num_key_value_heads", "num_kv_heads", "n_head_kv"),
    *("multi_query_group_num", "num_attention_groups"),
)
# DeepSeek's fp8 caches have a four-byte scale for each group of this many values.
_SCALE_GROUP = 128


def attention(config: Config, layer: int, is_sliding: bool, value_bytes: int) -> Block:
    window = (window_tokens(config) or None) if is_sliding else None
    if config.get("kv_lora_rank"):
        return _latent(config, layer, window, value_bytes)
    return grouped(config, layer, window, value_bytes)


def grouped(
    config: Config, layer: int, window: int | None, value_bytes: int, kv_heads: int | None = None
) -> Block:
    """Sizes multi-head, multi-query and grouped-query attention."""
    hidden, heads = config.hidden, config.heads
    stated_kv_heads = config.size(*_KV_HEAD_KEYS, default=heads)
    # Falcon's newer layout keeps `multi_query` set, and goes by its count of KV heads.
    has_one = config.get("multi_query") and not config.get("new_decoder_architecture")
    kv_heads = kv_heads or (1 if has_one else stated_kv_heads)
    names = "head_dim", "attention_head_dim", "kv_channels"
    key_size = config.size(*names, default=max(1, hidden // heads))
    keys_are_values = False
    if window:
        heads = config.size("swa_num_attention_heads", default=heads)
        kv_heads = config.size("swa_num_key_value_heads", default=kv_heads)
        key_size = config.size("swa_head_dim", default=key_size)
        value_size = config.size("swa_v_head_dim", "v_head_dim", default=key_size)
    else:
        keys_are_values = bool(config.get("attention_k_eq_v"))
        global_kv_heads = config.size("num_global_key_value_heads", default=kv_heads)
        kv_heads = global_kv_heads if keys_are_values else kv_heads
        key_size = config.size("global_head_dim", default=key_size)
        value_size = config.size("v_head_dim", default=key_size)
    kv_values = kv_heads * (key_size + value_size)
    gate = value_size if config.get("attn_output_gate", "attention_output_gate") else 0
    parameters = hidden * heads * (key_size + value_size + gate)
    flops = 2 * heads * (key_size + value_size)
    if layer >= config.layers - config.size("num_kv_shared_layers", default=0):
        # The layer attends to an earlier layer's cache.
        return Block(Module.ATTENTION, parameters, (Cache(0, flops, kv_heads, window),))
    parameters += hidden * (kv_heads * key_size if keys_are_values else kv_values)
    sparse = config.section("sparse_attention_config")
    flags = sparse.sequence("sparse_attention_freq") if sparse.get("use_sparse_attention") else None
    if not flags or not flags[layer]:
        cache = Cache(kv_values * value_bytes, flops, kv_heads, window)
        return Block(Module.ATTENTION, parameters, (cache,))
    index_size, index_heads = sparse.size("sparse_index_dim"), sparse.size("sparse_num_index_heads")
    top_k = sparse.size("sparse_topk_blocks") * sparse.size("sparse_block_size")
    caches = (
        Cache(kv_values * value_bytes, flops, kv_heads, top_k=top_k),
        Cache(2 * index_size, 2 * index_heads * index_size, shards=1),
    )
    return Block(Module.ATTENTION, parameters + hidden * (index_heads + 1) * index_size, caches)


def _latent(config: Config, layer: int, window: int | None, value_bytes: int) -> Block:
    """Sizes MLA, which stores one compressed vector for a token and expands it in each head."""
    hidden, heads = config.hidden, config.heads
    # These repeat, or are replaced by, the sizes below.
    config.get("head_dim", "qk_head_dim", *_KV_HEAD_KEYS)
    latent, plain, value = map(config.size, ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))
    rotary = whole("qk_rope_head_dim", config.get("qk_rope_head_dim"))
    queries, rank = heads * (rotary + plain), config.size("q_lora_rank", default=0)
    parameters = (
        (rank * (hidden + queries) or hidden * queries)
        + hidden * (latent + rotary)
        + latent * heads * (plain + value)
        + heads * value * hidden * (2 if config.get("mla_use_output_gate") else 1)
    )
    flops, token_bytes = 2 * (queries + heads * value), (latent + rotary) * value_bytes
    if not (top_k := config.size("index_topk", default=0)):
        return Block(Module.ATTENTION, parameters, (Cache(token_bytes, flops, 1, window),))
    if value_bytes == 1:
        # The rotary part of a sparse model's fp8 cache stays in 16 bits.
        token_bytes = _fp8_bytes(latent) + 2 * rotary
    caches = [Cache(token_bytes, flops, 1, window, top_k)]
    if _has_indexer(config, layer):
        index_heads, index_size = config.size("index_n_heads"), config.size("index_head_dim")
        parameters += rank * index_heads * index_size + hidden * (index_size + index_heads)
        caches.append(Cache(_fp8_bytes(index_size), 2 * index_heads * index_size, shards=1))
    return Block(Module.ATTENTION, parameters, tuple(caches))


def _has_indexer(config: Config, layer: int) -> bool:
    if kinds := config.per_layer("indexer_types", "index_topk_pattern"):
        return kinds[layer] not in ("shared", "S")
    offset = config.size("index_skip_topk_offset", default=2)
    return max(0, layer - offset + 1) % config.size("index_topk_freq", default=1) == 0


def compressed(config: Config, ratio: int) -> Block:
    """Sizes DeepSeek V4's attention: a short window, and one entry for every `ratio` tokens.

    Its cache is always in fp8, apart from the rotary values.
    """
    if config.size(*_KV_HEAD_KEYS, default=1) != 1:
        raise ConfigError("compressed attention with several KV heads is not understood")
    hidden, heads = config.hidden, config.heads
    size, rotary, rank = map(config.size, ("head_dim", "qk_rope_head_dim", "q_lora_rank"))
    parameters = (
        hidden * (rank + size)
        + rank * heads * size
        + config.size("o_lora_rank") * (heads * size + config.size("o_groups") * hidden)
    )
    entry_bytes, flops = size + rotary + 8, 4 * heads * size
    caches = [Cache(entry_bytes, flops, 1, window_tokens(config) or None)]
    if ratio == 4:
        index_heads, index_size = config.size("index_n_heads"), config.size("index_head_dim")
        # At this ratio the windows overlap, which doubles the compressors' width.
        parameters += 4 * hidden * (size + index_size) + index_heads * (rank * index_size + hidden)
        top_k = config.size("index_topk") * ratio
        caches.append(Cache(entry_bytes / ratio, flops / ratio, 1, top_k=top_k))
        caches.append(
            Cache(_fp8_bytes(index_size) / ratio, 2 * index_heads * index_size / ratio, 1)
        )
    elif ratio > 1:
        parameters += 2 * hidden * size
        caches.append(Cache(entry_bytes / ratio, flops / ratio, 1))
    return Block(Module.ATTENTION, parameters, tuple(caches))


def _fp8_bytes(values: int) -> int:
    return values + 4 * -(-values // _SCALE_GROUP)
