"""`autotune export`."""

from typing import Annotated

import typer

from autotune.cli.options import Json, Storage, StudyName

_TARGETS = (
    "A framework or an engine, as in deepspeed or vllm; slurm; baseline, for your own files with "
    "the new layout in them; or command, for your own, filled in. Default: the answer's own."
)


def command(
    study: StudyName,
    to: Annotated[str | None, typer.Option(metavar="TARGET", help=_TARGETS)] = None,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FOLDER", help="Default: the study's own folder."),
    ] = None,
    storage: Storage = None,
    as_json: Json = False,
) -> None:
    """Write a study's answer as a framework's own config, with its launch line.

    Example: autotune export my-study --to deepspeed --output run/
    """
    from autotune.api.exporting import export_study
    from autotune.cli.terminal import open_console, print_json, print_labelled, print_to_paste

    exported = export_study(study, storage, to, output, write=bool(output) or not as_json)
    if as_json:
        print_json(exported.content)
        return
    console = open_console()
    for line in exported.difference:
        colours = {"+": "green", "-": "red", "@": "dim"}
        style = "" if line[:3] in ("+++", "---") else colours.get(line[0], "")
        console.print(line, style=style, markup=False, highlight=False, soft_wrap=True)
    for path in exported.paths:
        print_to_paste(console, str(path), "Wrote")
    for note in exported.notes:
        print_labelled(console, "Note", [note])
    for line in exported.launch:
        print_to_paste(console, line, "Launch")
