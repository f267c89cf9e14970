"""Read how a checkpoint is quantised, from its `quantization_config` or hf_quant_config.json.

Sources: transformers, utils/quantization_config.py; vLLM, model_executor/layers/quantization.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from autotune.errors import InvalidInput
from autotune.specs.inputs.values import integer
from autotune.specs.models.quantisation import Patterns, Quantisation, Scheme

_WIDE_KEYS = (
    "modules_to_not_convert",
    "exclude_modules",
    "ignore",
    "ignored_layers",
    "exclude",
    "llm_int8_skip_modules",
)
_EXPERTS = Patterns(("experts",))
_ANY_LINEAR = "Linear"  # compressed-tensors also targets modules by their class


def read_quantisation(config: Mapping[str, Any], beside: Any = None) -> Quantisation | None:
    """`beside` is the content of the hf_quant_config.json that ModelOpt writes."""
    text = _mapping(config.get("text_config"))
    stated = config.get("quantization_config") or text.get("quantization_config")
    if beside:
        stated = _mapping(beside).get("quantization", beside)
    if not stated:
        return None
    stated = _mapping(stated)
    stated = _mapping(stated.get("quantization")) or stated
    schemes = _schemes(stated)
    if "fp4" in (stated.get("expert_dtype"), config.get("expert_dtype")):
        schemes.insert(0, Scheme("mxfp4", targets=_EXPERTS))
    wide = [name for key in _WIDE_KEYS for name in _names(stated.get(key))]
    # GPTQModel leaves out the modules whose rule starts with a minus.
    wide += [f"re:{rule[2:]}" for rule in _mapping(stated.get("dynamic")) if rule.startswith("-:")]
    own_widths = _mapping(stated.get("extra_config")).items()  # AutoRound's
    wide += [name for name, own in own_widths if _mapping(own).get("bits") == 16]
    cache = stated.get("kv_cache_quant_algo") or stated.get("kv_cache_scheme")
    narrow_cache = _mapping(cache).get("num_bits") == 8 or str(cache).upper() == "FP8"
    return Quantisation(
        schemes=tuple(schemes),
        wide=Patterns(tuple(wide)),
        cache_precision="fp8" if narrow_cache else None,
    )


def _schemes(stated: Mapping[str, Any]) -> list[Scheme]:
    method = str(stated.get("quant_method", "")).lower()
    if layers := _mapping(stated.get("quantized_layers")):  # ModelOpt's mixed precision
        names = defaultdict(list)
        for name, layer in layers.items():
            names[_named_scheme(str(_mapping(layer).get("quant_algo")), _mapping(layer))].append(
                name
            )
        return [replace(each, targets=Patterns(tuple(names[each]))) for each in names]
    if stated.get("quant_algo"):
        return [_named_scheme(str(stated["quant_algo"]), stated)]
    if groups := _mapping(stated.get("config_groups")):
        schemes = [_group_scheme(g) for g in map(_mapping, groups.values()) if g.get("weights")]
        return sorted(schemes, key=lambda scheme: scheme.targets is None)
    if "quant_algo" in stated or "kv_cache_scheme" in stated:  # only the cache is quantised
        return []
    if stated.get("load_in_4bit"):  # a scale for every 64 weights, in 8 bits or in 32
        return [Scheme("int4", 0.5 + (1 if stated.get("bnb_4bit_use_double_quant") else 4) / 64)]
    if stated.get("load_in_8bit"):
        return [Scheme("int8")]
    if weight := _mapping(_mapping(stated.get("global_quant_config")).get("weight")):  # AMD Quark
        kind = str(weight.get("dtype"))
        return [_named_scheme("mxfp4" if kind == "fp4" else kind, weight)]
    if method == "mxfp4":  # transformers' own method, which narrows the experts alone
        return [Scheme("mxfp4", targets=_EXPERTS)]
    if "fp8" in method or "fp4" in method:
        return [_named_scheme(method, stated)]
    bits = next((stated[key] for key in ("bits", "num_bits", "w_bit") if key in stated), None)
    return [_integer_scheme(bits, stated, method)]


def _named_scheme(name: str, stated: Mapping[str, Any]) -> Scheme:
    name = name.lower()
    if "mxfp4" in name or "mxfp8" in name:
        return Scheme("mxfp4" if "mxfp4" in name else "mxfp8")
    if "fp4" in name:
        return Scheme("nvfp4", 0.5 + 1 / _group(stated, 16))
    if "w4" in name or "int4" in name:
        return _integer_scheme(4, stated, name)
    if "fp8" in name:
        return _fp8_scheme(stated.get("weight_block_size") or ("_pb" in name and [128, 128]))
    if "w8" in name or "int8" in name:
        return Scheme("w8a16" if "a16" in name else "int8")
    raise _refusal(name, None)


def _group_scheme(group: Mapping[str, Any]) -> Scheme:
    weights = _mapping(group["weights"])
    bits, is_float = weights.get("num_bits"), weights.get("type") == "float"
    if is_float and bits == 8:
        block = weights.get("block_structure")
        scheme = Scheme("mxfp8") if weights.get("group_size") == 32 else _fp8_scheme(block)
    elif is_float and bits == 4:
        scheme = _named_scheme("mxfp4" if weights.get("group_size") == 32 else "nvfp4", weights)
    elif bits == 8 and group.get("input_activations"):
        scheme = Scheme("int8")
    else:
        scheme = _integer_scheme(bits, weights, "compressed-tensors")
    targets = _names(group.get("targets")) or [_ANY_LINEAR]
    return scheme if _ANY_LINEAR in targets else replace(scheme, targets=Patterns(tuple(targets)))


def _fp8_scheme(block: Any) -> Scheme:
    if not isinstance(block, list | tuple) or len(block) != 2:
        return Scheme("fp8")
    rows, columns = (integer("weight_block_size", each) for each in block)
    if (rows, columns) == (1, 32):
        return Scheme("mxfp8")
    return Scheme("fp8-block", 1 + 4 / (rows * columns), block=max(rows, columns))


def _integer_scheme(bits: Any, stated: Mapping[str, Any], method: str) -> Scheme:
    """Each group has a 16-bit scale, and a zero point unless the format leaves it out."""
    if bits not in (4, 8):
        raise _refusal(method, bits)
    zero_point = 0 if stated.get("symmetric") else bits / 8
    scales = (2 + zero_point) / _group(stated, 128)
    return Scheme("int4" if bits == 4 else "w8a16", bits / 8 + scales)


def _group(stated: Mapping[str, Any], usual: int) -> float:
    """Returns how many weights share a scale. One scale for a whole row weighs nothing."""
    size = stated.get("group_size", stated.get("q_group_size", usual))
    return float("inf") if size in (None, -1, 0) else integer("group_size", size)


def _refusal(method: str, bits: Any) -> InvalidInput:
    return InvalidInput(
        f"it is quantised in a way that autotune does not model ({method or 'no method':.40}, "
        f"{bits or 'unknown'!s:.10} bits). It models weights of 8 and 4 bits."
    )


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _names(value: Any) -> list[str]:
    names = value if isinstance(value, list | tuple) else [value]
    return [name for name in names if isinstance(name, str) and name]
