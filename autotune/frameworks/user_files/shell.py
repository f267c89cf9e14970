"""Follow a shell script to the commands that it would run, without running any.

It is followed as if it had no arguments and an empty environment. A variable is unknown once it is
touched by a construct that is not followed, or set under a condition that cannot be decided.
"""

import operator
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import groupby
from zlib import crc32

from autotune.errors import InvalidInput
from autotune.frameworks.user_files.shell_words import (
    ASSIGNMENT,
    NAME,
    Scope,
    Statement,
    flags_in,
    is_empty,
    statements,
    without_unset,
)
from autotune.frameworks.user_files.text import UNKNOWN, Text

Block = Sequence[Statement]
Branches = Iterator[tuple[bool | None, Block]]  # each with whether its condition holds

MAX_STATEMENTS = 20_000
_OPENERS = ("if", "case", "for", "select", "while", "until", "{", "(")
_CLOSERS = ("fi", "esac", "done", "}", ")")
_DECLARATIONS = ("export", "declare", "local", "readonly", "typeset")
_SET_THEIR_ARGUMENTS = ("read", "let", "mapfile", "readarray", "getopts")
# Scripts and commands that set up the machine's software, and hold nothing of the job.
_SETS_UP_SOFTWARE = re.compile(
    r"^/(opt|usr|etc)/|(activate|conda|mamba|profile|hook|spack|pyenv|ssh-agent)[^/]*$|rc$"
)
_EVALUATES_OUTPUT = re.compile(r'eval "?(\$\([^\n]*\)|`[^`]*`)"?')
_EXPORTED = "export "  # before a variable's name, it names another that marks it as exported
_FOLDER = "cd "


@dataclass(frozen=True, kw_only=True)
class Command:
    words: list[Text]  # after those of any command that wraps its shell, as `srun bash -c` does
    start: Text  # the first word of its statement, before which a variable can be set for it
    environment: dict[str, Text]  # the watched variables that are exported to it
    exports: int  # how many of the trace's exports came before it
    folder: str  # where `cd` has led
    exits: int  # how many `exit`s came before it. One may only guard against missing arguments.


@dataclass
class Trace:
    """All that a script does which anything outside it could notice."""

    commands: list[Command] = field(default_factory=list)
    written: dict[str, Text] = field(default_factory=dict)  # files that it makes; empty if unknown
    exports: list[tuple[str, str]] = field(default_factory=list)
    uses: list[str] = field(default_factory=list)  # text that goes anywhere else
    swept: set[str] = field(default_factory=set)  # the variables of loops, each as `$NAME`
    statements: int = 0


@dataclass
class Script:
    open_file: Callable[[str, str], Text | None]  # by its name and the folder that `cd` has led to
    watched: Collection[str] = ()
    scope: Scope = field(default_factory=Scope)
    trace: Trace = field(default_factory=Trace)
    wrapper: Sequence[Text] = ()
    _functions: dict[str, Block] = field(default_factory=dict)
    _uncalled: dict[str, Block] = field(default_factory=dict)
    _locals: dict[str, list[Text] | None] = field(default_factory=dict)  # their outer values
    _tested: set[str] = field(default_factory=set)  # a file that is tested for may be absent
    _exits: int = 0
    _returns: int = 0  # `return`, `break` and `continue`

    def follow(self, text: Text) -> Trace:
        self.scope.uses = self.trace.uses
        self._source(text)
        for body in self._uncalled.values():
            self._skip(body)
        return self.trace

    def _source(self, text: Text) -> None:
        self.trace.statements += len(text) // 100
        self._block(statements(text))

    def _block(self, block: Block) -> bool | None:
        """Returns whether its last statement succeeds, or None where that cannot be told."""
        status: bool | None = True
        joint, function, returns, groups = "", None, self._returns, _groups(block)
        for group in groups:
            first = group[0]
            self.trace.statements += len(group)
            if self.trace.statements > MAX_STATEMENTS:
                raise InvalidInput(f"it runs more than {MAX_STATEMENTS:,} statements.")
            if self._returns > returns:  # so the rest may or may not run
                self._choose(iter([(None, [*group, *(each for rest in groups for each in rest)])]))
            elif not first.words:
                continue
            elif first.head == "function" or first.end == "()":
                function = first.words[-1].string
            elif function:
                self._functions[function] = self._uncalled[function] = group
                function = None
            elif joint in ("&&", "||") and status != (joint == "&&"):
                self._choose(iter([(None if status is None else False, group)]))
            else:
                mark, exits = len(self.scope.journal), self._exits
                status = self._compound(group) if len(group) > 1 else self._simple(first)
                if first.head == "(" or joint == "|" or group[-1].end in ("|", "&"):  # a subshell
                    self.scope.undo(mark)
                    self._exits = exits
            joint = group[-1].end
        return status

    def _compound(self, group: Block) -> bool | None:
        first, body = group[0], group[1:-1]
        self._skip(group[-1:])  # for its redirections
        if first.head in ("{", "("):
            return self._block(body)
        if first.head in ("if", "case"):
            self._choose(self._ifs(body) if first.head == "if" else self._cases(first, body))
            return None
        returns, values = self._returns, self.scope.fields(first.words[3:])
        name = first.words[1].string if first.words[1:] else ""
        if len(values) == 1 and not re.search(r"[{*?\ue000]", values[0].string):
            self.scope.set(name, values)
            self._block(body)
        elif re.search(r"\$[#1]|getopts", body[0].source if body else "") and not self._arguments:
            self._skip(body)  # it parses the script's arguments
        else:
            self._skip([first])
            self.scope.forget(NAME.findall(name), first.words[0])
            self.trace.swept.add(f"${name}")
            commands = len(self.trace.commands)
            self._choose(iter([(None, body)]))  # which finds the variables that the loop changes
            del self.trace.commands[commands:]
            self._choose(iter([(None, body)]))
        self._returns = returns
        return None

    def _ifs(self, body: Block) -> Branches:
        parts: list[tuple[str, list[Statement]]] = [("if", [])]
        for group in _groups(body):
            if group[0].head in ("then", "elif", "else"):
                parts.append((group[0].head, []))
            else:
                parts[-1][1].extend(group)
        status: bool | None = True
        for keyword, part in parts:
            if keyword in ("if", "elif"):
                status = self._block(part)
            else:
                yield keyword == "else" or status, part

    def _cases(self, first: Statement, body: Block) -> Branches:
        subject = Text.joined(self.scope.fields(first.words[1:2])).string
        patterns: list[str] = []
        branch: list[Statement] | None = None
        for group in _groups([*body, Statement(end=";;")]):
            if branch is None:
                patterns += [word.string for word in self.scope.fields(group[0].words)]
                branch = [] if group[0].end == ")" else None
                continue
            branch.extend(group)
            if group[-1].end.startswith(";;"):
                undecided = UNKNOWN.search(subject) and "*" not in patterns
                yield None if undecided else any(fnmatchcase(subject, p) for p in patterns), branch
                patterns, branch = [], None

    def _choose(self, branches: Branches) -> None:
        """Follows each branch that may be taken. What they do not set alike becomes unknown."""
        possible, certain = [], False
        for status, block in branches:
            if certain or status is False:
                self._skip(block)
            else:
                possible.append(block)
                certain = bool(status)
        if certain and len(possible) == 1:
            self._block(possible[0])
            return
        endings, exits = [] if certain else [dict[str, list[Text] | None]()], self._exits
        for block in possible:
            mark = len(self.scope.journal)
            self._block(block)
            ending = self.scope.undo(mark)
            endings += [ending] if self._exits == exits else []
            self._exits = exits
        for name in dict.fromkeys(name for ending in endings for name in ending):
            old = self.scope.values.get(name)
            values = [ending.get(name, old) for ending in endings]
            if any(_strings(value) != _strings(values[0]) for value in values):
                values = [_unknown(name, old or [], [value or [] for value in values])]
            self.scope.set(name, values[0])

    def _skip(self, block: Block) -> None:
        """With other arguments it might run, so an edit must not change what it would read."""
        for statement in block:
            code = statement.source
            is_text = statement.head in ("echo", "cat") and not re.search(r"\$[(\[]|`", code)
            self.scope.note_uses(" ".join(re.findall(r"\$\S+", code)) if is_text else code)

    def _simple(self, statement: Statement) -> bool | None:
        scope, words = self.scope, list(statement.words)
        if statement.head.startswith("(("):
            result = scope.arithmetic(scope.whole(words[0]))
            return None if result is None else bool(result)
        if statement.head in _DECLARATIONS:
            self._declare(statement.head, words[1:])
            return True
        count = next((n for n, w in enumerate(words) if not ASSIGNMENT.match(w.string)), len(words))
        arguments, mark = scope.fields(words[count:]), len(scope.journal)
        for word in words[:count]:
            self._assign(word, exports=False, for_command=bool(arguments))
        if not arguments:
            return None if "$(" in statement.source else True
        outer = scope.journal[mark:]
        self.trace.uses += [
            sign + scope.whole(file).string
            for sign, file in statement.redirections
            if sign != ">" or not statement.here_document
        ]
        status = self._command(statement, arguments)
        for name, old in reversed(outer):  # they were set for this command alone
            scope.set(name, old)
        return status

    def _declare(self, keyword: str, words: list[Text]) -> None:
        options = "".join(word.string for word in words if word.string.startswith("-"))
        for word in words:
            names = NAME.findall(word.string)[:1] if word.string[0] != "-" else []
            if keyword in ("local", "declare", "typeset") and "g" not in options and names:
                self._locals.setdefault(names[0], self.scope.values.get(names[0]))
            if word.string.lstrip('"').startswith(("$(", "`")):
                self.scope.forget_all(word)
            elif set(options) - set("-xrag") or not NAME.match(word.string):
                self.scope.note_uses(word.string)
                self.scope.forget(NAME.findall(word.string) if names else (), word)
            elif ASSIGNMENT.match(word.string):
                self._assign(word, exports=keyword == "export" or "x" in options)
            elif keyword == "export":
                self._set(word.string, self.scope.values.get(word.string), exports=True)
            elif keyword == "local":
                self.scope.set(word.string, None)

    def _assign(self, word: Text, *, exports: bool, for_command: bool = False) -> None:
        match, scope = ASSIGNMENT.match(word.string), self.scope
        assert match is not None
        name, value = match[1], word[match.end() :]
        old = scope.values.get(name, []) if match[3] else []
        if match[2]:
            items = _unknown(name, [], [scope.values.get(name, []), [scope.whole(value)]])
        elif value.string.startswith("("):
            items = old + scope.fields(w for line in statements(value[1:-1]) for w in line.words)
        else:
            if name not in scope.values and re.search(rf"\$\{{?{name}\}}?\s", value.string):
                scope.set(name, [Text()])  # ARGS="$ARGS --more" is how a list of flags begins, too
            items = [Text.joined([*old[:1], scope.whole(value)])]
        if for_command:
            scope.set(_EXPORTED + name, [])
            scope.set(name, items)
            self.trace.uses += [] if name in self.watched else _strings(items) or []
        else:
            self._set(name, items, exports=exports)

    def _set(self, name: str, items: list[Text] | None, *, exports: bool) -> None:
        self.scope.set(name, items)
        if exports or {_EXPORTED + name, _EXPORTED} & self.scope.values.keys():
            self.scope.set(_EXPORTED + name, [])
            self.trace.exports.append((name, Text.joined(items or (), " ").string))

    def _command(self, statement: Statement, words: list[Text]) -> bool | None:
        scope, (name, *rest) = self.scope, [word.string for word in words]
        if name in self._functions:
            self._call(name, words[1:])
        elif name in ("[", "[[", "test"):
            status = _test(rest if name == "test" else rest[:-1])
            self._tested.update(rest)
            self.trace.uses += rest if status is None else [str(status)]
            return status
        elif name == "eval" and not _EVALUATES_OUTPUT.fullmatch(statement.source):
            self._source(Text.joined(words[1:], " "))
        elif name in ("source", ".", "eval") and rest:
            self._include(statement, None if name == "eval" else rest[0])
        elif name == "let" and (match := re.fullmatch(r"(\w+)=(.*)", " ".join(rest))):
            number, word = scope.arithmetic(Text.implied(match[2])), words[-1][len(match[1]) + 1 :]
            value = word.unknown(f"${match[1]}") if number is None else word.giving(str(number))
            self._set(match[1], [value], exports=False)
        elif name == "exit":
            self._exits += 1
        elif name in ("return", "break", "continue"):
            self._returns += 1
        elif name in ("cd", "pushd") and rest:
            scope.set(_FOLDER, [Text.implied(os.path.join(self._folder, rest[-1]))])
            self.trace.uses += rest
            return True
        elif name == "popd":
            scope.set(_FOLDER, None)
        elif name == "unset":
            for each in rest:
                scope.set(each, None)
        elif name == "shift":
            scope.set("@", self._arguments[int(rest[0]) if rest and rest[0].isdigit() else 1 :])
        elif name == "set" and rest[:1] in (["--"], ["-a"], ["+a"]):
            scope.set("@" if rest[0] == "--" else _EXPORTED, None if rest[0] == "+a" else words[2:])
        elif name == "read" and "-d" in rest and (text := scope.document(statement)):
            self._set(rest[-1], [text], exports=False)
        elif name in _SET_THEIR_ARGUMENTS or (name, *rest[:1]) == ("printf", "-v"):
            self._skip([statement])
            scope.note_uses(" ".join(rest).replace("=", " "))
            scope.forget([n for each in rest for n in NAME.findall(each)[:1]], words[0])
        elif name != ":" and not self._follow_shell(statement, words):
            self._run(statement, words)
        return {"true": True, ":": True, "false": False}.get(name)

    def _include(self, statement: Statement, file: str | None) -> None:
        """Follows `source FILE`. Without a file, it is `eval` of some command's output."""
        if _SETS_UP_SOFTWARE.search(file or statement.source):
            return
        if file and (text := self.open_file(file, self._folder)) is not None:
            self._source(text)
        elif file not in self._tested:
            self.scope.forget_all(statement.words[0])

    def _call(self, name: str, arguments: list[Text]) -> None:
        self._uncalled.pop(name, None)
        outer, returns = self._locals, self._returns
        self._locals = {"@": self._arguments}
        self.scope.set("@", arguments)
        self._block(self._functions[name])
        for each, old in self._locals.items():
            self.scope.set(each, old)
        self._locals, self._returns = outer, returns

    def _follow_shell(self, statement: Statement, words: list[Text]) -> bool:
        """Follows `bash -c TEXT`, `bash FILE` or `sbatch <<EOF`, which see only the exports."""
        names = [os.path.basename(word.string) for word in words]
        at = next((n for n, name in enumerate(names) if name in ("bash", "sh", "sbatch")), -1)
        if at < 0 and not names[0].endswith(".sh"):
            return False
        first = next((n for n in range(at + 1, len(names)) if not names[n].startswith("-")), -1)
        if first < 0:
            text = self.scope.document(statement)
        elif first > 0 and re.fullmatch(r"-\w*c", names[first - 1]):
            text, words = words[first], words[: first + 1] + words[first + 2 :]
        else:
            text = (
                self.open_file(words[first].string, self._folder) if names[at] != "sbatch" else None
            )
        if text is None:
            return False
        values = self.scope.values
        shared = {k: v for k, v in values.items() if " " in k or _EXPORTED + k in values}
        scope = replace(self.scope, values=shared | {"@": words[first + 1 :] if first >= 0 else []})
        scope.journal = []
        wrapper = [*self.wrapper, *words[: max(at, 0)]]
        Script(self.open_file, self.watched, scope, self.trace, wrapper, _exits=self._exits).follow(
            text
        )
        return True

    def _run(self, statement: Statement, words: list[Text]) -> None:
        content, values = self.scope.document(statement), self.scope.values
        targets = [self.scope.whole(each) for sign, each in statement.redirections if sign == ">"]
        targets = words[-1:] if words[0].string == "tee" and content else targets
        if targets and words[0].string in ("echo", "printf", "cat", "tee"):
            replaced = self.trace.written.get(targets[0].string)
            self.trace.uses += [replaced.string] if replaced else []
            self.trace.written[targets[0].string] = content or Text.joined(words[1:], " ")
            return
        self.trace.uses += [content.string] if content else []
        self.trace.written |= {each.string: Text() for each in (*targets, *_changed_files(words))}
        exported = (name for name in self.watched if {name, _EXPORTED + name} <= values.keys())
        command = Command(
            words=[*self.wrapper, *words],
            start=statement.words[0],
            environment={name: Text.joined(values[name], " ") for name in exported},
            exports=len(self.trace.exports),
            folder=self._folder,
            exits=self._exits,
        )
        self.trace.commands.append(command)

    @property
    def _arguments(self) -> list[Text]:
        return self.scope.values.get("@", [])

    @property
    def _folder(self) -> str:
        return Text.joined(self.scope.values.get(_FOLDER, ())).string


def _changed_files(words: list[Text]) -> list[Text]:
    name, *rest = (word.string for word in words)
    if name in ("sed", "perl", "yq") and any(re.match(r"-\w?i|--in-?place", w) for w in rest):
        return words[1:]
    return words[-1:] if name in ("cp", "mv", "ln") else []


def _groups(block: Block) -> Iterator[Block]:
    """Yields each simple statement alone, and each compound one with all that it holds."""
    start = depth = 0
    for index, statement in enumerate(block):
        depth += (statement.head in _OPENERS) - (statement.head in _CLOSERS)
        if depth <= 0:
            yield block[start : index + 1]
            start, depth = index + 1, 0
    if start < len(block):
        yield [*block[start:], Statement()]


def _unknown(name: str, old: list[Text], values: list[list[Text]]) -> list[Text]:
    """Returns a variable that has one of these values. Flags that all only add to are kept."""
    before = Text.joined(old, " ").string
    texts = [Text.joined(value, " ") for value in values]
    is_kept = "--" in before and all(f"{each.string} ".startswith(f"{before} ") for each in texts)
    added = " ".join(each.string[len(before) if is_kept else 0 :] for each in texts)
    # With the checksum, it differs once an edit has changed what it may be.
    unknown = max(texts, key=len).unknown(
        f"${name}", [*flags_in(added), str(crc32(added.encode()))]
    )
    if not is_kept:
        return [unknown]
    return (
        [*old, unknown]
        if any(value[1:] for value in values)
        else [Text.joined([*old, unknown], " ")]
    )


def _strings(value: list[Text] | None) -> list[str] | None:
    return None if value is None else [item.string for item in value]


def _test(words: list[str]) -> bool | None:
    """Decides a `[ ... ]`. A variable that the script never sets is empty, and equals nothing."""
    for signs, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        if any(word in signs for word in words) and "(" not in words:
            parts = [list(part) for sign, part in groupby(words, signs.__contains__) if not sign]
            results = [_test(part) for part in parts]
            return decisive if decisive in results else None if None in results else not decisive
    match words:
        case ["!", *rest]:
            return None if (result := _test(rest)) is None else not result
        case [value] if (empty := is_empty(value)) is not None:
            return not empty
        case ["-z" | "-n" as sign, value] if (empty := is_empty(value)) is not None:
            return empty == (sign == "-z")
        case [value, "=" | "==" | "!=" as sign, ""]:
            return _test(["-n" if sign == "!=" else "-z", value])
        case [left, "=" | "==" | "!=" as sign, right]:
            if not UNKNOWN.search(without_unset(left) + right):
                return fnmatchcase(without_unset(left), right) == (sign != "!=")
        case [left, "-eq" | "-ne" | "-lt" | "-le" | "-gt" | "-ge" as sign, right]:
            if re.fullmatch(r"-?\d{1,18} -?\d{1,18}", f"{left} {right}"):
                return bool(getattr(operator, sign[1:])(int(left), int(right)))
    return None
