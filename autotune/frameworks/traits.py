"""What the rules and the exports need to know of a model's blocks, worked out once for a job."""

from dataclasses import dataclass
from functools import lru_cache

from autotune.settings.training import LORA_TARGETS, Job


@dataclass(frozen=True, kw_only=True)
class Traits:
    plain: bool  # its shape keys describe it whole
    dense_gpt: bool
    splits_as_llama: bool  # its linear layers are a Llama's, and no others
    causal: bool  # a decoder alone
    windowed: bool  # some layer sees only a window or a chunk
    recurrent: bool  # some layer carries a state along the sequence
    latent: bool  # some layer has multi-head latent attention
    expert_bias: bool
    widths: tuple[tuple[str, int], ...]  # what tp has to divide, by name
    expert_widths: tuple[int, ...]  # what expert_tp has to divide


@lru_cache(maxsize=64)
def traits(job: Job) -> Traits:
    model, shape = job.architecture, job.shape
    parts = [part for block in model.kinds for part in block.parts]
    routed = [part for part in parts if any(each.experts > 1 for each in part.linears)]
    plain = model == shape.decoder
    return Traits(
        plain=plain,
        dense_gpt=plain and not (shape.gated or shape.is_moe),
        splits_as_llama={each.name for part in parts for each in part.linears} <= set(LORA_TARGETS),
        causal=True,
        windowed=any(getattr(part, "window", 0) for part in parts),
        recurrent=False,
        latent=False,
        expert_bias=any(each.bias for part in routed for each in part.linears),
        widths=tuple({w: 0 for p in parts if p not in routed for w in p.widths().items()}),
        expert_widths=tuple({w for p in routed for w in p.widths().values()}),
    )
