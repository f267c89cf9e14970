"""Flags, typed keywords and the reference all follow from the settings' declarations."""

import subprocess
import sys
from dataclasses import dataclass
from typing import Literal

import pytest
import typer
import typer.main
from typer.testing import CliRunner

from autotune.api.groups import COMMANDS, Group
from autotune.cli.app import app
from autotune.cli.options import with_flags
from autotune.specs.inputs.settings import setting


def test_generated_files_are_up_to_date(repo):
    ended = subprocess.run(
        [sys.executable, repo / ".ci/generate.py", "--check"], capture_output=True, text=True
    )

    assert ended.returncode == 0, ended.stderr


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"suggest"}))
def test_each_declared_setting_has_its_flag_unless_it_declines_one(name):
    flags = {each.name for each in typer.main.get_command(app).commands[name].params}
    settings = [each for group in COMMANDS[name] for each in group.settings.values()]

    assert [each.name for each in settings if each.flag != (each.name in flags)] == []


def test_new_declaration_becomes_a_flag_with_its_help():
    @dataclass(frozen=True)
    class Extra:
        warp_mode: Literal["on", "off"] = setting("off", help="Bends time.")

    program, seen = typer.Typer(), {}

    @program.command()
    @with_flags(Group("Extra", (Extra,)))
    def command(**values):
        seen.update(values)

    CliRunner().invoke(program, ["--warp-mode", "on"])

    assert seen == {"warp_mode": "on"}
    assert "Bends time. One of on or off." in CliRunner().invoke(program, ["--help"]).stdout


@pytest.mark.parametrize("words", [["--help"], ["search", "--help"]])
def test_help_waits_for_no_large_library(words):
    ended = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "autotune", *words],
        capture_output=True,
        text=True,
        check=True,
    )

    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert "typer" in imported
    assert imported & {"numpy", "optuna", "pydantic", "torch", "yaml"} == set()
