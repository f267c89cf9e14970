from dataclasses import asdict, replace

import pytest
import torch

from autotune.specs.models.shape import Shape
from autotune.trials.command import Resources, Workload
from autotune.trials.context import TrialContext
from autotune.trials.launcher import launcher_for
from autotune.workloads.decoder import Decoder, Part, random_prompts

LLAMA = Shape(
    family="llama",
    layers=5,
    hidden=32,
    heads=4,
    kv_heads=2,
    head_dim=8,
    ffn_hidden=50,
    vocab=101,
    tied_embeddings=False,
)
SHAPES = {
    "grouped-query": LLAMA,
    "gpt": replace(
        LLAMA, family="gpt", kv_heads=4, bias="all", learned_positions=32, tied_embeddings=True
    ),
    "windowed experts": replace(
        LLAMA, experts=4, experts_per_token=2, sliding_window=4, qk_norm=True, kv_heads=1
    ),
}


@pytest.fixture(scope="module")
def launcher():
    launcher = launcher_for()
    yield launcher
    launcher.close()


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_the_cache_gives_the_tokens_of_recomputing_everything(shape):
    decoder = Decoder(shape, dtype=torch.float64)
    text = random_prompts(shape, 3, 5)

    cached = decoder.generate(text, 8)

    for _ in range(8):
        text = torch.cat([text, decoder.generate(text, 1)], 1)
    assert cached.tolist() == text[:, 5:].tolist()
    assert len(cached.unique()) > 3


def test_a_rank_holds_only_its_own_part_of_the_weights_and_the_cache():
    whole, part = Decoder(LLAMA), Decoder(LLAMA, part=Part(tp=2, tp_rank=1, pp=2, pp_rank=0))

    assert len(part.blocks) == 2
    down, all_of_it = part.blocks[0][1].down, whole.blocks[0][1].down
    assert torch.equal(down, all_of_it[:, 25:])
    assert down.untyped_storage().nbytes() * 2 == all_of_it.untyped_storage().nbytes()
    assert part.new_cache(3, 10).keys.shape == (2, 3, 1, 10, 8)


@pytest.mark.parametrize(("tp", "pp", "replicas"), [(4, 1, 1), (1, 3, 1), (2, 2, 1), (1, 2, 2)])
def test_the_split_decoder_produces_the_single_process_tokens(
    launcher, repo, tmp_path, tp, pp, replicas
):
    spec = {"shapes": [asdict(shape) for shape in SHAPES.values()], "tp": tp, "pp": pp}
    workload = Workload(
        module="tests.jobs.serving.split_tokens", spec=spec, env={"PYTHONPATH": str(repo)}
    )
    events = []

    finished = launcher.run_workload(
        workload,
        TrialContext(folder=tmp_path, timeout_seconds=200),
        Resources(ranks=tp * pp * replicas),
        events.append,
    )

    assert finished.ok, finished.output
    assert len(events) == len(SHAPES) * tp * replicas
    for event in events:
        assert event["split"] == event["whole"]
