"""Trials as Slurm jobs, or as steps of the allocation that the tuner runs in."""
