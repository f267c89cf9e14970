# Written by `autotune calibrate`. Pass this file with --profile.
format: 2
kernels:
  fitted_on: []
  constants:
    matmul_efficiency: {default: 0.9262, ampere: 0.9113, blackwell: 0.9297, hopper: 0.9542, ada: 0.7519,
      blackwell-graphics: 0.9616, cdna3: 0.7999, turing: 0.9856, volta: 1.124, ampere-graphics: 0.9751}
    matmul_tail_waves: {default: 0.05017, ampere: 0.06916, blackwell: 0.04904, hopper: 0.02714, ada: 0.02567,
      blackwell-graphics: 0.06842, cdna3: 0.06092, turing: 0.04569, volta: 0.05549, ampere-graphics: 0.05162}
    matmul_ramp_depth: {default: 82.11, ampere: 83.41, blackwell: 63.25, hopper: 89.55, ada: 69.44, blackwell-graphics: 65.45,
      cdna3: 105.0, turing: 85.3, volta: 86.1, ampere-graphics: 88.18}
    matmul_depth_ns: {default: 0.6417, ampere: 0.3468, blackwell: 0.7763, hopper: 0.8344, ada: 0.4652,
      blackwell-graphics: 0.3067, cdna3: 2.135, turing: 0.6443, volta: 0.6142, ampere-graphics: 0.7257}
    matmul_us: {default: 3.378, ampere: 5.9, blackwell: 2.149, hopper: 2.925, ada: 2.281, blackwell-graphics: 2.351,
      cdna3: 2.062, turing: 6.882, volta: 7.289, ampere-graphics: 2.758}
    matmul_traffic: {default: 0.7719, ampere: 0.6682, blackwell: 0.8847, hopper: 0.6969, ada: 0.4059,
      blackwell-graphics: 0.6236, cdna3: 0.9781, turing: 0.984, volta: 1.046, ampere-graphics: 0.8689}
    weight_read_efficiency: {default: 0.8089, ampere: 0.7897, blackwell: 0.7972, hopper: 0.8608, ada: 0.7843,
      blackwell-graphics: 0.9248, cdna3: 0.6528, turing: 0.907, volta: 0.7983, ampere-graphics: 0.788}
    fp8_efficiency: {default: 0.8567, ampere: 0.8982, ampere/sglang: 0.8176, ampere/trtllm: 0.9327, blackwell: 0.7982,
      blackwell/sglang: 0.6788, blackwell/trtllm: 0.7717, hopper: 0.8969, hopper/sglang: 0.7899, hopper/trtllm: 0.9043,
      ada: 0.7721, ada/sglang: 0.674, ada/trtllm: 0.7187, blackwell-graphics: 0.9098, blackwell-graphics/sglang: 0.8695,
      blackwell-graphics/trtllm: 0.9112, cdna3: 0.8903, turing: 0.8567, volta: 0.8567, ampere-graphics: 0.8567}
    fp8_block_efficiency: {default: 0.6664, ampere: 0.6664, ampere/sglang: 0.7197, ampere/trtllm: 0.6592,
      blackwell: 0.7972, blackwell/sglang: 0.8925, blackwell/trtllm: 0.9097, hopper: 0.7364, hopper/sglang: 0.8283,
      hopper/trtllm: 0.7727, ada: 0.541, ada/sglang: 0.5842, ada/trtllm: 0.4344, blackwell-graphics: 0.6634,
      blackwell-graphics/sglang: 0.7164, blackwell-graphics/trtllm: 0.6532, cdna3: 0.6057, turing: 0.6664,
      volta: 0.6664, ampere-graphics: 0.6664}
    fp4_efficiency: {default: 0.7137, ampere: 0.7137, ampere/sglang: 0.7075, ampere/trtllm: 0.7234, blackwell: 0.6305,
      blackwell/sglang: 0.5973, blackwell/trtllm: 0.5907, hopper: 0.7137, hopper/sglang: 0.7075, hopper/trtllm: 0.7234,
      ada: 0.7137, ada/sglang: 0.7075, ada/trtllm: 0.7234, blackwell-graphics: 0.8118, blackwell-graphics/sglang: 0.835,
      blackwell-graphics/trtllm: 0.9022, cdna3: 0.7137, turing: 0.7137, volta: 0.7137, ampere-graphics: 0.7137}
    quantise_us: {default: 3.793, ampere: 3.235, ampere/sglang: 2.823, ampere/trtllm: 5.405, blackwell: 4.741,
      blackwell/sglang: 3.985, blackwell/trtllm: 12.16, hopper: 3.568, hopper/sglang: 3.176, hopper/trtllm: 9.443,
      ada: 3.385, ada/sglang: 1.977, ada/trtllm: 8.836, blackwell-graphics: 4.896, blackwell-graphics/sglang: 5.668,
      blackwell-graphics/trtllm: 9.331, cdna3: 3.239, turing: 3.793, volta: 3.793, ampere-graphics: 3.793}
    quantise_block_us: {default: 2.624, ampere: 2.624, ampere/sglang: 3.828, ampere/trtllm: 2.456, blackwell: 4.675,
      blackwell/sglang: 14.18, blackwell/trtllm: 3.748, hopper: 2.316, hopper/sglang: 2.37, hopper/trtllm: 2.728,
      ada: 1.85, ada/sglang: 2.698, ada/trtllm: 1.22, blackwell-graphics: 3.234, blackwell-graphics/sglang: 4.717,
      blackwell-graphics/trtllm: 3.729, cdna3: 1.859, turing: 2.624, volta: 2.624, ampere-graphics: 2.624}
    quantise_fp4_us: {default: 4.377, ampere: 4.377, ampere/sglang: 3.792, ampere/trtllm: 5.554, blackwell: 4.375,
      blackwell/sglang: 3.334, blackwell/trtllm: 6.305, hopper: 4.377, hopper/sglang: 3.792, hopper/trtllm: 5.554,
      ada: 4.377, ada/sglang: 3.792, ada/trtllm: 5.554, blackwell-graphics: 4.814, blackwell-graphics/sglang: 4.105,
      blackwell-graphics/trtllm: 6.823, cdna3: 4.377, turing: 4.377, volta: 4.377, ampere-graphics: 4.377}
    quantise_traffic: {default: 0.5733, ampere: 0.4388, ampere/sglang: 0.6147, ampere/trtllm: 0.4765,
      blackwell: 0.6984, blackwell/sglang: 0.8698, blackwell/trtllm: 1.391, hopper: 0.8824, hopper/sglang: 1.471,
      hopper/trtllm: 2.221, ada: 0.5588, ada/sglang: 1.08, ada/trtllm: 0.5604, blackwell-graphics: 0.5794,
      blackwell-graphics/sglang: 0.7789, blackwell-graphics/trtllm: 0.8657, cdna3: 0.353, turing: 0.5733,
      volta: 0.5733, ampere-graphics: 0.5733}
    unpacking_efficiency: {default: 1.0}
    unpacking_us: {default: 5.76}
    expert_efficiency: {default: 0.7328, ampere: 0.5616, ampere/sglang: 0.4335, ampere/trtllm: 0.6834,
      ampere/vllm: 0.4416, blackwell: 0.8681, blackwell/sglang: 0.7853, blackwell/trtllm: 1.2, blackwell/vllm: 0.7045,
      hopper: 0.7642, hopper/sglang: 0.4034, hopper/trtllm: 1.2, hopper/vllm: 0.8348, ada: 0.8283, ada/sglang: 0.5548,
      ada/trtllm: 1.005, ada/vllm: 1.11, blackwell-graphics: 0.6599, blackwell-graphics/sglang: 0.5469,
      blackwell-graphics/trtllm: 0.8813, blackwell-graphics/vllm: 0.5173}
    expert_narrow_efficiency: {default: 0.8861, ampere: 0.8861, ampere/sglang: 0.8411, ampere/trtllm: 1.085,
      ampere/vllm: 0.7822, blackwell: 0.9812, blackwell/sglang: 0.8665, blackwell/trtllm: 1.41, blackwell/vllm: 0.8785,
      hopper: 0.7702, hopper/sglang: 0.6616, hopper/trtllm: 0.9437, hopper/vllm: 0.6527, ada: 1.009, ada/sglang: 0.9579,
      ada/trtllm: 1.166, ada/vllm: 1.076, blackwell-graphics: 0.8293, blackwell-graphics/sglang: 0.8874,
      blackwell-graphics/trtllm: 1.122, blackwell-graphics/vllm: 0.5498}
    expert_unpacking_efficiency: {default: 0.5128, ampere: 0.5683, ampere/sglang: 0.6559, ampere/trtllm: 0.4063,
      ampere/vllm: 0.7064, blackwell: 0.3597, blackwell/sglang: 0.4426, blackwell/trtllm: 0.1792, blackwell/vllm: 0.3808,
      hopper: 0.4696, hopper/sglang: 0.4008, hopper/trtllm: 0.3443, hopper/vllm: 0.6356, ada: 0.6318,
      ada/sglang: 0.628, ada/trtllm: 0.4516, ada/vllm: 1.014, blackwell-graphics: 0.5408, blackwell-graphics/sglang: 0.5723,
      blackwell-graphics/trtllm: 0.3866, blackwell-graphics/vllm: 0.6977}
    expert_read_efficiency: {default: 0.8824, ampere: 0.9303, blackwell: 0.8432, hopper: 0.9325, ada: 0.7924,
      blackwell-graphics: 0.9316}
    expert_packed_read_efficiency: {default: 1.0, ampere: 1.0, ampere/sglang: 1.0, ampere/trtllm: 1.0,
      ampere/vllm: 1.0, blackwell: 1.0, blackwell/sglang: 1.0, blackwell/trtllm: 1.0, blackwell/vllm: 0.9561,
      hopper: 1.0, hopper/sglang: 1.0, hopper/trtllm: 1.0, hopper/vllm: 1.0, ada: 0.9757, ada/sglang: 1.0,
      ada/trtllm: 0.9426, ada/vllm: 0.9019, blackwell-graphics: 0.9228, blackwell-graphics/sglang: 0.9731,
      blackwell-graphics/trtllm: 0.8232, blackwell-graphics/vllm: 0.936}
    expert_padding_rows: {default: 27.45, ampere: 24.28, blackwell: 43.47, hopper: 33.6, ada: 25.14, blackwell-graphics: 17.08}
    expert_traffic: {default: 0.7768, ampere: 0.7259, ampere/sglang: 0.5742, ampere/trtllm: 1.244, ampere/vllm: 0.4806,
      blackwell: 1.057, blackwell/sglang: 0.8003, blackwell/trtllm: 2.53, blackwell/vllm: 0.7628, hopper: 0.9276,
      hopper/sglang: 0.7578, hopper/trtllm: 2.093, hopper/vllm: 0.5771, ada: 0.6017, ada/sglang: 0.4723,
      ada/trtllm: 1.019, ada/vllm: 0.3366, blackwell-graphics: 0.6342, blackwell-graphics/sglang: 0.4512,
      blackwell-graphics/trtllm: 0.867, blackwell-graphics/vllm: 0.5114}
    expert_sorting_traffic: {default: 1.738, ampere: 3.401, ampere/sglang: 13.7, ampere/trtllm: 1.457,
      ampere/vllm: 5.098, blackwell: 1.585, blackwell/sglang: 2.664, blackwell/trtllm: 1.311, blackwell/vllm: 1.372,
      hopper: 2.386, hopper/sglang: 4.079, hopper/trtllm: 1.158, hopper/vllm: 5.213, ada: 1.539, ada/sglang: 2.827,
      ada/trtllm: 0.4925, ada/vllm: 3.065, blackwell-graphics: 1.058, blackwell-graphics/sglang: 1.961,
      blackwell-graphics/trtllm: 0.405, blackwell-graphics/vllm: 1.2}
    expert_us: {default: 24.7, ampere: 34.74, ampere/sglang: 32.37, ampere/trtllm: 38.91, ampere/vllm: 48.41,
      blackwell: 21.0, blackwell/sglang: 17.97, blackwell/trtllm: 26.42, blackwell/vllm: 17.14, hopper: 30.82,
      hopper/sglang: 33.35, hopper/trtllm: 28.09, hopper/vllm: 40.36, ada: 15.09, ada/sglang: 14.15, ada/trtllm: 12.04,
      ada/vllm: 12.75, blackwell-graphics: 28.0, blackwell-graphics/sglang: 36.57, blackwell-graphics/trtllm: 27.39,
      blackwell-graphics/vllm: 25.72}
    expert_quantise_us: {default: 1.857, ampere: 1.857, blackwell: 1.589, hopper: 1.623, ada: 1.792, blackwell-graphics: 2.199}
    attention_efficiency: {default: 0.8059, volta: 0.3761, turing: 0.4083, cdna2: 0.6447, ampere: 0.7313,
      ampere/sglang: 0.7705, ampere/trtllm: 0.5601, ampere/vllm: 0.6921, blackwell: 0.8798, blackwell/sglang: 0.8895,
      blackwell/trtllm: 0.8249, blackwell/vllm: 0.8028, hopper: 0.876, hopper/sglang: 0.8343, hopper/trtllm: 0.8035,
      hopper/vllm: 0.9202, ada: 0.7499, ada/sglang: 0.7484, ada/trtllm: 0.6127, ada/vllm: 0.7332, blackwell-graphics: 0.7701,
      blackwell-graphics/sglang: 0.7598, blackwell-graphics/trtllm: 0.6549, blackwell-graphics/vllm: 0.7514,
      cdna3: 0.9045}
    attention_fp8_gain: {default: 1.063, ampere: 1.063, ampere/sglang: 1.04, ampere/trtllm: 1.122, ampere/vllm: 0.994,
      blackwell: 0.9998, blackwell/sglang: 0.8345, blackwell/trtllm: 1.048, blackwell/vllm: 1.039, hopper: 1.056,
      hopper/sglang: 1.193, hopper/trtllm: 1.041, hopper/vllm: 0.9096, ada: 1.033, ada/sglang: 1.004,
      ada/trtllm: 1.097, ada/vllm: 0.9409, blackwell-graphics: 1.131, blackwell-graphics/sglang: 1.109,
      blackwell-graphics/trtllm: 1.352, blackwell-graphics/vllm: 0.992, cdna3: 1.063}
    fa2_share: {default: 1.0, hopper: 0.5473, blackwell: 0.2846, cdna3: 0.6, cdna4: 0.6, ampere: 1.0,
      ada: 1.0, blackwell-graphics: 1.0}
    attention_backward_ratio: {default: 3.035, ampere: 3.0, blackwell: 3.094, hopper: 2.969, ada: 3.035,
      blackwell-graphics: 3.035, cdna3: 3.12}
    softmax_width: {default: 117.0, ampere: 317.1, blackwell: 395.1, hopper: 147.9, ada: 37.26, blackwell-graphics: 39.36,
      cdna3: 117.0}
    attention_ramp_keys: {default: 170.5, ampere: 100.7, ampere/sglang: 65.67, ampere/trtllm: 232.6, ampere/vllm: 38.32,
      blackwell: 309.3, blackwell/sglang: 397.2, blackwell/trtllm: 1041.0, blackwell/vllm: 159.1, hopper: 239.8,
      hopper/sglang: 207.4, hopper/trtllm: 635.0, hopper/vllm: 138.9, ada: 133.6, ada/sglang: 92.21, ada/trtllm: 334.3,
      ada/vllm: 58.28, blackwell-graphics: 110.1, blackwell-graphics/sglang: 70.92, blackwell-graphics/trtllm: 270.0,
      blackwell-graphics/vllm: 43.26, cdna3: 214.5}
    attention_tile_rows: {default: 62.49, ampere: 50.39, ampere/sglang: 46.52, ampere/trtllm: 41.43, ampere/vllm: 53.43,
      blackwell: 104.0, blackwell/sglang: 123.8, blackwell/trtllm: 69.91, blackwell/vllm: 216.1, hopper: 55.83,
      hopper/sglang: 50.81, hopper/trtllm: 50.13, hopper/vllm: 60.89, ada: 59.9, ada/sglang: 55.97, ada/trtllm: 49.41,
      ada/vllm: 74.33, blackwell-graphics: 54.13, blackwell-graphics/sglang: 54.29, blackwell-graphics/trtllm: 49.97,
      blackwell-graphics/vllm: 50.52, cdna3: 62.41}
    attention_tail_waves: {default: 0.4401, ampere: 0.4918, blackwell: 1.063, hopper: 0.4401, ada: 0.237,
      blackwell-graphics: 0.3448, cdna3: 0.344}
    attention_traffic: {default: 0.7207, ampere: 0.5813, ampere/sglang: 0.7355, ampere/trtllm: 0.1502,
      ampere/vllm: 1.976, blackwell: 0.9746, blackwell/sglang: 1.4, blackwell/trtllm: 0.7153, blackwell/vllm: 2.844,
      hopper: 0.9425, hopper/sglang: 1.007, hopper/trtllm: 0.6126, hopper/vllm: 2.591, ada: 0.5945, ada/sglang: 0.8002,
      ada/trtllm: 0.3996, ada/vllm: 0.7561, blackwell-graphics: 0.5073, blackwell-graphics/sglang: 0.4413,
      blackwell-graphics/trtllm: 0.2876, blackwell-graphics/vllm: 1.01, cdna3: 0.8021}
    attention_us: {default: 8.969, ampere: 9.667, ampere/sglang: 13.21, ampere/trtllm: 11.67, ampere/vllm: 8.264,
      blackwell: 10.57, blackwell/sglang: 13.77, blackwell/trtllm: 14.5, blackwell/vllm: 10.58, hopper: 10.81,
      hopper/sglang: 10.71, hopper/trtllm: 15.02, hopper/vllm: 13.15, ada: 6.778, ada/sglang: 7.802, ada/trtllm: 5.948,
      ada/vllm: 6.602, blackwell-graphics: 8.078, blackwell-graphics/sglang: 7.713, blackwell-graphics/trtllm: 10.78,
      blackwell-graphics/vllm: 7.436, cdna3: 8.001}
    cache_read_efficiency: {default: 0.8675, ampere: 0.7356, ampere/sglang: 0.5927, ampere/vllm: 0.7786,
      blackwell: 0.9368, blackwell/sglang: 0.9945, blackwell/trtllm: 0.9411, blackwell/vllm: 0.9437, hopper: 0.9217,
      hopper/sglang: 0.9601, hopper/trtllm: 0.8845, hopper/vllm: 0.9744, ada: 0.8302, ada/sglang: 0.8351,
      ada/trtllm: 0.7924, ada/vllm: 0.8233, blackwell-graphics: 0.927, blackwell-graphics/sglang: 0.9383,
      blackwell-graphics/trtllm: 0.9543, blackwell-graphics/vllm: 0.9457}
    decode_efficiency: {default: 0.7164, ampere: 0.8871, ampere/sglang: 1.035, ampere/vllm: 1.15, blackwell: 0.7441,
      blackwell/sglang: 0.9156, blackwell/trtllm: 0.5421, blackwell/vllm: 0.9135, hopper: 0.4885, hopper/sglang: 0.4843,
      hopper/trtllm: 0.2216, hopper/vllm: 0.7842, ada: 0.822, ada/sglang: 1.058, ada/trtllm: 0.5845, ada/vllm: 1.092,
      blackwell-graphics: 0.7539, blackwell-graphics/sglang: 0.8214, blackwell-graphics/trtllm: 0.5274,
      blackwell-graphics/vllm: 1.103}
    decode_fp8_gain: {default: 1.151, ampere: 1.151, ampere/sglang: 1.006, ampere/vllm: 1.016, blackwell: 1.142,
      blackwell/sglang: 0.926, blackwell/trtllm: 1.417, blackwell/vllm: 1.152, hopper: 1.104, hopper/sglang: 0.8085,
      hopper/trtllm: 1.907, hopper/vllm: 0.8554, ada: 1.282, ada/sglang: 1.239, ada/trtllm: 1.759, ada/vllm: 1.1,
      blackwell-graphics: 1.111, blackwell-graphics/sglang: 0.9872, blackwell-graphics/trtllm: 1.551,
      blackwell-graphics/vllm: 0.885}
    decode_tile_heads: {default: 20.74, ampere: 21.74, ampere/sglang: 28.99, ampere/vllm: 25.94, blackwell: 17.74,
      blackwell/sglang: 20.25, blackwell/trtllm: 12.65, blackwell/vllm: 19.44, hopper: 24.46, hopper/sglang: 35.82,
      hopper/trtllm: 11.45, hopper/vllm: 43.83, ada: 20.33, ada/sglang: 24.39, ada/trtllm: 13.73, ada/vllm: 25.6,
      blackwell-graphics: 20.88, blackwell-graphics/sglang: 26.0, blackwell-graphics/trtllm: 14.12, blackwell-graphics/vllm: 26.03}
    decode_ramp_keys: {default: 264.8, ampere: 236.9, ampere/sglang: 198.7, ampere/vllm: 281.1, blackwell: 382.8,
      blackwell/sglang: 342.9, blackwell/trtllm: 541.3, blackwell/vllm: 554.2, hopper: 283.8, hopper/sglang: 221.0,
      hopper/trtllm: 308.9, hopper/vllm: 455.2, ada: 245.5, ada/sglang: 192.2, ada/trtllm: 271.2, ada/vllm: 333.8,
      blackwell-graphics: 261.4, blackwell-graphics/sglang: 226.9, blackwell-graphics/trtllm: 296.6, blackwell-graphics/vllm: 332.4}
    decode_split_us: {default: 1.083, ampere: 1.729, ampere/sglang: 1.691, ampere/vllm: 2.484, blackwell: 0.9085,
      blackwell/sglang: 0.7341, blackwell/trtllm: 0.8307, blackwell/vllm: 0.9348, hopper: 1.098, hopper/sglang: 0.945,
      hopper/trtllm: 1.21, hopper/vllm: 1.062, ada: 0.8922, ada/sglang: 0.7228, ada/trtllm: 1.012, ada/vllm: 0.7249,
      blackwell-graphics: 0.8796, blackwell-graphics/sglang: 0.7338, blackwell-graphics/trtllm: 0.8862,
      blackwell-graphics/vllm: 0.7703}
    decode_us: {default: 10.95, ampere: 15.06, ampere/sglang: 19.7, ampere/vllm: 17.1, blackwell: 11.13,
      blackwell/sglang: 14.31, blackwell/trtllm: 10.65, blackwell/vllm: 9.505, hopper: 10.88, hopper/sglang: 11.81,
      hopper/trtllm: 9.504, hopper/vllm: 11.78, ada: 9.365, ada/sglang: 7.262, ada/trtllm: 9.955, ada/vllm: 10.03,
      blackwell-graphics: 9.494, blackwell-graphics/sglang: 8.191, blackwell-graphics/trtllm: 8.552, blackwell-graphics/vllm: 10.93}
    latent_read_efficiency: {default: 0.8458, ampere: 0.5781, ampere/trtllm: 0.3333, blackwell: 0.7539,
      blackwell/sglang: 0.7239, blackwell/trtllm: 0.7175, hopper: 1.0, hopper/sglang: 1.0, hopper/trtllm: 1.0,
      ada: 0.7782, ada/sglang: 0.8701, blackwell-graphics: 0.9818, blackwell-graphics/sglang: 1.0, blackwell-graphics/trtllm: 0.6829}
    latent_efficiency: {default: 0.774, ampere: 0.5239, ampere/trtllm: 0.5844, blackwell: 1.15, blackwell/sglang: 1.15,
      blackwell/trtllm: 1.15, hopper: 0.9418, hopper/sglang: 0.9907, hopper/trtllm: 1.15, ada: 0.4887,
      ada/sglang: 0.2096, blackwell-graphics: 0.5672, blackwell-graphics/sglang: 0.1637, blackwell-graphics/trtllm: 1.15}
    latent_fp8_gain: {default: 0.857, ampere: 0.9678, ampere/trtllm: 1.571, blackwell: 0.9104, blackwell/sglang: 0.9475,
      blackwell/trtllm: 0.8678, hopper: 0.5065, hopper/sglang: 0.1333, hopper/trtllm: 1.062, ada: 0.857,
      ada/sglang: 0.5566, blackwell-graphics: 1.129, blackwell-graphics/sglang: 0.7331, blackwell-graphics/trtllm: 2.138}
    latent_fp8_read_share: {default: 1.2, ampere: 0.8822, ampere/trtllm: 0.5198, blackwell: 1.2, blackwell/sglang: 1.2,
      blackwell/trtllm: 1.2, hopper: 1.2, hopper/sglang: 1.2, hopper/trtllm: 1.2, ada: 1.2, ada/sglang: 1.2,
      blackwell-graphics: 0.9999, blackwell-graphics/sglang: 1.2, blackwell-graphics/trtllm: 0.6678}
    latent_tile_heads: {default: 26.7, ampere: 17.91, blackwell: 51.98, hopper: 70.88, ada: 13.54, blackwell-graphics: 13.38}
    latent_ramp_keys: {default: 361.3, ampere: 189.1, blackwell: 530.8, hopper: 212.8, ada: 918.3, blackwell-graphics: 766.3}
    latent_split_us: {default: 3.169, ampere: 8.19, ampere/trtllm: 28.39, blackwell: 1.453, blackwell/sglang: 0.9285,
      blackwell/trtllm: 1.069, hopper: 1.581, hopper/sglang: 1.295, hopper/trtllm: 0.9873, ada: 2.99,
      ada/sglang: 2.155, blackwell-graphics: 5.822, blackwell-graphics/sglang: 4.016, blackwell-graphics/trtllm: 15.89}
    latent_us: {default: 9.612, ampere: 7.805, ampere/trtllm: 5.18, blackwell: 10.18, blackwell/sglang: 10.53,
      blackwell/trtllm: 9.82, hopper: 12.41, hopper/sglang: 14.14, hopper/trtllm: 13.26, ada: 9.442, ada/sglang: 10.69,
      blackwell-graphics: 8.297, blackwell-graphics/sglang: 12.63, blackwell-graphics/trtllm: 4.43}
    memory_efficiency: {default: 0.9018, blackwell: 0.8879, hopper: 0.93, ampere: 0.9113, ampere-graphics: 0.8954,
      cdna3: 0.8962}
    kernel_us: {default: 1.867}
    host_link_efficiency: {default: 0.8477}
    link_efficiency: {default: 0.852, ampere: 0.8338, blackwell: 0.8113, hopper: 0.9078, ada: 0.852, blackwell-graphics: 0.852,
      cdna3: 0.7803, volta: 0.9516}
    link_pair_loss: {default: 0.1562}
    switch_gain: {default: 1.0, hopper: 1.225, blackwell: 1.101, ampere: 0.9844, ada: 1.0, blackwell-graphics: 1.0,
      cdna3: 1.0, volta: 0.8786}
    all_to_all_share: {default: 0.9007}
    collective_us: {default: 5.375, ampere: 7.965, blackwell: 7.814, hopper: 4.338, ada: 3.823, blackwell-graphics: 3.658,
      cdna3: 5.929, volta: 5.677}
    link_hop_us: {default: 1.351, ampere: 1.13, blackwell: 1.267, hopper: 0.9139, ada: 1.266, blackwell-graphics: 1.409,
      cdna3: 2.259, volta: 1.644}
    link_ramp_us: {default: 13.33, ampere: 25.38, blackwell: 13.93, hopper: 12.84, ada: 9.505, blackwell-graphics: 9.96,
      cdna3: 14.34, volta: 14.07}
    custom_all_reduce_us: {default: 4.785, ampere: 5.196, blackwell: 5.251, hopper: 4.33, ada: 5.117,
      blackwell-graphics: 4.286, cdna3: 4.785, volta: 4.785}
    custom_all_reduce_share: {default: 0.4654}
    pcie_pair_efficiency: {default: 0.6036}
    pcie_four_share: {default: 0.7462}
    pcie_eight_share: {default: 0.6851}
    network_efficiency: {default: 0.9674, infiniband: 0.98, slingshot: 0.7758, efa: 0.98, roce: 0.98,
      tcpx: 0.5793, tcpxo: 0.98}
    network_all_to_all_share: {default: 0.8575, infiniband: 0.9478, slingshot: 0.5733, efa: 0.8575, roce: 0.8575,
      tcpx: 0.8575, tcpxo: 0.8575}
    network_hop_us: {default: 13.69, infiniband: 9.044, slingshot: 21.35, efa: 39.2, roce: 19.02, tcpx: 14.76,
      tcpxo: 14.03}
    network_peer_us: {default: 4.15, infiniband: 3.65, slingshot: 9.789, efa: 4.15, roce: 4.15, tcpx: 4.15,
      tcpxo: 4.15}
    network_ramp: {default: 1.683, infiniband: 2.417, slingshot: 2.46, efa: 2.129, roce: 1.881, tcpx: 1.879,
      tcpxo: 1.64}
    dispatch_gb_per_second: {default: 310.4}
    dispatch_us: {default: 37.83}
    dispatch_hop_us: {default: 34.84}
    dispatch_low_latency_us: {default: 14.02}
    dispatch_low_latency_share: {default: 0.6205}
