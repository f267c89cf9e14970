# Architectures by model_type, for transformers_model.py.

# Those that Liger Kernel 0.8.7 gives a fused loss (transformers/monkey_patch.py). It leaves any
# other as it is, without an error.
liger:
  [deepseek_v2, deepseek_v3, deepseek_v4, exaone4, falcon_h1, gemma, gemma2, gemma3,
   gemma3_text, gemma4, gemma4_text, glm4, glm4v, glm4v_moe, gpt_oss, granite, hunyuan_v1_dense,
   hunyuan_v1_moe, internvl, llama, llama4, llama4_text, llava, ministral, mistral, mixtral,
   mllama, mllama_text_model, muse_glimmer, nemotron, olmo2, olmo3, paligemma, phi3, qwen2,
   qwen2_5_vl, qwen2_5_vl_text, qwen2_vl, qwen2_vl_text, qwen3, qwen3_5, qwen3_5_moe,
   qwen3_5_moe_text, qwen3_5_text, qwen3_moe, qwen3_next, qwen3_vl, qwen3_vl_moe,
   qwen3_vl_moe_text, qwen3_vl_text, smollm3, smolvlm]
# Those that transformers 5.27.1 runs with neither sdpa nor FlashAttention.
eager_only: [bloom]
# Those that bypass its attention interface, which context parallelism hooks into.
own_attention: [bloom, falcon, gptj, gpt_neo, mpt]
# Those whose experts peft 0.22 adapts at twice the rank where gate_proj and up_proj are targets
# (utils/transformers_weight_conversion.py).
doubled_rank:
  [afmoe, beam, qwen2_moe, cohere2_moe, deepseek_v2, deepseek_v3,
   deepseek_v32, dots1, ernie4_5_moe, exaone_moe, flex_olmo, glm4_moe, glm4_moe_lite, glm4v_moe,
   glm_moe_dsa, hunyuan_v1_moe, longcat_flash, mellum, olmoe, qwen3_moe, qwen3_next, qwen3_omni_moe,
   qwen3_omni_moe_text, qwen3_omni_moe_thinker, sarvam_mla, solar_open]
