"""DPO, GRPO, real lengths and images, through the public functions.

tests/contracts/test_trl_post_training.py holds their memory and padding to TRL's own runs.
"""

import json
import random
from functools import partial

import pytest

import autotune
from autotune import InvalidInput
from autotune.frameworks import builtin
from autotune.specs.models.towers import tower_of
from tests.jobs.training.plans import plan

JOB = {"model": "llama-3.1-8b", "gpu": "a100-80gb", "gpus": 8, "seq_len": 1024, "global_batch": 64}
RUN = JOB | {"implementation": "transformers", "framework": "deepspeed", "zero": 3}
GRPO = {"task": "grpo", "max_completion_length": 768}
VISION = {"model": "qwen3-vl-8b", "seq_len": 2048}
WEIGHTS_GIB = 2 * 8.03e9 / 2**30
search = partial(autotune.search, **JOB)


def estimate(**settings):
    return autotune.estimate(**RUN | settings)


@pytest.fixture
def workload(tmp_path):
    """Samples of about 290 tokens, and one of 3,000."""
    draw = random.Random(0)
    rows = [
        (int(draw.lognormvariate(4.5, 0.6)), int(draw.lognormvariate(5, 0.6))) for _ in range(999)
    ]
    lines = [json.dumps({"input_tokens": a, "output_tokens": b}) for a, b in [*rows, (1000, 2000)]]
    (tmp_path / "lengths.jsonl").write_text("\n".join(lines))
    return tmp_path / "lengths.jsonl"


@pytest.mark.parametrize(
    ("settings", "gib"),
    [
        ({"zero": 2}, WEIGHTS_GIB),
        ({"zero": 3}, WEIGHTS_GIB / 8),
        ({"framework": "torch", "zero": 0}, 2 * WEIGHTS_GIB),
        ({"framework": "torch", "zero": 2}, 2 * WEIGHTS_GIB / 8),
        ({"zero": 2, "lora_rank": 8}, 0),
        ({"zero": 2, "lora_rank": 8, "reference": "copy"}, WEIGHTS_GIB),
        ({"zero": 2, "reference": "precomputed"}, 0),
    ],
)
def test_the_reference_is_held_as_each_tool_holds_it(settings, gib):
    memory = estimate(task="dpo", **settings)["memory"]

    assert memory.get("reference model", 0) == pytest.approx(gib, rel=0.01)


def test_a_dpo_step_is_that_of_twice_the_sequences_and_one_more_forward_pass():
    doubled = estimate(global_batch=128, micro_batch=4, fused_loss="chunked")["time"]
    scored = estimate(task="dpo", micro_batch=2)["time"]
    precomputed = estimate(task="dpo", micro_batch=2, reference="precomputed")["time"]

    assert scored["matmuls"] == precomputed["matmuls"] == pytest.approx(doubled["matmuls"])
    assert scored["scoring passes"] > scored["matmuls"] / 3
    assert "scoring passes" not in precomputed


def test_jobs_that_no_gpu_run_checks_get_a_wider_range():
    ranges = [estimate(task=task)["step_seconds_range"] for task in ("lm", "dpo", "grpo")]

    assert ranges[0][1] / ranges[0][0] < ranges[1][1] / ranges[1][0] < ranges[2][1] / ranges[2][0]


def test_vllm_keeps_its_share_during_training_unless_it_sleeps():
    busy = GRPO | {"micro_batch": 4, "gpu_memory_utilization": 0.3}
    awake, asleep = estimate(**busy), estimate(**busy, vllm_sleep=True)

    assert awake["tensor_memory_gib"] - asleep["tensor_memory_gib"] == pytest.approx(24, rel=0.01)
    assert asleep["time"]["generation"] > awake["time"]["generation"]


def test_a_share_that_cannot_hold_the_weights_does_not_fit_until_vllm_splits_them():
    small = GRPO | {"gpu_memory_utilization": 0.15}

    assert "leaves vLLM too little" in estimate(**small)["reason"]
    assert estimate(**small, vllm_tp=4)["fits"]


@pytest.mark.parametrize("generation", ["colocate", "server", "transformers"])
def test_the_micro_batch_does_not_change_generation_and_reuse_shares_it_out(generation):
    def seconds(**settings):
        return estimate(**GRPO, generation=generation, **settings)["time"]["generation"]

    assert seconds(micro_batch=1) == seconds(micro_batch=8)
    assert seconds(num_iterations=4) == pytest.approx(seconds() / 4, rel=0.2)


def test_the_policy_generates_as_fast_at_any_stage_of_deepspeed():
    stages = (estimate(**GRPO, generation="transformers", zero=zero) for zero in (1, 2, 3))

    first, *others = (each["time"]["generation"] for each in stages)

    assert others == pytest.approx([first, first], rel=0.02)


def test_a_grpo_search_chooses_vllms_share_and_exports_the_generation_batch_unchanged():
    config = search(**GRPO, generation_batch=256, framework="deepspeed", zero=3, offload="none")

    arguments = autotune.export(config)

    assert arguments["generation_batch_size"] == 256 and "steps_per_generation" not in arguments
    assert arguments["vllm_gpu_memory_utilization"] == config["gpu_memory_utilization"]
    assert arguments["vllm_tensor_parallel_size"] == config["vllm_tp"]
    assert (
        config["evidence"]["figures"]["step_seconds"]
        < estimate(**GRPO, generation_batch=256)["step_seconds"]
    )
    with pytest.raises(InvalidInput, match="does not carry the setting task"):
        autotune.export(config, "megatron")


def test_a_trial_of_grpo_times_whole_cycles():
    """Every fourth step generates, so the mean of six steps would be 3 or 5 and not 4."""
    script = "for n in 1 2 3 4; do for t in 13 1 1 1; do echo took $t {micro_batch}; done; done"
    job = {"model": "qwen3-0.6b", "gpu": "h100", "gpus": 1, "task": "grpo", "seq_len": 1024}
    job |= {"global_batch": 8, "generation_batch": 32, "micro_batch": 8}

    config = autotune.search(
        **job, command=["sh", "-c", script], metric_regex=r"took (\d+)", trials=1
    )

    assert config["evidence"]["figures"]["step_seconds"] == pytest.approx(4)
    assert config["gpu_memory_utilization"] == 0.3  # no placeholder could have changed it


def test_time_follows_the_samples_and_memory_the_longest_of_them(workload):
    real = estimate(seq_len=32768, workload=workload, recompute="full")
    longest = estimate(seq_len=3000, recompute="full")

    assert real["tensor_memory_gib"] == longest["tensor_memory_gib"]
    assert real["time"]["matmuls"] < longest["time"]["matmuls"] / 7
    assert real["tokens_per_second"] / real["samples_per_second"] == pytest.approx(290, rel=0.05)


def test_grpo_takes_its_limits_from_the_longest_prompt_and_completion_of_a_workload(workload):
    found = estimate(task="grpo", workload=workload, seq_len=None)

    assert (found["max_completion_length"], found["seq_len"]) == (2000, 3000)


def test_a_sample_of_plain_text_needs_no_output_tokens(tmp_path):
    (tmp_path / "text.csv").write_text("input_tokens,output_tokens\n300,0\n500,0\n")

    assert estimate(workload=tmp_path / "text.csv")["sample_lengths"] == [300, 500]


def test_a_log_with_token_counts_gives_the_lengths_unasked(tmp_path):
    end = {"step": 500, "num_input_tokens_seen": 500 * 64 * 300, "train_runtime": 1000.0}
    state = {"global_step": 500, "log_history": [end | {"train_samples_per_second": 32.0}]}
    (log := tmp_path / "trainer_state.json").write_text(json.dumps(state, indent=1))

    config = search(lora_rank=8, baseline="zero=0,micro_batch=2", baseline_log=log)

    assert config["sample_lengths"] == [300]


def test_lengths_seen_in_part_leave_the_memory_at_the_limit():
    assert estimate(sample_lengths=[100])["tensor_memory_gib"] == estimate()["tensor_memory_gib"]


def test_padding_makes_a_large_micro_batch_slower_unless_samples_are_grouped_or_joined(workload):
    job = {"workload": workload, "gpus": 1, "zero": 0, "lora_rank": 8, "recompute": "full"}

    def seconds(micro_batch, **settings):
        return estimate(**job, micro_batch=micro_batch, **settings)["step_seconds"]

    assert seconds(32) > seconds(8)
    assert seconds(32, padding_free=True) < seconds(32, group_by_length=True) < seconds(8)


def test_packed_attention_stays_within_documents_unless_its_kernel_needs_a_mask(workload):
    def attention(**settings):
        return estimate(seq_len=8192, **settings)["time"]["attention"]

    packed = {"workload": workload, "packing": True}
    assert attention(**packed) < attention() / 5
    assert attention(**packed, attention_kernel="sdpa") > attention()


def test_a_config_is_exported_without_its_workload_and_a_changed_one_is_another_job(workload):
    job = {"workload": workload, "group_by_length": True, "framework": "torch", "study": "s"}
    config = search(**job)

    workload.write_text('{"input_tokens": 5, "output_tokens": 5}')

    assert autotune.export(config)["train_sampling_strategy"] == "group_by_length"
    with pytest.raises(InvalidInput, match=r"sample_lengths|longest_sample"):
        search(**job)


def test_without_lengths_the_answer_says_that_the_limit_was_assumed():
    assert any("as long as the limit" in note for note in estimate(lora_rank=8)["assumptions"])


def test_images_cost_more_the_more_of_the_model_is_trained():
    def tower(parts):
        found = estimate(**VISION, image_tokens=1024, trained_parts=parts)
        return found["time"]["vision tower"], found["trained_parameters"]

    whole, frozen, projector = map(tower, ["tower,projector,language", "language", "projector"])

    assert 2.5 < whole[0] / frozen[0] < 3.6
    assert projector[1] < 0.2e9 < 8e9 < frozen[1] < whole[1]
    assert "vision tower" not in estimate(**VISION)["time"]


@pytest.mark.parametrize(("model", "patches"), [("gemma-3-27b", 16), ("qwen3-vl-8b", 4)])
def test_a_towers_patches_are_pooled_as_its_family_pools_them(model, patches):
    job, _ = plan(**RUN | {"model": model})

    assert tower_of(job.model.hf_config, job.architecture).patches_per_token == patches


@pytest.mark.parametrize(
    "settings",
    [
        {"task": "dpo"},
        {"sample_lengths": [100]},
        {"packing": True},
        VISION | {"image_tokens": 64},
        VISION | {"trained_parts": "projector"},
    ],
)
def test_built_in_trials_refuse_what_they_would_not_time(settings):
    assert "only your own command" in builtin.refusal(*plan(**RUN | settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "PPO"}, "measured through its own command"),
        ({"task": "verl"}, "measured through its own command"),
        ({"num_generations": 8}, "belongs to GRPO"),
        ({"vllm_tp": 2}, "belong to task grpo"),
        ({"task": "dpo", "packing": True}, "Leave packing out"),
        ({"task": "grpo", "num_generations": 6}, "does not divide"),
        ({"task": "grpo", "max_completion_length": 1024}, "a prompt and a completion"),
        ({"image_tokens": 64}, "a model with a vision tower"),
        (VISION | {"image_tokens": 4096}, "a part of a sample"),
    ],
)
def test_settings_that_make_no_job_are_refused_with_the_cause(settings, message):
    with pytest.raises(InvalidInput, match=message):
        estimate(**settings)
