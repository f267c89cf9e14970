"""Text that remembers where in the user's files each of its characters came from.

The `2` of `--tp $TP` comes from the assignment `TP=2`, by way of the reference `$TP`. Either is a
place at which the value can be changed.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple

# Stands in a value for a part that only running the script would tell. Its groups are the part's
# name and the flags that it may hold. A variable that is never set lacks the second.
UNKNOWN = re.compile("\ue000([^\ue001\ue005]*)(?:\ue005([^\ue001]*))?\ue001")
ANY_FLAGS = "*"
_MOST_PLACES = 8  # that are remembered for a character, however often it is passed on
_SIGNS, _INERT_SIGNS = "$()", "\ue002\ue003\ue004"  # so that `eval` leaves its name alone


class Place(NamedTuple):
    file: str
    start: int
    end: int


Edit = Sequence[tuple[Place, str]]


@dataclass(frozen=True)
class Text:
    string: str = ""
    origins: tuple[tuple[Place, ...], ...] = ()  # of each character, from definition to last use

    @classmethod
    def of_file(cls, file: str, string: str) -> "Text":
        return cls(string, tuple((Place(file, at, at + 1),) for at in range(len(string))))

    @classmethod
    def joined(cls, parts: Iterable["Text"], separator: str = "") -> "Text":
        between = cls.implied(separator)
        pieces = [piece for part in parts for piece in (between, part)][1:]
        origins = chain.from_iterable(piece.origins for piece in pieces)
        return cls("".join(piece.string for piece in pieces), tuple(origins))

    @classmethod
    def implied(cls, string: str) -> "Text":
        """Returns text that stands in no file."""
        return cls(string, ((),) * len(string))

    def __getitem__(self, span: slice) -> "Text":
        return Text(self.string[span], self.origins[span])

    def __len__(self) -> int:
        return len(self.string)

    def giving(self, result: str) -> "Text":
        """Returns the result of this expression, which can be changed only as a whole."""
        return Text(result, (tuple(self.places()),) * len(result))

    def unknown(self, name: str, flags: Iterable[str] | None = ()) -> "Text":
        """Returns an unknown value in its place. `flags` is None for an unset variable."""
        held = "" if flags is None else "\ue005" + ",".join(flags)
        name = name.translate(str.maketrans(_SIGNS, _INERT_SIGNS))
        return self.giving(f"\ue000{name}{held}\ue001")

    def through(self, reference: "Text") -> "Text":
        places = tuple(reference.places())
        return Text(self.string, tuple(each[:_MOST_PLACES] + places for each in self.origins))

    def places(self) -> list[Place]:
        """Returns the stretches of the files that may stand for all of it, its definition first."""
        if not self.origins or not all(self.origins):
            return []
        shared = set(self.origins[0]).intersection(*self.origins)
        found = [
            _stretch([origin[0] for origin in self.origins]),
            *(place for place in self.origins[0] if place in shared),
            _stretch([origin[-1] for origin in self.origins]),
        ]
        return list(dict.fromkeys(filter(None, found)))


def _stretch(places: Sequence[Place]) -> Place | None:
    if all(a == b or (a.file, a.end) == (b.file, b.start) for a, b in pairwise(places)):
        return places[0]._replace(end=places[-1].end)
    return None


def readable(value: str) -> str:
    """Returns it with each unknown part as the script names it, such as `$SIZE`."""
    return UNKNOWN.sub(r"\1", value).translate(str.maketrans(_INERT_SIGNS, _SIGNS))


def edited(files: Mapping[str, str], edit: Edit) -> dict[str, str]:
    changed = dict(files)
    for (file, start, end), new in sorted(edit, reverse=True):
        changed[file] = changed[file][:start] + new + changed[file][end:]
    return changed


def line_ending(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"
