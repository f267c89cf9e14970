# The habits of each model implementation. `ModelCode`, in models/execution.py, explains the keys.
# Code that is written for tensor parallelism wraps its layers in autograd functions of Python,
# which takes the host about 1.8 times as long (an estimate, from runs whose pace the host set).
megatron: &megatron_code  # 16-bit logits, and an fp32 copy that is softmaxed in place
  {fused_softmax: true, dropout: true, attention_dropout: true, regathers: true, logit_bytes: 6,
   split_logit_bytes: 6, fused_permute: true, fused_rotary: true, saves_narrow: true,
   operators: 1.8}
transformer-engine:
  {<<: *megatron_code, fused_gate: true}
torchtitan:  # with its chunked loss, it compiles SwiGLU and the rotation too
  {casts_by_layer: true, split_logit_bytes: 12, fused_qkv: false}
foundry:  # a GPT of ordinary modules under autocast, as in mosaicml/llm-foundry
  {autocast: true, fused_softmax: true, split_logit_bytes: 6}
nanotron:
  {fused_softmax: true, keeps_unrotated: true, logit_bytes: 10, split_logit_bytes: 10, operators: 1.8}
colossalai:
  {autocast: true, dropout: true, attention_dropout: true, regathers: true, split_logit_bytes: 12,
   operators: 1.8}
plain: &plain  # ordinary PyTorch modules, as in the built-in workload
  {fused_softmax: true, regathers: true, split_logit_bytes: 6, looped_experts: true}
plain-on-cpu:
  {<<: *plain, rms_norm: composite}
# Its config.json says which GELU and dropout it has. It casts the logits to fp32 even for a fused
# cross-entropy, and accelerate copies those that the model returns.
# benchmarks/host_time.py measures its operators.
transformers:
  {rms_norm: written, autocast: true, tables_in_root: true, fused_logit_bytes: 8, operators: 1.45,
   in_transformers: true}
