"""Runs a command where loopback is the only network: torchrun listens on every interface."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

UNSHARE = ["unshare", "--map-root-user", "--net"]
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def can_isolate():
    return shutil.which("unshare") and subprocess.run([*UNSHARE, "true"]).returncode == 0


def run_on_loopback(line, **variables):
    """Returns what a shell line printed."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | variables
    finished = subprocess.run(
        [*UNSHARE, sys.executable, __file__, line], env=environment, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.execvp("sh", ["sh", "-c", sys.argv[1]])
