"""Read the lengths of real requests, and average them in the ways that the formulas need."""

import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from statistics import fmean
from typing import Any, NamedTuple

from autotune.errors import InvalidInput
from autotune.specs.inputs.files import AnyPath, read_text
from autotune.specs.inputs.tables import MAX_ROWS, read_table
from autotune.specs.inputs.values import integer
from autotune.specs.settings.serving import Job, Lengths

_MOST_TOKENS = 2**24
# Our names, and those in OpenAI's usage records, vLLM's datasets and the Mooncake and Azure traces.
_NAMES = {
    "input_tokens": ("input_tokens", "prompt_tokens", "input_length", "input_len", "contexttokens"),
    "output_tokens": (
        *("output_tokens", "completion_tokens", "output_length", "output_len"),
        "generatedtokens",
    ),
}


class Traffic(NamedTuple):
    """A job's lengths, each averaged over what it is a cost of."""

    prefilled: float  # tokens of a prompt that the prefix cache does not hold
    prompt_span: tuple[int, int]  # the positions that a prefilled token lies between
    decode_span: tuple[int, int]  # and a generated one. A long answer counts for each of its steps.


def read_workload(path: AnyPath, least: int = 1) -> tuple[Lengths, ...]:
    """Reads a CSV or JSON Lines file. The file's content says which, whatever its name."""
    text = read_text(path)
    if text.lstrip().startswith("["):
        raise InvalidInput(f"{path} is one JSON list. Write one request a line (JSON Lines).")
    if text.lstrip().startswith("{"):
        return tuple(_lengths(where, row, least) for where, row in _json_lines(path, text))
    columns = [name for names in zip(*_NAMES.values(), strict=True) for name in names]
    rows = [row for row in read_table(path, columns) if not any(map(_is_total, row.values()))]
    lengths = [_lengths(row.where, row, least) for row in rows]
    if not lengths:
        raise InvalidInput(f"{path} has only totals, and no requests.")
    # A last row that sums all the others is a total too, whatever it is called.
    is_sum = len(lengths) > 3 and tuple(map(sum, zip(*lengths[:-1], strict=True))) == lengths[-1]
    return tuple(lengths[:-1] if is_sum else lengths)


def _is_total(cell: str) -> bool:
    return bool(re.fullmatch(r"(grand |sub)?totals?:?|sum:?|average:?|mean:?", cell, re.I))


def summary_of(lengths: Sequence[Lengths]) -> dict[str, Any]:
    """Returns the settings that stand for a workload in a config."""
    inputs, outputs = zip(*lengths, strict=True)
    return {
        "input_tokens": round(fmean(inputs)),
        "output_tokens": round(fmean(outputs)),
        "longest_request": max(map(sum, lengths)),
    }


@lru_cache(maxsize=4096)
def traffic_of(job: Job) -> Traffic:
    inputs, outputs = zip(*job.lengths, strict=True)
    prompt, context = round(fmean(inputs, inputs)), round(fmean(inputs, outputs))
    return Traffic(
        prefilled=uncached(job, job.input_tokens),
        prompt_span=(prompt - round(uncached(job, prompt)), prompt),
        decode_span=(context, context + round(fmean(outputs, outputs))),
    )


def uncached(job: Job, input_tokens: float) -> float:
    """Even a prompt that is wholly cached has its last token computed again."""
    return max(1.0, input_tokens * (1 - job.prefix_hit_rate))


def _json_lines(path: AnyPath, text: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    lines = [(n, line) for n, line in enumerate(io.StringIO(text, newline=None), 1) if line.strip()]
    if len(lines) > MAX_ROWS:
        raise InvalidInput(f"{path} has more than {MAX_ROWS:,} rows, which is the limit.")
    for number, line in lines:
        where = f"{path}, line {number}"
        try:
            row = json.loads(line.rstrip())
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise InvalidInput(f"{where} is not valid JSON: {cause}.") from None
        if not isinstance(row, dict):
            raise InvalidInput(f"{where} must be an object with input_tokens and output_tokens.")
        yield where, {key.strip().lower(): value for key, value in row.items()}


def _lengths(where: str, row: Mapping[str, Any], least: int) -> Lengths:
    counts = []
    for key, names in _NAMES.items():
        name = next((name for name in names if row.get(name) is not None), None)
        if name is None:
            raise InvalidInput(f"{where} has no {key}.")
        try:
            counts.append(integer(name, str(row[name]), low=least, high=_MOST_TOKENS))
        except InvalidInput as error:
            raise InvalidInput(f"{where}: {error}") from None
    return Lengths(*counts)
