"""Reads a config.json, and adds up its layers."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from epd_lab.calibration.model import attention, feed_forward, layout
from epd_lab.calibration.model.blocks import Block, Module
from epd_lab.calibration.model.config import Config, ConfigError
from epd_lab.calibration.model.layout import FeedForward, Mixer
from epd_lab.calibration.model.quantization import PLAIN_BITS, Quantization
from epd_lab.calibration.model.recurrent import recurrent
from epd_lab.calibration.model.shape import ModelShape, Weights
from epd_lab.errors import InputError
from epd_lab.textfile import read_text

KV_CACHE_DTYPES = ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2")
DEFAULT_CONTEXT_TOKENS = 8192
_MAX_LAYERS = 1000


def read_model_shape(
    path: Path, kv_cache_dtype: str = "auto", context_tokens: int | None = None
) -> ModelShape:
    fields = _read_object(path)
    # NVIDIA's ModelOpt describes its quantization in a file of its own.
    beside = path.with_name(path.name.removesuffix("config.json") + "hf_quant_config.json")
    if not fields.get("quantization_config") and beside.is_file():
        fields["quantization_config"] = _read_object(beside)
    try:
        return model_shape(fields, kv_cache_dtype, context_tokens)
    except ConfigError as error:
        raise InputError(f"cannot size the model of {path}: {error}") from None
    except (ValueError, TypeError, AttributeError, IndexError, re.error) as error:
        raise InputError(f"{path} has a setting of an unexpected form: {error}") from None


def _read_object(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InputError(f"{path} is not a model's config.json: it holds no JSON object")
    return fields


def model_shape(
    fields: Mapping[str, Any], kv_cache_dtype: str = "auto", context_tokens: int | None = None
) -> ModelShape:
    config = Config(fields)
    if config.layers > _MAX_LAYERS:
        raise ConfigError(f"it has {config.layers:,} layers, and the limit is {_MAX_LAYERS:,}")
    if config.get("is_encoder_decoder"):
        raise ConfigError("it is an encoder-decoder model")
    quantization = Quantization(config)
    is_auto = kv_cache_dtype == "auto"
    has_fp8_kv = quantization.has_fp8_kv if is_auto else kv_cache_dtype.startswith("fp8")
    blocks = list(_blocks(config, 1 if has_fp8_kv else 2))

    vocabulary = config.size("vocab_size", "padded_vocab_size") * config.hidden
    shared, experts = Weights().plus(vocabulary, quantization.head_bits), Weights()
    for layer, block in blocks:
        bits = quantization.bits(block.module, layer)
        if block.module is Module.ROUTED_EXPERTS:
            experts = experts.plus(block.parameters, bits)
        else:
            shared = shared.plus(block.parameters, bits)
    encoder, doubts = _encoders(config)
    idle = encoder + _embeddings(config, vocabulary)

    names = "max_position_embeddings", "seq_length", "n_positions"
    max_model_len = config.size(*names, default=4096)
    caches = tuple(
        replace(cache, window=None) if (cache.window or 0) >= max_model_len else cache
        for _, block in blocks
        for cache in block.caches
    )
    if not any(cache.bytes_per_token for cache in caches):
        raise ConfigError("no layer keeps KV, and a profile needs a size of KV for each token")
    return ModelShape(
        layers=config.layers,
        hidden_size=config.hidden,
        heads=config.heads,
        max_model_len=max_model_len,
        shared=shared,
        experts=experts,
        idle=Weights().plus(idle, PLAIN_BITS),
        active_expert_share=feed_forward.active_expert_share(config),
        caches=caches,
        state_bytes=sum(block.state_bytes for _, block in blocks),
        has_fp8_kv=has_fp8_kv,
        context_tokens=context_tokens or min(DEFAULT_CONTEXT_TOKENS, max_model_len),
        doubts=(*config.doubts(), *doubts),
    )


def _blocks(config: Config, value_bytes: int) -> Iterator[tuple[int, Block]]:
    if searched := config.per_layer("block_configs"):
        for layer, fields in enumerate(searched):
            yield from ((layer, b) for b in _searched(config, layer, Config(fields), value_bytes))
        return
    ratios = layout.compression_ratios(config)
    mixers = [Mixer.FULL] * config.layers if ratios else layout.mixers(config)
    kinds = zip(mixers, layout.feed_forwards(config), strict=True)
    for layer, (mixer, feed) in enumerate(kinds):
        own = config.of_layer(layer)
        if ratios:
            yield layer, attention.compressed(own, ratios[layer])
        elif mixer in (Mixer.FULL, Mixer.SLIDING):
            yield layer, attention.attention(own, layer, mixer is Mixer.SLIDING, value_bytes)
        if mixer is Mixer.RECURRENT or config.get("_parallel_mamba"):
            yield layer, recurrent(own)
        if feed is FeedForward.EXPERTS:
            yield from ((layer, block) for block in feed_forward.experts(own, layer))
        elif feed is FeedForward.DENSE:
            yield layer, feed_forward.mlp(own, layer)


def _searched(config: Config, layer: int, own: Config, value_bytes: int) -> Iterator[Block]:
    """Sizes a layer of a model from an architecture search, which lists each layer's sizes."""
    mixer, feed = own.section("attention"), own.section("ffn")
    for part in (mixer, feed):
        if unknown := [key for key in ("replace_with_linear", "mamba", "moe") if part.get(key)]:
            raise ConfigError(f"`{unknown[0]}` in block_configs is not understood")
    if not mixer.get("no_op"):
        kv_heads = config.heads // mixer.size("n_heads_in_group")
        yield attention.grouped(config, layer, None, value_bytes, kv_heads)
    if not feed.get("no_op"):
        width = -(-int(2 * (feed.get("ffn_mult") or 0) * config.hidden / 3) // 256) * 256
        yield feed_forward.mlp(config, layer, width or feed.size("intermediate_size"))


def _embeddings(config: Config, vocabulary: int) -> int:
    """Counts the tables that are only looked up. A tied table is counted as the output layer."""
    per_layer = config.size("hidden_size_per_layer_input", default=0) * config.layers
    if per_layer:
        per_layer *= config.size("vocab_size_per_layer_input") + 3 * config.hidden
    return per_layer + (0 if config.get("tie_word_embeddings") else vocabulary)


def _encoders(config: Config) -> tuple[int, list[str]]:
    """Estimates an image encoder as a plain transformer, and names the encoders left out."""
    parameters, left_out = 0, ["audio"] if config.get("audio_config") else []
    if config.get("vision_config"):
        vision = config.section("vision_config")
        try:
            width = vision.size("embed_dim", "hidden_size", "vt_hidden_size")
            inner = vision.size("intermediate_size", "vt_intermediate_size", default=4 * width)
            layers = vision.size("depth", "num_hidden_layers", "vt_num_hidden_layers")
            parameters = layers * width * (4 * width + 2 * inner)
        except ConfigError:
            left_out.append("image")
    return parameters, [f"the weights of the {kind} encoder are not counted" for kind in left_out]
