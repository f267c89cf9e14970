"""From what the files say to a training job, its present layout, and the limits of a search."""

import re
from collections.abc import Collection, Sequence

from autotune.errors import InvalidInput
from autotune.frameworks import launchers
from autotune.frameworks.baseline.reading import BATCHES, Reading, unresolved_keys, what_was_read
from autotune.frameworks.baseline.registry import TRAINERS
from autotune.frameworks.user_files.keys import Config, Found, unplanned
from autotune.specs.hardware.resolve import CLUSTER_KEYS, resolve_cluster
from autotune.specs.inputs.settings import declared
from autotune.specs.inputs.values import given, integer, several
from autotune.specs.models.resolve import MODEL_KEYS, resolve_model
from autotune.specs.settings.training import LORA_TARGETS, Job, Layout, Software

JOB_KEYS = (*MODEL_KEYS, *CLUSTER_KEYS, *declared(Job))
LAYOUT = Layout
OWN_KEYS = (*JOB_KEYS, *declared(Layout))
LAUNCH = ("nodes", "ranks_per_node", "gpus")
# What a layout is, for the settings of which the files say nothing.
PLAIN: Found = {"tp": 1, "pp": 1, "cp": 1, "ep": 1, "virtual_stages": 1, "sequence_parallel": False}
PLAIN |= {"zero": 0, "offload": "none", "recompute": "none"}
# Each of these is possible in some layouts only, so that a search may also do without it.
_OPTIONAL = ("tp_overlap", "ep_overlap", "activation_offload")
_GRID = ("tp", "pp", "cp", "ep", "sequence_parallel", "virtual_stages", "stage_layers", "zero")
_MEMORY = ("expert_tp", "dp_shard", "offload", "recompute", "recompute_layers")
_GENERATION = ("gpu_memory_utilization", "vllm_tp", "vllm_sleep")
# The pins that keep a search from settings which only Megatron's flags can express.
_UNSEARCHED = {"expert_tp": "tp", "dp_shard": "all", "recompute_layers": "all"}
# What has to be known of a job, each with its name in a question and the flag that answers that.
_QUESTIONS = {
    "gpus": ("number of GPUs", "--gpus N"),
    "task": ("objective", "--task lm, --task dpo or --task grpo"),
    "global_batch": ("batch", "--global-batch N"),
    "seq_len": ("length", "--seq-len N"),
    "precision": ("precision", "--precision bf16, or fp16 or fp32"),
    "zero": ("sharding", "--baseline zero=N (0 for none), with any tp, pp or offload"),
    "weight_bits": ("quantisation", "--weight-bits 4, or 8 or 16"),
    "lora_rank": ("LoRA rank", "--lora-rank N, with 0 for full training"),
    "trained_parts": ("trained parts", "--trained-parts projector, or tower,projector"),
    "recompute": ("recomputation", "--baseline recompute=none or recompute=full"),
    **{key: (key, f"--baseline {key}=VALUE") for key in ("tp", "pp", "cp", "ep", "offload")},
}
# A request for GPUs to PBS, LSF or Grid Engine. Only Slurm's are read and written.
_OTHER_SCHEDULERS = re.compile(r"^#(PBS|BSUB|\$) .*(gpu|select=|nodes)", re.M)
_SETTLED_BY = {"gpus": LAUNCH, "global_batch": BATCHES}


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
    if "unplanned" in found:
        raise unplanned(found["unplanned"])
    counts = _gpus(reading, values, detect)
    their_gpus = reading.gpus
    gpus = their_gpus or (counts or [1])[0]
    if found.get("nodes", 1) > 1 or "nodes" in reading.unresolved:
        per_node = found.get("ranks_per_node") or (their_gpus or 0) // found.get("nodes", 1)
        found["gpus_per_node"] = per_node or None
    if gpus == 1 == max(counts, default=0):
        found.setdefault("zero", 0)
    _ask(reading, values, own, gpus if counts else None)
    found |= reading.batches(gpus) | {"gpus": their_gpus}
    _settle_job(reading, values, gpus)
    job = given({key: found.get(key) for key in JOB_KEYS})
    _settle_shards(found, gpus)
    layout = PLAIN | given({key: found.get(key) for key in declared(Layout)})
    batches = several(values.get("global_batch", job.get("global_batch", ())))
    batch = min(integer("global_batch", each) for each in batches)
    runs = all(_fit_batch(reading, layout, each, batch, values) for each in counts)
    unknown = _unknown_layout(reading, layout)
    pins = _pins(reading, layout, values, own, counts, unknown)
    return job, layout if runs and not unknown else None, pins


def _gpus(reading: Reading, values: Config, detect: bool) -> list[int]:
    """Returns the numbers of GPUs that the search is for, or none if nothing tells."""
    if asked := [integer("gpus", each) for each in several(values.get("gpus", ()))]:
        return sorted(asked)
    if reading.gpus or "gpus" in reading.doubts or "nodes" in reading.unresolved:
        return [reading.gpus] if reading.gpus else []
    try:
        return [resolve_cluster(values, detect=detect).gpus]
    except InvalidInput:
        if values.keys() & {"instance", "device"}:
            raise
        return []


def _ask(reading: Reading, values: Config, own: Config, gpus: int | None) -> None:
    """Raises InvalidInput with a question for each thing that would otherwise be a guess."""
    found, doubts = reading.found, reading.doubts
    lacking = {key for key in ("precision", "zero") if key not in found}
    lacking |= {"global_batch"} - reading.batches(gpus or 1).keys()
    if found.get("uses_lora") or found.get("weight_bits", 16) < 16:
        lacking |= {"lora_rank"} - found.keys()
    elif found.get("freezes_language_model") and not values.get(
        "lora_rank", found.get("lora_rank")
    ):
        doubts["trained_parts"] = "they freeze the language model"
    answered = {*values, *own, *(["global_batch"] if {*BATCHES[1:]} <= own.keys() else [])}
    answered |= {"lora_rank"} if found.get("uses_lora") is False else set()
    answered |= set() if gpus is None else {"gpus"}
    lacking.add("gpus")
    questions = []
    for setting, (title, remedy) in _QUESTIONS.items():
        related = _SETTLED_BY.get(setting, [setting]) if setting in lacking else [setting]
        causes = [doubts[key] for key in related if key in doubts]
        if keys := unresolved_keys(reading, related):
            causes.append(f"{keys} could not be resolved")
        if setting not in answered and (causes or setting in lacking):
            since = f", since {causes[0]}" if causes else ""
            questions.append(f"Your files do not settle the {title}{since}: add {remedy}.")
    if questions:
        read = " ".join(what_was_read(reading, OWN_KEYS, values))
        raise InvalidInput("\n".join([*questions, read]))


def _unknown_layout(reading: Reading, layout: Found) -> list[str]:
    """Returns the settings of the present layout that nothing has given, and warns of them."""
    settled = {*reading.found, *layout.keys() - PLAIN.keys(), "accumulation", "threads"}
    needed = {"micro_batch", "zero", *reading.unresolved}
    if unknown := [key for key in declared(Layout) if key in needed - settled]:
        reading.warnings.append(
            f"The present {' and '.join(unknown)} is not known, so no gain over it is shown. Add "
            f"--baseline {','.join(f'{key}=VALUE' for key in unknown)}."
        )
    return unknown


def assumptions(reading: Reading, values: Config) -> dict[str, str]:
    """Returns what else the present layout's memory depends on, with the flag that settles it."""
    flags = {"seq_len": "--seq-len N", "recompute": _QUESTIONS["recompute"][1]}
    known = {*reading.found, *values.keys() & {"seq_len"}}
    return {key: flag for key, flag in flags.items() if key not in known}


def _settle_job(reading: Reading, values: Config, gpus: int) -> None:
    found = reading.found
    named = {*found.get("lora_targets", ()), *found.get("expert_targets", ())}
    targets = [name for name in ("all", *LORA_TARGETS) if name in named]
    found["lora_targets"] = ["all"] if "all" in targets else targets or None
    if not integer("lora_rank", values.get("lora_rank", found.get("lora_rank", 0)), low=0):
        found["lora_targets"] = found["weight_bits"] = None
    if "generation_steps" in found and "micro_batch" in found:
        ranks = gpus // reading.replica_gpus
        found["generation_batch"] = found["generation_steps"] * found["micro_batch"] * ranks
    if found.get("precision_is_checkpoints") and "precision" not in reading.sources:
        config = resolve_model({"model": values.get("model", found.get("model"))}).hf_config or {}
        if config.get("dtype", config.get("torch_dtype")) in ("float16", "float32"):
            found["precision"] = "fp16"
            found["optimizer"] = found.get("optimizer", "adamw").removesuffix("-bf16")
    if found["started_by"] == "python" and gpus > 1:
        reading.warnings.append(
            "No launcher starts your program, but it is planned with a process for each GPU, as "
            "torchrun gives it."
        )


def _settle_shards(found: Found, gpus: int) -> None:
    ranks = gpus // (found.get("tp", 1) * found.get("pp", 1))
    if found.get("shards_by_node") and found.get("gpus_per_node"):
        found["dp_shard"] = found["gpus_per_node"]
    elif "shard_groups" in found:
        found["dp_shard"] = ranks // found["shard_groups"] or None
    if found.get("dp_shard") == ranks or not found.get("zero"):
        found["dp_shard"] = None


def _fit_batch(
    reading: Reading, layout: Found, gpus: int, global_batch: int, values: Config
) -> bool:
    """Returns whether the layout runs on these GPUs, if need be with a smaller micro-batch."""
    passes, size = layout.pop("accumulation", None), layout.get("micro_batch")
    dp, spare = divmod(gpus, reading.replica_gpus)
    if spare or global_batch % dp:
        is_free = any(tool.varies for tool in reading.tools) or values.keys() & {
            "global_batch",
            "framework",
            *_GRID,
        }
        if not (spare or is_free or len(several(values.get("gpus", ()))) > 1) and reading.gpus:
            raise InvalidInput(
                f"the global batch of {global_batch} comes from the {reading.gpus} processes of "
                f"your files, and does not split over {gpus} GPUs. If you run them on {gpus}, add "
                f"--global-batch {global_batch * gpus // reading.gpus}."
            )
        reading.warnings.append(
            f"The present layout cannot run this batch on {gpus} GPUs, so no gain over it is shown."
        )
        return False
    share = global_batch // dp
    if not size and passes and share % passes == 0 and "global_batch" not in reading.doubts:
        layout["micro_batch"] = share // passes
    elif size and share % size:
        layout["micro_batch"] = max(n for n in range(1, min(size, share) + 1) if share % n == 0)
        reading.notes.append(
            f"A global batch of {global_batch} on {gpus} GPUs leaves the baseline a micro-batch of "
            f"{layout['micro_batch']}."
        )
    return True


def _pins(
    reading: Reading,
    layout: Found,
    values: Config,
    own: Config,
    counts: Sequence[int],
    unknown: Collection[str],
) -> Found:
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
    pins["dispatcher"] = "default"  # no other is tried unasked
    for key in declared(Software):
        if key in layout:
            pins[key] = [True, False] if key in _OPTIONAL and layout[key] else [layout[key]]
    for tool in reading.tools:
        pins |= tool.limits(reading.found)
    if "framework" in values or unknown:
        return pins
    fixed = {*unwritable_settings(reading, own)}
    if placeless := sorted(fixed & {"micro_batch", "recompute", "zero"} - {*values}):
        reading.notes.append(
            f"Your files have no place for {', '.join(placeless)}, so the search leaves that "
            f"alone. --framework {layout['framework']} lifts this limit."
        )
    # The Trainer refuses FSDP unless a launcher has started several ranks.
    if layout["framework"] == "torch" and any(tool in TRAINERS for tool in reading.tools):
        is_alone = max(counts) == 1 or reading.found["started_by"] == "python"
        fixed |= {"zero", "offload"} if is_alone else set()
    return pins | {key: [layout[key]] for key in fixed if key in layout}


def unwritable_settings(reading: Reading, own: Config) -> list[str]:
    """Returns those that the files have no key for, or that something unread may override."""
    held = {
        setting
        for tool in reading.tools
        for raws in [reading.raws(tool)]
        for key in tool.keys
        if key.write and key.when(raws) and (key.adds or key.name_in(raws))
        for setting in (key.setting, *key.serves.split())
    }
    held -= own.keys() - reading.sources.keys() - reading.unresolved.keys()  # the code sets these
    held -= reading.doubts.keys()
    if reading.files.missing:  # it may repeat these, and would then contradict an edit
        held -= {"micro_batch", "zero", "offload"}
    held -= {"offload"} if "zero" in reading.doubts else set()
    held -= {*BATCHES} if {*BATCHES} & reading.doubts.keys() else set()
    return [key for key in ("zero", "offload", "recompute", "micro_batch") if key not in held]


def launch_settings(config: Config) -> Found:
    nodes = -(-config["gpus"] // config["gpus_per_node"])
    groups = config["dp"] * config["cp"] // (config.get("dp_shard") or config["dp"] * config["cp"])
    return {
        "nodes": nodes,
        "ranks_per_node": config["gpus"] // nodes,
        "optimizer_groups": groups,
        "generation_batch": config.get("generation_batch") or config["global_batch"],
    }


def present(reading: Reading, config: Config) -> Found:
    """Returns what the files say now, in a config's terms."""
    found = {key: value for key, value in PLAIN.items() if key not in reading.unresolved}
    found |= reading.found | reading.batches(reading.gpus or config["gpus"])
    found["gpus"] = reading.gpus or config["gpus"]
    launch = launch_settings(config)
    unstated = {"nodes", "ranks_per_node"} - {*reading.found, *reading.unresolved}
    found |= {key: launch[key] for key in unstated}
    found["gpus_per_node"] = config["gpus_per_node"] if launch["nodes"] > 1 else None
    _settle_shards(found, found["gpus"])
    if found.get("expert_tp") == found.get("tp") and not config.get("expert_tp"):
        found["expert_tp"] = None
    if "generation_steps" in found:
        found["generation_batch"] = (
            found["generation_steps"] * found.get("micro_batch", 0) * config["dp"]
        )
    elif found.get("task") == "grpo":
        found.setdefault("generation_batch", found.get("global_batch"))
    return found


def written_settings(reading: Reading, config: Config, asked: Sequence[str]) -> list[str]:
    """Returns them in the order of writing. The user's software stays, unless a flag names it."""
    launch = LAUNCH if reading.gpus not in (None, config["gpus"]) else ()
    software = [
        k for k in declared(Software) if k in asked or (k in _OPTIONAL and reading.found.get(k))
    ]
    generation = ["generation_batch", *_GENERATION] if config.get("task") == "grpo" else []
    offloads = config["offload"] != "none"
    threads = (
        ["threads"] if reading.found["has_launch"] and (offloads or "threads" in asked) else []
    )
    return [*launch, *_GRID, *_MEMORY, *BATCHES[1:], BATCHES[0], *generation, *software, *threads]


def check_expressible(reading: Reading, config: Config) -> None:
    theirs = reading.found.get("framework")
    if theirs not in (None, config["framework"]):
        raise InvalidInput(
            f"Your files run on {theirs}, and this layout is for {config['framework']}. Export it "
            "without --to, or search again without --framework."
        )
    if reading.gpus in (None, config["gpus"]):
        return
    if any(_OTHER_SCHEDULERS.search(reading.files.texts[file]) for file in reading.files.scripts):
        raise InvalidInput(
            "Your script asks a scheduler other than Slurm for its GPUs. Change their number "
            "there and in the launch, and search again without --gpus."
        )
    nodes = launch_settings(config)["nodes"]
    is_standalone = "standalone" in reading.raws(launchers.TORCHRUN)
    has_nodes = "nodes" in reading.sources and (
        reading.found["nodes"] > 1 or "nodes" in reading.raws(launchers.SLURM)
    )
    if reading.found["started_by"] == "python" or (
        nodes > 1 and reading.found["has_launch"] and (is_standalone or not has_nodes)
    ):
        raise InvalidInput(
            f"Your files cannot start {config['gpus']} ranks on {nodes} node(s), since they have "
            "no launcher, or none that joins nodes. Give them one, or export without --to."
        )


def notes(reading: Reading, old: Config, new: Config) -> list[str]:
    """Returns what the user must know of the change."""
    sentences = []
    if new["gpus"] > 1 and not (reading.gpus and reading.found["has_launch"]):
        nodes = f" on each of {new['nodes']} nodes" if new["nodes"] > 1 else ""
        sentences.append(f"Launch it on {new['ranks_per_node']} GPUs{nodes}, as it was planned.")
    if new["offload"] != "none" and not reading.found["has_launch"]:
        sentences.append(f"Launch it with OMP_NUM_THREADS={new['threads']}.")
    for tool in reading.tools:
        sentences += tool.cautions(old, new)
    if any(old.get(key) != new[key] for key in ("gpus", "tp", "pp", "ep", "zero")):
        sentences.append(
            "The sharding changes, so a sharded checkpoint may need converting to resume."
        )
    return list(dict.fromkeys(sentences))
