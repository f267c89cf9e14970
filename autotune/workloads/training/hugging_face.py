"""The real transformers model, from its config and with random weights, under real peft adapters.

Only classes that ship in transformers are built, so no remote code can run.
"""

from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    BitsAndBytesConfig,
)

from autotune.frameworks import transformers_model
from autotune.frameworks.software import shard_groups
from autotune.frameworks.transformers.export import fsdp_recomputes
from autotune.frameworks.transformers_model import (
    architecture,
    attention_implementation,
    lora_settings,
    quantization_settings,
    task_type,
)
from autotune.specs.settings.training import Job, Layout
from autotune.workloads.training import replicas
from autotune.workloads.training.grid import Grid
from autotune.workloads.training.update import StepResult, Trained, Updater
from autotune.workloads.training.weights import random_values

# The stored weights are not read, so their quantisation and type do not apply.
_DROPPED = ("model_type", "auto_map", "quantization_config", "dtype", "torch_dtype")


def preload(job: Job) -> None:
    _auto_class(job)._model_mapping[CONFIG_MAPPING[architecture(job)]]  # imports the model's module
    if job.lora_rank:
        import_module("peft")


def _auto_class(job: Job) -> Any:
    if job.architecture.tower_parameters:
        return AutoModelForImageTextToText
    by_task = {"CAUSAL_LM": AutoModelForCausalLM, "SEQ_2_SEQ_LM": AutoModelForSeq2SeqLM}
    return by_task.get(task_type(job) or "", AutoModelForMaskedLM)


def model_config(job: Job, config_json: Mapping[str, Any] | None) -> Any:
    values = config_json or _config_of_shape(job)
    kept = {key: value for key, value in values.items() if key not in _DROPPED}
    config = AutoConfig.for_model(architecture(job), **kept)
    config.get_text_config().use_cache = False
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0
    return config


def _config_of_shape(job: Job) -> dict[str, Any]:
    shape = job.shape
    values: dict[str, Any] = {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "vocab_size": shape.vocab,
        "tie_word_embeddings": shape.tied_embeddings,
        "max_position_embeddings": max(job.seq_len, shape.learned_positions),
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    if not shape.gated:
        no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        return values | no_dropout | {"n_inner": shape.ffn_hidden}
    values |= {"num_key_value_heads": shape.kv_heads, "head_dim": shape.head_dim}
    values["intermediate_size"] = shape.ffn_hidden
    if shape.is_moe:
        values["num_experts" if shape.qk_norm else "num_local_experts"] = shape.experts
        values["num_experts_per_tok"] = shape.experts_per_token
        values["moe_intermediate_size"] = shape.ffn_hidden
    return values


def empty_model(job: Job, layout: Layout, config: Any) -> nn.Module:
    """With real buffers, and parameters on the meta device."""
    with init_empty_weights():
        model = plain_model(job, layout, config)
    model.tie_weights()
    if job.weight_bits < 16:
        _swap_in_quantised_layers(model, job)
    return with_adapters(model, job)


def plain_model(job: Job, layout: Layout, config: Any) -> nn.Module:
    # prepare_model_for_kbit_training leaves all but the quantised layers in fp32.
    upcast = transformers_model.upcasts_for_kbit(job, layout) and layout.framework == "torch"
    model = _auto_class(job).from_config(
        config,
        dtype=torch.float32
        if upcast
        else getattr(torch, transformers_model.weight_dtype(job, layout)),
        attn_implementation=attention_implementation(job, layout),
        trust_remote_code=False,
    )
    if layout.recompute == "full" and not _fsdp_recomputes(job, layout):
        partly = transformers_model.checkpointing(job, layout)
        # transformers 5.23 renamed it, and warns of the old name.
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False}, **partly)
    if (liger := transformers_model.liger_kernels(job, layout)) and not job.on_cpu:
        from transformers.integrations.liger import apply_liger_kernel

        apply_liger_kernel(model, liger)
    return model.train()


def _fsdp_recomputes(job: Job, layout: Layout) -> bool:
    """Under FSDP the Trainer leaves recomputation to wrappers inside each unit."""
    return layout.framework == "torch" and fsdp_recomputes(job, layout)


def with_adapters(model: nn.Module, job: Job) -> nn.Module:
    if not job.lora_rank:
        return model
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(**lora_settings(job)))


def _swap_in_quantised_layers(model: Any, job: Job) -> None:
    from transformers.integrations.bitsandbytes import replace_with_bnb_linear

    head = model.get_output_embeddings()
    kept = [name for name, module in model.named_modules() if module is head]
    replace_with_bnb_linear(model, kept, BitsAndBytesConfig(**quantization_settings(job)))
    setattr(model, f"is_loaded_in_{job.weight_bits}bit", True)  # peft picks its layers by this


def initial_values(name: str, size: torch.Size, grid: Grid) -> Tensor:
    name = name.removeprefix("base_model.model.").replace(".base_layer", "")  # peft's additions
    values = random_values(name, size, grid.device, grid.seed)
    if "lora_B" in name:
        return values.zero_()
    return values.add_(1) if len(size) == 1 and name.endswith("weight") else values


def fill(module: nn.Module, prefix: str, grid: Grid, device: torch.device) -> None:
    """Gives values to the parameters that have none yet, on `device`."""
    for path, owner in module.named_modules(prefix=prefix):
        for key, empty in list(owner.named_parameters(recurse=False)):
            if not empty.is_meta:
                continue
            values = initial_values(f"{path}.{key}", empty.shape, grid)
            if type(empty) is nn.Parameter:
                filled = nn.Parameter(values.to(device, empty.dtype), empty.requires_grad)
                torch.utils.swap_tensors(empty, filled)  # in place, so that ties hold
            else:  # bitsandbytes quantises on the way from the host to the device
                empty_like = type(empty)(values.to("cpu", grid.dtype), False, **vars(empty))
                setattr(owner, key, empty_like.to(device))
        for key, buffer in owner.named_buffers(recurse=False):
            setattr(owner, key, buffer.to(device))


def loss_of(model: Callable[..., Any], inputs: Tensor, targets: Tensor) -> Tensor:
    """transformers shifts the labels itself."""
    return model(input_ids=inputs, labels=inputs).loss


def _ulysses_loss(grid: Grid, model: Callable[..., Any], inputs: Tensor, targets: Tensor) -> Tensor:
    """DeepSpeed sums the context ranks' gradients, so each takes its share of the mean."""
    positions, predicted = grid.positions.expand_as(inputs), grid.job.seq_len - 1
    labels = targets.masked_fill(positions == predicted, -100)
    share = model(
        input_ids=inputs,
        position_ids=positions,
        labels=labels,
        shift_labels=labels,
        num_items_in_batch=len(inputs) * predicted,
    ).loss
    return share + (grid.cp.size - 1) * share.detach()  # the ranks' losses are reported as a mean


class TransformersTrainer:
    """DDP or FSDP2, set up as the Trainer does with the exported arguments."""

    def __init__(self, grid: Grid, config: Any) -> None:
        self.grid, job, layout = grid, grid.job, grid.layout
        model = empty_model(job, layout, config)
        if layout.zero:
            self._shard_layers(model)
        fill(model, "", grid, grid.device)
        if layout.zero:
            replicas.shard(model, grid, grid.replicas, is_root=True, reduce_dtype=grid.dtype)
        copies = shard_groups(layout) if layout.zero else grid.replicas.size
        trained = [Trained(p, copies) for p in model.parameters() if p.requires_grad]
        self.updater = Updater(grid, trained)
        wrapped = model if layout.zero else replicas.replicate(model, grid, bucket_views=False)
        if layout.compile:
            model.compile()
        self.passes = replicas.Accumulation(wrapped, grid, self._loss)

    def step(self) -> StepResult:
        return self.updater.step(self.passes(self.updater.loss_scale))

    def _shard_layers(self, model: Any) -> None:
        grid = self.grid
        own_table = None if grid.shape.tied_embeddings else model.get_input_embeddings()
        for name, unit in list(model.named_modules()):
            is_layer = type(unit).__name__ in model._no_split_modules
            if is_layer or unit is own_table:
                fill(unit, name, grid, grid.device)
                if is_layer and _fsdp_recomputes(grid.job, grid.layout):
                    unit = checkpoint_wrapper(unit, preserve_rng_state=False)
                    model.set_submodule(name, unit)
                replicas.shard(unit, grid, grid.replicas, reduce_dtype=grid.dtype)

    def _loss(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        grid = self.grid
        with torch.autocast(grid.device.type, grid.dtype, enabled=grid.dtype != torch.float32):
            return loss_of(model, inputs, targets)


def deepspeed_trainer(grid: Grid, settings: dict[str, Any], config: Any) -> Any:
    import deepspeed
    from transformers.integrations import HfDeepSpeedConfig

    from autotune.workloads.training.deepspeed_engine import DeepSpeedTrainer

    job, layout = grid.job, grid.layout
    if layout.zero == 3 and job.weight_bits == 16:
        # While this lives, transformers builds under zero.Init.
        announcement = HfDeepSpeedConfig(settings)
        model = with_adapters(plain_model(job, layout, config), job)
        del announcement
        for name, parameter in model.named_parameters():
            with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0), torch.no_grad():
                parameter.copy_(initial_values(name, parameter.shape, grid))
    else:
        model = empty_model(job, layout, config)
        # AutoTP cuts up a whole model, which only the host has room for.
        fill(model, "", grid, torch.device("cpu") if layout.tp > 1 else grid.device)
    if layout.cp == 1:
        return DeepSpeedTrainer(grid, settings, model, loss_of)
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    mpu = UlyssesSPAttentionHF.register_with_transformers(
        model,
        core_attn_implementation=attention_implementation(job, layout),
        sequence_parallel_size=layout.cp,
        micro_batch_size=layout.micro_batch,
        seq_length=job.seq_len,
        seq_length_is_variable=False,
    )
    return DeepSpeedTrainer(grid, settings, model, partial(_ulysses_loss, grid), mpu)
