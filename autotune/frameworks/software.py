"""The software that runs a layout: what the user named, and otherwise what our export launches."""

from dataclasses import replace

from autotune.frameworks.profile import runs_unported
from autotune.inputs.settings import declared
from autotune.settings.training import Job, Layout, Software


def software_of(job: Job, layout: Layout) -> Software:
    """Returns each setting's value in this run. One that does not apply to it stays None."""
    name = layout.framework
    unported, megatron = runs_unported(job, name), name.startswith("megatron")
    launched = Software(
        implementation="transformers" if unported else "native",
        fused_loss="cross_entropy" if megatron else "none",
        attention_kernel="sdpa" if job.attention == "flash" else None,
        compile=False,
        grad_precision="bf16" if name == "deepspeed" and job.value_bytes == 2 else "fp32",
        cp_mode=None if layout.cp == 1 else "ulysses" if name == "deepspeed" else "ring",
    )
    named = {key: v for key in declared(Software) if (v := getattr(layout, key)) is not None}
    return replace(launched, **named)
