"""Exports a training config to a framework, or as a Slurm batch script around its launch line."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks import slurm
from autotune.frameworks import targets as registry
from autotune.frameworks.engines.profile import engines
from autotune.frameworks.export import Export, Refusal, ranks_per_node
from autotune.jobs.training.config import read_config
from autotune.specs.hardware.cluster import GIB
from autotune.specs.inputs.values import choice, fold
from autotune.specs.settings.training import Job, Layout

_TARGET_SYNONYMS = dict.fromkeys(("hf", "huggingface", "trainer"), "transformers")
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
        target = registry.program(job, replace(layout, framework="torch")).name
    if target is None:
        return default_export(job, layout)[1]
    target = choice("target", target, [*targets(), *engines()])
    if target in engines():
        usual = registry.program(job, layout).name
        raise InvalidInput(f"This is a training config, which {target} does not take. Use {usual}.")
    return _batch_script(job, layout, config) if target == "slurm" else _export(job, layout, target)


def default_export(job: Job, layout: Layout) -> tuple[str, Export]:
    """Returns the name of the program that will train the layout, and its export."""
    program, usual = registry.program(job, layout), registry.default_targets(job, layout)
    export = _export(job, layout, program.name)
    passed_over = usual[: usual.index(program)] if program.own_loop else []
    notes = [f"This is not for {each.name}: {each.refusal(job, layout)}." for each in passed_over]
    return program.name, replace(export, notes=(*notes, *export.notes))


def _export(job: Job, layout: Layout, target: str) -> Export:
    under = registry.frameworks_under(target)
    ported = layout.framework not in under
    try:
        export = registry.targets()[target].export(job, layout)
    except Refusal as refusal:
        usual = [each.name for each in registry.default_targets(job, layout)]
        able = [name for name in usual if not registry.refusal_of(job, layout, name)]
        is_own = target == job.target or under == [layout.framework] == [target]
        change = "without it" if is_own else f"with --framework {target}"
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
