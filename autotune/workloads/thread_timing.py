"""Times generation at a given thread count, on the built-in decoder or a transformers model.

It answers requests on its input, since loading takes far longer than a run. Given one request as
its argument, as on a cluster's node, it prints that one's result and exits.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from autotune.models.shape import Shape
from autotune.trials.events import Emit, Event, serve
from autotune.workloads.decoder import Decoder, random_prompts

PROMPT_TOKENS = 32
# Takes the batch, the tokens and the seconds allowed. Gives the tokens made, and their seconds.
Timer = Callable[[int, int, float], tuple[int, float]]


def decoder_timer(shape: Shape) -> Timer:
    decoder = Decoder(shape)

    def timed(batch: int, count: int, allowed: float) -> tuple[int, float]:
        cache = decoder.new_cache(batch, count + 1)

        def step(tokens: torch.Tensor, position: int) -> torch.Tensor:
            return decoder.pick(decoder.advance(decoder.embed(tokens, position), cache, position))

        tokens = step(random_prompts(shape, batch, 1), 0)  # untimed: it wakes the threads
        started = time.perf_counter()
        for made in range(1, count + 1):
            tokens = step(tokens, made)
            if time.perf_counter() - started > allowed:
                break
        return made, time.perf_counter() - started

    return timed


def transformers_timer(name: str) -> Timer:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name)
    kind = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()
    vocab = model.get_input_embeddings().num_embeddings
    # An encoder-decoder's output begins with a start token, and a decoder's with the prompt.
    given = 1 if config.is_encoder_decoder else PROMPT_TOKENS
    warmed = set()

    def generate(batch: int, count: int, allowed: float) -> int:
        prompts = torch.randint(vocab, (batch, PROMPT_TOKENS), generator=torch.manual_seed(0))
        output = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            min_new_tokens=count,
            max_new_tokens=count,
            max_time=allowed,
            do_sample=False,
            num_beams=1,
        )
        return output.shape[1] - given

    def timed(batch: int, count: int, allowed: float) -> tuple[int, float]:
        if (first := (batch, torch.get_num_threads())) not in warmed:
            generate(batch, 2, allowed)
            warmed.add(first)
        started = time.perf_counter()
        return generate(batch, count, allowed), time.perf_counter() - started

    return timed


@cache
def _timer(model: str) -> Timer:
    source: dict[str, Any] = json.loads(model)
    if "shape" in source:
        return decoder_timer(Shape(**source["shape"]))
    return transformers_timer(source["hub_name"])


@torch.inference_mode()
def handle(request: Event, emit: Emit) -> None:
    """A request without `tokens` only loads the model."""
    timer = _timer(json.dumps(request["model"]))
    if "tokens" not in request:
        emit({"pid": os.getpid()})
        return
    if request["threads"] is not None:
        torch.set_num_threads(request["threads"])
    batch, count = request["batch"], request["tokens"]
    made, seconds = timer(batch, count, count * batch / (request.get("least_rate") or 1e-9))
    rate = made * batch / seconds
    emit({"tokens_per_second": rate, "n_threads": torch.get_num_threads(), "cut_off": made < count})


if __name__ == "__main__":
    if len(sys.argv) > 1:
        handle(json.loads(sys.argv[1]), lambda result: print(json.dumps(result)))
    else:
        serve(handle)
