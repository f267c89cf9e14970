# The architectures that are read without transformers, by `model_type`. From the
# configuration_*.py and modeling_*.py files of transformers; the tests count real models of each.
# Any other is read off the real model, so a new architecture needs no entry here.
#   like:     the entry that it adds to
#   defaults: the keys that it reads beside the basic sizes, each with what transformers assumes
#   renamed:  a word of config_blocks.py, and the key that holds it
#   fixed:    words of config_blocks.py that hold whatever config.json says
#   unread:   switches that are not read here, with their defaults. If one is on, the model is built
#   note:     what is simplified, for the user to see
#   text, tower: of a multimodal model, its language model and its formula in towers.py

gpt2:
  fixed: {family: gpt, learned_positions: true, qkv_bias: true, o_bias: true, mlp_bias: true}
  defaults: {tie_word_embeddings: true, n_positions: 1024, n_inner: null}
gpt_bigcode: {like: gpt2, defaults: {multi_query: true, num_key_value_heads: null}}
opt:
  fixed: {family: gpt, learned_positions: true, extra_rows: 2}
  defaults: {tie_word_embeddings: true, max_position_embeddings: 2048, ffn_dim: 3072, enable_bias: true, word_embed_proj_dim: null,
             layer_norm_elementwise_affine: true}
  renamed: {qkv_bias: enable_bias, o_bias: enable_bias, mlp_bias: enable_bias}
bloom:
  fixed: {family: gpt, rotary: false, qkv_bias: true, o_bias: true, mlp_bias: true, extra_rows: 2}
  defaults: {tie_word_embeddings: true, seq_length: 2048}
  note: The adding of ALiBi's biases to the scores is not priced.
gpt_neox:
  fixed: {family: gpt, mlp_bias: true}
  defaults: {tie_word_embeddings: false, intermediate_size: 24576, attention_bias: true}
  renamed: &attention_bias {qkv_bias: attention_bias, o_bias: attention_bias}
  note: &parallel Attention and MLP may run side by side here; they are priced one after the other.
gptj:
  fixed: {family: gpt, mlp_bias: true, norms: 1, output_bias: true}
  defaults: {tie_word_embeddings: false, n_positions: 2048, n_inner: null}
  note: *parallel
phi:
  fixed: {family: gpt, qkv_bias: true, o_bias: true, mlp_bias: true, norms: 1, output_bias: true}
  defaults: {tie_word_embeddings: false, intermediate_size: 8192, num_key_value_heads: null}
  unread: {qk_layernorm: false}
  note: *parallel
falcon:
  fixed: {family: gpt}
  defaults: {tie_word_embeddings: true, multi_query: true, max_position_embeddings: 2048, bias: false, num_kv_heads: null, num_key_value_heads: null,
             ffn_hidden_size: null, new_decoder_architecture: false, parallel_attn: true, num_ln_in_parallel_attn: null}
  renamed: {qkv_bias: bias, o_bias: bias, mlp_bias: bias}
  note: *parallel
starcoder2:
  fixed: {family: gpt}
  defaults: {tie_word_embeddings: true, num_key_value_heads: 2, head_dim: null, intermediate_size: 12288, use_bias: true, sliding_window: null}
  renamed: {qkv_bias: use_bias, o_bias: use_bias, mlp_bias: use_bias}

phi3:
  fixed: {family: llama}
  defaults: {tie_word_embeddings: false, intermediate_size: null, num_key_value_heads: null, head_dim: null, sliding_window: null}
mistral: {like: phi3, defaults: {num_key_value_heads: 8, sliding_window: 4096}}
mixtral: {like: phi3, defaults: {num_key_value_heads: 8, num_local_experts: 8, num_experts_per_tok: 2}}
olmo2:
  fixed: {family: llama, qk_norm: whole, fp32_norms: true}
  defaults: &grouped {tie_word_embeddings: false, intermediate_size: null, num_key_value_heads: null, head_dim: null, attention_bias: false}
  renamed: *attention_bias
llama: {fixed: {family: llama}, defaults: {<<: *grouped, mlp_bias: false}, renamed: *attention_bias}
granite: {like: llama}
smollm3:
  like: llama
  fixed: {windows: without_rope}
  defaults: {tie_word_embeddings: true, num_key_value_heads: 4, use_sliding_window: false, sliding_window: null, layer_types: null,
             no_rope_layers: null, no_rope_layer_interval: 4}

gemma:
  fixed: {family: llama, fp32_norms: true}
  defaults: {<<: *grouped, tie_word_embeddings: true, head_dim: 256, num_key_value_heads: 16}
  renamed: *attention_bias
gemma2:
  like: gemma
  fixed: {norms: 4, full_every: 2}
  defaults: {num_key_value_heads: 4, sliding_window: 4096, layer_types: null}
gemma3_text:
  like: gemma2
  fixed: {qk_norm: true}
  defaults: {vocab_size: 262208, hidden_size: 2304, intermediate_size: 9216, num_hidden_layers: 26, num_attention_heads: 8,
             max_position_embeddings: 131072, sliding_window_pattern: 6, _sliding_window_pattern: null}
  renamed: {full_every: sliding_window_pattern}
  unread: {use_bidirectional_attention: false}
gemma4_text:
  like: gemma2
  fixed: {qk_norm: true, full_every: 6, ends_in_full: true, experts_beside_mlp: true}
  defaults: {sliding_window: 512, global_head_dim: 512, num_global_key_value_heads: null, attention_k_eq_v: false, enable_moe_block: false,
             num_experts: null, top_k_experts: null, moe_intermediate_size: null, vocab_size_per_layer_input: null, use_bidirectional_attention: null}
  unread: {hidden_size_per_layer_input: 256, num_kv_shared_layers: 0, use_double_wide_mlp: false}
gemma3: {text: gemma3_text, tower: siglip, defaults: {tie_word_embeddings: true}}
gemma4: {text: gemma4_text, tower: gemma4, defaults: {tie_word_embeddings: true}}

qwen2:
  fixed: {family: llama, qkv_bias: true, windows: last_layers}
  defaults: {tie_word_embeddings: false, intermediate_size: null, num_key_value_heads: 32, head_dim: null, use_sliding_window: false,
             sliding_window: 4096, max_window_layers: 28, layer_types: null}
qwen3: {like: qwen2, fixed: {qk_norm: true}, defaults: {head_dim: 128, attention_bias: false}, renamed: *attention_bias}
qwen3_moe:
  like: qwen3
  fixed: {windows: all}
  defaults: {num_key_value_heads: 4, head_dim: null, intermediate_size: 6144, num_experts: 128, num_local_experts: null, num_experts_per_tok: 8,
             moe_intermediate_size: 768, decoder_sparse_step: 1, mlp_only_layers: null}
qwen3_vl_text: {like: qwen3}
qwen3_vl_moe_text: {like: qwen3_moe, defaults: {num_key_value_heads: 16, num_experts: 60, num_experts_per_tok: 4, moe_intermediate_size: 1408}}
qwen3_5_text:
  fixed: {family: llama, qk_norm: true, fp32_norms: true, gated_attention: true, other_layers: linear_attention}
  defaults: {<<: *grouped, num_key_value_heads: 4, head_dim: 256, layer_types: null, full_attention_interval: 4, linear_conv_kernel_dim: 4,
             linear_key_head_dim: 128, linear_value_head_dim: 128, linear_num_key_heads: 16, linear_num_value_heads: 32, attn_output_gate: true}
  renamed: {<<: *attention_bias, full_every: full_attention_interval}
qwen3_5_moe_text:
  like: qwen3_5_text
  fixed: {shared_gate: true}
  defaults: {num_key_value_heads: 2, num_experts: 256, num_experts_per_tok: 8, moe_intermediate_size: 512, shared_expert_intermediate_size: 512}
qwen3_next: {like: qwen3_5_moe_text, defaults: {num_experts: 512, num_experts_per_tok: 10, decoder_sparse_step: 1, mlp_only_layers: null}}
qwen3_vl: {text: qwen3_vl_text, tower: qwen3_vl, defaults: {tie_word_embeddings: false}}
qwen3_vl_moe: {like: qwen3_vl, text: qwen3_vl_moe_text}
qwen3_5: {like: qwen3_vl, text: qwen3_5_text, tower: qwen3_5}
qwen3_5_moe: {like: qwen3_5, text: qwen3_5_moe_text}

deepseek_v3:
  fixed: {family: llama}
  defaults: {<<: *grouped, q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128, qk_head_dim: null,
             n_routed_experts: 256, n_shared_experts: 1, num_experts_per_tok: 8, moe_intermediate_size: 2048, first_k_dense_replace: 3}
  renamed: *attention_bias
deepseek_v32:
  like: deepseek_v3
  defaults: {index_topk: 2048, index_n_heads: 64, index_head_dim: 128, mlp_layer_types: null, layer_types: null}
glm_moe_dsa: {like: deepseek_v32, defaults: {q_lora_rank: 2048, qk_nope_head_dim: 192, v_head_dim: 256, index_n_heads: 32, indexer_types: null}}
glm4_moe:
  fixed: {family: llama}
  defaults: {<<: *grouped, num_key_value_heads: 8, use_qk_norm: false, n_routed_experts: 128, n_shared_experts: 1, num_experts_per_tok: 8,
             moe_intermediate_size: 1408, first_k_dense_replace: 1}
  renamed: {qkv_bias: attention_bias, qk_norm: use_qk_norm}

gpt_oss:
  fixed: {family: llama, mlp_bias: true, router_bias: true, sinks: true, clamped: true, fp32_norms: true, full_every: 2}
  defaults: {<<: *grouped, num_key_value_heads: 8, head_dim: 64, attention_bias: true, sliding_window: 128, layer_types: null,
             num_local_experts: 128, num_experts_per_tok: 4, experts_per_token: null}
  renamed: *attention_bias
llama4_text:
  fixed: {family: llama, other_layers: chunked_attention, runs_every_expert: true}
  defaults: {<<: *grouped, num_key_value_heads: 8, head_dim: 128, attention_chunk_size: 8192, layer_types: null, no_rope_layers: null,
             no_rope_layer_interval: 4, num_local_experts: 16, num_experts_per_tok: 1, intermediate_size_mlp: 16384, moe_layers: null,
             interleave_moe_layer_step: 1, use_qk_norm: true}
  renamed: {<<: *attention_bias, full_every: no_rope_layer_interval, decoder_sparse_step: interleave_moe_layer_step,
            dense_width: intermediate_size_mlp, shared_expert_intermediate_size: intermediate_size}
llama4: {text: llama4_text, tower: llama4, defaults: {tie_word_embeddings: false}}
nemotron_h:
  fixed: {family: llama, design: single_parts, tie_word_embeddings: false, fp32_norms: true, gated: false, rotary: false}
  defaults: {<<: *grouped, num_key_value_heads: 8, head_dim: 128, mlp_bias: false, hybrid_override_pattern: null, layers_block_type: null,
             mamba_num_heads: 128, mamba_head_dim: 64, ssm_state_size: 128, n_groups: 8, conv_kernel: 4, expand: 2, use_conv_bias: true,
             n_routed_experts: 8, n_shared_experts: 1, num_experts_per_tok: 2, moe_intermediate_size: 7688, moe_shared_expert_intermediate_size: 7688}
  renamed: {shared_expert_intermediate_size: moe_shared_expert_intermediate_size}

t5:
  fixed: {family: llama, design: t5, fp32_norms: true, rotary: false, tie_word_embeddings: true}
  defaults: {d_ff: 2048, d_kv: 64, num_decoder_layers: null, feed_forward_proj: relu, relative_attention_num_buckets: 32, is_encoder_decoder: true,
             is_gated_act: null, tie_word_embeddings: true}
  note: Its output layer is counted as tied, as transformers builds it, and the adding of position biases to the scores is not priced.
mt5: {like: t5, defaults: {d_ff: 1024, feed_forward_proj: gated-gelu}}
bert:
  fixed: {family: gpt, design: bert, learned_positions: true, qkv_bias: true, o_bias: true, mlp_bias: true}
  defaults: {tie_word_embeddings: true, intermediate_size: 3072, max_position_embeddings: 512, type_vocab_size: 2}
  unread: {is_decoder: false}
roberta: {like: bert}
xlm-roberta: {like: bert}
