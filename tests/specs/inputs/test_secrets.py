import shlex
import subprocess
from pathlib import Path

import pytest

import autotune
from autotune.specs.inputs.secrets import without_secrets

SECRET = "s3cr3tValue"
PROGRAM = f"""case "$*" in *{SECRET}*) ;; *) exit 3;; esac
echo "signed in with $2"; echo "step time: 0.5"
[ "$3" != 2 ] || {{ echo "Error: bad $2"; exit 1; }}
"""


@pytest.mark.parametrize(
    ("line", "stored"),
    [
        ("HF_TOKEN=abc WANDB_KEY=def run", "HF_TOKEN=$HF_TOKEN WANDB_KEY=$WANDB_KEY run"),
        ("run -t ${HF_TOKEN:-abc}", "run -t ${HF_TOKEN}"),
        ("run --token ${T:-abc}", "run --token $TOKEN"),
        ("git clone https://abc@host/repo", "git clone https://$URL_CREDENTIALS@host/repo"),
        ("run --cache redis://:p@ss@host:1", "run --cache redis://$URL_CREDENTIALS@host:1"),
        ("run https://host/?token=abc&page=2", "run https://host/?token=$TOKEN&page=2"),
        ("serve --api-key abc def --tp 2", "serve --api-key $API_KEY $API_KEY_2 --tp 2"),
        ("run --api-key abc data.json", "run --api-key $API_KEY data.json"),
        ("run --password='a b' --n 1", 'run --password="$PASSWORD" --n 1'),
        ("run --password '$ign'", 'run --password "$PASSWORD"'),
        ("curl -H 'Authorization: Bearer abc'", "curl -H 'Authorization: Bearer $AUTH_TOKEN'"),
        ("sh -c 'export DB_PASS=abc; run'", "sh -c 'export DB_PASS=$DB_PASS; run'"),
        ("sh -c 'wandb login abc'", "sh -c 'wandb login $WANDB_API_KEY'"),
        ("sh -c 'curl -u me:abc host'", "sh -c 'curl -u $CURL_CREDENTIALS host'"),
        ("run hf_abcdefghijklmnopqrst", "run $HF_TOKEN"),
    ],
)
def test_a_variable_takes_the_place_of_a_secret(line, stored):
    assert without_secrets(line) == without_secrets(stored) == stored
    assert without_secrets(shlex.split(line)) == shlex.split(stored)


@pytest.mark.parametrize(
    "line",
    [
        "run --image_token '<image>' --video_token VID --eos_token END --max_tokens 512",
        "run --text_key content --key name --tokenizer gpt2 --use_auth_token true --pass 2",
        "run --token $HF_TOKEN --api-key ${KEY} --token {token} PWD=/home/me",
        "git clone ssh://git@host/repo postgresql://me@host/db",
        "run --model sk-llama-3-8b-finetuned-v2 --data /sets/hf_wikipedia20240101en",
        "time per token: 12.5 ms, and an invalid token was given",
    ],
)
def test_what_is_no_secret_stays(line):
    assert without_secrets(line) == line
    assert without_secrets(shlex.split(line)) == shlex.split(line)


def everything_stored():
    return "".join(path.read_text() for path in Path("studies").rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("job", "placeholder"),
    [
        ("threads --threads 1,2 --trials 4", "{threads}"),
        ("tune --set n=1,2 --trials 4", "{n}"),
        (r"search --model gpt2 --gpu h100 --gpus 1 --micro-batch 1,2 --trials 2", "{micro_batch}"),
    ],
)
def test_a_commands_secret_reaches_the_program_and_nothing_else(cli, job, placeholder):
    Path("program.sh").write_text(PROGRAM)
    reading = ["--metric-regex", r"step time: (\S+)"] if job.startswith("search") else []
    command = ["--", "sh", "program.sh", "--api-key", SECRET, placeholder]

    first, resumed = (cli(*job.split(), *reading, "--study", "s", *command) for _ in range(2))

    assert (first.exit_code, resumed.exit_code) == (0, 0), first.output
    assert "Resuming" in resumed.stderr
    shown = [cli("show", "s", *flag).output for flag in ([], ["--json"], ["--csv"])]
    assert SECRET not in "".join([first.output, resumed.output, *shown, everything_stored()])
    assert "signed in with $API_KEY" in everything_stored()


def test_check_and_the_launch_line_take_the_secret_from_its_variable(cli, monkeypatch):
    Path("program.sh").write_text(PROGRAM)
    command = ["sh", "program.sh", "--api-key", SECRET, "{n}"]
    config = autotune.tune(command, {"n": [1, 3]}, trials=4, study="s")
    monkeypatch.delenv("API_KEY", raising=False)

    refused = cli("check", "s")
    assert refused.exit_code == 2 and "Set the environment variable API_KEY" in refused.stderr

    monkeypatch.setenv("API_KEY", SECRET)
    assert '"failure": null' in cli("check", "s", "--trials", 1, "--json").stdout
    assert SECRET in subprocess.check_output(config["evidence"]["launch"][0], shell=True, text=True)


def test_a_knob_whose_value_is_a_secret_must_be_named():
    urls = {"near": f"redis://:{SECRET}@near", "far": f"redis://:{SECRET}@far"}

    with pytest.raises(autotune.InvalidInput, match="Name each value"):
        autotune.tune(["true", "{url}"], {"url": list(urls.values())})
    autotune.tune(["true", "{url}"], {"url": {"values": urls}}, trials=2)

    assert SECRET not in everything_stored()
