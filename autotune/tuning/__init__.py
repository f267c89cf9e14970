"""Private: the search loop, samplers, pruning and study storage. Knows no GPUs or models."""
