"""Read how a checkpoint is quantised, and give each linear layer the width that it has there.

Sources: transformers, utils/quantization_config.py; vLLM, model_executor/layers/quantization.
"""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import count, product
from typing import Any

from autotune.errors import InvalidInput
from autotune.specs.inputs.values import integer
from autotune.specs.models.architecture import Architecture, Block
from autotune.specs.models.parts.attention import LatentAttention
from autotune.specs.models.parts.feed_forward import FeedForward
from autotune.specs.models.parts.linear import WIDE, Linear
from autotune.specs.models.parts.part import Part
from autotune.specs.models.parts.recurrent import Recurrent
from autotune.specs.operations import PRECISION_BYTES

# What checkpoints call the stack, each part and each linear layer. The usual name is first.
_STACKS = {
    "": "model.layers",
    "language_model": "model.language_model.layers",
    "language_model.model": "language_model.model.layers",
    "backbone": "backbone.layers",
    "transformer.h": "transformer.h",
    "decoder.layers": "model.decoder.layers",
}
_ATTENTION = ("self_attn", "attn", "attention", "self_attention", "mixer")
_RECURRENT = ("linear_attn", "mixer", "mamba")
_MLP = ("mlp", "feed_forward", "block_sparse_moe", "mixer", "ffn", "moe")
_LINEARS = {
    "q": ("q_proj", "q_b_proj", "qkv_proj", "query_key_value", "wq_b"),
    "k": ("k_proj", "qkv_proj", "query_key_value"),
    "v": ("v_proj", "qkv_proj", "query_key_value"),
    "o": ("o_proj", "out_proj", "dense"),
    "q_down": ("q_a_proj", "wq_a"),
    "kv_down": ("kv_a_proj_with_mqa", "wkv_a"),
    "kv_up": ("kv_b_proj", "wkv_b"),
    "index_q": ("indexer.wq_b",),
    "index_k": ("indexer.wk",),
    "in": ("in_proj", "in_proj_qkv", "in_proj_qkvz"),
    "gate": ("gate_proj", "gate_up_proj", "w1"),
    "up": ("up_proj", "gate_up_proj", "w3", "fc1"),
    "down": ("down_proj", "w2", "fc2"),
}
_NEVER_NARROW = ("router", "index_weights")

_Choice = Callable[[int, Part, Linear], "Scheme | None"]

_WIDE_KEYS = (
    "modules_to_not_convert",
    "exclude_modules",
    "ignore",
    "ignored_layers",
    "exclude",
    "llm_int8_skip_modules",
)
_ANY_LINEAR = "Linear"  # compressed-tensors also targets modules by their class


@dataclass(frozen=True)
class Patterns:
    """Names of modules: plain, with `*`, or regular expressions behind `re:`."""

    texts: tuple[str, ...] = ()

    def match(self, names: list[str]) -> bool:
        """A plain name also matches the modules within it, and any path that ends in it."""
        plain, expressions = self._compiled
        for name in names:
            words = name.split(".")
            ends = range(1, len(words) + 1)
            if any(".".join(words[start:end]) in plain for end in ends for start in range(end)):
                return True
        return any(each.match(name) for each in expressions for name in names)

    @cached_property
    def _compiled(self) -> tuple[frozenset[str], list[re.Pattern[str]]]:
        expressions = [text[3:] for text in self.texts if text.startswith("re:")]
        for text in self.texts:
            if "*" in text and not text.startswith("re:"):
                glob = text.strip(".")  # some write `.*` for any text
                expressions += [rf"(.*\.)?{fnmatch.translate(glob + end)}" for end in ("", ".*")]
        plain = frozenset(text.strip(".") for text in self.texts)
        try:
            return plain, [re.compile(each) for each in expressions]
        except re.error as error:
            pattern = f"{error.pattern!r:.80}"
            raise InvalidInput(f"The module pattern {pattern} is not valid: {error.msg}.") from None


@dataclass(frozen=True)
class Scheme:
    precision: str  # a key of `FORMATS`
    weight_bytes: float = 0  # with the scales, where that is not the format's usual size
    targets: Patterns | None = None  # None for every linear layer
    block: int = 0  # the side of the squares of fp8 weights that share a scale


@dataclass(frozen=True, kw_only=True)
class Quantisation:
    schemes: tuple[Scheme, ...]  # a layer has the first that targets it
    wide: Patterns = Patterns()
    cache_precision: str | None = None  # where the checkpoint has scales for a narrow KV cache

    @property
    def block(self) -> int:
        """Each rank's share of a matrix has to be a multiple of this, unless it is 0."""
        return max((scheme.block for scheme in self.schemes), default=0)

    def applied(self, architecture: Architecture) -> Architecture:
        targets = [scheme.targets for scheme in self.schemes if scheme.targets]
        named = " ".join(text for each in (self.wide, *targets) for text in each.texts)
        is_named = cache(named.replace("\\", "").__contains__)

        def choice(layer: int, part: Part, linear: Linear) -> Scheme | None:
            names = list(_module_names(layer, part, linear, is_named)) if named else []
            if self.wide.match(names):
                return None
            return next((s for s in self.schemes if not s.targets or s.targets.match(names)), None)

        return _with_widths(architecture, choice)


def quantised(architecture: Architecture, precision: str) -> Architecture:
    """Returns it as the published checkpoints in this precision are usually laid out.

    MXFP4 checkpoints narrow the routed experts alone, and 4-bit ones leave latent attention wide.
    """
    scheme = Scheme(precision)

    def choice(layer: int, part: Part, linear: Linear) -> Scheme | None:
        if precision == "mxfp4" and architecture.experts > 1 and linear.experts == 1:
            return None
        is_latent = isinstance(part, LatentAttention)
        return None if is_latent and PRECISION_BYTES[precision] < 1 else scheme

    return _with_widths(architecture, choice)


def _with_widths(architecture: Architecture, choice: _Choice) -> Architecture:
    made: dict[tuple[Block, tuple[tuple[str, float], ...]], Block] = {}

    def stored(layer: int, part: Part, linear: Linear) -> tuple[str, float]:
        scheme = None if linear.name in _NEVER_NARROW else choice(layer, part, linear)
        return (scheme.precision, scheme.weight_bytes) if scheme else (WIDE, 0)

    def narrowed(layer: int, block: Block) -> Block:
        widths = tuple(stored(layer, part, e) for part in block.parts for e in part.linears)
        if (block, widths) not in made:
            left = iter(widths)
            parts = (_stored_as(part, left) for part in block.parts)
            made[block, widths] = replace(block, parts=tuple(parts))
        return made[block, widths]

    stacks = [
        replace(stack, blocks=tuple(map(narrowed, count(), stack.blocks)))
        for stack in architecture.stacks
    ]
    return replace(architecture, stacks=tuple(stacks))


def _stored_as(part: Part, widths: Iterator[tuple[str, float]]) -> Part:
    linears = [
        linear._replace(stored=precision, stored_bytes=size)
        for linear, (precision, size) in zip(part.linears, widths, strict=False)
    ]
    return replace(part, stated_linears=tuple(linears)) if linears else part


def _module_names(
    layer: int, part: Part, linear: Linear, is_named: Callable[[str], bool]
) -> Iterator[str]:
    """Yields the paths that a linear layer may have, in the words that the patterns use."""

    def used(names: tuple[str, ...]) -> list[str]:
        return [names[0], *filter(is_named, names[1:])]

    is_mlp = isinstance(part, FeedForward)
    owners = used(_MLP if is_mlp else _RECURRENT if isinstance(part, Recurrent) else _ATTENTION)
    if linear.experts > 1:  # as one tensor, or as a list whose first stands for all
        owners = ["experts", *(f"{owner}.experts" for owner in owners)]
        owners += [f"{owner}.0" for owner in owners]
    elif isinstance(part, FeedForward) and part.shared:
        shared = used(("shared_experts", "shared_expert", "shared_mlp"))
        # Gemma 4 calls its shared expert the MLP, and has the routed ones beside it.
        as_mlp = [] if is_named("shared") else owners
        owners = [*as_mlp, *map(".".join, product(owners, shared))]
    paths = map(".".join, product(owners, used(_LINEARS.get(linear.name, (linear.name,)))))
    stacks = [stack for word, stack in _STACKS.items() if is_named(word)]
    for stack, path in product(stacks, [*paths, *filter(None, [linear.module])]):
        yield f"{stack}.{layer}.{path}"


_EXPERTS = Patterns(("experts",))


def read_quantisation(config: Mapping[str, Any], beside: Any = None) -> Quantisation | None:
    """`beside` is the content of the hf_quant_config.json that ModelOpt writes."""
    text = _mapping(config.get("text_config"))
    stated = config.get("quantization_config") or text.get("quantization_config")
    if beside:
        stated = _mapping(beside).get("quantization", beside)
    if not stated:
        return None
    stated = _mapping(stated)
    stated = _mapping(stated.get("quantization")) or stated
    schemes = _schemes(stated)
    if "fp4" in (stated.get("expert_dtype"), config.get("expert_dtype")):
        schemes.insert(0, Scheme("mxfp4", targets=_EXPERTS))
    wide = [name for key in _WIDE_KEYS for name in _names(stated.get(key))]
    # GPTQModel leaves out the modules whose rule starts with a minus.
    wide += [f"re:{rule[2:]}" for rule in _mapping(stated.get("dynamic")) if rule.startswith("-:")]
    own_widths = _mapping(stated.get("extra_config")).items()  # AutoRound's
    wide += [name for name, own in own_widths if _mapping(own).get("bits") == 16]
    cache = stated.get("kv_cache_quant_algo") or stated.get("kv_cache_scheme")
    narrow_cache = _mapping(cache).get("num_bits") == 8 or str(cache).upper() == "FP8"
    return Quantisation(
        schemes=tuple(schemes),
        wide=Patterns(tuple(wide)),
        cache_precision="fp8" if narrow_cache else None,
    )


def _schemes(stated: Mapping[str, Any]) -> list[Scheme]:
    method = str(stated.get("quant_method", "")).lower()
    if layers := _mapping(stated.get("quantized_layers")):  # ModelOpt's mixed precision
        names = defaultdict(list)
        for name, layer in layers.items():
            names[_named_scheme(str(_mapping(layer).get("quant_algo")), _mapping(layer))].append(
                name
            )
        return [replace(each, targets=Patterns(tuple(names[each]))) for each in names]
    if stated.get("quant_algo"):
        return [_named_scheme(str(stated["quant_algo"]), stated)]
    if groups := _mapping(stated.get("config_groups")):
        schemes = [_group_scheme(g) for g in map(_mapping, groups.values()) if g.get("weights")]
        return sorted(schemes, key=lambda scheme: scheme.targets is None)
    if "quant_algo" in stated or "kv_cache_scheme" in stated:  # only the cache is quantised
        return []
    if stated.get("load_in_4bit"):  # a scale for every 64 weights, in 8 bits or in 32
        return [Scheme("int4", 0.5 + (1 if stated.get("bnb_4bit_use_double_quant") else 4) / 64)]
    if stated.get("load_in_8bit"):
        return [Scheme("int8")]
    if weight := _mapping(_mapping(stated.get("global_quant_config")).get("weight")):  # AMD Quark
        kind = str(weight.get("dtype"))
        return [_named_scheme("mxfp4" if kind == "fp4" else kind, weight)]
    if method == "mxfp4":  # transformers' own method, which narrows the experts alone
        return [Scheme("mxfp4", targets=_EXPERTS)]
    if "fp8" in method or "fp4" in method:
        return [_named_scheme(method, stated)]
    bits = next((stated[key] for key in ("bits", "num_bits", "w_bit") if key in stated), None)
    return [_integer_scheme(bits, stated, method)]


def _named_scheme(name: str, stated: Mapping[str, Any]) -> Scheme:
    name = name.lower()
    if "mxfp4" in name or "mxfp8" in name:
        return Scheme("mxfp4" if "mxfp4" in name else "mxfp8")
    if "fp4" in name:
        return Scheme("nvfp4", 0.5 + 1 / _group(stated, 16))
    if "w4" in name or "int4" in name:
        return _integer_scheme(4, stated, name)
    if "fp8" in name:
        return _fp8_scheme(stated.get("weight_block_size") or ("_pb" in name and [128, 128]))
    if "w8" in name or "int8" in name:
        return Scheme("w8a16" if "a16" in name else "int8")
    raise _refusal(name, None)


def _group_scheme(group: Mapping[str, Any]) -> Scheme:
    weights = _mapping(group["weights"])
    bits, is_float = weights.get("num_bits"), weights.get("type") == "float"
    if is_float and bits == 8:
        block = weights.get("block_structure")
        scheme = Scheme("mxfp8") if weights.get("group_size") == 32 else _fp8_scheme(block)
    elif is_float and bits == 4:
        scheme = _named_scheme("mxfp4" if weights.get("group_size") == 32 else "nvfp4", weights)
    elif bits == 8 and group.get("input_activations"):
        scheme = Scheme("int8")
    else:
        scheme = _integer_scheme(bits, weights, "compressed-tensors")
    targets = _names(group.get("targets")) or [_ANY_LINEAR]
    return scheme if _ANY_LINEAR in targets else replace(scheme, targets=Patterns(tuple(targets)))


def _fp8_scheme(block: Any) -> Scheme:
    if not isinstance(block, list | tuple) or len(block) != 2:
        return Scheme("fp8")
    rows, columns = (integer("weight_block_size", each) for each in block)
    if (rows, columns) == (1, 32):
        return Scheme("mxfp8")
    return Scheme("fp8-block", 1 + 4 / (rows * columns), block=max(rows, columns))


def _integer_scheme(bits: Any, stated: Mapping[str, Any], method: str) -> Scheme:
    """Each group has a 16-bit scale, and a zero point unless the format leaves it out."""
    if bits not in (4, 8):
        raise _refusal(method, bits)
    zero_point = 0 if stated.get("symmetric") else bits / 8
    scales = (2 + zero_point) / _group(stated, 128)
    return Scheme("int4" if bits == 4 else "w8a16", bits / 8 + scales)


def _group(stated: Mapping[str, Any], usual: int) -> float:
    """Returns how many weights share a scale. One scale for a whole row weighs nothing."""
    size = stated.get("group_size", stated.get("q_group_size", usual))
    return float("inf") if size in (None, -1, 0) else integer("group_size", size)


def _refusal(method: str, bits: Any) -> InvalidInput:
    return InvalidInput(
        f"it is quantised in a way that autotune does not model ({method or 'no method':.40}, "
        f"{bits or 'unknown'!s:.10} bits). It models weights of 8 and 4 bits."
    )


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _names(value: Any) -> list[str]:
    names = value if isinstance(value, list | tuple) else [value]
    return [name for name in names if isinstance(name, str) and name]
