"""Turn a transformers config.json into a model. It is read as data: no code of its own runs."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from autotune.errors import InvalidInput
from autotune.specs.inputs.files import package_data
from autotune.specs.models.architecture import Architecture
from autotune.specs.models.config_blocks import (
    LENGTH_KEYS,
    PREDICTION_KEYS,
    BeyondTheTable,
    Keys,
    architecture_of,
    first_size,
    table_entry,
    unread_keys,
)
from autotune.specs.models.inspection import (
    CannotBuild,
    Reading,
    inspected,
    keys_in_use,
    transformers_has,
)
from autotune.specs.models.parts.recurrent import Recurrent
from autotune.specs.models.quantisation import read_quantisation
from autotune.specs.models.shape import Model
from autotune.specs.models.summary import shape_of
from autotune.specs.models.towers import tower_parameters

_WRITES_TOKENS = re.compile("CausalLM|LMHead|ConditionalGeneration|MaskedLM|PreTraining")
_MOST_KEYS_NAMED = 6


def model_from_config(
    config: Any,
    *,
    name: str,
    source: str,
    hub_name: str | None,
    quant_config: Any = None,
    reading: Reading | None = None,
) -> Model:
    """`quant_config` is hf_quant_config.json, and `reading` what the real model showed before."""
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise InvalidInput(f"{name} is not a transformers config.json: it has no model_type.")
    try:
        quantisation = read_quantisation(config, quant_config)
        architecture, notes, reading = _read(config, reading)
        text = language_config(config)
        entry = table_entry(_language_type(config)) or {"defaults": {}}
        max_seq_len = first_size(entry["defaults"] | text, LENGTH_KEYS)
        predictions = first_size(text, PREDICTION_KEYS)
        architecture = replace(architecture, stated_prediction_layers=predictions)
        shape = shape_of(architecture)
    except InvalidInput as error:
        raise InvalidInput(f"{name}: {error}") from None
    if towers := architecture.tower_parameters:
        notes.append(
            f"Its vision or audio towers hold {towers / 1e6:,.0f}M parameters. Their work is "
            "priced only in training with --image-tokens."
        )
    parts = (part for block in architecture.kinds for part in block.parts)
    if any(isinstance(part, Recurrent) and part.key_dim for part in parts):
        notes.append(
            "On a GPU, its recurrent layers are priced with the kernels of mamba_ssm or "
            "flash-linear-attention. Without them transformers needs several times their memory."
        )
    if "auto_map" in config:
        notes.append(
            f"The config names remote code, which is not run: it is read as {native_type(config)}."
        )
    return Model(
        name=name,
        source=source,
        shape=shape,
        architecture=architecture,
        max_seq_len=max_seq_len or None,
        hub_name=hub_name,
        model_type=config["model_type"],
        hf_config=config,
        quant_config=quant_config,
        quantisation=quantisation,
        reading=reading,
        notes=tuple(notes),
    )


def language_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the part of a config that describes the language model."""
    for key in ("text_config", "llm_config", "language_config", "thinker_config"):
        if isinstance(config.get(key), dict):
            return language_config(config[key])
    return dict(config)


def native_type(config: Mapping[str, Any]) -> str:
    """Returns the `model_type`, unless that is a new name for a class that is known.

    Kimi K2 is `kimi_k2`, which transformers lacks, but its class is DeepseekV3ForCausalLM.
    """
    model_type = str(config.get("model_type"))
    stem = _class_name(config).lower().removesuffix("forcausallm")
    known = {
        each.replace("_", ""): each for each in package_data("specs/models", "architectures.yaml")
    }
    is_own = table_entry(model_type) or stem not in known or transformers_has(model_type)
    return model_type if is_own else known[stem]


def _class_name(config: Mapping[str, Any]) -> str:
    classes = config.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else ""


def _language_type(config: Mapping[str, Any]) -> str:
    wrapper = table_entry(native_type(config)) or {}
    return wrapper.get("text") or native_type(language_config(config))


def _read(
    config: dict[str, Any], reading: Reading | None
) -> tuple[Architecture, list[str], Reading | None]:
    """The table is trusted unless the config has something that only transformers understands."""
    model_type, text_type = native_type(config), _language_type(config)
    known, tabled, notes = table_entry(model_type) is not None, None, list[str]()
    failure = f"{model_type:.60} is not an architecture that autotune knows"
    unread = _unread(config) if known else []
    if table_entry(text_type):
        try:
            tabled, notes = _from_table(config)
        except InvalidInput as error:
            # A language model's config within another may leave out whatever has its default.
            if text_type == model_type and not isinstance(error, BeyondTheTable):
                raise
            failure = str(error).rstrip(".")
    cause = ""
    if not reading and (not (known and tabled) or keys_in_use(unread, model_type, text_type)):
        try:
            reading = inspected(config | {"model_type": model_type})
        except CannotBuild as error:
            cause = str(error)
    if reading:
        return reading.architecture, list(reading.notes), reading
    if tabled is None:
        raise InvalidInput(
            f"{failure}, and {cause}. To plan for a plain decoder of about its size, give "
            "--family, --layers, --hidden, --heads, --ffn-hidden and --vocab instead."
        )
    if not known:
        notes.append(f"Its towers are only estimated, as a plain vision transformer: {cause}.")
    if unread:
        listed = ", ".join(f"{key:.40}" for key in unread[:_MOST_KEYS_NAMED])
        listed += " and more" * (len(unread) > _MOST_KEYS_NAMED)
        notes.append(
            f"autotune does not read {listed} in a {model_type} config, and "
            f"{cause or 'nor does transformers'}. If that changes the model, the figures are off."
        )
    return tabled, notes, None


def _unread(config: Mapping[str, Any]) -> list[str]:
    wrapper, entry = table_entry(native_type(config)), table_entry(_language_type(config))
    assert wrapper and entry
    if "text" not in wrapper:
        return unread_keys(config, entry)
    outer = [k for k in unread_keys(config, wrapper) if k not in ("text_config", "vision_config")]
    if not isinstance(config.get("text_config"), dict):
        return ["text_config"]
    return outer + unread_keys(config["text_config"], entry)


def _from_table(config: Mapping[str, Any]) -> tuple[Architecture, list[str]]:
    model_type = _language_type(config)
    entry, wrapper = table_entry(model_type) or {}, table_entry(native_type(config)) or {}
    text = language_config(config)
    if "text" in wrapper and wrapper["tower"] != "llama4":  # the outer model has the output layer
        tied = (wrapper["defaults"] | dict(config))["tie_word_embeddings"]
        text["tie_word_embeddings"] = tied
    architecture = architecture_of(Keys(text, entry))
    notes = [f"{model_type}: {entry['note']}"] if "note" in entry else []
    vision = config.get("vision_config")
    formula = wrapper.get("tower") if wrapper else "any_vit"
    if formula and (vision or formula not in ("gemma4", "any_vit")):
        vision = vision if isinstance(vision, dict) else {}
        towers = tower_parameters(formula, vision, architecture.hidden)
        architecture = replace(architecture, tower_parameters=towers)
    class_name = _class_name(config)
    if class_name and not _WRITES_TOKENS.search(class_name) and not class_name.endswith("LM"):
        architecture = _without_output_layer(architecture, class_name, config)
    return architecture, notes


def _without_output_layer(
    architecture: Architecture, class_name: str, config: Mapping[str, Any]
) -> Architecture:
    """A classifier, a reward model or an embedding model has no layer over the vocabulary."""
    if not re.search("(Model|Classification|QuestionAnswering|MultipleChoice)$", class_name):
        return architecture
    if "EncoderModel" in class_name:
        architecture = replace(architecture, stacks=architecture.stacks[:1])
    names = config.get("id2label")
    labels = len(names) if isinstance(names, dict) and names else 2
    hidden, extra = architecture.hidden, architecture.extra_parameters
    if (table_entry(_language_type(config)) or {})["fixed"].get("design") == "bert":
        pools = not re.search("Token|Question", class_name)  # in place of the output's dense layer
        extra += pools * (hidden + 1) * hidden - (hidden + 3) * hidden - architecture.vocab
    extra += labels * hidden * (not class_name.endswith("Model"))
    return replace(architecture, tied_embeddings=True, labels=labels, extra_parameters=extra)
