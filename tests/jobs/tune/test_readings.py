import pytest

from autotune.errors import InvalidInput
from autotune.jobs.timing.readings import Reading, as_number
from autotune.jobs.tune.constraints import constraint

FASTSEQ = (
    "Util\tModel\tBatchSize\tBleu\tRouge\tThroughput(samples/s)\tThroughput(tokens/s)\n"
    "transformers\tt5-base\t64\t27.44\tNA|NA|NA\t4.6\tNA\n"
    "transformers+fastseq\tt5-base\t128\t27.38\tNA|NA|NA\t7.1\tNA\n"
)


@pytest.mark.parametrize(
    "table",
    [
        FASTSEQ,
        FASTSEQ.replace("\n", "\r\n"),
        "Results, with Bleu\n\n" + FASTSEQ + "\ndone\n",
        FASTSEQ + FASTSEQ,
        FASTSEQ.upper(),
        *(FASTSEQ.replace("\t", separator) for separator in (",", ";", "  ")),
    ],
)
def test_last_row_of_a_result_table_is_read_however_it_was_saved(table):
    assert Reading(column="Throughput(samples/s)").find(table) == "7.1"
    assert Reading(column="Bleu").find(table) == "27.38"


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("speed", 'loading [1/2]\n{"speed": 1}\n{broken\n{"speed": 2.5}\n{"other": 3}'),
        (
            "runs.-1.speed",
            'log\n{\n  "runs": [\n    {"speed": 1},\n    {"speed": 2.5}\n  ]\n}\nbye',
        ),
        ("0.tok.s", '[{"tok.s": 2.5}]'),
    ],
)
def test_json_is_found_among_other_output(path, text):
    assert Reading(json=path).find(text) == 2.5


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("1e3", 1000),
        ("12,345.5", 12345.5),
        ("1,234", None),
        ("27,44", None),
        ("inf", None),
        (True, None),
    ],
)
def test_only_an_unambiguous_finite_number_is_one(text, number):
    assert as_number(text) == number


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("threads * workers <= 8", True),
        ("1 < threads < workers", False),
        ("build == 'omp' and not (threads % 2 or fast == false)", True),
        ("threads in [1, 2] or 'mp' not in build", False),
        ("rate == 0.001 and max(threads, workers) == 2 ** 2", True),
        ("threads / (workers - 2) > 1", False),
        ("9 ** 9 ** 9 ** 9 > 1", False),
    ],
)
def test_constraint_is_computed(text, holds):
    values = {"threads": 4, "workers": 2, "build": "omp", "fast": True, "rate": "1e-3"}

    assert constraint(text, values)(values) is holds


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("open('made', 'w')", "not allowed"),
        ("threads.__class__", "not allowed"),
        ("[n for n in threads]", "not allowed"),
        ("thread < 2", "Did you mean threads?"),
        ("threads = 2", "not an expression"),
    ],
)
def test_constraint_is_never_run_as_python(text, message):
    with pytest.raises(InvalidInput, match=message):
        constraint(text, ["threads"])
