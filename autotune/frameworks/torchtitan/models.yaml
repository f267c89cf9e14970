# The models in torchtitan 0.4.0 (torchtitan/models/*/flavors.py).
# preset: ours that has the same shape
- {package: llama3, flavor: 1B, assets: Llama-3.2-1B, preset: llama-3.2-1b}
- {package: llama3, flavor: 3B, assets: Llama-3.2-3B, preset: llama-3.2-3b}
- {package: llama3, flavor: 8B, assets: Llama-3.1-8B, preset: llama-3.1-8b}
- {package: llama3, flavor: 70B, assets: Llama-3.1-70B, preset: llama-3.1-70b}
- {package: llama3, flavor: 405B, assets: Llama-3.1-405B, preset: llama-3.1-405b}
- {package: qwen3, flavor: 0.6B, assets: Qwen3-0.6B, preset: qwen3-0.6b}
- {package: qwen3, flavor: 1.7B, assets: Qwen3-1.7B, preset: qwen3-1.7b}
- {package: qwen3, flavor: 4B, assets: Qwen3-4B, preset: qwen3-4b}
- {package: qwen3, flavor: 8B, assets: Qwen3-8B, preset: qwen3-8b}
- {package: qwen3, flavor: 14B, assets: Qwen3-14B, preset: qwen3-14b}
- {package: qwen3, flavor: 32B, assets: Qwen3-32B, preset: qwen3-32b}
- {package: qwen3, flavor: 30B-A3B, assets: Qwen3-30B-A3B, preset: qwen3-30b-a3b}
- {package: qwen3, flavor: 235B-A22B, assets: Qwen3-235B-A22B, preset: qwen3-235b-a22b}
# The recipe takes these as they are, so the model must be the preset in all its settings.
- {package: deepseek_v3, flavor: 671B, assets: DeepSeek-V3.1-Base, preset: deepseek-v3}
- {package: gpt_oss, flavor: 20b, assets: gpt-oss-20b, preset: gpt-oss-20b}
- {package: gpt_oss, flavor: 120b, assets: gpt-oss-120b, preset: gpt-oss-120b}
