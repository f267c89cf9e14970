"""A training config with types, for the targets and for the built-in workload."""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from functools import cached_property
from typing import Any, Self

from autotune.errors import InvalidInput
from autotune.exporters.hyperparameters import Hyperparameters, read_hyperparameters
from autotune.inputs.values import choice, integer
from autotune.models.shape import SHAPE_KEYS, Shape
from autotune.training.job import ATTENTIONS, OPTIMIZERS, PRECISIONS
from autotune.training.layout import OFFLOADS, RECOMPUTES, TP_MODES

LEARNING_RATE = 1e-4  # a placeholder: speed and memory do not depend on it
MAX_GRAD_NORM = 1.0
_CHOICES = {
    "tp_mode": TP_MODES,
    "offload": OFFLOADS,
    "recompute": RECOMPUTES,
    "attention": ATTENTIONS,
    "precision": PRECISIONS,
    "optimizer": OPTIMIZERS,
}


@dataclass(frozen=True, kw_only=True)
class TrainingRun:
    shape: Shape
    model: str | None = None
    model_type: str | None = None  # set where the user runs the transformers model itself
    hf_config: Mapping[str, Any] | None = field(default=None, compare=False)  # as searched

    gpus: int
    gpus_per_node: int = 8
    device: str = "cuda"

    seq_len: int
    attention: str = "flash"
    precision: str = "bf16"
    optimizer: str = "adamw"
    lora_rank: int = 0
    lora_targets: Sequence[str] = ()
    weight_bits: int = 16

    framework: str
    dp: int
    tp: int = 1
    tp_mode: str = "1d"
    tp_depth: int = 1
    pp: int = 1
    virtual_stages: int = 1
    stage_layers: Sequence[int] | None = None
    cp: int = 1
    ep: int = 1
    micro_batch: int
    accumulation: int
    zero: int = 0
    offload: str = "none"
    recompute: str = "none"
    sequence_parallel: bool = False
    threads: int = 1

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """Refuses a config that lacks a setting, or was edited until it no longer adds up."""
        known = {f.name: f for f in (*fields(cls), *fields(Shape)) if f.name != "shape"}
        values = {key: config[key] for key in known if config.get(key) is not None}
        if stored := (config.get("evidence") or {}).get("hf_config"):
            values["hf_config"] = stored
        needed = [key for key, f in known.items() if f.default is MISSING and key not in values]
        if needed:
            raise InvalidInput(
                f"This is not a config from `search`: it has no {', '.join(needed[:4])}."
            )
        for key, value in values.items():
            if key in _CHOICES:
                values[key] = choice(key, value, _CHOICES[key])
            elif known[key].type is int:
                low = int(known[key].default != 0)
                values[key] = integer(key, value, low=low, high=3 if key == "zero" else 2**53)
        settings = {key: value for key, value in values.items() if key not in SHAPE_KEYS}
        run = cls(shape=Shape.of(values), **settings)
        run._check(config.get("global_batch", run.global_batch))
        return run

    def _check(self, global_batch: int) -> None:
        if self.dp * self.tp * self.pp * self.cp != self.gpus:
            raise InvalidInput(
                f"dp {self.dp} x tp {self.tp} x pp {self.pp} x cp {self.cp} is not the config's "
                f"{self.gpus} GPUs. Search again with the settings that you want pinned."
            )
        if len(self.rank_layers) != self.pp or sum(self.rank_layers) != self.shape.layers:
            raise InvalidInput(
                f"stage_layers does not put {self.shape.layers} layers on {self.pp} stage(s)."
            )
        if self.global_batch != global_batch:
            raise InvalidInput(
                f"dp {self.dp} x micro_batch {self.micro_batch} x accumulation {self.accumulation} "
                f"is not the config's global batch, {global_batch}. Search again with the settings "
                "that you want pinned."
            )

    @cached_property
    def hyperparameters(self) -> Hyperparameters:
        """Raises a Refusal where the model's config.json is needed and cannot be read."""
        return read_hyperparameters(
            self.shape,
            self.seq_len,
            model=self.model,
            model_type=self.model_type,
            hf_config=self.hf_config,
        )

    @property
    def global_batch(self) -> int:
        return self.dp * self.micro_batch * self.accumulation

    @property
    def nodes(self) -> int:
        return -(-self.gpus // self.gpus_per_node)

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def tensor_grid(self) -> bool:
        """Whether tensor parallelism is 2d, 2.5d or 3d."""
        return self.tp > 1 and self.tp_mode != "1d"

    @property
    def grid_side(self) -> int:
        return round((self.tp / self.tp_depth) ** (1 / 3 if self.tp_mode == "3d" else 1 / 2))

    @property
    def splits_sequence(self) -> bool:
        return self.sequence_parallel and self.tp > 1 and not self.tensor_grid

    @property
    def chunks_per_rank(self) -> int:
        return self.virtual_stages if self.pp > 1 else 1

    @property
    def rank_layers(self) -> list[int]:
        """The layers on each pipeline rank."""
        return list(self.stage_layers or _spread(self.shape.layers, self.pp))

    @property
    def chunk_layers(self) -> list[range]:
        """The layers of each virtual stage, in the model's order. Chunk i runs on rank i % pp."""
        by_rank = [_spread(layers, self.chunks_per_rank) for layers in self.rank_layers]
        chunks, start = [], 0
        for counts in zip(*by_rank, strict=True):
            for count in counts:
                chunks.append(range(start, start + count))
                start += count
        return chunks

    @property
    def is_even(self) -> bool:
        return len({len(chunk) for chunk in self.chunk_layers}) == 1


def _spread(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]
