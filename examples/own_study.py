"""Tune a layout together with a setting of your own, in your own Optuna study."""

import optuna

import autotune

JOB = {"model": "llama-3-8b", "gpus": 8, "gpu": "h100", "global_batch": 64, "pp": 1}


def objective(trial):
    config = autotune.suggest(trial, **JOB)  # always valid, and predicted to fit
    steps_between_saves = trial.suggest_int("steps_between_saves", 50, 2000, log=True)
    # Launch autotune.export(config) here and time it. This example only predicts.
    step = config["evidence"]["figures"]["step_seconds"]
    saving, lost_to_a_daily_failure = 30 / steps_between_saves, steps_between_saves * step / 2
    return (step + saving) * (1 + lost_to_a_daily_failure / 86400)


optuna.logging.set_verbosity(optuna.logging.WARNING)
study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
study.optimize(objective, n_trials=40)
print(f"{study.best_value:.2f} s a step predicted, with {study.best_params}")
