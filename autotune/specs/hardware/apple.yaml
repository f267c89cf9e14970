# Apple's chips, whose GPU shares the RAM with the CPU. Only llama.cpp is planned on them.
#
#   gpu_cores       each version's cores, with its memory bandwidth in GB/s
#   memory_gib      the most that it was sold with, which is assumed unless the user says
#   core_tflops     of one GPU core in 16 bits: 256 operations a cycle at its clock. The M5's have
#                   matmul units with no published rate, so theirs is scaled by llama.cpp's prompt speed
#
# Cores and bandwidths are second-hand, from llama.cpp's discussion 4167. The memory of the Ultra
# chips, the M4 Pro and Max and the M5s is as announced. The other sizes and the clocks are unchecked.

m1: {gpu_cores: {7: 68, 8: 68}, memory_gib: 16, core_tflops: 0.33}
m1-pro: {gpu_cores: {14: 200, 16: 200}, memory_gib: 32, core_tflops: 0.33}
m1-max: {gpu_cores: {24: 400, 32: 400}, memory_gib: 64, core_tflops: 0.33}
m1-ultra: {gpu_cores: {48: 800, 64: 800}, memory_gib: 128, core_tflops: 0.33}
m2: {gpu_cores: {8: 100, 10: 100}, memory_gib: 24, core_tflops: 0.36}
m2-pro: {gpu_cores: {16: 200, 19: 200}, memory_gib: 32, core_tflops: 0.36}
m2-max: {gpu_cores: {30: 400, 38: 400}, memory_gib: 96, core_tflops: 0.36}
m2-ultra: {gpu_cores: {60: 800, 76: 800}, memory_gib: 192, core_tflops: 0.36}
m3: {gpu_cores: {8: 100, 10: 100}, memory_gib: 24, core_tflops: 0.36}
m3-pro: {gpu_cores: {14: 150, 18: 150}, memory_gib: 36, core_tflops: 0.36}
m3-max: {gpu_cores: {30: 300, 40: 400}, memory_gib: 128, core_tflops: 0.36}
m3-ultra: {gpu_cores: {60: 800, 80: 800}, memory_gib: 512, core_tflops: 0.36}
m4: {gpu_cores: {8: 120, 10: 120}, memory_gib: 32, core_tflops: 0.41}
m4-pro: {gpu_cores: {16: 273, 20: 273}, memory_gib: 64, core_tflops: 0.41}
m4-max: {gpu_cores: {32: 410, 40: 546}, memory_gib: 128, core_tflops: 0.41}
m5: {gpu_cores: {10: 153}, memory_gib: 32, core_tflops: 1.45}
m5-pro: {gpu_cores: {16: 307, 20: 307}, memory_gib: 64, core_tflops: 1.45}
m5-max: {gpu_cores: {32: 460, 40: 614}, memory_gib: 128, core_tflops: 1.45}
m5-ultra: {gpu_cores: {80: 1228}, memory_gib: 512, core_tflops: 1.45}
