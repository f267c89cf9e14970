# The habits of each model implementation. `ModelCode`, in models/execution.py, explains the keys.
megatron: &megatron_code  # 16-bit logits, and an fp32 copy that is softmaxed in place
  {fused_softmax: true, dropout: true, attention_dropout: true, regathers: true, logit_bytes: 6,
   split_logit_bytes: 6}
transformer-engine:
  {<<: *megatron_code, fused_gate: true}
torchtitan:
  {autocast: true, split_logit_bytes: 12, loss_chunks: 8}
foundry:  # mosaicml/llm-foundry: logits and their gradient, through a fused cross-entropy
  {autocast: true, fused_softmax: true, logit_bytes: 4, split_logit_bytes: 4}
nanotron:
  {fused_softmax: true, keeps_unrotated: true, logit_bytes: 10, split_logit_bytes: 10}
colossalai:
  {autocast: true, dropout: true, attention_dropout: true, regathers: true, split_logit_bytes: 12}
plain: &plain  # ordinary PyTorch modules, as in the built-in workload
  {fused_softmax: true, regathers: true, split_logit_bytes: 6}
plain-on-cpu:
  {<<: *plain, rms_norm: composite}
transformers:  # its config.json says which GELU and dropout it has
  {rms_norm: written, autocast: true, tables_in_root: true}
