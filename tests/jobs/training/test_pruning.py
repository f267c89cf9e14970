import pytest

from autotune.jobs.training.answer import comparison
from autotune.jobs.training.plan import make_plan
from autotune.jobs.training.request import read_request

JOBS = [
    {"model": "llama-3-8b", "gpus": 16, "gpu": "h100", "global_batch": 32, "cp": 1},
    {"model": "gpt2", "gpus": 8, "gpu": "rtx-4090", "global_batch": 64, "tp_mode": "1d"},
    {
        "model": "qwen3-30b-a3b",
        "gpus": 16,
        "gpu": "h100",
        "global_batch": 16,
        "cp": 1,
        "tp": [1, 2],
    },
]


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job["model"])
def test_passing_layouts_over_changes_neither_the_winner_nor_any_strategys_best(job):
    request = read_request(job | {"recompute_layers": "all"}, detect=False)
    whole = make_plan(request, most_whole=10**9)

    pruned, quick = make_plan(request, most_whole=0), make_plan(request, best_only=True)

    def speeds(plan):
        cells = (cell for row in comparison(plan) for cell in row["cells"].values())
        return [cell.get("figures", {}).get("samples_per_second", 0) for cell in cells]

    assert len(quick.options) < len(pruned.options) < len(whole.options)
    assert quick.winner().merit == pytest.approx(whole.winner().merit, rel=0.005)
    assert pruned.winner().merit == pytest.approx(whole.winner().merit, rel=0.005)
    assert speeds(pruned) == pytest.approx(speeds(whole), rel=0.02)


def test_strategy_that_cannot_fit_still_shows_its_smallest_layout():
    request = read_request({"model": "llama-2-7b", "gpus": 4, "gpu": "rtx-4090", "pp": 1}, False)

    def shortages(plan):
        cells = (cell for row in comparison(plan) for cell in row["cells"].values())
        return [cell["reason"] for cell in cells if cell["status"] == "oom"]

    whole = shortages(make_plan(request, most_whole=10**9))

    assert whole
    assert shortages(make_plan(request, most_whole=0)) == whole
