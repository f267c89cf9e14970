"""The parts of the built-in training workload, which `autotune.workloads.train` runs."""
