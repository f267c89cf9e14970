"""Short ways to build and predict a layout."""

from pathlib import Path

from autotune.jobs.training.constants import CONSTANTS
from autotune.jobs.training.job import resolve_job
from autotune.jobs.training.layout import layout_from
from autotune.jobs.training.predict import predict
from autotune.jobs.training.space import layouts, load_space

LLAMA_CONFIG = str(Path(__file__).with_name("llama_config.json"))  # of Llama 2 7B's shape


def plan(**values):
    job = resolve_job(values, detect=False)
    return job, layout_from(values, job)


def predicted(**values):
    return predict(*plan(**values), CONSTANTS.shipped)


def listed(job_values, **pins):
    """The valid layouts, and the reasons against the rest."""
    return layouts(resolve_job(job_values, detect=False), load_space(), pins)
