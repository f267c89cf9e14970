"""GGUF headers, against the `gguf` package and llama.cpp's own tools."""

import os
import random
import subprocess
from pathlib import Path

import pytest

import autotune
from autotune.specs.models.gguf_types import types_table
from autotune.specs.models.resolve import gguf_model
from tests.gguf_files import llama_program, write_gguf

gguf = pytest.importorskip("gguf")


def serve(model, **more):
    return autotune.estimate(model=model, gpu="rtx-3060", gpus=1, **more)


def test_the_sizes_of_tensor_types_are_those_of_the_gguf_package():
    theirs = {int(kind): list(size) for kind, size in gguf.GGML_QUANT_SIZES.items()}

    assert all(theirs.get(kind, size) == size for kind, size in types_table()["tensors"].items())


@pytest.mark.parametrize("tied", [False, True])
def test_a_header_gives_the_shape_and_the_bytes_that_the_gguf_package_finds(tied):
    path = write_gguf("experts.gguf", "qwen3moe", experts=16, used=4, tied=tied)
    tensors = gguf.GGUFReader(path).tensors

    model = gguf_model(path)

    shape, layers = model.shape, model.gguf.layers
    assert (shape.layers, shape.kv_heads, shape.experts, shape.experts_per_token) == (4, 2, 16, 4)
    assert (model.gguf.precision, shape.tied_embeddings, shape.vocab) == ("q8_0", tied, 8192)
    assert model.architecture.parameters == sum(each.n_elements for each in tensors)
    assert sum(each.expert_bytes for each in layers) == sum(
        each.n_bytes for each in tensors if "_exps" in each.name
    )
    assert layers[0].bytes + layers[0].expert_bytes == sum(
        each.n_bytes for each in tensors if each.name.startswith("blk.0.")
    )


def test_any_part_of_a_split_file_stands_for_the_whole(require):
    whole = write_gguf("whole.gguf")
    splitter = llama_program("llama-gguf-split", require)
    subprocess.run([splitter, "--split-max-tensors", "15", whole, "part"], capture_output=True)

    model = gguf_model("part-00002-of-00003.gguf")

    assert model.gguf == gguf_model(whole).gguf
    assert model.name == "part-00001-of-00003.gguf"
    os.rename("part-00001-of-00003.gguf", "renamed.gguf")
    with pytest.raises(autotune.InvalidInput, match="no file part-00001"):
        serve("part-00002-of-00003.gguf")
    with pytest.raises(autotune.InvalidInput, match="other parts were not found"):
        serve("renamed.gguf")


def test_a_file_without_the_ending_is_known_by_its_content():
    assert serve(write_gguf("sha256-0f3a"))["engine"] == "llamacpp"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"<html>Not found</html>", "not a GGUF file"),
        (lambda data: data[:300], "header ends too early"),
        (lambda data: data[:-5000], "cut short"),
        (lambda data: data[:4] + b"\1\0\0\0" + data[8:], "version 1"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "entries"),
        (lambda data: data.replace(b"token_embd", b"patch_embd"), "not a language model"),
        (lambda data: data.replace(b"head_count\4", b"head_cover\4"), "no llama.attention.head_"),
    ],
)
def test_a_damaged_or_foreign_file_is_refused_with_its_cause(damage, message):
    Path("bad.gguf").write_bytes(damage(Path(write_gguf("good.gguf")).read_bytes()))

    with pytest.raises(autotune.InvalidInput, match=message):
        serve("bad.gguf")


def test_a_header_with_any_byte_changed_is_read_or_refused():
    path, rng, refused = (
        write_gguf("model.gguf", "qwen3moe", experts=4, layers=1),
        random.Random(0),
        0,
    )
    header = Path(path).read_bytes()[:1400]
    for number in range(300):
        changed = bytearray(header)
        changed[rng.randrange(len(header))] = rng.choice([0, 1, 8, 9, 255])
        with open(path, "r+b") as file:
            file.write(changed)
        os.utime(path, (number, number))
        try:
            assert serve(path)["output_tokens_per_second"] > 0
        except autotune.InvalidInput:
            refused += 1
    assert 50 < refused < 300


def test_a_file_is_only_for_llama_cpp_and_only_in_its_own_type():
    path = write_gguf("model.gguf")

    with pytest.raises(autotune.InvalidInput, match=r"for llama\.cpp only"):
        serve(path, engine="vllm")
    with pytest.raises(autotune.InvalidInput, match="holds q8_0 weights"):
        serve(path, precision="Q4_K_M")
    with pytest.raises(autotune.InvalidInput, match="autotune inference"):
        autotune.search(model=path, gpus=1)
