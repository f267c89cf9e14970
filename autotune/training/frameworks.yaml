# One entry a framework. A layout given without one gets the first here that runs it.
#
# runs:    the values that it has for a setting. A setting left out takes any value.
# states:  bytes per trained parameter; the first case whose `when` holds is used. ZeRO shards
#          `master`, `step` and the optimizer's moments from stage 1, `gradients` from stage 2 and
#          `weights` at stage 3. `step` exists only during the optimizer step.
# kernels: whose compute constants it shares, where it has no kernels of its own.
# code:    the model code that it runs (see `codes` below), for each family.

frameworks:
  deepspeed:
    title: DeepSpeed
    source: deepspeedai/DeepSpeed 0.20.3, runtime/{engine,config}.py, runtime/zero, runtime/pipe
    runs_unported: true
    runs_on_cpu: true
    stops_recomputing_early: true
    kernels: torch
    code: {gpt: plain, llama: plain}
    runs:
      tp_mode: [1d]
      virtual_stages: [1]
      cp: [1]
      ep: [1]
      recompute: [none, full]
      sequence_parallel: [false]
    states:
      - {when: {precision: [fp32], zero: [0]}, weights: 4, gradients: 4}
      - {when: {precision: [fp32]}, weights: 4, gradients: 4, master: 4}
      - {weights: 2, gradients: 2, master: 4, step: 4}
    bucket_elements: 5.0e+8  # reduce_bucket_size
    step_elements: 1.0e+9  # sub_group_size, at stage 3

  megatron:
    title: Megatron
    source: NVIDIA/Megatron-LM d98e8a64, training/arguments.py, docs/user-guide/features
    fp8: true
    code: {gpt: megatron, llama: transformer-engine}
    runs:
      tp_mode: [1d]
      zero: [0, 1]
      offload: [none, optimizer]
    states: &megatron_states
      - {when: {precision: [fp32]}, weights: 4, gradients: 4}
      - {when: {precision: [fp16]}, weights: 2, gradients: 2, master: 4, step: 4}
      - {weights: 2, gradients: 4, master: 4}
    pads_vocabulary: true
    splits_sends: true
    repeats_kv_heads: true

  torch:
    title: native torch
    source: torch 2.13.0, distributed/fsdp/_fully_shard; pytorch/torchtitan 0.4.0
    runs_unported: true
    runs_on_cpu: true
    stops_recomputing_early: true
    fp8: true
    code: {gpt: foundry, llama: torchtitan}
    runs:
      tp_mode: [1d]
      zero: [0, 2, 3]
      offload: [none, full]
    states:  # each pass works on casts or gathered copies of these
      - {weights: 4, gradients: 4}
    fsdp: true
    selective: operators

  megatron-deepspeed:
    title: Megatron-DeepSpeed
    source: deepspeedai/Megatron-DeepSpeed; DeepSpeed 0.20.3, runtime/bf16_optimizer.py
    unmaintained: Megatron-DeepSpeed imports deepspeed.compression, which DeepSpeed 0.20 has dropped
    code: {gpt: megatron, llama: megatron}
    runs:
      tp_mode: [1d]
      virtual_stages: [1]
      cp: [1]
      ep: [1]
    states:
      - {when: {precision: [fp32], zero: [0]}, weights: 4, gradients: 4}
      - {when: {precision: [fp32]}, weights: 4, gradients: 4, master: 4}
      # Its bf16 optimizer accumulates in fp32 beside the 16-bit gradients.
      - {when: {precision: [bf16], zero: [0, 1], offload: [none]}, weights: 2, gradients: 6, master: 4}
      - {weights: 2, gradients: 2, master: 4, step: 4}
    bucket_elements: 5.0e+8
    step_elements: 1.0e+9
    pads_vocabulary: true
    splits_sends: true

  colossalai:
    title: Colossal-AI
    source: hpcaitech/ColossalAI 0.5.0, booster/plugin, legacy/{context,nn/layer}
    kernels: torch
    code: {gpt: colossalai, llama: colossalai}
    runs:
      cp: [1]
      ep: [1]
      recompute: [none, full]
    states:
      - {when: {precision: [fp32]}, weights: 4, gradients: 4}
      # Gemini writes each gradient over its 16-bit weight, unless it has to accumulate them.
      - {when: {zero: [3], accumulates: [false]}, weights: 2, master: 4}
      - {when: {zero: [3]}, weights: 2, gradients: 2, master: 4}
      # The legacy engine runs torch's AMP: fp32 weights and gradients, and 16-bit casts.
      - {when: {tp_mode: [2d, 2.5d, 3d]}, weights: 2, gradients: 4, master: 4}
      - {weights: 2, gradients: 2, master: 4, step: 4}

  patrickstar:
    title: PatrickStar
    source: Tencent/PatrickStar 2384535, INSIDE.md
    unmaintained: PatrickStar has had no code change since March 2022, and trains in fp16 only
    kernels: torch
    code: {gpt: plain, llama: plain}
    runs:
      tp_mode: [1d]
      tp: [1]
      pp: [1]
      virtual_stages: [1]
      cp: [1]
      ep: [1]
      zero: [3]
      offload: [full]
      accumulation: [1]  # gradients overwrite the weights
      recompute: [none, full]
      sequence_parallel: [false]
    states:
      - {weights: 2, master: 4}
    fills_gpu: true

  # The last two have no exporter. They are estimated, and searched only when named.
  nanotron:
    title: nanotron
    source: huggingface/nanotron 67c5ebb6, optim/gradient_accumulator.py, models/llama.py
    searched: false
    code: {gpt: nanotron, llama: nanotron}
    runs:
      tp_mode: [1d]
      virtual_stages: [1]
      zero: [0, 1]
      offload: [none]
    states:
      - {when: {precision: [fp32]}, weights: 4, gradients: 4}
      - {weights: 2, gradients: 6, master: 4}  # fp32 sums beside the 16-bit gradients

  other:
    title: a Megatron-like framework
    source: as Megatron
    searched: false
    fp8: true
    code: {gpt: megatron, llama: megatron}
    states: *megatron_states
    pads_vocabulary: true
    splits_sends: true

# What model code keeps for its backward pass, beyond what the mathematics needs.
#
# rms_norm:           fused is one kernel. written keeps an fp32 copy of its input and the
#                     normalised values; composite, which is torch's on CPU, keeps both in fp32.
# fused_gate:         SwiGLU is one kernel. Written out, it keeps the SiLU's output too.
# fused_softmax:      eager attention's softmax runs in 16 bits. Otherwise an fp32 copy is kept.
# keeps_unrotated:    the values are a view of one q, k and v tensor, and so keep all of it.
# written_gelu:       GELU is a formula of several operators, each of which keeps its input.
# dropout:            GPT-family models drop out of the residual stream, and keep the masks.
# attention_dropout:  likewise out of the attention scores.
# regathers:          under sequence parallelism a linear layer keeps only its shard of the input.
# autocast:           with fp32 weights, the residual stream is fp32 and each layer casts its input.
# tables_in_root:     FSDP gathers the embedding and the output layer together, for the whole pass.
# logit_bytes:        held per logit at the peak of the loss. 12 is fp32 log-softmax and two gradients.
# split_logit_bytes:  the same where tensor parallelism splits the vocabulary, if it does.
# loss_chunks:        the output layer and the loss take the tokens in this many turns.
codes:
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
