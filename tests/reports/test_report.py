import csv
import io
import itertools
import re
from pathlib import Path

import pytest

import autotune
from autotune import best
from autotune.api.export import export_for
from autotune.frameworks.export import launch_line
from autotune.reports.words import count, figure
from tests.reports.conftest import MARKUP


@pytest.mark.parametrize(
    ("study", "basis", "charts", "phrases"),
    [
        ("predicted", "predicted", 2, ["best layout", "OOM", "invalid", "Why the others lost"]),
        ("measured", "measured", 3, ["Predicted against measured", "torchrun", MARKUP]),
        ("inference", "predicted", 3, ["One replica", "against latency", "vllm serve"]),
        ("clusters", "predicted", 3, ["Cost against time", "frontier", "16 x h100-80gb"]),
        ("threads", "measured", 1, ["Thread curve", "95% intervals"]),
        ("tune", "measured", 1, [f"{MARKUP}={MARKUP}"]),
    ],
)
def test_report_draws_offline_and_keeps_users_text_as_text(
    cli, storage, page, study, basis, charts, phrases
):
    assert cli("report", study, "--storage", storage).exit_code == 0
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    address = Path(f"{study}.html").absolute().as_uri()

    page.goto(address)
    page.locator(".js-plotly-plot .main-svg").first.wait_for()

    assert (requests, errors) == ([address], [])
    assert page.locator(".js-plotly-plot:has(.trace)").count() == charts
    assert page.locator(".answer .badge").inner_text() == basis
    text = page.locator("body").inner_text()
    assert [phrase for phrase in [*phrases, "Environment"] if phrase not in text] == []
    assert page.locator("img").count() == 0
    assert page.evaluate("window.ran") is None


@pytest.mark.parametrize("study", ["predicted", "measured", "inference", "threads", "tune"])
def test_report_has_every_figure_that_the_terminal_prints(cli, storage, study):
    printed = cli("show", study, "--storage", storage).stdout
    cli("report", study, "--storage", storage)

    body = Path(f"{study}.html").read_text("utf-8").partition("<body>")[2]
    text = re.sub(r"<script.*?</script>|<[^>]*>", " ", body, flags=re.DOTALL)
    figures = [set(re.findall(r"\d[\d,]*\.\d+", each)) for each in (printed, text)]
    assert figures[0]
    assert figures[0] <= figures[1]


def opened(cli, storage, page, study):
    cli("report", study, "--storage", storage)
    page.goto(Path(f"{study}.html").absolute().as_uri())
    page.locator(".js-plotly-plot .main-svg").first.wait_for()


@pytest.mark.parametrize("study", ["measured", "inference", "threads"])
def test_report_works_on_a_phone(cli, storage, page, study):
    page.set_viewport_size({"width": 390, "height": 800})

    opened(cli, storage, page, study)

    plots = page.locator(".js-plotly-plot").evaluate_all(
        "plots => plots.map(({_fullLayout: l}) => [l._size.w, l.dragmode, l.xaxis.fixedrange])"
    )
    assert all(width > 250 and not drags and fixed for width, drags, fixed in plots)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    table = page.locator(".scroll:visible").first
    table.evaluate("box => box.scrollLeft = 1000")
    assert table.locator("td").first.bounding_box()["x"] >= 0
    flags = page.locator(".answer pre span").evaluate_all("all => all.map(e => e.offsetHeight)")
    assert len(set(flags)) == 1


def test_the_copy_button_copies_the_launch_line(cli, storage, page):
    opened(cli, storage, page, "inference")
    page.evaluate("() => { navigator.clipboard.writeText = async text => window.copied = text }")

    page.get_by_role("button", name="Copy").first.click()

    assert page.evaluate("window.copied") == launch_line(export_for(best("inference", storage)))


def test_a_measured_report_charts_its_runners_up_as_predictions_below_the_capacity(
    cli, storage, page
):
    opened(cli, storage, page, "measured")

    memory = page.locator(".js-plotly-plot").nth(1)
    assert memory.evaluate("plot => plot.layout.shapes[0].x0") == pytest.approx(40, abs=1)
    assert memory.evaluate("plot => plot.data[0].x.length") > 1
    assert "these parts are predictions" in page.locator("body").inner_text()


def test_each_batchs_winner_is_marked_among_the_strategies(cli, storage):
    cli("report", "predicted", "--storage", storage)

    assert Path("predicted.html").read_text("utf-8").count('<td class="figure best">') == 2


def test_a_tie_is_called_a_tie():
    seconds = itertools.cycle([1.0, 1.02, 1.1, 0.95, 1.01, 1.08])
    layouts = [{"micro_batch": 1}, {"micro_batch": 2}]

    evidence = autotune.search(
        model="gpt2", gpus=1, gpu="h100", layouts=layouts, measure=lambda _: next(seconds), trials=6
    )["evidence"]

    assert evidence["ties"]
    assert evidence["alternatives"][0]["why"].startswith("tied")


def test_csv_holds_no_formula(cli, storage):
    rows = list(
        csv.DictReader(io.StringIO(cli("show", "tune", "--storage", storage, "--csv").stdout))
    )

    assert {row[MARKUP] for row in rows} == {MARKUP, "'=SUM(A1)"}


def test_report_is_not_written_over_another_kind_of_file(cli, storage):
    result = cli("report", "tune", "--storage", storage, "--output", storage)

    assert result.exit_code == 2
    assert storage.read_text().startswith('{"op_code"')


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0, "0"),
        (0.012345, "0.0123"),
        (9.996, "10.0"),
        (99.96, "100"),
        (-2.5, "-2.50"),
        (12345.6, "12,346"),
    ],
)
def test_figure_has_three_significant_digits(value, text):
    assert figure(value) == text


def test_count_takes_a_suffix():
    assert [count(n) for n in (950, 51_300, 999_900, 4.2e9)] == ["950", "51.3k", "1.00M", "4.20B"]
