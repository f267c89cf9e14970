# Presets that shape keys cannot describe, in the words of each model's config.json. A key that is
# left out has transformers' default. The tests hold each to the model that transformers builds.
#   like: the preset whose config this one adds to

deepseek-v3:
  hub_name: deepseek-ai/DeepSeek-V3
  config: {model_type: deepseek_v3, num_hidden_layers: 61, hidden_size: 7168, num_attention_heads: 128, num_key_value_heads: 128, vocab_size: 129280,
           q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128,
           intermediate_size: 18432, first_k_dense_replace: 3, moe_intermediate_size: 2048, n_routed_experts: 256, n_shared_experts: 1,
           num_experts_per_tok: 8, n_group: 8, topk_group: 4, routed_scaling_factor: 2.5, scoring_func: sigmoid, norm_topk_prob: true,
           num_nextn_predict_layers: 1, rms_norm_eps: 1.0e-6, max_position_embeddings: 163840, rope_theta: 10000,
           rope_scaling: &yarn {type: yarn, factor: 40.0, original_max_position_embeddings: 4096, beta_fast: 32.0, beta_slow: 1.0, mscale: 1.0, mscale_all_dim: 1.0},
           quantization_config: &fp8_blocks {quant_method: fp8, activation_scheme: dynamic, weight_block_size: [128, 128]}}
deepseek-r1: {like: deepseek-v3, hub_name: deepseek-ai/DeepSeek-R1}
kimi-k2:
  like: deepseek-v3
  hub_name: moonshotai/Kimi-K2-Instruct
  config: {num_attention_heads: 64, num_key_value_heads: 64, vocab_size: 163840, first_k_dense_replace: 1, n_routed_experts: 384, n_group: 1, topk_group: 1,
           routed_scaling_factor: 2.827, num_nextn_predict_layers: 0, max_position_embeddings: 131072, rope_theta: 50000,
           rope_scaling: {<<: *yarn, factor: 32.0, beta_fast: 1.0}}
glm-5:
  hub_name: zai-org/GLM-5
  config: {model_type: glm_moe_dsa, num_hidden_layers: 78, hidden_size: 6144, num_attention_heads: 64, num_key_value_heads: 64, vocab_size: 154880,
           q_lora_rank: 2048, kv_lora_rank: 512, qk_nope_head_dim: 192, qk_rope_head_dim: 64, v_head_dim: 256, index_topk: 2048, index_n_heads: 32, index_head_dim: 128,
           intermediate_size: 12288, first_k_dense_replace: 3, moe_intermediate_size: 2048, n_routed_experts: 256, n_shared_experts: 1, num_experts_per_tok: 8,
           num_nextn_predict_layers: 1, max_position_embeddings: 202752, rope_theta: 1000000}

gpt-oss-20b:
  hub_name: openai/gpt-oss-20b
  config: {model_type: gpt_oss, num_hidden_layers: 24, hidden_size: 2880, num_attention_heads: 64, num_key_value_heads: 8, head_dim: 64, vocab_size: 201088,
           intermediate_size: 2880, num_local_experts: 32, num_experts_per_tok: 4, sliding_window: 128, attention_bias: true, swiglu_limit: 7.0,
           rms_norm_eps: 1.0e-5, max_position_embeddings: 131072, rope_theta: 150000,
           rope_scaling: {rope_type: yarn, factor: 32.0, original_max_position_embeddings: 4096, beta_fast: 32.0, beta_slow: 1.0, truncate: false},
           quantization_config: {quant_method: mxfp4}}
gpt-oss-120b: {like: gpt-oss-20b, hub_name: openai/gpt-oss-120b, config: {num_hidden_layers: 36, num_local_experts: 128}}

llama-4-scout:
  hub_name: meta-llama/Llama-4-Scout-17B-16E-Instruct
  config:
    model_type: llama4
    text_config: {num_hidden_layers: 48, hidden_size: 5120, num_attention_heads: 40, num_key_value_heads: 8, head_dim: 128, vocab_size: 202048,
                  intermediate_size: 8192, num_local_experts: 16, num_experts_per_tok: 1, attention_chunk_size: 8192, max_position_embeddings: 10485760,
                  rope_theta: 500000, rope_scaling: {rope_type: llama3, factor: 16.0, low_freq_factor: 1.0, high_freq_factor: 1.0, original_max_position_embeddings: 8192}}

gemma-3-27b:
  hub_name: google/gemma-3-27b-it
  config:
    model_type: gemma3
    text_config: {num_hidden_layers: 62, hidden_size: 5376, num_attention_heads: 32, num_key_value_heads: 16, head_dim: 128, intermediate_size: 21504,
                  sliding_window: 1024, query_pre_attn_scalar: 168, max_position_embeddings: 131072, rope_scaling: {rope_type: linear, factor: 8.0}}
    vision_config: {num_hidden_layers: 27, hidden_size: 1152, num_attention_heads: 16, intermediate_size: 4304, image_size: 896, patch_size: 14, vision_use_head: false}
gemma-4-26b-a4b:
  hub_name: google/gemma-4-26B-A4B
  config:
    model_type: gemma4
    text_config: {num_hidden_layers: 30, hidden_size: 2816, num_attention_heads: 16, num_key_value_heads: 8, head_dim: 256, vocab_size: 262144,
                  sliding_window: 1024, global_head_dim: 512, num_global_key_value_heads: 2, attention_k_eq_v: true, intermediate_size: 2112,
                  enable_moe_block: true, num_experts: 128, top_k_experts: 8, moe_intermediate_size: 704, hidden_size_per_layer_input: 0,
                  final_logit_softcapping: 30.0, max_position_embeddings: 262144}
    vision_config: {num_hidden_layers: 27, hidden_size: 1152, num_attention_heads: 16, num_key_value_heads: 16, head_dim: 72, intermediate_size: 4304}

qwen3-vl-8b:
  hub_name: Qwen/Qwen3-VL-8B-Instruct
  config:
    model_type: qwen3_vl
    text_config: {num_hidden_layers: 36, hidden_size: 4096, num_attention_heads: 32, num_key_value_heads: 8, head_dim: 128, vocab_size: 151936,
                  intermediate_size: 12288, max_position_embeddings: 262144, rope_theta: 5000000}
    vision_config: {depth: 27, hidden_size: 1152, intermediate_size: 4304, out_hidden_size: 4096}
qwen3.5-35b-a3b:
  hub_name: Qwen/Qwen3.5-35B-A3B
  config:
    model_type: qwen3_5_moe
    text_config: {num_hidden_layers: 40, hidden_size: 2048, num_attention_heads: 16, num_key_value_heads: 2, head_dim: 256, vocab_size: 248320,
                  full_attention_interval: 4, linear_num_key_heads: 16, linear_num_value_heads: 32, num_experts: 256, num_experts_per_tok: 8,
                  moe_intermediate_size: 512, shared_expert_intermediate_size: 512, mtp_num_hidden_layers: 1, max_position_embeddings: 262144, rope_theta: 10000000}
    vision_config: {depth: 27, hidden_size: 1152, intermediate_size: 4304, out_hidden_size: 2048}

nemotron-3-nano:
  hub_name: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
  config: {model_type: nemotron_h, hybrid_override_pattern: "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME", hidden_size: 2688, vocab_size: 131072,
           num_attention_heads: 32, num_key_value_heads: 2, head_dim: 128, mamba_num_heads: 64, mamba_head_dim: 64, ssm_state_size: 128, n_groups: 8,
           intermediate_size: 1856, n_routed_experts: 128, num_experts_per_tok: 6, moe_intermediate_size: 1856, moe_shared_expert_intermediate_size: 3712,
           routed_scaling_factor: 2.5, max_position_embeddings: 262144}

t5-v1.1-xxl:
  hub_name: google/t5-v1_1-xxl
  config: {model_type: t5, num_layers: 24, num_decoder_layers: 24, d_model: 4096, num_heads: 64, d_kv: 64, d_ff: 10240, vocab_size: 32128,
           feed_forward_proj: gated-gelu, tie_word_embeddings: false}
bert-base:
  hub_name: google-bert/bert-base-uncased
  config: {model_type: bert, num_hidden_layers: 12, hidden_size: 768, num_attention_heads: 12, intermediate_size: 3072, vocab_size: 30522, max_position_embeddings: 512}

phi-4:
  hub_name: microsoft/phi-4
  config: {model_type: phi3, num_hidden_layers: 40, hidden_size: 5120, num_attention_heads: 40, num_key_value_heads: 10, intermediate_size: 17920,
           vocab_size: 100352, max_position_embeddings: 16384, original_max_position_embeddings: 16384, rope_theta: 250000}
falcon-40b:
  hub_name: tiiuae/falcon-40b
  config: {model_type: falcon, num_hidden_layers: 60, hidden_size: 8192, num_attention_heads: 128, num_kv_heads: 8, new_decoder_architecture: true, vocab_size: 65024}
opt-1.3b:
  hub_name: facebook/opt-1.3b
  config: {model_type: opt, num_hidden_layers: 24, hidden_size: 2048, num_attention_heads: 32, ffn_dim: 8192, vocab_size: 50272}
bloom-3b:
  hub_name: bigscience/bloom-3b
  config: {model_type: bloom, n_layer: 30, hidden_size: 2560, n_head: 32, vocab_size: 250880}
pythia-1b:
  hub_name: EleutherAI/pythia-1b
  config: {model_type: gpt_neox, num_hidden_layers: 16, hidden_size: 2048, num_attention_heads: 8, intermediate_size: 8192, vocab_size: 50304, max_position_embeddings: 2048}

# Models that are often run with llama.cpp. Their sizes were checked only against published GGUF
# files' sizes, where those are known.
qwen2.5-coder-7b:
  hub_name: Qwen/Qwen2.5-Coder-7B-Instruct
  config: {model_type: qwen2, num_hidden_layers: 28, hidden_size: 3584, num_attention_heads: 28, num_key_value_heads: 4, intermediate_size: 18944,
           vocab_size: 152064, max_position_embeddings: 32768, rope_theta: 1000000}
qwen2.5-coder-14b:
  like: qwen2.5-coder-7b
  hub_name: Qwen/Qwen2.5-Coder-14B-Instruct
  config: {num_hidden_layers: 48, hidden_size: 5120, num_attention_heads: 40, num_key_value_heads: 8, intermediate_size: 13824}
qwen2.5-coder-32b: {like: qwen2.5-coder-14b, hub_name: Qwen/Qwen2.5-Coder-32B-Instruct, config: {num_hidden_layers: 64, intermediate_size: 27648}}
qwen3-coder-30b-a3b:
  hub_name: Qwen/Qwen3-Coder-30B-A3B-Instruct
  config: {model_type: qwen3_moe, num_hidden_layers: 48, hidden_size: 2048, num_attention_heads: 32, num_key_value_heads: 4, head_dim: 128, vocab_size: 151936,
           moe_intermediate_size: 768, num_experts: 128, num_experts_per_tok: 8, norm_topk_prob: true, max_position_embeddings: 262144, rope_theta: 10000000}
qwen3.6-35b-a3b: {like: qwen3.5-35b-a3b, hub_name: Qwen/Qwen3.6-35B-A3B}
qwen3.5-27b:
  hub_name: Qwen/Qwen3.5-27B
  config:
    model_type: qwen3_5
    text_config: {num_hidden_layers: 64, hidden_size: 5120, num_attention_heads: 24, num_key_value_heads: 4, head_dim: 256, vocab_size: 248320,
                  full_attention_interval: 4, linear_num_key_heads: 16, linear_num_value_heads: 48, intermediate_size: 17408,
                  max_position_embeddings: 262144, rope_theta: 10000000}
    vision_config: {depth: 27, hidden_size: 1152, intermediate_size: 4304, out_hidden_size: 5120}
qwen3.8-27b: {like: qwen3.5-27b}  # taken to have the same shape
mistral-small-24b:
  hub_name: mistralai/Mistral-Small-24B-Instruct-2501
  config: {model_type: mistral, num_hidden_layers: 40, hidden_size: 5120, num_attention_heads: 32, num_key_value_heads: 8, head_dim: 128, intermediate_size: 32768,
           vocab_size: 131072, sliding_window: null, max_position_embeddings: 32768, rope_theta: 100000000}
wizardlm-2-8x22b:
  config: {model_type: mixtral, num_hidden_layers: 56, hidden_size: 6144, num_attention_heads: 48, intermediate_size: 16384, vocab_size: 32000,
           max_position_embeddings: 65536}
gemma-2-9b:
  hub_name: google/gemma-2-9b-it
  config: {model_type: gemma2, num_hidden_layers: 42, hidden_size: 3584, num_attention_heads: 16, num_key_value_heads: 8, intermediate_size: 14336,
           vocab_size: 256000, max_position_embeddings: 8192}
gemma-3-12b:
  like: gemma-3-27b
  hub_name: google/gemma-3-12b-it
  config:
    text_config: {num_hidden_layers: 48, hidden_size: 3840, num_attention_heads: 16, num_key_value_heads: 8, head_dim: 256, intermediate_size: 15360,
                  sliding_window: 1024, max_position_embeddings: 131072, rope_scaling: {rope_type: linear, factor: 8.0}}
deepseek-coder-v2-lite:  # its own model_type is deepseek_v2, which has the same layers
  config: {model_type: deepseek_v3, num_hidden_layers: 27, hidden_size: 2048, num_attention_heads: 16, num_key_value_heads: 16, vocab_size: 102400,
           q_lora_rank: null, intermediate_size: 10944, first_k_dense_replace: 1, moe_intermediate_size: 1408, n_routed_experts: 64, n_shared_experts: 2,
           num_experts_per_tok: 6, n_group: 1, topk_group: 1, max_position_embeddings: 163840}

# Quantised checkpoints.
llama-3.1-70b-fp8:
  hub_name: nvidia/Llama-3.1-70B-Instruct-FP8
  config: {model_type: llama, num_hidden_layers: 80, hidden_size: 8192, num_attention_heads: 64, num_key_value_heads: 8, intermediate_size: 28672,
           vocab_size: 128256, rms_norm_eps: 1.0e-5, max_position_embeddings: 131072, rope_theta: 500000,
           rope_scaling: {rope_type: llama3, factor: 8.0, low_freq_factor: 1.0, high_freq_factor: 4.0, original_max_position_embeddings: 8192},
           quantization_config: {quant_method: modelopt, quant_algo: FP8, kv_cache_quant_algo: FP8}}
qwen3-235b-a22b-fp8:
  hub_name: Qwen/Qwen3-235B-A22B-FP8
  config: {model_type: qwen3_moe, num_hidden_layers: 94, hidden_size: 4096, num_attention_heads: 64, num_key_value_heads: 4, head_dim: 128, vocab_size: 151936,
           intermediate_size: 12288, moe_intermediate_size: 1536, num_experts: 128, num_experts_per_tok: 8, norm_topk_prob: true,
           max_position_embeddings: 40960, rope_theta: 1000000, quantization_config: *fp8_blocks}
qwen3-235b-a22b-nvfp4:
  like: qwen3-235b-a22b-fp8
  hub_name: nvidia/Qwen3-235B-A22B-NVFP4
  config: {quantization_config: {quant_method: modelopt, quant_algo: NVFP4, kv_cache_quant_algo: FP8}}
