"""PyTorch's own DDP, FSDP and tensor parallelism."""
