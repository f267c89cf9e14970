"""Find the command of a script that trains or serves, and the launchers that stand before it."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from autotune.errors import InvalidInput
from autotune.frameworks import launchers
from autotune.frameworks.accelerate import reader as accelerate
from autotune.frameworks.axolotl import reader as axolotl
from autotune.frameworks.baseline import registry
from autotune.frameworks.llama_factory import reader as llama_factory
from autotune.frameworks.llamacpp import reader as llamacpp
from autotune.frameworks.swift import reader as swift
from autotune.frameworks.transformers.reader import OWN_PROGRAM
from autotune.frameworks.user_files.documents import Tree
from autotune.frameworks.user_files.keys import Tool
from autotune.frameworks.user_files.sections import Flags, Section, Variables
from autotune.frameworks.user_files.shell import Command, Script, Trace
from autotune.frameworks.user_files.shell_words import Scope, statements
from autotune.frameworks.user_files.text import UNKNOWN, Text

DOCUMENT = re.compile(r"\.(jsonc?|ya?ml|hjson|py)$", re.I)
_DIRECTIVE = re.compile(r"^#SBATCH[ \t]+([^\r\n]*)", re.M)
_SCRIPT_OF_A_TOOL = re.compile(r"(trl/scripts|swift/cli|axolotl/cli)/\w+(?=\.py$)")
_CONTAINER_GPUS = re.compile(r'(?:--gpus=)?"?(device=)?(\d[\d,]*)"?')
_CONFIG_FLAGS = ["config", "config_file", "config_path", "cfg", "train_config"]
_CONFIG_FLAGS += ["training_args", "args_file", "train_args_file"]
_SLURM_OPTIONS = {"-N": "--nodes", "-n": "--ntasks", "-G": "--gpus", "-C": "--constraint"}
_SLURM_OPTIONS |= {"-c": "--cpus-per-task"}
_START_THEIR_RANKS = {llama_factory.TOOL: launchers.TORCHRUN_VARIABLES}
_START_THEIR_RANKS |= dict.fromkeys((swift.TOOL, swift.MEGATRON), swift.VARIABLES)
_TAKE_A_FILE = (llama_factory.TOOL, axolotl.TOOL)
_PRINTERS = ("echo", "printf")
# These neither train nor heed a job's variables.
_UTILITIES = {*_PRINTERS, "set", "mkdir", "cp", "mv", "rm", "ls", "cat", "tee", "date", "sleep"}
_UTILITIES |= {"wait", "touch", "chmod", "which", "grep", "pkill", "pip", "pip3", "conda", "module"}


@dataclass(kw_only=True)
class Launch:
    command: Command
    sections: list[tuple[Tool, Section]] = field(default_factory=list)  # its program's is last
    program: str = ""  # the name of its file, unless it is a tool's own command
    documents: list[Text] = field(default_factory=list)  # the paths of those that its program reads

    @property
    def tool(self) -> Tool:
        return self.sections[-1][0]

    @property
    def weight(self) -> int:
        """How sure we are that this is the command that the script is about."""
        known = {key.name_in(s.values) for tool, s in self.sections for key in tool.keys}
        tools = sum(tool.kind is not None and tool is not OWN_PROGRAM for tool, _ in self.sections)
        links = sum(
            n in s.values for t, s in self.sections for link in t.links for n in link.names.split()
        )
        is_job = tools or links or len(known) > 1
        return len(known - {None}) + 3 * (tools + links) + len(self.documents) if is_job else 0

    def rank(self, kind: str) -> tuple[int, ...]:
        is_known = self.tool is not OWN_PROGRAM or len(self.sections) > 1
        return self.tool.kind == kind, is_known, -self.command.exits, self.weight


@dataclass(frozen=True, kw_only=True)
class Launches:
    """The launch of a script that is read, and what else the script does."""

    chosen: Launch
    position: int  # among the script's commands
    jobs: int  # how many different ones it launches
    trace: Trace
    others: list[str]  # all the text that other programs are given
    asides: list[str]  # what the script prints, and the variables that other programs inherit


def launches_of(
    text: Text,
    open_file: Callable[[str, str], Text | None],
    kind: str,
    position: int | None,
    node_gpus: int | None,
) -> Launches:
    """Reads the command at `position`, or else the likeliest of those that `kind` is for."""
    directives = _directives(text)
    scope = Scope(_slurm_variables(directives), node_gpus=node_gpus)
    script = Script(open_file, launchers.VARIABLES, scope)
    trace = script.follow(text)
    commands = trace.commands
    if commands and all(command.words[0].string.startswith("--") for command in commands):
        flags = [word for each in commands for word in each.words]  # alone, with no program
        commands = [replace(commands[0], words=flags, start=Text())]
    found = {n: _launch(c) for n, c in enumerate(commands) if _is_program(c)}
    variables = Variables({k: Text.joined(v) for k, v in scope.values.items()})
    if not found and registry.marks_of(llamacpp.TOOL, variables.values):  # a file of variables
        command = Command(words=[], start=Text(), environment={}, exports=0, folder="", exits=0)
        found = {0: Launch(command=command, sections=[(llamacpp.TOOL, variables)])}
    ranks = {n: each.rank(kind) for n, each in found.items() if each.weight}
    position = max(ranks, key=ranks.__getitem__, default=None) if position is None else position
    if position not in ranks:
        raise InvalidInput(
            "it has no command that trains or serves with flags that we know, such as those of "
            "torchrun, deepspeed, accelerate launch, the Trainer, Megatron, vLLM or SGLang."
        )
    launch = found.pop(position)
    rivals = [each for n, each in found.items() if ranks.get(n, ())[:-1] == ranks[position][:-1]]
    others, asides = _all_else(launch, commands, trace)
    _add_surroundings(launch, directives)
    return Launches(
        chosen=launch,
        position=position,
        jobs=len({_line(each.command.words) for each in (launch, *rivals)}),
        trace=trace,
        others=others,
        asides=asides,
    )


def _is_program(command: Command) -> bool:
    words = [word.string for word in command.words[:5]]
    if "install" in words or words[:2] == ["command", "-v"] or words[1:] == ["--version"]:
        return False
    return words[0] not in _UTILITIES or words[1:2] == ["run"]


def _all_else(
    launch: Launch, commands: Sequence[Command], trace: Trace
) -> tuple[list[str], list[str]]:
    """Returns the `others` and the `asides` of a launch."""
    read = {id(word) for _, s in launch.sections if isinstance(s, Flags) for word in s.words}
    read |= {id(word) for word, _, _ in _variables_among(launch.command.words)}
    others = [word.string for word in launch.command.words if id(word) not in read]
    asides: list[str] = []
    exports = 0
    for command in (each for each in commands if each is not launch.command):
        is_printed = command.words[0].string in _PRINTERS
        (asides if is_printed else others).append(_line(command.words))
        if _is_program(command):
            others += [value.string for value in command.environment.values()]
            exports = command.exports
    # An export counts twice, since to change one is worse than to change a message.
    return others + trace.uses, [*asides, *map(repr, 2 * trace.exports[:exports])]


def compose_script(tree: Tree) -> Text | None:
    """Returns the commands of a Docker Compose file's services as a script."""
    lines = []
    for service in re.findall(r"^(services\.[^.]+)\.command$", "\n".join(tree.values), re.M):
        words = _container_options(tree, service)
        for key in (f"{service}.{name}" for name in ("image", "entrypoint", "command")):
            words += map(_quoted, tree.items_of(key))
            if text := tree.text_of(key):  # its lines are one command
                words.append(
                    Text(re.sub(r"\\?\r?\n", lambda m: " " * len(m[0]), text.string), text.origins)
                )
        lines.append(Text.joined(words, " "))
    return Text.joined(lines, "\n") if lines else None


def _container_options(tree: Tree, service: str) -> list[Text]:
    """Returns a service's GPUs and variables as the words of `docker run`."""
    words = [Text.implied("docker run"), *map(_quoted, tree.items_of(f"{service}.environment"))]
    for name in launchers.VARIABLES:
        if value := tree.text_of(f"{service}.environment.{name.lower()}"):
            words.append(Text.joined([Text.implied(f"{name}="), _quoted(value)]))
    for device in tree.parts_of(f"{service}.deploy.resources.reservations.devices"):
        if number := device.text_of("count"):
            words += [Text.implied("--gpus"), number]
        elif ids := device.items_of("device_ids"):
            words.append(Text.joined([Text.implied("--gpus device="), Text.joined(ids, ",")]))
    return words


def _quoted(item: Text) -> Text:
    """Returns one word, in which variables are still filled in."""
    quote = Text.implied("'" if re.search(r'["`]|\$\$', item.string) else '"')
    return Text.joined([quote, item, quote])


def _variables_among(words: Sequence[Text]) -> Iterator[tuple[Text, str, Text]]:
    """Yields each word that sets a variable, as after `env` or `docker run -e`, with both parts.

    A container's `--gpus 2` or `--gpus device=0,1` counts as one too.
    """
    is_container = any(_name(word.string) in ("docker", "podman") for word in words[:3])
    for before, word in pairwise(words):
        name, sign, _ = word.string.removeprefix("--env=").partition("=")
        if sign and name in launchers.VARIABLES:
            yield word, name, word[word.string.index(name) + len(name) + 1 :]
        gpus = _CONTAINER_GPUS.fullmatch(word.string)
        if gpus and is_container and "--gpus" in (before.string, name):
            name = "NVIDIA_VISIBLE_DEVICES" if gpus[1] else "GPU_COUNT"
            yield word, name, word[gpus.start(2) : gpus.end(2)]


def _line(words: Iterable[Text]) -> str:
    return "\0".join(word.string for word in words)


def _add_surroundings(launch: Launch, directives: Flags) -> None:
    command = launch.command
    environment = command.environment | {
        name: value for _, name, value in _variables_among(command.words)
    }
    tools = [launchers.CONTAINER, launchers.ENVIRONMENT]
    if not launch.program and all(tool.kind is None for tool, _ in launch.sections[:-1]):
        tools += filter(None, [_START_THEIR_RANKS.get(launch.tool)])
    own = [(tool, Variables(environment, command.start)) for tool in tools]
    launch.sections[:0] = [(launchers.SLURM, directives), *own]


def _directives(text: Text) -> Flags:
    lines = (text[match.start(1) : match.end(1)] for match in _DIRECTIVE.finditer(text.string))
    return _slurm_flags(Scope().fields(w for line in lines for w in statements(line)[0].words))


def _slurm_flags(words: Sequence[Text]) -> Flags:
    """Slurm's -N and -n differ, and a short option's value may follow it at once."""
    spelt: list[Text] = []
    for word in words:
        if name := _SLURM_OPTIONS.get(word.string[:2]):
            spelt += [word[:2].giving(name), *filter(None, [word[2:]])]
        else:
            spelt.append(word)
    flags = Flags(spelt)
    flags.words = words
    return flags


def _slurm_variables(directives: Flags) -> dict[str, list[Text]]:
    variables: dict[str, list[Text]] = {}
    for key, names in {
        "nodes": "NNODES JOB_NUM_NODES",
        "ntasks": "NTASKS",
        "ntasks_per_node": "NTASKS_PER_NODE",
        "gpus_per_task": "GPUS_PER_TASK",
        "cpus_per_task": "CPUS_PER_TASK",
        "gpus": "GPUS",
        "gres": "GPUS_ON_NODE GPUS_PER_NODE",
        "gpus_per_node": "GPUS_ON_NODE GPUS_PER_NODE",
    }.items():
        if value := directives.text_of(key):
            number = value[value.string.rfind(":") + 1 :]
            variables |= {f"SLURM_{name}": [number] for name in names.split()}
            variables["SLURM_JOB_ID"] = [Text.implied("0")]  # so that a test for Slurm finds it
    return variables | {f"export {name}": [] for name in variables}


def _launch(command: Command) -> Launch:
    """Cuts a command where each wrapper and launcher, and then its program, begins."""
    words, launch = command.words, Launch(command=command)
    names = [_name(word.string) for word in words]
    owner: Tool | None = None
    program: Tool | None = None
    start = at = 0
    while at < len(words) and not (program or launch.program):
        length, launcher, program = _start_at(names, at)
        is_script = names[at].endswith(".py") or _is_module(names, at, owner)
        is_script |= owner not in (None, launchers.SLURM, launchers.WRAPPER) and _is_operand(
            names, at
        )
        if is_script and not (launcher or program):
            later = (n for n in range(at + 1, len(names)) if not re.match(r"--\w", names[n - 1]))
            if any(any(_start_at(names, n)[1:]) for n in later):
                launcher = launchers.WRAPPER
            else:
                launch.program = names[at]
        if launcher or program or launch.program:
            if owner:
                own = words[start : at - (names[at - 1] in ("-m", "--module"))]
                launch.sections.append(
                    (owner, (_slurm_flags if owner is launchers.SLURM else Flags)(own))
                )
            owner, start = launcher, at + length
        at += length
    if owner:  # its program was not told apart, so the words hold both's flags
        launch.sections.append((owner, Flags(words[start:])))
    _add_program(launch, words[start:], program)
    return launch


def _name(word: str) -> str:
    """Of a program, without its folder, or of an image, without its tag."""
    if script := _SCRIPT_OF_A_TOOL.search(word):
        return script[0].replace("/", ".")
    return word if word.startswith("-") else os.path.basename(word).partition(":")[0]


def _start_at(names: Sequence[str], at: int) -> tuple[int, Tool | None, Tool | None]:
    """Returns how many words name a launcher or a program here, and which."""
    is_value = at > 0 and re.match(r"--\w", names[at - 1]) and names[at] == "deepspeed"
    for length in () if is_value else (2, 1)[at + 2 > len(names) :]:
        name = " ".join(names[at : at + length])
        launcher, program = registry.LAUNCHERS.get(name), registry.program_named(name)
        if launcher or program:
            return length, launcher, program
    return 1, None, None


def _is_operand(names: Sequence[str], at: int) -> bool:
    """Whether no flag takes this word, so that it is the program, unless a script follows."""
    if names[at].startswith("-") or (names[at - 1].startswith("-") and "=" not in names[at - 1]):
        return False
    return not any(name.endswith(".py") or name == "-m" for name in names[at + 1 :])


def _is_module(names: Sequence[str], at: int, owner: Tool | None) -> bool:
    follows = at > 0 and names[at - 1] in ("-m", "--module") and not names[at].startswith("-")
    return follows and (owner is not launchers.SLURM or names[at - 2].startswith("python"))


def _add_program(launch: Launch, words: Sequence[Text], named: Tool | None) -> None:
    flags = Flags(words, overrides=True)
    tool = named or registry.tool_of(flags.values, flags=True) or OWN_PROGRAM
    if named and named.kind == "inference" and flags.positional:
        flags.name_positional("model")
    elif named:  # a trainer's own command passes these on to its launcher
        if flags.values.keys() & {"num_processes", "config_file", "use_deepspeed", "use_fsdp"}:
            launch.sections.append((accelerate.TOOL, Flags(words)))
        elif "nproc_per_node" in flags.values:
            launch.sections.append((launchers.TORCHRUN, Flags(words)))
    if tool.kind == "search" and (launch.sections or tool is not OWN_PROGRAM or launch.program):
        configs = [flags.text_of(key) for key in _CONFIG_FLAGS if not named or key != "config_file"]
        paths = [*flags.positional, *filter(None, configs)]
        # A path that is wholly unknown counts where nothing else can stand.
        is_config = flags.positional[:1] if named in _TAKE_A_FILE else []
        launch.documents += [
            path
            for path in paths
            if DOCUMENT.search(path.string)
            or (UNKNOWN.fullmatch(path.string) and path in (*configs, *is_config))
        ]
    if module := flags.text_of("module"):  # torchtitan's recipe
        launch.documents.append(module.giving(module.string.replace(".", "/") + ".py"))
    launch.sections.append((tool, flags))
