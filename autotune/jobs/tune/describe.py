"""Describe the answer of `tune`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from autotune.jobs.timing.describe import race_sections, varied_keys
from autotune.reports.answer import study_command, study_sections
from autotune.reports.description import Description, Note, Paste, Section
from autotune.reports.words import key_values
from autotune.trials.command import as_text
from autotune.tuning.storage.studies import Record


def setting_name(settings: Mapping[str, Any], knobs: Sequence[str]) -> str:
    return " ".join(
        f"{name}={'unset' if settings[name] is None else as_text(settings[name])}" for name in knobs
    )


def name_settings(settings: Mapping[str, Any]) -> str:
    return key_values(settings)


def describe(config: Mapping[str, Any], record: Record | None = None) -> Description:
    evidence = config["evidence"]
    differing = varied_keys(evidence["curve"])
    varied = [key for key in config if key in differing]  # in the order of the user's space
    inside = [key for key in varied if key != evidence["by"]] or varied
    name, name_in_group = (partial(setting_name, knobs=keys) for keys in (varied, inside))
    sections = race_sections(evidence, name(config), name_in_group, "Settings", _guard(evidence))
    if evidence["launch"]:
        check = study_command("Check", "check", evidence)
        sections.append(Section([Paste("Run", evidence["launch"]), check]))
    return Description("", [*sections, *study_sections(record, evidence, name)])


def _guard(evidence: Mapping[str, Any]) -> list[Note]:
    if not (guard := evidence.get("guard")):
        return []
    value = evidence["figures"][guard]
    held = f"{value:g}" if isinstance(value, int | float) else "unchanged"
    return [Note("Guard", ["Held in each of its runs:", f"{guard} is {held}."])]
