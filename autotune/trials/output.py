"""Output of any size in bounded memory: a log that keeps both ends, and a splitter into lines."""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType
from typing import Self

from autotune.trials.command import Line, Stream

KEPT_BYTES = 1 << 20  # at each end of a log
LONGEST_LINE_BYTES = 1 << 20  # a longer line arrives in pieces
_UNBROKEN_BYTES = 4096  # the end of an overlong line, where a metric would be, stays in one piece
_LONGEST_SEARCHED = 1 << 16
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def plain_text(data: bytes | bytearray) -> str:
    text = data.decode(errors="replace")
    return _COLOURS.sub("", text) if "\x1b" in text else text


class Log:
    """Writes the start of the output as it comes, and its end on closing."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self._file = path.open("wb", buffering=0)
        self._head = bytearray()
        self._tail = bytearray()
        self._total_bytes = 0
        self._stdout_bytes = 0
        self._stdout_crc = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self._file:
            self._file.write(self._rest())

    def write(self, data: bytes, stream: Stream) -> None:
        self._total_bytes += len(data)
        if stream == "stdout":
            self._stdout_bytes += len(data)
            self._stdout_crc = zlib.crc32(data, self._stdout_crc)
        room = KEPT_BYTES - len(self._head)
        if room:
            self._head += data[:room]
            self._file.write(data[:room])
        self._tail += data[room:]
        if len(self._tail) > 4 * KEPT_BYTES:  # not for each chunk, since it moves what is kept
            del self._tail[:-KEPT_BYTES]

    @property
    def text(self) -> str:
        return plain_text(self._head + self._rest())

    @property
    def stdout_digest(self) -> str:
        return f"{self._stdout_bytes}:{self._stdout_crc:08x}"

    def _rest(self) -> bytes:
        del self._tail[:-KEPT_BYTES]
        left_out = self._total_bytes - len(self._head) - len(self._tail)
        gap = f"\n[... {left_out:,} bytes left out ...]\n" if left_out else ""
        return gap.encode() + self._tail


class Filter:
    """A regular expression for lines, which is cheap to ask of gigabytes of other output.

    A pattern such as `(\\S+) tokens/s` takes quadratic time on a long word. So it is tried only
    where its longest run of plain characters occurs.
    """

    def __init__(self, pattern: str) -> None:
        self._pattern = re.compile(pattern, re.MULTILINE)
        self._literal = _required_literal(pattern)

    def may_match(self, text: str) -> bool:
        return self._literal in text if self._literal else bool(self._pattern.search(text))

    def matching(self, line: str) -> str | None:
        """The line if it matches; of a very long one, only the part around the match."""
        at = line.rfind(self._literal)
        if at < 0:
            return None
        if self._literal and len(line) > _LONGEST_SEARCHED:
            line = line[max(0, at - _UNBROKEN_BYTES) : at + _UNBROKEN_BYTES]
        return line if self._pattern.search(line) else None


def _required_literal(pattern: str) -> str:
    parsed = re._parser.parse(pattern)  # type: ignore[attr-defined]
    if parsed.state.flags & re.IGNORECASE:
        return ""
    characters = (chr(value) if str(kind) == "LITERAL" else "\n" for kind, value in parsed)
    return max("".join(characters).split("\n"), key=len)


class LineSplitter:
    """Turns one stream's chunks into lines. A carriage return, as in a progress bar, ends one."""

    def __init__(self) -> None:
        self._unfinished = bytearray()
        self._begun_at = 0.0

    def lines(self, chunk: bytes, at: float = 0.0, only: Sequence[Filter] = ()) -> list[Line]:
        """The lines that `chunk` completes; an empty chunk ends the stream.

        Given filters, only the lines that match one are returned.
        """
        # A progress bar ends each line only as it draws the next, so the beginning is what counts.
        if not self._unfinished:
            self._begun_at = at
        self._unfinished += chunk
        complete = len(self._unfinished)
        if chunk:
            after_last_break = len(chunk) - 1 - max(chunk.rfind(b"\n"), chunk.rfind(b"\r"))
            if after_last_break < len(chunk):
                complete -= after_last_break
            elif complete > LONGEST_LINE_BYTES:
                complete -= _UNBROKEN_BYTES
            else:
                return []
        text = plain_text(self._unfinished[:complete])
        del self._unfinished[:complete]
        first_at, self._begun_at = self._begun_at, at
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        found = [each for each in only if each.may_match(text)]
        if not text or (only and not found):
            return []
        lines = []
        for index, content in enumerate(text.removesuffix("\n").split("\n")):
            kept = (
                next(filter(None, (f.matching(content) for f in found)), None) if only else content
            )
            if kept is not None:
                lines.append(Line(kept))
                lines[-1].at = at if index else first_at
        return lines
