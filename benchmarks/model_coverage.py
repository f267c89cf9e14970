"""Read every language model that transformers can build, and compare it with the real module.

    python benchmarks/model_coverage.py [--configs FOLDER] [--types llama,jamba]

The models are the default configs of the installed transformers' causal, sequence-to-sequence,
masked and image-text-to-text types, and each config.json under `--configs`. A model outside the
table has its parameters counted off the very module that it is compared with, so the matmul FLOPs
and the KV cache are the stricter checks. They come from a forward pass on the meta device through
the first blocks, where the model's code can run there.
"""

import argparse
import json
import os
import tempfile
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.auto import modeling_auto

from autotune import InvalidInput
from autotune.specs.models import inspection
from autotune.specs.models.architecture import Architecture
from autotune.specs.models.execution import Execution, ModelCode, Tokens
from autotune.specs.models.parts.recurrent import Recurrent
from autotune.specs.models.resolve import resolve_model
from autotune.workloads import inspect_model

TASKS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM")
BLOCKS, TOKENS = 4, 8


class Stop(Exception):
    pass


def configs(folder: Path | None, types: list[str] | None) -> dict[str, dict[str, Any]]:
    found = {}
    for task in TASKS:
        for name, class_name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            if name not in found and (not types or name in types):
                found[name] = default_config(name, class_name)
    for path in sorted(folder.rglob("*.json")) if folder else ():
        if "model_type" in (config := json.loads(path.read_text())):
            found[str(path.relative_to(folder))] = config
    return found


def default_config(model_type: str, class_name: str) -> dict[str, Any]:
    try:
        text = transformers.AutoConfig.for_model(model_type).to_json_string(use_diff=False)
    except Exception:  # some types have no default
        return {}
    return json.loads(text) | {"architectures": [class_name]}


def real_model(config: dict[str, Any]) -> torch.nn.Module | None:
    """Builds it from a saved folder as a user would, apart from autotune's own way."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        try:
            loaded = transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=False, attn_implementation="eager"
            )
            with torch.device("meta"):
                return getattr(transformers, config["architectures"][0])(loaded)
        except Exception:
            return None


def forward_pass(real: Any, model: Architecture) -> tuple[int, int] | None:
    """Returns the FLOPs and the cached values of a decoder's first blocks, if they run."""
    lists = [
        each
        for name, each in real.named_modules()
        if isinstance(each, torch.nn.ModuleList) and len(each) == model.layers
        if "vis" not in name and "audio" not in name
    ]
    if len(model.stacks) > 1 or not lists:
        return None
    counter, seen = FlopCounterMode(display=False), {}

    def enter(module: Any, arguments: Any, keywords: dict[str, Any]) -> None:
        seen["before"] = counter.get_total_flops()
        given = (*arguments, *keywords.values())
        seen["cache"] = next((e for e in given if isinstance(e, transformers.Cache)), None)

    def leave(*_: Any) -> None:
        raise Stop

    lists[0][0].register_forward_pre_hook(enter, with_kwargs=True)
    lists[0][:BLOCKS][-1].register_forward_hook(leave)
    try:
        for each in real.modules():
            if hasattr(each, "config"):
                each.config._experts_implementation_internal = "batched_mm"
        with torch.no_grad(), torch.device("meta"), counter:
            real.eval()(input_ids=torch.zeros(1, TOKENS, dtype=torch.long), use_cache=True)
    except Stop:
        layers = getattr(
            getattr(seen["cache"], "self_attention_cache", seen["cache"]), "layers", ()
        )
        held = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        cached = sum({id(each): each.numel() for each in held if torch.is_tensor(each)}.values())
        return counter.get_total_flops() - seen["before"], cached
    except Exception:  # its code reads a tensor's values, or needs an image
        return None
    return None


def predicted_pass(model: Architecture) -> tuple[float, float]:
    """A recurrence is compared by its linear layers alone, since its kernels differ."""
    run = Execution(code=ModelCode(in_transformers=True), flash=False, cache_value_bytes=1)
    tokens = Tokens(TOKENS, 0, TOKENS)
    flops = cached = 0.0
    for part in (part for block in model.blocks[:BLOCKS] for part in block.parts):
        if isinstance(part, Recurrent):
            flops += sum(each.flops for each in part.linear_operations(run, tokens))
            continue
        flops += sum(each.flops for each in part.operations(run, tokens))
        if getattr(part, "index_heads", 0):  # transformers keeps the indexer's keys elsewhere
            part = replace(part, index_heads=0)
        cached += part.cache_bytes(run, TOKENS)
    return flops, cached


def compare(config: dict[str, Any], real: Any) -> dict[str, float]:
    """Returns the relative error of each figure that can be compared."""
    model = resolve_model({"model": config})
    total = sum(each.numel() for each in real.parameters())
    how = "read off the model" if model.reading else "from the table"
    errors = {f"parameters, {how}": model.architecture.parameters / total - 1}
    if measured := forward_pass(real, model.architecture):
        flops, cached = predicted_pass(model.architecture)
        errors["matmul FLOPs"] = flops / measured[0] - 1
        if measured[1]:
            errors["KV cache"] = cached / measured[1] - 1
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--configs", type=Path, help="a folder of config.json files")
    parser.add_argument("--types", type=lambda text: text.split(","), help="only these types")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    built, refused, compared, close = 0, 0, Counter(), Counter()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        inspection._built = inspect_model.answer  # spares each model the import of torch
        for name, config in configs(options.configs, options.types).items():
            if (real := real_model(config)) is None:
                continue
            built += 1
            try:
                errors = compare(config, real)
            except InvalidInput as error:
                refused += 1
                print(f"{name}: refused. {str(error)[:150]}", flush=True)
                continue
            compared.update(errors.keys())
            close.update(what for what, error in errors.items() if abs(error) <= 0.01)
            if off := [f"{what} {e:+.1%}" for what, e in errors.items() if abs(e) > 0.01]:
                print(f"{name}: {', '.join(off)}", flush=True)
    print(f"\ntransformers {transformers.__version__} builds {built}; {built - refused} are read.")
    for what, count in sorted(compared.items()):
        print(f"{what}: {close[what]} of {count} within 1%")


if __name__ == "__main__":
    main()
