"""The manual's commands and examples, run as a reader would run them."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from autotune.cli.app import app

REPO = Path(__file__).parents[2]
PAGES = [
    page
    for pattern in ("*.md", "docs/*.md", "[es]*/README.md")
    for page in sorted(REPO.glob(pattern))
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    text = "".join(blocks(page, "(?:sh|console)")).replace("\\\n", " ")
    found = re.findall(r"(?:^|\$ |&& )autotune (.*)", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in found]


def run(*argv):
    return subprocess.check_output(argv, text=True)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_readme_commands_run(cli):
    # Those with `--` start a script of the reader's own.
    shown = {tuple(words): None for words in commands(REPO / "README.md") if "--" not in words}
    assert len(shown) >= 5

    for arguments in shown:
        result = cli(*arguments)
        assert result.exit_code == 0, (arguments, result.stderr)


def test_readme_shows_what_its_plan_prints(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command, *shown = blocks(REPO / "README.md", "console")[-1].splitlines()
    shown = [line for line in shown if line not in ("", "...")]

    printed = map(str.rstrip, cli(*shlex.split(command)[2:]).stdout.splitlines())

    assert len(shown) >= 5
    assert [line for line in printed if line in shown] == shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPO)))
def test_page_names_only_flags_and_files_that_exist(page):
    known = typer.main.get_command(app).commands
    for name, *words in commands(page):
        ours = words[: words.index("--")] if "--" in words else words
        flags = {word.partition("=")[0] for word in ours if word.startswith("--")}
        assert flags <= {flag for parameter in known[name].params for flag in parameter.opts}
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
    sections = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text())
    for link, section in sections:
        assert section in anchors(page.parent / (link or page.name)), (link, section)


def test_no_page_has_a_placeholder_for_its_sample():
    assert [page.name for page in PAGES if re.search(r"(?m)^[A-Z_@]{5,}$", page.read_text())] == []


def test_every_page_is_in_the_readme():
    readme = (REPO / "README.md").read_text()

    assert [page.name for page in REPO.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_help_has_an_example(cli, name):
    assert f"Example: autotune {name}" in cli(name, "--help").stdout


def test_help_loads_nothing_heavy():
    script = "import sys, autotune.cli.app; print(*{'optuna', 'numpy', 'yaml'} & set(sys.modules))"

    assert run(sys.executable, "-c", script).strip() == ""


def test_python_example_runs():
    printed = run(sys.executable, REPO / "examples/python_api.py")

    assert "Fits: False" in printed
    assert "is the fastest, measured" in printed


def test_own_study_example_runs():
    assert "micro_batch" in run(sys.executable, REPO / "examples/own_study.py")


@pytest.mark.skipif(os.name == "nt", reason="it is a POSIX script")
def test_colossalai_example_prints_the_table(scripts_on_path):
    printed = run(REPO / "examples/colossalai_table/tune.sh")

    assert "3d needs a cube; 4 is not one" in " ".join(printed.split())
    assert "PatrickStar" in printed
