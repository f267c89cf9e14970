"""Times the built-in decoder, a transformers model or a user's module at a given thread count.

It answers requests on its input, since loading takes far longer than a run. Given one request as
its argument, as on a cluster's node, it prints that one's result and exits.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import torch

from autotune.specs.models.shape import Shape
from autotune.trials.events import Emit, Event, serve
from autotune.workloads import module_loading
from autotune.workloads.decoder import Decoder, random_prompts

PROMPT_TOKENS = 32
SOUND_SAMPLES = 5 * 16_000  # five seconds
RUN_SECONDS = 0.2  # for which a forward pass or a training step is repeated
# Takes the batch, the tokens and the rate below which to give up. Gives the rate, and if it did.
Timer = Callable[[int, int, float], tuple[float, bool]]


@torch.inference_mode()
def decoder_timer(shape: Shape) -> Timer:
    decoder = Decoder(shape)

    @torch.inference_mode()
    def timed(batch: int, count: int, least_rate: float) -> tuple[float, bool]:
        cache = decoder.new_cache(batch, count + 1)

        def step(tokens: torch.Tensor, position: int) -> torch.Tensor:
            return decoder.pick(decoder.advance(decoder.embed(tokens, position), cache, position))

        tokens = step(random_prompts(shape, batch, 1), 0)  # untimed: it wakes the threads
        started = time.perf_counter()
        for made in range(1, count + 1):
            tokens = step(tokens, made)
            if time.perf_counter() - started > count * batch / least_rate:
                break
        return made * batch / (time.perf_counter() - started), made < count

    return timed


def generation_timer(model: Any) -> Timer:
    # An encoder-decoder's output begins with a start token, and a decoder's with the prompt.
    given = 1 if model.config.is_encoder_decoder else PROMPT_TOKENS
    warmed = set()

    def generate(batch: int, count: int, allowed: float) -> int:
        output = model.generate(
            **_random_inputs(model, batch, PROMPT_TOKENS),
            min_new_tokens=count,
            max_new_tokens=count,
            max_time=allowed,
            do_sample=False,
            num_beams=1,
        )
        return min(count, max(1, output.shape[1] - given))

    def timed(batch: int, count: int, least_rate: float) -> tuple[float, bool]:
        allowed = count * batch / least_rate
        if (first := (batch, torch.get_num_threads())) not in warmed:
            generate(batch, 2, allowed)
            warmed.add(first)
        started = time.perf_counter()
        made = generate(batch, count, allowed)
        seconds = time.perf_counter() - started
        return made * batch / seconds, made < count and seconds > allowed

    return torch.inference_mode()(timed)


def repeating_timer(call_for: Callable[[int, int], Callable[[], Any]]) -> Timer:
    """`call_for(batch, tokens)` gives the work on one batch, which is repeated for a while."""
    call_for, warmed = lru_cache(maxsize=4)(call_for), set()

    def timed(batch: int, tokens: int, least_rate: float) -> tuple[float, bool]:
        call, calls = call_for(batch, tokens), 0
        if (first := (call, torch.get_num_threads())) not in warmed:
            call()
            warmed.add(first)
        started = time.perf_counter()
        while (seconds := time.perf_counter() - started) < RUN_SECONDS:
            call()
            calls += 1
        return calls * batch / seconds, False

    return timed


def transformers_timer(source: dict[str, Any]) -> Timer:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if "hf_config" in source:
        return generation_timer(_with_random_weights(source["hf_config"], source["layers"]))
    config = transformers.AutoConfig.from_pretrained(source["hub_name"])
    named = getattr(transformers, (config.architectures or [""])[0] or "_", None)
    kind = _generating_class(config) if source["generates"] else transformers.AutoModel
    model = (named or kind).from_pretrained(source["hub_name"], dtype=torch.float32).eval()
    if source["generates"]:
        return generation_timer(model)
    return repeating_timer(
        lambda *sizes: partial(torch.inference_mode()(model), **_random_inputs(model, *sizes))
    )


def _generating_class(config: Any) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


def _with_random_weights(values: dict[str, Any], layers: int) -> Any:
    """Its language model alone, cut to its first layers."""
    from transformers import AutoConfig

    dropped = ("auto_map", "quantization_config", "dtype", "torch_dtype")
    config = AutoConfig.for_model(**{k: v for k, v in values.items() if k not in dropped})
    if not config.is_encoder_decoder:
        config = config.get_text_config()
        whole = config.num_hidden_layers
        if layers < whole:
            lists = {
                k: v for k, v in vars(config).items() if isinstance(v, list) and len(v) == whole
            }
            config.update({key: value[:layers] for key, value in lists.items()})
            config.num_hidden_layers = layers
    return _generating_class(config).from_config(config, dtype=torch.float32).eval()


def _random_inputs(model: Any, batch: int, tokens: int) -> dict[str, torch.Tensor]:
    """Of each kind that the model takes first: text, an image or a sound."""
    config, names = model.config, {model.main_input_name}
    if hasattr(config, "vision_config") and not model.can_generate():  # as CLIP compares the two
        names = {"input_ids", "pixel_values"}
    torch.manual_seed(0)
    inputs = {}
    if "input_ids" in names:
        text = config.get_text_config(encoder=True)
        tokens = min(tokens, getattr(text, "max_position_embeddings", None) or tokens)
        inputs["input_ids"] = torch.randint(text.vocab_size, (batch, tokens))
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if "pixel_values" in names:
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        side = getattr(vision, "image_size", None) or 224
        size = (side, side) if isinstance(side, int) else side
        inputs["pixel_values"] = torch.randn(batch, getattr(vision, "num_channels", 3), *size)
    if "input_values" in names:
        inputs["input_values"] = torch.randn(batch, SOUND_SAMPLES)
    if "input_features" in names and hasattr(config, "num_mel_bins"):
        frames = 2 * getattr(config, "max_source_positions", 1500)
        inputs["input_features"] = torch.randn(batch, config.num_mel_bins, frames)
    if not inputs:
        raise ValueError(
            f"No {model.main_input_name} can be made up for this model. "
            "Write a function that builds it with its inputs, and give --model FILE.py:build."
        )
    return inputs


def module_timer(source: dict[str, Any]) -> Timer:
    build = module_loading.load(source)

    def training_step(batch: int, tokens: int) -> Callable[[], None]:
        module, inputs = module_loading.built(build, batch)
        optimizer = torch.optim.AdamW(module.parameters(), 1e-6, fused=True)

        def step() -> None:
            module_loading.loss_in(module(**inputs)).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    return repeating_timer(training_step)


@cache
def _timer(model: str) -> Timer:
    source: dict[str, Any] = json.loads(model)
    if "shape" in source:
        return decoder_timer(Shape(**source["shape"]))
    return module_timer(source["builder"]) if "builder" in source else transformers_timer(source)


def handle(request: Event, emit: Emit) -> None:
    """A request without `tokens` only loads the model."""
    timer = _timer(json.dumps(request["model"]))
    if "tokens" not in request:
        emit({"pid": os.getpid()})
        return
    if request["threads"] is not None:
        torch.set_num_threads(request["threads"])
    rate, cut_off = timer(request["batch"], request["tokens"], request.get("least_rate") or 1e-9)
    emit({"rate": rate, "n_threads": torch.get_num_threads(), "cut_off": cut_off})


if __name__ == "__main__":
    if len(sys.argv) > 1:
        handle(json.loads(sys.argv[1]), lambda result: print(json.dumps(result)))
    else:
        serve(handle)
