"""Peak bytes of a real torch model, counted storage by storage with none of our formulas."""

import weakref
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autotune.workloads.train import build_trainer
from autotune.workloads.training.grid import Grid


class LiveBytes(TorchDispatchMode):
    """Sizes are read again at every operator, because FSDP frees a storage by resizing it."""

    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakValueDictionary()
        self.peak = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # so that the operators on its local shard come here instead
        result = operator(*args, **(kwargs or {}))
        known = len(self.storages)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                storage = tensor.untyped_storage()
                self.storages[id(storage)] = storage
        if len(self.storages) > known:
            self.note(sum(storage.nbytes() for storage in self.storages.values()), operator)
        return result

    def note(self, live, operator):
        self.peak = max(self.peak, live)


@contextmanager
def fake_group(ranks):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    real_mesh = unset_fake_temporarily()(DeviceMesh.from_group)  # a mesh reads its own ranks
    try:
        with patch.object(DeviceMesh, "from_group", real_mesh):
            yield
    finally:
        dist.destroy_process_group()


def peak_gib(job, layout, *, fake_tensors, hf_config=None, counter=LiveBytes):
    """Of rank 0 in its second step: the first has no optimizer state at its peak."""
    with fake_group(job.cluster.gpus):
        grid = Grid(job, layout, torch.device("cpu"), 0)
        tensors = FakeTensorMode(allow_non_fake_inputs=True) if fake_tensors else nullcontext()
        with tensors, counter() as live:
            trainer = build_trainer(grid, {"hf_config": hf_config})
            trainer.updater._norm = lambda gradients: 1.0  # fake gradients have no values
            trainer.step()
            live.peak = 0
            trainer.step()
    return live.peak / 2**30
