# The models in torchtitan 0.4.0 (torchtitan/models/{llama3,qwen3}/flavors.py).
# sizes: layers, hidden, heads, ffn_hidden, vocab, experts
- {package: llama3, flavor: 1B, assets: Llama-3.2-1B, sizes: [16, 2048, 32, 8192, 128256, 1]}
- {package: llama3, flavor: 3B, assets: Llama-3.2-3B, sizes: [28, 3072, 24, 8192, 128256, 1]}
- {package: llama3, flavor: 8B, assets: Llama-3.1-8B, sizes: [32, 4096, 32, 14336, 128256, 1]}
- {package: llama3, flavor: 70B, assets: Llama-3.1-70B, sizes: [80, 8192, 64, 28672, 128256, 1]}
- {package: llama3, flavor: 405B, assets: Llama-3.1-405B, sizes: [126, 16384, 128, 53248, 128256, 1]}
- {package: qwen3, flavor: 0.6B, assets: Qwen3-0.6B, sizes: [28, 1024, 16, 3072, 151936, 1]}
- {package: qwen3, flavor: 1.7B, assets: Qwen3-1.7B, sizes: [28, 2048, 16, 6144, 151936, 1]}
- {package: qwen3, flavor: 4B, assets: Qwen3-4B, sizes: [36, 2560, 32, 9728, 151936, 1]}
- {package: qwen3, flavor: 8B, assets: Qwen3-8B, sizes: [36, 4096, 32, 12288, 151936, 1]}
- {package: qwen3, flavor: 14B, assets: Qwen3-14B, sizes: [40, 5120, 40, 17408, 151936, 1]}
- {package: qwen3, flavor: 32B, assets: Qwen3-32B, sizes: [64, 5120, 64, 25600, 151936, 1]}
- {package: qwen3, flavor: 30B-A3B, assets: Qwen3-30B-A3B, sizes: [48, 2048, 32, 768, 151936, 128]}
- {package: qwen3, flavor: 235B-A22B, assets: Qwen3-235B-A22B, sizes: [94, 4096, 64, 1536, 151936, 128]}
