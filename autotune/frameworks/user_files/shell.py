"""Follow a shell script's assignments to the commands that it would run, without running any.

It is followed as if it had no arguments and an empty environment. Where a condition cannot be
decided, every branch is followed, and a variable on which they disagree becomes unknown.
"""

import operator
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import groupby, takewhile

from autotune.errors import InvalidInput
from autotune.frameworks.user_files.shell_syntax import ASSIGNMENT, Statement, statements
from autotune.frameworks.user_files.shell_words import Variables, arithmetic, fields, whole
from autotune.frameworks.user_files.text import UNKNOWN, Text, readable

Block = Sequence[Statement]

MAX_STATEMENTS = 20_000
_OPENERS = ("if", "case", "for", "while", "until", "{")
_CLOSERS = ("fi", "esac", "done", "}")
_DECLARATIONS = ("export", "declare", "local", "readonly", "typeset")
_PRINTERS = ("echo", "printf", "cat", "tee")
_COMPARISONS = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


@dataclass(frozen=True)
class Command:
    words: list[Text]
    environment: dict[str, Text]  # what the script has exported to it


@dataclass
class Script:
    open_file: Callable[[str], Text | None]  # for `source`
    variables: Variables = field(default_factory=dict)
    commands: list[Command] = field(default_factory=list)
    written: dict[str, Text] = field(default_factory=dict)  # files that it makes, by their names
    _exported: set[str] = field(default_factory=set)
    _functions: dict[str, Block] = field(default_factory=dict)
    _followed: int = 0

    def follow(self, text: Text) -> bool | None:
        self._followed += len(text) // 100
        return self._block(statements(text))

    def _block(self, block: Block) -> bool | None:
        """Returns whether its last statement succeeds, or None where that cannot be told."""
        status: bool | None = True
        joint, function = "", None
        for group in _groups(block):
            first = group[0]
            self._followed += len(group)
            if self._followed > MAX_STATEMENTS:
                raise InvalidInput(f"it runs more than {MAX_STATEMENTS:,} statements.")
            if first.head == "function" or (first.words and first.end == "("):
                function = first.words[-1].string
            elif function and first.head == "{":
                self._functions[function], function = group[1:-1], None
            elif joint in ("&&", "||") and status is None:
                self._either([group], may_skip=True)
            elif first.words and (joint not in ("&&", "||") or status == (joint == "&&")):
                status = self._compound(group) if len(group) > 1 else self._simple(first)
            joint = group[-1].end
        return status

    def _compound(self, group: Block) -> bool | None:
        first, body = group[0], group[1:-1]
        if first.head == "if":
            self._choose(self._if_branches(body))
        elif first.head == "case":
            self._choose(self._case_branches(first, body))
        elif first.head == "for" and len(first.words) > 3:
            name, values = first.words[1], self._expanded(first.words[3:])
            self.variables[name.string] = (
                values if len(values) == 1 else [name.unknown(f"${name.string}")]
            )
            self._block(body)
        elif first.head == "{":
            return self._block(body)
        # A `while` loop parses the script's arguments, of which there are none, or retries.
        elif not re.search(r"\$[#1]|getopts", "".join(w.string for s in body[:1] for w in s.words)):
            self._either([body], may_skip=True)
        return None

    def _if_branches(self, body: Block) -> Iterator[tuple[bool | None, Block]]:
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

    def _case_branches(self, first: Statement, body: Block) -> Iterator[tuple[bool | None, Block]]:
        subject = "".join(word.string for word in self._expanded(first.words[1:2]))
        patterns: list[str] = []
        branch: list[Statement] | None = None
        for group in _groups([*body, Statement(end=";;")]):
            if branch is None:
                patterns += [word.string for word in self._expanded(group[0].words)]
                branch = [] if group[0].end == ")" else None
                continue
            branch.extend(group)
            if group[-1].end.startswith(";;"):
                undecided = UNKNOWN.search(subject) and "*" not in patterns
                yield None if undecided else any(fnmatchcase(subject, p) for p in patterns), branch
                patterns, branch = [], None

    def _choose(self, branches: Iterator[tuple[bool | None, Block]]) -> None:
        possible, certain = [], False
        for status, block in branches:
            possible += [block] if status is not False else []
            if certain := bool(status):
                break
        self._either(possible, may_skip=not certain)

    def _either(self, blocks: Sequence[Block], *, may_skip: bool) -> None:
        before = self.variables
        endings = [before] if may_skip else []
        for block in blocks:
            self.variables = dict(before)
            self._block(block)
            endings.append(self.variables)
        names = {name for ending in endings for name in ending}
        self.variables = {n: _agreed(n, [each.get(n) for each in endings]) for n in names}

    def _simple(self, statement: Statement) -> bool | None:
        words, declares = list(statement.words), statement.head in _DECLARATIONS
        if statement.head.startswith("(("):
            result = arithmetic(whole(words[0], self.variables).string, self.variables)
            return None if result is None else bool(result)
        assignments = [word for word in words if declares and ASSIGNMENT.match(word.string)]
        while words and ASSIGNMENT.match(words[0].string):
            assignments.append(words.pop(0))
        before = dict(self.variables)
        arguments = [] if declares else self._expanded(words)
        names = set(map(self._assign, assignments))
        if statement.head == "export":
            self._exported |= names | {word.string for word in words}
        if not arguments:
            return True
        shown = (self._exported | names) & self.variables.keys()
        environment = {name: Text.joined(self.variables[name], " ") for name in sorted(shown)}
        self.variables = before if names else self.variables
        return self._command(statement, Command(arguments, environment))

    def _command(self, statement: Statement, command: Command) -> bool | None:
        name, *rest = words = [word.string for word in command.words]
        arguments = command.words[1:]
        if name in ("[", "[[", "test"):
            return _test(rest if name == "test" else rest[:-1])
        if name in _PRINTERS:
            self._write(statement, arguments)
        elif name in ("source", ".") and rest and (text := self.open_file(rest[0])):
            self.follow(text)
        elif name == "eval":
            self.follow(Text.joined(arguments, " "))
        elif name in self._functions:
            self.variables |= {str(n): [value] for n, value in enumerate(arguments, 1)}
            self.variables["@"] = arguments
            self._block(self._functions[name])
        elif name == "unset":
            self.variables = {k: v for k, v in self.variables.items() if k not in rest}
        elif inner := _inner_script(words):
            self.follow(Text.joined([*command.words[: inner - 2], command.words[inner]], " "))
            self.follow(command.words[inner])
        else:
            self.commands.append(command)
        return {"true": True, "false": False}.get(name)

    def _write(self, statement: Statement, arguments: list[Text]) -> None:
        content = statement.here_document
        if content and statement.expands_document:
            content = whole(content, self.variables, document=True)
        if statement.head == "tee" and content and arguments:
            self.written[arguments[-1].string] = content
        elif statement.output:
            name = whole(statement.output, self.variables).string
            self.written[name] = content or Text.joined(arguments, " ")

    def _assign(self, word: Text) -> str:
        match = ASSIGNMENT.match(word.string)
        assert match is not None
        name, value = match[1], word[match.end() :]
        old = self.variables.get(name, []) if match[2] else []
        if value.string.startswith("("):
            items = [item for line in statements(value[1:-1]) for item in line.words]
            self.variables[name] = [*old, *self._expanded(items)]
        else:
            # ARGS="$ARGS --more" is how a list of flags begins, too.
            starts = {name: [Text()]} if re.search(rf"\$\{{?{name}\}}?\s", value.string) else {}
            self.variables = starts | self.variables
            self.variables[name] = [Text.joined([*old[:1], whole(value, self.variables)])]
        if sum(map(len, self.variables[name])) > 10 * MAX_STATEMENTS:
            raise InvalidInput(f"its variable {name} grows without bound.")
        return name

    def _expanded(self, words: Sequence[Text]) -> list[Text]:
        return [each for word in words for each in fields(word, self.variables)]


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


def _inner_script(words: list[str]) -> int | None:
    """Returns the position of the script in `bash -c SCRIPT`."""
    for index, word in enumerate(words[:-2]):
        if os.path.basename(word) in ("bash", "sh") and re.fullmatch(r"-\w*c", words[index + 1]):
            return index + 2
    return None


def _agreed(name: str, values: list[list[Text] | None]) -> list[Text]:
    """Returns the flags with which all the values begin, and an unknown word for any difference."""
    first = next(value for value in values if value is not None)
    if all(value is first or _strings(value) == _strings(first) for value in values):
        return first
    unknown = Text.joined(first).unknown(f"${name}")
    if any(len(value or ()) > 1 for value in values):
        return [*first[: _shared_length([_strings(value) or [] for value in values])], unknown]
    shared = _shared_length([" ".join(_strings(value) or ()) + " " for value in values])
    kept = Text.joined([*first, Text()], " ")[:shared]
    kept = kept[: kept.string.rfind(" ") + 1]
    return [Text.joined([kept, unknown]) if "--" in kept.string else unknown]


def _strings(value: list[Text] | None) -> list[str] | None:
    return None if value is None else [item.string for item in value]


def _shared_length(sequences: Sequence[Sequence[str]]) -> int:
    columns = zip(*sequences, strict=False)
    return len(list(takewhile(lambda column: len(set(column)) == 1, columns)))


def _test(words: list[str]) -> bool | None:
    """Decides a `[ ... ]`. A variable that the script never sets is empty, and equals nothing."""
    words = [word for word in words if word != "\n"]
    for signs, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        if any(word in signs for word in words):
            parts = [list(part) for sign, part in groupby(words, signs.__contains__) if not sign]
            results = [_test(part) for part in parts]
            return decisive if decisive in results else None if None in results else not decisive
    match words:
        case ["!", *rest]:
            return None if (result := _test(rest)) is None else not result
        case ["-z" | "-n" as sign, value] if "$(" not in readable(value):
            return bool(UNKNOWN.sub("", value)) == (sign == "-n")
        case [left, sign, right] if not UNKNOWN.search(left + right):
            if sign in ("=", "==", "!="):
                return fnmatchcase(left, right) == (sign != "!=")
            if sign in _COMPARISONS and re.fullmatch(r"-?\d{1,18} -?\d{1,18}", f"{left} {right}"):
                return bool(_COMPARISONS[sign](int(left), int(right)))
    return None
