"""Print the result of `check`."""

from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.text import Text

from autotune.cli.terminal import describe, print_labelled
from autotune.reports.figures import figure, unit_of

_HEADLINES = {
    "holds": ("{} holds: no regression.", "bold green"),
    "regressed": ("{} has regressed.", "bold red"),
    "failed": ("The winner of {} no longer passes.", "bold red"),
}


def render(result: Mapping[str, Any], console: Console) -> None:
    headline, style = _HEADLINES[result["verdict"]]
    console.print(Text(headline.format(result["study"]), style=style))
    console.print()
    print_labelled(console, "Winner", [describe(result["settings"]) or "the default"])
    for label, key in (("Stored", "stored"), ("Now", "measured")):
        if score := result[key]:
            runs = f"the median of {score['runs']} runs" if score["runs"] > 1 else "in one run"
            text = f"{figure(score['median'])} {unit_of(result['metric'])}, {runs}"
            print_labelled(console, label, [text])
    if failure := result["failure"]:
        print_labelled(console, "Now", [f"{failure['status']}: {failure['reason']}"], style="red")
        print_labelled(console, "Log", [failure["log"]] if failure["log"] else [])
    else:
        print_labelled(console, "Change", _on_change(result))
    lines = [
        f"{each['what']}: {each['before'] or 'absent'} -> {each['now'] or 'absent'}"
        for each in result["changes"]
    ]
    print_labelled(console, "Changed", ["\n".join(lines) or "Nothing in the recorded environment."])
    print_labelled(console, "Warning", result["warnings"], style="yellow")


def _on_change(result: Mapping[str, Any]) -> list[str]:
    loss, margin, tolerance = result["loss"], result["margin"], result["tolerance"]
    noise = "" if margin is None else f", give or take {margin:.1%}"
    sentences = [
        f"{abs(loss):.1%} {'worse' if loss > 0 else 'better'}{noise}.",
        f"The tolerance is {tolerance * 100:g}%.",
    ]
    if loss > tolerance and result["passed"]:
        sentences.append("Noise can explain that much; more --trials would tell.")
    if loss > tolerance and result["warnings"]:
        sentences.append("The machine was busy, so check again when it is idle.")
    return sentences
