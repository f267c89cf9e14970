# How each transformers architecture, by `model_type`, maps onto a shape. From the
# configuration_*.py and modeling_*.py files of transformers; the tests count real models of each.
#   shape:    shape keys that hold whatever config.json says or leaves out
#   defaults: what transformers assumes for a key that config.json leaves out
#   note:     what the shape does not capture, for the user to see

gpt2: {shape: {family: gpt}, learned_positions: true, defaults: {tie_word_embeddings: true, n_positions: 1024}}
gpt_bigcode: {shape: {family: gpt}, learned_positions: true, defaults: {tie_word_embeddings: true, n_positions: 1024, multi_query: true}}
opt: {shape: {family: gpt}, learned_positions: true, defaults: {tie_word_embeddings: true, max_position_embeddings: 2048, ffn_dim: 3072}}
bloom:
  shape: {family: gpt}
  defaults: {tie_word_embeddings: true, seq_length: 2048}
  note: ALiBi positions are priced as rotary ones.
gpt_neox:
  shape: {family: gpt}
  defaults: {tie_word_embeddings: false, intermediate_size: 24576}
  note: &parallel Attention and MLP may run side by side here; they are priced one after the other.
gptj: {shape: {family: gpt}, defaults: {tie_word_embeddings: false, n_positions: 2048}, note: *parallel}
phi: {shape: {family: gpt}, defaults: {tie_word_embeddings: false, intermediate_size: 8192}, note: *parallel}
falcon:
  shape: {family: gpt, bias: none}
  defaults: {tie_word_embeddings: true, multi_query: true, max_position_embeddings: 2048}
  note: *parallel
starcoder2: {shape: {family: gpt}, defaults: {tie_word_embeddings: true, num_key_value_heads: 2, intermediate_size: 12288}}

llama: {shape: {family: llama}, defaults: {tie_word_embeddings: false}}
granite: {shape: {family: llama}, defaults: {tie_word_embeddings: false}}
smollm3: {shape: {family: llama}, defaults: {tie_word_embeddings: true, num_key_value_heads: 4}}
mistral: {shape: {family: llama}, defaults: {tie_word_embeddings: false, num_key_value_heads: 8, sliding_window: 4096}}
mixtral: {shape: {family: llama}, defaults: {tie_word_embeddings: false, num_key_value_heads: 8, num_local_experts: 8, num_experts_per_tok: 2}}
phi3: {shape: {family: llama}, defaults: {tie_word_embeddings: false}}
gemma: {shape: {family: llama}, defaults: {tie_word_embeddings: true, head_dim: 256, num_key_value_heads: 16}}
gemma2:
  shape: {family: llama, sliding_window: 0}
  defaults: {tie_word_embeddings: true, head_dim: 256, num_key_value_heads: 4}
  note: &gemma Its sliding-window layers are priced as full attention, and two of its four norms a layer are left out.
gemma3_text:
  shape: {family: llama, sliding_window: 0, qk_norm: true}
  defaults: {tie_word_embeddings: true, head_dim: 256, num_key_value_heads: 4}
  note: *gemma
olmo2: {shape: {family: llama, qk_norm: true}, defaults: {tie_word_embeddings: false}}
qwen2: {shape: {family: llama, bias: qkv}, defaults: {tie_word_embeddings: false, num_key_value_heads: 32, use_sliding_window: false}}
qwen3: {shape: {family: llama, qk_norm: true}, defaults: {tie_word_embeddings: false, num_key_value_heads: 32, head_dim: 128, use_sliding_window: false}}
qwen3_moe: {shape: {family: llama, qk_norm: true}, defaults: {tie_word_embeddings: false, num_key_value_heads: 4, num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 768, use_sliding_window: false}}
