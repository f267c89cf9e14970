from pathlib import Path

import pytest

from autotune import InvalidInput
from autotune.specs.inputs import tables

COLUMNS = ("gpu", "vocab", "step_seconds", "stage_layers")
CLEAN = "gpu,vocab,step_seconds\na100,50304,1.25\nh100,32000,0.5\n"
ROWS = [
    {"gpu": "a100", "vocab": "50304", "step_seconds": "1.25"},
    {"gpu": "h100", "vocab": "32000", "step_seconds": "0.5"},
]


def read(content):
    Path("runs.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return tables.read_table("runs.csv", COLUMNS)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Our runs, March,\n\n" + CLEAN.replace("\nh100", "\n,,\nh100") + ",,\n",
        CLEAN.replace("gpu,vocab,step_seconds", "GPU, Vocab ,Step Seconds"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\nh100", "\ngpu,vocab,step_seconds\nh100"),
        CLEAN.replace("50304", '"50,304"').replace("32000", '"32,000"'),
        "gpu;vocab;step_seconds\na100;50.304;1,25\nh100;32 000;0,5\n",
    ],
)
def test_table_as_people_save_it_reads_like_a_clean_one(content):
    assert read(content) == ROWS


def test_list_in_a_cell_is_not_taken_for_a_decimal():
    assert read("gpu;stage_layers\na100;10,12\n")[0]["stage_layers"] == "10,12"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("gpu;step_seconds\na100;1,250\n", r"line 2: step_seconds 1,250 could be 1\.250 or 1250"),
        ("gpu,step_seconds\na100,1,25\n", "line 2 has 3 cells under 2 columns"),
        ("gpu,GPU\na,b\n", "two columns named gpu"),
        ('gpu,vocab\n"a100,1\nh100,2\n', "Check its quotes"),
        ("gpu,vocab\n", "no rows"),
        ("", "no header"),
        ("a,b\n1,2\n", "no header"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_table_that_cannot_be_read_for_sure_names_the_cause(content, message):
    with pytest.raises(InvalidInput, match=message):
        read(content)


def test_table_past_the_row_limit_is_refused():
    with pytest.raises(InvalidInput, match="50,000 rows"):
        read("gpu\n" + "a100\n" * (tables.MAX_ROWS + 1))


@pytest.mark.parametrize("error", ["#DIV/0!", "#NAME?"])
def test_a_spreadsheets_error_in_the_first_column_is_not_taken_for_a_comment(cli, error):
    Path("rows.csv").write_text(f"tp,model,gpus\n# a comment\n1,gpt2,2\n{error},gpt2,2\n")

    result = cli("estimate", "--table", "rows.csv")

    assert result.exit_code == 2
    assert "line 4" in result.stderr


def test_a_row_that_starts_with_a_missing_value_is_kept(cli):
    Path("rows.csv").write_text("tp,model,gpus\n1,gpt2,2\n#N/A,gpt2,2\n")

    assert cli("estimate", "--table", "rows.csv", "--json").stdout.count('"basis"') == 2
