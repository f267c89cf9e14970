import csv
import io
import itertools
import re
import shutil
from pathlib import Path

import pytest

import autotune
from autotune import best
from autotune.api.best import read_study
from autotune.api.export import export_for
from autotune.api.jobs import describe
from autotune.frameworks.export import launch_line
from autotune.jobs.training.tracing.summary import trace_sections
from autotune.reports.charts import plot
from autotune.reports.description import Breakdowns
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


@pytest.mark.parametrize("study", ["predicted", "clusters", "inference", "threads"])
def test_report_works_on_a_phone(cli, storage, page, study):
    page.set_viewport_size({"width": 390, "height": 800})

    opened(cli, storage, page, study)

    plots = page.locator(".js-plotly-plot").evaluate_all(
        "plots => plots.map(({_fullLayout: l}) => [l._size.w, l.dragmode, l.xaxis.fixedrange])"
    )
    assert all(width > 250 and not drags and fixed for width, drags, fixed in plots)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
    edges = page.locator("td").evaluate_all("all => all.map(e => e.getBoundingClientRect().right)")
    assert max(edges) <= 390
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

    assert Path("predicted.html").read_text("utf-8").count('<td class="figure best"') == 2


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


def page_of(cli, study, storage=None):
    assert cli("report", study, *(["--storage", storage] if storage else [])).exit_code == 0
    return Path(f"{study}.html").read_text("utf-8").partition("<body>")[2]


@pytest.mark.parametrize("study", ["predicted", "clusters", "inference"])
def test_no_two_trials_share_a_name(storage, study):
    record = read_study(study, storage)

    (section,) = [s for s in describe(record.config, record).sections if s.title.startswith("All")]

    names = [row.cells[0] for row in section.items[-1].rows]
    assert len(set(names)) == len(names) > 1
    assert study != "clusters" or all("gpu=" in name and "gpus=" in name for name in names)


def test_layouts_that_are_ruled_out_are_listed_and_each_batch_has_a_launch_line(cli, storage):
    text = page_of(cli, "predicted", storage)

    assert text.partition("Ruled out")[2].partition("</section>")[0].count("it needs") > 9
    for batch in (8, 128):
        assert "torchrun" in text.partition(f"best at batch {batch}<")[2].partition("</div>")[0]


def test_clusters_have_their_prices_and_the_cheapest_its_launch_line(cli):
    job = {"model": "gpt2", "gpu": ["a100-40gb", "h100"], "gpus": 16, "tp": 1, "pp": 1}
    autotune.search(**job, framework="torch", price="a100-40gb=0.5,h100=4", study="s")

    text = page_of(cli, "s")

    assert "A GPU-hour costs 0.5 on a100-40gb, 4 on h100-80gb." in text
    assert "The cheapest is 16 x a100-40gb" in text
    launch = text.partition("best on 16 x a100-40gb")[2].partition("</details>")[0]
    assert "torchrun" in launch and "on each of the 2 nodes" in launch


def test_the_page_of_a_rate_shows_its_limits_and_lines_keep_their_nodes(cli):
    job = {"model": "llama-2-7b", "gpu": "h100", "gpus": 2, "gpus_per_node": 1, "tp": 1, "pp": 2}
    autotune.inference(**job, request_rate=2, max_tpot_ms=50, max_ttft_ms=900, study="s")

    text = page_of(cli, "s")

    assert "ms a token (limit 50)" in text and "(limit 900)" in text
    points = text.partition("Launch lines of those points")[2].partition("</section>")[0]
    _, *each_point = points.split("<b>Point")
    assert each_point and all("2 nodes" in each for each in each_point)


def test_a_capacity_far_above_the_bars_does_not_flatten_them():
    chart = plot(Breakdowns([("small", {"weights": 2.0})], "GiB", capacity=80))

    assert not chart.layout.shapes and chart.layout.xaxis.title.text == "GiB, of 80.0"


def test_the_rows_of_a_trace_add_up():
    journal = Path(__file__).parents[1] / "compatibility/later-kinds/traced.journal"
    figures = best(shutil.copy(journal, "traced.journal"))["evidence"]["figures"]

    *parts, total = (float(row.cells[1]) for row in trace_sections(figures)[1].items[0].rows)

    assert sum(parts) == pytest.approx(total, rel=0.01)
    assert total == pytest.approx(figures["tensor_memory_gib"], rel=0.01)


def test_placements_of_llamacpp_are_named_and_one_is_the_best():
    journal = Path(__file__).parents[1] / "compatibility/later-kinds/llamacpp.journal"
    sections = describe(best(shutil.copy(journal, "llamacpp.journal"))).sections

    (table,) = [each.items[0] for each in sections if each.title == "One replica, by split"]

    assert len({row.cells[0] for row in table.rows}) == len(table.rows)
    assert sum(row.best for row in table.rows) == 1
