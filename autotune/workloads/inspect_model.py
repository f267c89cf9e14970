"""Read an architecture off the real transformers model, which is built on the meta device.

`models/inspection.py` starts this as a process. It takes a config.json on standard input, and
prints one line of JSON: a reading, or an `error`. Only transformers' own classes are ever built.
"""

import json
import re
import sys
import warnings
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from autotune.specs.models.architecture import Architecture, Block, Stack
from autotune.specs.models.inspection import CannotBuild, Reading
from autotune.specs.models.parts.part import Norm, Projection
from autotune.workloads.inspect_model_blocks import has_matrices, read_block
from autotune.workloads.inspect_model_mixers import Place
from autotune.workloads.inspect_model_weights import attribute, is_norm, size_of

# These name code outside transformers, or a kernel to fetch, or weights that are not there.
_LEFT_OUT = re.compile("auto_map|_implementation|quantization_config|custom_pipelines")
_TOWER = re.compile(
    "vis(ion|ual)|audio|image|video|speech|vq|tower|projector|connector|qformer|resampler|aligner"
    "|multi_?modal|merger|protein|tokenizer|codec|talker|token2wav|t2u|vocoder|depth_decoder"
)
_REPEATS = re.compile("loop|cycles|ut_steps|recursions")
_TASKS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM")
_NOTABLE_SHARE = 0.02  # of the parameters


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    print("\n" + json.dumps(answer(json.load(sys.stdin))))


def answer(config: dict[str, Any]) -> dict[str, Any]:
    try:
        return read_model(build(config)).as_json()
    except CannotBuild as error:
        return {"error": str(error)}


def build(values: dict[str, Any]) -> nn.Module:
    release = f"transformers {transformers.__version__}"
    values = _without_foreign_code(values)
    named = _named_class(values)
    if values["model_type"] in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[values["model_type"]]
    elif named:
        config_class = named.config_class
        values["model_type"] = config_class.model_type
    else:
        raise CannotBuild(f"{release} lacks it (a later one may have it; remote code is never run)")
    try:
        config = config_class.from_dict(values, attn_implementation="eager")
        fits = named and issubclass(config_class, named.config_class)
        with torch.device("meta"):
            return (named if fits else _usual_class(config))(config)
    except CannotBuild:
        raise
    except Exception as error:  # a model's constructor may raise anything on a config's values
        cause = " ".join(str(error).split()) or type(error).__name__
        raise CannotBuild(f"{release} cannot build it from this config ({cause:.200})") from None


def _without_foreign_code(values: dict[str, Any]) -> dict[str, Any]:
    return {key: _decoded(value) for key, value in values.items() if not _LEFT_OUT.search(key)}


def _decoded(value: Any) -> Any:
    """Strict JSON holds infinity as text, which transformers writes under `__float__`."""
    if isinstance(value, list):
        return [_decoded(each) for each in value]
    if isinstance(value, dict):
        return float(value["__float__"]) if "__float__" in value else _without_foreign_code(value)
    return float(value) if value in ("Infinity", "-Infinity") else value


def _named_class(values: dict[str, Any]) -> Any:
    names = values.get("architectures")
    found = (
        getattr(transformers, str(names[0]), None) if names and isinstance(names, list) else None
    )
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model and getattr(found, "config_class", None) else None


def _usual_class(config: Any) -> Any:
    tasks = _TASKS[::-1] if attribute(config, "is_decoder") else _TASKS
    tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in tasks]
    for table in (*tables, modeling_auto.MODEL_MAPPING_NAMES):
        if name := table.get(config.model_type):
            return getattr(transformers, name if isinstance(name, str) else name[0])
    raise CannotBuild("transformers has no model class for it")


def read_model(model: nn.Module) -> Reading:
    table, root = _language_model(model)
    lists = _block_lists(model, root)
    hidden = size_of([_config_at(model, next(reversed(lists)))], "hidden_size", "d_model")
    hidden = hidden or table.weight.shape[1]
    nearest: dict[str, str] = {}
    counted: set[int] = set()
    stacks = [_read_stack(model, path, hidden, nearest, counted) for path in lists]
    stacks = [stack for stack in stacks if _computes(stack)]
    if not stacks:
        raise CannotBuild("its layers are like none that autotune can price")
    head = model.get_output_embeddings()
    output = getattr(head, "weight", None)
    writes = output is not None and output.shape[0] > table.weight.shape[0] // 2
    inside = tuple(f"{path}." for path in lists)
    outside = {n: p for n, p in model.named_parameters() if not n.startswith(inside)}
    positions = [
        len(each)
        for name, each in outside.items()
        if re.search(r"(wpe|pos\w*_embed\w*|embed_positions)\.weight", name)
        and name.startswith(root)
        and not _TOWER.search(name)
    ]
    architecture = Architecture(
        stacks=tuple(sorted(stacks, key=lambda stack: not stack.blocks[0].encodes)),
        hidden=hidden,
        vocab=table.weight.shape[0],
        table_width=0 if table.weight.shape[1] == hidden else table.weight.shape[1],
        tied_embeddings=not writes or output is table.weight,
        learned_positions=max(positions, default=0),
        tower_parameters=sum(p.numel() for name, p in outside.items() if _is_tower(name, root)),
        labels=0 if writes or model.can_generate() else size_of([model.config], "num_labels"),
    )
    total = sum(each.numel() for each in model.parameters())
    architecture = replace(architecture, extra_parameters=total - architecture.parameters)
    return Reading(architecture, tuple(_notes(model, architecture, nearest)))


def _language_model(model: nn.Module) -> tuple[nn.Module, str]:
    """Returns the token table, and the path of the smallest module with it and with blocks."""
    paths = {module: path for path, module in reversed(list(model.named_modules()))}
    tables = [m for m in paths if isinstance(m, nn.Embedding) and not _TOWER.search(paths[m])]
    try:
        table = model.get_input_embeddings()
    except (NotImplementedError, AttributeError):
        table = None
    if table not in paths or getattr(getattr(table, "weight", None), "ndim", 0) != 2:
        vocabularies = [each for each in tables if not re.search("pos", paths[each])]
        table = max(vocabularies, key=lambda each: each.weight.numel(), default=None)
    if table is None:
        raise CannotBuild("it has no table of tokens, so it is not a language model")
    words = paths[table].split(".")
    for length in reversed(range(len(words))):
        root = "".join(f"{word}." for word in words[:length])
        is_half = attribute(model.config, "is_encoder_decoder") and re.search(
            r"(en|de)coder\.", root
        )
        if not is_half and _block_lists(model, root):
            return table, root
    raise CannotBuild("it has no list of layers")


def _block_lists(model: nn.Module, root: str) -> dict[str, nn.ModuleList]:
    found: dict[str, nn.ModuleList] = {}
    for path, each in model.named_modules():
        if (
            isinstance(each, nn.ModuleList)
            and path.startswith(root)
            and not path.startswith(tuple(f"{outer}." for outer in found))
            and not _TOWER.search(path.removeprefix(root))
            and not re.search("mtp|head|pooler|embed", path.removeprefix(root))
            and any(has_matrices(child) for block in each if block for child in block.children())
        ):
            found[path] = each
    return found


def _is_tower(name: str, root: str) -> bool:
    return bool(_TOWER.search(name.removeprefix(root)))


def _config_at(model: nn.Module, path: str) -> Any:
    """Returns the config of the innermost module on a path that has one."""
    words = path.split(".")
    owners = (model.get_submodule(".".join(words[:length])) for length in range(len(words)))
    return [owner.config for owner in owners if hasattr(owner, "config")][-1]


def _read_stack(
    model: nn.Module, path: str, hidden: int, nearest: dict[str, str], counted: set[int]
) -> Stack:
    config, has_encoder = _config_at(model, path), attribute(model.config, "is_encoder_decoder")
    modules = list(model.get_submodule(path))
    if groups := size_of([config], "num_hidden_groups"):  # ALBERT runs each of its layers again
        modules = [each for each in modules for _ in range(config.num_hidden_layers // groups)]
    encodes = "decoder" not in path if has_encoder else not _is_causal(model, config, modules)
    types = attribute(config, "layer_types") or attribute(config, "attention_layers") or []
    rotary = any("Rotary" in type(each).__name__ for each in model.modules())
    hidden = size_of([config], "hidden_size", "d_model") or hidden
    blocks = []
    for layer, module in enumerate(modules):
        place = Place(hidden, str(types[layer]) if layer < len(types) else "", not encodes, rotary)
        own = {id(each): each.numel() for each in module.parameters() if id(each) not in counted}
        counted.update(own)
        parts, priced_as = read_block(
            module, config, place, sum(own.values()), has_encoder=bool(has_encoder)
        )
        blocks.append(Block(parts, encodes=encodes))
        nearest |= priced_as
    norms = [each for each in modules[-1].modules() if is_norm(each)]
    rms = all(getattr(each, "bias", None) is None for each in norms)
    return Stack(tuple(blocks), Norm(hidden=hidden, rms=rms))


def _is_causal(model: nn.Module, config: Any, blocks: list[nn.Module]) -> bool:
    if model.can_generate() or attribute(config, "is_decoder"):
        return True
    if config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return False
    return any(getattr(each, "is_causal", False) for each in blocks[0].modules())


def _computes(stack: Stack) -> bool:
    parts = (part for block in stack.blocks for part in block.parts)
    return not all(isinstance(part, Norm | Projection) for part in parts)


def _notes(model: nn.Module, architecture: Architecture, nearest: dict[str, str]) -> list[str]:
    notes = [
        f"Its layers and parameters were read off {type(model).__name__} of transformers "
        f"{transformers.__version__}."
    ]
    classes = defaultdict(list)
    for name, priced_as in nearest.items():
        classes[priced_as].append(name)
    if classes:
        listed = "; ".join(f"{', '.join(names)} as {part}" for part, names in classes.items())
        notes.append(f"These are priced as the nearest part that autotune knows: {listed}.")
    settings = model.config.get_text_config().to_dict()
    if loops := [
        k
        for k in settings
        if _REPEATS.search(k) and size_of([model.config.get_text_config()], k) > 1
    ]:
        notes.append(f"It may run its layers several times ({loops[0]}). One pass is priced.")
    if (extra := architecture.extra_parameters) > _NOTABLE_SHARE * architecture.parameters:
        notes.append(
            f"{extra / 1e6:,.0f}M parameters outside its layers are counted, but their work is not."
        )
    return notes
