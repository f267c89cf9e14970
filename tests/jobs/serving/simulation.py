"""A plain event simulation of one engine: a loop of steps over requests that arrive at random."""

import heapq
import random
from collections import deque


def simulate(rate, draw, step_seconds, slots, chunk, requests=4000, seed=0):
    """Returns each request's seconds to its first token, and for each later one.

    `draw(rng)` gives a request's prompt and its decode steps. A step prefills at most `chunk` of
    the waiting prompts, and takes `step_seconds(decoding, prefilled)`.
    """
    rng = random.Random(seed)
    now, step, arrival = 0.0, 0, rng.expovariate(rate)
    waiting, running, firsts, laters = deque(), [], [], []
    while len(firsts) < requests:
        if not waiting and not running:
            now = max(now, arrival)
        while arrival <= now:
            waiting.append([arrival, *draw(rng)])
            arrival += rng.expovariate(rate)
        room, started = chunk, []
        while waiting and room > 1e-12 and len(running) + len(started) < slots:
            taken = min(room, waiting[0][1])
            room -= taken
            waiting[0][1] -= taken
            if waiting[0][1] <= 1e-12:
                started.append(waiting.popleft())
        now += step_seconds(len(running), chunk - room)
        step += 1
        for arrived, _, steps in started:
            firsts.append(now - arrived)
            heapq.heappush(running, (step + steps, now, steps))
        while running and running[0][0] <= step:
            _, began, steps = heapq.heappop(running)
            laters.append((now - began) / steps)
    warm = requests // 10
    return firsts[warm:], laters[warm:]
