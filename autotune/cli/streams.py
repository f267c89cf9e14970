"""Keep the locale and the state of stdout and stderr from ending a command."""

import io
import os
import sys
from typing import Any


def prepare_streams() -> None:
    """Makes both streams write UTF-8, and drop their output once nobody reads it."""
    if sys.getfilesystemencoding() == "ascii" and "utf8" not in sys._xoptions:
        # File names and trials' arguments need UTF-8 too, which Python can only choose at start.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)  # it was closed, and a journal would get its number
    os.close(descriptor)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        if sys.platform != "win32" or not os.isatty(descriptor):  # its console takes no bytes
            output = io.BufferedWriter(_Output(descriptor, "w", closefd=False))
            text = io.TextIOWrapper(output, "utf-8", "surrogateescape", line_buffering=True)
            setattr(sys, name, text)


class _Output(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.fileno())
            if self.fileno() == 1 and not isinstance(error, BrokenPipeError):
                raise OSError(error.errno, error.strerror, "stdout") from None  # a lost answer
            return len(data)
