"""Print the answer of `tune`."""

from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.text import Text

from autotune.cli.render_curve import print_curves, print_lines, print_notes, score
from autotune.cli.terminal import print_labelled, study_command
from autotune.problems.command.problem import setting_name


def render(config: Mapping[str, Any], console: Console) -> None:
    evidence = config["evidence"]
    settings = [point["settings"] for point in evidence["curve"]]
    knobs = [key for key in config if key != "evidence"]
    varied = [key for key in knobs if len({repr(each[key]) for each in settings}) > 1] or knobs
    best = f"Best: {setting_name(config, varied)}, at {score(evidence, evidence['metric'])}"
    console.print(Text(best, style="bold"))
    inside = [key for key in varied if key != evidence["by"]] or varied
    print_curves(console, evidence, lambda each: setting_name(each, inside))
    if guard := evidence.get("guard"):
        value = evidence["figures"][guard]
        held = (
            f"{guard} is {value:g}." if isinstance(value, int | float) else f"{guard} is unchanged."
        )
        print_labelled(console, "Guard", ["Held in each of its runs:", held])
    print_notes(console, evidence)
    if evidence["launch"]:
        console.print()
        print_lines(console, "Run", evidence["launch"])
        print_lines(console, "Check", [study_command("check", evidence)])
