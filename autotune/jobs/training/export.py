"""Exports a training config to a framework, or as a Slurm batch script around its launch line."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks import slurm
from autotune.frameworks import targets as registry
from autotune.frameworks.engines.profile import engines
from autotune.frameworks.export import Export, Refusal
from autotune.frameworks.profile import framework
from autotune.frameworks.torchrun import ranks_per_node
from autotune.jobs.training.config import read_config
from autotune.specs.hardware.cluster import GIB
from autotune.specs.inputs.values import choice, fold
from autotune.specs.settings.training import Job, Layout

_TARGET_SYNONYMS = dict.fromkeys(("trl", "hf", "huggingface", "trainer"), "transformers")
_TARGET_SYNONYMS |= {"fsdp": "fsdp", "fsdp2": "fsdp", "megatron-lm": "megatron"}


def targets() -> list[str]:
    return [*registry.targets(), "slurm"]


def export_for(config: Mapping[str, Any], target: str | None = None) -> Export:
    """Raises InvalidInput, with the reason, where the target cannot express the config."""
    if not config.get("framework"):
        raise InvalidInput("Only a config from `search` or `inference` can be exported.")
    job, layout = read_config(config)
    target = _TARGET_SYNONYMS.get(fold(target), target) if isinstance(target, str) else target
    if target == "fsdp":  # the target that the layout would have by default on torch
        target = default_export(job, replace(layout, framework="torch"))[0]
    if target is None:
        return default_export(job, layout)[1]
    target = choice("target", target, [*targets(), *engines()])
    if target in engines():
        usual = _defaults(job, layout)[0]
        raise InvalidInput(f"This is a training config, which {target} does not take. Use {usual}.")
    return _batch_script(job, layout, config) if target == "slurm" else _export(job, layout, target)


def default_export(job: Job, layout: Layout) -> tuple[str, Export]:
    """Returns the first default target that can express the layout, and its export."""
    *preferred, last = _defaults(job, layout)
    notes: list[str] = []
    for target in preferred:
        try:
            return target, registry.targets()[target].export(job, layout)
        except Refusal as refusal:
            notes.append(f"This is not for {target}: {refusal.reason}.")
    export = _export(job, layout, last)
    return last, replace(export, notes=(*notes, *export.notes))


def _defaults(job: Job, layout: Layout) -> list[str]:
    """Returns the targets that run the layout as it was planned, the most usual first."""
    profile = framework(layout.framework)
    names = profile.default_targets or profile.targets
    return [name for name in names if registry.targets()[name].suits(job, layout)]


def _export(job: Job, layout: Layout, target: str) -> Export:
    under = registry.frameworks_under(target)
    ported = layout.framework not in under
    try:
        export = registry.targets()[target].export(job, layout)
    except Refusal as refusal:
        able = [
            each for each in _defaults(job, layout) if not registry.refusal_of(job, layout, each)
        ]
        change = f"with --framework {under[0]}" if ported else "without it"
        again = refusal.remedy or f"search again {change}"
        advice = f"Export it to {able[0]}, or {again}" if able else again[0].upper() + again[1:]
        raise InvalidInput(
            f"Cannot export this layout to {target}: {refusal.reason}. {advice}."
        ) from None
    warning = (
        f"This layout was chosen for {layout.framework}. Its speed and memory here will differ."
    )
    return replace(export, notes=(warning, *export.notes)) if ported else export


def _batch_script(job: Job, layout: Layout, config: Mapping[str, Any]) -> Export:
    inner, ranks = default_export(job, layout)[1], ranks_per_node(job)
    evidence = config.get("evidence") or {}
    predicted = evidence.get("predicted") or evidence.get("figures") or config
    # Each rank reads its weights into RAM, in fp32 at worst. ZeRO-3 reads them once on a node.
    copies = (1 if layout.zero == 3 else ranks) / (layout.tp * layout.pp)
    loading_gib = 4 * job.architecture.parameters * copies / GIB
    variables = [f"export {each}" for each in slurm.assignments(inner)]
    run = slurm.Allocation(
        nodes=job.cluster.nodes,
        ranks_per_node=ranks,
        model_gib=max(loading_gib, predicted.get("host_memory_gib") or 0),
        lines=[*variables, *slurm.on_each_node(slurm.command_words(inner))],
        threads=layout.threads,
    )
    return slurm.batch_script(inner, job, run, evidence.get("slurm_options", ()))
