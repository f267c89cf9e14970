# A tensor's type, by its number in the file: the values in a block, and the block's bytes.
# Source: GGML_QUANT_SIZES in llama.cpp's gguf-py, 0.19.
tensors: {0: [1, 4], 1: [1, 2], 2: [32, 18], 3: [32, 20], 6: [32, 22], 7: [32, 24], 8: [32, 34],
  9: [32, 40], 10: [256, 84], 11: [256, 110], 12: [256, 144], 13: [256, 176], 14: [256, 210],
  15: [256, 292], 16: [256, 66], 17: [256, 74], 18: [256, 98], 19: [256, 50], 20: [32, 18],
  21: [256, 110], 22: [256, 82], 23: [256, 136], 24: [1, 1], 25: [1, 2], 26: [1, 4], 27: [1, 8],
  28: [1, 8], 29: [256, 56], 30: [1, 2], 34: [256, 54], 35: [256, 66], 39: [32, 17], 40: [64, 36],
  41: [128, 18]}

# A file's type: its `general.file_type`, and the bits of a weight in the blocks and in the output
# layer. A type mixes tensor types, so the blocks' bits are worked out from the sizes that
# `llama-quantize --help` gives for Llama 3 8B, or are the bits that it states.
files:
  fp32: [0, 32, 32]
  fp16: [1, 16, 16]
  bf16: [32, 16, 16]
  q8_0: [7, 8.5, 8.5]
  q6_k: [18, 6.5625, 6.5625]
  q5_1: [9, 6, 6.5625]
  q5_k_m: [17, 5.65, 6.5625]
  q5_k_s: [16, 5.5, 6.5625]
  q5_0: [8, 5.5, 6.5625]
  q4_1: [3, 5, 6.5625]
  q4_k_m: [15, 4.79, 6.5625]
  iq4_nl: [25, 4.55, 6.5625]
  q4_k_s: [14, 4.54, 6.5625]
  q4_0: [2, 4.5, 6.5625]
  nvfp4: [39, 4.5, 8.5]
  iq4_xs: [30, 4.32, 6.5625]
  mxfp4: [38, 4.25, 8.5]  # of the experts; the rest is as wide as the output layer
  q3_k_l: [13, 4.21, 6.5625]
  q3_k_m: [12, 3.85, 6.5625]
  iq3_m: [27, 3.66, 6.5625]
  q3_k_s: [11, 3.44, 6.5625]
  iq3_s: [26, 3.44, 6.5625]
  iq3_xs: [22, 3.3, 6.5625]
  iq3_xxs: [23, 3.06, 5.5]
  q2_k: [10, 2.94, 6.5625]
  q2_k_s: [21, 2.7, 6.5625]
  iq2_m: [29, 2.7, 5.5]
  iq2_s: [28, 2.5, 5.5]
  iq2_xs: [20, 2.31, 5.5]
  iq2_xxs: [19, 2.06, 5.5]
  tq2_0: [37, 2.06, 6.5625]
  iq1_m: [31, 1.75, 5.5]
  tq1_0: [36, 1.69, 6.5625]
  iq1_s: [24, 1.56, 5.5]

# Other spellings, and the type that stands for each of the other engines' precisions.
same_as: {f32: fp32, f16: fp16, q3_k: q3_k_m, q4_k: q4_k_m, q5_k: q5_k_m, mxfp4_moe: mxfp4,
  int4: q4_k_m, int8: q8_0, fp8: q8_0}
# Publishers' own mixes, which keep a few tensors wider than the type that they are near.
near: {q2_k_l: q2_k, q2_k_xl: q2_k, q3_k_xl: q3_k_m, q4_k_l: q4_k_m, q4_k_xl: q4_k_m, q5_k_l: q5_k_m,
  q5_k_xl: q5_k_m, q6_k_l: q6_k, q6_k_xl: q6_k, q8_k_xl: q8_0}

# By architecture: every so many layers one attends to all tokens, and the others to a window of so
# many, unless the file says otherwise. Source: llama.cpp, src/models.
windows: {gemma2: [2, 4096], gemma3: [6, 0], gemma3n: [5, 0], gpt-oss: [2, 0], cohere2: [4, 0],
  olmo2: [4, 0], exaone4: [4, 0], exaone-moe: [4, 128], afmoe: [4, 0], llama4: [4, 8192], plamo3: [8, 0]}
