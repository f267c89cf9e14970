"""Describe the answer of `threads`."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from autotune.jobs.timing.describe import race_sections
from autotune.reports.answer import study_command, study_sections
from autotune.reports.description import Description, Item, Note, Paste, Section
from autotune.specs.settings.threads import UNTOUCHED
from autotune.tuning.storage.studies import Record


def name_settings(settings: Mapping[str, Any], without: Sequence[str] = ()) -> str:
    """As in `./runomp, 2 x 4 threads, passive waiting`."""
    shown = {key: value for key, value in settings.items() if key not in without}
    threads, instances = shown["threads"], shown.get("instances", 1)
    count = "default threads" if threads is None else f"{threads} thread{'s' * (threads > 1)}"
    if workers := shown.get("workers"):
        count = f"{workers} worker{'s' if workers > 1 else ''} x {count}"
    wait, bind = (shown.get(key, UNTOUCHED) for key in ("wait_policy", "bind"))
    parts = [
        shown.get("phase"),
        shown.get("binary"),
        shown.get("batch") and f"batch {shown['batch']}",
        f"{instances} x {count}" if instances > 1 else count,
        wait != UNTOUCHED and f"wait {wait}",
        bind != UNTOUCHED and f"bind {bind}",
    ]
    return ", ".join(filter(None, parts))


def describe(config: Mapping[str, Any], record: Record | None = None) -> Description:
    evidence = config["evidence"]
    settings = [point["settings"] for point in evidence["curve"]]
    fixed = [key for key in ("binary", "batch") if len({s.get(key) for s in settings}) == 1]
    binaries = {each["binary"] for each in settings if "binary" in each}
    short = len({PurePath(binary).name for binary in binaries}) == len(binaries) > 0

    def name(each: Mapping[str, Any], *without: str) -> str:
        shown = {**each, "binary": PurePath(each["binary"]).name} if short else each
        return name_settings(shown, [*fixed, *without])

    engine = "" if config["command"] else f" on the {config['engine']} engine"
    caveats = ["Another engine will have another optimum."] if engine else []
    race = race_sections(
        {**evidence, "assumptions": [*evidence["assumptions"], *caveats]},
        "no count took effect"
        if evidence.get("took_effect") is False
        else name(evidence["winner"]),
        lambda each: name(each, evidence["by"]),
        "Thread curve",
    )
    launch: list[Item] = [
        Paste("Run", evidence["launch"]),
        Paste("Python", [evidence["python"]] if evidence["python"] else []),
        Note("Pinned", ["Optional, to keep it off the other CPUs:"] if evidence["pin"] else []),
        Paste("", evidence["pin"] or []),
        study_command("Check", "check", evidence),
    ]
    return Description(
        f"{evidence['subject']}{engine}, measured on {evidence['topology']}",
        [*race, Section(launch), *study_sections(record, evidence, name)],
    )
