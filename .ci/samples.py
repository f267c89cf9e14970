"""Print the manual's sample predictions afresh: `python .ci/samples.py [PAGE...]`.

A sample is a `console` block that follows the comment `<!-- .ci/samples.py -->`. Its commands run
in an empty folder, or in a copy of the one that the comment names, as in `in examples/baseline`.
An output with a line `...` keeps only the labelled notes, such as `Best`, that it shows already.
One that is nothing but `...` stays so.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

REPO = Path(__file__).resolve().parent.parent
SAMPLE = re.compile(r"(<!-- \.ci/samples\.py (?:in (\S+) )?-->\n```console\n)((?s:.*?))```")
COMMAND = re.compile(r"(?m)^(\$ autotune ((?:.*\\\n)*.*)\n)((?:(?!\$ ).*\n)*)")
NOTE = re.compile(r"(?m)^(?=[A-Za-z ]{8} \S)([A-Z][a-z]+)(?:  +|(?<=\w{8}) )\S.*\n(?: {9}.*\n)*")
GAP = "...\n"


def printed(arguments: str, folder: str) -> str:
    argv = [sys.executable, "-m", "autotune", *shlex.split(arguments.replace("\\\n", " "))]
    env = os.environ | {"COLUMNS": "80", "CUDA_VISIBLE_DEVICES": ""}
    text = subprocess.check_output(argv, cwd=folder, env=env, text=True)
    return "".join(line.rstrip() + "\n" for line in text.splitlines())


def excerpt(text: str, shown: str) -> str:
    if shown == GAP:
        return GAP
    if GAP not in shown:
        return text
    labels = NOTE.findall(shown)
    kept = NOTE.sub(lambda note: note[0] if note[1] in labels else GAP, text)
    return re.sub(r"(?m)^\.\.\.\n(\n*\.\.\.\n)+", GAP, kept)


def reprinted(sample: re.Match[str]) -> str:
    opening, start, block = sample.groups()
    with tempfile.TemporaryDirectory() as folder:
        if start:
            shutil.copytree(REPO / start, folder, dirs_exist_ok=True)
        fresh = COMMAND.sub(lambda run: run[1] + excerpt(printed(run[2], folder), run[3]), block)
    return f"{opening}{fresh}```"


def main() -> None:
    every = (REPO / "README.md", *sorted(REPO.glob("docs/*.md")))
    for page in map(Path, sys.argv[1:] or every):
        page.write_text(SAMPLE.sub(reprinted, page.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main()
