title: native torch
source: torch 2.13.0, distributed/fsdp/_fully_shard; pytorch/torchtitan 0.4.0
runs_transformers_models: true
runs_on_cpu: true
stops_recomputing_early: true
code: {gpt: foundry, llama: torchtitan}
runs:
  tp_mode: [1d]
  zero: [0, 2, 3]
  offload: [none, full]
  mtp_layers: []
  fp8_recipe: [tensorwise, rowwise, mxfp8]
  cuda_graphs: [none, full]
  dp_overlap: [true]
  ep_overlap: [false]
why_not:
  zero: "FSDP has no ZeRO-1: it shards the gradients too"
  offload: FSDP offloads the weights with the optimizer, or nothing
states:  # each pass works on casts or gathered copies of these
  - {weights: 4, gradients: 4}
fsdp: true
selective: operators
targets: [transformers, torchtitan, torch, accelerate, trl]
default_targets: [trl, transformers, accelerate, torchtitan, torch]
uneven_chunks: true
experts_need_sequence_parallel: true
needs_full_pipeline: true
preference: 3
