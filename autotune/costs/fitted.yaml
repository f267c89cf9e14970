# Written by `autotune calibrate`. Pass this file with --profile.
format: 2
kernels:
  fitted_on: []
  constants:
    matmul_efficiency: {ada: 0.6799, ampere: 0.9005, ampere-graphics: 0.9494, blackwell: 0.7869, blackwell-graphics: 0.9396,
      cdna3: 0.777, default: 0.8748, hopper: 0.8662, turing: 0.9531, volta: 1.081}
    matmul_tail_waves: {ada: 0.06267, ampere: 0.0798, ampere-graphics: 0.08077, blackwell: 0.08403, blackwell-graphics: 0.09908,
      cdna3: 0.09387, default: 0.07971, hopper: 0.04796, turing: 0.07118, volta: 0.0865}
    matmul_ramp_depth: {ada: 147.2, ampere: 102.6, ampere-graphics: 123.9, blackwell: 77.85, blackwell-graphics: 80.97,
      cdna3: 165.8, default: 115.2, hopper: 123.3, turing: 118.1, volta: 117.2}
    matmul_depth_ns: {ada: 0.5725, ampere: 0.5044, ampere-graphics: 0.5451, blackwell: 0.7898, blackwell-graphics: 0.291,
      cdna3: 0.5262, default: 0.5251, hopper: 0.6159, turing: 0.5251, volta: 0.499}
    matmul_us: {ada: 3.059, ampere: 5.903, ampere-graphics: 3.495, blackwell: 2.419, blackwell-graphics: 3.202,
      cdna3: 2.077, default: 3.875, hopper: 3.245, turing: 7.979, volta: 7.691}
    matmul_traffic: {ada: 0.5727, ampere: 0.7295, ampere-graphics: 0.9386, blackwell: 1.022, blackwell-graphics: 0.7446,
      cdna3: 1.08, default: 0.8672, hopper: 0.7443, turing: 1.023, volta: 1.09}
    weight_read_efficiency: {ada: 0.7746, ampere: 0.791, ampere-graphics: 0.794, blackwell: 0.8016, blackwell-graphics: 0.928,
      cdna3: 0.7038, default: 0.82, hopper: 0.8605, turing: 0.9249, volta: 0.8194}
    grouped_efficiency: {default: 0.8633}
    fp8_efficiency: {ada: 0.7084, ada/sglang: 0.5615, ada/trtllm: 0.6212, ampere: 0.883, ampere/trtllm: 0.8855,
      blackwell: 0.7301, blackwell-graphics: 0.9305, blackwell-graphics/sglang: 0.8574, blackwell-graphics/trtllm: 0.9218,
      blackwell/sglang: 0.5853, blackwell/trtllm: 0.6356, cdna3: 0.8849, default: 0.8311, hopper: 0.8848,
      hopper/sglang: 0.7269, hopper/trtllm: 0.8249}
    fp8_block_efficiency: {ada: 0.4966, ada/trtllm: 0.3778, blackwell: 0.7067, blackwell-graphics: 0.6544,
      blackwell-graphics/trtllm: 0.6561, blackwell/sglang: 0.779, blackwell/trtllm: 0.7447, cdna3: 0.5815,
      default: 0.6266, hopper: 0.6916, hopper/sglang: 0.775, hopper/trtllm: 0.7018}
    fp4_efficiency: {blackwell: 0.553, blackwell-graphics: 0.7584, blackwell-graphics/sglang: 0.784, blackwell-graphics/trtllm: 0.8371,
      blackwell/sglang: 0.5093, blackwell/trtllm: 0.4998, default: 0.6533}
    quantise_us: {ada: 2.759, ada/sglang: 1.064, ada/trtllm: 9.679, ampere: 2.764, ampere/trtllm: 5.581,
      blackwell: 4.358, blackwell-graphics: 3.347, blackwell-graphics/sglang: 2.028, blackwell-graphics/trtllm: 9.069,
      blackwell/sglang: 3.324, blackwell/trtllm: 12.35, cdna3: 2.728, default: 3.185, hopper: 3.247, hopper/sglang: 2.485,
      hopper/trtllm: 9.458}
    quantise_block_us: {ada: 1.078, ada/trtllm: 0.5765, blackwell: 3.904, blackwell-graphics: 2.232, blackwell-graphics/trtllm: 2.47,
      blackwell/sglang: 12.95, blackwell/trtllm: 3.221, cdna3: 1.25, default: 1.769, hopper: 1.294, hopper/sglang: 1.102,
      hopper/trtllm: 1.379}
    quantise_fp4_us: {blackwell: 2.626, blackwell-graphics: 1.737, blackwell-graphics/sglang: 1.326, blackwell-graphics/trtllm: 1.652,
      blackwell/sglang: 1.855, blackwell/trtllm: 4.08, default: 2.218}
    quantise_traffic: {ada: 0.5751, ada/sglang: 1.089, ada/trtllm: 0.663, ampere: 0.441, ampere/trtllm: 0.4956,
      blackwell: 0.6916, blackwell-graphics: 0.6946, blackwell-graphics/sglang: 0.9487, blackwell-graphics/trtllm: 1.34,
      blackwell/sglang: 1.11, blackwell/trtllm: 1.17, cdna3: 0.3349, default: 0.5861, hopper: 0.869, hopper/sglang: 1.533,
      hopper/trtllm: 2.282}
    quantise_fp4_traffic: {blackwell: 1.006, blackwell-graphics: 0.7613, blackwell-graphics/sglang: 0.7115,
      blackwell-graphics/trtllm: 0.6777, blackwell/sglang: 0.8519, blackwell/trtllm: 1.308, default: 0.8884}
    fp8_depth_ns: {ada: 0.5884, ada/sglang: 0.9473, ada/trtllm: 0.3617, ampere: 0.6144, ampere/trtllm: 0.3713,
      blackwell: 0.4955, blackwell-graphics: 1.326, blackwell-graphics/sglang: 6.499, blackwell-graphics/trtllm: 0.603,
      blackwell/sglang: 0.7085, blackwell/trtllm: 0.2888, cdna3: 0.6395, default: 0.6438, hopper: 0.4996,
      hopper/sglang: 0.6478, hopper/trtllm: 0.3269}
    fp8_block_depth_ns: {ada: 1.955, ada/trtllm: 2.86, blackwell: 0.9366, blackwell-graphics: 1.805, blackwell-graphics/trtllm: 2.436,
      blackwell/sglang: 0.7579, blackwell/trtllm: 0.7242, cdna3: 1.944, default: 1.423, hopper: 1.181,
      hopper/sglang: 1.041, hopper/trtllm: 1.057}
    fp4_depth_ns: {blackwell: 1.079, blackwell-graphics: 2.281, blackwell-graphics/sglang: 3.24, blackwell-graphics/trtllm: 3.416,
      blackwell/sglang: 0.6975, blackwell/trtllm: 1.682, default: 1.382}
    unpacking_efficiency: {default: 0.9273}
    unpacking_us: {default: 5.457}
    expert_efficiency: {ada: 0.8652, ada/sglang: 0.6157, ada/trtllm: 1.011, ada/vllm: 1.173, ampere: 0.5704,
      ampere/sglang: 0.4493, ampere/trtllm: 0.6856, ampere/vllm: 0.4475, blackwell: 0.8654, blackwell-graphics: 0.6673,
      blackwell-graphics/sglang: 0.5681, blackwell-graphics/trtllm: 0.8649, blackwell-graphics/vllm: 0.5255,
      blackwell/sglang: 0.8249, blackwell/trtllm: 1.2, blackwell/vllm: 0.7378, default: 0.7423, hopper: 0.7643,
      hopper/sglang: 0.4235, hopper/trtllm: 1.2, hopper/vllm: 0.8746}
    expert_narrow_efficiency: {ada: 1.051, ada/trtllm: 1.233, ada/vllm: 1.107, blackwell: 0.9846, blackwell-graphics: 0.8289,
      blackwell-graphics/sglang: 0.9341, blackwell-graphics/trtllm: 1.08, blackwell-graphics/vllm: 0.5382,
      blackwell/sglang: 0.9157, blackwell/trtllm: 1.417, blackwell/vllm: 0.8339, default: 0.8932, hopper: 0.7629,
      hopper/sglang: 0.6656, hopper/trtllm: 0.9156, hopper/vllm: 0.6398}
    expert_unpacking_efficiency: {ada: 0.6622, ada/sglang: 0.6925, ada/vllm: 1.041, ampere: 0.5661, ampere/sglang: 0.6575,
      blackwell: 0.3626, blackwell-graphics: 0.5459, blackwell-graphics/sglang: 0.582, blackwell-graphics/vllm: 0.694,
      blackwell/sglang: 0.4482, blackwell/trtllm: 0.179, blackwell/vllm: 0.3856, default: 0.5181, hopper: 0.4669,
      hopper/sglang: 0.4207, hopper/trtllm: 0.3541, hopper/vllm: 0.5708}
    expert_read_efficiency: {ada: 0.7881, ampere: 0.9058, blackwell: 0.8422, blackwell-graphics: 0.9293,
      default: 0.8739, hopper: 0.9186}
    expert_packed_read_efficiency: {ada: 0.8368, ada/sglang: 0.8841, ada/vllm: 0.8541, ampere: 0.9006,
      ampere/sglang: 1.0, blackwell: 0.9332, blackwell-graphics: 0.8788, blackwell-graphics/sglang: 0.9517,
      blackwell-graphics/trtllm: 0.8161, blackwell-graphics/vllm: 0.931, blackwell/sglang: 0.9672, blackwell/trtllm: 1.0,
      blackwell/vllm: 0.9505, default: 0.8712, hopper: 0.8574, hopper/sglang: 1.0, hopper/trtllm: 0.6751,
      hopper/vllm: 0.9707}
    expert_padding_rows: {ada: 20.69, ampere: 20.96, blackwell: 44.2, blackwell-graphics: 16.44, default: 24.48,
      hopper: 26.71}
    expert_traffic: {ada: 0.5811, ada/sglang: 0.4687, ada/trtllm: 1.002, ada/vllm: 0.3058, ampere: 0.6969,
      ampere/sglang: 0.5583, ampere/trtllm: 1.204, ampere/vllm: 0.4419, blackwell: 1.037, blackwell-graphics: 0.6248,
      blackwell-graphics/sglang: 0.444, blackwell-graphics/trtllm: 0.8562, blackwell-graphics/vllm: 0.5046,
      blackwell/sglang: 0.8091, blackwell/trtllm: 2.432, blackwell/vllm: 0.7409, default: 0.7602, hopper: 0.9258,
      hopper/sglang: 0.7895, hopper/trtllm: 2.065, hopper/vllm: 0.5672}
    expert_sorting_traffic: {ada: 1.619, ada/sglang: 3.087, ada/trtllm: 0.5102, ada/vllm: 3.196, ampere: 3.607,
      ampere/sglang: 15.07, ampere/trtllm: 1.511, ampere/vllm: 5.455, blackwell: 1.663, blackwell-graphics: 1.107,
      blackwell-graphics/sglang: 2.044, blackwell-graphics/trtllm: 0.411, blackwell-graphics/vllm: 1.31,
      blackwell/sglang: 2.882, blackwell/trtllm: 1.367, blackwell/vllm: 1.425, default: 1.818, hopper: 2.468,
      hopper/sglang: 4.374, hopper/trtllm: 1.164, hopper/vllm: 5.345}
    expert_us: {ada: 15.03, ada/sglang: 14.11, ada/trtllm: 11.88, ada/vllm: 12.68, ampere: 35.09, ampere/sglang: 33.66,
      ampere/trtllm: 38.52, ampere/vllm: 48.77, blackwell: 21.2, blackwell-graphics: 28.1, blackwell-graphics/sglang: 36.57,
      blackwell-graphics/trtllm: 27.28, blackwell-graphics/vllm: 26.05, blackwell/sglang: 18.19, blackwell/trtllm: 26.43,
      blackwell/vllm: 17.52, default: 24.82, hopper: 31.06, hopper/sglang: 33.19, hopper/trtllm: 28.03,
      hopper/vllm: 41.73}
    expert_quantise_us: {ada: 1.661, blackwell: 1.442, blackwell-graphics: 1.988, default: 1.718, hopper: 1.541}
    attention_efficiency: {ada: 0.7737, ada/sglang: 0.7882, ada/trtllm: 0.6199, ada/vllm: 0.7468, ampere: 0.7429,
      ampere/sglang: 0.767, ampere/trtllm: 0.5763, ampere/vllm: 0.6846, blackwell: 0.873, blackwell-graphics: 0.7864,
      blackwell-graphics/sglang: 0.7723, blackwell-graphics/trtllm: 0.6661, blackwell-graphics/vllm: 0.7571,
      blackwell/sglang: 0.8409, blackwell/trtllm: 0.7749, blackwell/vllm: 0.7689, cdna2: 0.6483, cdna3: 0.9026,
      default: 0.8104, hopper: 0.8592, hopper/sglang: 0.8059, hopper/trtllm: 0.7747, hopper/vllm: 0.9156,
      turing: 0.4106, volta: 0.3782}
    attention_fp8_gain: {ada: 1.05, ada/sglang: 1.017, ada/trtllm: 1.147, ada/vllm: 0.9484, blackwell: 0.999,
      blackwell-graphics: 1.162, blackwell-graphics/sglang: 1.124, blackwell-graphics/trtllm: 1.412, blackwell-graphics/vllm: 1.044,
      blackwell/sglang: 0.8173, blackwell/trtllm: 1.112, blackwell/vllm: 0.9967, default: 1.071, hopper: 1.052,
      hopper/sglang: 1.183, hopper/trtllm: 1.07, hopper/vllm: 0.88}
    fa2_share: {blackwell: 0.2823, cdna3: 0.6, cdna4: 0.6, default: 1.0, hopper: 0.5544}
    attention_backward_ratio: {ampere: 2.947, blackwell: 2.998, cdna3: 3.081, default: 2.981, hopper: 2.923}
    softmax_width: {default: 174.3}
    attention_ramp_keys: {ada: 129.8, ada/sglang: 109.5, ada/trtllm: 103.4, ada/vllm: 149.2, ampere: 142.4,
      ampere/sglang: 83.71, ampere/trtllm: 180.7, ampere/vllm: 163.7, blackwell: 407.8, blackwell-graphics: 129.8,
      blackwell-graphics/sglang: 72.36, blackwell-graphics/trtllm: 142.4, blackwell-graphics/vllm: 163.7,
      blackwell/sglang: 603.8, blackwell/trtllm: 1065.0, blackwell/vllm: 502.0, cdna3: 272.8, default: 213.5,
      hopper: 361.1, hopper/sglang: 310.3, hopper/trtllm: 605.3, hopper/vllm: 432.3}
    attention_tile_rows: {ada: 54.67, ada/sglang: 76.53, ada/trtllm: 40.64, ada/vllm: 52.23, ampere: 45.93,
      ampere/sglang: 54.46, ampere/trtllm: 40.13, ampere/vllm: 37.02, blackwell: 86.23, blackwell-graphics: 42.79,
      blackwell-graphics/sglang: 54.31, blackwell-graphics/trtllm: 33.21, blackwell-graphics/vllm: 33.81,
      blackwell/sglang: 112.7, blackwell/trtllm: 74.85, blackwell/vllm: 123.3, cdna3: 54.68, default: 54.71,
      hopper: 50.92, hopper/sglang: 51.58, hopper/trtllm: 58.27, hopper/vllm: 40.65}
    attention_tail_waves: {ada: 0.8489, ampere: 0.5955, blackwell: 1.681, blackwell-graphics: 0.5553,
      cdna3: 0.536, default: 0.7545, hopper: 0.7432}
    attention_traffic: {ada: 0.7481, ada/sglang: 0.6387, ada/trtllm: 2.042, ada/vllm: 0.4374, ampere: 0.4569,
      ampere/sglang: 0.2986, ampere/trtllm: 0.7387, ampere/vllm: 0.3613, blackwell: 0.5362, blackwell-graphics: 0.5752,
      blackwell-graphics/sglang: 0.3949, blackwell-graphics/trtllm: 1.634, blackwell-graphics/vllm: 0.3091,
      blackwell/sglang: 0.3704, blackwell/trtllm: 1.525, blackwell/vllm: 0.3547, cdna3: 0.6275, default: 0.588,
      hopper: 0.5467, hopper/sglang: 0.3278, hopper/trtllm: 1.113, hopper/vllm: 0.4357}
    attention_kv_traffic: {ada: 2.172, ada/sglang: 3.851, ada/trtllm: 2.332, ada/vllm: 3.387, ampere: 1.19,
      ampere/sglang: 3.15, ampere/trtllm: 0.2076, ampere/vllm: 4.067, blackwell: 1.566, blackwell-graphics: 1.132,
      blackwell-graphics/sglang: 2.468, blackwell-graphics/trtllm: 0.3323, blackwell-graphics/vllm: 2.738,
      blackwell/sglang: 2.527, blackwell/trtllm: 0.6776, blackwell/vllm: 8.836, cdna3: 1.498, default: 1.517,
      hopper: 1.971, hopper/sglang: 2.747, hopper/trtllm: 0.958, hopper/vllm: 8.11}
    attention_us: {ada: 6.703, ada/sglang: 6.474, ada/trtllm: 7.297, ada/vllm: 6.491, ampere: 9.692, ampere/sglang: 12.97,
      ampere/trtllm: 12.1, ampere/vllm: 8.611, blackwell: 10.1, blackwell-graphics: 8.032, blackwell-graphics/sglang: 7.336,
      blackwell-graphics/trtllm: 11.26, blackwell-graphics/vllm: 7.651, blackwell/sglang: 13.08, blackwell/trtllm: 14.79,
      blackwell/vllm: 10.52, cdna3: 8.084, default: 8.895, hopper: 10.79, hopper/sglang: 10.45, hopper/trtllm: 15.44,
      hopper/vllm: 12.97}
    cache_read_efficiency: {ada: 0.8219, ada/sglang: 0.8284, ada/trtllm: 0.7882, ada/vllm: 0.8026, ampere: 0.739,
      ampere/sglang: 0.594, ampere/vllm: 0.7863, blackwell: 0.9354, blackwell-graphics: 0.923, blackwell-graphics/sglang: 0.9325,
      blackwell-graphics/trtllm: 0.9519, blackwell-graphics/vllm: 0.9392, blackwell/sglang: 0.9881, blackwell/trtllm: 0.9424,
      blackwell/vllm: 0.944, default: 0.8655, hopper: 0.9209, hopper/sglang: 0.9551, hopper/trtllm: 0.8897,
      hopper/vllm: 0.9722}
    decode_efficiency: {ada: 0.5289, ada/sglang: 0.6677, ada/trtllm: 0.3948, ada/vllm: 0.5891, ampere: 0.5191,
      ampere/sglang: 0.5914, ampere/vllm: 0.638, blackwell: 0.5485, blackwell-graphics: 0.5194, blackwell-graphics/sglang: 0.6042,
      blackwell-graphics/trtllm: 0.3913, blackwell-graphics/vllm: 0.6107, blackwell/sglang: 0.635, blackwell/trtllm: 0.4256,
      blackwell/vllm: 0.6644, default: 0.5047, hopper: 0.4192, hopper/sglang: 0.428, hopper/trtllm: 0.2073,
      hopper/vllm: 0.6908}
    decode_fp8_gain: {ada: 1.199, ada/sglang: 0.9728, ada/trtllm: 1.312, ada/vllm: 1.44, blackwell: 1.105,
      blackwell-graphics: 1.241, blackwell-graphics/sglang: 1.002, blackwell-graphics/trtllm: 1.501, blackwell-graphics/vllm: 1.401,
      blackwell/sglang: 0.8466, blackwell/trtllm: 1.367, blackwell/vllm: 1.145, default: 1.152, hopper: 1.094,
      hopper/sglang: 0.7974, hopper/trtllm: 1.907, hopper/vllm: 0.8355}
    decode_tile_heads: {ada: 17.84, ada/sglang: 21.97, ada/trtllm: 14.3, ada/vllm: 17.29, ampere: 22.11,
      ampere/sglang: 28.92, ampere/vllm: 27.06, blackwell: 16.16, blackwell-graphics: 18.27, blackwell-graphics/sglang: 21.46,
      blackwell-graphics/trtllm: 13.41, blackwell-graphics/vllm: 20.75, blackwell/sglang: 16.73, blackwell/trtllm: 12.42,
      blackwell/vllm: 17.62, default: 19.19, hopper: 23.0, hopper/sglang: 33.28, hopper/trtllm: 11.38,
      hopper/vllm: 39.62}
    decode_ramp_keys: {ada: 289.3, ada/sglang: 266.9, ada/trtllm: 282.2, ada/vllm: 421.2, ampere: 241.0,
      ampere/sglang: 208.4, ampere/vllm: 283.0, blackwell: 407.2, blackwell-graphics: 273.7, blackwell-graphics/sglang: 248.1,
      blackwell-graphics/trtllm: 280.3, blackwell-graphics/vllm: 365.5, blackwell/sglang: 389.3, blackwell/trtllm: 553.6,
      blackwell/vllm: 578.1, default: 282.8, hopper: 298.6, hopper/sglang: 238.2, hopper/trtllm: 315.6,
      hopper/vllm: 479.5}
    decode_split_us: {ada: 1.247, ada/sglang: 1.105, ada/trtllm: 1.452, ada/vllm: 1.011, ampere: 2.224,
      ampere/sglang: 2.429, ampere/vllm: 2.958, blackwell: 1.031, blackwell-graphics: 1.406, blackwell-graphics/sglang: 1.271,
      blackwell-graphics/trtllm: 1.362, blackwell-graphics/vllm: 1.513, blackwell/sglang: 0.8014, blackwell/trtllm: 0.9106,
      blackwell/vllm: 1.039, default: 1.411, hopper: 1.313, hopper/sglang: 1.094, hopper/trtllm: 1.506,
      hopper/vllm: 1.21}
    decode_us: {ada: 9.884, ada/sglang: 7.897, ada/trtllm: 10.03, ada/vllm: 11.23, ampere: 14.99, ampere/sglang: 18.91,
      ampere/vllm: 17.39, blackwell: 11.06, blackwell-graphics: 9.671, blackwell-graphics/sglang: 8.081,
      blackwell-graphics/trtllm: 8.801, blackwell-graphics/vllm: 11.46, blackwell/sglang: 13.63, blackwell/trtllm: 10.7,
      blackwell/vllm: 9.554, default: 11.1, hopper: 10.98, hopper/sglang: 11.76, hopper/trtllm: 9.709,
      hopper/vllm: 11.87}
    latent_read_efficiency: {ada: 0.7762, ada/sglang: 0.8627, ampere: 0.5445, ampere/trtllm: 0.3556, blackwell: 0.7466,
      blackwell-graphics: 0.8121, blackwell-graphics/sglang: 1.0, blackwell-graphics/trtllm: 0.6925, blackwell/sglang: 0.7286,
      blackwell/trtllm: 0.7385, default: 0.7527, hopper: 0.918, hopper/sglang: 1.0, hopper/trtllm: 1.0}
    latent_efficiency: {ada: 0.3696, ada/sglang: 0.177, ampere: 0.4444, ampere/trtllm: 0.4581, blackwell: 0.895,
      blackwell-graphics: 0.4774, blackwell-graphics/sglang: 0.1622, blackwell-graphics/trtllm: 1.15,
      blackwell/sglang: 1.069, blackwell/trtllm: 1.15, default: 0.5702, hopper: 0.8398, hopper/sglang: 0.9529,
      hopper/trtllm: 1.066}
    latent_fp8_gain: {ampere: 0.9771, ampere/trtllm: 1.543, blackwell: 1.042, blackwell-graphics: 1.189,
      blackwell-graphics/trtllm: 2.284, blackwell/sglang: 1.161, blackwell/trtllm: 1.04, default: 0.8906,
      hopper: 0.4935, hopper/sglang: 0.1273, hopper/trtllm: 1.007}
    latent_fp8_read_share: {ampere: 0.6771, ampere/trtllm: 0.4913, blackwell: 1.086, blackwell-graphics: 0.7695,
      blackwell-graphics/trtllm: 0.6344, blackwell/sglang: 1.2, blackwell/trtllm: 1.2, default: 0.8813,
      hopper: 1.056, hopper/sglang: 1.104, hopper/trtllm: 1.2}
    latent_tile_heads: {ada: 12.91, ampere: 19.21, blackwell: 37.29, blackwell-graphics: 11.68, default: 24.2,
      hopper: 63.34}
    latent_ramp_keys: {ada: 1098.0, ampere: 195.8, blackwell: 635.7, blackwell-graphics: 843.4, default: 419.7,
      hopper: 306.0}
    latent_split_us: {ada: 3.745, ada/sglang: 3.225, ampere: 8.805, ampere/trtllm: 30.21, blackwell: 1.492,
      blackwell-graphics: 6.503, blackwell-graphics/sglang: 4.356, blackwell-graphics/trtllm: 19.49, blackwell/sglang: 0.989,
      blackwell/trtllm: 1.038, default: 3.445, hopper: 1.612, hopper/sglang: 1.316, hopper/trtllm: 0.9836}
    latent_us: {ada: 8.976, ada/sglang: 10.21, ampere: 6.76, ampere/trtllm: 3.935, blackwell: 10.18, blackwell-graphics: 7.935,
      blackwell-graphics/sglang: 12.35, blackwell-graphics/trtllm: 4.062, blackwell/sglang: 10.68, blackwell/trtllm: 9.918,
      default: 9.199, hopper: 12.41, hopper/sglang: 14.38, hopper/trtllm: 13.34}
    memory_efficiency: {ampere: 0.909, ampere-graphics: 0.8885, blackwell: 0.8807, cdna3: 0.89, default: 0.8961,
      hopper: 0.93}
    kernel_us: {default: 1.861}
    host_link_efficiency: {default: 0.8477}
    link_efficiency: {ampere: 0.8336, blackwell: 0.8065, cdna3: 0.7713, default: 0.8454, hopper: 0.9031,
      volta: 0.9349}
    link_pair_loss: {default: 0.1521}
    switch_gain: {ampere: 0.9839, blackwell: 1.104, default: 1.0, hopper: 1.228, volta: 1.004}
    all_to_all_share: {default: 0.9012}
    collective_us: {ada: 3.871, ampere: 7.984, blackwell: 7.842, blackwell-graphics: 3.678, cdna3: 5.844,
      default: 5.348, hopper: 4.354, volta: 5.406}
    link_hop_us: {ada: 1.26, ampere: 1.115, blackwell: 1.26, blackwell-graphics: 1.409, cdna3: 1.915,
      default: 1.281, hopper: 0.9077, volta: 1.364}
    link_ramp_us: {ada: 9.017, ampere: 25.28, blackwell: 13.55, blackwell-graphics: 9.539, cdna3: 13.63,
      default: 12.64, hopper: 12.54, volta: 11.77}
    custom_all_reduce_us: {ada: 5.108, ampere: 5.189, blackwell: 5.245, blackwell-graphics: 4.273, default: 4.779,
      hopper: 4.336}
    custom_all_reduce_share: {default: 0.473}
    pcie_pair_efficiency: {default: 0.6009}
    pcie_four_share: {default: 0.7455}
    pcie_eight_share: {default: 0.6848}
    network_efficiency: {default: 0.8783, efa: 0.98, infiniband: 0.98, roce: 0.98, slingshot: 0.7606,
      tcpx: 0.5618, tcpxo: 0.98}
    network_all_to_all_share: {default: 0.8601, infiniband: 0.9697, slingshot: 0.5748}
    network_hop_us: {default: 12.65, efa: 39.25, infiniband: 9.095, roce: 18.01, slingshot: 13.98, tcpx: 13.33,
      tcpxo: 12.96}
    network_peer_us: {default: 4.145, infiniband: 3.659, slingshot: 9.715}
    network_ramp: {default: 1.563, efa: 2.061, infiniband: 2.043, roce: 1.79, slingshot: 2.05, tcpx: 1.69,
      tcpxo: 1.522}
    dispatch_gb_per_second: {default: 310.7}
    dispatch_us: {default: 37.81}
    dispatch_hop_us: {default: 34.96}
    dispatch_low_latency_us: {default: 15.51}
    dispatch_low_latency_share: {default: 0.651}
    burst_clock_gain: {ada: 0.4774, ampere: 0.07062, ampere-graphics: 0.08804, blackwell: 0.2681, blackwell-graphics: 0.09078,
      cdna3: 0.08878, default: 0.1389, hopper: 0.1933, turing: 0.1765, volta: 0.1224}
    burst_cache_gain: {ada: 4.483, ampere: 1.929, ampere-graphics: 1.504, blackwell: 1.7, blackwell-graphics: 2.898,
      cdna3: 1.685, default: 1.665, hopper: 2.149, turing: 1.568, volta: 1.735}
    burst_matmul_mib: {ada: 13.76, ampere: 4.897, ampere-graphics: 4.257, blackwell: 9.776, blackwell-graphics: 19.62,
      cdna3: 1.872, default: 1.792, hopper: 5.119, turing: 1.788, volta: 1.809}
    burst_cache_mib: {ada: 100.9, ampere: 19.21, blackwell: 51.66, blackwell-graphics: 126.8, default: 4.0,
      hopper: 24.44}
