"""Name a training job and its layouts, for the terminal and the report alike."""

from collections.abc import Iterable, Mapping
from typing import Any

from autotune.reports.words import model_and_hardware
from autotune.specs.inputs.settings import declared
from autotune.specs.settings.training import Software

_SOFTWARE = tuple(declared(Software))
ABBREVIATIONS = {
    "mb": "micro-batch",
    "sp": "seq. parallel",
    "v": "virtual stages",
    "etp": "tp of experts",
    "shard": "ranks sharded over",
    "rc": "recompute",
    "rc-sel": "selective recompute",
    "off": "offload",
    "off-opt": "optimizer offload",
}


def job_in_words(config: Mapping[str, Any]) -> str:
    return (
        f"{model_and_hardware(config)}, "
        f"batch {config['global_batch']:,} x {config['seq_len']:,} tokens, {config['precision']}"
        + (f", LoRA rank {config['lora_rank']}" if config["lora_rank"] else "")
        + (f" on {config['weight_bits']}-bit weights" if config["weight_bits"] != 16 else "")
        + (f", {config['optimizer']}" if config["optimizer"] != "adamw" else "")
    )


def layout_in_words(config: Mapping[str, Any]) -> str:
    words = [f"{key} {config[key]}" for key in ("dp", "tp", "pp")]
    words[1] += f" {config['tp_mode']}" if config["tp_mode"] != "1d" else ""
    if config["stage_layers"]:
        words[2] += (
            f" ({config['stage_layers'][0]} layers first, {config['stage_layers'][-1]} last)"
        )
    words += [f"{key} {config[key]}" for key in ("cp", "ep") if config[key] > 1]
    optional = {
        f"expert tp {config.get('expert_tp')}": config.get("expert_tp"),
        f"{config.get('cp_mode')} attention": config["cp"] > 1 and config.get("cp_mode"),
        f"{config['virtual_stages']} virtual stages": config["virtual_stages"] > 1,
        "sequence parallel": config["sequence_parallel"],
        f"ZeRO-{config['zero']}" + _if(config, "dp_shard", " over {}"): config["zero"],
        f"{config['offload']} offload on {config['threads']} threads": config["offload"] != "none",
        f"{config['recompute']} recompute" + _if(config, "recompute_layers", " of {} layers"): (
            config["recompute"] != "none"
        ),
    }
    words += [phrase for phrase, applies in optional.items() if applies]
    words.append(f"micro-batch {config['micro_batch']} x {config['accumulation']}")
    return f"{config['framework']}: {', '.join(words)}"


def describe_split(settings: Mapping[str, Any]) -> str:
    """As in "dp2 tp4 sp zero1 mb8". What is off or at 1 is left out."""
    words = [f"{key}{settings[key]}" for key in ("dp", "tp") if settings[key] > 1]
    if settings["tp_mode"] != "1d":
        words.append(settings["tp_mode"])
    if settings["sequence_parallel"]:
        words.append("sp")
    counts = {"pp": "pp", "v": "virtual_stages", "cp": "cp", "ep": "ep"}
    words += [f"{word}{settings[key]}" for word, key in counts.items() if settings[key] > 1]
    words.append(_if(settings, "expert_tp", "etp{}"))
    if settings["zero"]:
        words += [f"zero{settings['zero']}", _if(settings, "dp_shard", "shard{}")]
    words.append(f"mb{settings['micro_batch']}")
    words += {"none": [], "optimizer": ["off-opt"], "full": ["off"]}[settings["offload"]]
    full = "rc" + _if(settings, "recompute_layers", "{}")
    words += {"none": [], "selective": ["rc-sel"], "full": [full]}[settings["recompute"]]
    return " ".join(filter(None, words))


def software_in_words(settings: Mapping[str, Any], keys: Iterable[str] = _SOFTWARE) -> str:
    """As in "fused_loss none, compile true"."""
    values = {key: settings[key] for key in keys if settings.get(key) is not None}
    texts = (",".join(v) if isinstance(v, list) else str(v).lower() for v in values.values())
    return ", ".join(map("{} {}".format, values, texts))


def _if(settings: Mapping[str, Any], key: str, form: str) -> str:
    """Words a setting that is in use. Older studies lack some."""
    return form.format(settings[key]) if settings.get(key) else ""


def describe_layout(settings: Mapping[str, Any]) -> str:
    """Settings name their batch only where batches compete. A whole config always does."""
    compared = "global_batch" in settings and "gpus" not in settings
    batch = f" at batch {settings['global_batch']}" if compared else ""
    named = "" if "gpus" in settings else software_in_words(settings, (*_SOFTWARE, "optimizer"))
    software = f" ({named})" if named else ""
    return f"{settings['framework']} {describe_split(settings)}{software}{batch}"


def describe_beside(settings: Mapping[str, Any], winner: Mapping[str, Any]) -> str:
    """Leaves out the software and the batch that the winner has too."""
    shared = (*_SOFTWARE, "optimizer", "global_batch")
    same = [key for key in shared if settings.get(key) == winner.get(key)]
    return describe_layout({key: value for key, value in settings.items() if key not in same})
