"""Loads any server of OpenAI's completions API, and measures its throughput and latencies.

Prompts are token ids, so their lengths are exact and no tokenizer is needed. A request's time runs
from when it was due, so neither a slow server nor a late client hides a wait.
"""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Coroutine, Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf, sqrt
from statistics import fmean
from typing import Any

import aiohttp

from autotune.trials.load import ROUNDS, Load, LoadPlan, broken_limit

_PERCENTILES = (50, 90, 95, 99)
_REQUESTS_WANTED = {None: 40, 50: 40, 90: 50, 95: 100, 99: 200}  # by the percentile to be read
_SHORTEST_SECONDS, _LONGEST_SECONDS = 1.5, 30.0  # of a load, unless its requests take longer
_STALL_SECONDS = 10.0  # at least, of silence on all streams
_MOST_ERRORS = 10  # then a load stops sending
_READ_BYTES = 2**14
_TICK_SECONDS = 0.02
_LEAST_VOCAB = 256  # every tokenizer has this many ids
_MOST_PREFIXES_WARMED = 256
_UNIQUE_TOKENS = 8  # fresh ones, after which no prefix cache can match


class RequestFailed(Exception):
    """The server refused a request, or did not answer it in full."""


@dataclass(slots=True)
class Request:
    input_tokens: int
    output_tokens: int
    due: float
    first_token_at: float | None = None
    last_token_at: float = 0.0
    chunks: int = 0
    finished: bool = False
    error: str = ""

    @property
    def seconds(self) -> float:
        return self.last_token_at - self.due

    def tokens_by(self, moment: float) -> float:
        """Returns the tokens that had arrived by then, taking them to come at an even pace."""
        if self.first_token_at is None or moment < self.first_token_at or self.error:
            return 0.0
        share = (moment - self.first_token_at) / max(1e-9, self.last_token_at - self.first_token_at)
        return min(1.0, share) * (self.output_tokens if self.finished else self.chunks)


class Prompts:
    """Writes prompts of random ids, of which a share is one of the plan's common prefixes."""

    def __init__(self, plan: LoadPlan, vocab: int) -> None:
        self._plan, self._random = plan, random.Random()  # unseeded: a server keeps old prompts
        self._ids = range(vocab // 50, vocab * 9 // 10)  # special tokens lie at either end
        longest = max(prompt for prompt, _ in plan.lengths)
        self._pool = self._drawn(longest + 2**14)
        self._prefixes: dict[int, tuple[list[str], int]] = {}
        self._turns = itertools.cycle(range(plan.distinct_prefixes))

    def text(self, tokens: int) -> str:
        """Returns them as the items of a JSON list."""
        shared = min(tokens - 1, round(tokens * self._plan.prefix_hit_rate))
        prefix = self._prefixes.setdefault(next(self._turns), self._new_start())
        return ",".join(self._run(prefix, shared) + self._run(self._new_start(), tokens - shared))

    def _new_start(self) -> tuple[list[str], int]:
        return self._drawn(_UNIQUE_TOKENS), self._random.randrange(2**14)

    def _run(self, start: tuple[list[str], int], tokens: int) -> list[str]:
        head, offset = start
        return head[:tokens] + self._pool[offset : offset + max(0, tokens - len(head))]

    def _drawn(self, count: int) -> list[str]:
        return list(map(str, self._random.choices(self._ids, k=count)))


class Client:
    """Deals requests out to the servers at `urls` in turn."""

    def __init__(self, plan: LoadPlan, urls: Sequence[str], key: str | None = None) -> None:
        self._plan, self._urls, self._key = plan, urls, key
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=aiohttp.ClientTimeout(),
        )
        self._sent: list[Request] = []
        self._errors = 0
        self._heard_at = 0.0
        self._slowest_seconds = 0.0
        self.request_seconds = 0.0  # the mean of the fullest load that the server kept up with

    async def close(self) -> None:
        await self._session.close()

    async def is_healthy(self, url: str) -> bool:
        try:
            async with asyncio.timeout(30), self._ask(f"{url}/health") as response:
                return response.status == 200
        except (aiohttp.ClientError, OSError):
            return False

    async def warm_up(self, patience_seconds: float) -> Load:
        """Learns what is served, and returns the figures of a lone request on each server."""
        served = await self._served_model()
        vocab = (served.get("meta") or {}).get("n_vocab") or self._plan.vocab or _LEAST_VOCAB
        self._prompts = Prompts(self._plan, vocab)
        options = {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        self._options = json.dumps(options | {"model": served.get("id")})[1:]
        self._slowest_seconds = patience_seconds / 5

        async def one_each() -> None:
            await asyncio.gather(*(self._send(self._request(), url) for url in self._urls))

        async def each_prefix() -> None:
            longest = max(prompt for prompt, _ in self._plan.lengths)
            count = self._plan.distinct_prefixes if self._plan.prefix_hit_rate else 0
            for url, _ in itertools.product(self._urls, range(min(count, _MOST_PREFIXES_WARMED))):
                self._sent.append(Request(longest, 1, time.perf_counter()))
                await self._send(self._sent[-1], url)

        for sending in (one_each, each_prefix, one_each):  # the first may have to compile
            lagging = await self._watched(sending())
            if self._errors:
                raise RequestFailed(next(each.error for each in self._sent if each.error))
        self._slowest_seconds = self.request_seconds = max(each.seconds for each in self._sent)
        return self._steady_figures(self._sent, len(self._urls), lagging)

    async def steady(self, concurrency: int) -> Load:
        """Keeps so many requests in flight."""
        measured: list[Request] = []
        closed_at = inf  # the number sent when enough had been measured

        async def keep_sending(url: str) -> None:
            nonlocal closed_at
            while not self._errors:
                request, sent = self._request(), len(self._sent)
                if sent > closed_at:  # these only keep the load up until the last measured one ends
                    if sent > closed_at + concurrency or all(each.finished for each in measured):
                        self._sent.pop()
                        return
                elif sent > concurrency:
                    measured.append(request)
                    rounds, seconds = len(measured) / concurrency, request.due - measured[0].due
                    enough = rounds >= ROUNDS and seconds >= _SHORTEST_SECONDS
                    if enough or (rounds >= 1 and seconds >= 2 * _LONGEST_SECONDS):
                        closed_at = sent
                await self._send(request, url)

        async def all_places() -> None:
            urls = itertools.islice(itertools.cycle(self._urls), concurrency)
            await asyncio.gather(*map(keep_sending, urls))

        return self._steady_figures(measured, concurrency, await self._watched(all_places()))

    async def at_rate(self, rate: float) -> Load:
        """Sends a Poisson stream whatever the server does, and measures the middle of it."""
        plan, life = self._plan, self.request_seconds
        wanted = min(_LONGEST_SECONDS, _REQUESTS_WANTED[plan.percentile] / rate)
        count = max(1, round(rate * max(_SHORTEST_SECONDS, 4 * life, wanted)))
        before, after = round(2 * life * rate), round(life * rate)
        start = time.perf_counter()
        opens, closes = start + before / rate, start + (before + count) / rate
        answers = [answer for _, answer in plan.lengths]
        to_drain = max(_STALL_SECONDS, closes - opens, 3 * life * max(answers) / fmean(answers))

        async def stream() -> None:
            # Given their number, the arrivals of a Poisson stream are uniform over its time.
            draws, urls = random.Random(0), itertools.cycle(self._urls)
            async with asyncio.TaskGroup() as group:
                for begins, number in ((start, before), (opens, count), (closes, after)):
                    for offset in sorted(draws.uniform(0, number / rate) for _ in range(number)):
                        await asyncio.sleep(begins + offset - time.perf_counter())
                        if self._errors >= _MOST_ERRORS:
                            return
                        group.create_task(self._send(self._request(begins + offset), next(urls)))

        lagging = await self._watched(stream(), closes + after / rate + to_drain)
        measured = self._sent[before : before + count]
        offered = sum(each.output_tokens for each in measured)
        served = sum(each.tokens_by(closes) - each.tokens_by(opens) for each in self._sent)
        share = min(1.0, served / offered) if offered else 0.0
        # The backlog of a server that keeps up still varies by chance, the more in a short load.
        behind = share < 1 - max(0.05, 0.7 / sqrt(count)) or not all(e.finished for e in measured)
        load = self._figures(measured, share * len(measured) / (closes - opens), lagging)
        load = replace(load, request_rate=rate, overloaded=behind and not load.errors)
        if load.overloaded:
            most = load.requests_per_second
            return replace(load, why=f"it served only {most:,.3g} of {rate:,.3g} requests a second")
        if not load.why:
            self.request_seconds = max(life, fmean(each.seconds for each in measured))
        return load

    def _ask(self, url: str, body: bytes | None = None) -> Any:
        """A redirect is not followed, so that nothing goes to any other address."""
        return self._session.request(
            "POST" if body else "GET", url, data=body, allow_redirects=False
        )

    async def _served_model(self) -> dict[str, Any]:
        url, wanted = self._urls[0], self._plan.model
        try:
            async with asyncio.timeout(30), self._ask(f"{url}/v1/models") as response:
                listed = {each["id"]: each for each in json.loads(await response.read())["data"]}
        except (aiohttp.ClientError, OSError) as error:
            raise RequestFailed(f"{url} does not answer: {error or 'it timed out'}") from None
        except (ValueError, KeyError, TypeError):
            return {"id": wanted}  # it has no list, and the first request tells what else is wrong
        if wanted not in listed and wanted and self._plan.url and len(listed) > 1:
            raise RequestFailed(f"it serves {', '.join(listed)}, and not {wanted}")
        return listed.get(wanted) or next(iter(listed.values()), {"id": wanted})

    def _request(self, due: float | None = None) -> Request:
        self._sent.append(Request(*next(self._lengths), due or time.perf_counter()))
        return self._sent[-1]

    async def _watched(self, sending: Coroutine[Any, Any, None], deadline: float = inf) -> float:
        """Runs a load until it ends, stalls or is overdue. Returns the client's mean lag."""
        self._sent, self._errors, self._lengths = [], 0, _evenly(self._plan.lengths)
        task, lags = asyncio.create_task(sending), []
        self._heard_at = time.perf_counter()
        while not task.done() and (now := time.perf_counter()) < deadline:
            patience = max(_STALL_SECONDS, 5 * self._slowest_seconds)
            if now - self._heard_at > patience:
                waiting = [each for each in self._sent if not each.finished and not each.error]
                stalled = [each for each in waiting if now - each.due > patience]
                for request in stalled:
                    self._fail(request, f"the server sent nothing for {patience:.0f} s")
                if stalled:
                    break
            await asyncio.wait([task], timeout=_TICK_SECONDS)
            lags.append(max(0.0, time.perf_counter() - now - _TICK_SECONDS))
        if task.done():
            task.result()
        task.cancel()
        await asyncio.wait([task])
        return fmean(lags or [0.0])

    async def _send(self, request: Request, url: str) -> None:
        prompt = self._prompts.text(request.input_tokens)
        body = f'{{"prompt": [{prompt}], "max_tokens": {request.output_tokens}, {self._options}'
        try:
            async with self._ask(f"{url}/v1/completions", body.encode()) as response:
                if response.status != 200:
                    text = (await response.content.read(2000)).decode(errors="replace")
                    raise RequestFailed(f"HTTP {response.status}: {text}")
                if response.connection:  # asyncio would map and unmap 256 KiB for each token
                    response.connection.transport.max_size = _READ_BYTES
                await self._read(request, response.content)
        except RequestFailed as error:
            self._fail(request, str(error))
        except (aiohttp.ClientError, OSError) as error:
            self._fail(request, f"the connection failed: {error or type(error).__name__}")
        except (ValueError, LookupError, TypeError, AttributeError):
            self._fail(request, "the answer is not a stream of completions")

    async def _read(self, request: Request, content: aiohttp.StreamReader) -> None:
        rest, tokens, reason, done, has_text = b"", None, None, False, False
        async for data in content.iter_any():
            now = time.perf_counter()
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                field, _, value = line.partition(b":")
                if field not in (b"data", b"error"):
                    continue
                self._heard_at = now
                if done := value.strip() == b"[DONE]":
                    continue
                event = json.loads(value.decode(errors="replace"))
                if field == b"error" or event.get("error") or event.get("object") == "error":
                    raise RequestFailed(f"error in the stream: {event.get('error') or event}")
                if usage := event.get("usage"):
                    tokens = usage["completion_tokens"]
                if choices := event.get("choices"):
                    reason = choices[0].get("finish_reason") or reason
                    # A chunk without text counts only where none has any, as for unprintable ids.
                    if text := choices[0].get("text"):
                        request.chunks += 1
                    if not has_text and (text or request.first_token_at is None):
                        request.first_token_at, has_text = now, bool(text)
                    request.last_token_at = now
        if request.first_token_at is None or not (done or reason):
            raise RequestFailed("the stream ended before the answer did")
        if tokens is None:  # chunks are not always tokens, so they are the last resort
            tokens = request.output_tokens if reason == "length" else request.chunks
        if tokens < request.output_tokens:
            raise RequestFailed(
                f"it stopped after {tokens} of {request.output_tokens} tokens; its context is too "
                "short, or it does not take ignore_eos"
            )
        request.finished = True
        self._slowest_seconds = max(self._slowest_seconds, request.seconds)

    def _fail(self, request: Request, reason: str) -> None:
        reason = reason.replace(self._key, "***") if self._key else reason
        request.error = " ".join(reason.split())[:300]
        self._errors += 1

    def _steady_figures(self, measured: Sequence[Request], concurrency: int, lag: float) -> Load:
        seconds = [each.seconds for each in measured if each.finished]
        rate = concurrency / fmean(seconds) if seconds else 0.0  # Little's law
        size = max(concurrency, len(measured) // ROUNDS)
        parts = [measured[at : at + size] for at in range(0, len(measured) - size + 1, size)]
        rounds = [
            concurrency * sum(each.output_tokens for each in part) / sum(e.seconds for e in part)
            for part in parts
            if all(each.finished for each in part)
        ]
        return replace(self._figures(measured, rate, lag), concurrency=concurrency, rounds=rounds)

    def _figures(self, measured: Sequence[Request], served_rate: float, lag: float) -> Load:
        plan, failed = self._plan, [each.error for each in self._sent if each.error]
        samples: dict[str, list[float]] = {"ttft_ms": [], "tpot_ms": []}
        for each in measured:
            if each.finished and (first := each.first_token_at):
                samples["ttft_ms"].append(1e3 * (first - each.due))
                if later := each.output_tokens - 1:
                    samples["tpot_ms"].append(1e3 * (each.last_token_at - first) / later)
        spreads = {key: _percentiles(values) for key, values in samples.items() if values}
        name = f"p{plan.percentile}" if plan.percentile else "mean"
        latencies = {key: spread[name] for key, spread in spreads.items()}
        why = failed and f"{len(failed)} of {len(self._sent)} requests failed: {failed[0]}"
        return Load(
            requests=len(self._sent),
            errors=len(failed),
            error=failed[0] if failed else "",
            requests_per_second=served_rate,
            output_tokens_per_second=served_rate
            * fmean([e.output_tokens for e in measured] or [0]),
            ttft_ms=latencies.get("ttft_ms"),
            tpot_ms=latencies.get("tpot_ms"),
            percentiles=spreads,
            client_limited=1e3 * lag > max(10.0, 0.05 * latencies.get("ttft_ms", 0.0)),
            why=why or broken_limit(plan, latencies) or "",
        )


def _evenly(lengths: Sequence[Sequence[int]]) -> Iterator[tuple[int, int]]:
    """Yields them in an order of which any short stretch is typical, by the golden ratio."""
    ordered = sorted(lengths, key=lambda each: (each[1], each[0]))
    for index in itertools.count():
        prompt, answer = ordered[int((0.5 + index * 0.6180339887) % 1 * len(ordered))]
        yield prompt, answer


def _percentiles(values: list[float]) -> dict[str, float]:
    ordered = sorted(values)
    ranks = {f"p{each}": -(-len(ordered) * each // 100) - 1 for each in _PERCENTILES}
    return {"mean": fmean(values)} | {name: ordered[rank] for name, rank in ranks.items()}
