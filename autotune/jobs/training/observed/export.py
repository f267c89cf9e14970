"""Give an observed job back: its command and files with the new settings, or what to change."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.baseline.export import ChangedFiles, with_changes
from autotune.frameworks.baseline.files import LINE
from autotune.frameworks.export import Export, launch_line
from autotune.jobs.training.command_trials import command_export
from autotune.jobs.training.export import export_for
from autotune.jobs.training.observation import ObservedJob
from autotune.jobs.training.observed.placeholders import Placeholders, read_placeholders, with_knobs
from autotune.jobs.training.observed.space import VARIED, variables_of
from autotune.specs.inputs.secrets import without_secrets
from autotune.specs.inputs.shell import shell_line
from autotune.specs.inputs.values import given
from autotune.trials.command import as_text, names_in

Config = Mapping[str, Any]
CHANGES_FILE = "changes.txt"

_READ_BY_LAYOUT = {*VARIED} - {"threads", "dataloader_workers"}
_TRAINER_NAMES = {
    "micro_batch": "per_device_train_batch_size",
    "accumulation": "gradient_accumulation_steps",
    "dataloader_workers": "dataloader_num_workers",
}
_MEGATRON_NAMES = {
    "tp": "tensor-model-parallel-size",
    "pp": "pipeline-model-parallel-size",
    "micro_batch": "micro-batch-size",
    "sequence_parallel": "sequence-parallel",
    "zero": "use-distributed-optimizer",
    "dataloader_workers": "num-workers",
}


def asked_values(config: Config) -> dict[str, Any]:
    """Returns what the search was asked. An answer of an earlier release tells it by its keys."""
    return config["evidence"].get("observed", {}).get("asked") or given(config)


def _changes(config: Config) -> dict[str, Any]:
    """Returns the settings that differ from the job's own, and that no placeholder carries."""
    evidence = config["evidence"]
    usual, carried = evidence.get("observed", {}).get("first", {}), _placeholders(config)
    kept_out = {*carried.choices, *names_in(evidence["command"])}
    return {k: config[k] for k in usual if config[k] != usual[k] and k not in kept_out}


def _placeholders(config: Config) -> Placeholders:
    values, command = asked_values(config), config["evidence"]["command"]
    hardware = {"device": config["device"], "gpus": config["gpus"]}
    return read_placeholders(hardware | values, command, detect=False)


def _job(config: Config) -> ObservedJob:
    return ObservedJob.from_json(config["evidence"].get("observed", {}).get("job", {}))


def _own_arguments(config: Config) -> dict[str, Any]:
    """Returns the changes by the names that the job's own tool has for them."""
    job = _job(config)
    changes = {k: v for k, v in _changes(config).items() if k != "threads" and not k.isupper()}
    if job.driver == "megatron":
        found = {name: changes[key] for key, name in _MEGATRON_NAMES.items() if key in changes}
        if "zero" in changes:
            found[_MEGATRON_NAMES["zero"]] = bool(changes["zero"])
        if recompute := changes.get("recompute"):
            found["recompute-granularity"] = recompute != "none" and recompute
            found["recompute-method"] = recompute == "full" and "uniform"
            found["recompute-num-layers"] = recompute == "full" and 1
        return found
    if job.driver != "trainer":
        return {"num_workers": changes["dataloader_workers"]} if changes else {}
    names = _TRAINER_NAMES | ({"micro_batch": "micro_batch_size"} if job.is_of("axolotl") else {})
    found = {name: changes[key] for key, name in names.items() if key in changes}
    if "micro_batch" in changes and job.fixes_generation_steps:
        generated = job.arguments["steps_per_generation"] * job.micro_batch
        found["steps_per_generation"] = generated // changes["micro_batch"]
    if changes.get("dataloader_workers") == 0:
        unset = {"dataloader_prefetch_factor": None, "dataloader_persistent_workers": False}
        found |= {name: value for name, value in unset.items() if job.arguments.get(name)}
    if "recompute" in changes:
        on = changes["recompute"] == "full"
        if job.is_of("llamafactory"):
            found["disable_gradient_checkpointing"] = not on
        if job.checkpointing_argument and (
            job.recomputes_by_argument or not job.is_of("llamafactory")
        ):
            found[job.checkpointing_argument] = on
    found |= {key: value for key, value in changes.items() if key not in VARIED}
    if "group_by_length" in found and "train_sampling_strategy" in job.arguments:
        grouped = found.pop("group_by_length")
        found["train_sampling_strategy"] = "group_by_length" if grouped else "random"
    return found


def _variables(config: Config) -> dict[str, str]:
    changes = _changes(config)
    if _job(config).places.get("threads"):  # its own call outranks the variables
        changes.pop("threads", None)
    return variables_of(changes)


def _in_code(config: Config) -> list[str]:
    """Returns the lines on calls that only the user's code makes."""
    job, changes, lines = _job(config), _changes(config), []
    if "threads" in changes and (place := job.places.get("threads")):
        lines += [f"In {place}:", f"    torch.set_num_threads({changes['threads']})"]
    loads_it_on = job.recomputes_on_load and not (job.is_of("llamafactory") or job.is_of("axolotl"))
    if changes.get("recompute") == "none" and loads_it_on:
        lines += ["Before the Trainer is made:", "    model.gradient_checkpointing_disable()"]
    return lines


def _sharding(config: Config) -> list[str]:
    job, changes = _job(config), _changes(config)
    if job.driver != "trainer":
        return []
    keys: dict[str, Any] = {}
    if job.sharding == "fsdp":
        keys |= {"reshard_after_forward": config["zero"] == 3} if "zero" in changes else {}
        keys |= {"cpu_offload": config["offload"] != "none"} if "offload" in changes else {}
    elif job.sharding == "deepspeed" or "zero" in changes:
        if job.sharding is None or "micro_batch" in changes:
            keys |= {"train_micro_batch_size_per_gpu": "auto", "train_batch_size": "auto"}
            keys |= {"gradient_accumulation_steps": "auto"}
        if job.sharding is None:
            keys |= dict.fromkeys(("bf16.enabled", "fp16.enabled", "gradient_clipping"), "auto")
        keys |= {"zero_optimization.stage": config["zero"]} if "zero" in changes else {}
        for part, on in (("optimizer", ("optimizer", "full")), ("param", ("full",))):
            if "offload" in changes:
                device = "cpu" if config["offload"] in on else "none"
                keys[f"zero_optimization.offload_{part}.device"] = device
    where = {"fsdp": "your FSDP config", "deepspeed": "your DeepSpeed config"}.get(
        job.sharding or "", "a new DeepSpeed config, for the Trainer's `deepspeed`"
    )
    lines = [f"    {key}: {json.dumps(value)}" for key, value in keys.items()]
    return [f"In {where}:", *lines] if lines else []


def _arguments(config: Config) -> list[str]:
    job, arguments = _job(config), _own_arguments(config)
    if not arguments:
        return []
    if job.driver == "megatron":
        flags = [
            f"no --{name}"
            if value is False
            else f"--{name}" + ("" if value is True else f" {value}")
            for name, value in arguments.items()
        ]
        return ["Among Megatron's flags:", *(f"    {flag}" for flag in flags)]
    if job.takes_flags:
        return [
            "Among its flags:",
            *(f"    --{k} {as_text(v) or None}" for k, v in arguments.items()),
        ]
    is_trainer = job.driver == "trainer"
    place = job.places.get("arguments" if is_trainer else "dataloader_workers")
    if is_trainer and not place:
        return ["In its config:", *(f"    {k}: {json.dumps(v)}" for k, v in arguments.items())]
    call = job.arguments_class if is_trainer else "the DataLoader"
    heading = f"In {place}, give {call}:" if place else f"Give {call}:"
    return [heading, *(f"    {name}={value!r}," for name, value in arguments.items())]


def _environment(config: Config) -> list[str]:
    variables = [f"    {name}={value}" for name, value in _variables(config).items()]
    return ["In its environment:", *variables] if variables else []


def changes_in_words(config: Config) -> list[str]:
    return [*_arguments(config), *_sharding(config), *_in_code(config), *_environment(config)]


def _command(config: Config) -> Export:
    command = config["evidence"]["command"]
    placeholders = _placeholders(config)
    first = config["evidence"].get("observed", {}).get("first", {})
    knobs = {name: config[name] for name in first if name not in placeholders.keys}
    export = command_export(*placeholders.run_of(config), with_knobs(command, knobs))
    env = (export.env if placeholders.vary_layout else {}) | _variables(config)
    # As in `env OMP_NUM_THREADS=4 python train.py`, where the command's own value would win.
    named = ((word, word.partition("=")[0]) for word in export.argv)
    argv = [f"{name}={env[name]}" if name in env and word != name else word for word, name in named]
    return replace(export, content=argv, argv=argv, env=env)


def exported(config: Config, target: str | None) -> Export:
    if target is None or str(target).strip().lower() == "command":
        lines = [*_arguments(config), *_sharding(config), *_in_code(config)]
        also = ("\n".join(["The command cannot carry the rest.", *lines]),) if lines else ()
        export = _command(config)
        return replace(export, notes=(*export.notes, *also))
    if "layers" not in config:
        raise InvalidInput(
            f"This search had no model, so it exports only its own command, not {target}. "
            "Leave the target out, or search again with --model."
        )
    return export_for(config, target)


def changed_files(config: Config) -> ChangedFiles:
    """Edits the command and the files that it reads, if they can hold all of the Trainer's part."""
    job, observed, export = _job(config), config["evidence"].get("observed", {}), _command(config)
    notes = [
        f"{word} sets {name} itself, so change it there."
        for word in export.argv
        for name in export.env
        if word.endswith(".sh") and os.path.isfile(word) and f"{name}=" in _text_of(word)
    ]
    changed = ChangedFiles(texts={}, originals={}, line="", difference=[], notes=())
    left = [*_arguments(config), *_sharding(config)]
    in_files = job.takes_flags or not job.places.get("arguments")
    if left and in_files and job.driver in ("trainer", "megatron"):
        try:
            changed, left = _rewritten(config, export, observed["first"]), []
        except InvalidInput:
            if job.takes_flags and job.ends_the_command:
                argv = _with_flags(export.argv, _own_arguments(config))
                changed = replace(
                    changed, texts={LINE: shell_line(argv) + "\n"}, line=shell_line(argv)
                )
                left = _sharding(config)
            else:
                notes.append(
                    "Your files could not be edited safely, so make these changes by hand."
                )
    if not (_changes(config) or names_in(config["evidence"]["command"])):
        notes.append("Nothing changed: no other setting was shown to be faster.")
    left += _in_code(config)
    by_hand = without_secrets([*left, *_environment(config)])
    texts = {CHANGES_FILE: "".join(f"{line}\n" for line in by_hand)} if by_hand else {}
    variables = launch_line(replace(export, argv=[])) if export.env else ""
    line = f"{variables} {changed.line}".strip() if changed.line else launch_line(export)
    return replace(
        changed,
        texts=changed.texts | export.files | texts,
        line=line,
        difference=[*changed.difference, *without_secrets(left)],
        notes=(*changed.notes, *notes),
    )


def _rewritten(config: Config, export: Export, before: Config) -> ChangedFiles:
    job = _job(config)
    framework = job.sharding if job.sharding in ("deepspeed", "megatron") else "torch"
    known = {"gpus": config["gpus"], "global_batch": config["global_batch"], "framework": framework}

    def layout(settings: Config) -> dict[str, Any]:
        own = {key: settings[key] for key in before if key in _READ_BY_LAYOUT}
        dp = config["gpus"] // own.get("tp", 1) // own.get("pp", 1)
        accumulation = config["global_batch"] // dp // own["micro_batch"]
        return known | {"dp": dp, "accumulation": accumulation} | own

    after = layout(config)
    if job.sharding is None and after["zero"]:
        after["framework"] = "deepspeed"
    # The readers know the layout's keys of each tool, so only the others go by name.
    others = _own_arguments({**config, **{k: before[k] for k in before if k in _READ_BY_LAYOUT}})
    if "steps_per_generation" in (every := _own_arguments(config)):
        others["steps_per_generation"] = every["steps_per_generation"]
    keys = {name.replace("-", "_"): value for name, value in others.items()}
    return with_changes(export.argv, layout(before), after, keys)


def _with_flags(argv: Sequence[str], arguments: Mapping[str, Any]) -> list[str]:
    """Sets each flag where it stands, or else at the end."""
    words = list(argv)
    for name, value in arguments.items():
        names = (word.partition("=")[0].replace("-", "_") for word in words)
        places = [at for at, each in enumerate(names) if each == f"__{name}"]
        at = places[-1] if places else len(words)
        has_value = "=" not in "".join(words[at : at + 1]) and words[at + 1 : at + 2]
        end = at + (2 if has_value and not words[at + 1].startswith("--") else 1)
        words[at:end] = [] if value is None else [f"--{name}", as_text(value)]
    return words


def _text_of(path: str) -> str:
    with open(path, errors="replace") as file:
        return file.read()
