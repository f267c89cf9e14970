import json

import pytest

from autotune.jobs.training import traced
from autotune.jobs.training.tracing.process import Tracer

TINY_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 3,
    "hidden_size": 128,
    "intermediate_size": 352,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 2048,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}


class _KeptAlive(Tracer):
    def __exit__(self, *error):
        if error == ("now",):
            super().__exit__()


@pytest.fixture(scope="session")
def tracer():
    """One process for all the tests, so that its libraries are imported once."""
    shared = _KeptAlive()
    yield shared
    shared.__exit__("now")


@pytest.fixture(autouse=True)
def one_tracer_and_an_own_cache(tracer, monkeypatch, tmp_path):
    from autotune.jobs.training.sources import module as module_source

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for module in (traced, module_source):
        monkeypatch.setattr(module, "Tracer", lambda: tracer)


@pytest.fixture
def llama(tmp_path):
    """Writes the config.json of a small Llama, with these changes."""

    def write(**changes):
        path = tmp_path / "llama.json"
        path.write_text(json.dumps(TINY_LLAMA | changes))
        return str(path)

    return write
