"""Runs an engine's own benchmark: its server, if it needs one, and then its commands in turn.

    python -m autotune.workloads.engine_benchmark PLAN.json

The plan holds `server` (an argv, or null) and `commands`. An argument `{port}` becomes a loopback
port that is free on this node.
"""

import json
import socket
import subprocess
import sys
import time
from http.client import HTTPConnection, HTTPException
from pathlib import Path

_HOST = "127.0.0.1"
_POLL_SECONDS = 0.1


def main(plan_file: str) -> int:
    plan = json.loads(Path(plan_file).read_text(encoding="utf-8"))
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]

    def start(argv: list[str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen([str(port) if word == "{port}" else word for word in argv])

    # Whoever started this process ends all that it leaves running, on time-out too.
    server = start(plan["server"]) if plan["server"] else None
    while server and not _is_healthy(port):
        if server.poll() is not None:
            return _server_ended(server)
        time.sleep(_POLL_SECONDS)
    for argv in plan["commands"]:
        exit_code = start(argv).wait()
        if server and server.poll() is not None:
            return _server_ended(server)
        if exit_code:
            return 1
    return 0


def _is_healthy(port: int) -> bool:
    connection = HTTPConnection(_HOST, port, timeout=30)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()


def _server_ended(server: subprocess.Popen[bytes]) -> int:
    print(f"error: the server ended with code {server.returncode}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
