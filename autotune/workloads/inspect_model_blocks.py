"""Read one real block as parts that hold exactly its parameters and its linear layers."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from autotune.specs.models.parts.feed_forward import FeedForward
from autotune.specs.models.parts.linear import Linear
from autotune.specs.models.parts.part import Norm, Part, Projection
from autotune.workloads.inspect_model_mixers import (
    Place,
    Read,
    read_any_attention,
    read_attention,
    read_recurrent,
)
from autotune.workloads.inspect_model_weights import (
    Matrix,
    Unit,
    holding,
    is_norm,
    matrices,
    read_norm,
)

_RECURRENT = re.compile("Mixer$|Mamba|Delta|Lightning|ShortConv|RecurrentBlock|LSTMLayer|RwkvSelf")
_ATTENTION = re.compile(r"(Attention|Attn|MLA)(Block|Layer|Norm|\d)?$")
_CROSS = re.compile("cross|EncDec|encoder_(decoder_)?att", re.IGNORECASE)
_MLP = re.compile(r"(mlp|ffn?|feed_?forward|moe|experts)_?(block|layer)?$", re.IGNORECASE)
_LOOSE_MLP = re.compile(r"(fc\d|intermediate|output|ffn|ffn_output|router|experts)$")
_DOWN = r"down|w2|wo\b|fc2|output_linear|c_proj"
_HABITS: dict[str, dict[str, Any]] = {  # of a class's code, which its weights do not show
    "GptOssMLP": {"clamped": True},
    "Llama4TextMoe": {"runs_every_expert": True},
}
_CHOSEN = ("top_k", "num_experts_per_tok", "moe_topk", "top_k_experts", "moe_k", "moe_top_k")


def read_block(
    block: nn.Module, config: Any, place: Place, held: int, *, has_encoder: bool
) -> tuple[tuple[Part, ...], dict[str, str]]:
    """Returns its parts, and what each class that is not known was priced as.

    `held` counts its parameters apart from those that it shares with an earlier block.
    """
    norms = [
        each
        for name, each in block.named_modules()
        if _normalises(each, place.hidden) and not re.search(r"\b[qkv]_?(layer)?norm", name)
    ]
    theirs = {id(parameter) for norm in norms for parameter in norm.parameters()}
    parts: list[Part] = [read_norm(each, place.hidden) for each in norms]
    nearest, others = {}, list[Linear]()
    for role, members in _units(block):
        unit, read = Unit(members, config, theirs), None
        if role == "mlp":
            read = _read_mlp(unit, place.hidden)
        elif role == "recurrent":
            read = read_recurrent(unit, place)
        elif role == "attention" or (role == "cross" and has_encoder):
            read = read_attention(unit, place, cross=role == "cross")
        if role == "attention":
            read = read or read_any_attention(unit, place)
        if read is None:
            others += [each.linear() for each in unit.matrices]
            weighs = "a short convolution's weights alone" * ("Conv" in unit.kind)
            read = Read((), "plain matrix products" if unit.matrices else weighs)
        parts += read.parts
        if read.priced_as:
            name = next(iter(members)) if unit.kind == "Linear" else unit.kind
            nearest[name] = read.priced_as
    left = held - sum(part.parameters for part in parts)
    if left or others:
        parts.insert(len(norms), holding(Projection(hidden=place.hidden), others, left))
    return _in_order(parts), nearest


def _in_order(parts: list[Part]) -> tuple[Part, ...]:
    """Returns them with the MLP last, as recomputation expects. Each reader has one norm."""
    norms = [part for part in parts if isinstance(part, Norm)]
    rest = [part for part in parts if not isinstance(part, Norm)]
    if any(each.experts > 1 for part in rest for each in part.linears):
        rest = [_shared_if_named(part) for part in rest]
    readers = sum(not isinstance(p, Projection) and not getattr(p, "shared", False) for p in rest)
    norms = [replace(norm, feeds_linear=number < readers) for number, norm in enumerate(norms)]
    return (*norms, *sorted(rest, key=lambda p: isinstance(p, FeedForward) and 2 - p.shared))


def _shared_if_named(part: Part) -> Part:
    """Granite's shared expert is a module of the block, and not of the routed experts."""
    if isinstance(part, FeedForward) and all("shared" in each.module for each in part.linears):
        return replace(part, shared=True)
    return part


def _normalises(module: nn.Module, hidden: int) -> bool:
    return is_norm(module) and {tuple(p.shape) for p in module.parameters()} == {(hidden,)}


def _units(block: nn.Module, prefix: str = "") -> Iterator[tuple[str, dict[str, nn.Module]]]:
    """Yields each mixer, each MLP and each other module that has weights, with its role."""
    loose = {}  # BERT's and BART's MLP is no module, but its layers lie in the block
    for name, child in block.named_children():
        path, kind = prefix + name, type(child).__name__
        if is_norm(child) or next(child.parameters(), None) is None:
            continue
        if isinstance(child, nn.ModuleList) or kind.endswith(("DecoderLayer", "AlbertLayer")):
            yield from _units(child, f"{path}.")
        elif _RECURRENT.search(kind) or any("A_log" in n for n, _ in child.named_parameters()):
            yield "recurrent", {path: child}
        elif _ATTENTION.search(kind) or name.endswith(("attn", "attention")):
            yield "cross" if _CROSS.search(f"{name} {kind}") else "attention", {path: child}
        elif _LOOSE_MLP.match(name):
            loose[path] = child
        elif _MLP.search(kind) or _MLP.search(name):
            yield "mlp", {path: child}
        else:
            yield "other", {path: child}
    if loose:
        yield "mlp", loose


def _read_mlp(unit: Unit, hidden: int) -> Read | None:
    routed, rest = _routed(unit, hidden)
    parts, unusual = [], False
    if routed:
        count = routed[0].copies
        routers = [
            each for each in rest if each.named(r"gate$|gate\.wg|router") and each.outputs >= count
        ]
        routers = [each for each in routers if not each.named("shared")][-1:]
        rest = [each for each in rest if each not in routers]
        one = [each._replace(copies=1) for each in routed]
        experts = _feed_forward(one, hidden) or _feed_forward([e.turned() for e in one], hidden)
        if experts is None:
            return None
        chosen = min(count, unit.size(*_CHOSEN, "num_experts_per_token") or 1)
        linears = [e._replace(experts=count, experts_per_token=chosen) for e in experts.linears]
        stated = (*(each.linear("router", cut="none") for each in routers), *linears)
        experts = replace(experts, **_HABITS.get(unit.kind, {}))
        parts.append(
            replace(experts, experts=count, experts_per_token=chosen, stated_linears=stated)
        )
    own = [each for each in rest if not routed or each.named("shared")]
    if dense := _feed_forward([_as_one(each) for each in own], hidden):
        parts.insert(0, replace(dense, shared=bool(routed)))
        rest = [each for each in rest if each not in own]
        unusual = any(each.cut == "none" and each.outputs > 1 for each in dense.linears)
    if not parts:
        return None
    *first, last = parts
    left = unit.parameters - sum(part.parameters for part in first)
    last = holding(last, [*(each.linear() for each in rest), *last.linears], left)
    unusual |= bool(rest) or last.extra_parameters > 0.01 * left
    return Read((*first, last), ("a mixture of experts" if routed else "an MLP") * unusual)


def _routed(unit: Unit, hidden: int) -> tuple[list[Matrix], list[Matrix]]:
    """Returns the routed experts' matrices, each with its number of copies, and the others."""
    listed = Counter[Matrix]()
    routed, rest = [], []
    count = unit.size("num_experts", "moe_num_experts")
    for each in unit.matrices:
        one = re.sub(r"experts\.(expert_)?\d+\.", "experts.", each.path)
        if each.named("shared"):
            rest.append(each)
        elif one != each.path:
            listed[each._replace(path=one)] += 1
        elif each.copies > 1:
            routed.append(each)
        elif each.named(r"experts\.") and count and each.outputs % count == 0:
            routed.append(each._replace(outputs=each.outputs // count, copies=count))  # stacked
        else:
            rest.append(each)
    routed += [each._replace(copies=copies) for each, copies in listed.items()]
    # Where there are several sets of experts, such as one for images, text runs through the first.
    owner = routed[0].path.rpartition(".")[0] if routed else ""
    first = [each for each in routed if each.path.startswith(owner)] or routed
    return [_upright(each, hidden) for each in first], rest


def _upright(matrix: Matrix, hidden: int) -> Matrix:
    """Tensors of experts are stored either way round."""
    stream, other = matrix.inputs, matrix.outputs
    if matrix.named(_DOWN):
        stream, other = other, stream
    return matrix.turned() if other == hidden != stream else matrix


def _as_one(matrix: Matrix) -> Matrix:
    """Several shared experts work as one wider one."""
    side = "inputs" if matrix.named(_DOWN) else "outputs"
    wider: dict[str, Any] = {side: getattr(matrix, side) * matrix.copies}
    return matrix._replace(copies=1, **wider)


def _feed_forward(found: list[Matrix], hidden: int) -> FeedForward | None:
    """Returns the MLP that the matrices make. Any that have no place in it come first."""
    by_size = sorted(found, key=lambda each: each.weights)[::-1]  # of like ones, the last first
    down = next((each for each in by_size if each.named(_DOWN)), None)
    down = down or next((each for each in by_size if each.outputs == hidden), None)
    if down is None:
        return None
    width = down.inputs
    ups = [e for e in found if e != down and e.inputs == down.outputs and e.outputs % width == 0]
    if ups and ups[0].outputs == 2 * width:
        ups = [ups[0]._replace(outputs=width)] * 2
    if not (ups := ups[:2]):
        return None
    names = ("gate", "up")[-len(ups) :]
    placed = {each.path for each in (*ups, down)}
    others = [each.linear() for each in found if each.path not in placed]
    linears = (
        *(each._replace(name="router") if each.outputs == 1 else each for each in others),
        *(each.linear(name, fused="up") for name, each in zip(names, ups, strict=True)),
        down.linear("down", cut="inputs"),
    )
    return FeedForward(
        hidden=hidden, width=width, gated=len(ups) == 2, bias=down.bias, stated_linears=linears
    )


def has_matrices(module: nn.Module) -> bool:
    return next(matrices(module, ""), None) is not None
