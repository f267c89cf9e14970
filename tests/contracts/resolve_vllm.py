"""Runs in vLLM's environment: resolves `vllm serve` lines into its whole config, on no GPU.

python resolve_vllm.py LINES.json RESOLVED.json
"""

import json
import os
import sys
from pathlib import Path

os.environ["VLLM_TARGET_DEVICE"] = "cpu"
import vllm.platforms
from vllm.platforms.interface import Platform, PlatformEnum


class AnyGpu(Platform):
    """Answers the queries about a device. Unlike the CPU's platform, it overrules no setting."""

    _enum, device_name, device_type, dispatch_key = PlatformEnum.OOT, "cpu", "cpu", "CPU"
    gpu = None

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return int(cls.gpu["gib"] * 2**30)

    @classmethod
    def get_device_name(cls, device_id=0):
        return cls.gpu["name"]


vllm.platforms.current_platform = AnyGpu()

from vllm.engine.arg_utils import AsyncEngineArgs  # noqa: E402
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args  # noqa: E402
from vllm.usage.usage_lib import UsageContext  # noqa: E402
from vllm.utils.argparse_utils import FlexibleArgumentParser  # noqa: E402

parser = FlexibleArgumentParser()
make_arg_parser(parser.add_subparsers(dest="subparser").add_parser("serve"))


def resolved(argv, gpu):
    AnyGpu.gpu = gpu
    arguments = parser.parse_args(["serve", *argv])
    arguments.model = arguments.model_tag
    validate_parsed_serve_args(arguments)
    engine = AsyncEngineArgs.from_cli_args(arguments)
    config = engine.create_engine_config(UsageContext.OPENAI_API_SERVER)
    model, parallel, scheduler = (
        config.model_config,
        config.parallel_config,
        config.scheduler_config,
    )
    return {
        "tp": parallel.tensor_parallel_size,
        "pp": parallel.pipeline_parallel_size,
        "dp": parallel.data_parallel_size,
        "ep": parallel.enable_expert_parallel,
        "nodes": parallel.nnodes,
        "batch": scheduler.max_num_seqs,
        "tokens": scheduler.max_num_batched_tokens,
        "async": scheduler.async_scheduling,
        "length": model.max_model_len,
        "dtype": str(model.dtype),
        "quantization": model.quantization,
        "narrows_dense_layers": getattr(model.quantization_config, "linear", None) is not None,
        "cache": config.cache_config.cache_dtype,
        "share": config.cache_config.gpu_memory_utilization,
    }


if __name__ == "__main__":
    lines = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps([resolved(**line) for line in lines]))
