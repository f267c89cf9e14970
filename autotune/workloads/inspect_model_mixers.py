"""Read attention and recurrent modules as parts. A reader returns None where it cannot."""

import re
from math import gcd
from typing import NamedTuple

from torch import nn

from autotune.specs.models.parts.attention import CrossAttention, LatentAttention, SelfAttention
from autotune.specs.models.parts.linear import Linear
from autotune.specs.models.parts.part import Part
from autotune.specs.models.parts.recurrent import Recurrent
from autotune.workloads.inspect_model_weights import (
    Matrix,
    Unit,
    attribute,
    holding,
    read_norm,
    size_of,
)

_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")
_HEAD_DIM = ("head_dim", "attention_head_size", "key_value_proj_dim", "head_size", "dim_head")
_WINDOW = ("sliding_window", "window_size", "local_attention", "attention_window_size")
_AUXILIARY = "index|compress|global|relative|e2[ew]|w2e|adapter"
_KNOWN_RECURRENCES = re.compile("Mamba2Mixer|(Bamba|FalconH1|Hybrid)M|GatedDeltaNet")
_GROUP = 64  # channels that are taken as one head where a recurrence has none


class Place(NamedTuple):
    """Where a block stands in its model."""

    hidden: int
    layer_type: str  # from the config's `layer_types`, if it has them
    causal: bool
    rotary: bool


class Read(NamedTuple):
    parts: tuple[Part, ...]
    priced_as: str = ""  # the nearest known part, if it is not just that


def read_attention(unit: Unit, place: Place, *, cross: bool = False) -> Read | None:
    main = [each for each in unit.matrices if not each.named(_AUXILIARY) and each.copies == 1]
    outputs = [each for each in main if each.outputs == place.hidden]
    o = _first(outputs, r"\b(o|o_\w+|out\w*|dense|c_proj|proj|Wo|\w+_out|post_proj)$")
    heads = unit.size(*_HEADS)
    if o is None or not heads:
        return None
    main.remove(o)
    if _first(main, "kv_a_proj|q_a_proj"):
        return _latent(unit, place, o, heads)
    packed = _first(main, "qkv$|qkv_proj$|query_key_value$|c_attn$|in_proj$")
    main = [each for each in main if each != packed]
    q = _first(main, r"\b(q|q_proj|q_gate_proj|query\w*|q_lin|q_head|Wq|to_q|project_q)$")
    k = _first(main, r"\b(k|k_proj|key\w*|k_lin|k_head|Wk|project_k)$")
    v = _first(main, r"\b(v|v_proj|value\w*|v_lin|v_head|Wv|project_v)$")
    head_dim = unit.size(*_HEAD_DIM) or o.inputs // heads
    rest = [each for each in unit.matrices if each not in (q, k, v, o, packed)]
    if packed:
        width = max(head_dim, (packed.outputs - heads * head_dim) // 2)
        q = q or packed._replace(outputs=packed.outputs - 2 * width)
        k = v = packed._replace(outputs=width)
    if q is None:
        return None
    if q.outputs not in (heads * head_dim, 2 * heads * head_dim):  # those were an indexer's heads
        heads = max(1, o.inputs // head_dim)
    kv_heads = k.outputs // head_dim if k else unit.size("num_key_value_heads") or heads
    window, chunked = _window(unit, place)
    gates = [e for e in rest if e.named(r"gate_proj$|\bg_proj$") and e.outputs in (o.inputs, heads)]
    named = (pair for member in unit.members.values() for pair in member.named_modules())
    norm = next(
        (each for name, each in named if name.endswith(("q_norm", "qk_norm", "q_layernorm"))), None
    )
    part = (CrossAttention if cross else SelfAttention)(
        hidden=place.hidden,
        heads=heads,
        kv_heads=max(1, kv_heads),
        head_dim=head_dim,
        value_dim=0 if o.inputs == heads * head_dim else o.inputs // heads,
        window=0 if cross else window,
        chunked=chunked,
        causal=place.causal and not cross,
        bias="all" if q.bias and o.bias else "qkv" if q.bias else "none",
        qk_norm=None if norm is None else read_norm(norm, head_dim),
        rotary=place.rotary and not cross,
        packed_qkv=packed is not None,
        gated=q.outputs == 2 * heads * head_dim or any(e.outputs > heads for e in gates),
        borrows_cache=k is None and not _first(main, "kv"),
    )
    linears = [q.linear("q", fused="qkv")]
    for name, each in (("k", k), ("v", v)):
        if each:
            linears.append(
                each.linear(name, fused="qkv", least_outputs=each.outputs // part.kv_heads)
            )
    linears += [each.linear(cut="outputs" if each in gates else "none") for each in rest]
    part = holding(part, [*linears, o.linear("o", cut="inputs")], unit.parameters)
    unusual = len(rest) > len(gates) or any(isinstance(m, nn.Conv1d) for m in unit.modules)
    unusual |= bool(re.search("Long|BigBird|LSH|Local|Nystrom|Yoso|Mra|LED|Diff", unit.kind))
    seen = "a window of tokens" if part.window else "all tokens"
    return Read((part,), f"softmax attention over {seen}" * unusual)


def read_any_attention(unit: Unit, place: Place) -> Read | None:
    """Takes the sizes from the config, for a module whose matrices have no known roles."""
    heads = unit.size(*_HEADS)
    if not heads or not unit.matrices:
        return None
    window, chunked = _window(unit, place)
    part = SelfAttention(
        hidden=place.hidden,
        heads=heads,
        kv_heads=unit.size("num_key_value_heads") or heads,
        head_dim=unit.size(*_HEAD_DIM) or max(1, place.hidden // heads),
        window=window,
        chunked=chunked,
        causal=place.causal,
        rotary=place.rotary,
    )
    linears = [each.linear(cut="outputs") for each in unit.matrices]
    return Read((holding(part, linears, unit.parameters),), "softmax attention")


def _latent(unit: Unit, place: Place, o: Matrix, heads: int) -> Read | None:
    roles = {
        "q_down": r"\bq_a_proj$",
        "kv_down": r"kv_a_proj\w*$|attn\.kv_proj$",
        "q": r"attn(\.\d)?\.q_(b_|gate_)?proj$",
        "kv_up": r"kv_b_proj$",
        "index_q": r"indexer\.(wq_b|q_b_proj)$",
        "index_k": r"indexer\.(wk|kv_proj)$",
        "index_weights": r"indexer\..*weights_proj$",
    }
    found = {name: each for name, pattern in roles.items() if (each := unit.find(pattern))}
    if "q" not in found or "kv_down" not in found:
        return None
    rope, latent = unit.size("qk_rope_head_dim"), found["kv_down"].outputs
    indexers = [each for each in unit.modules if type(each).__name__.endswith("Indexer")]
    compression, window = size_of(unit.modules, "compress_rate"), _window(unit, place)[0]
    expands = "kv_up" in found  # otherwise every head attends to the latent itself
    value_dim = o.inputs // heads if expands else latent
    if not expands:
        window = unit.size("sliding_window")
    part = LatentAttention(
        hidden=place.hidden,
        heads=heads,
        q_rank=found["q_down"].outputs if "q_down" in found else 0,
        kv_rank=latent - rope,
        nope_dim=found["kv_up"].outputs // heads - value_dim if expands else latent - rope,
        rope_dim=rope,
        value_dim=value_dim,
        window=window,
        selected=unit.size("index_topk") if indexers or not window else 0,
        index_heads=size_of(indexers, *_HEADS),
        index_dim=size_of(indexers, "head_dim"),
        compression=compression,
    )
    linears = [
        each.linear(name, cut="outputs" if name in ("q", "kv_up") else "none")
        for name, each in found.items()
    ]
    rest = [each for each in unit.matrices if each != o and each not in found.values()]
    by_head = r"attn\.(g_proj|gate_proj|o_a_proj)$"
    linears += [each.linear(cut="outputs" if each.named(by_head) else "none") for each in rest]
    part = holding(part, [*linears, o.linear("o", cut="inputs")], unit.parameters)
    return Read((part,), "latent attention" * bool(rest))


def _window(unit: Unit, place: Place) -> tuple[int, bool]:
    """Returns the tokens that it looks back, and whether they are a chunk."""
    kind, own = place.layer_type, unit.modules[0]
    if "chunked" in kind:
        return unit.size("attention_chunk_size"), True
    if re.search("sliding|local|window|swa", kind):
        return unit.size(*_WINDOW), False
    if kind.startswith(("full", "global")) or attribute(unit.config, "use_sliding_window") is False:
        return 0, False
    if hasattr(own, "sliding_window"):
        return size_of([own], "sliding_window"), False
    return size_of([unit.config], "sliding_window", "attention_window_size"), False


def read_recurrent(unit: Unit, place: Place) -> Read | None:
    outputs = [each for each in unit.matrices if each.outputs == place.hidden]
    if (o := _first(outputs, r"\b(o_proj|out\w*|linear_out)$")) is None:
        return None
    heads = size_of(unit.modules, "num_v_heads", *_HEADS)
    if not heads or o.inputs % heads:
        heads = o.inputs // gcd(o.inputs, _GROUP)
    key_dim = size_of(unit.modules, "ssm_state_size", "head_k_dim", "qk_head_dim", "head_dim")
    key_dim = key_dim or size_of(unit.modules, "qk_dim") // heads or 1
    convolutions = [each for each in unit.modules if isinstance(each, nn.Conv1d)]
    inputs = [e for e in unit.matrices if e != o and e.inputs == place.hidden and e.copies == 1]
    part = Recurrent(
        hidden=place.hidden,
        heads=heads,
        key_dim=0 if unit.kind.endswith("Conv") else key_dim,
        value_dim=o.inputs // heads,
        projected=sum(each.outputs for each in inputs),
        convolved=sum(each.out_channels for each in convolutions),
        kernel=max((each.kernel_size[0] for each in convolutions), default=0),
        delta_rule=unit.find("in_proj_b|b_proj") is not None,
    )
    linears: list[Linear] = [each.linear("in", fused="in") for each in inputs]
    linears += [e.linear(cut="outputs") for e in unit.matrices if e != o and e not in inputs]
    part = holding(part, [*linears, o.linear("o", cut="inputs")], unit.parameters)
    if not part.key_dim:
        return Read((part,), "a short convolution")
    nearest = "gated linear attention" if part.delta_rule else "a Mamba-2 layer"
    return Read((part,), "" if _KNOWN_RECURRENCES.search(unit.kind) else nearest)


def _first(matrices: list[Matrix], pattern: str) -> Matrix | None:
    return next((each for each in matrices if each.named(pattern)), None)
