"""Write GGUF files whose weights are all zero, with the `gguf` package. They take no disk."""

import os
import shutil
from math import prod
from pathlib import Path

import numpy as np

SMALL = {"layers": 4, "hidden": 256, "heads": 8, "kv_heads": 2, "head_dim": 32, "ffn": 768}


def llama_program(name, require):
    bench = os.environ.get("LLAMA_BENCH") or shutil.which("llama-bench")
    program = bench and shutil.which(name, path=Path(bench).parent)
    require(program, f"needs {name} beside llama-bench, on PATH or in LLAMA_BENCH")
    return program


def tensors_of(
    architecture, *, layers, hidden, heads, kv_heads, head_dim, ffn, vocab, experts, tied
):
    """Returns each tensor's shape, with the length of a row last."""
    tensors = {"token_embd": (vocab, hidden), "output_norm": (hidden,)}
    if not tied:
        tensors["output"] = (vocab, hidden)
    block = {
        "attn_norm": (hidden,),
        "attn_q": (heads * head_dim, hidden),
        "attn_k": (kv_heads * head_dim, hidden),
        "attn_v": (kv_heads * head_dim, hidden),
        "attn_output": (hidden, heads * head_dim),
        "ffn_norm": (hidden,),
    }
    mlp = {"ffn_gate": (ffn, hidden), "ffn_up": (ffn, hidden), "ffn_down": (hidden, ffn)}
    if experts:
        block |= {f"{name}_exps": (experts, *shape) for name, shape in mlp.items()}
        block["ffn_gate_inp"] = (experts, hidden)
    else:
        block |= mlp
    if architecture != "llama":
        block |= {"attn_q_norm": (head_dim,), "attn_k_norm": (head_dim,)}
    if architecture == "gemma3":
        block |= {"post_attention_norm": (hidden,), "post_ffw_norm": (hidden,)}
    return tensors | {f"blk.{n}.{name}": s for n in range(layers) for name, s in block.items()}


def write_gguf(
    path,
    architecture="llama",
    *,
    vocab=8192,
    experts=0,
    used=2,
    tied=False,
    window=0,
    tokenizer=False,
    **sizes,
):
    """Matrices are Q8_0. Returns the path."""
    import gguf

    sizes = SMALL | sizes
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_context_length(32768)
    writer.add_block_count(sizes["layers"])
    writer.add_embedding_length(sizes["hidden"])
    writer.add_feed_forward_length(sizes["ffn"])
    writer.add_head_count(sizes["heads"])
    writer.add_head_count_kv(sizes["kv_heads"])
    writer.add_key_length(sizes["head_dim"])
    writer.add_value_length(sizes["head_dim"])
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(vocab)
    writer.add_tokenizer_model("llama" if tokenizer else "none")
    if tokenizer:  # llama-server needs one, to spell what it generates
        words = [f"\N{LOWER ONE EIGHTH BLOCK}w{index}" for index in range(vocab - 259)]
        single_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
        writer.add_token_list(["<unk>", "<s>", "</s>", *words, *single_bytes])
        writer.add_token_types([2, 3, 3] + [1] * len(words) + [6] * 256)
    if window:
        writer.add_sliding_window(window)
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(used)
        writer.add_expert_feed_forward_length(sizes["ffn"])
    data_bytes = 0
    shapes = tensors_of(architecture, vocab=vocab, experts=experts, tied=tied, **sizes)
    for name, shape in shapes.items():
        wide = len(shape) == 1 or name.endswith("_inp")
        kind = gguf.GGMLQuantizationType.F32 if wide else gguf.GGMLQuantizationType.Q8_0
        size = prod(shape) * 4 if wide else prod(shape) // 32 * 34
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype("float32"), size, kind)
        data_bytes += size + -size % 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    header_bytes = os.path.getsize(path)
    os.truncate(path, header_bytes + -header_bytes % 32 + data_bytes)
    return str(path)
