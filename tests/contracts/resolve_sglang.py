"""Runs in SGLang's environment: resolves and checks `sglang serve` lines, on no GPU.

python resolve_sglang.py LINES.json RESOLVED.json
"""

import json
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

import torch
from transformers.utils import import_utils


class StandIns(MetaPathFinder, Loader):
    """Stands in for the libraries that need a GPU's build of torch."""

    def find_spec(self, name, path, target=None):
        needed = name.partition(".")[0] in ("torchvision", "sgl_kernel", "flashinfer", "tvm_ffi")
        return ModuleSpec(name, self, is_package=True) if needed else None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec, Object=object)

    def exec_module(self, module):
        pass


assert not import_utils.is_torchvision_available()  # transformers remembers the answer
sys.meta_path.append(StandIns())
GPU = {}
torch.cuda.get_device_capability = lambda device=None: (9, 0)
import sglang.srt.utils.common as common  # noqa: E402

common.get_device_memory_capacity = lambda device=None: GPU["gib"] * 1024
from sglang.srt.arg_groups import memory_hook  # noqa: E402
from sglang.srt.arg_groups.overrides import model_config_of  # noqa: E402
from sglang.srt.model_executor import cuda_graph_config  # noqa: E402
from sglang.srt.runtime_context import override_platform  # noqa: E402
from sglang.srt.server_args import prepare_server_args  # noqa: E402

memory_hook.get_device_memory_capacity = common.get_device_memory_capacity
cuda_graph_config.default_prefill_backend = lambda: (
    cuda_graph_config.Backend.BREAKABLE
)  # as on CUDA


def resolved(argv, gpu):
    GPU.update(gpu)
    arguments = prepare_server_args([*argv, "--device", "cuda"])
    with override_platform(is_cuda=True):
        arguments.resolve_once()
        arguments.check_server_args()
    found, model = arguments.resolved_dict(), model_config_of(arguments)
    return {
        "tp": found["tp_size"],
        "pp": found["pp_size"],
        "dp": found["dp_size"],
        "ep": found["ep_size"],
        "attention_dp": found["attn_dp_size"],
        "nodes": found["nnodes"],
        "batch": found["max_running_requests"],
        "tokens": found["chunked_prefill_size"],
        "async": not found["disable_overlap_schedule"],
        "length": model.context_len,
        "dtype": str(model.dtype),
        "quantization": model.quantization,
        "cache": found["kv_cache_dtype"],
        "share": found["mem_fraction_static"],
    }


if __name__ == "__main__":
    lines = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps([resolved(**line) for line in lines]))
