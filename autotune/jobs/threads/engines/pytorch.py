"""The engines that run in PyTorch: our own decoder, a transformers model, or the user's module."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from autotune.errors import InvalidInput, NothingFits, missing_extra
from autotune.jobs.threads.engines.base import WarmEngine
from autotune.jobs.threads.job import Job
from autotune.specs.inputs.builder import resolve_builder
from autotune.specs.inputs.files import read_json
from autotune.specs.models.architecture import Block
from autotune.specs.models.execution import Execution
from autotune.specs.models.hub import download_config
from autotune.specs.models.hugging_face import native_type
from autotune.specs.models.resolve import hub_name
from autotune.tuning.problem import Settings

_OWN_CODE = "the built-in KV-cache decoder"
_GENERATING_CLASSES = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "EncoderDecoderModel")


class _Torch(WarmEngine):
    variables = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
    source: dict[str, Any]  # what the workload builds its model from
    tokens: int

    def request(self, settings: Settings) -> dict[str, Any]:
        run = {"threads": settings["threads"], "batch": settings.get("batch", 1)}
        return {"model": self.source, "tokens": self.tokens, **run}

    def argv_to_paste(self, settings: Settings, instance: int = 0) -> list[str]:
        return ["python", "your_script.py"]


class Decoder(_Torch):
    """With random weights. transformers builds a model that is not a plain decoder."""

    def __init__(self, job: Job, cwd: Path) -> None:
        super().__init__(job, cwd)
        try:
            model = self.described_model()
        except InvalidInput as error:
            if "/" not in (job.model or "") or job.shape:
                raise
            raise InvalidInput(
                f"{error} --engine transformers times encoders and vision models too."
            ) from None
        layers = self.layers_that_fit(model.architecture, bytes_per_weight=4)
        if model.is_plain:
            self.source, code = {"shape": asdict(replace(model.shape, layers=layers))}, _OWN_CODE
        elif not _generates(model.hf_config or {}):
            raise InvalidInput(
                f"{self.subject} generates no text. Use --engine transformers, which times its "
                "forward pass."
            )
        else:
            _require_transformers(f"{self.subject} is not a plain decoder, so it")
            blocks = model.architecture.blocks
            if _attends(blocks) and not _attends(blocks[:layers]):
                raise NothingFits(
                    f"This machine's memory holds {layers} layers of {self.subject}, none with "
                    "attention, and transformers cannot generate with those alone. Use a machine "
                    "with more memory, or --engine llamacpp with a quantised --checkpoint."
                )
            config = dict(model.hf_config or {})
            config["model_type"], code = native_type(config), "transformers' `generate`"
            self.source = {"hf_config": config, "layers": layers}
        # Up to about 16 sequences share one read of the weights; more are bound by arithmetic.
        reads = 5e8 / max(max(job.batch, default=1) / 16, 1)
        read_once = model.architecture.active_parameters * layers // model.architecture.layers
        self.tokens = self.token_count(read_once, reads, min((model.max_seq_len or 2048) - 1, 128))
        self.assumptions.append(
            f"Each run decodes {self.tokens} tokens a sequence on {code}, from random fp32 weights."
        )


class Transformers(_Torch):
    """With the model's own weights, on the task that its class is for."""

    def __init__(self, job: Job, cwd: Path) -> None:
        super().__init__(job, cwd)
        _require_transformers("This engine")
        name = hub_name(job.model)
        if name is None:
            raise InvalidInput(
                "The transformers engine loads real weights: give --model a Hub name such as "
                "google-t5/t5-small, or a folder."
            )
        folder = cwd / Path(name).expanduser()
        config = read_json(
            folder / "config.json" if folder.is_dir() else download_config(name, None)
        )
        generates = _generates(config)
        self.source = {"hub_name": str(folder) if folder.is_dir() else name, "generates": generates}
        self.tokens = job.tokens or (16 if generates else 128)
        if generates:
            self.assumptions.append(
                f"Each run is a greedy `generate` of {self.tokens} tokens a sequence in fp32, "
                "after a prompt of 32 tokens, an image or a sound."
            )
            return
        self.metric = "samples_per_second"
        text = f"a text of {self.tokens} tokens (--tokens)"
        sample = (
            text if "vocab_size" in config and "conv_dim" not in config else "an image or a sound"
        )
        self.assumptions.append(f"Each run times forward passes in fp32. A sample is {sample}.")


class Module(_Torch):
    """The user's own, which `build` makes."""

    metric = "samples_per_second"

    def __init__(self, job: Job, cwd: Path) -> None:
        super().__init__(job, cwd)
        self.source, self.tokens = (
            {"builder": (job.builder or resolve_builder(job.model, cwd)).spec()},
            0,
        )
        self.assumptions.append(
            "Each run times training steps with AdamW, on the inputs that `build` returns. "
            "Its micro-batch is --batch, or 1."
        )


def _require_transformers(who: str) -> None:
    if find_spec("transformers") is None:
        raise InvalidInput(f"{who} needs {missing_extra('transformers')}.")


def _generates(config: Mapping[str, Any]) -> bool:
    """A config that names no class is taken for a language model's, unless it has no vocabulary."""
    if names := config.get("architectures"):
        return str(names[0]).endswith(_GENERATING_CLASSES)
    has_text = "vocab_size" in config or "text_config" in config
    return has_text and "bert" not in str(config.get("model_type"))


def _attends(blocks: Sequence[Block]) -> bool:
    """Attention is the one part whose cache grows with the sequence."""
    parts = (part for block in blocks for part in block.parts)
    return any(p.cache_bytes(Execution(), 2) > p.cache_bytes(Execution(), 1) for p in parts)
