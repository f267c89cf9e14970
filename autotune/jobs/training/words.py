"""Name a training job and its layouts, for the terminal and the report alike."""

from collections.abc import Iterable, Mapping
from typing import Any

from autotune.reports.words import model_and_hardware
from autotune.specs.inputs.settings import declared
from autotune.specs.settings.training import Layout, Software
from autotune.trials.command import as_text

_SOFTWARE = tuple(declared(Software))
_OFF = (("zero", 0), ("offload", "none"), ("recompute", "none"), ("dataloader_workers", 0))
_COUNTED = {"threads": "thread", "dataloader_workers": "loader worker"}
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
    if "layers" not in config:
        return _job_without_shape(config)
    words = [
        model_and_hardware(config),
        f"batch {config['global_batch']:,} x {config['seq_len']:,} tokens",
        config["precision"],
    ]
    if (task := config.get("task") or "lm") != "lm":
        words.insert(1, task.upper())
    if config["lora_rank"]:
        bits = config["weight_bits"]
        weights = "" if bits == 16 else f" on {bits}-bit weights"
        words.append(f"LoRA rank {config['lora_rank']}{weights}")
    if config["optimizer"] != "adamw":
        words.append(config["optimizer"])
    return ", ".join(words)


def _job_without_shape(config: Mapping[str, Any]) -> str:
    batch = f", batch {config['global_batch']:,}" if "global_batch" in config else ""
    if config["model"]:
        return f"{model_and_hardware(config)}{batch}, {config['precision']}"
    ranks = "CPU ranks" if config["device"] == "cpu" else "GPUs" if config["gpus"] > 1 else "GPU"
    return f"Your command on {config['gpus']} {ranks}{batch}"


def is_whole(settings: Mapping[str, Any]) -> bool:
    """Whether these are all of a layout's settings, and not just those that a command takes."""
    return settings.keys() >= {"framework", "dp", "tp_mode", "tp_depth"}


def settings_in_words(settings: Mapping[str, Any], *, every: bool = False) -> str:
    """Names the few that a command takes. Unless `every`, it leaves out those that are off."""
    own = {k: v for k, v in settings.items() if k in declared(Layout) or "evidence" not in settings}
    words = []
    if "micro_batch" in own:
        passes = f" x {own.pop('accumulation')}" if "accumulation" in own else ""
        words.append(f"micro-batch {own.pop('micro_batch')}{passes}")
    for key, value in own.items():
        if not every and (value is None or (key, value) in _OFF):
            continue
        if key in _COUNTED and value is not None:
            words.append(f"{value} {_COUNTED[key]}{'' if value == 1 else 's'}")
        elif key in ("recompute", "offload"):
            words.append(f"{'no' if value == 'none' else value} {key}")
        else:
            words.append(f"ZeRO-{value}" if key == "zero" else f"{key} {as_text(value) or 'unset'}")
    return ", ".join(words) or "your job as it stands"


def layout_in_words(config: Mapping[str, Any]) -> str:
    if not is_whole(config):
        return settings_in_words(config)
    words = [f"{key} {config[key]}" for key in ("dp", "tp", "pp")]
    words[1] += f" {config['tp_mode']}" if config["tp_mode"] != "1d" else ""
    if config["stage_layers"]:
        words[2] += (
            f" ({config['stage_layers'][0]} layers first, {config['stage_layers'][-1]} last)"
        )
    if "layers" not in config:  # a module of the user's own is split over replicas only
        del words[1:]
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
    if share := config.get("gpu_memory_utilization"):
        asleep = ", asleep in training" if config["vllm_sleep"] else ""
        words.append(f"vLLM {share:.0%} tp {config['vllm_tp']}{asleep}")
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
    if share := settings.get("gpu_memory_utilization"):
        words.append(f"vllm{share:g}" + _if(settings, "vllm_tp", "/tp{}"))
        words.append(_if(settings, "vllm_sleep", "sleep"))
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
    if not is_whole(settings):
        return settings_in_words(settings)
    compared = "global_batch" in settings and "gpus" not in settings
    batch = f" at batch {settings['global_batch']}" if compared else ""
    named = "" if "gpus" in settings else software_in_words(settings, (*_SOFTWARE, "optimizer"))
    software = f" ({named})" if named else ""
    return f"{settings['framework']} {describe_split(settings)}{software}{batch}"


def describe_beside(settings: Mapping[str, Any], winner: Mapping[str, Any]) -> str:
    """Leaves out the software and the batch that the winner has too."""
    if not is_whole(settings):
        return settings_in_words(settings)
    shared = (*_SOFTWARE, "optimizer", "global_batch")
    same = [key for key in shared if settings.get(key) == winner.get(key)]
    return describe_layout({key: value for key, value in settings.items() if key not in same})
