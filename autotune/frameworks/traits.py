"""What the rules and the exports need to know of a model's blocks, worked out once for a job."""

from dataclasses import dataclass
from functools import lru_cache

from autotune.specs.models.parts.attention import LatentAttention
from autotune.specs.models.parts.recurrent import Recurrent
from autotune.specs.settings.training import LORA_TARGETS, Job


@dataclass(frozen=True, kw_only=True)
class Traits:
    dense_gpt: bool
    splits_as_llama: bool  # its linear layers are a Llama's, and no others
    causal: bool  # a decoder alone
    window: int  # the shortest window or chunk that a layer sees, or 0
    recurrences: tuple[Recurrent, ...]
    latent: bool  # some layer has multi-head latent attention
    sparse: bool  # and an indexer picks its keys
    expert_bias: bool
    widths: tuple[tuple[str, int], ...]  # what tp has to divide, by name
    expert_widths: tuple[int, ...]  # what expert_tp has to divide


@lru_cache(maxsize=64)
def traits(job: Job) -> Traits:
    model, shape = job.architecture, job.shape
    parts = [part for block in model.kinds for part in block.parts]
    linears = [each for part in parts for each in part.linears]
    latents = [part for part in parts if isinstance(part, LatentAttention)]
    llama = {each.name for each in linears} <= set(LORA_TARGETS) and not model.tower_parameters
    causal = not any(block.encodes for block in model.kinds)
    return Traits(
        dense_gpt=job.model.is_plain and not (shape.gated or shape.is_moe),
        splits_as_llama=llama and causal,
        causal=causal,
        window=min(filter(None, (getattr(part, "window", 0) for part in parts)), default=0),
        recurrences=tuple({part for part in parts if isinstance(part, Recurrent)}),
        latent=bool(latents),
        sparse=any(part.selected for part in latents),
        expert_bias=any(each.bias and each.experts > 1 for each in linears),
        widths=tuple(each for each in model.widths if each[0] != "expert columns"),
        expert_widths=tuple(width for name, width in model.widths if name == "expert columns"),
    )


def key_heads(part: Recurrent) -> int:
    """Those that have keys of their own, which Mamba calls groups."""
    keys_and_queries = part.convolved - part.heads * part.value_dim
    return max(1, keys_and_queries // max(1, 2 * part.key_dim))
