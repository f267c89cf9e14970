"""What `search` and `inference` share: whether to go on from predicting to measuring."""

from collections.abc import Callable

from autotune.api.running import Config, Predictions, RunOptions, store_predicted
from autotune.errors import InvalidInput, NothingFits

_DEFAULT_TIMEOUT_SECONDS = 3600


def refuse_trials(obstacle: str | None) -> None:
    """For trials that the user asked for. Those that we would run unasked are only skipped."""
    if obstacle:
        raise InvalidInput(
            f"Cannot run trials: {obstacle}. --trials 0 only predicts, --launcher slurm runs them "
            "on a cluster, and --device cpu on CPU ranks."
        )


def answer_by_prediction(
    predictions: Predictions,
    why_none: Callable[[], str],
    options: RunOptions,
    obstacle: str | None = None,
) -> Config:
    if predictions.config is None:
        raise NothingFits(why_none())
    if obstacle:
        predictions.config["evidence"]["warnings"].append(f"Nothing was measured: {obstacle}.")
    return store_predicted(predictions, options)


def with_budget(options: RunOptions, *, trials: int) -> RunOptions:
    # A queue's delays are not ours to bound, nor a number of trials that was asked for.
    bounded = not options.trials and options.launcher == "local"
    timeout = _DEFAULT_TIMEOUT_SECONDS if bounded else None
    return options.with_defaults(trials=trials, timeout=timeout)
