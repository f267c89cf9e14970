"""Find the command of a script that trains or serves, and the launchers that stand before it."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from autotune.errors import InvalidInput
from autotune.frameworks import launchers
from autotune.frameworks.accelerate import reader as accelerate
from autotune.frameworks.baseline import registry
from autotune.frameworks.llamacpp import reader as llamacpp
from autotune.frameworks.user_files.keys import Tool
from autotune.frameworks.user_files.sections import Flags, Section, Variables
from autotune.frameworks.user_files.shell import Command, Script
from autotune.frameworks.user_files.shell_syntax import statements
from autotune.frameworks.user_files.shell_words import fields
from autotune.frameworks.user_files.text import UNKNOWN, Text, readable

_DIRECTIVE = re.compile(r"^#SBATCH[ \t]+([^\r\n]*)", re.M)
_DOCUMENT = re.compile(r"\.(json|ya?ml|py)$", re.I)
_CONFIG_FLAGS = ("config", "config_file", "config_path", "cfg", "training_args", "args_file")


@dataclass
class Launch:
    sections: list[tuple[Tool, Section]] = field(default_factory=list)
    documents: list[tuple[str, Tool | None]] = field(default_factory=list)  # that its program reads
    written: Mapping[str, Text] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def weight(self) -> int:
        """How sure we are that this is the command that the script is about."""
        known = (key.name_in(s.values) for tool, s in self.sections for key in tool.keys)
        tools = sum(
            tool not in (registry.OWN_PROGRAM, launchers.SLURM) for tool, _ in self.sections
        )
        links = (
            n in s.values for t, s in self.sections for link in t.links for n in link.names.split()
        )
        return len(set(filter(None, known))) + 3 * (tools + sum(links)) + len(self.documents)


def launch_of(text: Text, open_file: Callable[[str], Text | None]) -> Launch:
    directives = _directives(text)
    script = Script(open_file, _slurm_variables(directives))
    script.follow(text)
    commands = [each for each in script.commands if " install " not in _line(each)[:60]]
    variables = Variables({k: Text.joined(v) for k, v in script.variables.items()})
    if not commands and registry.marks_of(llamacpp.TOOL, variables.values):
        return Launch([(llamacpp.TOOL, variables)])
    if commands and all(command.words[0].string.startswith("--") for command in commands):
        commands = [Command([word for each in commands for word in each.words], {})]  # flags alone
    launches = [(_launch(command), command) for command in commands]
    launch, command = max(launches, key=lambda pair: pair[0].weight, default=(Launch(), None))
    if command is None or not launch.weight:
        raise InvalidInput(
            "it has no command that trains or serves with flags that we know, such as those of "
            "torchrun, deepspeed, accelerate launch, the Trainer, Megatron, vLLM or SGLang."
        )
    rivals = {_line(other) for each, other in launches if each.weight == launch.weight}
    if len(rivals) > 1:
        launch.notes.append(f"it launches {len(rivals)} jobs, and only the first was read.")
    launch.written = script.written
    launch.sections[:0] = [
        (launchers.SLURM, directives),
        (launchers.ENVIRONMENT, Variables(command.environment)),
    ]
    return launch


def _line(command: Command) -> str:
    return " ".join(word.string for word in command.words)


def _directives(text: Text) -> Flags:
    lines = (text[match.start(1) : match.end(1)] for match in _DIRECTIVE.finditer(text.string))
    words = [word for line in lines for word in statements(line)[0].words]
    return _slurm_flags([each for word in words for each in fields(word, {})])


def _slurm_flags(words: Sequence[Text]) -> Flags:
    """Slurm's -N and -n differ, and a short option's value may follow it at once."""
    spelt: list[Text] = []
    for word in words:
        if name := {"-N": "--nodes", "-G": "--gpus"}.get(word.string[:2]):
            spelt += [word[:2].giving(name), *filter(None, [word[2:]])]
        else:
            spelt.append(word)
    return Flags(spelt)


def _slurm_variables(directives: Flags) -> dict[str, list[Text]]:
    variables: dict[str, list[Text]] = {}
    if nodes := directives.text_of("nodes"):
        variables |= {name: [nodes] for name in ("SLURM_NNODES", "SLURM_JOB_NUM_NODES")}
        variables["SLURM_JOB_ID"] = [nodes.giving("0")]  # so that a test for Slurm finds it
    if gpus := directives.text_of("gpus_per_node") or directives.text_of("gres"):
        number = gpus[gpus.string.rfind(":") + 1 :]
        variables |= {name: [number] for name in ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE")}
    return variables


def _launch(command: Command) -> Launch:
    """Cuts a command where each launcher, and then its program, begins."""
    words, launch = command.words, Launch()
    names = [_name(word.string) for word in words]
    owner: Tool | None = None
    start = at = 0
    while at < len(words):
        length, launcher, program = _start_at(names, at)
        begins_program = program or names[at].endswith(".py") or _is_module(names, at, owner)
        if owner not in (None, launchers.SLURM) and not launcher and _is_operand(names, at):
            begins_program = True
        if launcher or begins_program:
            if owner:
                own = words[start : at - (names[at - 1] in ("-m", "--module"))]
                flags = _slurm_flags(own) if owner is launchers.SLURM else Flags(own)
                launch.sections.append((owner, flags))
            owner, start = launcher, at + length
            if begins_program:
                break
        at += length
    _add_program(launch, words[start:], program if at < len(words) else None, owner)
    return launch


def _name(word: str) -> str:
    """Of a program, without its folder, or of an image, without its tag."""
    return word if word.startswith("-") else os.path.basename(word).partition(":")[0]


def _start_at(names: Sequence[str], at: int) -> tuple[int, Tool | None, Tool | None]:
    """Returns how many words name a launcher or a program here, and which."""
    is_value = at > 0 and names[at - 1].startswith("--") and names[at] == "deepspeed"
    for length in () if is_value else (2, 1):
        name = " ".join(names[at : at + length])
        if at + length <= len(names) and (name in registry.LAUNCHERS or name in registry.PROGRAMS):
            return length, registry.LAUNCHERS.get(name), registry.PROGRAMS.get(name)
    return 1, None, None


def _is_operand(names: Sequence[str], at: int) -> bool:
    """Whether no flag takes this word, so that it is the program, unless a script follows."""
    awaited = names[at - 1].startswith("-") and "=" not in names[at - 1]
    later = any(name.endswith(".py") or name == "-m" for name in names[at + 1 :])
    return not (awaited or later or names[at].startswith("-"))


def _is_module(names: Sequence[str], at: int, owner: Tool | None) -> bool:
    follows = at > 0 and names[at - 1] in ("-m", "--module") and not names[at].startswith("-")
    return follows and owner is not launchers.SLURM and not _start_at(names, at)[1]


def _add_program(
    launch: Launch, words: Sequence[Text], tool: Tool | None, launcher: Tool | None
) -> None:
    """`launcher` is one whose program was not told apart, so that the words hold both's flags."""
    flags = Flags(words, overrides=True)
    if launcher:
        launch.sections.append((launcher, Flags(words)))
    named, tool = tool, tool or registry.tool_of(flags.values, flags=True)
    if tool is accelerate.TOOL:
        tool = None
    if named and named.kind == "inference" and flags.positional:
        flags.name_positional("model")
    elif named and "num_processes" in flags.values:  # its command passes this on to accelerate
        launch.sections.append((accelerate.TOOL, Flags(words)))
    launch.sections.append((tool or registry.OWN_PROGRAM, flags))
    if not (tool and tool.kind == "inference") and (named or len(launch.sections) > 1 or tool):
        values = [*flags.positional, *filter(None, map(flags.text_of, _CONFIG_FLAGS))]
        launch.documents += [(v.string, named) for v in values if _DOCUMENT.search(v.string)]
    if module := flags.text_of("module"):  # torchtitan's recipe
        launch.documents.append((module.string.replace(".", "/") + ".py", None))
    unknown = [word.string for word in flags.positional if UNKNOWN.fullmatch(word.string)]
    if unknown:
        listed = ", ".join(dict.fromkeys(map(readable, unknown)))
        launch.notes.append(f"{listed} may hold further flags, which only running it would tell.")
