"""The files behind a command, so that a later check can say which of them changed."""

import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from autotune.jobs.timing.runs import file_digest

_MOST_HASHED_BYTES = 256 * 2**20


def files_in(argv: Sequence[str], cwd: Path) -> list[str]:
    """The program, with links followed, and each argument that names a file."""
    if not argv:
        return []
    program = argv[0] if os.path.dirname(argv[0]) else shutil.which(argv[0]) or argv[0]
    paths = (os.path.join(cwd, word) for word in (program, *argv[1:]))
    return [os.path.abspath(path) for path in paths if os.path.isfile(path)]


def stored_folder(evidence: Mapping[str, Any], name: str) -> Path:
    """Returns a folder that a study ran in, or the present one if that is gone."""
    folder = Path(evidence["folders"][name])
    return folder if folder.is_dir() else Path.cwd()


def identities(paths: Iterable[str]) -> dict[str, str]:
    return {path: _identity(Path(path)) for path in paths}


def _identity(path: Path) -> str:
    try:
        size = path.stat().st_size
        content = f"sha256 {file_digest(path)}" if size <= _MOST_HASHED_BYTES else f"{size:,} bytes"
    except OSError:
        return "missing"
    return f"{path.resolve()}, {content}" if path.is_symlink() else content
