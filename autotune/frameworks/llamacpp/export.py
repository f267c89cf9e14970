"""`llama-server`, and the variables that set the same. Checked against llama.cpp build 9222."""

from autotune.frameworks.engines.deployment import Deployment
from autotune.frameworks.export import Export, flags, present, refuse
from autotune.frameworks.llamacpp.reader import NO_FILE, TOOL, shares_of, variable
from autotune.specs.models.gguf_types import file_type
from autotune.specs.settings.serving import PRECISIONS

PROGRAM = "llama-server"
FILE = "llamacpp.env"
OUT_OF_MEMORY = (
    r"cudaMalloc failed|unable to allocate .* buffer|failed to allocate buffer for kv cache",
    r"failed to allocate compute (pp|tg) buffers",
)


def export(deployment: Deployment) -> Export:
    job, layout = deployment.job, deployment.layout
    most = deployment.engine.most_batch
    refuse(
        (job.on_cpu and layout.replica_gpus > 1, "on a CPU it splits by threads, not tp or pp"),
        (deployment.replica_nodes > 1, "one server uses the GPUs of one node"),
        (
            layout.max_batch > most,
            f"max_batch is {layout.max_batch}, and it has at most {most} slots",
        ),
    )
    content = deployment.written(TOOL, shares=shares_of(job, layout))
    # With --fit on, it would change these settings to suit the memory.
    content |= {k: v for k, v in {"flash-attn": "on", "fit": "off"}.items() if k not in content}
    lines = [f"{variable(name).upper()}={_text(value)}\n" for name, value in content.items()]
    kind = file_type(job.precision).name if job.precision in PRECISIONS else job.precision
    kind = {"fp16": "F16", "fp32": "F32"}.get(kind, kind.upper())
    export = Export(
        content=content,
        files={FILE: "".join(lines)},
        argv=[
            PROGRAM,
            "--model",
            deployment.model if job.model.gguf else NO_FILE,
            *flags(content),
        ],
        notes=present(
            [
                not job.model.gguf and f"Put the model's {kind} file in place of {NO_FILE}.",
                layout.tp > 1 and "llama.cpp calls its tensor split experimental.",
            ]
        ),
    )
    return deployment.finish(export, starts=1, loads_checkpoint=False)


def _text(value: object) -> str:
    return "1" if value is True else str(value)
