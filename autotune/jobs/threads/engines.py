"""What `threads` can time: a model in PyTorch or ONNX Runtime, or the user's own program."""

import os
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.util import find_spec
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from autotune.errors import InvalidInput, NothingFits, missing_extra
from autotune.jobs.threads.job import Job
from autotune.specs.hardware.host import this_host
from autotune.specs.inputs.builder import resolve_builder
from autotune.specs.inputs.files import read_json, read_text
from autotune.specs.models.architecture import Architecture, Block
from autotune.specs.models.execution import Execution
from autotune.specs.models.hub import download_config
from autotune.specs.models.hugging_face import native_type
from autotune.specs.models.resolve import hub_name, resolve_model
from autotune.specs.models.shape import Model, Shape
from autotune.trials import command as placeholders
from autotune.tuning.problem import Settings

DEFAULT_MODEL = "stories15M"
MEMORY_SHARE = 0.25  # of the machine's, for one copy of the random weights
# Set together, since each library prefers its own: MKL_NUM_THREADS beats OMP_NUM_THREADS in torch.
USUAL_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
)
_JOBLIB_HOOK = Path(__file__).parents[2] / "workloads" / "joblib_hook"
_IMPORT = re.compile(r"^[ \t]*(?:from|import) +([\w.]+)", re.MULTILINE)
_JOBLIB_LIBRARY = re.compile(r"\b(?:joblib|loky|sklearn)\b")
_JOBLIB_LOOP = re.compile(
    r"\b(?:n_jobs|Parallel|parallel_(?:config|backend)|get_reusable_executor)\b"
)
_OWN_CODE = "the built-in KV-cache decoder"
_GENERATING_CLASSES = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "EncoderDecoderModel")


class Engine:
    """A program that is started for each run."""

    metric = "tokens_per_second"
    direction = "maximize"
    reading: Mapping[str, Any] | None = None  # where the metric is printed; None for wall time
    variables: tuple[str, ...] = USUAL_VARIABLES  # those that are set to the thread count
    uses_openmp = True  # and so is tried with each wait policy and binding
    has_default = True  # runs without being told a thread count
    has_workers = False  # processes that each run that many threads

    def __init__(self, job: Job, cwd: Path) -> None:
        self.job, self.cwd = job, cwd
        self.subject = job.checkpoint or job.model  # what is run, for the answer's title
        self.variants: dict[str, list[Any]] = {}  # settings of its own, such as its builds
        self.assumptions: list[str] = []
        self.warnings: list[str] = []

    def prepare(self, folder: Path) -> None:
        """Writes the files that its runs need. Called once, before the first."""

    def argv(self, settings: Settings, instance: int = 0) -> list[str]:
        raise NotImplementedError

    def argv_to_paste(self, settings: Settings, instance: int = 0) -> list[str]:
        return self.argv(settings, instance)

    def python_line(self, config: Settings) -> str | None:
        """Returns the code that applies a config inside a program."""
        return None

    def trial_variables(self, settings: Settings) -> dict[str, str]:
        """Returns the variables that make a trial do what `python_line` does."""
        return {}

    def is_serial(self, settings: Settings) -> bool:
        return False

    def described_model(self) -> Model:
        job = self.job
        model = resolve_model(
            {"model": job.model or (None if job.shape else DEFAULT_MODEL), **job.shape}
        )
        self.subject = model.name or "the given shape"
        self.assumptions += model.notes
        if not (job.model or job.shape):
            self.assumptions.append(f"No model was named, so this is {DEFAULT_MODEL}.")
        return model

    def random_shape(self, bytes_per_weight: float) -> tuple[Shape, int]:
        """The shape to fill with random weights, and its longest sequence."""
        model = self.described_model()
        if not model.is_plain:
            raise InvalidInput(
                f"{self.subject} is not a plain decoder, so random weights of it cannot be written "
                f"for {self.job.engine}. Give its --checkpoint, or use --engine torch."
            )
        layers = self.layers_that_fit(model.shape.decoder, bytes_per_weight)
        return replace(model.shape, layers=layers), model.max_seq_len or 2048

    def layers_that_fit(self, model: Architecture, bytes_per_weight: float) -> int:
        """A model too large for this machine keeps as many of its first layers as fit.

        Together they are still far larger than the caches, so the best setting carries over.
        """
        memory_gib = this_host().memory_gib
        room = MEMORY_SHARE * memory_gib * 2**30 / bytes_per_weight / max(self.job.instances)
        blocks = [sum(part.parameters for part in block.parts) for block in model.blocks]
        sizes = list(accumulate(blocks, initial=model.parameters - sum(blocks)))
        layers = max(bisect_right(sizes, room) - 1, 1)
        if sizes[layers] > 2 * room:
            raise NothingFits(
                f"One layer of {self.subject} with its embeddings takes "
                f"{sizes[layers] * bytes_per_weight / 2**30:.0f} GiB, and this machine has "
                f"{memory_gib:.0f}. Time a smaller model of the same family."
            )
        if layers < model.layers:
            self.warnings.append(
                f"{self.subject} is too large for this machine, so {layers} of its {model.layers} "
                "layers were timed. The tokens/s are those of the shortened model."
            )
        return layers

    def token_count(self, parameters: int, weight_reads: float, most: int) -> int:
        """The user's, or as many as read that many weights: a fraction of a second's work."""
        return self.job.tokens or max(min(round(weight_reads / parameters), most), 3)


class WarmEngine(Engine):
    """A program that is slow to start, and so stays alive and answers a request for each run."""

    reading = {"json": "rate"}  # noqa: RUF012
    module = "autotune.workloads.thread_timing"

    def request(self, settings: Settings) -> dict[str, Any]:
        """Runs with the same `model` share a process."""
        raise NotImplementedError

    def argv_to_paste(self, settings: Settings, instance: int = 0) -> list[str]:
        return ["python", "your_script.py"]


class _Torch(WarmEngine):
    variables = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
    source: dict[str, Any]  # what the workload builds its model from
    tokens: int

    def request(self, settings: Settings) -> dict[str, Any]:
        run = {"threads": settings["threads"], "batch": settings.get("batch", 1)}
        return {"model": self.source, "tokens": self.tokens, **run}

    def python_line(self, config: Settings) -> str | None:
        return config["threads"] and f"torch.set_num_threads({config['threads']})"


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


class OnnxRuntime(WarmEngine):
    """It reads no variable: a session gets its count when it is made, so each has a process."""

    metric = "samples_per_second"
    module = "autotune.workloads.onnx_timing"
    variables = ()
    uses_openmp = False

    def __init__(self, job: Job, cwd: Path) -> None:
        super().__init__(job, cwd)
        self._path = cwd / Path(job.model or "").expanduser()
        if not self._path.is_file():
            missing = f"There is no file {job.model}. " if job.model else ""
            raise InvalidInput(f"{missing}The onnxruntime engine needs --model FILE.onnx.")
        with self._path.open("rb") as file:
            start = file.read(8)
        # An ONNX file begins with the tag of its `ir_version`, and ORT's own format with its name.
        if not (start.startswith(b"\x08") or start.endswith(b"ORTM")):
            raise InvalidInput(f"{job.model} is not an ONNX model. Was it downloaded whole?")
        if find_spec("onnxruntime") is None:
            raise InvalidInput(f"This engine needs {missing_extra('onnxruntime')}.")
        self._tokens = job.tokens or 128
        self.assumptions.append(
            "Each run times the model on made-up inputs. Where it leaves their sizes open, they "
            f"are --batch (1), an image of 224 x 224, or {self._tokens} tokens (--tokens)."
        )

    def request(self, settings: Settings) -> dict[str, Any]:
        model = {"path": str(self._path), "threads": settings["threads"]}
        return {"model": model, "tokens": self._tokens, "batch": settings.get("batch")}

    def python_line(self, config: Settings) -> str | None:
        return config["threads"] and f"session_options.intra_op_num_threads = {config['threads']}"


class Program(Engine):
    """Anyone's program, given its thread count in variables or in a `{threads}` placeholder."""

    uses_openmp = False  # it may, but only the user knows, and can ask for the policies

    def __init__(self, job: Job, cwd: Path) -> None:
        super().__init__(job, cwd)
        if not job.command:
            raise InvalidInput("Give the program after two dashes: autotune threads -- ./program")
        placeholders.check(job.command, ("threads", "workers", "batch", "instance"))
        named = placeholders.names_in(job.command)
        if bool(job.batch) != ("batch" in named):
            raise InvalidInput("--batch and a {batch} in the command go together. Give both.")
        self.subject = job.command[0]
        self.has_default = "threads" not in named
        self.variables = job.env or (USUAL_VARIABLES if self.has_default else ())
        self.has_workers = bool(job.workers or job.uses_joblib or "workers" in named)
        self._through_joblib = self.has_workers and "workers" not in named
        if self._through_joblib:
            self.assumptions.append(
                "Each run but the default's was inside `parallel_config`, whose n_jobs replaced "
                "your script's own. To get the same, leave n_jobs out of your calls."
            )
        self.metric, self.direction = "seconds", job.direction or "minimize"
        if job.metric is not None:
            if job.direction is None:
                raise InvalidInput(
                    "Is more of --metric better? Add --direction maximize or minimize."
                )
            self.metric, self.reading = "metric", {"regex": job.metric, "decimal": job.decimal}
        elif len(job.batch) > 1:
            self.assumptions.append(
                "Batches are compared by wall time, as if each did the same work in all. "
                "If not, have the program print its throughput, and give --metric."
            )

    def argv(self, settings: Settings, instance: int = 0) -> list[str]:
        return placeholders.fill_all(self.job.command, settings | {"instance": instance})

    def python_line(self, config: Settings) -> str | None:
        if not (self._through_joblib and config.get("workers")):
            return None
        counts = f"n_jobs={config['workers']}, inner_max_num_threads={config['threads']}"
        return f'with joblib.parallel_config(backend="loky", {counts}):'

    def trial_variables(self, settings: Settings) -> dict[str, str]:
        if not self.python_line(settings):
            return {}
        paths = filter(None, [str(_JOBLIB_HOOK), os.environ.get("PYTHONPATH")])
        counts = f"{settings['workers']} {settings['threads']}"
        return {"PYTHONPATH": os.pathsep.join(paths), "AUTOTUNE_JOBLIB": counts}


def uses_joblib(command: Sequence[str], cwd: Path) -> bool:
    """Returns whether the command's Python code, or a module beside it, runs loops in joblib."""
    code = [word for flag, word in pairwise(command) if flag == "-c"]
    modules = [word for flag, word in pairwise(command) if flag == "-m"]
    files = [cwd / word for word in command if word.endswith(".py")]
    files += [cwd / f"{module.replace('.', '/')}.py" for module in modules]
    for file in files:  # which grows as it is read
        with suppress(InvalidInput):
            code.append(read_text(file))
            names = (name.replace(".", "/") for name in _IMPORT.findall(code[-1]))
            imported = {file.parent / f"{name.lstrip('/')}.py" for name in names}
            files += [each for each in imported if each.is_file() and each not in files]
    text = re.sub(r"#.*", "", "\n".join(code))
    return bool(_JOBLIB_LIBRARY.search(text) and _JOBLIB_LOOP.search(text))
