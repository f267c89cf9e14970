"""The `autotune` command: its subcommands, and how errors become exit codes."""

import gc
import inspect
import itertools
import re
import signal
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from autotune.cli import predictions, searches, studies
from autotune.cli.progress import Heartbeat
from autotune.cli.streams import prepare_streams
from autotune.errors import InvalidInput, NothingFits
from autotune.specs.inputs.secrets import without_secrets
from autotune.tuning.storage.address import checked_address, without_password

_COMMANDS: dict[str, dict[str, Callable[..., None]]] = {
    "Find the best": {
        "search": searches.search_command,
        "inference": searches.inference_command,
        "threads": searches.threads_command,
        "tune": searches.tune_command,
    },
    "Use a study": {
        "show": studies.show_command,
        "export": studies.export_command,
        "report": studies.report_command,
        "dashboard": studies.dashboard_command,
        "check": studies.check_command,
    },
    "Predict and check predictions": {
        "estimate": predictions.estimate_command,
        "validate": predictions.validate_command,
        "calibrate": predictions.calibrate_command,
        "hardware": predictions.hardware_command,
    },
}

_HELP_FLAGS = ["-h", "--help"]


class _Group(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Answers `COMMAND --help` before any value is read, and `--help-all` too."""
        command = self.commands.get(args[0]) if len(args) == 2 else None
        if command and args[1] == "--help-all":
            command.epilog = None
            for parameter in command.params:
                parameter.hidden = False  # type: ignore[attr-defined]
        if command and args[1] in (*_HELP_FLAGS, "--help-all"):
            command.make_context(args[0], ["--help"], parent=ctx)  # prints the help and exits
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        """Turns errors into exit codes."""
        try:
            return super().invoke(ctx)
        except InvalidInput as error:
            typer.echo(without_secrets(f"Error: {error}"), err=True)
            raise typer.Exit(2) from None
        except OSError as error:  # such as a full disk
            where = f"Cannot use {error.filename}: " if error.filename else ""
            typer.echo(f"Error: {where}{error.strerror or error}.", err=True)
            raise typer.Exit(2) from None
        except NothingFits as error:
            typer.echo(without_secrets(str(error)), err=True)
            raise typer.Exit(1) from None
        except KeyboardInterrupt:
            raise typer.Exit(130) from None


app = typer.Typer(
    name="autotune",
    cls=_Group,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": _HELP_FLAGS},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"autotune {version('parallel-autotune')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Find the fastest parallelism and threading configuration for a model.

    Example: autotune search --model gpt-4b --gpus 8
    """


class _Command(TyperCommand):
    def invoke(self, ctx: Any) -> Any:
        # The dashboard serves until it is stopped, so it has no progress to show.
        with nullcontext() if self.name == "dashboard" else Heartbeat():
            return super().invoke(ctx)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuses to take a stray word, as in `--tp 2 4`, for a program to run."""
        has_dashes = "--" in args
        _check_storage(args[: args.index("--")] if has_dashes else args)
        rest = super().parse_args(ctx, [*args])
        after = args[args.index("--") + 1 :] if has_dashes else []
        if after and [ctx.params.get("space"), *(ctx.params.get("program") or ())] == after:
            ctx.params |= {"space": None, "program": after}  # `tune` was given no file
        if not has_dashes and (words := ctx.params.get("user_command")):
            raise typer.BadParameter(
                f"{words[0]!r} belongs to no flag. Write a list without spaces, as in --tp 2,4, "
                "and your own command after --."
            )
        return rest


def _check_storage(args: list[str]) -> None:
    """Comes before parsing, whose errors would repeat the later words of an unquoted address."""
    for previous, word in itertools.pairwise(["", *args]):
        if previous == "--storage" or word.startswith("--storage="):
            checked_address(word.removeprefix("--storage="))
        elif re.match(r"[\w+]+://", word) and without_password(word) != word:
            raise InvalidInput("A database URL belongs right after --storage.")


def _help(command: Callable[..., None]) -> str:
    """Its docstring, with each paragraph on one line, so that it wraps at the terminal's width."""
    paragraphs = (inspect.getdoc(command) or "").split("\n\n")
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)


for _panel, _commands in _COMMANDS.items():
    for _name, _command in _commands.items():
        _texts: Any = {"help": _help(_command), "epilog": getattr(_command, "epilog", None)}
        app.command(_name, cls=_Command, rich_help_panel=_panel, **_texts)(_command)


def main() -> None:
    prepare_streams()
    # A scheduler's or a container's request to stop gets the same clean end as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A search makes many small objects and few cycles, so frequent collection only costs time.
    gc.set_threshold(1_000_000)
    # Typer builds every flag of every command that it holds.
    named = [each for each in app.registered_commands if [each.name] == sys.argv[1:2]]
    app.registered_commands = named or app.registered_commands
    try:
        app(prog_name="autotune")
    finally:
        gc.freeze()  # or Python would search all objects for cycles as it exits
