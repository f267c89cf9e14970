"""Give each linear layer the width that it has in a checkpoint, or in a precision asked for."""

import fnmatch
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import count, product

from autotune.errors import InvalidInput
from autotune.specs.models.architecture import Architecture, Block
from autotune.specs.models.parts.feed_forward import FeedForward
from autotune.specs.models.parts.latent_attention import LatentAttention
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
