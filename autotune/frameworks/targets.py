"""The programs that a training layout is exported to, and how the exports reach a command."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from autotune.frameworks.export import Export, Refusal
from autotune.frameworks.logs import OTHER_READERS, Reader
from autotune.frameworks.profile import framework, frameworks, module_of
from autotune.frameworks.rules import batch_refusal
from autotune.specs.inputs.files import write_text
from autotune.specs.inputs.settings import declared
from autotune.specs.settings.training import Job, Layout

# Every target writes these, or the rules refuse the values that its framework does not run.
SHARED_SETTINGS = (
    *("seq_len", "global_batch", "attention", "precision", "optimizer", "mtp_layers"),
    *("lora_rank", "lora_targets", "weight_bits"),
    *("framework", "dp", "tp", "tp_mode", "tp_depth", "sequence_parallel", "cp", "ep", "expert_tp"),
    *("pp", "virtual_stages", "stage_layers", "micro_batch", "accumulation", "threads"),
    *("zero", "dp_shard", "offload", "recompute", "recompute_layers", "recompute_modules"),
    *("implementation", "fused_loss", "attention_kernel", "compile", "grad_precision", "cp_mode"),
    *("fp8_recipe", "cuda_graphs", "activation_offload", "dispatcher", "routing"),
    *("tp_overlap", "dp_overlap", "ep_overlap"),
    # These describe the data or the search, so there is nothing to write.
    *("workload", "sample_lengths", "completion_lengths", "longest_sample", "image_tokens"),
    *("pad_to_multiple_of", "transformers_release", "target"),
)
# A script of the user's own can take these too, from arguments or from the export's notes.
DATA_SETTINGS = ("packing", "padding_free", "group_by_length")
TASK_SETTINGS = (
    *("task", "reference", "num_generations", "generation_batch", "num_iterations", "generation"),
    *("max_completion_length", "gpu_memory_utilization", "vllm_tp", "vllm_sleep"),
)
SCRIPT_SETTINGS = (*SHARED_SETTINGS, *DATA_SETTINGS, *TASK_SETTINGS, "trained_parts")


@dataclass(frozen=True, kw_only=True)
class Target:
    """What a tool's export.py declares, as its `TARGET`."""

    name: str
    title: str  # the program that its launch line starts, as an answer names it
    own_loop: bool = False  # that program is a training loop which the user has to write
    # Returns the layout as the program runs it, or raises a Refusal. It ignores the micro-batch.
    check: Callable[[Job, Layout], Layout]
    write: Callable[[Job, Layout], Export]  # takes what `check` returned
    # It refuses a job or a layout in which any other setting differs from its default.
    settings: tuple[str, ...] = SHARED_SETTINGS
    suits: Callable[[Job, Layout], bool] = lambda job, layout: True  # whether it may be a default
    # In the user's own command, this placeholder becomes the path of the export's first file.
    file_placeholder: str | None = None
    # This one stands alone there, and becomes the words that `flags` takes from the export.
    flags_placeholder: str | None = None
    flags: Callable[[Export], list[str]] = lambda export: list(export.content)
    carries: tuple[str, ...] | None = None  # the settings that its placeholders pass; None is all
    reader: type[Reader] | None = None  # reads its log, under the target's name as `log_format`

    def export(self, job: Job, layout: Layout) -> Export:
        """Raises a Refusal for what it cannot express."""
        own = self._checked(job, layout)
        if reason := batch_refusal(job, own):
            raise Refusal(reason)
        return self.write(job, own)

    def refusal(self, job: Job, layout: Layout) -> str | None:
        """Returns why the program runs this layout at no micro-batch, without writing anything."""
        try:
            self._checked(job, layout)
        except Refusal as refusal:
            return refusal.reason
        return None

    def _checked(self, job: Job, layout: Layout) -> Layout:
        for values in (job, layout):
            for name, setting in declared(type(values)).items():
                if name not in self.settings and getattr(values, name) != setting.default:
                    raise Refusal(f"the {self.name} export does not carry the setting {name}")
        return self.check(job, layout)


@cache
def targets() -> dict[str, Target]:
    return {name: module_of(name).TARGET for each in frameworks().values() for name in each.targets}


def frameworks_under(target: str) -> list[str]:
    """Returns the frameworks that a target's export runs on, the preferred one first."""
    return [name for name, each in frameworks().items() if target in each.targets]


def default_targets(job: Job, layout: Layout) -> list[Target]:
    """Returns the targets that would run the layout as it was planned, the most usual first."""
    if job.target:
        return [targets()[job.target]]
    profile = framework(layout.framework)
    usual = (targets()[name] for name in profile.default_targets or profile.targets)
    return [target for target in usual if target.suits(job, layout)]


def program(job: Job, layout: Layout) -> Target:
    """Returns the target that will train this layout, which the default export launches."""
    *preferred, last = default_targets(job, layout)
    return next((target for target in preferred if not target.refusal(job, layout)), last)


def refusal_of(job: Job, layout: Layout, target: str) -> str | None:
    try:
        targets()[target].export(job, layout)
    except Refusal as refusal:
        return refusal.reason
    return None


def log_readers() -> dict[str, type[Reader]]:
    """Returns them by `log_format`. A log that states its step time is trusted first."""
    found = {name: each.reader for name, each in targets().items() if each.reader}
    ordered = sorted(found.items(), key=lambda item: (not item[1].states_step_time, item[0]))
    return dict(ordered) | OTHER_READERS


@cache
def export_placeholders() -> dict[str, str]:
    """Returns the name of each placeholder's target."""
    return {
        placeholder: name
        for name, each in targets().items()
        for placeholder in (each.file_placeholder, each.flags_placeholder)
        if placeholder
    }


def targets_in(placeholders: Collection[str]) -> list[str]:
    """Returns the targets whose exports a command with these placeholders is given."""
    named = (target for name, target in export_placeholders().items() if name in placeholders)
    return list(dict.fromkeys(named))


def write_exports(
    job: Job, layout: Layout, placeholders: Collection[str], folder: Path
) -> tuple[dict[str, str | list[str]], dict[str, str]]:
    """Writes what `placeholders` need into `folder`. Returns their values, and variables to set."""
    values: dict[str, str | list[str]] = {}
    variables: dict[str, str] = {}
    folder = folder.resolve()
    for name in export_placeholders().keys() & placeholders:
        target = targets()[export_placeholders()[name]]
        export = target.export(job, layout).at(folder)
        paths = [str(write_text(folder / file, text)) for file, text in export.files.items()]
        values[name] = paths[0] if name == target.file_placeholder else target.flags(export)
        variables |= export.env
    return values, variables
