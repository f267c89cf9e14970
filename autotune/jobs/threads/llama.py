"""The engines for llama2.c (as of commit 350e04f) and llama.cpp, and the random weights for each.

llama.cpp is timed through its own `llama-bench`, for reading a prompt and for generating.
"""

import re
import shutil
import struct
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from autotune.errors import InvalidInput, missing_extra
from autotune.jobs.threads.engines import Engine
from autotune.jobs.threads.job import Job
from autotune.specs.models.shape import Shape
from autotune.tuning.problem import Settings

_HEADER = struct.Struct("<7i")  # dim, hidden_dim, layers, heads, kv heads, vocab, seq_len
_BEGIN_TOKEN = 1
_EXECUTABLE = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"MZ")
_THREADING = re.compile(
    rb"GOMP_|__kmpc|lib[gi]?omp|vcomp|pthread_create|CreateThread|blas|mkl_", re.I
)
_BLOCK_WEIGHTS = 2**20 + 7  # the random numbers that are repeated to fill a checkpoint
GENERATION, PROMPT = "generation", "prompt"
_PROMPT_TOKENS_PER_GENERATED = 2
_Q8_BLOCK = 32  # weights, which share one scale
_Q8_BYTES_PER_WEIGHT = 34 / 32


class Llama2c(Engine):
    reading = {"regex": r"achieved tok/s: (\S+)"}  # noqa: RUF012
    variables = ("OMP_NUM_THREADS",)

    def __init__(self, job: Job, cwd: Path) -> None:
        super().__init__(job, cwd)
        if not job.binary:
            raise InvalidInput("Name each build of llama2.c: --binary ./runfast --binary ./runomp")
        self.variants = {"binary": list(job.binary)}
        self._serial = [
            name for name in job.binary if _is_serial(cwd / (shutil.which(name) or name))
        ]
        self._checkpoint, self._tokenizer = job.checkpoint, job.tokenizer
        if job.checkpoint:
            self._shape, self._longest = read_header(cwd / job.checkpoint)
        else:
            self._shape, self._longest = self.random_shape(bytes_per_weight=4)
            _require_runnable(self._shape, self.subject)
            self._longest = min(self._longest, 2048)  # run.c allocates its cache for all of it
        # run.c's clock counts milliseconds, so a run has to last a good many of them.
        self._tokens = min(
            self.token_count(self._shape.decoder.parameters, 1e9, self._longest), self._longest
        )
        weights = "" if job.checkpoint else " from random weights"
        self.assumptions.append(f"Each run generates {self._tokens} tokens{weights}, greedily.")
        if self._serial:
            self.assumptions.append(f"No threading is linked into {', '.join(self._serial)}.")

    def is_serial(self, settings: Settings) -> bool:
        return settings["binary"] in self._serial

    def prepare(self, folder: Path) -> None:
        if self.job.checkpoint is None:
            self._checkpoint = str(folder / "model.bin")
            write_checkpoint(Path(self._checkpoint), self._shape, self._longest)
        if self.job.tokenizer is None:  # it only spells the output, so any of the right size does
            self._tokenizer = str(folder / "tokenizer.bin")
            write_tokenizer(Path(self._tokenizer), self._shape.vocab)

    def argv(self, settings: Settings, instance: int = 0) -> list[str]:
        # -t is the temperature. Sampling could draw the token that ends a run early.
        files = [str(self._checkpoint), "-z", str(self._tokenizer)]
        return [settings["binary"], *files, "-t", "0", "-n", str(self._tokens)]

    def argv_to_paste(self, settings: Settings, instance: int = 0) -> list[str]:
        tokenizer = ["-z", self.job.tokenizer] if self.job.tokenizer else []
        return [settings["binary"], self.job.checkpoint or "model.bin", *tokenizer]


def _is_serial(program: Path) -> bool:
    """A compiled program that names no threading library. A script may start anything."""
    try:
        content = program.read_bytes()
    except OSError:
        return False  # its first run will say what is wrong
    return content.startswith(_EXECUTABLE) and not _THREADING.search(content)


def _require_runnable(shape: Shape, name: str | None) -> None:
    if (
        shape.family != "llama"
        or shape.is_moe
        or shape.q_width != shape.hidden
        or shape.vocab < 259
    ):
        raise InvalidInput(
            f"llama2.c cannot run {name}: it takes dense Llama shapes, whose heads make up the "
            "hidden size, with a vocabulary of 259 or more."
        )


def read_header(path: Path) -> tuple[Shape, int]:
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None
    if header.startswith(b"24ka"):  # runq's format has a magic number and a version first
        with path.open("rb") as file:
            header = file.read(8 + _HEADER.size)[8:].ljust(_HEADER.size, b"\0")
    hidden, ffn_hidden, layers, heads, kv_heads, vocab, longest = _HEADER.unpack(header)
    sizes = (hidden, ffn_hidden, layers, heads, kv_heads, abs(vocab), longest)
    if not all(0 < size < 2**24 for size in sizes) or hidden % heads:
        raise InvalidInput(f"{path} is not a llama2.c checkpoint: its header holds no shape.")
    shape = Shape(
        family="llama",
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=hidden // heads,
        ffn_hidden=ffn_hidden,
        vocab=abs(vocab),
        tied_embeddings=vocab > 0,
    )
    return shape, longest


def write_checkpoint(path: Path, shape: Shape, longest: int) -> None:
    """Random weights under which greedy generation never ends early.

    run.c stops on the begin token. That token's row of the classifier is zero, so some other
    token's logit is always at least as large, and a tie goes to token 0.
    """
    hidden, layers = shape.hidden, shape.layers
    vocab = shape.vocab if shape.tied_embeddings else -shape.vocab
    block = np.random.default_rng(0).normal(0, 0.02, _BLOCK_WEIGHTS).astype("<f4")
    with path.open("wb") as file:

        def random(count: int) -> None:
            for start in range(0, count, len(block)):
                file.write(block[: count - start].data)

        def constant(count: int, value: float) -> None:
            file.write(np.full(count, value, "<f4").data)

        def token_table() -> None:
            random(_BEGIN_TOKEN * hidden)
            constant(hidden, 0)
            random((shape.vocab - _BEGIN_TOKEN - 1) * hidden)

        sizes = (hidden, shape.ffn_hidden, layers, shape.heads, shape.kv_heads, vocab, longest)
        file.write(_HEADER.pack(*sizes))
        token_table()
        constant(layers * hidden, 1)  # the attention norms
        random(layers * hidden * 2 * (hidden + shape.kv_width))  # wq, wk, wv and wo
        constant(layers * hidden, 1)  # the MLP norms
        random(layers * hidden * 3 * shape.ffn_hidden)  # w1, w2 and w3
        constant(hidden, 1)  # the final norm
        constant(longest * shape.head_dim, 0)  # rotary tables, which run.c skips
        if not shape.tied_embeddings:
            token_table()


def write_tokenizer(path: Path, vocab: int) -> None:
    """Three control tokens and the 256 bytes, where run.c expects them, and then made-up words."""
    pieces = ["<unk>", "\n<s>\n", "\n</s>\n", *(f"<0x{byte:02X}>" for byte in range(256)), " "]
    pieces = [*pieces, *(f" w{token}" for token in range(len(pieces), vocab))][:vocab]
    entries = (
        struct.pack("<fi", -n, len(piece)) + piece.encode() for n, piece in enumerate(pieces)
    )
    path.write_bytes(struct.pack("<i", max(map(len, pieces))) + b"".join(entries))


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
