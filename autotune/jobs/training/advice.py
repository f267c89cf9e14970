"""What would make a job fit, or make it much faster."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from autotune.frameworks.software import software_of
from autotune.jobs.planning.clusters import fewest_gpus, usual_sizes
from autotune.jobs.training.baseline_log import UNEXPLAINED, with_unexplained
from autotune.jobs.training.option import Option, not_recommended, option_of, preference
from autotune.jobs.training.plan import Plan
from autotune.jobs.training.predict import predict
from autotune.jobs.training.request import Request, job_with
from autotune.jobs.training.rules import refusal
from autotune.jobs.training.space import ANY, layouts
from autotune.specs.hardware.cluster import MAX_GPUS
from autotune.specs.inputs.settings import declared
from autotune.specs.settings.training import Job, Layout

_WORTH_TELLING = 1.1
_FITTING_TRIED, _TOO_BIG_TRIED = 4, 12

_SHORTEST_SEQUENCE = 64
_MOST_BETWEEN = 16
# These change what is learned, so they are offered and never chosen.
_CHEAPER_TRAINING = (
    ("8-bit Adam", {"optimizer": "adamw-8bit"}),
    ("Adafactor", {"optimizer": "adafactor"}),
    ("LoRA", {"lora_rank": 16}),
    ("QLoRA", {"lora_rank": 16, "weight_bits": 4}),
)


@dataclass(frozen=True)
class Change:
    setting: str
    value: Any
    title: str
    changes_numerics: bool  # by more than the order in which sums are rounded

    @property
    def flag(self) -> str:
        return f"--{self.setting.replace('_', '-')} {str(self.value).lower()}"


CHANGES = (
    Change("fused_loss", "linear_cross_entropy", "a fused loss", False),
    Change("attention_kernel", "fa3", "FlashAttention 3", False),
    Change("attention_kernel", "fa4", "FlashAttention 4", False),
    Change("compile", True, "torch.compile", False),
    Change("grad_precision", "bf16", "16-bit gradients", True),
    Change("optimizer", "adamw-bf16-moments", "16-bit moments", True),
    Change("precision", "fp8", "fp8 matmuls", True),
)


def open_changes(request: Request) -> Iterator[tuple[Change, Job]]:
    """Yields those on which the user has not decided, each with the job as it would then be."""
    job = request.job
    for change in () if job.on_cpu or request.listed else CHANGES:
        if change.setting in {*request.pins, *request.values, *request.space}:
            continue
        if change.setting not in declared(Job):
            yield change, job
        elif changed := job_with(request, {change.setting: change.value}):
            yield change, changed


def faster_software(plan: Plan, winner: Option) -> list[dict[str, Any]]:
    """Tries each change on the best layouts, and on the faster ones that it may make fit."""
    rivals = [o for o in plan.options if o.job is plan.job and not o.refusal]
    if winner.job is not plan.job:
        return []
    too_big = (o for o in rivals if not o.prediction.fits and o.value > winner.value)
    tried = [winner, *rivals[:_FITTING_TRIED], *islice(too_big, _TOO_BIG_TRIED)]
    unchanged, found = min(tried, key=preference), []  # trials may have chosen another winner
    outside = unchanged.prediction.time.get(UNEXPLAINED, 0.0) / plan.job.global_batch
    for change, job in open_changes(plan.request):
        layouts = filter(None, (_changed(option, change) for option in tried))
        options = [option_of(plan.request, job, e) for e in layouts if not refusal(job, e)]
        best = min((with_unexplained(o, outside) for o in options), key=preference, default=None)
        if not (best and best.prediction.fits):
            continue
        if min(best.merit / unchanged.merit, best.value / unchanged.value) >= _WORTH_TELLING:
            found.append(_entry(change, best.value / unchanged.value))
    return sorted(found, key=lambda entry: (entry["changes_numerics"], -entry["gain"]))


def _changed(option: Option, change: Change) -> Layout | None:
    if change.setting in declared(Job):
        return option.layout
    if getattr(software_of(option.job, option.layout), change.setting) == change.value:
        return None
    return replace(option.layout, **{change.setting: change.value})


def _entry(change: Change, gain: float) -> dict[str, Any]:
    settings: Mapping[str, Any] = {change.setting: change.value}
    return {"settings": settings, "gain": gain, "changes_numerics": change.changes_numerics}


def nothing_fits(plan: Plan) -> str:
    request, cluster = plan.request, plan.request.job.cluster
    valid = len(plan.options) + plan.unpredicted.total()
    closest = next(option for option in plan.options if not option.refusal)
    lines = [
        f"Nothing is predicted to fit on {cluster.gpus} x {cluster.gpu.name}. "
        f"Of {valid:,} valid layouts, the closest {closest.prediction.reason}.",
        *request.notes,
    ]
    if request.listed:
        return "\n".join([*lines, "Search without `layouts` to see what would."])
    enough = _fewest_gpus(request, request.job, above=cluster.gpus)
    same_training = [
        *_other_layouts(plan),
        *_other_software(request, changes_numerics=False),
        *_other_hardware(request, enough),
        *_shorter_sequence(request),
    ]
    other_training = [
        *_other_software(request, changes_numerics=True),
        *_cheaper_training(request, enough),
    ]
    for title, remedies in (
        ("What would fit:", same_training),
        ("These fit too, but change what is learned:", other_training),
    ):
        lines += [title, *(f"  {remedy}" for remedy in remedies)] if remedies else []
    if len(lines) == 1:
        lines.append("No single change of GPU count, offload or sequence length makes it fit.")
    return "\n".join(lines)


def _flags(changes: Mapping[str, Any]) -> str:
    return " ".join(f"--{key.replace('_', '-')} {value}" for key, value in changes.items())


def _fits(request: Request, job: Job) -> bool:
    """Looks only at the leanest layouts: the rest need more."""
    lean: dict[str, list[Any]] = (
        {"recompute": ["full"]} if "full" in request.space["recompute"] else {}
    )
    if "accumulation" not in request.pins:
        sizes = request.space["micro_batch"]
        lean["micro_batch"] = [1 if ANY in sizes else min(sizes)]
    found, _ = layouts(job, request.space, lean | dict(request.pins))
    wanted = [layout for layout in found if not_recommended(request, job, layout) is None] or found
    return any(predict(job, layout, request.constants).fits for layout in reversed(wanted))


def _on_gpus(request: Request, job: Job, gpus: int) -> Job:
    batch = job.global_batch
    if "global_batch" not in request.values:  # a default grows with the GPUs
        batch = -(-batch // gpus) * gpus
    return replace(job, cluster=replace(job.cluster, gpus=gpus), global_batch=batch)


def _fewest_gpus(request: Request, job: Job, above: int) -> int | None:
    """Looks among the usual sizes, and then among the whole nodes just under the one found."""

    def fits(gpus: int) -> bool:
        return _fits(request, _on_gpus(request, job, gpus))

    sizes, node = usual_sizes(job.cluster), job.cluster.gpus_per_node
    if (found := fewest_gpus(sizes, fits, above)) is None:
        return None
    missed = max([above, *(n for n in sizes if n < found)])
    return next(
        filter(fits, range(missed // node * node + node, found, node)[-_MOST_BETWEEN:]), found
    )


def software_that_fits(request: Request, changes_numerics: bool) -> Iterator[Change]:
    for change, job in open_changes(request):
        pins = {} if job is not request.job else {change.setting: [change.value]}
        changed = replace(request, pins={**request.pins, **pins})
        if change.changes_numerics == changes_numerics and _fits(changed, job):
            yield change


def _other_software(request: Request, changes_numerics: bool) -> list[str]:
    return [f"{each.title}: {each.flag}" for each in software_that_fits(request, changes_numerics)]


def _gpus_in_words(request: Request, job: Job, gpus: int) -> str:
    in_place = replace(request, pins={"offload": ["none"], **request.pins})
    offloads = not _fits(in_place, _on_gpus(request, job, gpus))
    return f"{gpus} GPU{'s' if gpus > 1 else ''}{', with offload' if offloads else ''}"


def _other_layouts(plan: Plan) -> Iterator[str]:
    request = plan.request
    if shown := next((option for option in plan.options if option.prediction.fits), None):
        key = "framework" if shown.layout.tp_mode == "1d" else "tp_mode"
        yield f"{_flags({key: getattr(shown.layout, key)})}, although {shown.refusal}"
    for key in request.pins:
        freed = replace(request, pins={k: v for k, v in request.pins.items() if k != key})
        if _fits(freed, request.job):
            yield f"leaving {key} to the search" + (", which offloads" if key == "offload" else "")
    offloading = replace(request, space=request.space | {"offload": ["optimizer", "full"]})
    if request.space["offload"] == ["none"] and _fits(offloading, request.job):
        yield "offload, which the space leaves out: --offload optimizer,full"


def _other_hardware(request: Request, enough: int | None) -> Iterator[str]:
    job, cluster = request.job, request.job.cluster
    if enough:
        yield f"{_gpus_in_words(request, job, enough)}: --gpus {enough} is the fewest"
    for times in (2, 4) if cluster.device == "cuda" else ():
        memory_gib = cluster.node_memory_gib * times
        if _fits(request, replace(job, cluster=replace(cluster, node_memory_gib=memory_gib))):
            yield f"offload, with more RAM in each node: --node-memory-gib {memory_gib:g}"
            break


def _shorter_sequence(request: Request) -> Iterator[str]:
    seq_len = request.job.seq_len
    completion = request.job.max_completion_length or 0
    while (seq_len := seq_len // 2) >= max(
        _SHORTEST_SEQUENCE, completion + 1, request.job.image_tokens
    ):
        if _fits(request, replace(request.job, seq_len=seq_len)):
            yield f"a shorter sequence: --seq-len {seq_len}"
            return


def _cheaper_training(request: Request, enough: int | None) -> Iterator[str]:
    """Only those that need fewer GPUs than the job as it is."""
    job = request.job
    for name, wanted in _CHEAPER_TRAINING:
        changes = {key: value for key, value in wanted.items() if getattr(job, key) != value}
        if job.lora_rank:
            changes.pop("lora_rank", None)
        if not (changes and (cheaper := job_with(request, changes))):
            continue
        gpus = _fewest_gpus(request, cheaper, above=0)
        if gpus and gpus < (enough or MAX_GPUS):
            yield f"{name} ({_flags(changes)}) on {_gpus_in_words(request, cheaper, gpus)}"
