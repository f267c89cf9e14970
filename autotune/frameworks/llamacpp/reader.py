"""`llama-server`, and the variables that set the same. Source: llama.cpp, common/arg.cpp."""

import re
from typing import Any

from autotune.frameworks.llamacpp.placement import CACHE_BYTES, placed_memory
from autotune.frameworks.user_files.keys import (
    Config,
    Found,
    Key,
    Raws,
    Tool,
    choice,
    count,
    positive,
    truth,
    whole_number,
    word,
    words,
)
from autotune.frameworks.user_files.sections import Raw
from autotune.frameworks.vllm.reader import unpredicted, value_key
from autotune.specs.hardware.resolve import cluster_of_config
from autotune.specs.inputs.settings import stated
from autotune.specs.models.resolve import model_of_config
from autotune.specs.settings.serving import Job, Layout

NO_FILE = "MODEL.gguf"
_ALL_LAYERS = 999
_USUAL_BATCH = 2048  # which caps the micro-batch
_CACHE_TYPES = {"f16": None, "bf16": "bf16", "f32": "fp32", "q8_0": "fp8", "q4_0": "q4_0"}
_SPLIT_MODES = {"none": "none", "layer": "pp", "tensor": "tp", "row": "tp"}
# An --override-tensor that does the same as --cpu-moe, as in `exps=CPU` or `.ffn_.*_exps.=CPU`.
_ALL_EXPERTS = re.compile(r"(blk)?[\\.*]*(ffn_[.*+]+)?_?exps[\\.*]*(weight)?=CPU")


def variable(flag: str) -> str:
    others = {"parallel": "n_parallel", "ubatch_size": "ubatch", "batch_size": "batch"}
    name = flag.replace("-", "_")
    return f"llama_arg_{others.get(name, name)}"


def _names(flag: str, *others: str) -> str:
    return " ".join([flag, *others, variable(flag)])


def _gpu_layers(raw: Raw) -> int | None:
    named = {"auto": None, "-1": None, "all": _ALL_LAYERS, "-2": _ALL_LAYERS}
    return named[word(raw)] if word(raw) in named else whole_number(raw)


def _all_experts(raw: Raw) -> int | None:
    return _ALL_LAYERS if _ALL_EXPERTS.fullmatch(word(raw)) else None


def _other_tensors(raw: Raw) -> str | None:
    return None if _all_experts(raw) else "an --override-tensor for other than all the experts"


def _type_on_the_hub(raw: Raw) -> str:
    return word(raw).partition(":")[2] or "q4_k_m"


def shares_of(job: Job, layout: Layout) -> str | None:
    """Returns the layers of each card. Where experts stay in RAM, the first cards take more."""
    split = placed_memory(job, layout.sharding, layout.max_batch).tensor_split
    return (
        ",".join(map(str, split if layout.tp == 1 else [1] * layout.tp))
        if layout.replica_gpus > 1
        else None
    )


def _needs(old: Config, new: Config) -> Config:
    """By default it splits the layers by count, which would overfill the cards with experts."""
    if all(old.get(key) == new.get(key) for key in ("tp", "pp", "gpu_layers", "cpu_moe_layers")):
        return {}
    job = Job(model=model_of_config(new), cluster=cluster_of_config(new), **stated(Job, new))
    return {"shares": shares_of(job, Layout(**stated(Layout, new)))}


def _settle(found: Found) -> list[str]:
    cards = len(words(found.get("shares", ""))) or found.get("visible_gpus")
    if (mode := found.get("split", "pp")) != "pp" or cards:
        found |= {"pp": 1} | ({} if mode == "none" else {mode: cards or 1})
    for key, beyond in ("gpu_layers", 1), ("cpu_moe_layers", 0):  # people write 99 for all
        if found.keys() >= {key, "layers"}:
            found[key] = min(found[key], found["layers"] + beyond)
    if "max_batched_tokens" in found:
        found["max_batched_tokens"] = min(
            found["max_batched_tokens"], found.get("batch", _USUAL_BATCH)
        )
    keys, values = (found.get(key) or "fp16" for key in ("kv_precision", "values_precision"))
    if keys == values:
        return []
    found["kv_precision"] = max(keys, values, key=lambda each: CACHE_BYTES.get(each, 2))
    return ["Its keys and values are cached in different types. Both are counted as the wider."]


def _view(config: Config) -> Config:
    on_cpu, tokens = config.get("device") == "cpu", config.get("max_batched_tokens") or 0
    mode = "tp" if config["tp"] > 1 else "pp" if config["pp"] > 1 else "none"
    # The slots share one cache, so any of them can take a request as long as all of it.
    context = config["max_batch"] * (config["input_tokens"] + config["output_tokens"])
    cache = {"q8_0": "fp8", "bf16": "fp16"}.get(config["kv_precision"], config["kv_precision"])
    layers = 0 if on_cpu else config.get("gpu_layers")
    return {
        "split": None if on_cpu else mode,  # `none` asks for a main GPU
        "gpu_layers": _ALL_LAYERS if layers is None else layers,
        "max_model_len": max(context, config.get("max_model_len") or 0),
        "batch": tokens if tokens > _USUAL_BATCH else None,
        "kv_precision": cache,
        "values_precision": cache,
        "servers": config["replicas"],
    }


def _batch(config: Config, raws: Raws) -> Any:
    """A user's own stays, unless it would cap the micro-batch."""
    own = next(
        (positive(raws[name]) for name in _names("batch_size", "b").split() if name in raws), None
    )
    return max(own, config["max_batched_tokens"] or 0) if own else config["batch"]


TOOL = Tool(
    title="llama.cpp",
    kind="inference",
    marks=r"llama_arg_\w+|ngl|n_gpu_layers|ncmoe|n_cpu_moe",
    defaults={"engine": "llamacpp", "tp": 1},
    switches=True,
    separator="-",
    keys=(
        Key(_names("model", "m"), "model", lambda raw: None if word(raw) == NO_FILE else word(raw)),
        Key(_names("hf_repo", "hf", "hfr"), "precision", _type_on_the_hub),
        value_key(_names("n_gpu_layers", "gpu_layers", "ngl"), "gpu_layers", _gpu_layers),
        value_key(_names("n_cpu_moe", "ncmoe"), "cpu_moe_layers", whole_number, usual=0),
        # These two move every layer's experts, so a rewrite takes them out.
        Key(
            _names("cpu_moe", "cmoe"),
            "cpu_moe_layers",
            lambda raw: _ALL_LAYERS if truth(raw) else None,
            lambda config, raws: None,
        ),
        Key(
            _names("override_tensor", "ot"),
            "cpu_moe_layers",
            _all_experts,
            lambda config, raws: None,
        ),
        Key(_names("override_tensor", "ot"), "unpredicted", _other_tensors),
        unpredicted(
            _names("model_draft", "md", "spec_draft_model", "hfd", "hf_repo_draft"), "a draft model"
        ),
        unpredicted(_names("mmproj", "mm"), "a vision projector"),
        unpredicted(_names("rpc"), "other machines"),
        choice(_names("split_mode", "sm"), "split", _SPLIT_MODES, serves="tp pp"),
        value_key(
            _names("tensor_split", "ts"),
            "shares",
            lambda raw: ",".join(words(word(raw).replace("/", ","))),
        ),
        count(_names("ubatch_size", "ub"), "max_batched_tokens", usual=512),
        Key(_names("batch_size", "b"), "batch", positive, _batch, serves="max_batched_tokens"),
        count(_names("threads", "t"), "threads"),
        count(_names("parallel", "np"), "max_batch"),
        count(_names("ctx_size", "c"), "max_model_len", serves="max_batch"),
        Key(_names("ctx_size", "c"), "asks_full_length", lambda raw: word(raw) == "0" or None),
        Key(
            _names("kv_unified", "kvu"),
            "unified",
            truth,
            lambda config, raws: config["max_batch"] > 1 or None,
            serves="max_batch",
        ),
        choice(_names("cache_type_k", "ctk"), "kv_precision", _CACHE_TYPES, usual="f16"),
        choice(_names("cache_type_v", "ctv"), "values_precision", _CACHE_TYPES, usual="f16"),
    ),
    unmodelled=r"(llama_arg_)?(no_kv_offload|nkvo|no_op_offload|swa_full|lora)",
    settle=_settle,
    view=_view,
    needs=_needs,
)
