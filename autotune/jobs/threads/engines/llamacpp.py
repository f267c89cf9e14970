"""llama.cpp, through its own `llama-bench`, for reading a prompt and for generating."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

from autotune.errors import InvalidInput, missing_extra
from autotune.jobs.threads.engines.base import Engine
from autotune.jobs.threads.job import Job
from autotune.specs.models.shape import Shape
from autotune.tuning.problem import Settings

GENERATION, PROMPT = "generation", "prompt"
_PROMPT_TOKENS_PER_GENERATED = 2
_Q8_BLOCK = 32  # weights, which share one scale
_Q8_BYTES_PER_WEIGHT = 34 / 32


class LlamaCpp(Engine):
    reading = {"json": "0.avg_ts"}  # noqa: RUF012
    variables = ()

    def __init__(self, job: Job, cwd: Path) -> None:
        super().__init__(job, cwd)
        self.variants = {"phase": [GENERATION, PROMPT], "binary": [*job.binary] or ["llama-bench"]}
        self._checkpoint = job.checkpoint
        if job.checkpoint:
            path = cwd / job.checkpoint
            if not path.is_file():
                raise InvalidInput(f"There is no GGUF file {job.checkpoint}.")
            parameters = path.stat().st_size + 1  # near enough, for choosing a run's length
        else:
            self._shape, _ = self.random_shape(_Q8_BYTES_PER_WEIGHT)
            _require_writable(self._shape, self.subject)
            parameters = self._shape.decoder.parameters
        generated = self.token_count(parameters, 1e9, 64)
        self._tokens = {GENERATION: generated, PROMPT: _PROMPT_TOKENS_PER_GENERATED * generated}
        weights = "" if job.checkpoint else ", with random 8-bit weights"
        self.assumptions.append(
            f"Each run of llama-bench generates {generated} tokens or reads a prompt of "
            f"{self._tokens[PROMPT]}, on the CPU{weights}."
        )

    def prepare(self, folder: Path) -> None:
        if self.job.checkpoint is None:
            self._checkpoint = str(folder / "model.gguf")
            write_gguf(Path(self._checkpoint), self._shape)

    def argv(self, settings: Settings, instance: int = 0) -> list[str]:
        counts = {phase: n * (phase == settings["phase"]) for phase, n in self._tokens.items()}
        lengths = ["-p", str(counts[PROMPT]), "-n", str(counts[GENERATION])]
        threads = [] if settings["threads"] is None else ["-t", str(settings["threads"])]
        once = ["-r", "1", "-ngl", "0", "-o", "json"]
        return [settings["binary"], "-m", str(self._checkpoint), *threads, *lengths, *once]

    def argv_to_paste(self, settings: Settings, instance: int = 0) -> list[str]:
        binary = settings["binary"]
        server = (
            "llama-server".join(binary.rsplit("llama-bench", 1))
            if "llama-bench" in Path(binary).name
            else "llama-server"
        )
        argv = [server, "-m", self.job.checkpoint or "model.gguf"]
        for flag, key in (("--threads", "threads"), ("--threads-batch", "prompt_threads")):
            argv += [flag, str(settings[key])] if settings.get(key) else []
        return argv


def _require_writable(shape: Shape, name: str | None) -> None:
    if shape.family != "llama" or shape.is_moe:
        raise InvalidInput(
            f"Random weights are written for dense Llama shapes only. For {name}, give its GGUF "
            "file as --checkpoint."
        )
    if find_spec("gguf") is None:
        raise InvalidInput(
            f"Writing random weights needs {missing_extra('gguf')}. "
            "Or give a GGUF file as --checkpoint."
        )


def write_gguf(path: Path, shape: Shape) -> None:
    """Q8_0 where a matrix's rows divide into its blocks, and else F16. It has no tokenizer."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(4096)
    writer.add_embedding_length(shape.hidden)
    writer.add_block_count(shape.layers)
    writer.add_feed_forward_length(shape.ffn_hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_rope_dimension_count(shape.head_dim)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape.vocab)
    writer.add_tokenizer_model("none")

    q8 = gguf.GGMLQuantizationType.Q8_0
    draws = np.random.default_rng(0).normal(0, 0.02, 8191 * _Q8_BLOCK).astype(np.float32)
    blocks = gguf.quants.quantize(draws, q8)
    made: dict[tuple[int, int], np.ndarray] = {}  # layers share their arrays, to spare memory

    def matrix(name: str, rows: int, columns: int) -> None:
        if columns % _Q8_BLOCK:
            writer.add_tensor(
                f"{name}.weight", np.resize(draws.astype(np.float16), (rows, columns))
            )
            return
        size = (rows, round(columns * _Q8_BYTES_PER_WEIGHT))
        if size not in made:
            made[size] = np.resize(blocks, size)
        writer.add_tensor(f"{name}.weight", made[size], raw_dtype=q8)

    hidden = shape.hidden
    matrix("token_embd", shape.vocab, hidden)
    if not shape.tied_embeddings:
        matrix("output", shape.vocab, hidden)
    norms = ["output_norm"]
    for layer in (f"blk.{number}" for number in range(shape.layers)):
        norms += [f"{layer}.attn_norm", f"{layer}.ffn_norm"]
        matrix(f"{layer}.attn_q", shape.q_width, hidden)
        matrix(f"{layer}.attn_k", shape.kv_width, hidden)
        matrix(f"{layer}.attn_v", shape.kv_width, hidden)
        matrix(f"{layer}.attn_output", hidden, shape.q_width)
        matrix(f"{layer}.ffn_gate", shape.ffn_hidden, hidden)
        matrix(f"{layer}.ffn_up", shape.ffn_hidden, hidden)
        matrix(f"{layer}.ffn_down", hidden, shape.ffn_hidden)
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(hidden, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
