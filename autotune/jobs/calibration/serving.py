"""Tables of inference runs."""

from collections.abc import Mapping

from autotune.costs.constants import Constants
from autotune.costs.fitting.predictor import Case, Estimate, Quantity
from autotune.jobs.calibration.kind import Kind
from autotune.jobs.serving.constants import CONSTANTS, likely_range, unvalidated
from autotune.jobs.serving.estimate import KEYS, OUTCOME_KEYS, read_row
from autotune.jobs.serving.layout import describe
from autotune.jobs.serving.predict import placed_figures, predict
from autotune.specs.inputs.values import number
from autotune.specs.settings.serving import Job, Layout

_COLUMNS = dict(zip(("throughput", "first token", "later tokens"), OUTCOME_KEYS, strict=True))
_COLUMNS |= {"prompt": "prompt_tokens_per_second", "GPU memory": "gpu_memory_gib"}  # llama.cpp's


def _case(row: Mapping[str, str]) -> Case:
    job, layout = read_row(row)
    return Case(
        subject=(job, layout),
        generation=job.cluster.gpu.generation,
        software=job.engine,
        label=f"{describe(layout.settings())}, batch {layout.max_batch}",
    )


def _measured(row: Mapping[str, str]) -> dict[str, float]:
    return {name: number(key, row[key]) for name, key in _COLUMNS.items() if key in row}


def _estimate(subject: tuple[Job, Layout], constants: Constants) -> Estimate:
    job, layout = subject
    prediction = predict(job, layout, constants, job.request_rate)
    throughput = prediction.served_per_second * job.output_tokens
    figures = {"output_tokens_per_second": throughput, **prediction.latencies}
    figures |= placed_figures(job, layout, prediction, constants)
    return Estimate(
        values={name: figures[key] for name, key in _COLUMNS.items() if key in figures},
        memory_share=prediction.memory_share,
        range=likely_range(job, constants, throughput, len(unvalidated(job, layout, constants))),
    )


KIND = Kind(
    constants=CONSTANTS,
    columns=(*KEYS, *_COLUMNS.values()),
    quantities={
        "throughput": Quantity(unit="tokens/s", noise=0.08, site_noise=0.05),
        # The wait for a first token depends on how the benchmark's requests arrive.
        "first token": Quantity(unit="ms", noise=0.2, weight=0.7, site_noise=0.05),
        "later tokens": Quantity(unit="ms", noise=0.1, weight=0.3, site_noise=0.05),
        # Tables seldom state the micro-batch, on which it depends.
        "prompt": Quantity(unit="tokens/s", noise=0.15, weight=0.5, site_noise=0.1),
        "GPU memory": Quantity(unit="GiB", noise=0.05, affects="memory"),
    },
    higher_is_better=True,
    case=_case,
    measured=_measured,
    estimate=_estimate,
)
