"""The types of what an answer holds beside its settings. At run time each is a plain dict.

A key outside `Evidence` is there only where it applies. docs/python-api.md explains the main ones.
"""

from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypedDict, overload

Kind = Literal["search", "inference", "threads", "tune"]
Basis = Literal["predicted", "projected", "measured"]


class Figures(TypedDict, total=False):
    """Of a training or a serving layout."""

    parameters: int
    fits: bool
    reason: str | None
    peak_memory_gib: float
    memory_limit_gib: float
    time: dict[str, float]
    memory: dict[str, float]
    unvalidated: list[str]
    runs: int
    peak_memory_gib_range: list[float]
    cost_per_hour: float
    cost_per_million_tokens: float
    cost_per_million_tokens_range: list[float]
    train_days: float
    train_days_range: list[float]
    gpu_hours: float
    gpu_hours_range: list[float]
    cost: float
    cost_range: list[float]


class TrainingFigures(Figures, total=False):
    step_seconds: float
    step_seconds_range: list[float]
    padding_share: float
    data_wait_share: float
    peak_memory_gib_by_rank: list[float]
    samples_per_second: float
    tokens_per_second: float
    tflops_per_gpu: float
    mfu: float
    trained_parameters: int
    tight: bool
    projected: bool
    measured_seconds: float
    predicted_seconds: float
    predicted_seconds_range: list[float]
    nccl_memory_gib: float
    other_gpu: str
    traced: bool
    trace: dict[str, Any]
    module: dict[str, Any]
    memory_share: float
    tensor_memory_gib: float
    host_memory_gib: float


class ServingFigures(Figures, total=False):
    output_tokens_per_second: float
    output_tokens_per_second_range: list[float]
    output_tokens_per_second_per_gpu: float
    requests_per_second: float
    ttft_ms: float
    tpot_ms: float
    request_seconds: float
    running_batch: int
    kv_capacity: int
    kv_tokens: int
    served_output_tokens_per_second: float
    kv_pool_gib: float
    gpus_used: int
    percentiles: dict[str, dict[str, float]]
    requests: int
    errors: int


class EstimateFigures(TrainingFigures, ServingFigures):
    basis: Basis
    assumptions: list[str]
    warnings: list[str]


class Alternative(TypedDict):
    settings: dict[str, Any]
    basis: Basis
    status: NotRequired[str]
    figures: dict[str, Any]
    why: str
    predicted: NotRequired[dict[str, Any]]


class Evidence(TypedDict):
    kind: Kind
    basis: Basis
    study: str
    storage: str
    ties: list[dict[str, Any]]
    alternatives: list[Alternative]
    why: list[str]
    assumptions: list[str]
    warnings: list[str]
    trials: NotRequired[dict[str, int]]
    stopped: NotRequired[str]
    slurm_options: NotRequired[list[str]]
    command: NotRequired[list[str]]
    baseline_files: NotRequired[dict[str, Any]]


class PlanEvidence(Evidence):
    winner: NotRequired[dict[str, Any]]
    memory_limit_gib: NotRequired[float]
    ran: NotRequired[Literal["command", "function", "server", "builtin"]]
    untried: NotRequired[dict[str, Any]]
    baseline: NotRequired[dict[str, Any]]
    budget: NotRequired[dict[str, Any]]
    by_cluster: NotRequired[dict[str, dict[str, Any]]]
    why_this_cluster: NotRequired[list[str]]
    hf_config: NotRequired[dict[str, Any]]
    hf_quant_config: NotRequired[dict[str, Any]]
    inspected_model: NotRequired[dict[str, Any]]


class SearchEvidence(PlanEvidence):
    source: NotRequired[str]
    program: NotRequired[str]
    observed: NotRequired[dict[str, Any]]
    faster_software: NotRequired[list[dict[str, Any]]]
    figures: TrainingFigures
    layouts: dict[str, Any]
    comparison: list[dict[str, Any]]
    predicted: NotRequired[TrainingFigures]
    by_batch: NotRequired[dict[str, dict[str, Any]]]
    tracing: NotRequired[dict[str, Any]]
    module: NotRequired[dict[str, Any]]


class InferenceEvidence(PlanEvidence):
    figures: ServingFigures
    splits: list[Alternative]
    frontier: list[Alternative]
    invalid: dict[str, Any]
    launch: list[str]
    launch_notes: list[str]
    lesson: NotRequired[list[str]]
    compares_pp: NotRequired[bool]
    predicted: NotRequired[ServingFigures]
    measured_with: NotRequired[str]
    load: NotRequired[dict[str, Any]]
    loads: NotRequired[list[dict[str, Any]]]
    cut_length: NotRequired[int]
    server_line: NotRequired[list[str]]
    measured_layout: NotRequired[dict[str, Any]]


class RaceEvidence(Evidence):
    figures: dict[str, Any]  # keyed by the metric's name
    metric: str
    direction: Literal["maximize", "minimize"]
    by: str | None
    tolerance: float
    noise: float | None
    curve: list[dict[str, Any]]
    no_difference: bool
    gain_over_default: float | None
    launch: list[str]
    others_cores: float | None
    free_cores: NotRequired[float | None]
    disturbed_runs: NotRequired[int]
    by_batch: NotRequired[dict[str, dict[str, Any]]]
    folders: NotRequired[dict[str, str]]
    programs: NotRequired[dict[str, str]]


class ThreadsEvidence(RaceEvidence):
    subject: str
    winner: dict[str, Any]
    topology: str
    variables: dict[str, str]
    pin: list[str]
    python: str | None
    took_effect: bool | None
    by_phase: NotRequired[dict[str, dict[str, Any]]]


class TuneEvidence(RaceEvidence):
    guard: NotRequired[Any]


class ThreadsConfig(TypedDict):
    engine: str
    model: str | None
    command: NotRequired[list[str]]
    binary: str | None
    threads: int | None
    prompt_threads: NotRequired[int | None]
    workers: int | None
    instances: int
    batch: int | None
    wait_policy: str
    bind: str
    evidence: ThreadsEvidence


if TYPE_CHECKING:

    class TuneConfig(dict[str, Any]):
        """Its other keys are the user's own knobs, which a TypedDict could not allow."""

        @overload
        def __getitem__(self, key: Literal["evidence"], /) -> TuneEvidence: ...
        @overload
        def __getitem__(self, key: str, /) -> Any: ...
        def __getitem__(self, key: str, /) -> Any: ...

else:
    TuneConfig = dict[str, Any]
