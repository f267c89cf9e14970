"""`llama-server`, and the variables that set the same. Source: llama.cpp, common/arg.cpp."""

from autotune.frameworks.user_files.keys import Config, Found, Key, Tool, choice, count, words

_CACHE_TYPES = {"f16": None, "bf16": "bf16", "f32": "fp32", "q8_0": "fp8"}


def _names(flag: str, *others: str) -> str:
    return " ".join([flag, *others, f"llama_arg_{flag}"])


def _settle(found: Found) -> list[str]:
    if (mode := found.get("split", "pp")) != "none":
        found[mode] = found.get("split_gpus") or found.get("visible_gpus", 1)
    return []


def _view(config: Config) -> Config:
    gpus = config["tp"] * config["pp"]
    return {
        "split": "tp" if config["tp"] > 1 else "pp" if gpus > 1 else "none",
        "shares": ",".join("1" * gpus) if gpus > 1 else None,
        # Its slots share one context, which has to hold them all.
        "context": config["max_batch"] * (config["input_tokens"] + config["output_tokens"]),
        "servers": config["replicas"],
    }


TOOL = Tool(
    title="llama.cpp",
    kind="inference",
    marks=r"llama_arg_\w+",
    defaults={"engine": "llamacpp", "tp": 1, "pp": 1},
    switches=True,
    separator="-",
    keys=(
        count(_names("parallel", "np", "llama_arg_n_parallel"), "max_batch"),
        count(_names("ctx_size", "c"), "context", serves="max_batch"),
        choice(
            _names("split_mode", "sm"),
            "split",
            {"none": "none", "layer": "pp", "tensor": "tp", "row": "tp"},
            serves="tp pp",
        ),
        Key(
            _names("tensor_split", "ts"),
            "split_gpus",
            lambda raw: len(words(raw)),
            lambda c, _: c["shares"],
            serves="tp pp",
        ),
        choice(_names("cache_type_k", "ctk"), "kv_precision", _CACHE_TYPES),
    ),
    unmodelled=r"(llama_arg_)?(n_cpu_moe|cpu_moe|override_tensor|model_draft|ubatch_size)",
    settle=_settle,
    view=_view,
)
