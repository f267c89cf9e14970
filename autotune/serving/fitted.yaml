# Written by `autotune calibrate`. Pass this file with --profile.
format: 1
serving:
  fitted_on: [ada/trtllm, ampere/fastertransformer, ampere/trtllm, ampere/vllm, hopper/sglang, hopper/trtllm,
    hopper/vllm]
  constants:
    memory_efficiency: {default: 0.852, blackwell: 0.7835, cdna3: 0.7051, cpu: 0.7835, ada: 0.8519, ampere: 0.8527,
      hopper: 0.8339}
    matmul_efficiency: {default: 0.7368, volta: 0.677, turing: 0.5476, ada: 0.677, blackwell: 0.677, cdna3: 0.4779,
      cpu: 0.5974, ampere: 0.6834, hopper: 0.7909}
    fp8_matmul_efficiency: {default: 0.646, ada: 0.6122, cdna3: 0.4111, ampere: 0.646, hopper: 0.6269}
    attention_efficiency: {default: 0.5656, volta: 0.2719, turing: 0.2719, blackwell: 0.4568, cdna3: 0.3045,
      ada: 0.5702, ampere: 0.5651, hopper: 0.6107}
    kernel_us: {default: 5.145, ampere: 7.987, turing: 8.004, volta: 8.004, cdna3: 6.861, cpu: 9.147,
      ada: 5.173, hopper: 4.74}
    link_efficiency: {default: 0.7869, cpu: 0.9836, ada: 0.7869, ampere: 0.6876, hopper: 0.8858}
    library_hop_us: {default: 1.7, cpu: 60.0}
    network_efficiency: {default: 0.9212}
    network_hop_us: {default: 4.782, cpu: 95.65}
    layer_kernels: {default: 12.41, fastertransformer: 17.37, builtin: 24.82, sglang: 12.4, trtllm: 12.39,
      vllm: 12.65}
    matmul_factor: {fastertransformer: 0.9096, sglang: 0.9691, trtllm: 0.9953, vllm: 1.0}
    kv_efficiency: {default: 0.828, llamacpp: 0.5986, builtin: 0.5986, fastertransformer: 0.8265, sglang: 0.8131,
      trtllm: 0.8613, vllm: 0.8111}
    activation_passes: {default: 0.8813, llamacpp: 1.959, builtin: 1.959, fastertransformer: 0.9671, sglang: 0.9574,
      trtllm: 0.8958, vllm: 0.7178}
    logit_passes: {default: 3.641}
    all_reduce_hop_us: {default: 0.5582, fastertransformer: 1.241, builtin: 1.047, llamacpp: 2.093, sglang: 0.5106,
      trtllm: 0.4388, vllm: 0.5986}
    eager_layer_us: {default: 252.2, fastertransformer: 67.08, llamacpp: 84.07, sglang: 136.9, trtllm: 366.1,
      vllm: 269.8}
    step_us: {default: 328.8, builtin: 131.5, fastertransformer: 247.9, sglang: 316.1, trtllm: 192.7,
      vllm: 1658.0}
    sequence_us: {default: 7.341, llamacpp: 146.8, builtin: 1.468, fastertransformer: 9.788, sglang: 15.45,
      trtllm: 3.009, vllm: 8.335}
    host_step_us: {default: 1051.0, builtin: 75.08, fastertransformer: 1048.0, sglang: 1016.0, trtllm: 815.3,
      vllm: 1056.0}
    host_sequence_us: {default: 34.3, builtin: 0.8576, fastertransformer: 35.08, sglang: 23.49, trtllm: 47.81,
      vllm: 31.59}
    hand_over_us: {default: 82.89}
    first_token_passes: {default: 2.054}
    burst_share: {default: 0.146}
    runtime_gib: {default: 2.524, llamacpp: 0.8075, builtin: 1.211}
