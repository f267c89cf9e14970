"""From what the files say to a serving job and its present layout."""

from collections.abc import Sequence

from autotune.errors import InvalidInput
from autotune.frameworks.baseline.reading import Reading
from autotune.frameworks.export import present as present_notes
from autotune.frameworks.user_files.keys import Config, Found
from autotune.specs.hardware.resolve import CLUSTER_KEYS
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.inputs.values import given
from autotune.specs.models.resolve import MODEL_KEYS
from autotune.specs.settings.serving import Job, Layout

JOB_KEYS = (*MODEL_KEYS, *CLUSTER_KEYS, *declared(Job))
LAYOUT = Layout
OWN_KEYS = (*JOB_KEYS, *declared(Layout))
_WRITTEN = ("tp", "pp", "data_parallel", "replicas", "attention_dp", "ep", "max_batch", "nodes")


def stays_with_the_tool(reading: Reading, values: Config) -> bool:
    theirs = reading.found.get("engine")
    return bool(stated(Job, {"engine": values.get("engine", theirs)}).get("engine") == theirs)


def settings_of(
    reading: Reading, values: Config, own: Config, detect: bool
) -> tuple[Found, Found, Found]:
    """Returns the job as the files have it, and the present layout. The engine is the only pin."""
    found = reading.found
    found |= own
    if not reading.unresolved.keys() & {"tp", "pp", "data_parallel", "replicas"}:
        found["gpus"] = _gpus(reading)
        if found.get("nodes", 1) > 1:
            found["gpus_per_node"] = max(1, found["gpus"] // found["nodes"])
    job = given({key: found.get(key) for key in JOB_KEYS})
    layout = given({key: found.get(key) for key in (*declared(Layout), "data_parallel")})
    if not stays_with_the_tool(reading, values):
        # Each engine's share of the memory covers other things.
        layout |= given({key: job.get(key) for key in ("engine", "gpu_memory_utilization")})
        job.pop("gpu_memory_utilization", None)
    return job, layout, {}


def _gpus(reading: Reading) -> int:
    copies = reading.found.get("data_parallel") or reading.found.get("replicas", 1)
    return int(reading.replica_gpus * copies)


def launch_settings(config: Config) -> Found:
    return {"nodes": -(-config["tp"] * config["pp"] // config["gpus_per_node"])}


def present(reading: Reading, config: Config) -> Found:
    """Returns what the files say now, in the terms of their tool's view of a config."""
    plain = dict.fromkeys(("data_parallel", "replicas", "attention_dp", "nodes"), 1)
    return plain | {"ep": None if config["engine"] == "vllm" else 1} | reading.found


def written_settings(reading: Reading, config: Config, asked: Sequence[str]) -> list[str]:
    keys = [key for tool in reading.tools if tool.kind for key in tool.keys]
    held = {name for key in keys for name in (key.setting, *key.serves.split())}
    return [key for key in _WRITTEN if key in held]


def has_companions(reading: Reading) -> bool:
    return False


def check_expressible(reading: Reading, config: Config) -> None:
    if (theirs := reading.found.get("engine")) != config["engine"]:
        raise InvalidInput(
            f"Your files are for {theirs}, and this layout is for {config['engine']}. Export it "
            "without --to, or search again without --engine."
        )


def notes(reading: Reading, old: Config, new: Config, unwritten: Sequence[str]) -> list[str]:
    if unwritten:
        listed = ", ".join(f"{key} {new[key]}" for key in unwritten)
        raise InvalidInput(
            f"Your files could not be changed to {listed}. Export without --to instead."
        )
    gpus = _gpus(reading)
    return list(
        present_notes(
            [
                new.get("servers", 1) > 1
                and f"Start {new['servers']} such servers, each on GPUs of its own, and spread the "
                "requests evenly over them.",
                reading.found.get("visible_gpus", gpus) < gpus // new["nodes"]
                and f"Let it see {gpus // new['nodes']} GPUs: your line hides some of them.",
            ]
        )
    )
