"""Find the model that a name, a path or shape keys describe."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.errors import InvalidInput
from autotune.specs.inputs.files import package_data, read_json
from autotune.specs.inputs.settings import declared, plain, stated
from autotune.specs.inputs.values import choice, fold, given, suggestion
from autotune.specs.models.gguf import Gguf, architecture_of, is_gguf, read_gguf, split_files
from autotune.specs.models.hub import download_config, download_quant_config
from autotune.specs.models.hugging_face import model_from_config
from autotune.specs.models.inspection import Reading
from autotune.specs.models.quantisation import Quantisation, Scheme
from autotune.specs.models.shape import SHAPE_KEYS, Model, ModelName, Shape, json_ready
from autotune.specs.models.shape_keys import reshaped, shape_from_keys
from autotune.specs.models.summary import shape_of
from autotune.specs.operations import PRECISION_BYTES

MODEL_KEYS = tuple(declared(ModelName, Shape))
# A config of one of these types is rebuilt from its shape keys if it has lost its evidence.
_SHAPE_IS_ENOUGH = """
    gpt2 gpt_bigcode opt bloom gpt_neox gptj phi falcon starcoder2 llama granite smollm3 mistral
    mixtral phi3 gemma gemma2 gemma3_text olmo2 qwen2 qwen3 qwen3_moe
"""


def presets() -> dict[str, dict[str, Any]]:
    """Returns those that are shapes."""
    return package_data("specs/models", "presets.yaml")


def config_presets() -> dict[str, dict[str, Any]]:
    """Returns those that are transformers configs."""
    return package_data("specs/models", "config_presets.yaml")


def preset_names() -> list[str]:
    return [*presets(), *config_presets()]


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
    if isinstance(name, str | os.PathLike):
        return reshaped(_named(os.fspath(name).strip()), keys)
    if callable(to_dict := getattr(name, "to_dict", None)):  # a transformers config object
        name = to_dict()
    if not isinstance(name, Mapping):
        raise InvalidInput(
            f"model must be a name, a path or a transformers config, not {name!r:.60}."
        )
    return reshaped(_of_dict(name), keys)


def gguf_model(name: str, file: Gguf | None = None) -> Model:
    """Returns the model in a GGUF file. Given the header that was read before, it reads nothing."""
    name = split_files(name.strip())[0]
    file = file or read_gguf(name)
    try:
        architecture = architecture_of(file)
        shape, max_seq_len = shape_of(architecture), file.size("context_length")
    except InvalidInput as error:
        raise InvalidInput(f"{name}: {error}") from None
    return Model(
        name=name,
        source="gguf",
        shape=shape,
        architecture=architecture,
        max_seq_len=max_seq_len or None,
        hub_name=name,
        model_type=file.model_type,
        gguf=file,
    )


def hub_name(name: str | Mapping[str, Any] | None) -> str | None:
    """What `from_pretrained` takes for a config's `model`. None where there are no such weights."""
    if name is None:
        return None
    if isinstance(name, Mapping):
        return str(name.get("_name_or_path") or "") or None
    if preset := _preset_named(name):
        return (presets().get(preset) or config_presets()[preset]).get("hub_name")
    return str(Path(name).parent) if name.lower().endswith(".json") else name


def _of_dict(config: Mapping[str, Any], reading: Reading | None = None) -> Model:
    try:
        own, weights = json_ready(config), hub_name(config)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"model is not a transformers config: {error}.") from None
    name = weights or str(own.get("model_type") or "The given model")
    return model_from_config(own, name=name, source="dict", hub_name=weights, reading=reading)


def _preset_config(preset: str) -> dict[str, Any]:
    entry = config_presets()[preset]
    return (_preset_config(entry["like"]) if "like" in entry else {}) | entry.get("config", {})


def _named(name: str) -> Model:
    preset = _preset_named(name)
    if preset in config_presets():
        config = json_ready(_preset_config(preset))
        return model_from_config(config, name=preset, source="preset", hub_name=hub_name(preset))
    if preset:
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
    if is_gguf(name):
        raise InvalidInput(
            f"{name} is a GGUF file, which is served with `autotune inference`. For anything else, "
            "name the model that it was made from."
        )
    path = Path(name).expanduser()
    if os.path.exists(path) or name.lower().endswith(".json") or name.startswith((".", "/", "~")):
        file = path / "config.json" if os.path.isdir(path) else path
        config, beside = read_json(file), file.with_name("hf_quant_config.json")
        # A folder may hold several models' configs. This file belongs to its config.json alone.
        quant = read_json(beside) if file.name == "config.json" and beside.exists() else None
        folder = str(file.parent)
        return model_from_config(
            config, name=name, source="file", hub_name=folder, quant_config=quant
        )
    if "/" not in name:
        raise InvalidInput(
            f"Unknown model {name!r:.80}. {suggestion(name, preset_names())} "
            "A Hub model goes by its full name, as in Qwen/Qwen3-8B."
        )
    config = read_json(download_config(name, _preset_like(name)))
    quant = read_json(fetched) if (fetched := download_quant_config(name)) else None
    return model_from_config(config, name=name, source="hub", hub_name=name, quant_config=quant)


def _squeezed(name: str) -> str:
    """Llama2-7B, llama_2_7b and llama-2-7b are one name."""
    return re.sub(r"(?<=[a-z])-|-(?=[a-z])", "", fold(name))


def _preset_named(name: str) -> str | None:
    wanted = _squeezed(name)
    return next((preset for preset in preset_names() if _squeezed(preset) == wanted), None)


def _preset_like(hub_name: str) -> str | None:
    """The preset that a Hub name holds, as meta-llama/Llama-2-7b-chat-hf holds llama-2-7b."""
    stem = _squeezed(hub_name.rpartition("/")[2])
    return max((name for name in preset_names() if _squeezed(name) in stem), key=len, default=None)


def model_of_config(config: Mapping[str, Any]) -> Model:
    """Returns the model that a config was made for. With its evidence, no file is read."""
    evidence, shape = config.get("evidence") or {}, Shape(**stated(Shape, config))
    reading = Reading.from_json(evidence.get("inspected_model"))
    if isinstance(config.get("model"), Mapping):
        return _of_dict(config["model"], reading)
    name, model_type = (stated(ModelName, config).get(key) for key in ("model", "model_type"))
    if name and (header := evidence.get("gguf")):
        return gguf_model(name, Gguf.from_json(header))
    if name and is_gguf(name):
        return gguf_model(name)
    preset, hf_config = presets().get(name or "", {}), evidence.get("hf_config")
    is_lost = not hf_config and model_type not in _SHAPE_IS_ENOUGH.split()
    if model_type and name and (name in config_presets() or is_lost):
        return reshaped(_named(name), plain(shape))
    model = Model(
        name=name,
        source="file" if model_type else "preset" if preset else "shape",
        shape=shape,
        architecture=shape.decoder,
        max_seq_len=preset.get("max_seq_len"),
        hub_name=hub_name(name),
        model_type=model_type,
        hf_config=hf_config,
    )
    if model_type and hf_config:
        read = model_from_config(
            dict(hf_config),
            name=name or model_type,
            source="file",
            hub_name=model.hub_name,
            quant_config=evidence.get("hf_quant_config"),
            reading=reading,
        )
        return replace(read, shape=shape)
    if stored := config.get("checkpoint_precision"):
        scheme = Scheme(choice("checkpoint_precision", stored, PRECISION_BYTES))
        return replace(model, quantisation=Quantisation(schemes=(scheme,)))
    return model
