"""Read a GGUF file's header: the model's sizes, and the bytes of each layer's tensors.

Sources: ggml's docs/gguf.md, and src/llama-model.cpp in llama.cpp. The `gguf` package is not used,
because it decodes the whole vocabulary, which takes seconds.
"""

import mmap
import os
import re
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from autotune.errors import InvalidInput
from autotune.specs.inputs.values import integer
from autotune.specs.models.architecture import Architecture, Block, Stack
from autotune.specs.models.gguf_types import types_table
from autotune.specs.models.parts.attention import LatentAttention, SelfAttention
from autotune.specs.models.parts.feed_forward import FeedForward
from autotune.specs.models.parts.part import Norm, Part
from autotune.specs.models.parts.recurrent import Recurrent

_MAGIC = b"GGUF"
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MOST_LAYERS = 1024  # a longer list is a vocabulary, and is skipped
_MOST_ENTRIES = 2**22
_PART_OF_SEVERAL = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# The tensors by which each part of a block is known. `--n-cpu-moe` moves those of the experts.
_PARTS = {
    "attention": r"attn_output\.",
    "recurrent": r"ssm_|shortconv|time_mix",
    "mlp": r"ffn_down\.",
    "shared": r"ffn_down_shexp\.",
    "experts": r"ffn_(up|down|gate|gate_up)_(ch)?exps\.",
}


class Stored(NamedTuple):
    """The weights of one layer, apart from its routed experts, and then those of the experts."""

    parameters: float = 0
    bytes: float = 0
    expert_parameters: float = 0
    expert_bytes: float = 0


@dataclass(frozen=True, kw_only=True)
class Gguf:
    model_type: str  # llama.cpp's name for the architecture
    precision: str
    metadata: Mapping[str, Any]  # the architecture's keys, without its name
    parts: Sequence[str]  # of each block, as words of `_PARTS`
    layers: Sequence[Stored]  # the blocks, and then the output layer
    tables: Stored  # the input embeddings, which stay in RAM
    tied: bool  # the output layer is the token table again

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Gguf":
        layers = [Stored(*each) for each in data["layers"]]
        return cls(**{**data, "layers": layers, "tables": Stored(*data["tables"])})

    def size(self, key: str, default: int | None = 0, layer: int = 0) -> int:
        """Returns a size, which a file may list for each layer. A default of None requires it."""
        value = self.metadata.get(key, default)
        if value is None:
            raise InvalidInput(f"it has no {self.model_type}.{key}.")
        if isinstance(value, list):
            value = value[layer] if layer < len(value) else 0
        return integer(key, int(value) if isinstance(value, bool) else value, low=0, high=2**31)


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    bytes: int


def is_gguf(name: Any) -> bool:
    """Returns whether a model is a GGUF file: by its ending or, for Ollama's, by its content."""
    if not isinstance(name, str | os.PathLike):
        return False
    path = os.path.expanduser(os.fspath(name).strip())
    if path.lower().endswith(".gguf"):
        return True
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def read_gguf(name: str) -> Gguf:
    """Any part of a split file stands for all of them."""
    paths = [Path(each).expanduser() for each in split_files(name)]
    if missing := next((path for path in paths if not path.is_file()), None):
        raise InvalidInput(
            f"There is no file {missing}. To plan before a download, name the model and the file's "
            "type, as in --model qwen3-30b-a3b --precision q4_k_m."
        )
    return _read(tuple((path.absolute(), path.stat().st_mtime_ns) for path in paths))


def split_files(name: str) -> list[str]:
    """Returns all the parts of a split file. llama.cpp has to be given the first."""
    if not (part := _PART_OF_SEVERAL.search(name)):
        return [name]
    numbers = range(1, max(int(part[1]), int(part[2]), 1) + 1)
    return [_PART_OF_SEVERAL.sub(f"-{number:05}-of-{part[2]}", name) for number in numbers]


@lru_cache(maxsize=16)
def _read(files: tuple[tuple[Path, int], ...]) -> Gguf:
    """The files' times are arguments, so that a file is read again once it has changed."""
    metadata: dict[str, Any] = {}
    tensors: dict[str, _Tensor] = {}
    for path, _ in files:
        own_metadata, own_tensors = _read_header(path)
        metadata, tensors = own_metadata | metadata, tensors | own_tensors
    if metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise InvalidInput(
            f"{files[0][0]} is part of a split model whose other parts were not found. They have "
            "to keep their names, as in NAME-00001-of-00003.gguf."
        )
    model_type = str(metadata.get("general.architecture"))[:60]
    if len(tensors.get("token_embd.weight", _Tensor((), 0)).shape) != 2:
        raise InvalidInput(
            f"{files[0][0]} has no token table, so it is not a language model. It may be a vision "
            "projector (mmproj) or an adapter: name the model's own file."
        )
    return _summary(model_type, metadata, tensors)


def _read_header(path: Path) -> tuple[dict[str, Any], dict[str, _Tensor]]:
    try:
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise InvalidInput(f"{path} is not a GGUF file: it does not begin with GGUF.")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Header(data).read()
    except InvalidInput:
        raise
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None
    except (struct.error, OverflowError, RecursionError):
        cause = "its header ends too early"
    except ValueError as error:
        cause = str(error)
    raise InvalidInput(f"Cannot read {path}: {cause}. If it is damaged, download it again.")


class _Header:
    """Walks through the header of one file. It raises ValueError where that makes no sense."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._at = data, len(_MAGIC)

    def read(self) -> tuple[dict[str, Any], dict[str, _Tensor]]:
        if (version := self._number("I")) not in (2, 3):
            raise ValueError(f"it is of GGUF version {version}, and only 2 and 3 are known")
        tensor_count, key_count = self._count(), self._count()
        metadata = {self._string(): self._value(self._number("I")) for _ in range(key_count)}
        tensors, end = {}, 0
        for _ in range(tensor_count):
            name, shape = self._string(), self._numbers("Q", self._count("I"))
            kind, offset = self._number("I"), self._number("Q")
            if len(shape) > 4 or kind not in types_table()["tensors"]:
                raise ValueError(f"the tensor {name!r:.60} has the unknown type {kind}")
            values, block_bytes = types_table()["tensors"][kind]
            tensors[name] = _Tensor(shape, prod(shape) // values * block_bytes)
            end = max(end, offset + tensors[name].bytes)
        if (lacking := self._at + end - len(self._data)) > 0:
            raise ValueError(f"it is cut short, by {lacking:,} bytes or more")
        return metadata, tensors

    def _value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            raise ValueError(f"a value has the unknown type {kind}")
        kind, count = self._number("I"), self._count()
        if count <= _MOST_LAYERS or kind not in (*_NUMBERS, _STRING):
            return [self._value(kind) for _ in range(count)]
        if kind in _NUMBERS:
            self._at += count * struct.calcsize(_NUMBERS[kind])
            return None
        length = struct.Struct("<Q").unpack_from
        for _ in range(count):
            self._at += 8 + length(self._data, self._at)[0]
        return None

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout, start = f"<{count}{code}", self._at
        self._at += struct.calcsize(layout)
        return struct.unpack_from(layout, self._data, start)

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _count(self, code: str = "Q") -> int:
        if (count := self._number(code)) > _MOST_ENTRIES:
            raise ValueError(f"its header lists {count:,} entries")
        return count

    def _string(self) -> str:
        length = self._number("Q")
        self._at += length
        return self._data[self._at - length : self._at][:256].decode(errors="replace")


def _summary(model_type: str, metadata: dict[str, Any], tensors: dict[str, _Tensor]) -> Gguf:
    prefix, table = f"{model_type}.", tensors["token_embd.weight"]
    own = {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}
    groups = defaultdict[int | str, dict[str, _Tensor]](dict)
    for name, tensor in tensors.items():
        if block := re.fullmatch(r"blk\.(\d{1,4})\.(.+)", name):
            groups[int(block[1])][block[2]] = tensor
        else:
            groups["tables" if "_embd." in name else "output"][name] = tensor
    if tied := "output.weight" not in tensors:
        groups["output"]["output.weight"] = table
    # Extra prediction layers are in the file, and are not loaded.
    blocks = [
        groups[number]
        for number in sorted(key for key in groups if isinstance(key, int))
        if not any(name.startswith("nextn.") for name in groups[number])
    ]
    layers = [_stored(each) for each in (*blocks, groups["output"])]
    return Gguf(
        model_type=model_type,
        precision=_precision(metadata.get("general.file_type"), layers),
        metadata={k: v for k, v in own.items() if not isinstance(v, float)}
        | {"vocab_size": table.shape[1], "embedding_length": table.shape[0]},
        parts=[
            " ".join(p for p, marks in _PARTS.items() if any(re.match(marks, n) for n in block))
            for block in blocks
        ],
        layers=layers,
        tables=_stored(groups["tables"]),
        tied=tied,
    )


def _stored(tensors: Mapping[str, _Tensor]) -> Stored:
    experts = [each for name, each in tensors.items() if re.match(_PARTS["experts"], name)]
    others = [each for name, each in tensors.items() if not re.match(_PARTS["experts"], name)]
    return Stored(
        sum(prod(each.shape) for each in others),
        sum(each.bytes for each in others),
        sum(prod(each.shape) for each in experts),
        sum(each.bytes for each in experts),
    )


def _precision(number: Any, layers: Sequence[Stored]) -> str:
    """Returns the type that the file states, or else the one that is nearest in size."""
    types, total = types_table()["files"], Stored(*map(sum, zip(*layers, strict=True)))
    bits = (
        8 * (total.bytes + total.expert_bytes) / (total.parameters + total.expert_parameters or 1)
    )
    return min(types, key=lambda name: (types[name][0] != number, abs(types[name][1] - bits)))


def architecture_of(file: Gguf) -> Architecture:
    """Returns blocks with the file's caches and widths. The file's tensors give their bytes."""
    if not file.parts or len(file.parts) > _MOST_LAYERS:
        raise InvalidInput(f"it has {len(file.parts)} decoder blocks.")
    norm = Norm(hidden=file.size("embedding_length"), rms=True)
    blocks = tuple(
        Block((norm, *_block_parts(file, layer)), encodes=not file.size("attention.causal", 1))
        for layer in range(len(file.parts))
    )
    model = Architecture(
        stacks=(Stack(blocks, norm),),
        hidden=norm.hidden,
        vocab=file.size("vocab_size"),
        tied_embeddings=file.tied,
    )
    held = sum(each.parameters + each.expert_parameters for each in (*file.layers, file.tables))
    held -= model.table_parameters if file.tied else 0
    return replace(model, extra_parameters=round(held) - model.parameters)


def _block_parts(file: Gguf, layer: int) -> list[Part]:
    hidden, has = file.size("embedding_length"), file.parts[layer].split()
    width, parts = file.size("feed_forward_length", 0, layer), list[Part]()
    mlp = FeedForward(hidden=hidden, width=width or hidden, gated=True)
    expert_width = file.size("expert_feed_forward_length", 0, layer) or mlp.width
    if "attention" in has and file.size("attention.head_count_kv", 1, layer):
        parts.append(_attention(file, layer))
    if "recurrent" in has:
        parts.append(_recurrent(file))
    if "mlp" in has:
        parts.append(mlp)
    if "shared" in has:
        shared = file.size("expert_shared_feed_forward_length", 0, layer)
        shared = shared or expert_width * file.size("expert_shared_count", 1)
        parts.append(replace(mlp, width=shared, shared=True))
    if "experts" in has:
        experts, chosen = file.size("expert_count", None), file.size("expert_used_count", None)
        parts.append(replace(mlp, width=expert_width, experts=experts, experts_per_token=chosen))
    return parts


def _attention(file: Gguf, layer: int) -> Part:
    hidden, heads = file.size("embedding_length"), file.size("attention.head_count", None, layer)
    if key_dim := file.size("attention.key_length_mla"):  # older files cache every head whole
        rope_dim = file.size("rope.dimension_count")
        return LatentAttention(
            hidden=hidden,
            heads=heads,
            q_rank=file.size("attention.q_lora_rank"),
            kv_rank=file.size("attention.kv_lora_rank", None),
            nope_dim=key_dim - rope_dim,
            rope_dim=rope_dim,
            value_dim=file.size("attention.value_length_mla", None),
        )
    window = _window(file, layer)
    key_dim, value_dim = (
        (window and file.size(f"attention.{name}_length_swa"))
        or file.size(f"attention.{name}_length", hidden // max(1, heads))
        for name in ("key", "value")
    )
    return SelfAttention(
        hidden=hidden,
        heads=heads,
        kv_heads=file.size("attention.head_count_kv", heads, layer),
        head_dim=key_dim,
        value_dim=value_dim,
        window=window,
        borrows_cache=layer >= len(file.parts) - file.size("attention.shared_kv_layers"),
    )


def _window(file: Gguf, layer: int) -> int:
    """llama.cpp slides a window only in the architectures for which it knows a pattern."""
    key, usual = "attention.sliding_window_pattern", types_table()["windows"].get(file.model_type)
    period, window = usual or (1, 0)
    if isinstance(file.metadata.get(key), list):
        slides = file.size(key, layer=layer)
    else:
        period = file.size(key, period)
        slides = not period or (layer + 1) % period
    return file.size("attention.sliding_window", window) if slides else 0


def _recurrent(file: Gguf) -> Recurrent:
    hidden, state = file.size("embedding_length"), file.size("ssm.state_size")
    inner = file.size("ssm.inner_size", hidden)
    convolved = inner + 2 * file.size("ssm.group_count") * state
    return Recurrent(
        hidden=hidden,
        heads=1,
        key_dim=state or file.size("wkv.head_size") or file.size("kda.head_dim"),
        value_dim=inner,
        projected=convolved + inner,
        convolved=convolved,
        kernel=file.size("ssm.conv_kernel") or file.size("shortconv.l_cache"),
    )
