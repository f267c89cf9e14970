"""One trial of a real server: start it on loopback, wait, warm it, load it and stop it.

    python -m autotune.workloads.server_trial PLAN.json [SERVER'S LINE...]

The plan is a `LoadPlan`, and each `Load` is emitted as an event. Given no line, it only loads the
server at the plan's `url`. The line is kept out of the plan's file, since it may hold a key.
"""

import asyncio
import gc
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import psutil

from autotune.trials.events import emit
from autotune.trials.load import KEY_VARIABLE, PORT, Load, LoadPlan, held_loads, next_rate
from autotune.trials.ranks import LOOPBACK, free_port
from autotune.workloads.load_client import Client, RequestFailed

_POLL_SECONDS = 0.1
_STOP_SECONDS = 15
_COMPILE_SECONDS = 300  # a server that has just started may compile on its first request
# Otherwise the engines' own workers would meet at this machine's outward address.
_ON_LOOPBACK = dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), LOOPBACK)
if sys.platform == "linux":
    _ON_LOOPBACK |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")


async def measure(plan: LoadPlan, client: Client) -> None:
    loads: list[Load] = []

    async def record(load: Awaitable[Load]) -> None:
        loads.append(await load)
        emit(asdict(loads[-1]))

    longest_prompt = max(prompt for prompt, _ in plan.lengths)
    alone = await client.warm_up((20 if plan.url else _COMPILE_SECONDS) + longest_prompt / 50)
    for concurrency in plan.concurrencies:
        await record(client.steady(concurrency))
        if loads[-1].errors:
            return
    if plan.concurrencies:
        return

    wanted, sizes = plan.request_rate, plan.fleet_sizes

    def share(capacity: float | None) -> float | None:
        """Returns each member's rate in the smallest fleet that such a capacity allows."""
        able = (wanted / size for size in sizes if wanted and wanted / size <= (capacity or 0))
        return next(able, wanted and wanted / sizes[-1])

    rate = share(plan.predicted_capacity) or alone.requests_per_second
    while rate:
        await record(client.at_rate(rate))
        held = held_loads(loads)
        # Lower rates are the slowest to measure, and cannot do better than a lone request.
        hopeless = not held and (alone.why or loads[-1].rate < alone.requests_per_second / 4)
        rate = 0.0 if hopeless else next_rate(loads, plan.predicted_capacity) or 0.0
    while (held := held_loads(loads)) and (own := share(held[-1].rate)):
        if any(load.rate == own for load in loads):
            break
        await record(client.at_rate(own))


async def run(plan: LoadPlan, servers: Sequence[subprocess.Popen[bytes]], urls: list[str]) -> int:
    client = Client(plan, urls, os.environ.get(KEY_VARIABLE, "").strip())

    async def when_ready() -> None:
        for url in urls if servers else ():
            while not await client.is_healthy(url):
                await asyncio.sleep(_POLL_SECONDS)
        await measure(plan, client)

    task = asyncio.create_task(when_ready())
    while not task.done() and all(server.poll() is None for server in servers):
        await asyncio.wait([task], timeout=_POLL_SECONDS)
    task.cancel()
    await asyncio.wait([task])
    await client.close()
    await asyncio.sleep(_POLL_SECONDS)  # a dying server drops its connections before it exits
    for code in (server.poll() for server in servers):
        if code is not None:
            ending = "was killed by SIGKILL" if code == -9 else f"ended with code {code}"
            print(f"error: the server {ending}", file=sys.stderr)
            return 1
    try:
        task.result()
    except RequestFailed as error:
        emit({"failed": str(error)})
    return 0


def start(
    line: Sequence[str], port: int, cores: Sequence[Sequence[int]]
) -> subprocess.Popen[bytes]:
    """With `cores`, it runs on those alone, and is told so in each engine's own variable."""
    cpus = [cpu for core in cores for cpu in core]
    env = dict.fromkeys(("OMP_NUM_THREADS", "LLAMA_ARG_THREADS"), str(len(cores))) if cores else {}
    binds = cpus and sys.platform != "darwin"
    return subprocess.Popen(
        [word.replace(PORT, str(port)) for word in line],
        env=os.environ | _ON_LOOPBACK | env,
        preexec_fn=(lambda: psutil.Process().cpu_affinity(cpus))
        if binds and os.name != "nt"
        else None,
    )


def _shares_of_cores(count: int) -> list[list[Sequence[int]]]:
    if count == 1:
        return [[]]
    from autotune.specs.hardware.topology import detect

    machine = detect()
    cores = [core.cpus for core in machine.performance_cores][: machine.usable]
    each = max(1, len(cores) // count)
    return [[cores[(n * each + k) % len(cores)] for k in range(each)] for n in range(count)]


def main(plan_file: str, *line: str) -> int:
    plan = LoadPlan(**json.loads(Path(plan_file).read_bytes()))
    if sys.platform != "win32":  # each stream takes a file, and the usual limit is 1,024
        import resource

        with suppress(ValueError, OSError):
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(2**16, most % 2**63), most))
    gc.set_threshold(100_000)  # a collection would show as latency
    if plan.url:
        return asyncio.run(run(plan, [], [plan.url]))
    if not shutil.which(line[0]):
        sys.exit(f"error: the program {line[0]!r} was not found")
    ports = [free_port() for _ in range(plan.servers)]
    servers = []
    try:
        for port, cores in zip(ports, _shares_of_cores(plan.servers), strict=True):
            servers.append(start(line, port, cores))
        return asyncio.run(run(plan, servers, [f"http://{LOOPBACK}:{port}" for port in ports]))
    finally:  # whoever started this process ends whatever is still left, on a time-out too
        for server in servers:
            server.terminate()
        for server in servers:
            with suppress(subprocess.TimeoutExpired):
                server.wait(_STOP_SECONDS)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
