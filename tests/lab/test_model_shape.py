import itertools
import json

import pytest

from epd_lab.calibration.model.reading import model_shape, read_model_shape
from epd_lab.profiles import load_profile
from tests.lab.lab_helpers import lab, lab_json, mooncake_row, write_jsonl


def config(layers, hidden, heads, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    return {**sizes, "vocab_size": 65_024, **more}


GPT2 = {"n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": 1024, "vocab_size": 50_257}
NEWER_FALCON = {"multi_query": True, "new_decoder_architecture": True, "num_kv_heads": 8}


@pytest.mark.parametrize(
    ("model", "kv_bytes"),
    [
        (config(32, 4096, 32, num_key_value_heads=8, torch_dtype="float32"), 128 * 1024),
        (config(32, 4544, 71, multi_query=True), 8 * 1024),
        (config(60, 8192, 128, **NEWER_FALCON), 120 * 1024),
        (config(28, 4096, 32, multi_query_group_num=2), 28 * 1024),
        (GPT2, 36 * 1024),
    ],
)
def test_kv_is_sized_as_the_engine_stores_it(model, kv_bytes):
    assert model_shape(model).kv_bytes_per_token == kv_bytes


def test_latent_attention_is_sized_by_its_own_heads():
    ranks = {"q_lora_rank": 1536, "kv_lora_rank": 512}
    heads = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    experts = {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8}
    widths = {"moe_intermediate_size": 2048, "vocab_size": 129_280}
    deepseek_v3 = model_shape(config(61, 7168, 128, **ranks, **heads, **experts, **widths))
    assert deepseek_v3.kv_bytes_per_token == 61 * 576 * 2
    assert deepseek_v3.attention_flops_per_pair == 61 * 128 * 2 * (192 + 128)
    assert deepseek_v3.active_parameters == pytest.approx(37e9, rel=0.03)


def sizes(model_type, layers, hidden, heads, kv_heads, vocabulary, **more):
    known = {"model_type": model_type, "num_key_value_heads": kv_heads, "vocab_size": vocabulary}
    return config(layers, hidden, heads, **known, max_position_embeddings=131_072) | more


LLAMA_8B = sizes("llama", 32, 4096, 32, 8, 128_256, intermediate_size=14_336)
GPT_OSS = sizes("gpt_oss", 36, 2880, 64, 8, 201_088, head_dim=64, intermediate_size=2880) | {
    "num_local_experts": 128,
    "experts_per_token": 4,
    "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 18,
}
NEMOTRON = sizes("nemotron_h", 88, 4096, 32, 2, 131_072, head_dim=128) | {
    "hybrid_override_pattern": "ME" * 40 + "*" * 8,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "n_routed_experts": 512,
    "num_experts_per_tok": 22,
    "moe_intermediate_size": 2688,
    "moe_latent_size": 1024,
    "moe_shared_expert_intermediate_size": 5376,
}
QWEN_HYBRID = sizes("qwen3_5_moe_text", 40, 2048, 16, 2, 248_320, head_dim=256) | {
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "mamba_ssm_dtype": "float32",
}
GEMMA = sizes("gemma4_text", 30, 2816, 16, 8, 262_144, intermediate_size=2112) | {
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "attention_k_eq_v": True,
    "global_head_dim": 512,
    "num_global_key_value_heads": 2,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5,
    "sliding_window": 1024,
}
MAVERICK = sizes("llama4_text", 48, 5120, 40, 8, 202_048, intermediate_size=8192) | {
    "num_local_experts": 128,
    "num_experts_per_tok": 1,
    "interleave_moe_layer_step": 2,
    "intermediate_size_mlp": 16_384,
    "attention_chunk_size": 8192,
}
DEEPSEEK = sizes("deepseek_v32", 61, 7168, 128, 128, 129_280, intermediate_size=18_432) | {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "v_head_dim": 128,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "index_topk": 2048,
    "index_n_heads": 64,
    "index_head_dim": 128,
}
DEEPSEEK_V4 = sizes("deepseek_v4", 43, 4096, 64, 1, 129_280, head_dim=512, sliding_window=128) | {
    "q_lora_rank": 1024,
    "o_lora_rank": 1024,
    "o_groups": 8,
    "qk_rope_head_dim": 64,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
    "compress_ratios": [0, 0] + [4, 128] * 20 + [4, 0],
    "index_topk": 512,
    "index_n_heads": 64,
    "index_head_dim": 128,
}
GEMMA_3 = {"model_type": "gemma3_text", "head_dim": 128, "num_key_value_heads": 16} | {
    "num_hidden_layers": 62,
    "hidden_size": 5376,
    "num_attention_heads": 32,
    "intermediate_size": 21_504,
    "sliding_window": 1024,
}


@pytest.mark.parametrize(
    ("model", "billions", "kv_bytes"),
    [
        (LLAMA_8B, 8.03, 32 * 4096),
        (GPT_OSS, 116.8, 18 * 2048),
        (NEMOTRON, 120, 8 * 1024),
        ({"text_config": QWEN_HYBRID}, 35, 10 * 2048),
        ({"model_type": "gemma4", "text_config": GEMMA}, 25.2, 5 * 4096),
        ({"thinker_config": {"text_config": GEMMA_3}}, 27, 10 * 8192),
        ({"llm_config": MAVERICK}, 400, 12 * 4096),
        (DEEPSEEK, 671, 61 * (1152 + 132)),
        (DEEPSEEK_V4, 284, round(21 * (584 + 132) / 4 + 20 * 584 / 128)),
    ],
    ids=itertools.count(),
)
def test_layers_that_differ_add_up_to_the_published_size(model, billions, kv_bytes):
    shape = model_shape(model)
    assert shape.parameters == pytest.approx(billions * 1e9, rel=0.015)
    assert (shape.kv_bytes_per_token, shape.doubts) == (kv_bytes, ())


@pytest.mark.parametrize(
    ("count", "per_token"),
    [
        ("num_experts", "top_k_experts"),
        ("num_local_experts", "num_experts_per_tok"),
        ("n_routed_experts", "num_experts_per_token"),
        ("moe_num_experts", "moe_top_k"),
    ],
)
def test_experts_are_counted_in_each_spelling(count, per_token):
    mixtral = model_shape(LLAMA_8B | {"vocab_size": 32_000, count: 8, per_token: 2})
    assert (mixtral.parameters, mixtral.active_parameters) == pytest.approx((46.7e9, 12.8e9), 0.01)


@pytest.mark.parametrize(
    "rule",
    [
        {"first_k_dense_replace": 16},
        {"decoder_sparse_step": 2},
        {"moe_layer_freq": 2},
        {"moe_layer_freq": [0, 1] * 16},
        {"mlp_only_layers": list(range(16))},
        {"mlp_layer_types": ["dense", "sparse"] * 16},
        {"expert_layer_period": 2, "expert_layer_offset": 1},
        {"moe_layers_enum": ",".join(map(str, range(16)))},
    ],
    ids=itertools.count(),
)
def test_experts_may_be_in_only_half_of_the_layers(rule):
    shape = model_shape(LLAMA_8B | {"num_experts": 8, "num_experts_per_tok": 2} | rule)
    assert (shape.experts.parameters, shape.doubts) == (16 * 8 * 3 * 4096 * 14_336, ())


def test_a_configuration_saved_again_by_transformers_has_the_same_shape():
    own = {f"{n:02}": {"head_dim": 512, "num_key_value_heads": 2} for n in range(5, 30, 6)}
    gemma = GEMMA | {"global_head_dim": None, "num_global_key_value_heads": None}
    assert model_shape(gemma | {"per_layer_config": own}) == model_shape(GEMMA)
    names = {0: "sliding_attention", 4: "compressed_sparse", 128: "heavily_compressed"}
    named = {
        "compress_ratios": None,
        "compress_rates": {"compressed_sparse": 4, "heavily_compressed": 128},
        "layer_types": [names[ratio] for ratio in DEEPSEEK_V4["compress_ratios"]],
    }
    assert model_shape(DEEPSEEK_V4 | named) == model_shape(DEEPSEEK_V4)


def test_windows_and_states_are_held_for_each_request():
    windows, state = 25 * 8 * 512 * 2 * 1024, 30 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)
    assert model_shape(GEMMA).bytes_per_request == windows
    assert model_shape(QWEN_HYBRID).bytes_per_request == state
    assert model_shape(GEMMA, context_tokens=4096).held_bytes_per_token() == 20_480 + windows / 4096
    assert model_shape(GEMMA, context_tokens=512).held_bytes_per_token() == 20_480 + windows / 1024


@pytest.mark.parametrize(
    "window", [{"sliding_window": 4096, "use_sliding_window": False}, {"sliding_window": 131_072}]
)
def test_a_window_that_is_off_or_spans_the_context_is_full_attention(window):
    assert model_shape(LLAMA_8B | {"model_type": "qwen2", "sliding_window": 4096}).is_linear
    assert model_shape(LLAMA_8B | window) == model_shape(LLAMA_8B)


FP4 = {"num_bits": 4, "type": "float", "group_size": 16}
ATTENTION, MLP, VOCABULARY = 32 * 4096 * 10_240, 32 * 3 * 4096 * 14_336, 128_256 * 4096


@pytest.mark.parametrize(
    ("settings", "attention_bits", "mlp_bits"),
    [
        ({"quant_method": "fp8", "modules_to_not_convert": ["gate", "self_attn.q_norm"]}, 8, 8),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4.125, 4.125),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, 8, 8),
        (
            {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
            16,
            4.25,
        ),
        ({"config_groups": {"a": {"weights": FP4}}, "ignore": ["re:.*self_attn.*"]}, 16, 4.5),
        ({"config_groups": {"a": {"weights": FP4, "targets": ["re:.*mlp.*"]}}}, 16, 4.5),
        ({"quant_algo": "FP8", "exclude_modules": ["model.layers.1.*", "mtp.*"]}, 8.25, 8.25),
        (
            {
                "quantized_layers": {
                    f"model.layers.{n}.mlp": {"quant_algo": "FP8"} for n in range(32)
                }
            },
            16,
            8,
        ),
    ],
    ids=itertools.count(),
)
def test_only_the_quantized_weights_shrink(settings, attention_bits, mlp_bits):
    bits = ATTENTION * attention_bits + MLP * mlp_bits + 2 * VOCABULARY * 16
    assert model_shape(LLAMA_8B | {"quantization_config": settings}).stored_bytes == bits / 8


def test_fp8_kv_follows_the_flag_or_else_the_checkpoint(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(LLAMA_8B), encoding="utf-16")
    assert read_model_shape(path, "fp8").kv_bytes_per_token == 65_536
    settings = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    assert read_model_shape(path).kv_bytes_per_token == 65_536
    assert read_model_shape(path).stored_bytes == ATTENTION + MLP + 4 * VOCABULARY
    assert read_model_shape(path, "bfloat16").kv_bytes_per_token == 131_072
    assert model_shape(DEEPSEEK, "fp8").kv_bytes_per_token == 61 * (656 + 132)


@pytest.mark.parametrize(
    ("change", "code", "message"),
    [
        ({"model_type": "new"}, 0, "'new' have not been checked"),
        ({"zero_expert_count": 4}, 0, "not understood: zero_expert_count"),
        ({"audio_config": {"d_model": 1280}}, 0, "audio encoder are not counted"),
        ({"sliding_window": 4096}, 0, "512 MiB in windows"),
        ({"layer_types": ["conv"] * 32}, 2, "'conv' are not understood"),
        ({"layer_types": ["full_attention"]}, 2, "1 entries for 32 layers"),
        ({"layer_types": ["linear_attention"] * 32}, 2, "Mamba layers are not understood"),
        (NEMOTRON | {"hybrid_override_pattern": "ME" * 44}, 2, "no layer keeps KV"),
        ({"num_experts": 8}, 2, "num_experts_per_tok is missing"),
        ({"quantization_config": {"quant_method": "new"}}, 2, "quantization 'new' is not known"),
        ({"quantization_config": {"bits": 4, "kv_cache_quant_algo": "NVFP4"}}, 2, "--kv-cache"),
        ({"quantization_config": {"bits": 4, "ignore": ["re:("]}}, 2, "unexpected form"),
        ({"num_hidden_layers": 10**9}, 2, "the limit is 1,000"),
        ({"is_encoder_decoder": True}, 2, "encoder-decoder"),
    ],
    ids=itertools.count(),
)
def test_a_shape_that_is_not_understood_is_named(tmp_path, capsys, change, code, message):
    (path := tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | change))
    got, _, err = lab(capsys, "calibrate", "--config", path, "--gpu", "b200")
    assert (got, message in err) == (code, True), err


def test_fp8_kv_doubles_the_pool_and_reaches_the_planned_resource(tmp_path, capsys):
    (path := tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    profile, pools = tmp_path / "p.json", []
    for dtype in ("auto", "fp8"):
        flags = "--config", path, "--gpu=gb300", "--model=m", "--kv-cache-dtype", dtype
        report = lab_json(capsys, "calibrate", *flags, "--output", profile)
        pools.append(load_profile(str(profile)).predictor(1).kv_pool_tokens)
        assert ("kv_cache_dtype" in profile.read_text()) == (dtype == "fp8")
    assert pools[1] // 2 == pools[0]
    assert report["model"]["parameters"] == ATTENTION + MLP + 2 * VOCABULARY
    trace = write_jsonl(tmp_path / "t", [mooncake_row(0, 4096, [])])
    flags = "--trace", trace, "--gpus=1", "--max-num-seqs=16", "--ttft=200ms", "--duration=2s"
    plan = lab_json(capsys, "plan", *flags, "--profile", profile)
    assert "--kv-cache-dtype=fp8" in plan["resource"]["spec"]["engine"]["args"]
