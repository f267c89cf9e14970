"""Split a shell script into statements and words, with nothing expanded yet."""

import re
from dataclasses import dataclass, field

from autotune.frameworks.user_files.text import Text

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=")
_BLANK = re.compile(r"(?:[ \t\r\ufeff\xa0]|\\[ \t]*\r?\n)*(?:#[^\n]*)?")
_OPERATOR = re.compile(r";;&?|&&|\|[|&]?|&(?!>)|[\n;)]|\((?!\()")
_REDIRECTION = re.compile(r"(?:\d*|&)(<<<|<<-?|>>|>&|<&|[<>])[ \t]*")
_WORD_END = re.compile(r"[\s;&|<>()]|\\[ \t]*\r?\n(?=\s)")
_OPENING = re.compile(r"\$[({]|[\"'`]")
_CLOSERS = {"(": ")", "{": "}", '"': '"', "'": "'", "`": "`"}
# Each of these words is a statement of its own, so that blocks are found by first words alone.
_KEYWORDS = ("if", "then", "elif", "else", "while", "until", "do", "{")


@dataclass
class Statement:
    words: list[Text] = field(default_factory=list)
    end: str = "\n"  # the operator after it
    output: Text | None = None  # the file that it is redirected to
    here_document: Text | None = None
    expands_document: bool = True

    @property
    def head(self) -> str:
        return self.words[0].string if self.words else ""


def statements(text: Text) -> list[Statement]:
    source, at, found = text.string, 0, [Statement()]
    awaited: list[tuple[Statement, str]] = []  # here-documents that begin on the next line
    while (at := _past(_BLANK, source, at)) < len(source):
        current = found[-1]
        operator, redirection = _OPERATOR.match(source, at), _REDIRECTION.match(source, at)
        in_test = current.head == "[[" and current.words[-1].string != "]]"
        if in_test and (sign := operator or redirection):
            current.words.append(text[at : at + len(sign[0].strip())])
            at = sign.end()
        elif operator:
            current.end, at = operator[0], operator.end()
            while awaited and operator[0] == "\n":
                at = _here_document(text, at, *awaited.pop(0))
            if current.words or operator[0] != "\n":
                found.append(Statement())
        elif redirection:
            at = _word_end(source, redirection.end())
            target = text[redirection.end() : at]
            if redirection[1] in ("<<", "<<-"):
                current.expands_document = target.string.isidentifier()
                awaited.append((current, target.string.strip("'\"\\")))
            elif redirection[0].strip() == ">":
                current.output = target
        else:
            start, at = at, max(_word_end(source, at), at + 1)
            if (current.head, source[start:at]) == ("function", "{"):
                found.append(current := Statement())
            current.words.append(text[start:at])
            if current.head in _KEYWORDS or (current.head, source[start:at]) == ("case", "in"):
                found.append(Statement())
    return found


def closing(source: str, at: int) -> int:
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
            at = closing(source, at)
        elif (inner := _OPENING.match(source, at)) and (opener, inner[0]) != ('"', "'"):
            at = closing(source, inner.end() - 1)
        else:
            at += 1
    return min(at + 1, len(source))


def _word_end(source: str, start: int) -> int:
    at = start
    while at < len(source):
        if source[at] == "(" and (at == start or ASSIGNMENT.fullmatch(source, start, at)):
            at = closing(source, at)
        elif _WORD_END.match(source, at):
            break
        elif opening := _OPENING.match(source, at):
            at = closing(source, opening.end() - 1)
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
