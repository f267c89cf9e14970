"""`autotune.estimate`, and the same for every row of a table."""

from collections.abc import Callable, Mapping
from typing import Any, Unpack, cast

from autotune.api.signatures import Estimate, EstimateSettings
from autotune.specs.inputs.builder import names_builder
from autotune.specs.inputs.settings import declared
from autotune.specs.inputs.values import AnyPath, given, python_values, reject_unknown
from autotune.specs.models.gguf import is_gguf
from autotune.specs.models.gguf_types import is_gguf_type
from autotune.specs.settings import serving as serving_settings
from autotune.specs.settings import training as training_settings

_SURELY_SERVING = ("input_tokens", "output_tokens", "engine")
_SERVING_ONLY_KEYS = tuple(
    key
    for key in declared(serving_settings.Job, serving_settings.Layout, serving_settings.Synonyms)
    if key not in declared(training_settings.Job, training_settings.Layout)
)
_ALWAYS_DERIVED = ("dp", "accumulation")
_FOLLOWS_FROM = {
    "micro_batch": {"accumulation"},
    "stage_layers": {"pp"},
    "threads": {"offload"},
    "replicas": {"tp", "pp"},
    "concurrency": {"tp", "pp", "replicas", "max_batch"},
    "max_batch": {"concurrency"},
}


def estimate(
    model: AnyPath | Callable[[int], Any] | None = None,
    *,
    profile: AnyPath | None = None,
    **row: Unpack[EstimateSettings],
) -> Estimate:
    """Predicts the memory and speed of one layout, with a breakdown of each.

    A layout that is too big still gets its figures, with `fits` false. `dp` and `accumulation`
    are derived when they are left out, or when a config is edited in what they follow from.

    Args:
        model: A preset, a Hub name, or a config.json or its folder. Shape keys may stand in.
        profile: A file of constants from `autotune calibrate`.
        **row: The job and its layout: a config, or a row of a table of measured runs. One with
            `input_tokens` is a serving layout, and any other a training one.

    Raises:
        InvalidInput: A value is wrong, or the layout's arithmetic is impossible.
    """
    from autotune.costs.profile import profile_config
    from autotune.jobs.planning.budget import cost_figures, read_budget
    from autotune.jobs.serving import estimate as serving
    from autotune.jobs.training import estimate as training
    from autotune.jobs.training.request import in_our_words
    from autotune.specs.inputs.columns import IGNORED_KEYS
    from autotune.specs.inputs.settings import plain, stated
    from autotune.specs.settings.job import Profile

    values = _without_stale(given(python_values({"model": model, **row})))
    path = stated(Profile, {"profile": profile}).get("profile")
    if names_builder(model) and not _is_serving(values):
        from autotune.jobs.training.sources import module

        found = module.estimate(in_our_words(values), path)
    elif _is_serving(values):
        reject_unknown(values, (*serving.KEYS, *IGNORED_KEYS, "price"))
        found = serving.estimate(values, path, detect=True)
    else:
        reject_unknown(values, (*training.KEYS, *IGNORED_KEYS, "price", "train_tokens"))
        found = training.estimate(in_our_words(values), path, detect=True)
    if (budget := read_budget(values)).price or budget.train_tokens:
        found |= cost_figures(budget, found, found) | {"budget": plain(budget)}
    return cast(Estimate, found | profile_config(path))


def _without_stale(values: dict[str, Any]) -> dict[str, Any]:
    """In an edited config, a setting that followed from an edited one is derived again."""
    evidence = values.get("evidence")
    winner = evidence.get("winner", {}) if isinstance(evidence, Mapping) else {}
    edited = {key for key in winner if values.get(key) != winner[key]}
    stale = {
        key
        for key in winner.keys() - edited
        if key in _ALWAYS_DERIVED or edited.intersection(_FOLLOWS_FROM.get(key, ()))
    }
    return {key: value for key, value in values.items() if key not in stale}


def estimate_table(
    path: AnyPath, defaults: Mapping[str, Any], warn: Callable[[str], None]
) -> list[dict[str, Any]]:
    """Returns one estimate a row, in order. `defaults` fill the cells that a row leaves empty.

    A training layout that cannot exist has no figures, only `fits` false and the `reason`.
    """
    from autotune.costs.profile import profile_config
    from autotune.jobs.serving import estimate as serving
    from autotune.jobs.training import estimate as training
    from autotune.jobs.training.request import in_our_words
    from autotune.specs.inputs.columns import IGNORED_KEYS, LABELS, check_columns
    from autotune.specs.inputs.tables import read_table

    defaults = given(defaults)
    rows = read_table(path, dict.fromkeys((*training.KEYS, *serving.KEYS, *IGNORED_KEYS)))
    kinds = {_is_serving(defaults | row) for row in rows}
    read = [key for kind in sorted(kinds) for key in (serving.KEYS if kind else training.KEYS)]
    check_columns(path, rows, (*read, *_SURELY_SERVING, "profile"), warn, IGNORED_KEYS)
    estimates = []
    for row in rows:
        values = defaults | row
        profile = values.pop("profile", None)
        with row.blamed():  # a table may describe anyone's machines, so nothing is detected
            if _is_serving(values):
                found = serving.estimate(values, profile, detect=False)
            else:
                found = training.estimate_row(in_our_words(values), profile)
        labels = {label: row[label] for label in LABELS if label in row}
        estimates.append(labels | found | profile_config(profile))
    return estimates


def _is_serving(values: Mapping[str, Any]) -> bool:
    if values.keys() & {"framework", "global_batch", "seq_len"}:  # a stray key does not decide
        return bool(values.keys() & _SURELY_SERVING)
    gguf = is_gguf(values.get("model")) or is_gguf_type(values.get("precision"))
    return gguf or any(key in values for key in _SERVING_ONLY_KEYS)
