"""Whether the load client keeps up with 1,000 streams of 30 tokens a second, on one core.

A stand-in server keeps that pace on another core. Beside our client runs a plain one on httpx2,
which huggingface_hub installs. It needs Linux and two idle cores.

    python benchmarks/load_client.py [--streams 1000]
"""

import argparse
import asyncio
import gc
import json
import multiprocessing
import os
import resource
import socket
import time

import httpx2

from autotune.trials.load import LoadPlan
from autotune.workloads.load_client import Client

PACE, TOKENS = 30, 128  # tokens a second, and in an answer
PHASES = 10  # the streams are spread over so many moments within a token's time


def chunk(content):
    data = f"data: {content if isinstance(content, str) else json.dumps(content)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


CHOICE = {"index": 0, "text": " word", "logprobs": None, "finish_reason": None}
TOKEN = chunk({"id": "cmpl-" + "0" * 32, "object": "text_completion", "choices": [CHOICE]})
END = (
    chunk({"choices": [], "usage": {"completion_tokens": TOKENS}}) + chunk("[DONE]") + b"0\r\n\r\n"
)


async def serve(listener):
    phases, now = [{} for _ in range(PHASES)], 0

    class Stream(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport

        def data_received(self, data):
            if data.startswith(b"GET"):
                self.transport.write(b"HTTP/1.1 404 -\r\nContent-Length: 0\r\n\r\n")
            elif data.startswith(b"POST"):
                head = b"HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n"
                self.transport.write(head)
                min(phases, key=len)[self.transport] = TOKENS

    await asyncio.get_running_loop().create_server(Stream, sock=listener, backlog=4096)
    start = time.monotonic()
    while True:
        now += 1
        await asyncio.sleep(start + now / PACE / PHASES - time.monotonic())
        streams = phases[now % PHASES]
        for transport, left in list(streams.items()):
            transport.write(TOKEN if left > 1 else TOKEN + END)
            streams[transport] -= 1
            if left == 1 or transport.is_closing():
                del streams[transport]


async def ours(url, streams):
    client = Client(LoadPlan(lengths=[(128, TOKENS)]), [url])
    await client.warm_up(10)
    began = time.perf_counter(), time.process_time()
    load = await client.steady(streams)
    await client.close()
    note = f"{load.errors} errors" + (", and it says that it lags" if load.client_limited else "")
    return load.output_tokens_per_second, load.tpot_ms, began, note


async def plain(url, streams):
    """Each stream asks once, after all clients have been set up."""
    clients = [
        httpx2.AsyncClient(timeout=None, verify=False, trust_env=False) for _ in range(streams)
    ]

    async def one(client):
        sent, times = time.perf_counter(), []
        async with client.stream(
            "POST", f"{url}/v1/completions", json={"prompt": [1] * 128}
        ) as got:
            async for line in got.aiter_lines():
                if line.startswith("data: {") and json.loads(line[6:])["choices"]:
                    times.append(time.perf_counter())
        return times[-1] - sent, (times[-1] - times[0]) / (TOKENS - 1)

    began = time.perf_counter(), time.process_time()
    seconds, paces = zip(*await asyncio.gather(*map(one, clients)), strict=True)
    return streams * streams * TOKENS / sum(seconds), 1e3 * sum(paces) / streams, began, ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    streams = parser.parse_args().streams
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.set_threshold(100_000)  # as in a trial
    first, second, *_ = sorted(os.sched_getaffinity(0))
    listener = socket.create_server(("127.0.0.1", 0))
    os.sched_setaffinity(0, [second])
    server = multiprocessing.get_context("fork").Process(
        target=lambda: asyncio.run(serve(listener)), daemon=True
    )
    server.start()
    os.sched_setaffinity(0, [first])
    print(f"{'':12}{'tokens/s':>10}{'TPOT ms':>9}{'of a core':>11}")
    print(f"{'the server':12}{streams * PACE:10,}{1e3 / PACE:9.1f}")
    for name, client in (("autotune", ours), ("httpx2", plain)):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        rate, tpot_ms, (wall, cpu), note = asyncio.run(client(url, streams))
        share = (time.process_time() - cpu) / (time.perf_counter() - wall)
        print(f"{name:12}{rate:10,.0f}{tpot_ms:9.1f}{share:11.0%}  {note}")
