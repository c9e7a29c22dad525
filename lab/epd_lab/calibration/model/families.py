"""The model families whose sizes have been checked, and what their configurations leave unsaid.

Each entry holds the values that `transformers` assumes for a missing key. A key that starts with
an underscore is ours, and states what the family's code does without any setting.
"""

from typing import Any

_TIED = {"tie_word_embeddings": True}
_UNGATED = {"_ungated_mlp": True}
_GEMMA = {**_TIED, "head_dim": 256}
_GATED_DELTA_NET = {
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}

FAMILIES: dict[str, dict[str, Any]] = {
    **{
        name: {}
        for name in (
            *("deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "kimi_k2"),
            *("glm4", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "gpt_oss"),
            *("granite", "granitemoe", "granitemoehybrid", "bamba", "jamba"),
            *(
                "llama",
                "nemotron-nas",
                "mimo_v2_flash",
                "minimax_m2",
                "minimax_m3",
                "minimax_m3_vl",
            ),
            *("ministral3", "mistral", "mixtral", "olmo2", "olmo3", "olmoe", "phi3", "phimoe"),
            *("qwen3_vl", "qwen3_vl_moe"),
        )
    },
    **{
        name: {"use_sliding_window": False} for name in ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
    },
    "bloom": _UNGATED | _TIED,
    "cohere": _TIED,
    "cohere2": {**_TIED, "sliding_window_pattern": 4},
    "falcon": _UNGATED | _TIED,
    "falcon_h1": {"_parallel_mamba": True},
    "gemma": _GEMMA,
    "gemma2": {**_GEMMA, "sliding_window_pattern": 2},
    "gemma3": {
        **_GEMMA,
        "sliding_window_pattern": 6,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
    },
    "gemma4": {**_GEMMA, "_mlp_beside_experts": True},
    "gpt2": _UNGATED | _TIED,
    "gpt_bigcode": _UNGATED | _TIED,
    "gpt_neox": _UNGATED,
    "kimi_linear": {"_float32_state": True},
    "llama4": {"n_shared_experts": 1, "sliding_window_pattern": 4, "_chunked": True},
    "nemotron": _UNGATED,
    "nemotron_h": {**_UNGATED, "_one_block_a_layer": True, "_float32_state": True},
    "opt": _UNGATED | _TIED,
    "phi": _UNGATED,
    "qwen3_5": _GATED_DELTA_NET,
    "qwen3_5_moe": _GATED_DELTA_NET,
    "qwen3_next": _GATED_DELTA_NET,
    "starcoder2": _UNGATED | _TIED,
}
