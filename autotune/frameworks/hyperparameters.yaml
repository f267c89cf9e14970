# What decides a model's mathematics beyond its shape, in the keys of config.json.
#
# architectures, by model_type. From transformers 5.27.1, {configuration,modeling}_*.py.
#   defaults: every such key that the architecture reads, with the value that it has if left out
#   unusual:  what it always has that a plain decoder lacks, and no target builds
#   has:      the same, where some target builds it, each under the name that the targets list

architectures:
  gpt2:
    defaults: &gpt2 {activation_function: gelu_new, layer_norm_epsilon: 1.0e-5, resid_pdrop: 0.1, embd_pdrop: 0.1, attn_pdrop: 0.1, scale_attn_weights: true, scale_attn_by_inverse_layer_idx: false}
  gpt_bigcode:
    defaults: {<<: *gpt2, activation_function: gelu_pytorch_tanh}
  opt:
    defaults: {activation_function: relu, dropout: 0.1, attention_dropout: 0, enable_bias: true, do_layer_norm_before: true, layer_norm_elementwise_affine: true, layerdrop: 0}
    unusual: [a position table offset by two rows]
  bloom:
    defaults: {activation_function: gelu_new, layer_norm_epsilon: 1.0e-5, hidden_dropout: 0, attention_dropout: 0}
    unusual: [ALiBi positions, a norm after the embedding]
  gpt_neox:
    defaults: {hidden_act: gelu, layer_norm_eps: 1.0e-5, hidden_dropout: 0, attention_dropout: 0, rotary_emb_base: 10000, rotary_pct: 0.25, attention_bias: true, use_parallel_residual: true}
  gptj:
    defaults: {activation_function: gelu_new, layer_norm_epsilon: 1.0e-5, resid_pdrop: 0, embd_pdrop: 0, attn_pdrop: 0}
    unusual: [&parallel attention and MLP side by side, &head a bias in the output layer, rotation of adjacent pairs in a part of each head]
  phi:
    defaults: {hidden_act: gelu_new, layer_norm_eps: 1.0e-5, resid_pdrop: 0, embd_pdrop: 0, attention_dropout: 0, partial_rotary_factor: 0.5, qk_layernorm: false}
    unusual: [*parallel, *head]
  falcon:
    defaults: {activation: gelu, layer_norm_epsilon: 1.0e-5, hidden_dropout: 0, attention_dropout: 0, bias: false, alibi: false, parallel_attn: true, new_decoder_architecture: false}
  starcoder2:
    defaults: {hidden_act: gelu_pytorch_tanh, norm_epsilon: 1.0e-5, residual_dropout: 0, embedding_dropout: 0, attention_dropout: 0, use_bias: true}

  mistral:
    defaults: &plain {hidden_act: silu, rms_norm_eps: 1.0e-6, attention_dropout: 0}
  llama:
    defaults: &llama {<<: *plain, attention_bias: false, mlp_bias: false}
  granite:
    defaults: {<<: *llama, embedding_multiplier: 1, residual_multiplier: 1, logits_scaling: 1, attention_multiplier: 1}
  smollm3:
    defaults: {<<: *llama, rope_theta: 2000000, no_rope_layer_interval: 4, no_rope_layers: null, use_sliding_window: false, sliding_window: null, layer_types: null}
  mixtral:
    defaults: {<<: *plain, rms_norm_eps: 1.0e-5, rope_theta: 1000000, router_aux_loss_coef: 0.001, router_jitter_noise: 0}
  phi3:
    defaults: {<<: *plain, rms_norm_eps: 1.0e-5, resid_pdrop: 0}
  gemma:
    defaults: {<<: *plain, hidden_act: gelu_pytorch_tanh, attention_bias: false}
    unusual: [&scaled embeddings scaled by the root of their width, &centred norm weights centred on zero]
  gemma2:
    defaults: &gemma2 {hidden_activation: gelu_pytorch_tanh, rms_norm_eps: 1.0e-6, attention_dropout: 0, attention_bias: false}
    unusual: [four norms a layer, soft-capped logits, *scaled, *centred, &alternating windows in some layers]
  gemma3_text:
    defaults: *gemma2
    unusual: [four norms a layer, two rotary bases, *scaled, *centred, *alternating]
  olmo2:
    defaults: {<<: *plain, rms_norm_eps: 1.0e-5, attention_bias: false}
    unusual: [norms after attention and the MLP, one q and k norm across all heads]
  qwen2:
    defaults: &qwen2 {<<: *plain, use_sliding_window: false, sliding_window: 4096, max_window_layers: 28, layer_types: null}
  qwen3:
    defaults: {<<: *qwen2, attention_bias: false}
  qwen3_moe:
    defaults: {<<: *plain, attention_bias: false, use_sliding_window: false, sliding_window: 4096, norm_topk_prob: false, router_aux_loss_coef: 0.001}
  qwen3_vl_text:  # on text, its three rotary axes are one
    defaults: &qwen3-vl {<<: *plain, attention_bias: false, rope_theta: 500000}
  qwen3_vl_moe_text:
    defaults: {<<: *qwen3-vl, router_aux_loss_coef: 0.001}
  qwen3_5_text:
    defaults: &qwen3-5 {<<: *plain, attention_bias: false, partial_rotary_factor: 0.25}
    has: &centred-norms {centred_norms: *centred}
  qwen3_5_moe_text:
    defaults: {<<: *qwen3-5, router_aux_loss_coef: 0.001}
    has: *centred-norms
  qwen3_next:
    defaults: {<<: *qwen3-5, router_aux_loss_coef: 0.001, norm_topk_prob: true}
    has: *centred-norms

  deepseek_v3:
    defaults: &deepseek {<<: *plain, attention_bias: false, norm_topk_prob: true, n_group: 8, topk_group: 4, routed_scaling_factor: 2.5}
    has: &sigmoid {sigmoid_router: a sigmoid router balanced by biases}
  deepseek_v32:
    defaults: *deepseek
    has: *sigmoid
  glm_moe_dsa:
    defaults: &glm {<<: *deepseek, rms_norm_eps: 1.0e-5, n_group: 1, topk_group: 1}
    has: {<<: *sigmoid, interleaved_indexer: an indexer that rotates adjacent pairs}
  glm4_moe:
    defaults: {<<: *glm, routed_scaling_factor: 1, partial_rotary_factor: 0.5}
    has: *sigmoid
  gpt_oss:
    defaults: {<<: *plain, rms_norm_eps: 1.0e-5, attention_bias: true, rope_theta: 150000, swiglu_alpha: 1.702, swiglu_limit: 7, router_aux_loss_coef: 0.001,
               rope_scaling: {rope_type: yarn, factor: 32, truncate: false, original_max_position_embeddings: 4096}}
    has: {sinks: attention sinks, clamped_swiglu: a clamped SwiGLU}
  nemotron_h:
    defaults: {mlp_hidden_act: relu2, layer_norm_epsilon: 1.0e-5, attention_dropout: 0, hidden_dropout: 0, attention_bias: false, mlp_bias: false,
               mamba_proj_bias: false, use_conv_bias: true, norm_topk_prob: true, n_group: 1, topk_group: 1, routed_scaling_factor: 1}
    has: *sigmoid

# Keys that a plain decoder has at one value: that value, and what any other gives the model.
switches:
  scale_attn_weights: [true, unscaled attention scores]
  scale_attn_by_inverse_layer_idx: [false, attention scores scaled by the layer's number]
  do_layer_norm_before: [true, norms after attention and the MLP]
  layer_norm_elementwise_affine: [true, norms without weights]
  layerdrop: [0, LayerDrop]
  use_parallel_residual: [false, *parallel]
  parallel_attn: [false, *parallel]
  new_decoder_architecture: [false, *parallel]
  qk_layernorm: [false, LayerNorm on q and k]
  alibi: [false, ALiBi positions]
  embedding_multiplier: [1, an embedding multiplier]
  residual_multiplier: [1, a residual multiplier]
  logits_scaling: [1, scaled logits]
  swiglu_alpha: [1.702, another slope in its SwiGLU]
  mamba_proj_bias: [false, biases in its Mamba layers]
  use_conv_bias: [true, convolutions without biases]

# Each preset's config.json, where it differs from its architecture's defaults. null: the model has
# no config.json, so a target's own defaults apply.
presets:
  gpt-4b: null
  gpt-10b: null
  gpt3-1.3b: null
  gpt3-2.7b: null
  gpt3-6.7b: null
  gpt3-13b: null
  gpt3-175b: null
  gpt2: &gpt2-preset {model_type: gpt2}
  gpt2-medium: *gpt2-preset
  gpt2-large: *gpt2-preset
  gpt2-xl: *gpt2-preset
  llama-7b: &llama-1 {model_type: llama}
  llama-13b: *llama-1
  llama-30b: *llama-1
  llama-65b: &llama-2 {model_type: llama, rms_norm_eps: 1.0e-5}
  llama-2-7b: *llama-2
  llama-2-13b: *llama-2
  llama-2-70b: *llama-2
  llama-3-8b: &llama-3 {<<: *llama-2, rope_theta: 500000}
  llama-3-70b: *llama-3
  llama-3.1-8b: &llama-31
    <<: *llama-3
    rope_scaling: &scaling {rope_type: llama3, factor: 8, low_freq_factor: 1, high_freq_factor: 4, original_max_position_embeddings: 8192}
  llama-3.1-70b: *llama-31
  llama-3.1-405b: *llama-31
  llama-3.2-1b: &llama-32 {<<: *llama-3, rope_scaling: {<<: *scaling, factor: 32}}
  llama-3.2-3b: *llama-32
  llama-3.3-70b: *llama-31
  mistral-7b: {model_type: mistral, rms_norm_eps: 1.0e-5}
  mixtral-8x7b: {model_type: mixtral, router_aux_loss_coef: 0.02}
  mixtral-8x22b: {model_type: mixtral}
  qwen2.5-0.5b: &qwen-25 {model_type: qwen2, rope_theta: 1000000}
  qwen2.5-1.5b: *qwen-25
  qwen2.5-3b: *qwen-25
  qwen2.5-7b: *qwen-25
  # As in NeMo 2.4.0 (collections/llm/gpt/model/qwen2.py). Megatron Bridge 0.3.1 has 1e-6.
  qwen2.5-14b: &qwen-25-large {<<: *qwen-25, rms_norm_eps: 1.0e-5}
  qwen2.5-32b: *qwen-25-large
  qwen2.5-72b: *qwen-25-large
  qwen3-0.6b: &qwen-3 {model_type: qwen3, rope_theta: 1000000}
  qwen3-1.7b: *qwen-3
  qwen3-4b: *qwen-3
  qwen3-8b: *qwen-3
  qwen3-14b: *qwen-3
  qwen3-32b: *qwen-3
  qwen3-30b-a3b: &qwen-3-moe {model_type: qwen3_moe, rope_theta: 1000000, norm_topk_prob: true}
  qwen3-235b-a22b: *qwen-3-moe
  # karpathy/llama2.c, model.py.
  stories260K: *llama-2
  stories15M: *llama-2
  stories42M: *llama-2
  stories110M: *llama-2
