"""Checks that change a process for good, run as one-rank workloads. Each takes a config."""

import os
import tempfile
import weakref
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autotune.frameworks.deepspeed import export as exporter
from autotune.jobs.training.config import read_config
from autotune.jobs.training.export import export_for
from autotune.workloads import train
from autotune.workloads.training import update
from autotune.workloads.training.grid import Grid
from autotune.workloads.training.layers import TokenTable
from autotune.workloads.training.model import Block, build_stage
from autotune.workloads.training.weights import replica_batch

CPU = torch.device("cpu")


def preload(spec):
    as_small = {"device": "cpu", "framework": "deepspeed", "model_type": "llama"}
    train.preload({"config": spec["config"] | as_small})


def run(spec, emit):
    emit(globals()[spec["name"]](spec["config"]))


def _pretend_to_be_first_of(ranks):
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)


def _tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, vocab_size=64, **sizes))


def deepspeed_engine(config):
    """What the real engine makes of an export for GPUs."""
    import deepspeed

    class CpuAdam(torch.optim.AdamW):  # the real one takes minutes to compile
        def __init__(self, parameters, adamw_mode, fp32_optimizer_states, **options):
            super().__init__(parameters, **options)

    deepspeed.ops.adam.DeepSpeedCPUAdam = CpuAdam
    deepspeed.runtime.zero.utils.ZERO_SUPPORTED_OPTIMIZERS.append(CpuAdam)
    _pretend_to_be_first_of(config["gpus"])
    deepspeed.init_distributed()
    model = _tiny_llama()
    if config["pp"] > 1:
        layers = [torch.nn.Linear(4, 4) for _ in range(config["pp"])]
        model = deepspeed.PipelineModule(layers, config["pp"], loss_fn=torch.nn.MSELoss())
    engine = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=export_for(config).content
    )[0]
    offloads = [engine.zero_offload_optimizer(), engine.zero_offload_param()]
    return {
        "dp": engine.dp_world_size,
        "tp": max(1, engine.autotp_size()),
        "micro_batch": engine.train_micro_batch_size_per_gpu(),
        "accumulation": engine.gradient_accumulation_steps(),
        "zero": engine.zero_optimization_stage(),
        "offload": ("none", "optimizer", "full")[sum(each is not None for each in offloads)],
        "precision": "bf16" if engine.bfloat16_enabled() else "fp32",
    }


def after_a_killed_build(config):
    from deepspeed.ops.op_builder import CPUAdamBuilder

    from autotune.workloads.training import deepspeed_engine

    found = []

    def die_while_building(self, verbose):
        lock = Path(os.environ["TORCH_EXTENSIONS_DIR"], "cpu_adam", "lock")
        found.append(lock.exists())  # torch would wait on it for ever
        lock.parent.mkdir(exist_ok=True)
        lock.touch()

    CPUAdamBuilder.load = die_while_building
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        for _ in range(2):
            deepspeed_engine.start(Grid(*read_config(config), CPU))
    return {"locks_found": found}


def trainer_on_deepspeed(config):
    """The real Trainer, with the export for one GPU. It cannot start DeepSpeed on more CPUs."""
    from transformers import Trainer, TrainingArguments

    exported = export_for(config, "transformers").content
    arguments = TrainingArguments(**exported, max_steps=3, learning_rate=0.01, logging_steps=1)
    dataset = [{"input_ids": list(range(8)), "labels": list(range(8))}] * config["global_batch"]
    trainer = Trainer(model=_tiny_llama(), args=arguments, train_dataset=dataset)
    trainer.train()
    engine = trainer.model_wrapped
    return {
        "losses": [entry["loss"] for entry in trainer.state.log_history[:3]],
        "zero": engine.zero_optimization_stage(),
        "global_batch": engine.train_batch_size(),
    }


class _PeakBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakValueDictionary(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in self.live:
                    self.live[id(storage)] = storage
                    # Asked each time, since FSDP frees a storage by resizing it.
                    self.peak = max(self.peak, sum(each.nbytes() for each in self.live.values()))
        return result


def peak_while_building(config):
    exporter.BUCKET_ELEMENTS = 1000  # a bucket would otherwise be as large as so small a model
    _pretend_to_be_first_of(config["gpus"])
    grid = Grid(*read_config(config), CPU)
    with _PeakBytes() as memory:
        train.build_trainer(grid, {"config": config})
    return {"share_of_model": memory.peak / (4 * grid.job.architecture.parameters)}


def peak_while_training(config):
    _pretend_to_be_first_of(config["gpus"])
    with _PeakBytes() as memory:
        trainer = train.build_trainer(Grid(*read_config(config), CPU), {"config": config})
        trainer.step()
        trainer.step()
    return {"bytes": memory.peak}


def with_too_large_a_loss_scale(config):
    update.FIRST_LOSS_SCALE = 2.0**24
    events = []
    train.run({"config": config, "warmup": 1, "steps": 2}, events.append)
    return {"events": events}


def against_transformers(config):
    """Our logits, beside those of transformers' model of the same shape with our weights."""
    from autotune.workloads.training import hugging_face

    job, layout = read_config(config)
    grid = Grid(job, layout, CPU)
    ours = build_stage(grid, range(job.shape.layers))
    their_config = hugging_face.model_config(job, None)
    their_config.rms_norm_eps = 1e-5
    if job.shape.is_moe:
        their_config.rope_parameters["rope_theta"] = 10_000.0
        their_config.sliding_window = job.shape.sliding_window or None
    theirs = hugging_face.plain_model(job, layout, their_config)
    with torch.no_grad():
        for parameter in ours.parameters():
            parameter.mul_(10 if parameter.dim() == 2 else 1)  # so that attention is not uniform
        theirs.load_state_dict((_as_llama if job.shape.gated else _as_gpt2)(ours, job.shape))
        tokens = replica_batch(grid)[0]
        expected = theirs(tokens).logits
        return {
            "error": ((ours(tokens) - expected).abs().max() / expected.std()).item(),
            "parameters": sum(parameter.numel() for parameter in ours.parameters()),
        }


def _qkv(rows, shape):
    queries = shape.heads // shape.kv_heads
    groups = rows.unflatten(0, (shape.kv_heads, queries + 2, shape.head_dim))
    return [part.flatten(0, 2) for part in groups.split([queries, 1, 1], 1)]


def _blocks(model):
    return enumerate(layer for layer in model if isinstance(layer, Block))


def _as_llama(model, shape):
    first, last = (layer for layer in model if isinstance(layer, TokenTable))
    state = {"model.embed_tokens.weight": first.weight, "lm_head.weight": last.weight}
    state["model.norm.weight"] = model[-2].scale
    for number, block in _blocks(model):
        attention, mlp = block.attention, block.mlp
        own = dict(zip("qkv", _qkv(attention.qkv.weight, shape), strict=True))
        own = {f"self_attn.{name}_proj.weight": weight for name, weight in own.items()}
        own["self_attn.o_proj.weight"] = attention.out.weight
        own["input_layernorm.weight"] = block.attention_norm.scale
        own["post_attention_layernorm.weight"] = block.mlp_norm.scale
        if shape.qk_norm:
            own["self_attn.q_norm.weight"] = attention.q_norm.scale
            own["self_attn.k_norm.weight"] = attention.k_norm.scale
        if shape.is_moe:
            own["mlp.gate.weight"] = mlp.weight
            own["mlp.experts.gate_up_proj"] = mlp.experts.up.weight.unflatten(
                0, (shape.experts, -1)
            )
            own["mlp.experts.down_proj"] = mlp.experts.down.weight.unflatten(0, (shape.experts, -1))
        else:
            own["mlp.gate_proj.weight"], own["mlp.up_proj.weight"] = mlp.up.weight.chunk(2)
            own["mlp.down_proj.weight"] = mlp.down.weight
        state |= {f"model.layers.{number}.{name}": weight for name, weight in own.items()}
    return state


def _as_gpt2(model, shape):
    state = {"wte.weight": model[0].weight, "wpe.weight": model[1].weight}
    norms = {"ln_f": model[-2]}
    for number, block in _blocks(model):
        norms |= {f"h.{number}.ln_1": block.attention_norm, f"h.{number}.ln_2": block.mlp_norm}
        fused = block.attention.qkv
        state[f"h.{number}.attn.c_attn.weight"] = torch.cat(_qkv(fused.weight, shape)).T
        state[f"h.{number}.attn.c_attn.bias"] = torch.cat(_qkv(fused.bias, shape))
        linears = {"attn.c_proj": block.attention.out, "mlp.c_fc": block.mlp.up}
        for name, linear in (linears | {"mlp.c_proj": block.mlp.down}).items():
            state[f"h.{number}.{name}.weight"] = linear.weight.T
            state[f"h.{number}.{name}.bias"] = linear.bias
    for name, norm in norms.items():
        state |= {f"{name}.weight": norm.scale, f"{name}.bias": norm.bias}
    state = {f"transformer.{name}": weight for name, weight in state.items()}
    return state | {"lm_head.weight": model[0].weight}
