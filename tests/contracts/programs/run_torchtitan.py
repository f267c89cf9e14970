"""Gives recipes to torchtitan's checks, builds their models without memory, and trains on one rank.

Reads a JSON list of {recipe, tokenizer, samples} from the first argument, and writes what
torchtitan made of each to the second. A recipe that comes with a tokenizer is trained.
"""

import json
import os
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # compiling would take minutes

import torch
import torch.distributed.pipelining
import torch.nn.functional as F
from stand_ins import stand_in_for

STEPS = 3

stand_in_for("triton", "wandb", "renderers", "attn_gym", "torchvision")
for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):  # from torch 2.15
    vars(torch.distributed.pipelining).setdefault(name, type(name, (), {}))

from torchtitan.tools import utils  # noqa: E402

GPU = SimpleNamespace(total_memory=2**36)
utils.device_type = "cpu"
utils.device_module = mock.Mock(
    **{"get_device_name.return_value": "A100", "get_device_properties.return_value": GPU},
    **{"device_count.return_value": 1, "current_device.return_value": 0},
    **{"memory_stats.return_value": {}},
)

from torchtitan.components.data.text_datasets import DATASETS  # noqa: E402
from torchtitan.config.transform import quantization  # noqa: E402
from torchtitan.distributed import fsdp  # noqa: E402
from torchtitan.models.common.attention import attention  # noqa: E402


def causal_attention(q, k, v, *args, scale=None, **more):
    """Stands in for FlashAttention, on [tokens, heads, width]."""
    heads_first = (each.transpose(0, 1)[None] for each in (q, k, v))
    mixed = F.scaled_dot_product_attention(
        *heads_first, is_causal=True, scale=scale, enable_gqa=True
    )
    return mixed[0].transpose(0, 1)


def checked(config):
    config.__post_init__()
    split, training = config.parallelism, config.training
    tokens = training.num_tokens_per_microbatch_per_dp_rank
    return {
        "dp": split.data_parallel_replicate_degree * split.data_parallel_shard_degree,
        "tp": split.tensor_parallel_degree,
        "pp": split.pipeline_parallel_degree,
        "cp": split.context_parallel_degree,
        "ep": split.expert_parallel_degree,
        "micro_batch": tokens / training.max_context_length,
        "layers": len(config.model.layers),
    }


def trained(config, case):
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    own = DATASETS["c4_test"]
    source = replace(own.source, load_dataset_kwargs={"data_files": case["samples"]})
    config.dataloader.dataset = replace(
        config.dataloader.dataset, dataset=replace(own, source=source)
    )
    config.hf_assets_path, config.training.steps = case["tokenizer"], STEPS
    config.metrics.enable_tensorboard = False
    trainer, losses = config.build(), []
    step = trainer.train_step

    def train_step(*args, **more):
        step(*args, **more)
        losses.append(float(trainer.engine.loss))

    trainer.train_step = train_step
    trainer.train()
    (model,) = trainer.engine.model_parts
    return {
        "losses": losses,
        "accumulation": trainer.gradient_accumulation_steps,
        "tokens": trainer.engine.ntokens_seen // STEPS,
        "parameters": sum(each.numel() for each in model.parameters()),
        "weights": sorted({str(each.dtype) for each in model.parameters()}),
    }


def result_of(case):
    try:
        names = {}
        exec(case["recipe"], names)
        config = names["tuned"]()
        return trained(config, case) if "tokenizer" in case else checked(config)
    except Exception:
        return {"error": traceback.format_exc(limit=-4)}


attention._varlen_attn = causal_attention
torch.distributed.set_timeout = lambda *args: None  # these two are from torch 2.15 too
policy = fsdp.MixedPrecisionPolicy
fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn=None, **more: policy(**more)
with mock.patch.object(quantization, "has_cuda_capability"):
    results = [result_of(case) for case in json.loads(Path(sys.argv[1]).read_text())]
Path(sys.argv[2]).write_text(json.dumps(results))
