"""Small configs of each kind of block, and the real transformers models that they describe."""

import torch
import transformers

SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "intermediate_size": 384,
    "vocab_size": 96,
    "pad_token_id": 0,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
LATENT = EXPERTS | {
    "num_key_value_heads": 8,
    "head_dim": 16,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "n_routed_experts": 8,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
KEYS = {
    "llama": {"attention_bias": True},
    "deepseek_v3": LATENT,
    "glm_moe_dsa": LATENT | {"index_n_heads": 4, "index_head_dim": 32, "index_topk": 1024},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": 16},
    "gemma3_text": {"sliding_window": 16, "sliding_window_pattern": 2},
    "gemma4_text": {
        "sliding_window": 16,
        "global_head_dim": 64,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "llama4_text": {
        "attention_chunk_size": 16,
        "no_rope_layer_interval": 2,
        "interleave_moe_layer_step": 2,
        "num_local_experts": 4,
        "num_experts_per_tok": 1,
        "intermediate_size_mlp": 512,
    },
    "qwen3_5_moe_text": EXPERTS
    | {
        "full_attention_interval": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 40,
        "linear_value_head_dim": 56,
        "num_experts": 8,
        "shared_expert_intermediate_size": 128,
    },
    "nemotron_h": EXPERTS
    | {
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "ME*-",
        "mamba_num_heads": 8,
        "mamba_head_dim": 40,
        "ssm_state_size": 24,
        "n_groups": 2,
        "chunk_size": 64,
        "moe_shared_expert_intermediate_size": 192,
    },
}
CONFIGS = {name: {"model_type": name} | SIZES | keys for name, keys in KEYS.items()}
CONFIGS["t5"] = {
    "model_type": "t5",
    "num_layers": 1,
    "d_model": 256,
    "num_heads": 8,
    "d_kv": 32,
    "d_ff": 384,
    "vocab_size": 96,
    "feed_forward_proj": "gated-silu",
    "dropout_rate": 0.0,
}
CONFIGS["bert"] = {
    "model_type": "bert",
    "num_hidden_layers": 1,
    "hidden_size": 256,
    "num_attention_heads": 8,
    "intermediate_size": 1024,
    "vocab_size": 96,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}


def real_model(values, *, device="meta", **options):
    config = transformers.AutoConfig.for_model(**values)
    if config.is_encoder_decoder:
        auto = transformers.AutoModelForSeq2SeqLM
    elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        auto = transformers.AutoModelForMaskedLM
    elif type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto = transformers.AutoModelForImageTextToText
    else:
        auto = transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device(device):
        return auto.from_config(config, **options)


def real_blocks(model):
    return [m for m in model.modules() if isinstance(m, transformers.GradientCheckpointingLayer)]


def run(model, tokens, **options):
    ids = torch.randint(1, 96, (1, tokens))
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, **inputs, **options)
