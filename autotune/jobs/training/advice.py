"""When nothing fits: say by how much, and what would."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from autotune.errors import InvalidInput
from autotune.jobs.planning.fewest import fewest_gpus, usual_sizes
from autotune.jobs.training.faster import Change, open_changes
from autotune.jobs.training.job import resolve_job
from autotune.jobs.training.option import not_recommended
from autotune.jobs.training.plan import Plan
from autotune.jobs.training.predict import predict
from autotune.jobs.training.request import Request
from autotune.jobs.training.space import ANY, layouts
from autotune.specs.hardware.cluster import MAX_GPUS
from autotune.specs.settings.training import Job

_SHORTEST_SEQUENCE = 64
_MOST_BETWEEN = 16
# These change what is learned, so they are offered and never chosen.
_CHEAPER_TRAINING = (
    ("8-bit Adam", {"optimizer": "adamw-8bit"}),
    ("Adafactor", {"optimizer": "adafactor"}),
    ("LoRA", {"lora_rank": 16}),
    ("QLoRA", {"lora_rank": 16, "weight_bits": 4}),
)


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
    return f"{gpus} GPU{'s' * (gpus > 1)}{', with offload' * offloads}"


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
        if not changes:
            continue
        try:
            values = {**request.values, "global_batch": job.global_batch, **changes}
            cheaper = resolve_job(values, job.cluster.detected)
        except InvalidInput:
            continue
        gpus = _fewest_gpus(request, cheaper, above=0)
        if gpus and gpus < (enough or MAX_GPUS):
            yield f"{name} ({_flags(changes)}) on {_gpus_in_words(request, cheaper, gpus)}"
