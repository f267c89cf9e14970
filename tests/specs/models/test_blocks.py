"""Each kind of block beside the real transformers module, which is run here at a small size."""

from functools import cache

import pytest

pytest.importorskip("transformers")

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from autotune.specs.models.execution import Execution, ModelCode, Split, Tokens
from autotune.specs.models.parts.recurrent import Recurrent
from autotune.specs.models.resolve import resolve_model
from autotune.workloads.inspect_model import read_model
from tests.specs.models.tiny import CONFIGS, real_blocks, real_model, run

TOKENS = 128
EAGER_ONLY = ("gpt_oss", "t5")  # SDPA has no sinks, and writes out a bias that is trained
IN_FP32 = Execution(
    code=ModelCode(in_transformers=True),
    flash=False,
    precision="fp32",
    value_bytes=4,
    cache_value_bytes=4,
)


@pytest.fixture(params=["table", "real model"])
def architecture(request, name):
    """Both readers have to arrive at the real module's figures."""
    if request.param == "real model":
        return read_model(real_model(CONFIGS[name])).architecture
    model = resolve_model({"model": CONFIGS[name]})
    assert model.reading is None
    return model.architecture


@cache
def forward_pass(name):
    """Returns the FLOPs of each block, and the cache."""
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = real_model(CONFIGS[name], device="cpu", **eager).eval().requires_grad_(False)
    counter, marks = FlopCounterMode(display=False), []
    for block in real_blocks(model):
        block.register_forward_pre_hook(lambda *_: marks.append(counter.get_total_flops()))
        block.register_forward_hook(lambda *_: marks.append(counter.get_total_flops()))
    with counter:
        output = run(model, TOKENS, use_cache=True)
    flops = [after - before for before, after in zip(marks[::2], marks[1::2], strict=True)]
    return flops, output.get("past_key_values")


@cache
def saved_by_block(name):
    """Returns the bytes for each token of the distinct storages that autograd keeps."""
    kernel = "eager" if name in EAGER_ONLY else "sdpa"
    options = {"dtype": torch.bfloat16, "attn_implementation": kernel}
    model = real_model(CONFIGS[name], device="cpu", **options).train()
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
    found, running = [], []
    for block in real_blocks(model):
        block.register_forward_pre_hook(lambda *_: running.append({}))
        block.register_forward_hook(lambda *_: found.append(running.pop()))

    def keep(tensor):
        storage = tensor.untyped_storage()
        if running and storage.data_ptr() not in weights:
            running[0][storage.data_ptr()] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        run(model, TOKENS, use_cache=False)
    return [sum(each.nbytes() for each in block.values()) / TOKENS for block in found]


@pytest.mark.parametrize("name", CONFIGS)
def test_block_holds_the_parameters_of_the_real_one(name, architecture):
    real = real_model(CONFIGS[name])
    # T5's first block of each stack holds the position biases of them all.
    held = [
        sum(p.numel() for key, p in block.named_parameters() if "relative_att" not in key)
        for block in real_blocks(real)
    ]

    assert architecture.parameters == real.num_parameters()
    assert [block.parameters for block in architecture.blocks] == pytest.approx(held, rel=0.001)


@pytest.mark.parametrize("name", CONFIGS)
def test_block_does_the_arithmetic_of_the_real_one(name, architecture):
    tokens = Tokens(TOKENS, 0, TOKENS)

    flops = [sum(o.flops for o in b.operations(IN_FP32, tokens)) for b in architecture.blocks]

    # An indexer and a scan are written out in transformers with a few more products.
    rough = name in ("glm_moe_dsa", "qwen3_5_moe_text", "nemotron_h")
    assert flops == pytest.approx(forward_pass(name)[0], rel=0.03 if rough else 1e-6)


@pytest.mark.parametrize("name", CONFIGS)
def test_block_saves_what_the_real_one_saves_for_the_backward_pass(name, architecture):
    eager = name in EAGER_ONLY
    code = ModelCode(rms_norm="written", in_transformers=True, fused_softmax=eager)
    how = Execution(code=code, on_cpu=True, flash=not eager)

    saved = [sum(p.saved(how, TOKENS).whole for p in b.parts) for b in architecture.blocks]

    assert saved == pytest.approx(saved_by_block(name), rel=0.1)


@pytest.mark.parametrize("name", [name for name in CONFIGS if name not in ("t5", "bert")])
def test_block_caches_what_the_real_one_caches(name, architecture):
    for block, layer in zip(architecture.blocks, forward_pass(name)[1].layers, strict=True):
        held = [getattr(layer, kind, None) for kind in ("keys", "values")]
        real = sum(each.nbytes for each in held if each is not None)
        if getattr(layer, "is_sliding", False):  # transformers leaves out the token to come
            real *= layer.sliding_window / (layer.sliding_window - 1)
        if any(isinstance(part, Recurrent) for part in block.parts):
            # Engines keep the convolution's earlier inputs, and transformers the latest one too.
            real = layer.recurrent_states[0].nbytes + layer.conv_states[0][..., 1:].nbytes
        if name == "glm_moe_dsa":  # engines keep the indexer's keys in fp8, with scales
            real += layer.compressed_states["indexer"].numel() * (1 + 4 / 128)

        assert block.cache_bytes(IN_FP32, TOKENS) == pytest.approx(real)


@pytest.mark.parametrize("name", ["t5"])
def test_decoder_caches_the_prompt_and_its_answer_and_the_encoder_nothing(name, architecture):
    cache = forward_pass(name)[1]
    halves = (cache.self_attention_cache, cache.cross_attention_cache)
    real = sum(half.layers[0].keys.nbytes + half.layers[0].values.nbytes for half in halves)

    assert [b.cache_bytes(IN_FP32, 2 * TOKENS) for b in architecture.blocks] == [0, real]


def test_chunked_attention_looks_at_the_keys_that_the_real_mask_allows():
    config = transformers.AutoConfig.for_model(**CONFIGS["llama4_text"])
    config._attn_implementation = "eager"
    mask = transformers.masking_utils.create_chunked_causal_mask(
        config, torch.zeros(1, 40, 8), None, None
    )
    chunked = resolve_model({"model": CONFIGS["llama4_text"]}).architecture.blocks[0].parts[1]

    # The formula takes positions as continuous, and so counts half of the diagonal.
    assert chunked.attended(Tokens(40, 0, 40)) + 0.5 == (mask == 0).sum() / 40


@pytest.mark.parametrize(("ep", "expert_tp"), [(8, 1), (4, 2), (1, 8), (32, 1)])
def test_however_experts_are_folded_a_rank_does_its_share_of_the_work(ep, expert_tp):
    experts = resolve_model({"model": "deepseek-v3"}).architecture.blocks[-1].parts[-1]
    split = Split(tp=8, sequence_parallel=True, ep=ep, expert_tp=expert_tp)

    def flops(how):
        return sum(each.flops for each in experts.operations(how, Tokens(4096, 0, 4096)))

    router = 7168 * 256
    assert flops(Execution(split=split)) == pytest.approx(flops(Execution()) / 8)
    assert experts.parameters_on_rank(split) - router == 3 * 7168 * 2048 * 256 / (ep * expert_tp)
