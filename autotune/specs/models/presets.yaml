# Shapes by name. `max_seq_len` is the model's own limit, and `hub_name` its place on the Hub.
# Left out: kv_heads = heads, head_dim = hidden / heads, and for gpt ffn_hidden = 4 x hidden,
# biases everywhere and a tied head.

# Tencent/PatrickStar, examples/model_builder.py (GPT2_4B, GPT3_10B), with the vocabulary that
# Colossal-AI's GPT example pads to.
gpt-4b: {family: gpt, layers: 64, hidden: 2304, heads: 16, vocab: 50304, learned_positions: 1024, max_seq_len: 1024, global_batch: 128}
gpt-10b: {family: gpt, layers: 50, hidden: 4096, heads: 16, vocab: 50304, learned_positions: 1024, max_seq_len: 1024, global_batch: 128}

# Each model's config.json.
gpt2: {family: gpt, layers: 12, hidden: 768, heads: 12, vocab: 50257, learned_positions: 1024, max_seq_len: 1024, hub_name: openai-community/gpt2}
gpt2-medium: {family: gpt, layers: 24, hidden: 1024, heads: 16, vocab: 50257, learned_positions: 1024, max_seq_len: 1024, hub_name: openai-community/gpt2-medium}
gpt2-large: {family: gpt, layers: 36, hidden: 1280, heads: 20, vocab: 50257, learned_positions: 1024, max_seq_len: 1024, hub_name: openai-community/gpt2-large}
gpt2-xl: {family: gpt, layers: 48, hidden: 1600, heads: 25, vocab: 50257, learned_positions: 1024, max_seq_len: 1024, hub_name: openai-community/gpt2-xl}

# Brown et al. 2020, table 2.1. Its 1.3B and 13B rows do not multiply out, so these have the 16
# heads and the width of 5120 that its head size of 128 implies.
gpt3-1.3b: {family: gpt, layers: 24, hidden: 2048, heads: 16, vocab: 50257, learned_positions: 2048, max_seq_len: 2048}
gpt3-2.7b: {family: gpt, layers: 32, hidden: 2560, heads: 32, vocab: 50257, learned_positions: 2048, max_seq_len: 2048}
gpt3-6.7b: {family: gpt, layers: 32, hidden: 4096, heads: 32, vocab: 50257, learned_positions: 2048, max_seq_len: 2048}
gpt3-13b: {family: gpt, layers: 40, hidden: 5120, heads: 40, vocab: 50257, learned_positions: 2048, max_seq_len: 2048}
gpt3-175b: {family: gpt, layers: 96, hidden: 12288, heads: 96, vocab: 50257, learned_positions: 2048, max_seq_len: 2048}

# Touvron et al. 2023 (LLaMA), table 2.
llama-7b: {family: llama, layers: 32, hidden: 4096, heads: 32, ffn_hidden: 11008, vocab: 32000, max_seq_len: 2048}
llama-13b: {family: llama, layers: 40, hidden: 5120, heads: 40, ffn_hidden: 13824, vocab: 32000, max_seq_len: 2048}
llama-30b: {family: llama, layers: 60, hidden: 6656, heads: 52, ffn_hidden: 17920, vocab: 32000, max_seq_len: 2048}
llama-65b: {family: llama, layers: 80, hidden: 8192, heads: 64, ffn_hidden: 22016, vocab: 32000, max_seq_len: 2048}

# Each model's config.json. The tests hold these to the parameter counts that their makers publish.
llama-2-7b: {family: llama, layers: 32, hidden: 4096, heads: 32, ffn_hidden: 11008, vocab: 32000, max_seq_len: 4096, hub_name: meta-llama/Llama-2-7b-hf}
llama-2-13b: {family: llama, layers: 40, hidden: 5120, heads: 40, ffn_hidden: 13824, vocab: 32000, max_seq_len: 4096, hub_name: meta-llama/Llama-2-13b-hf}
llama-2-70b: {family: llama, layers: 80, hidden: 8192, heads: 64, kv_heads: 8, ffn_hidden: 28672, vocab: 32000, max_seq_len: 4096, hub_name: meta-llama/Llama-2-70b-hf}
llama-3-8b: {family: llama, layers: 32, hidden: 4096, heads: 32, kv_heads: 8, ffn_hidden: 14336, vocab: 128256, max_seq_len: 8192, hub_name: meta-llama/Meta-Llama-3-8B}
llama-3-70b: {family: llama, layers: 80, hidden: 8192, heads: 64, kv_heads: 8, ffn_hidden: 28672, vocab: 128256, max_seq_len: 8192, hub_name: meta-llama/Meta-Llama-3-70B}
llama-3.1-8b: {family: llama, layers: 32, hidden: 4096, heads: 32, kv_heads: 8, ffn_hidden: 14336, vocab: 128256, max_seq_len: 131072, hub_name: meta-llama/Llama-3.1-8B}
llama-3.1-70b: {family: llama, layers: 80, hidden: 8192, heads: 64, kv_heads: 8, ffn_hidden: 28672, vocab: 128256, max_seq_len: 131072, hub_name: meta-llama/Llama-3.1-70B}
llama-3.1-405b: {family: llama, layers: 126, hidden: 16384, heads: 128, kv_heads: 8, ffn_hidden: 53248, vocab: 128256, max_seq_len: 131072, hub_name: meta-llama/Llama-3.1-405B}
llama-3.2-1b: {family: llama, layers: 16, hidden: 2048, heads: 32, kv_heads: 8, ffn_hidden: 8192, vocab: 128256, tied_embeddings: true, max_seq_len: 131072, hub_name: meta-llama/Llama-3.2-1B}
llama-3.2-3b: {family: llama, layers: 28, hidden: 3072, heads: 24, kv_heads: 8, ffn_hidden: 8192, vocab: 128256, tied_embeddings: true, max_seq_len: 131072, hub_name: meta-llama/Llama-3.2-3B}
llama-3.3-70b: {family: llama, layers: 80, hidden: 8192, heads: 64, kv_heads: 8, ffn_hidden: 28672, vocab: 128256, max_seq_len: 131072, hub_name: meta-llama/Llama-3.3-70B-Instruct}
mistral-7b: {family: llama, layers: 32, hidden: 4096, heads: 32, kv_heads: 8, ffn_hidden: 14336, vocab: 32000, sliding_window: 4096, max_seq_len: 32768, hub_name: mistralai/Mistral-7B-v0.1}
mixtral-8x7b: {family: llama, layers: 32, hidden: 4096, heads: 32, kv_heads: 8, ffn_hidden: 14336, vocab: 32000, experts: 8, experts_per_token: 2, max_seq_len: 32768, hub_name: mistralai/Mixtral-8x7B-v0.1}
mixtral-8x22b: {family: llama, layers: 56, hidden: 6144, heads: 48, kv_heads: 8, ffn_hidden: 16384, vocab: 32000, experts: 8, experts_per_token: 2, max_seq_len: 65536, hub_name: mistralai/Mixtral-8x22B-v0.1}
qwen2.5-0.5b: {family: llama, layers: 24, hidden: 896, heads: 14, kv_heads: 2, ffn_hidden: 4864, vocab: 151936, tied_embeddings: true, bias: qkv, max_seq_len: 32768, hub_name: Qwen/Qwen2.5-0.5B}
qwen2.5-1.5b: {family: llama, layers: 28, hidden: 1536, heads: 12, kv_heads: 2, ffn_hidden: 8960, vocab: 151936, tied_embeddings: true, bias: qkv, max_seq_len: 32768, hub_name: Qwen/Qwen2.5-1.5B}
qwen2.5-3b: {family: llama, layers: 36, hidden: 2048, heads: 16, kv_heads: 2, ffn_hidden: 11008, vocab: 151936, tied_embeddings: true, bias: qkv, max_seq_len: 32768, hub_name: Qwen/Qwen2.5-3B}
qwen2.5-7b: {family: llama, layers: 28, hidden: 3584, heads: 28, kv_heads: 4, ffn_hidden: 18944, vocab: 152064, bias: qkv, max_seq_len: 131072, hub_name: Qwen/Qwen2.5-7B}
qwen2.5-14b: {family: llama, layers: 48, hidden: 5120, heads: 40, kv_heads: 8, ffn_hidden: 13824, vocab: 152064, bias: qkv, max_seq_len: 131072, hub_name: Qwen/Qwen2.5-14B}
qwen2.5-32b: {family: llama, layers: 64, hidden: 5120, heads: 40, kv_heads: 8, ffn_hidden: 27648, vocab: 152064, bias: qkv, max_seq_len: 131072, hub_name: Qwen/Qwen2.5-32B}
qwen2.5-72b: {family: llama, layers: 80, hidden: 8192, heads: 64, kv_heads: 8, ffn_hidden: 29568, vocab: 152064, bias: qkv, max_seq_len: 131072, hub_name: Qwen/Qwen2.5-72B}
qwen3-0.6b: {family: llama, layers: 28, hidden: 1024, heads: 16, kv_heads: 8, head_dim: 128, ffn_hidden: 3072, vocab: 151936, tied_embeddings: true, qk_norm: true, max_seq_len: 40960, hub_name: Qwen/Qwen3-0.6B}
qwen3-1.7b: {family: llama, layers: 28, hidden: 2048, heads: 16, kv_heads: 8, ffn_hidden: 6144, vocab: 151936, tied_embeddings: true, qk_norm: true, max_seq_len: 40960, hub_name: Qwen/Qwen3-1.7B}
qwen3-4b: {family: llama, layers: 36, hidden: 2560, heads: 32, kv_heads: 8, head_dim: 128, ffn_hidden: 9728, vocab: 151936, tied_embeddings: true, qk_norm: true, max_seq_len: 40960, hub_name: Qwen/Qwen3-4B}
qwen3-8b: {family: llama, layers: 36, hidden: 4096, heads: 32, kv_heads: 8, ffn_hidden: 12288, vocab: 151936, qk_norm: true, max_seq_len: 40960, hub_name: Qwen/Qwen3-8B}
qwen3-14b: {family: llama, layers: 40, hidden: 5120, heads: 40, kv_heads: 8, ffn_hidden: 17408, vocab: 151936, qk_norm: true, max_seq_len: 40960, hub_name: Qwen/Qwen3-14B}
qwen3-32b: {family: llama, layers: 64, hidden: 5120, heads: 64, kv_heads: 8, head_dim: 128, ffn_hidden: 25600, vocab: 151936, qk_norm: true, max_seq_len: 40960, hub_name: Qwen/Qwen3-32B}
qwen3-30b-a3b: {family: llama, layers: 48, hidden: 2048, heads: 32, kv_heads: 4, head_dim: 128, ffn_hidden: 768, vocab: 151936, experts: 128, experts_per_token: 8, qk_norm: true, max_seq_len: 40960, hub_name: Qwen/Qwen3-30B-A3B}
qwen3-235b-a22b: {family: llama, layers: 94, hidden: 4096, heads: 64, kv_heads: 4, head_dim: 128, ffn_hidden: 1536, vocab: 151936, experts: 128, experts_per_token: 8, qk_norm: true, max_seq_len: 40960, hub_name: Qwen/Qwen3-235B-A22B}

# karpathy/llama2.c, README.md, doc/stories260K.md and the FFN rule in model.py.
stories260K: {family: llama, layers: 5, hidden: 64, heads: 8, kv_heads: 4, ffn_hidden: 172, vocab: 512, tied_embeddings: true, max_seq_len: 512}
stories15M: {family: llama, layers: 6, hidden: 288, heads: 6, ffn_hidden: 768, vocab: 32000, tied_embeddings: true, max_seq_len: 256}
stories42M: {family: llama, layers: 8, hidden: 512, heads: 8, ffn_hidden: 1376, vocab: 32000, tied_embeddings: true, max_seq_len: 1024}
stories110M: {family: llama, layers: 12, hidden: 768, heads: 12, ffn_hidden: 2048, vocab: 32000, tied_embeddings: true, max_seq_len: 1024}
