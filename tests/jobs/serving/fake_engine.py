"""Stands in for an OpenAI-compatible server, with delays that are known.

It takes the line of any engine. A first token takes 40 ms and each later one 10 ms, over the tensor
ranks. Requests beyond its batch wait. It adds its line and each request to the file FAKE_LOG.
FAKE_FAULT is the error with which tp 2 fails to start.
"""

import asyncio
import json
import os
import sys
import time

ARGUMENTS = [each for word in sys.argv[1:] for each in word.split("=", 1)]


def option(*names, default=None):
    return next((ARGUMENTS[ARGUMENTS.index(n) + 1] for n in names if n in ARGUMENTS), default)


TP = int(option("--tensor-parallel-size", "--tp-size", "--tp_size", "-tp", default=1))
BATCH = option("--max-num-seqs", "--max-running-requests", "--max_batch_size", default=100_000)
TTFT = float(option("--ttft-ms", default=40)) / 1e3
TPOT = float(option("--tpot-ms", default=os.environ.get("FAKE_TPOT_MS", 10))) / 1e3 / TP
TPOT /= 2 if option("--speculative-config") else 1
FAULT, FAULT_AFTER = option("--fault"), int(option("--fault-after", default=4))
KEY = option("--api-key")


def log(entry):
    if path := os.environ.get("FAKE_LOG"):
        with open(path, "a") as file:
            file.write(json.dumps(entry) + "\n")


def event(content):
    data = f"data: {content if isinstance(content, str) else json.dumps(content)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


def reply(status, content, more=""):
    body = json.dumps(content)
    return f"HTTP/1.1 {status} -\r\nContent-Length: {len(body)}\r\n{more}\r\n{body}".encode()


TOKEN = event({"object": "text_completion", "choices": [{"index": 0, "text": " word"}]})


async def complete(request, writer, fault):
    tokens = request["max_tokens"] // (2 if fault == "short" else 1)
    writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
    async with slots:
        first = time.monotonic() + TTFT
        for index in range(tokens):
            await asyncio.sleep(first + index * TPOT - time.monotonic())
            if writer.is_closing() or (index == 1 and fault == "drop"):
                return
            if index == 1 and fault == "stall":
                await asyncio.sleep(3600)
            if index == 1 and fault == "stream":
                writer.write(event({"error": {"message": "the cache is full"}}) + b"0\r\n\r\n")
                return
            writer.write(TOKEN)
    last = {"choices": [{"text": "", "finish_reason": "length"}]}
    last["usage"] = {"completion_tokens": tokens}
    writer.write(event(last) + event("[DONE]") + b"0\r\n\r\n")


async def handle(reader, writer):
    global served
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
    body = await reader.readexactly(int(headers.get("content-length", 0)))
    if "/health" in first:
        writer.write(reply(200, {}))
    elif KEY and headers.get("authorization") != f"Bearer {KEY}":
        writer.write(reply(401, {"error": f"wrong key: {headers.get('authorization')}"}))
    elif "/v1/models" in first:
        writer.write(reply(200, {"data": [{"id": "served"}]}))
    else:
        served += 1
        fault, request = FAULT if served > FAULT_AFTER else None, json.loads(body)
        log({"at": time.monotonic(), "path": first.split()[1], **request})
        if fault == "crash":
            print("torch.OutOfMemoryError: CUDA out of memory.", file=sys.stderr, flush=True)
            os._exit(1)
        elif fault == "busy":
            writer.write(reply(429, {"error": "too many requests"}))
        elif fault == "redirect":
            writer.write(reply(307, {}, "Location: /elsewhere\r\n"))
        else:
            await complete(request, writer, fault)
    writer.close()


async def main():
    host, port = option("--host", default="127.0.0.1"), int(option("--port", default=0))
    assert host == "127.0.0.1"
    server = await asyncio.start_server(handle, host, port, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


log({"line": sys.argv[1:], "cpus": sorted(getattr(os, "sched_getaffinity", lambda pid: ())(0))})
if TP == 2 and (fault := os.environ.get("FAKE_FAULT")):
    sys.exit(fault)
slots, served = asyncio.Semaphore(int(BATCH)), 0
asyncio.run(main())
