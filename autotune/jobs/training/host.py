"""Seconds that the host needs to launch one block's kernels for one micro-batch."""

from autotune.costs.constants import Rates
from autotune.frameworks.profile import framework
from autotune.frameworks.software import software_of
from autotune.jobs.training.caching import reads
from autotune.jobs.training.kernels import recomputed
from autotune.jobs.training.stages import GRID, execution_of
from autotune.specs.models.architecture import Block
from autotune.specs.operations import Seconds
from autotune.specs.settings.training import Job, Layout

PASSES = 3  # a backward pass launches about twice what a forward pass does
_ATTENTION_SHARE = 0.3  # of a block's launches
_NARROW_LAUNCHES = 1.3  # the casts and scales around each fp8 or fp4 matmul
_UNPACKING_LAUNCHES = 0.1  # of a GPT block's, for each quantised linear layer
_EXPERT_LAUNCHES = 0.07  # likewise for each expert whose matmuls are launched one by one
_FUSED_DISPATCH_SHARE = 0.5  # of the routing's launches, where one kernel sorts and sends tokens
# What is still launched from Python where CUDA graphs replay the dense parts, or everything.
_GRAPHED = {"none": (1.0, 1.0), "partial": (0.3, 1.0), "full": (0.05, 0.05)}


@reads(*GRID, "zero", "pipelined", "offload")
def launch_seconds(job: Job, layout: Layout, rates: Rates, recompute: str) -> tuple[float, ...]:
    """Returns those of a block of each kind, apart from its calls to collectives."""
    kinds = zip(job.architecture.kinds, recomputed(job, layout, recompute), strict=True)
    return tuple(_of_block(job, layout, rates, block, again) for block, again in kinds)


def graphed_share(job: Job, layout: Layout) -> float:
    """Returns the share of a block's dense launches that CUDA graphs leave to the host."""
    return _GRAPHED[software_of(job, layout).cuda_graphs or "none"][0]


def waits_for_routing(job: Job, layout: Layout, block: Block) -> bool:
    """Whether the host has to read the experts' token counts before it can launch on."""
    software, routed = software_of(job, layout), any(each.experts > 1 for each in block.linears)
    # With ep_overlap the GPU has another micro-batch to work on meanwhile.
    return routed and software.cuda_graphs != "full" and not software.ep_overlap


def _of_block(job: Job, layout: Layout, rates: Rates, block: Block, again: Seconds) -> float:
    run, profile = execution_of(job, layout), framework(layout.framework)
    dense = run.code.operators * sum(part.launches(run) for part in block.parts)
    if job.weight_bits < 16:
        dense += _UNPACKING_LAUNCHES * len(block.linears)
    routing = 0.0
    if (experts := max((each.experts for each in block.linears), default=1)) > 1:
        # Transformer Engine's grouped matmul is a loop over cuBLAS calls. torch's is one kernel.
        looped = run.code.looped_experts or not profile.runs_unported
        fused = software_of(job, layout).dispatcher in ("deepep", "hybridep")
        routing = rates.routing_launches * (_FUSED_DISPATCH_SHARE if fused else 1.0)
        routing += looped * _EXPERT_LAUNCHES * experts / layout.ep
    dense_left, routing_left = _GRAPHED[software_of(job, layout).cuda_graphs or "none"]
    launches = dense * dense_left + routing * routing_left
    if job.precision in ("fp8", "fp4"):
        launches *= _NARROW_LAUNCHES
    repeated = max(again["element-wise"], _ATTENTION_SHARE * again["attention"])
    # torch's non-reentrant checkpoint runs a Python hook for every tensor that it drops.
    passes = PASSES + repeated * (1 + profile.stops_recomputing_early)
    hooks = dense_left * _sharding_hooks(job, layout, rates, block, repeated)
    return 1e-6 * (rates.launch_us * launches * passes + hooks)


def _sharding_hooks(job: Job, layout: Layout, rates: Rates, block: Block, repeated: float) -> float:
    """Returns the microseconds of the hooks that gather a block's weights and reduce gradients."""
    profile = framework(layout.framework)
    if layout.zero < 2:
        return 0.0
    if not profile.runs_zero_engine:  # a block is one unit, with hooks before and after each pass
        return 4 * rates.sharding_hook_us
    adapters = 2 * sum(each.name in job.lora_targets for each in block.linears)
    modules = len(block.linears) + len(block.parts) / 2 + adapters
    # DeepSpeed reduces each trained tensor from a hook, and ZeRO-3 hooks every module's passes too.
    fetches = (2 + repeated) * modules if layout.zero == 3 else 0.0
    return rates.sharding_hook_us * (fetches + 0.5 * (adapters or modules))
