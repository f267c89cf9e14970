"""Find the model that a name, a path or shape keys describe."""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from autotune.errors import InvalidInput
from autotune.inputs.files import package_data, read_json
from autotune.inputs.settings import declared, stated
from autotune.inputs.values import fold, given, suggestion
from autotune.models.hub import download_config
from autotune.models.hugging_face import model_from_config
from autotune.models.shape import SHAPE_KEYS, Model, ModelName, Shape
from autotune.models.shape_keys import shape_from_keys

MODEL_KEYS = tuple(declared(ModelName, Shape))


def presets() -> dict[str, dict[str, Any]]:
    return package_data("models", "presets.yaml")


def resolve_model(values: Mapping[str, Any]) -> Model:
    """Shape keys given beside `model` replace that model's own."""
    stated(ModelName, {"model_type": values.get("model_type")})  # only checked: it is the model's
    keys = given({key: values.get(key) for key in SHAPE_KEYS})
    name = given({"model": values.get("model")}).get("model")
    if name is None:
        if not keys:
            raise InvalidInput(
                "Name a model: a preset (--model llama-3-8b), a Hub name, a config.json, "
                "or a shape (--layers, --hidden and --heads)."
            )
        shape, taken = shape_from_keys(keys)
        defaults = ", ".join(f"{key} {str(value).lower()}" for key, value in taken.items())
        notes = (f"Shape defaults: {defaults}.",) if taken else ()
        return Model(
            name=None, source="shape", shape=shape, architecture=shape.decoder, notes=notes
        )
    if not isinstance(name, str | os.PathLike):
        raise InvalidInput(f"model must be a name or a path, not {name!r:.60}.")
    model = _named(os.fspath(name).strip())
    return _reshaped(model, keys) if keys else model


def hub_name(name: str | None) -> str | None:
    """What `from_pretrained` takes for a config's `model`. None where there are no such weights."""
    if name is None:
        return None
    if preset := _preset_named(name):
        return presets()[preset].get("hub_name")
    return str(Path(name).parent) if name.lower().endswith(".json") else name


def _named(name: str) -> Model:
    if preset := _preset_named(name):
        entry = presets()[preset]
        shape, _ = shape_from_keys(entry)
        return Model(
            name=preset,
            source="preset",
            shape=shape,
            architecture=shape.decoder,
            max_seq_len=entry["max_seq_len"],
            global_batch=entry.get("global_batch"),
            hub_name=entry.get("hub_name"),
        )
    path = Path(name).expanduser()
    if os.path.exists(path) or name.lower().endswith(".json") or name.startswith((".", "/", "~")):
        file = path / "config.json" if os.path.isdir(path) else path
        config = read_json(file)
        return model_from_config(config, name=name, source="file", hub_name=str(file.parent))
    if "/" not in name:
        raise InvalidInput(
            f"Unknown model {name!r:.80}. {suggestion(name, presets())} "
            "A Hub model goes by its full name, as in Qwen/Qwen3-8B."
        )
    config = read_json(download_config(name, _preset_like(name)))
    return model_from_config(config, name=name, source="hub", hub_name=name)


def _squeezed(name: str) -> str:
    """Llama2-7B, llama_2_7b and llama-2-7b are one name."""
    return re.sub(r"(?<=[a-z])-|-(?=[a-z])", "", fold(name))


def _preset_named(name: str) -> str | None:
    wanted = _squeezed(name)
    return next((preset for preset in presets() if _squeezed(preset) == wanted), None)


def _preset_like(hub_name: str) -> str | None:
    """The preset that a Hub name holds, as meta-llama/Llama-2-7b-chat-hf holds llama-2-7b."""
    stem = _squeezed(hub_name.rpartition("/")[2])
    return max((name for name in presets() if _squeezed(name) in stem), key=len, default=None)


def _reshaped(model: Model, keys: Mapping[str, Any]) -> Model:
    own = asdict(model.shape)
    base = dict(own)
    # What followed from a replaced key follows from its new value.
    if own["head_dim"] * own["heads"] == own["hidden"]:
        del base["head_dim"]
    if own["kv_heads"] == own["heads"]:
        del base["kv_heads"]
    if own["family"] == "gpt" and own["ffn_hidden"] == 4 * own["hidden"]:
        del base["ffn_hidden"]
    shape, _ = shape_from_keys(base | dict(keys))
    changes = [f"{key} {new}" for key, new in asdict(shape).items() if new != own[key]]
    if not changes:
        return model
    note = f"{model.name} is changed to {', '.join(changes)}."
    # It is no longer the model that transformers would load.
    return replace(
        model,
        source="shape",
        shape=shape,
        architecture=shape.decoder,
        model_type=None,
        hf_config=None,
        notes=(*model.notes, note),
    )


def model_of_config(config: Mapping[str, Any]) -> Model:
    """Returns the model that a config was made for. It reads no file, and asks no server."""
    name, model_type = (stated(ModelName, config).get(key) for key in ("model", "model_type"))
    shape, hf_config = (
        Shape(**stated(Shape, config)),
        (config.get("evidence") or {}).get("hf_config"),
    )
    preset = presets().get(name or "", {})
    return Model(
        name=name,
        source="file" if model_type else "preset" if preset else "shape",
        shape=shape,
        architecture=shape.decoder,
        max_seq_len=preset.get("max_seq_len"),
        hub_name=hub_name(name),
        model_type=model_type,
        hf_config=hf_config,
        weight_precision=config.get("checkpoint_precision"),
    )
