"""Private: the public functions, and what each command does short of printing.

`import autotune` loads the public functions, so they import their job only when they are called.
That keeps Optuna out of `autotune --help` and out of each rank of a trial.
"""
