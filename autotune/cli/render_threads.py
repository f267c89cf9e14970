"""Print the answer of `threads`."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from rich.console import Console
from rich.text import Text

from autotune.cli.render_curve import print_curves, print_lines, print_notes, score
from autotune.cli.terminal import print_labelled, study_command
from autotune.problems.cpu.problem import setting_name


def render(config: Mapping[str, Any], console: Console) -> None:
    evidence = config["evidence"]
    settings = [point["settings"] for point in evidence["curve"]]
    fixed = [key for key in ("binary", "batch") if len({s.get(key) for s in settings}) == 1]
    engine = "" if config["command"] else f" on the {config['engine']} engine"
    console.print(f"{evidence['subject']}{engine}, measured on {evidence['topology']}")
    binaries = {each["binary"] for each in settings if "binary" in each}
    short = len({PurePath(binary).name for binary in binaries}) == len(binaries) > 0

    def name(each: Mapping[str, Any], *without: str) -> str:
        shown = {**each, "binary": PurePath(each["binary"]).name} if short else each
        return setting_name(shown, [*fixed, *without])

    best = name(evidence["winner"])
    console.print(Text(f"Best: {best}, at {score(evidence, evidence['metric'])}", style="bold"))
    print_curves(console, evidence, lambda each: name(each, evidence["by"]))
    notes = evidence["assumptions"]
    if engine:
        notes = [*notes, "Another engine will have another optimum."]
    print_notes(console, {**evidence, "assumptions": notes})
    console.print()
    print_lines(console, "Run", evidence["launch"])
    print_lines(console, "Python", [evidence["python"]] if evidence["python"] else [])
    if evidence["pin"]:
        print_labelled(console, "Pinned", ["Optional, to keep it off the other CPUs:"])
        print_lines(console, " ", evidence["pin"])
    print_lines(console, "Check", [study_command("check", evidence)])
