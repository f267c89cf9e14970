"""No file of the user's is replaced, half read, or taken as unchanged when it has changed."""

import json
from pathlib import Path

import pytest

import autotune
from autotune.jobs.calibration.runs import read_runs

RUNS = (
    "model,gpu,gpus,framework,global_batch,tp,step_seconds,{}\n"
    "gpt-4b,a100-80gb,16,megatron,128,2,1.52,1\n"
)
SERVED = "model,gpu,output_tokens,output_tokens_per_second,{}\ngpt2,h100,64,900,16,16\n"
READERS = [("validate", "--plot", "none"), ("calibrate",), ("estimate", "--table")]
TRAINING = {"model": "gpt2", "gpus": 2, "gpu": "h100", "framework": "megatron", "global_batch": 8}
SERVING = {"model": "gpt2", "gpus": 2, "gpu": "h100", "input_tokens": 64, "concurrency": 4}
JOBS = [(autotune.search, TRAINING), (autotune.inference, SERVING)]


def save(name, text):
    Path(name).write_text(text)
    return name


def profile(overhead=500):
    training, serving = {"step_overhead_ms": overhead}, {"step_us": 10 * overhead}
    content = {"format": 1, "training": {"constants": training}, "serving": {"constants": serving}}
    return save("profile.yaml", json.dumps(content))


@pytest.mark.parametrize(
    "command",
    [
        "validate --plot a.csv b.csv",  # as a shell expands `--plot *.csv`
        "validate a.csv --plot a.csv",
        "validate a.csv --plot link.html",
        "validate a.csv --plot profile.yaml",
        "calibrate --out a.csv b.csv",
        "calibrate a.csv --profile profile.yaml",
    ],
)
def test_no_output_replaces_an_input_or_a_file_of_another_kind(cli, command):
    files = [Path(save(name, RUNS.format("zero"))) for name in ("a.csv", "b.csv")]
    files.append(Path(profile()))
    Path("link.html").symlink_to("a.csv")
    before = [file.read_text() for file in files]

    assert cli(*command.split()).exit_code == 2
    assert [file.read_text() for file in files] == before


@pytest.mark.parametrize(
    "command",
    ["report s -o page.html", "export s --to deepspeed", "export s --to deepspeed -o run"],
)
def test_an_output_replaces_its_own_file_until_someone_edits_that(cli, command):
    autotune.search(**TRAINING | {"framework": "deepspeed"}, study="s")
    assert [cli(*command.split()).exit_code for _ in range(2)] == [0, 0]
    written = next(path for end in ("html", "json") for path in Path().rglob(f"*.{end}"))
    written.write_text(edited := written.read_text() + " ")

    result = cli(*command.split())

    assert result.exit_code == 2 and "already there" in result.stderr
    assert written.read_text() == edited


def test_a_full_disk_leaves_the_earlier_report_whole(cli):
    resource = pytest.importorskip("resource")
    autotune.search(**TRAINING, study="s")
    cli("report", "s", "-o", "out/page.html")
    before, limits = Path("out/page.html").read_text(), resource.getrlimit(resource.RLIMIT_FSIZE)

    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        result = cli("report", "s", "-o", "out/page.html")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert result.exit_code == 2
    assert [path.read_text() for path in Path("out").iterdir()] == [before]


def test_calibrating_again_leaves_the_profile_of_a_stored_config_alone(cli):
    save("a.csv", RUNS.format("zero"))
    save("b.csv", RUNS.format("zero").replace("1.52", "2.5"))
    in_place = ("calibrate", "b.csv", "--profile", "profile.yaml", "--out", "profile.yaml")
    assert [cli("calibrate", "a.csv").exit_code, cli(*in_place).exit_code] == [0, 0]
    config = autotune.search(**TRAINING, profile="profile.yaml")
    before = Path(config["profile"]).read_text()

    assert "profile-2.yaml" in cli("calibrate", "a.csv").stdout
    assert "A stored study uses" in cli("calibrate", "a.csv", "--out", "profile.yaml").stderr
    assert "A stored study uses" in cli(*in_place).stderr
    assert Path(config["profile"]).read_text() == before


@pytest.mark.parametrize("price", ["h100=2,2", "2,5", "h100=2,b200=3,5", "h100=2,H100=3"])
def test_a_price_with_a_decimal_comma_or_given_twice_is_refused(price):
    with pytest.raises(autotune.InvalidInput, match="Write decimals with a point"):
        autotune.search(**TRAINING, price=price)


def test_a_plot_replaces_an_earlier_one(cli):
    save("a.csv", RUNS.format("zero"))

    assert [cli("validate", "a.csv").exit_code for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("command", READERS)
@pytest.mark.parametrize(
    ("table", "meant"),
    [
        (RUNS.format("micro_batch_size"), "micro_batch"),
        (RUNS.format("ZeRO Stage"), "zero"),
        (RUNS.format("zreo"), "zero"),
        (RUNS.format("recomptue"), "recompute"),
        (RUNS.format("pipeline-model-parallel-size"), "pp"),
        (RUNS.format("gradient_checkpointing"), "recompute"),
        (SERVED.format("input_tokens,batch_size"), "max_batch"),
        (SERVED.format("input_token,max_batch"), "input_tokens"),
    ],
)
def test_a_column_that_nearly_names_a_setting_is_refused(cli, command, table, meant):
    result = cli(*command, save("runs.csv", table))

    assert result.exit_code == 2
    assert f"Did you mean {meant}?" in " ".join(result.stderr.split())
    assert not Path("profile.yaml").exists()


@pytest.mark.parametrize("command", READERS)
@pytest.mark.parametrize("column", ["ticket", "tp_size", "max_batch"])
def test_any_other_unread_column_is_named(cli, command, column):
    result = cli(*command, save("runs.csv", RUNS.format(column)), "--json")

    assert json.loads(result.stdout)
    assert f"are not read: {column}." in result.stderr


def test_no_column_of_the_published_runs_is_refused(cli, shared):
    tables = [
        path
        for kind in ("training", "inference")
        for path in shared.glob(f"measured-runs/**/{kind}/*.csv")
    ]
    assert tables
    for table in tables:
        header = table.read_text().partition("\n")[0].split(",")
        for column in header:  # an empty cell beside it must not make it a near miss
            kind = "input_tokens" if "input_tokens" in header else "status"
            save(
                "runs.csv",
                ",".join(dict.fromkeys((kind, column))) + "\n1" + ",1" * (column != kind),
            )
            with pytest.raises(autotune.InvalidInput, match="line 2"):
                read_runs(["runs.csv"])


@pytest.mark.parametrize(("find", "job"), JOBS)
def test_a_config_remembers_its_profile(find, job, monkeypatch, tmp_path):
    config = find(**job, profile=profile())
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    key = "step_seconds" if find is autotune.search else "output_tokens_per_second"

    assert autotune.estimate(**config)[key] == pytest.approx(config["evidence"]["figures"][key])
    assert autotune.estimate(**config | {"profile": None})[key] != autotune.estimate(**config)[key]
    assert find(**job, layouts=[config])["tp"] == config["tp"]
    assert autotune.export(config)


@pytest.mark.parametrize("framework", ["megatron", "deepspeed", "torch", "colossalai"])
def test_a_bare_number_in_a_profile_holds_for_every_framework(framework):
    job = TRAINING | {"framework": framework}

    slow, slower = (autotune.estimate(**job, profile=profile(ms)) for ms in (500, 1500))

    assert slower["step_seconds"] - slow["step_seconds"] == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize(
    ("job", "section", "message"),
    [
        (TRAINING, "training: {constants: {step_overhead_ms: {megatorn: 5}}}", "mean megatron"),
        (TRAINING, "training: {constants: {step_overhead_ms: {hopper: 5}}}", "Unknown scope"),
        (TRAINING, "training: {constants: {matmul_efficiency: {hoper: 0.5}}}", "mean hopper"),
        (SERVING, "serving: {constants: {step_us: {vlm: 5}}}", "mean vllm"),
    ],
)
def test_a_scope_that_nothing_would_read_is_refused(job, section, message):
    with pytest.raises(autotune.InvalidInput, match=message):
        autotune.estimate(**job, profile=save("profile.yaml", f"format: 1\n{section}"))


@pytest.mark.parametrize(("find", "job"), JOBS)
@pytest.mark.parametrize(
    ("key", "write"),
    [
        ("gpu", lambda n: save("gpu.yaml", f"like: h100-80gb\nmemory_gib: {80 // n}")),
        ("profile", profile),
        ("space", lambda n: save("space.yaml", f"tp: [{n}]")),
        (
            "model",
            lambda n: save(
                "config.json",
                '{"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 256, '
                '"num_attention_heads": 4, "intermediate_size": 512, "vocab_size": 1024, '
                f'"rope_theta": {n}0000}}',
            ),
        ),
    ],
)
def test_a_study_resumes_only_while_its_files_say_the_same(find, job, key, write):
    for _ in range(2):
        find(**job | {key: write(1)}, study="mine")

    with pytest.raises(autotune.InvalidInput, match=f"another job.*{key}"):
        find(**job | {key: write(2)}, study="mine")
