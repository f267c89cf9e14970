"""Groups of flags that several commands share.

A flag's value goes to the API as text under its own name, and is checked there. So a flag, a
keyword argument and a table's cell accept the same values and get the same messages.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import typer

_Command = TypeVar("_Command", bound=Callable[..., Any])


@dataclass(frozen=True)
class Flag:
    name: str
    metavar: str
    help: str


@dataclass(frozen=True)
class Group:
    title: str
    flags: tuple[Flag, ...]

    def without(self, *names: str) -> "Group":
        return Group(self.title, tuple(flag for flag in self.flags if flag.name not in names))


def with_flags(*groups: Group) -> Callable[[_Command], _Command]:
    """Adds the groups' flags to a command, which takes them in `**values` (None if not given)."""

    def decorate(command: _Command) -> _Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        added = [_parameter(flag, group.title) for group in groups for flag in group.flags]
        command.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in own + added}
        return command

    return decorate


def _parameter(flag: Flag, panel: str) -> inspect.Parameter:
    option = typer.Option(
        "--" + flag.name.replace("_", "-"),
        metavar=flag.metavar,
        help=flag.help,
        rich_help_panel=panel,
    )
    return inspect.Parameter(
        flag.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[str | None, option],
    )


Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")]
StudyName = Annotated[str, typer.Argument(metavar="STUDY", help="Its name, or its journal file.")]
_STORAGE_HELP = "A journal file or a database URL. Default: a file under studies/."
Storage = Annotated[str | None, typer.Option("--storage", metavar="FILE|URL", help=_STORAGE_HELP)]
UserCommand = Annotated[
    list[str] | None,
    typer.Argument(metavar="[-- COMMAND...]", help="Your own program, to run in each trial."),
]

MODEL = Group(
    "Model",
    (
        Flag("model", "NAME", "A preset, a Hub name, or a config.json or its folder."),
        Flag("family", "NAME", "For a shape in place of --model: gpt or llama."),
        Flag("layers", "N", "Transformer blocks."),
        Flag("hidden", "N", "Width of the residual stream."),
        Flag("heads", "N", "Attention heads."),
        Flag("kv_heads", "N", "Key and value heads."),
        Flag("head_dim", "N", "Width of one head."),
        Flag("ffn_hidden", "N", "Width of the MLP, or of one expert."),
        Flag("vocab", "N", "Vocabulary size."),
        Flag("tied_embeddings", "BOOL", "Whether the head shares the token table."),
        Flag("experts", "N", "Experts in each layer."),
        Flag("experts_per_token", "N", "Experts that each token visits."),
    ),
)
HARDWARE = Group(
    "Hardware",
    (
        Flag("gpus", "N", "GPUs in all. Default: those detected."),
        Flag("gpu", "NAME", "From `autotune hardware`, or a file. Default: detected."),
        Flag("gpus_per_node", "N", "GPUs in each node."),
        Flag("inter_node_gbps", "X", "Network speed of a whole node, in Gbit/s."),
        Flag("node_memory_gib", "X", "RAM in each node."),
        Flag("node_cores", "N", "Physical cores in each node."),
        Flag("device", "NAME", "cuda, or cpu to run the ranks as CPU processes."),
        Flag("memory_limit", "GIB", "Memory that each rank may use, as in 20 or 512MiB."),
    ),
)
PROFILE = Flag("profile", "FILE", "Constants from `autotune calibrate`.")
STUDY = Group(
    "Study",
    (
        Flag("study", "NAME", "Names the study. The same command again resumes it."),
        Flag("storage", "FILE|URL", _STORAGE_HELP),
        Flag("trials", "N", "Most runs in the study, repeats included."),
        Flag("timeout", "SECONDS", "Time for the whole search."),
        Flag("trial_timeout", "SECONDS", "Time for each trial."),
        Flag("seed", "N", "Seeds the order of trials."),
        Flag("jobs", "N", "Trials side by side, on separate GPUs or cores."),
    ),
)
SLURM = Group(
    "Cluster",
    (
        Flag("launcher", "NAME", "local, or slurm to run each trial as a job."),
        Flag("partition", "NAME", "Slurm partition."),
        Flag("account", "NAME", "Slurm account."),
        Flag("time_limit", "TIME", "Slurm time limit of each job."),
        Flag("slurm_options", "TEXT", 'More for sbatch, as in "--qos=high".'),
    ),
)
