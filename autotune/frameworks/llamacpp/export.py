"""`llama-server`, and the variables that set the same. Checked against llama.cpp build 9222."""

from autotune.frameworks.engines.deployment import Deployment
from autotune.frameworks.export import Export, flags, present, refuse

FILE = "llamacpp.env"
OUT_OF_MEMORY = (
    r"cudaMalloc failed|unable to allocate .* buffer|failed to allocate buffer for kv cache",
    r"failed to allocate compute (pp|tg) buffers",
)
BENCHMARK = None
_GGUF = "MODEL.gguf"  # it takes a converted file, whatever the model
_CACHE_TYPES = {"bf16": "f16", "fp16": "f16", "fp32": "f32", "fp8": "q8_0"}
_FILE_TYPES = {"fp32": "F32", "fp8": "Q8_0", "int8": "Q8_0", "int4": "Q4_K_M"}
_FILE_TYPES |= {"mxfp4": "MXFP4", "nvfp4": "NVFP4"}
_VARIABLES = {"parallel": "N_PARALLEL"}  # the others are named as their flags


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
    content = {
        "n-gpu-layers": 0 if job.on_cpu else "all",
        "split-mode": "tensor" if layout.tp > 1 else "layer" if layout.pp > 1 else "none",
        "parallel": layout.max_batch,
        # The slots share one cache, so any of them can take a request as long as all of it.
        "ctx-size": max(layout.max_batch * job.sequence_tokens, deployment.max_length or 0),
        "kv-unified": True,
        "cache-type-k": _CACHE_TYPES[job.kv_precision],
        "cache-type-v": _CACHE_TYPES[job.kv_precision],
        "flash-attn": "on",
        "fit": "off",  # or it would change the settings above to suit the memory
    }
    if job.on_cpu:
        del content["split-mode"]  # `none` asks for a main GPU
    if layout.replica_gpus > 1:
        content["tensor-split"] = ",".join("1" * layout.replica_gpus)
    lines = [
        f"LLAMA_ARG_{_VARIABLES.get(name, name.replace('-', '_').upper())}={_text(value)}\n"
        for name, value in content.items()
    ]
    file_type = _FILE_TYPES.get(job.precision, "F16")
    export = Export(
        content=content,
        files={FILE: "".join(lines)},
        argv=["llama-server", "--model", _GGUF, *flags(content)],
        notes=present(
            [
                f"Put the model's {file_type} file in place of {_GGUF}.",
                layout.tp > 1 and "llama.cpp calls its tensor split experimental.",
            ]
        ),
    )
    return deployment.finish(export, starts=1, loads_checkpoint=False)


def _text(value: object) -> str:
    return "1" if value is True else str(value)
