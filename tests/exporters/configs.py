from autotune.training.job import job_config, resolve_job
from autotune.training.layout import layout_from


def config_of(**values):
    """The flat config of one layout, as a search returns it."""
    job = resolve_job(values, detect=False)
    return job_config(job) | layout_from(values, job).settings()
