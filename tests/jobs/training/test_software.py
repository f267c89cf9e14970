"""What each software setting, and each further setting of a layout, does to a prediction."""

import csv
from dataclasses import replace

import pytest

import autotune
from autotune.frameworks.software import software_of
from autotune.jobs.training.constants import CONSTANTS
from autotune.jobs.training.predict import predict
from autotune.jobs.training.stages import balanced_stage_layers
from autotune.specs.inputs.settings import declared, plain
from autotune.specs.settings.training import Job, Software
from tests.jobs.training.plans import LLAMA_CONFIG, plan, predicted

GIB = 2**30
LLAMA = {"model": "llama-3-8b", "gpu": "h100", "gpus": 8, "seq_len": 8192, "global_batch": 32}
FSDP = LLAMA | {"framework": "torch", "zero": 3, "recompute": "full"}
MEGATRON = LLAMA | {"framework": "megatron", "zero": 1, "tp": 2, "sequence_parallel": True}
EXPERTS = {"model": "qwen3-30b-a3b", "gpu": "b200", "gpus": 8, "seq_len": 4096}
EXPERTS |= {"global_batch": 512, "framework": "megatron", "zero": 1, "ep": 8}
MISTRAL = {"family": "llama", "layers": 32, "hidden": 4096, "heads": 32, "kv_heads": 8}
MISTRAL |= {"ffn_hidden": 14336, "vocab": 32000, "tied_embeddings": False}
QLORA = {"gpu": "a100-80gb", "framework": "torch", "recompute": "full", "seq_len": 4096}
QLORA |= {"lora_rank": 16, "lora_targets": "q,k,v,o", "weight_bits": 4}


def states(prediction):
    return sum(prediction.memory[part] for part in ("weights", "gradients", "optimizer"))


@pytest.mark.parametrize("job", [FSDP, MEGATRON, EXPERTS, FSDP | {"framework": "deepspeed"}])
def test_naming_the_default_software_changes_nothing(job):
    job, layout = plan(**job)
    named = replace(layout, **plain(software_of(job, layout)))

    assert predict(job, named, CONSTANTS.shipped) == predict(job, layout, CONSTANTS.shipped)


@pytest.mark.parametrize("framework", ["torch", "deepspeed", "megatron", "other"])
def test_every_choice_of_software_and_optimizer_gets_a_prediction(framework):
    job = EXPERTS | {"framework": framework, "cp": 2, "ep": 4, "precision": "fp8"}
    settings = declared(Software) | {"optimizer": declared(Job)["optimizer"]}

    for key, setting in settings.items():
        for value in setting.choices or ():
            prediction = predicted(**job | {key: value})
            assert prediction.step_seconds > 0 < prediction.tensor_memory_gib


@pytest.mark.parametrize("framework", ["torch", "deepspeed"])
def test_a_preset_and_its_config_json_predict_alike_when_the_same_code_runs_them(framework):
    job = {"gpus": 8, "seq_len": 4096, "framework": framework, "zero": 3}

    preset = predicted(model="llama-2-7b", implementation="transformers", **job)
    read = predicted(model=LLAMA_CONFIG, **job)

    assert preset.step_seconds == pytest.approx(read.step_seconds)
    assert preset.peak_memory_gib == pytest.approx(read.peak_memory_gib)


def test_gpt2_on_a_4090_is_not_given_a_fused_loss_that_its_export_lacks():
    job = {"model": "gpt2", "gpu": "rtx-4090", "gpus": 1, "framework": "torch", "micro_batch": 32}

    plain_loss, fused = predicted(**job), predicted(**job, fused_loss="cross_entropy")

    assert plain_loss.memory["logits"] * GIB == pytest.approx(12 * 32 * 1024 * 50257, rel=0.01)
    assert not plain_loss.fits
    assert fused.memory["logits"] == pytest.approx(plain_loss.memory["logits"] / 3)


def test_the_logits_keep_gemma_3_27b_qlora_at_16k_off_an_h100_unless_the_loss_is_fused():
    job = QLORA | {"model": "gemma-3-27b", "gpu": "h100", "gpus": 1, "global_batch": 1}
    job |= {"seq_len": 16384}

    unfused, fused = predicted(**job), predicted(**job, fused_loss="linear_cross_entropy")

    assert unfused.memory["logits"] == pytest.approx(48, rel=0.01)
    assert not unfused.fits
    assert fused.fits
    assert not fused.tight


def test_qlora_counts_pefts_fp32_upcast():
    """IBM measured 34.5 GiB with stock peft (foundation-model-stack/fms-acceleration)."""
    prediction = predicted(**MISTRAL | QLORA, gpus=1, global_batch=8, micro_batch=8)

    assert prediction.tensor_memory_gib == pytest.approx(34.5, rel=0.12)


def test_70b_qlora_under_fsdp_holds_each_layers_input_and_its_gradient():
    """IBM measured 43.5 GiB, in the same benchmark."""
    job = QLORA | {"model": "llama-2-70b", "gpus": 2, "zero": 3, "global_batch": 4}

    assert predicted(**job, micro_batch=2).tensor_memory_gib == pytest.approx(43.5, rel=0.08)


def test_70b_qlora_fits_two_24_gb_cards_with_offload():
    """Answer.AI's recipe (AnswerDotAI/fsdp_qlora)."""
    job = QLORA | {"model": "llama-2-70b", "gpu": "rtx-3090", "gpus": 2, "zero": 3}
    job |= {"seq_len": 2048, "global_batch": 4, "micro_batch": 2}

    assert predicted(**job, offload="full").fits
    assert not predicted(**job).fits


def test_nvidias_recipes_fit_with_the_16_bit_gradients_that_they_use(shared):
    with (shared / "measured-runs/recent/training/dgxc.csv").open() as table:
        rows = [{key: cell for key, cell in row.items() if cell} for row in csv.DictReader(table)]

    assert all(predicted(**row, grad_precision="bf16").fits for row in rows)


_OVERLAP_OVERRATED = pytest.mark.xfail(
    strict=True, reason="with ep_overlap, which NVIDIA leaves off here, we promise 7.6 s"
)


@pytest.mark.parametrize("software", ["default", pytest.param("fastest", marks=_OVERLAP_OVERRATED)])
def test_no_layout_of_qwen3_30b_on_8_b200s_is_promised_far_more_than_nvidia_reaches(software):
    """NVIDIA's recipe takes 9.7 s a step in fp8 (NVIDIA-NeMo/Megatron-Bridge)."""
    job = {key: EXPERTS[key] for key in ("model", "gpu", "gpus", "seq_len", "global_batch")}
    job |= {"precision": "fp8"}
    recipe = {"micro_batch": 4, "cuda_graphs": "partial", "dispatcher": "hybridep"}

    own = predicted(**EXPERTS | job | recipe, routing="balanced")
    best = autotune.search(**job, framework="megatron", tp=1, cp=1, dispatcher=software)

    assert own.fits
    assert own.step_seconds == pytest.approx(9.7, rel=0.2)
    assert best["evidence"]["figures"]["step_seconds"] > 0.8 * 9.7


@pytest.mark.parametrize(
    ("settings", "each"),
    [
        ({}, 18),
        ({"grad_precision": "bf16"}, 16),
        ({"optimizer": "adamw-bf16-moments"}, 14),
        ({"optimizer": "adamw-bf16"}, 8),
    ],
)
def test_the_optimizer_and_the_gradients_set_the_bytes_of_a_parameter(settings, each):
    job = {"model": "llama-2-7b", "gpus": 1, "framework": "megatron"}

    held = states(predicted(**job | settings)) * GIB

    assert held / plan(**job)[0].architecture.parameters == pytest.approx(each, rel=0.001)


@pytest.mark.parametrize(
    ("job", "slower", "faster"),
    [
        (FSDP, {"attention_kernel": "fa2"}, {"attention_kernel": "fa3"}),
        (FSDP, {"compile": False}, {"compile": True}),
        (FSDP, {"dp_overlap": False}, {"dp_overlap": True}),
        (FSDP | {"precision": "fp8"}, {"fp8_recipe": "rowwise"}, {"fp8_recipe": "tensorwise"}),
        (MEGATRON, {"tp_overlap": False}, {"tp_overlap": True}),
        (EXPERTS, {"cuda_graphs": "none"}, {"cuda_graphs": "partial"}),
        (EXPERTS, {"cuda_graphs": "partial"}, {"cuda_graphs": "full"}),
        (EXPERTS, {"routing": "learned"}, {"routing": "balanced"}),
        (EXPERTS, {"dispatcher": "alltoall"}, {"dispatcher": "hybridep"}),
        (EXPERTS, {"ep_overlap": False}, {"ep_overlap": True}),
        (EXPERTS | {"tp": 2, "sequence_parallel": True, "ep": 4}, {}, {"expert_tp": 1}),
    ],
)
def test_software_that_does_less_or_waits_less_is_faster(job, slower, faster):
    assert predicted(**job | faster).step_seconds < predicted(**job | slower).step_seconds


def test_offloaded_checkpoints_move_to_the_host_and_cost_their_copies():
    job = FSDP | {"seq_len": 65536, "global_batch": 8}
    checkpoints = 30 * 65536 * 4096 * 2 / GIB  # of all but the two layers that are in use

    kept, moved = predicted(**job), predicted(**job, activation_offload=True)

    assert kept.tensor_memory_gib - moved.tensor_memory_gib == pytest.approx(checkpoints, rel=0.25)
    assert moved.host_memory_gib - kept.host_memory_gib > 8 * checkpoints
    assert moved.time["PCIe"] > 0


def test_recomputing_half_the_layers_lies_halfway():
    none, half, full = (
        predicted(**MEGATRON, **settings)
        for settings in ({}, {"recompute": "full", "recompute_layers": 16}, {"recompute": "full"})
    )

    assert half.time["recompute"] == pytest.approx(full.time["recompute"] / 2)
    assert half.tensor_memory_gib == pytest.approx(
        (none.tensor_memory_gib + full.tensor_memory_gib) / 2, rel=0.03
    )


def test_recomputing_the_experts_saves_more_and_costs_more_than_their_activation_alone():
    job = EXPERTS | {"recompute": "selective"}

    activation, whole = (predicted(**job, recompute_modules=name) for name in ("moe_act", "moe"))

    assert whole.tensor_memory_gib < activation.tensor_memory_gib
    assert activation.tensor_memory_gib < predicted(**EXPERTS).tensor_memory_gib
    assert whole.time["recompute"] > activation.time["recompute"]


def test_sharding_within_a_node_holds_one_nodes_share_and_spares_a_slow_network():
    job = FSDP | {"gpus": 64, "global_batch": 128, "inter_node_gbps": 100}

    everywhere, in_node = predicted(**job), predicted(**job, dp_shard=8)

    assert in_node.memory["optimizer"] == pytest.approx(8 * everywhere.memory["optimizer"])
    assert in_node.time["dp communication"] < everywhere.time["dp communication"]


def test_experts_that_tp_does_not_cut_are_spread_over_its_ranks_too():
    job = EXPERTS | {"tp": 2, "sequence_parallel": True}

    cut, whole = predicted(**job | {"ep": 4}), predicted(**job, expert_tp=1)

    assert states(whole) == pytest.approx(states(cut))


def test_an_nvlink_domain_carries_experts_that_would_otherwise_cross_the_network():
    job = EXPERTS | {"gpu": "gb200", "gpus": 64, "ep": 64}

    rack, nodes = predicted(**job), predicted(**job, nvlink_domain=4)

    assert 3 * rack.time["ep communication"] < nodes.time["ep communication"]


def test_either_kind_of_context_parallelism_costs_little_beside_long_attention():
    job = FSDP | {"seq_len": 2**18, "global_batch": 1, "cp": 8, "attention_kernel": "fa2"}

    ring, ulysses = (predicted(**job, cp_mode=mode).time for mode in ("ring", "ulysses"))

    assert ring["attention"] == pytest.approx(ulysses["attention"])
    assert max(ring["cp communication"], ulysses["cp communication"]) < 0.05 * ring["attention"]


def test_a_prediction_layer_adds_a_block_and_a_second_output_layer():
    one, two = predicted(**MEGATRON), predicted(**MEGATRON, mtp_layers=1)

    assert two.time["output layer"] == pytest.approx(2 * one.time["output layer"])
    assert two.time["matmuls"] == pytest.approx(33 / 32 * one.time["matmuls"])
    assert two.memory["logits"] > one.memory["logits"]


@pytest.mark.parametrize(("model", "pp"), [("llama-3-8b", 8), ("deepseek-v3", 16), ("gpt2", 4)])
def test_balanced_stages_spare_the_one_with_the_output_layer(model, pp):
    job, _ = plan(model=model, gpus=pp, seq_len=1024)

    layers = balanced_stage_layers(job, pp)

    assert (len(layers), sum(layers)) == (pp, job.architecture.layers)
    assert 1 <= layers[-1] < max(layers)


def test_balanced_stages_are_faster_where_the_output_layer_outweighs_several_blocks():
    job = {"model": "llama-3.2-1b", "gpus": 4, "pp": 4, "framework": "megatron", "micro_batch": 4}

    balanced = predicted(**job, stage_layers=balanced_stage_layers(plan(**job)[0], 4))

    assert balanced.step_seconds < 0.9 * predicted(**job).step_seconds


def test_the_memory_range_holds_the_peak_and_is_wider_for_an_unknown_framework():
    job = MEGATRON | {"fused_loss": "cross_entropy", "model": "llama-2-7b", "seq_len": 4096}
    known, unknown = predicted(**job), predicted(**job | {"framework": "other"})

    (low, high), (lower, higher) = known.peak_memory_gib_range, unknown.peak_memory_gib_range

    assert low < known.peak_memory_gib < high
    assert higher - lower > 1.5 * (high - low)


def test_a_layout_is_tight_where_its_range_passes_the_gpus_memory():
    peak = predicted(**MEGATRON).peak_memory_gib
    limits = [peak * share for share in (0.99, 1.02, 1.05, 1.1, 1.3)]

    found = [predicted(**MEGATRON, memory_limit=limit) for limit in limits]

    passes = [e.peak_memory_gib_range[1] > limit for e, limit in zip(found, limits, strict=True)]
    assert [each.tight for each in found] == passes
    assert (passes[0], passes[-1]) == (True, False)


def test_qlora_on_experts_warns_that_transformers_leaves_them_wide():
    prediction = predicted(**QLORA, model="mixtral-8x7b", gpus=1)

    assert any("experts" in sentence for sentence in prediction.unvalidated)


def test_lora_targets_that_only_some_models_have_read_back_and_others_are_refused():
    job, _ = plan(model="deepseek-v3", gpus=8, lora_rank=8)

    again, _ = plan(model="deepseek-v3", gpus=8, lora_rank=8, lora_targets=list(job.lora_targets))

    assert again.lora_targets == job.lora_targets
    with pytest.raises(autotune.InvalidInput, match="lora_targets"):
        plan(model="llama-2-7b", gpus=8, lora_rank=8, lora_targets="kv_down")


def test_only_frameworks_that_run_peft_hold_its_merged_copy_of_adapted_experts():
    def gib(release, **layout):
        job = {"model": "qwen3-30b-a3b", "gpus": 8, "gpu": "h100", "lora_rank": 8}
        job |= {"lora_targets": "gate,up,down", "transformers_release": release}
        return autotune.estimate(**job, **layout)["tensor_memory_gib"]

    assert gib(5, framework="torch", zero=3) > gib(4, framework="torch", zero=3) + 40
    assert gib(5, framework="megatron") == pytest.approx(gib(4, framework="megatron"), rel=0.1)
