"""One spelling for each thing that torch has renamed since 2.9, the oldest that we run on."""

from inspect import signature

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
grouped_mm = getattr(F, "grouped_mm", torch._grouped_mm)

_RENAMED = "forward_sync_buffers" in signature(DistributedDataParallel).parameters
WITHOUT_BUFFER_SYNC = {"forward_sync_buffers" if _RENAMED else "broadcast_buffers": False}
