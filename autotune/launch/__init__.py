"""Private: what an export is, and the Slurm script that launches one."""
