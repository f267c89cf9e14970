"""From what the files say to a training job, its present layout, and the limits of a search."""

from collections.abc import Mapping, Sequence
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks import launchers
from autotune.frameworks.baseline import account
from autotune.frameworks.baseline.reading import Reading
from autotune.frameworks.user_files.keys import Config, Found
from autotune.specs.hardware.resolve import CLUSTER_KEYS, resolve_cluster
from autotune.specs.inputs.settings import declared
from autotune.specs.inputs.values import given, integer, several
from autotune.specs.models.resolve import MODEL_KEYS
from autotune.specs.settings.training import LORA_TARGETS, Job, Layout, Software
from autotune.trials.placeholders import as_text

JOB_KEYS = (*MODEL_KEYS, *CLUSTER_KEYS, *declared(Job))
LAYOUT = Layout
OWN_KEYS = (*JOB_KEYS, *declared(Layout))
# What a layout is, for the settings of which the files say nothing.
PLAIN: Found = {"tp": 1, "pp": 1, "cp": 1, "ep": 1, "virtual_stages": 1, "sequence_parallel": False}
PLAIN |= {"zero": 0, "offload": "none", "recompute": "none"}
# Each of these is possible in some layouts only, so that a search may also do without it.
_OPTIONAL = ("tp_overlap", "ep_overlap", "activation_offload")
_LAUNCH = ("nodes", "ranks_per_node", "gpus")
_GRID = ("tp", "pp", "cp", "ep", "sequence_parallel", "virtual_stages", "stage_layers", "zero")
_MEMORY = ("expert_tp", "dp_shard", "offload", "recompute", "recompute_layers")
_WRITTEN = (*_LAUNCH, *_GRID, *_MEMORY, "micro_batch", "accumulation", "global_batch")
_TOLD_APART = (*_LAUNCH, "threads", "global_batch")
_HINTS = {
    "micro_batch": "a micro-batch of {value} (per_device_train_batch_size)",
    "accumulation": "{value} accumulation step(s) (gradient_accumulation_steps)",
    "recompute": "recompute {value} (gradient_checkpointing)",
}
# The pins that keep a search from settings which only Megatron's flags can express.
_UNSEARCHED = {"expert_tp": "tp", "dp_shard": "all", "recompute_layers": "all"}


def stays_with_the_tool(reading: Reading, values: Config) -> bool:
    asked = map(declared(Layout)["framework"].parse, several(values.get("framework", ())))
    return "framework" in reading.found and all(
        name == reading.found["framework"] for name in asked
    )


def settings_of(
    reading: Reading, values: Config, own: Config, detect: bool
) -> tuple[Found, Found | None, Found]:
    """Returns the job as the files have it, the present layout on the job's GPUs, and the pins."""
    found = reading.found
    found |= own
    _settle_adapters(found, values)
    their_gpus, counts = reading.gpus, _gpus(reading, values, detect)
    gpus = counts[0]
    if found.get("nodes", 1) > 1 or "nodes" in reading.unresolved:
        per_node = found.get("ranks_per_node") or (their_gpus or 0) // found.get("nodes", 1)
        found["gpus_per_node"] = per_node or None
    found |= reading.batches(their_gpus or gpus) | {"gpus": their_gpus}
    job = given({key: found.get(key) for key in JOB_KEYS})
    _settle_shards(found, their_gpus or gpus)
    layout = PLAIN | given({key: found.get(key) for key in declared(Layout)})
    batches = several(values.get("global_batch", job.get("global_batch", ())))
    batch = min((integer("global_batch", each) for each in batches), default=None)
    runs = all(_fit_batch(reading, layout, each, batch) for each in counts)
    left = reading.left_to_others - {*found, *values}
    if auto := [key for key in ("micro_batch", "accumulation") if key in left]:
        reading.notes.append(
            f'"auto" leaves {", ".join(auto)} to the Trainer\'s arguments. Add those with another '
            "--baseline."
        )
    return job, layout if runs else None, _pins(reading, layout, values)


def _gpus(reading: Reading, values: Config, detect: bool) -> list[int]:
    """Returns the numbers of GPUs that the search is for."""
    if asked := [integer("gpus", each) for each in several(values.get("gpus", ()))]:
        return sorted(asked)
    try:
        return [reading.gpus or resolve_cluster(values, detect=detect).gpus]
    except InvalidInput as error:
        keys = account.unresolved(reading, _LAUNCH)
        cause = f"{keys} could not be resolved" if keys else "it does not say how many GPUs it uses"
        raise InvalidInput(f"{cause}. {error}") from None


def _settle_adapters(found: Found, values: Config) -> None:
    named = {*found.get("lora_targets", ()), *found.get("expert_targets", ())}
    targets = [name for name in ("all", *LORA_TARGETS) if name in named]
    found["lora_targets"] = ["all"] if "all" in targets else targets or None
    if not integer("lora_rank", values.get("lora_rank", found.get("lora_rank", 0)), low=0):
        found["lora_targets"] = found["weight_bits"] = None


def _settle_shards(found: Found, gpus: int) -> None:
    ranks = gpus // (found.get("tp", 1) * found.get("pp", 1))
    if found.get("shards_by_node") and found.get("gpus_per_node"):
        found["dp_shard"] = found["gpus_per_node"]
    elif "shard_groups" in found:
        found["dp_shard"] = ranks // found["shard_groups"] or None
    if found.get("dp_shard") == ranks or not found.get("zero"):
        found["dp_shard"] = None


def _fit_batch(reading: Reading, layout: Found, gpus: int, global_batch: int | None) -> bool:
    """Returns whether the layout runs on these GPUs, if need be with a smaller micro-batch."""
    passes, size = layout.pop("accumulation", None), layout.get("micro_batch")
    dp, spare = divmod(gpus, reading.replica_gpus)
    if spare or (global_batch or 0) % dp:
        reading.files.notes.append(
            f"The present layout cannot run this batch on {gpus} GPUs, so no gain over it is shown."
        )
        return False
    if not global_batch:
        return True
    share = global_batch // dp
    if not size and passes and share % passes == 0:
        layout["micro_batch"] = share // passes
    elif size and share % size:
        layout["micro_batch"] = max(n for n in range(1, min(size, share) + 1) if share % n == 0)
        reading.notes.append(
            f"A global batch of {global_batch} on {gpus} GPUs leaves the baseline a micro-batch of "
            f"{layout['micro_batch']}."
        )
    return True


def _pins(reading: Reading, layout: Found, values: Mapping[str, Any]) -> Found:
    """Holds a search to what the user's tool can express, and to the software that they run."""
    if "layouts" in values or not stays_with_the_tool(reading, values):
        return {}
    pins: Found = {"framework": layout["framework"]}
    varies = {key for tool in reading.tools for key in tool.varies}
    for key in ("tp", "pp", "cp", "ep", "virtual_stages", "sequence_parallel"):
        if key not in varies:
            pins[key] = list(dict.fromkeys([PLAIN[key], layout[key]]))
    pins |= {} if varies else {"recompute": ["none", "full"]}
    pins |= {key: [layout.get(key, word)] for key, word in _UNSEARCHED.items() if key not in varies}
    pins |= {} if "recompute_layers" in varies else {"recompute_layers": "all"}
    for key in declared(Software):
        if key in layout:
            pins[key] = [True, False] if key in _OPTIONAL and layout[key] else [layout[key]]
    for tool in reading.tools:
        pins |= tool.limits(reading.found)
    return pins


def launch_settings(config: Config) -> Found:
    nodes = -(-config["gpus"] // config["gpus_per_node"])
    groups = config["dp"] * config["cp"] // (config.get("dp_shard") or config["dp"] * config["cp"])
    return {"nodes": nodes, "ranks_per_node": config["gpus"] // nodes, "optimizer_groups": groups}


def present(reading: Reading, config: Config) -> Found:
    """Returns what the files say now, in a config's terms."""
    found = PLAIN | reading.found | reading.batches(reading.gpus or config["gpus"])
    found["gpus"] = reading.gpus or config["gpus"]
    launch = launch_settings(config)
    found |= {key: launch[key] for key in ("nodes", "ranks_per_node") if key not in reading.found}
    found["gpus_per_node"] = config["gpus_per_node"] if launch["nodes"] > 1 else None
    _settle_shards(found, found["gpus"])
    if found.get("expert_tp") == found["tp"] and not config.get("expert_tp"):
        found["expert_tp"] = None
    return found


def written_settings(reading: Reading, config: Config, asked: Sequence[str]) -> list[str]:
    """Returns them in the order of writing. The user's software stays, unless a flag names it."""
    software = [
        k for k in declared(Software) if k in asked or (k in _OPTIONAL and reading.found.get(k))
    ]
    threads = ["threads"] * (config["offload"] != "none" or "threads" in asked)
    return [*_WRITTEN, *software, *threads]


def has_companions(reading: Reading) -> bool:
    """Whether a setting may need more keys than those that we read it from, as Megatron's do."""
    return any(tool.varies for tool in reading.tools)


def check_expressible(reading: Reading, config: Config) -> None:
    theirs = reading.found.get("framework")
    if theirs not in (None, config["framework"]):
        raise InvalidInput(
            f"Your files run on {theirs}, and this layout is for {config['framework']}. Export it "
            "without --to, or search again without --framework."
        )


def notes(reading: Reading, old: Config, new: Config, unwritten: Sequence[str]) -> list[str]:
    """Returns what the user must still do. Refuses files that would then launch something else."""
    held = [key for key in unwritten if key in _GRID and (key in reading.sources or key == "zero")]
    if held:
        raise InvalidInput(
            f"Your files could not be changed to {_listed(held, new)}. Export without --to."
        )
    sentences = []
    place = f"{new['ranks_per_node']} GPUs" + f" on each of {new['nodes']} nodes" * (
        new["nodes"] > 1
    )
    if new["nodes"] > 1 and reading.found.get("nodes", 1) == 1:
        sentences.append(
            f"Your files launch on one node, and this layout needs {place}. Start the launcher on "
            "every node with one rendezvous: a hostfile for deepspeed, --rdzv-endpoint in place of "
            "--standalone for torchrun, or main_process_ip for accelerate. On fewer GPUs the "
            "global batch would be smaller."
        )
    elif {"gpus", "nodes", "ranks_per_node"} & {*unwritten} or (
        new["gpus"] > 1 and not reading.gpus
    ):
        sentences.append(f"Launch it with one process for each of {place}, as torchrun does.")
    if "threads" in unwritten:
        sentences.append(f"Launch it with OMP_NUM_THREADS={new['threads']}.")
    hints = [_HINTS.get(key, "{key} {value}") for key in unwritten if key not in _TOLD_APART]
    keys = [key for key in unwritten if key not in _TOLD_APART]
    if keys:
        told = (
            h.format(key=k, value=as_text(new[k]) or "off")
            for h, k in zip(hints, keys, strict=True)
        )
        sentences.append(
            f"Your files have no place for these, so set them yourself: {', '.join(told)}."
        )
    for tool in reading.tools:
        sentences += tool.cautions(
            old, new, {**reading.raws(launchers.ENVIRONMENT), **reading.raws(tool)}
        )
    if any(old.get(key) != new[key] for key in ("gpus", "tp", "pp", "ep", "zero")):
        sentences.append(
            "The sharding changes, so a sharded checkpoint may need converting to resume."
        )
    return list(dict.fromkeys(sentences))


def _listed(keys: Sequence[str], config: Config) -> str:
    return ", ".join(f"{key} {as_text(config[key])}" for key in keys)
