"""Split a shell script into statements and words, and expand a word from the script's variables."""

import ast
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.user_files.text import ANY_FLAGS, UNKNOWN, Text, readable

MAX_CHARACTERS = 2_000_000  # that all of a script's words may expand to
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[[^\]]*\])?(\+?)=")
NAME = re.compile(r"[A-Za-z_]\w*|(?<=[${])[\d@*]")
_BLANK = re.compile(r"(?:[ \t\r\ufeff\xa0]|\\[ \t]*\r?\n)*(?:#[^\n]*)?")
_OPERATOR = re.compile(r";;&?|&&|\|[|&]?|&(?!>)|[\n;)]|\(\s*\)|\((?!\()")
_PLACEHOLDER = re.compile(r"<[A-Za-z][\w ./-]*\w>")  # of a template, as in GPUS=<how many>
_REDIRECTION = re.compile(rf"(?!{_PLACEHOLDER.pattern})(?:\d*|&)(<<<|<<-?|>>|>&|<&|[<>])[ \t]*")
_WORD_END = re.compile(r"[\s;&|<>()]|\\[ \t]*\r?\n(?=\s)")
_OPENING = re.compile(r"\$[({]|[\"'`]")
_CLOSERS = {"(": ")", "{": "}", '"': '"', "'": "'", "`": "`"}
# Each of these words is a statement of its own, so that blocks are found by first words alone.
_KEYWORDS = ("if", "then", "elif", "else", "while", "until", "do", "{")
_REFERENCE = re.compile(r"\$(?:[A-Za-z_]\w*|[\d@*#?$!])")
_BRACED = re.compile(r"(#?)(\w+|[@*#])(?:\[([@*]|\d+)\])?(:?[-=+?]|$)")
_PLAIN = re.compile(r".[^\\'\"$`<]*", re.S)
_SETS_A_NUMBER = re.compile(r"\+\+|--|(?<![=!<>])=(?!=)")
# The usual ways to count the items of a list such as 0,1,2, without their blanks and quotes.
_COUNTS_ITEMS = (r"tr,\n|wc-l", "tr,|wc-w", "awk-F,{printNF}")
_COUNTS_GPUS = re.compile(
    r"nvidia-smi (-L|--list-gpus|--query-gpu=\w+ --format=csv,noheader) *\| *wc -l"
    r"|python3? -c .import torch; *print\(torch\.cuda\.device_count\(\)\)."
)
_UNSEEN = "unseen code"  # a variable that is set once code which we could not see has run
_OPERATIONS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(a / b),
    ast.Mod: operator.mod,
    ast.Pow: lambda base, power: base ** min(abs(power), 64),
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
}


@dataclass
class Statement:
    words: list[Text] = field(default_factory=list)
    end: str = "\n"  # the operator after it
    redirections: list[tuple[str, Text]] = field(default_factory=list)
    here_document: Text | None = None
    expands_document: bool = True

    @property
    def head(self) -> str:
        return self.words[0].string if self.words else ""

    @property
    def source(self) -> str:
        parts = [*self.words, *(each for _, each in self.redirections), self.here_document]
        return " ".join(part.string for part in parts if part)


def statements(text: Text) -> list[Statement]:
    source, at, found = text.string, 0, [Statement()]
    awaited: list[tuple[Statement, str]] = []  # here-documents that begin on the next line
    in_pattern = False  # of a `case`, whose brackets are no subshell
    while (at := _past(_BLANK, source, at)) < len(source):
        current = found[-1]
        sign, redirection = _OPERATOR.match(source, at), _REDIRECTION.match(source, at)
        in_test = current.head == "[[" and current.words[-1].string != "]]"
        if in_test and (sign := sign or redirection):
            current.words += filter(None, [text[at : at + len(sign[0].strip())]])
            at = sign.end()
        elif sign and sign[0] in ("(", ")") and not in_pattern:
            found += [Statement([text[at : at + 1]]), *([Statement()] if sign[0] == "(" else [])]
            at += 1
        elif sign:
            current.end, at = "()" if sign[0][1:].endswith(")") else sign[0], sign.end()
            in_pattern = sign[0].startswith(";;") or (in_pattern and sign[0] != ")")
            while awaited and sign[0] == "\n":
                at = _here_document(text, at, *awaited.pop(0))
            if current.words or sign[0] != "\n":
                found.append(Statement())
        elif redirection:
            at = _word_end(source, redirection.end())
            target = text[redirection.end() : at]
            current.redirections.append((redirection[0].strip(), target))
            if redirection[1] in ("<<", "<<-"):
                current.expands_document = target.string.isidentifier()
                awaited.append((current, target.string.strip("'\"\\")))
        else:
            start, at = at, max(_word_end(source, at), at + 1)
            if (current.head, source[start:at]) == ("function", "{"):
                found.append(current := Statement())
            current.words.append(text[start:at])
            opens_case = (current.head, source[start:at]) == ("case", "in")
            in_pattern = opens_case or (in_pattern and current.head != "esac")
            if current.head in _KEYWORDS or opens_case:
                found.append(Statement())
    return found


def _closing(source: str, at: int) -> int:
    """Returns the position after the quote or bracket that closes the one at `at`."""
    opener = source[at]
    at += 1
    while at < len(source) and source[at] != _CLOSERS[opener]:
        if opener == "'":
            at += 1
        elif source[at] == "\\":
            at += 2
        elif opener == "(" and source[at] == "#" and source[at - 1].isspace():
            at = _past(_BLANK, source, at)
        elif opener == "(" and source[at] == "(":
            at = _closing(source, at)
        elif (inner := _OPENING.match(source, at)) and (opener, inner[0]) != ('"', "'"):
            at = _closing(source, inner.end() - 1)
        else:
            at += 1
    return min(at + 1, len(source))


def _word_end(source: str, start: int) -> int:
    at = start
    while at < len(source):
        if source[at] == "(" and (at == start or ASSIGNMENT.fullmatch(source, start, at)):
            at = _closing(source, at)
        elif placeholder := _PLACEHOLDER.match(source, at):
            at = placeholder.end()
        elif _WORD_END.match(source, at):
            break
        elif opening := _OPENING.match(source, at):
            at = _closing(source, opening.end() - 1)
        else:
            at += 3 if source.startswith("\\\r\n", at) else 2 if source[at] == "\\" else 1
    return min(at, len(source))


def _here_document(text: Text, start: int, owner: Statement, delimiter: str) -> int:
    last = re.compile(rf"^[ \t]*{re.escape(delimiter)}\r?$", re.M).search(text.string, start)
    owner.here_document = text[start : last.start() if last else len(text)]
    return last.end() if last else len(text)


def _past(pattern: re.Pattern[str], source: str, at: int) -> int:
    match = pattern.match(source, at)
    return match.end() if match else at


@dataclass
class Scope:
    """A script's variables, each an array. `@` holds the arguments."""

    values: dict[str, list[Text]] = field(default_factory=dict)
    journal: list[tuple[str, list[Text] | None]] = field(default_factory=list)  # the old values
    uses: list[str] = field(default_factory=list)  # the values that went to code we do not follow
    node_gpus: int | None = None  # what a command that counts the machine's GPUs prints
    _expanded: int = 0

    def set(self, name: str, value: list[Text] | None) -> None:
        self.journal.append((name, self.values.pop(name, None)))
        if value is not None:
            self.values[name] = value

    def undo(self, mark: int) -> dict[str, list[Text] | None]:
        """Goes back to when the journal was so long, and returns what had been set since."""
        changes = {name: self.values.get(name) for name, _ in self.journal[mark:]}
        for name, old in reversed(self.journal[mark:]):
            self.set(name, old)
        del self.journal[mark:]
        return changes

    def forget(self, names: Iterable[str], cause: Text) -> None:
        for name in names:
            self.set(name, [cause.unknown(f"${name}", [ANY_FLAGS])])

    def forget_all(self, cause: Text) -> None:
        """Code that we cannot see may have set any variable but Slurm's."""
        names = [n for n in self.values if n.isidentifier() and not n.startswith("SLURM_")]
        self.note_uses(" ".join(names))
        self.forget([*names, _UNSEEN], cause)

    def note_uses(self, code: str) -> None:
        """Records what code that is not followed could read. It cannot read what it assigns to."""
        names = NAME.findall(re.sub(r"(?<![\w$({])\w+=(?!=)", " ", code))
        read = (self.values.get(name if name.isidentifier() else "@", ()) for name in names)
        self.uses += [code, *(item.string for items in read for item in items)]

    def fields(self, words: Iterable[Text]) -> list[Text]:
        """Returns the arguments that these words become."""
        found: list[list[Text]] = []
        for word in words:
            found.append([])
            for piece in self._pieces(word, quoted=False):
                if piece is None:
                    found.append([])
                else:
                    found[-1].append(piece)
        return [Text.joined(pieces) for pieces in found if pieces]

    def whole(self, word: Text, *, document: bool = False) -> Text:
        """Returns a word as it is assigned, unsplit, or else the text of a here-document."""
        pieces = self._pieces(word, quoted=document, splits=False)
        return Text.joined(Text.implied(" ") if piece is None else piece for piece in pieces)

    def document(self, statement: Statement) -> Text | None:
        text = statement.here_document
        return self.whole(text, document=True) if text and statement.expands_document else text

    def arithmetic(self, expression: Text) -> int | None:
        def value(node: Any) -> int:
            match node:
                case ast.Constant(value=int(number)):
                    return number
                case ast.Name(id=name):
                    return int(self.values[name][0].string)
                case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                    if abs(result := _OPERATIONS[type(sign)](value(left), value(right))) < 2**53:
                        return int(result)
            raise ValueError(node)

        try:
            return value(ast.parse(expression.string.strip()[:1000], mode="eval").body)
        except (SyntaxError, ValueError, LookupError, ZeroDivisionError):
            self.note_uses(expression.string.replace("=", " = "))
            if _SETS_A_NUMBER.search(expression.string):
                self.forget(NAME.findall(expression.string), expression)
            return None

    def _pieces(self, word: Text, *, quoted: bool, splits: bool = True) -> Iterator[Text | None]:
        """Yields the parts of a word's value, with None between one argument and the next."""
        source, at = word.string, 0
        while at < len(source):
            start, character = at, source[at]
            if source.startswith(("\\\n", "\\\r\n"), at):
                at = source.index("\n", at) + 1
            elif character == "\\" and (not quoted or source[at + 1 : at + 2] in '$`"\\'):
                at += 2
                yield word[start + 1 : at]
            elif character in "'\"" and not quoted:
                at = _closing(source, at)
                inner = word[start + 1 : at - 1]
                if not inner.string.endswith(("$@", "@}", "@]}")):
                    yield Text()  # "" is an argument too
                yield from [inner] if character == "'" else self._pieces(inner, quoted=True)
            elif not quoted and (placeholder := _PLACEHOLDER.match(source, at)):
                at = placeholder.end()
                yield word[start:at].unknown(placeholder[0][1:-1].replace(" ", "_"))
            elif (at := _reference_end(source, start)) > start:
                for index, item in enumerate(self._value(word[start:at])):
                    self._expanded += len(item)
                    if self._expanded > MAX_CHARACTERS:
                        raise InvalidInput(f"its text grows past {MAX_CHARACTERS:,} characters.")
                    yield from [None] if index else []
                    yield from _split(item) if splits and not quoted else [item]
            else:
                at = _past(_PLAIN, source, at)
                yield word[start:at]

    def _value(self, reference: Text) -> list[Text]:
        source = reference.string
        if source.startswith(("$(", "`")):
            return [self._output(reference)]
        inner = reference[2:-1] if source.startswith("${") else reference[1:]
        if not (match := _BRACED.match(inner.string)):
            self.note_uses(source)
            return [reference.unknown("$" + "".join(NAME.findall(source)[:1]))]
        counts, name, index, sign = match.groups()
        items = self.values.get(name)
        if name in "@*#" or name.isdigit():
            items = self.values.get("@", [])
            items = items[int(name) - 1 : int(name)] or None if name.isdigit() else items
        elif items is None and _UNSEEN in self.values:
            items = [reference.unknown(f"${name}", [ANY_FLAGS])]
        elif items and (counts or index not in (None, "0", "@", "*")) and _has_unknown(items):
            self.note_uses(source)  # an unknown word may be any number of items
            return [reference.unknown(f"${name}")]
        elif items is not None and index not in ("@", "*"):
            items = items[int(index or 0) :][:1]
        is_set = _is_set(items, ":" in sign) if sign else True
        if is_set is None and sign[-1] != "?":
            self.note_uses(source)
            return [
                reference.unknown(f"${name}", flags_in(source + Text.joined(items or ()).string))
            ]
        if sign.endswith("+") and not is_set:
            return []
        if sign.endswith("+") or (sign.endswith(("-", "=")) and not is_set):
            items = [self.whole(inner[match.end() :])]
            if sign.endswith("="):
                self.set(name, items)
        elif sign:
            self.note_uses(inner.string[match.end() :])
        if items is None or (counts and not index):
            return [reference.unknown(f"${name}", None if items is None else ())]
        if counts or name == "#":
            return [reference.giving(str(len(items)))]
        return [item.through(reference) for item in items]

    def _output(self, reference: Text) -> Text:
        """Works out arithmetic, a list's length and `cat <<EOF`. Any other output is unknown."""
        inner = reference[1:-1] if reference.string[0] == "`" else reference[2:-1]
        if re.fullmatch(r"\s*(#.*)?", inner.string):  # a comment among continued lines
            return Text()
        if (number := self._printed_number(inner)) is not None:
            return reference.giving(str(number))
        if inner.string.startswith(("(", "expr ")):
            expression = self.whole(inner if inner.string[0] == "(" else inner[5:])
            result = self.arithmetic(expression)
            return (
                reference.unknown("$((...))") if result is None else reference.giving(str(result))
            )
        if re.match(r"\s*cat\s*<<[^|\n]*\n", inner.string):
            text = self.document(statements(inner)[0]) or Text()
            return text[: len(text.string.rstrip())]
        self.note_uses(inner.string)
        command = re.split(r"[^-a-z_]", inner.string.strip())[0]
        return reference.unknown(f"$({command})", [ANY_FLAGS])

    def _printed_number(self, command: Text) -> int | None:
        if _COUNTS_GPUS.fullmatch(command.string.strip()):
            return self.node_gpus
        if not (match := re.fullmatch(r"\s*echo +([^|]*?) *\|(.*)", command.string)):
            return None
        value = self.whole(command[match.start(1) : match.end(1)])
        filters = re.sub(r"""[\s'"]""", "", match[2])
        if filters in _COUNTS_ITEMS and re.fullmatch(r"\d+(,\d+)*", value.string):
            return value.string.count(",") + 1
        return self.arithmetic(value) if filters == "bc" else None


def _has_unknown(items: Iterable[Text]) -> bool:
    return any(UNKNOWN.search(item.string) for item in items)


def flags_in(text: str) -> list[str]:
    """Returns the names of the flags that some text holds or, in its unknown parts, may hold."""
    held = (name for each in UNKNOWN.finditer(text) for name in (each[2] or "").split(","))
    return sorted({*re.findall(r"(?<![\w-])--([A-Za-z][\w.-]*)", text), *held} - {""})


def is_empty(value: str) -> bool | None:
    """A variable that the script never sets is empty. One that it computes may be."""
    if UNKNOWN.sub("", value):
        return False
    return None if any(each[2] is not None for each in UNKNOWN.finditer(value)) else True


def without_unset(value: str) -> str:
    """Empties the variables that the environment would give. A missing argument stays unknown."""

    def emptied(part: re.Match[str]) -> str:
        return "" if part[2] is None and re.match(r"\$\D", readable(part[0])) else part[0]

    return UNKNOWN.sub(emptied, value)


def _is_set(items: list[Text] | None, must_be_filled: bool) -> bool | None:
    if items is None or not must_be_filled:
        return items is not None
    empty = is_empty(Text.joined(items).string)
    return None if empty is None else not empty


def _reference_end(source: str, at: int) -> int:
    if source.startswith(("${", "$(", "`"), at):
        return _closing(source, at + (source[at] == "$"))
    return _past(_REFERENCE, source, at)


def _split(value: Text) -> Iterator[Text | None]:
    for match in re.finditer(r"(\s+)|\S+", value.string):
        yield None if match[1] else value[match.start() : match.end()]
