# The GPU catalogue. Rates are dense (no sparsity) and one-way.
#
#   memory_gib             the total that nvidia-smi reports, as quoted in public logs
#   tflops, fp8_tflops     data sheets, through stas00/ml-engineering (compute/accelerator),
#                          TensorRT-LLM (auto_parallel/cluster_info.py) and Lightning (throughput.py);
#                          GeForce with fp32 accumulation, through karpathy/llm.c (llmc/mfu.h)
#   memory_gb_per_second   the same sources
#   link_gb_per_second     to all peers together: stas00/ml-engineering (network)
#   pcie_gb_per_second     16 lanes: generation 3 is 16, 4 is 31 and 5 is 63
#   multiprocessors        the vendors' architecture white papers
#   node                   what is assumed of a machine when the user does not say. For SXM parts it
#                          is the vendor's reference server (DGX-1, DGX A100, DGX H100, DGX B200)
#   reported_as            words that NVML's name for the device holds
#   aliases                other names that mean this entry

v100-16gb: &v100
  generation: volta
  memory_gib: 16
  tflops: 125
  bf16: false
  multiprocessors: 80
  memory_gb_per_second: 900
  link: nvlink
  link_gb_per_second: 150
  pcie_gb_per_second: 16
  node: {inter_node_gbps: 400, node_memory_gib: 512, node_cores: 40}
  reported_as: [v100]
v100-32gb: {<<: *v100, memory_gib: 31.75, aliases: [v100]}
v100-16gb-pcie: &v100-pcie
  <<: *v100
  tflops: 112
  link: pcie
  link_gb_per_second: 16
  node: &pcie-server {inter_node_gbps: 100, node_memory_gib: 512, node_cores: 48}
  reported_as: [v100, pcie]
v100-32gb-pcie: {<<: *v100-pcie, memory_gib: 31.75}

t4-16gb:
  generation: turing
  memory_gib: 15
  tflops: 65
  bf16: false
  multiprocessors: 40
  memory_gb_per_second: 300
  link: pcie
  link_gb_per_second: 16
  pcie_gb_per_second: 16
  node: *pcie-server
  reported_as: [t4]
  aliases: [t4]

a10g-24gb:
  generation: ampere
  memory_gib: 22.49
  tflops: 70
  multiprocessors: 80
  memory_gb_per_second: 600
  <<: &pcie-4 {link: pcie, link_gb_per_second: 31, pcie_gb_per_second: 31, node: *pcie-server}
  reported_as: [a10g]
  aliases: [a10g]
rtx-3090:
  generation: ampere
  memory_gib: 24
  tflops: 71
  multiprocessors: 82
  memory_gb_per_second: 936
  <<: *pcie-4
  reported_as: ["3090"]
  aliases: ["3090", rtx-3090-24gb]
a100-40gb: &a100
  generation: ampere
  memory_gib: 40
  tflops: 312
  multiprocessors: 108
  memory_gb_per_second: 1555
  link: nvlink
  link_gb_per_second: 300
  pcie_gb_per_second: 31
  node: {inter_node_gbps: 1600, node_memory_gib: 1024, node_cores: 128}
  reported_as: [a100]
a100-80gb:
  <<: *a100
  memory_gib: 80
  memory_gb_per_second: 2039
  node: {inter_node_gbps: 1600, node_memory_gib: 2048, node_cores: 128}
  aliases: [a100]
a100-40gb-pcie: {<<: [*pcie-4, *a100], reported_as: [a100, pcie]}
a100-80gb-pcie: {<<: [*pcie-4, *a100], memory_gib: 80, memory_gb_per_second: 1935, reported_as: [a100, pcie]}

l4-24gb:
  generation: ada
  memory_gib: 22.49
  tflops: 121
  fp8_tflops: 242
  multiprocessors: 58
  memory_gb_per_second: 300
  <<: *pcie-4
  reported_as: [l4]
  aliases: [l4]
l40s-48gb:
  generation: ada
  memory_gib: 44.99
  tflops: 362
  fp8_tflops: 733
  multiprocessors: 142
  memory_gb_per_second: 864
  <<: *pcie-4
  reported_as: [l40s]
  aliases: [l40s]
rtx-4090:
  generation: ada
  memory_gib: 23.99
  tflops: 165.2
  fp8_tflops: 330.3
  multiprocessors: 128
  memory_gb_per_second: 1008
  <<: *pcie-4
  reported_as: ["4090"]
  aliases: ["4090", rtx-4090-24gb]

h100-80gb: &h100
  generation: hopper
  memory_gib: 79.65
  tflops: 989
  fp8_tflops: 1979
  multiprocessors: 132
  memory_gb_per_second: 3350
  link: nvlink
  link_gb_per_second: 450
  pcie_gb_per_second: 63
  node: &dgx-h100 {inter_node_gbps: 3200, node_memory_gib: 2048, node_cores: 112}
  reported_as: [h100]
  aliases: [h100]
h100-80gb-pcie:
  <<: *h100
  tflops: 756
  fp8_tflops: 1513
  multiprocessors: 114
  memory_gb_per_second: 2000
  link: pcie
  link_gb_per_second: 63
  node: *pcie-server
  reported_as: [h100, pcie]
  aliases: [h100-pcie]
# The HBM2e part of pytorch/torchtitan's benchmarks/, which are run at a 500 W cap.
h100-96gb: {<<: *h100, memory_gib: 95, memory_gb_per_second: 2400, aliases: []}
h200-141gb: {<<: *h100, memory_gib: 140.4, memory_gb_per_second: 4800, reported_as: [h200], aliases: [h200]}

b200:
  generation: blackwell
  memory_gib: 179.06
  tflops: 2250
  fp8_tflops: 4500
  multiprocessors: 148
  memory_gb_per_second: 8000
  link: nvlink
  link_gb_per_second: 900
  pcie_gb_per_second: 63
  node: *dgx-h100
  reported_as: [b200]
  aliases: [b200-180gb, b200-192gb]

mi300x:
  generation: cdna3
  memory_gib: 191.98
  tflops: 1307
  fp8_tflops: 2610
  multiprocessors: 304
  memory_gb_per_second: 5300
  link: mesh  # 64 GB/s to each of seven peers
  link_gb_per_second: 448
  pcie_gb_per_second: 63
  node: *dgx-h100
  reported_as: [mi300x]
  aliases: [mi300x-192gb]
