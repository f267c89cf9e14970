import json
import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

# The crate cannot be fetched offline, so the example is built against one with its signature.
STAND_IN = """
pub unsafe fn sgemm(m: usize, k: usize, n: usize, _alpha: f32,
    a: *const f32, _rsa: isize, _csa: isize, b: *const f32, _rsb: isize, _csb: isize,
    _beta: f32, c: *mut f32, _rsc: isize, _csc: isize) {
    for i in 0..m * n { *c.add(i) = *a.add(i / n * k) * *b.add(i % n); }
}
"""
MANIFEST = '[package]\nname = "matrixmultiply"\nversion = "0.3.9"\n[features]\nthreading = []\n'

pytestmark = pytest.mark.usefixtures("scripts_on_path")


def run(script, *flags):
    env = os.environ | {"CARGO_NET_OFFLINE": "true"}
    done = subprocess.run(
        ["sh", script, "--json", *flags], env=env, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout)


def test_matrixmultiply_example_answers_for_each_batch(repo, require):
    require(shutil.which("cargo"), "needs cargo")
    shutil.copytree(
        repo / "examples/matrixmultiply",
        "example",
        ignore=shutil.ignore_patterns("Cargo.lock", "studies", "target"),
    )
    Path("crate/src").mkdir(parents=True)
    Path("crate/src/lib.rs").write_text(STAND_IN)
    Path("crate/Cargo.toml").write_text(MANIFEST)
    with Path("example/Cargo.toml").open("a") as manifest:
        manifest.write('[patch.crates-io]\nmatrixmultiply = { path = "../crate" }\n')

    config = run("example/tune.sh", "--set", "threads=1,2", "--trials", "20")

    assert set(config["evidence"]["by_batch"]) == {"32", "1024"}
    assert config["evidence"]["trials"].keys() == {"ok"}


def test_t5_example_reads_throughput_and_bleu_from_the_table(repo, require):
    require(
        find_spec("transformers") and find_spec("sacrebleu"), "needs transformers and sacrebleu"
    )

    config = run(repo / "examples/t5/tune.sh", "--set", "batch=16", "--trials", "1")

    assert config["evidence"]["figures"]["samples_per_second"] > 0
    assert config["evidence"]["figures"]["bleu"] > 30
