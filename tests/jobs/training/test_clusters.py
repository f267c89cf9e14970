import optuna
import pytest

import autotune
from autotune.tuning.storage.journal import open_storage

JOB = {"model": "llama-2-7b", "global_batch": 64, "pp": 1, "cp": 1, "tp": [1, 2]}
CLUSTERS = JOB | {"gpu": ["a100-80gb", "h100"], "gpus": [8, 16], "train_tokens": "20B"}
PRICES = "a100-80gb=1.2,h100=4"


def figures_by_cluster(config):
    return {name: c["evidence"]["figures"] for name, c in config["evidence"]["by_cluster"].items()}


def test_each_cell_is_the_best_that_a_search_of_that_cluster_finds():
    cells = autotune.search(**CLUSTERS)["evidence"]["by_cluster"]

    assert len(cells) == 4
    for cell in cells.values():
        alone = autotune.search(**JOB, gpu=cell["gpu"], gpus=cell["gpus"])
        speed = alone["evidence"]["figures"]["tokens_per_second"]
        assert cell["evidence"]["figures"]["tokens_per_second"] == pytest.approx(speed)


def test_days_hours_and_cost_follow_from_the_speed():
    own = figures_by_cluster(autotune.search(**CLUSTERS, price=PRICES))["16 x h100-80gb"]

    assert own["train_days"] == pytest.approx(20e9 / own["tokens_per_second"] / 86400)
    assert own["gpu_hours"] == pytest.approx(own["train_days"] * 24 * 16)
    assert own["cost"] == pytest.approx(4 * own["gpu_hours"])
    assert own["cost_per_million_tokens"] == pytest.approx(own["cost"] / 20e3)
    assert own["cost_range"][0] < own["cost"] < own["cost_range"][1]
    assert 0.5 < own["scaling_efficiency"] < 1.1


def test_the_objective_and_the_deadline_choose():
    fastest = autotune.search(**CLUSTERS, price=PRICES)
    cheapest = autotune.search(**CLUSTERS, price=PRICES, objective="cost")
    days = figures_by_cluster(fastest)["16 x a100-80gb"]["train_days"]
    in_time = autotune.search(**CLUSTERS, price=PRICES, objective="cost", deadline=0.95 * days)

    assert (fastest["gpu"], fastest["gpus"]) == ("h100-80gb", 16)
    assert cheapest["gpu"] == "a100-80gb"
    assert in_time["gpu"] == "h100-80gb"


def test_without_a_price_cost_is_in_gpu_hours():
    figures = autotune.search(**CLUSTERS, objective="cost")["evidence"]["figures"]

    assert figures["cost"] == figures["gpu_hours"]


def test_a_missed_deadline_names_a_cluster_that_meets_it():
    job = JOB | {"gpus": [8, 16], "gpu": "h100", "train_tokens": "20B"}
    deadline = 0.7 * autotune.search(**job)["evidence"]["figures"]["train_days"]

    with pytest.raises(autotune.NothingFits, match=r"What would do:\n  32 x h100-80gb"):
        autotune.search(**job, deadline=deadline)
    alone = autotune.search(**job | {"gpus": 16}, deadline=deadline)

    assert "32 x h100-80gb" in alone["evidence"]["warnings"][-1]
    assert autotune.search(**job | {"gpus": [16, 32]}, deadline=deadline)["gpus"] == 32


def test_the_default_global_batch_is_one_that_every_cluster_can_share():
    job = {key: value for key, value in JOB.items() if key != "global_batch"}

    cells = autotune.search(**job, gpu="h100", gpus=[24, 64])["evidence"]["by_cluster"]

    (batch,) = {cell["global_batch"] for cell in cells.values()}
    assert batch % 24 == batch % 64 == 0


def test_the_longest_length_that_fits_is_chosen_and_the_rest_are_marked(cli):
    flags = "--model llama-3.1-8b --gpu h100 --gpus 8 --global-batch 8 --cp 1 --offload none"

    printed = cli("search", *flags.split(), "--seq-len", "4k,16k,4M", "--study", "s").stdout

    assert autotune.best("s")["seq_len"] == 16384
    assert "16,384 tokens is the longest that fits" in printed
    assert any("at 4194304" in line and "OOM" in line for line in printed.splitlines())
    assert max(map(len, printed.splitlines())) <= 80


def test_the_study_holds_the_cluster_and_its_best_trial_is_the_choice():
    config = autotune.search(**CLUSTERS, price=PRICES, objective="cost", study="s")
    again = autotune.search(**CLUSTERS, price=PRICES, objective="cost", study="s")

    storage = open_storage(config["evidence"]["storage"], create=False).optuna
    best = optuna.load_study(study_name="s", storage=storage).best_trial
    assert (best.params["gpu"], best.params["gpus"]) == (config["gpu"], config["gpus"])
    assert best.value == pytest.approx(config["evidence"]["figures"]["cost"])
    assert again == config


@pytest.mark.parametrize(
    ("tokens", "deadline", "expected"),
    [
        ("1T", "90d", (10**12, 90)),
        ("1.5 trillion", "6w", (15 * 10**11, 42)),
        ("300b", "3600h", (3 * 10**11, 150)),
        ("2,000,000", 30, (2 * 10**6, 30)),
        (1e9, "2 months", (10**9, 60)),
    ],
)
def test_counts_and_times_are_read_as_people_write_them(tokens, deadline, expected):
    job = {"model": "gpt2", "gpus": 8, "gpu": "h100", "layouts": [{"micro_batch": 16}]}

    budget = autotune.search(**job, train_tokens=tokens, deadline=deadline)["evidence"]["budget"]

    assert (budget["train_tokens"], budget["deadline"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"price": "h100=2"}, "none for a100-80gb"),
        ({"price": "2,3"}, "one for each GPU"),
        ({"price": -1}, "above 0"),
        ({"train_tokens": "many"}, "300B"),
        ({"train_tokens": None, "deadline": "9d"}, "--train-tokens"),
        ({"deadline": "3m"}, "36h"),
        ({"trials": 2}, "by prediction"),
        ({"global_batch": [64, 128]}, "one global batch"),
        ({"gpu": ["h100", "nonesuch"]}, "Unknown gpu"),
        ({"gpus": list(range(1, 100))}, "At most 64"),
        ({"seq_len": "131,072"}, "write 131072"),
    ],
)
def test_a_comparison_that_makes_no_sense_is_refused(values, message):
    with pytest.raises(autotune.InvalidInput, match=message):
        autotune.search(**CLUSTERS | values)
