"""Works out which kind of attention and of feed-forward block each layer has."""

from enum import Enum, auto

from epd_lab.calibration.model.config import Config, ConfigError, whole


class Mixer(Enum):
    """How a layer mixes a token with those before it."""

    FULL = auto()
    SLIDING = auto()
    RECURRENT = auto()
    NONE = auto()


class FeedForward(Enum):
    DENSE = auto()
    EXPERTS = auto()
    NONE = auto()


_MIXERS = {
    name: mixer
    for mixer, names in {
        Mixer.FULL: "full_attention attention * deepseek_sparse_attention indexed_attention",
        Mixer.SLIDING: "sliding_attention chunked_attention",
        Mixer.RECURRENT: "linear_attention mamba M",
        Mixer.NONE: "moe E mlp -",
    }.items()
    for name in names.split()
}
_LAYER_TYPE_KEYS = ("layer_types", "layers_block_type", "hybrid_override_pattern")


def expert_count(config: Config) -> int:
    names = "num_experts", "num_local_experts", "n_routed_experts", "num_routed_experts"
    count = config.size(*names, "moe_num_experts", default=0)
    return 0 if config.get("enable_moe_block", "use_moe") is False else count


def window_tokens(config: Config) -> int:
    if config.get("_chunked"):
        # Chunked attention keeps at most one chunk, as a sliding window keeps one window.
        return config.size("attention_chunk_size", default=0)
    window = config.size("sliding_window", "sliding_window_size", default=0)
    return 0 if config.get("use_sliding_window") is False else window


def mixers(config: Config) -> list[Mixer]:
    recurrent, sliding = _recurrent_layers(config), _sliding_layers(config)
    if names := config.per_layer(*_LAYER_TYPE_KEYS):
        if unknown := [name for name in names if str(name) not in _MIXERS]:
            raise ConfigError(f"layers of the type {str(unknown[0])[:40]!r} are not understood")
        kinds = [_MIXERS[name] for name in names]
        if Mixer.NONE in kinds and not config.get("_one_block_a_layer"):
            raise ConfigError(f"layers without attention are not understood in {config.family!r}")
        return kinds
    return [
        Mixer.RECURRENT if layer in recurrent else Mixer.SLIDING if layer in sliding else Mixer.FULL
        for layer in range(config.layers)
    ]


def compression_ratios(config: Config) -> list[int] | None:
    """Returns how many tokens share an entry of each layer's cache, if the model compresses."""
    ratios, rates = config.per_layer("compress_ratios"), config.get("compress_rates")
    names = config.per_layer("layer_types") or []
    if rates and not ratios:
        ratios = [0 if name == "sliding_attention" else rates.get(name) for name in names]
    return [whole("a layer's compression ratio", ratio) for ratio in ratios] if ratios else None


def _recurrent_layers(config: Config) -> set[int]:
    layers = set(range(config.layers))
    if listed := config.section("linear_attn_config").sequence("kda_layers"):
        return {number - 1 for number in listed}
    if flags := config.per_layer("attn_type_list"):
        return {layer for layer in layers if not flags[layer]}
    if interval := config.size("full_attention_interval", default=0):
        return {layer for layer in layers if (layer + 1) % interval}
    if period := config.size("attn_layer_period", default=0):
        offset = config.size("attn_layer_offset", default=0)
        return {layer for layer in layers if layer % period != offset}
    attending = config.sequence("attn_layer_indices")
    return set() if attending is None else layers - set(attending)


def _sliding_layers(config: Config) -> set[int]:
    layers = set(range(config.layers))
    pattern = config.get("sliding_window_pattern", "_sliding_window_pattern")
    if not window_tokens(config):
        return set()
    if flags := config.per_layer(
        "no_rope_layers" if config.get("_chunked") else "hybrid_layer_pattern"
    ):
        return {layer for layer in layers if flags[layer]}
    if pattern and isinstance(pattern, str):
        return {layer for layer in layers if pattern[layer % len(pattern)] == "L"}
    if pattern:
        return {layer for layer in layers if (layer + 1) % pattern}
    return layers - set(range(config.size("max_window_layers", default=0)))


def feed_forwards(config: Config) -> list[FeedForward]:
    if config.get("_one_block_a_layer"):
        if not (names := config.per_layer(*_LAYER_TYPE_KEYS)):
            raise ConfigError("hybrid_override_pattern is missing")
        kinds = dict.fromkeys(("moe", "E"), FeedForward.EXPERTS)
        kinds |= dict.fromkeys(("mlp", "-"), FeedForward.DENSE)
        return [kinds.get(name, FeedForward.NONE) for name in names]
    sparse = _expert_layers(config)
    if not expert_count(config):
        sparse = set()
    return [FeedForward.EXPERTS if n in sparse else FeedForward.DENSE for n in range(config.layers)]


def _expert_layers(config: Config) -> set[int]:
    """Starts from all layers, and applies each rule that the configuration has."""
    first = config.size(
        "first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", default=0
    )
    layers = set(range(first, config.layers)) - set(config.sequence("mlp_only_layers") or ())
    step = config.size(
        "decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval", default=1
    )
    layers = {layer for layer in layers if (layer + 1) % step == 0}
    if isinstance(config.get("moe_layer_freq"), list):
        flags = config.per_layer("moe_layer_freq") or []
        layers &= {layer for layer, flag in enumerate(flags) if flag}
    else:
        period = config.size("moe_layer_freq", "expert_layer_period", default=1)
        offset = config.size("expert_layer_offset", default=0)
        layers = {layer for layer in layers if layer % period == offset}
    if listed := config.get("moe_layers", "moe_layers_enum"):
        layers &= set(map(int, listed.split(",") if isinstance(listed, str) else listed))
    if names := config.per_layer("mlp_layer_types"):
        return {layer for layer, name in enumerate(names) if name != "dense"}
    return layers
