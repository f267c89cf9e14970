"""Print the manual's sample predictions afresh. Run it after a change that moves them.

A sample is a `console` block that follows the comment below, or the README's `text` block.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

REPO = Path(__file__).resolve().parent.parent
MARK = "<!-- .ci/samples.py -->"
SAMPLE = re.compile(rf"({re.escape(MARK)}\n```console\n\$ autotune ((?:.*\\\n)*.*)\n)(?s:.*?)```")
FIRST = "search --model gpt-4b --gpus 8"


def printed(arguments: str) -> str:
    argv = [sys.executable, "-m", "autotune", *shlex.split(arguments.replace("\\\n", " "))]
    env = os.environ | {"COLUMNS": "80", "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as folder:
        text = subprocess.check_output(argv, cwd=folder, env=env, text=True)
    return "".join(line.rstrip() + "\n" for line in text.splitlines())


def main() -> None:
    for page in (REPO / "README.md", *sorted(REPO.glob("docs/*.md"))):
        text = SAMPLE.sub(
            lambda found: f"{found[1]}{printed(found[2])}```", page.read_text("utf-8")
        )
        if page.name == "README.md":
            text = re.sub(r"(?s)```text\n.*?```", lambda _: f"```text\n{printed(FIRST)}```", text)
        page.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
