# What the GPUs of each generation can run. A new generation needs an entry here, and no code.
#
#   runs                      the kernels and formats that not every GPU has, by the values of their
#                             settings. Sources: the READMEs of Dao-AILab/flash-attention and
#                             deepseek-ai/DeepEP, and Transformer Engine's recipes
#   flash_attention           the fastest kernel of flash attention, where there is one
#   server_ram_gb_per_second  of the host in the vendor's reference server, worked out from its
#                             memory channels: 16 of DDR5-4800 in a DGX H100, and of DDR5-5600 in a
#                             DGX B200

pascal: {vendor: nvidia}
volta: {vendor: nvidia}
turing: {vendor: nvidia, runs: [int8]}
ampere: &ampere {vendor: nvidia, runs: [int8, fa2], flash_attention: fa2}
ada: *ampere
hopper:
  vendor: nvidia
  runs: [int8, fa2, fa3, fa4, blockwise, deepep, hybridep, cudnn_attention]
  flash_attention: fa3
  server_ram_gb_per_second: 614
blackwell:
  vendor: nvidia
  runs: [int8, fa2, fa4, blockwise, mxfp8, deepep, hybridep, cudnn_attention]
  flash_attention: fa4
  server_ram_gb_per_second: 717
cdna2: {vendor: amd, runs: [fa2], flash_attention: fa2}
cdna3: &cdna3 {vendor: amd, runs: [int8, fa2], flash_attention: fa2}
cdna4: *cdna3
apple: {vendor: apple}
cpu: {flash_attention: sdpa}
