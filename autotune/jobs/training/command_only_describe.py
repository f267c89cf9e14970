"""Describe the answer of a search that had a command and no model."""

from collections.abc import Mapping
from typing import Any

from autotune.reports.description import (
    Cell,
    Description,
    Headline,
    Item,
    Note,
    Row,
    Section,
    Table,
)
from autotune.reports.figures import count, figure
from autotune.reports.sections import status_cell, study_command, study_sections
from autotune.reports.words import status_word
from autotune.specs.inputs.settings import declared
from autotune.specs.settings.training import Layout
from autotune.trials.placeholders import as_text
from autotune.tuning.storage.studies import Record

Config = Mapping[str, Any]


def is_command_only(config: Config) -> bool:
    evidence = config.get("evidence") or {}
    return (
        evidence.get("kind") == "search" and "command" in evidence and "comparison" not in evidence
    )


def name_settings(settings: Config) -> str:
    named = (
        f"{key} {as_text(settings[key])}"
        for key in declared(Layout)
        if settings.get(key) is not None
    )
    return ", ".join(named) or "as it is"


def describe(config: Config, record: Record | None = None) -> Description:
    evidence, figures = config["evidence"], config["evidence"]["figures"]
    tiles = [
        (figure(figures["samples_per_second"]), "samples/s"),
        (figure(figures["step_seconds"]), "s a step"),
    ]
    if tokens := figures.get("tokens_per_second"):
        tiles.append((count(tokens), "tokens/s"))
    speed = f"{', '.join(' '.join(tile) for tile in tiles)}, measured"
    chosen = {key for entry in evidence["alternatives"] for key in entry["settings"]}
    winner = {
        "settings": {k: config[k] for k in chosen} or config,
        "status": "ok",
        "figures": figures,
    }
    rows = [Row(_cells(entry), entry is winner) for entry in (winner, *evidence["alternatives"])]
    ends = ", ".join(f"{n} {status_word(end)}" for end, n in evidence["trials"].items())
    tied = "; ".join(map(name_settings, evidence["ties"]))
    notes: list[Item] = [
        Note("Why", [*evidence["why"], "Name a model to have layouts predicted, and MFU shown."]),
        Note("Trials", [f"{ends}; {evidence['stopped']}.", *[f"Tied: {tied}."] * bool(tied)]),
        Note("Warning", evidence["warnings"], "warning"),
        study_command("Next", "export", evidence),
    ]
    ranks = "CPU ranks" if config["device"] == "cpu" else "GPU" + "s" * (config["gpus"] > 1)
    batch = f", batch {config['global_batch']}" if "global_batch" in config else ""
    return Description(
        f"Your command on {config['gpus']} {ranks}{batch}",
        [
            Section([Note("Assumed", evidence["assumptions"])]),
            Section([Headline(name_settings(config), speed, "measured", tiles)]),
            Section([Table(("measured", "samples/s", "s a step", "GiB"), rows)]),
            Section(notes),
            *study_sections(record, evidence, name_settings),
        ],
    )


def _cells(entry: Config) -> list[str | Cell]:
    name, figures = name_settings(entry["settings"]), entry["figures"]
    if entry["status"] != "ok":
        return [name, status_cell(entry["status"], entry["why"]), "", ""]
    memory = figures["peak_memory_gib"] or figures["tensor_memory_gib"]
    speeds = figure(figures["samples_per_second"]), figure(figures["step_seconds"])
    return [name, *speeds, figure(memory) if memory else "-"]
