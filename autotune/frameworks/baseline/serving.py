"""From what the files say to a serving job and its present layout."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from autotune.errors import InvalidInput
from autotune.frameworks.baseline.reading import Reading
from autotune.frameworks.engines.memory import default_step_tokens
from autotune.frameworks.user_files.keys import Config, Found
from autotune.specs.hardware.resolve import CLUSTER_KEYS, cluster_of_config
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.inputs.values import given
from autotune.specs.models.gguf import is_gguf
from autotune.specs.models.gguf_types import precision_name
from autotune.specs.models.resolve import MODEL_KEYS, resolve_model
from autotune.specs.settings.serving import Job, Layout

JOB_KEYS = (*MODEL_KEYS, *CLUSTER_KEYS, *declared(Job))
LAYOUT = Layout
OWN_KEYS = (*JOB_KEYS, *declared(Layout))
_WRITTEN = (
    *("tp", "pp", "data_parallel", "replicas", "attention_dp", "ep", "nodes"),
    *("max_batch", "max_batched_tokens", "gpu_layers", "cpu_moe_layers", "threads"),
)


def stays_with_the_tool(reading: Reading, values: Config) -> bool:
    theirs = reading.found.get("engine")
    return bool(stated(Job, {"engine": values.get("engine", theirs)}).get("engine") == theirs)


def settings_of(
    reading: Reading, values: Config, own: Config, detect: bool
) -> tuple[Found, Found, Found]:
    """Returns the job as the files have it, and the present layout. The engine is the only pin."""
    found = reading.found
    found |= own
    if feature := found.get("unpredicted"):
        raise InvalidInput(
            f"it uses {feature}, which autotune does not predict. To measure it, give "
            "its line after --, or its address as --url."
        )
    _ask(reading)
    if "pp" in found:  # llama-server takes all the GPUs that it finds
        found["gpus"] = _gpus(reading)
        if found.get("nodes", 1) > 1:
            found["gpus_per_node"] = max(1, found["gpus"] // found["nodes"])
    if found["engine"] == "llamacpp" and "model" in values and not is_gguf(str(values["model"])):
        # The file that --model stands for is not read, but its name tells its type.
        found["precision"] = _type_in_name(found.get("model", "")) or found.get("precision")
    job = given({key: found.get(key) for key in JOB_KEYS})
    layout = given({key: found.get(key) for key in (*declared(Layout), "data_parallel")})
    model = {key: (found | dict(values)).get(key) for key in MODEL_KEYS}
    if found["engine"] != "llamacpp" and resolve_model(given(model)).weight_precision:
        # A quantised checkpoint stays as it is: --dtype is only the type of its activations.
        job.pop("precision", None)
        found.pop("precision", None)
    if found["engine"] == "vllm" and not found.keys() & {"max_model_len", "fits_length"}:
        # It does not start unless its cache holds one request of the model's own length.
        layout["asks_full_length"] = "max_model_len" not in reading.unresolved
    if found.get("asks_full_length"):  # llama-server's `-c 0`
        layout["asks_full_length"] = True
    if not stays_with_the_tool(reading, values):
        # Each engine's share of the memory covers other things.
        layout |= given({key: job.get(key) for key in ("engine", "gpu_memory_utilization")})
        job.pop("gpu_memory_utilization", None)
    return job, layout, {}


def _ask(reading: Reading) -> None:
    """Raises InvalidInput where the present split over the GPUs would be a guess."""
    causes = {key: f"{flag} could not be resolved" for key, flag in reading.unresolved.items()}
    for key, cause in (causes | reading.doubts).items():
        setting = "replicas" if key == "data_parallel" else key
        if setting in ("tp", "pp", "replicas") and setting not in reading.found:
            raise InvalidInput(
                f"Your files do not settle {setting}, since {cause}: add --baseline {setting}=N."
            )


def _type_in_name(file: str) -> str | None:
    for name in re.findall(r"(?:ud-)?\w+", Path(file).stem.lower())[::-1]:
        with suppress(InvalidInput):
            return precision_name(name, ())
    return None


def _gpus(reading: Reading) -> int:
    copies = reading.found.get("data_parallel") or reading.found.get("replicas", 1)
    return int(reading.replica_gpus * copies)


def launch_settings(config: Config) -> Found:
    return {
        "nodes": -(-config["tp"] * config["pp"] // config["gpus_per_node"]),
        "max_model_len": _length_limit(config),
    }


def _length_limit(config: Config) -> int | None:
    """Returns the user's own limit, or the one to which the KV cache cuts the model's."""
    return config.get("max_model_len") or config["evidence"].get("cut_length")


def present(reading: Reading, config: Config) -> Found:
    """Returns what the files say now, in the terms of their tool's view of a config."""
    plain = dict.fromkeys(("data_parallel", "replicas", "attention_dp", "nodes"), 1)
    if config["engine"] != "llamacpp":
        copies, cluster = reading.found.get("attention_dp", 1), cluster_of_config(config)
        plain["max_batched_tokens"] = default_step_tokens(config["engine"], cluster, copies)
    else:
        plain |= {"pp": config["gpus"], "cpu_moe_layers": 0, "max_batched_tokens": 512}
    return plain | {"ep": None if config["engine"] == "vllm" else 1} | reading.found


def written_settings(reading: Reading, config: Config, asked: Sequence[str]) -> list[str]:
    keys = [key for tool in reading.tools if tool.kind for key in tool.keys]
    held = {name for key in keys for name in (key.setting, *key.serves.split())}
    wanted = [key for key in _WRITTEN if config.get(key, 1) is not None]
    if _length_limit(config) and "fits_length" not in reading.found:
        wanted.append("max_model_len")
    return [key for key in wanted if key in held]


def check_expressible(reading: Reading, config: Config) -> None:
    if (theirs := reading.found.get("engine")) != config["engine"]:
        raise InvalidInput(
            f"Your files are for {theirs}, and this layout is for {config['engine']}. Export it "
            "without --to, or search again without --engine."
        )
    if knobs := config.get("set"):
        raise InvalidInput(
            f"The flags of --set ({', '.join(knobs)}) are not written into your files. Export "
            "without --to, or search again with your line after --."
        )


def devices_lacking(reading: Reading) -> int | None:
    """Returns how many GPUs a node needs, if the launch's list of devices has fewer."""
    needed = _gpus(reading) // reading.found.get("nodes", 1)
    return int(needed) if reading.found.get("visible_gpus", needed) < needed else None


def notes(reading: Reading, old: Config, new: Config) -> list[str]:
    if new.get("servers", 1) == 1:
        return []
    return [
        f"Start {new['servers']} such servers, each on GPUs of its own, and spread the requests "
        "evenly over them."
    ]
