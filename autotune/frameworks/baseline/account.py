"""Say in words what was read from the user's files, and what could not be."""

from collections.abc import Collection, Sequence

from autotune.frameworks.baseline.reading import Reading
from autotune.specs.inputs.secrets import without_secrets
from autotune.specs.models.resolve import MODEL_KEYS
from autotune.trials.placeholders import as_text

_COUNTS = {"nodes": "node(s)", "ranks_per_node": "GPUs a node", "visible_gpus": "visible GPUs"}
_COUNTS |= {"gpus": "GPUs", "data_parallel": "data-parallel ranks"}
_UNTOLD = ("learned_positions", "bias", "gpus_per_node", "implementation")
_PLAIN = ("none", 0, 1, False)


def what_was_read(reading: Reading, settings: Sequence[str], flagged: Collection[str]) -> list[str]:
    files, found, sources = reading.files, reading.found, reading.sources

    def listed(keys: Sequence[str]) -> str:
        return ", ".join(
            f"{found[key]} {_COUNTS[key]}" if key in _COUNTS else f"{key} {as_text(found[key])}"
            for key in keys
        )

    names = dict.fromkeys((*_COUNTS, *settings))
    told = [key for key in names if found.get(key) is not None and key not in _UNTOLD]
    sentences = []
    for file in dict.fromkeys(part.file for part in reversed(files.parts)):
        own = [key for key in told if key in sources and sources[key].file == file]
        parts = (part for part in files.parts if part.file == file)
        tools = dict.fromkeys(
            part.tool.title for part in parts if part.tool.kind and part.tool.keys
        )
        name = files.shown(file) + f" ({', '.join(tools)})" * bool(tools)
        sentences.append(f"From {name}: {listed(own) or 'no setting of its own'}.")
    implied = [
        k for k in told if k not in (*sources, *flagged, *MODEL_KEYS) and found[k] not in _PLAIN
    ]
    if implied:
        sentences.append(f"That implies {listed(implied)}.")
    return sentences + reading.notes


def unresolved(reading: Reading, settings: Collection[str] | None = None) -> str:
    keys = (
        key for setting, key in reading.unresolved.items() if setting in (settings or [setting])
    )
    return ", ".join(dict.fromkeys(keys))


def warnings(reading: Reading) -> list[str]:
    sentences = list(reading.files.notes)
    if keys := unresolved(reading):
        sentences.append(f"These could not be resolved, so give their values as flags: {keys}.")
    if keys := ", ".join(dict.fromkeys(reading.unmodelled)):
        sentences.append(f"These bear on memory or speed, and are not modelled: {keys}.")
    return list(map(without_secrets, sentences))
