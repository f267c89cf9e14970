import json
import subprocess
import sys
from pathlib import Path

import pytest

import autotune
from autotune.jobs.calibration.studies import read_study_runs
from autotune.jobs.training.method import BuiltIn
from autotune.specs.hardware import topology
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.storage import studies
from tests.specs.hardware import fake_nvml

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ranks need Linux")

TINY = {"family": "llama", "layers": 2, "hidden": 64, "heads": 4, "vocab": 256, "seq_len": 32}
ON_CPU = {"gpus": 8, "device": "cpu", "single_rank": True, "steps": 2, "warmup": 1}
LLAMA = {"model": "llama-3-8b", "gpus": 8, "seq_len": 2048, "global_batch": 32}
FSDP = {"framework": "torch", "zero": 3, "micro_batch": 1, "recompute": "none"}
FSDP |= {"attention_kernel": "sdpa"}
H100, A100_40 = ("NVIDIA H100 80GB HBM3", 1, 79.6), ("NVIDIA A100-SXM4-40GB", 1, 40)
GATHERS = [["all_gather", 2**30, 8, 1, "backward", 40, 10]]
STUBS = """
import json, torch, torch.distributed as dist
from autotune.workloads import single_rank
single_rank.stand_in(rank=1, ranks=4, local_ranks=4, allowed_gib=None)
dist.init_process_group("nccl")
flat, shard, swapped = torch.full((8,), torch.nan), torch.empty(2), torch.empty(8)
flat[2:4] = torch.tensor([1.0, 2.0])
dist.all_gather_into_tensor(flat, flat[2:4])
dist.reduce_scatter_tensor(shard, torch.arange(8.0))
dist.all_to_all_single(swapped, torch.arange(8.0))
tokens, large, received = torch.tensor(5), torch.ones(100), torch.full((100,), torch.nan)
dist.all_reduce(tokens)
dist.all_reduce(large, group=dist.new_group([1, 3], backend="gloo"))
dist.recv(received, 0)
sent = single_rank.take()["collectives"]
class SparseMoeBlock(torch.nn.Module): ...
torch.nn.Sequential(SparseMoeBlock())
try:
    single_rank.take()
except RuntimeError as error:
    refusal = str(error)
shares = torch.ones(64, 8).topk(2).indices.flatten().bincount()
single_rank.take()
print(json.dumps({k: v.tolist() for k, v in globals().items() if torch.is_tensor(v)}
                 | {"sent": sent, "refusal": refusal}))
"""
LOOP = """
import torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
dist.init_process_group("gloo")
open("started", "a").write(f"{dist.get_rank()} of {dist.get_world_size()};")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
optimizer, data = torch.optim.SGD(model.parameters()), torch.randn(4096, 256)
for batch in DataLoader(data, 4, sampler=DistributedSampler(data)):
    model(batch).square().mean().backward()
    optimizer.step()
"""
MODULE = """
import torch
class Net(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()
def build(micro_batch):
    return Net(*(torch.nn.Linear(64, 64) for _ in range(3))), {"x": torch.randn(micro_batch, 64)}
"""


@pytest.fixture
def on_a_gpu(monkeypatch):
    """Installs a fake GPU, on which a rank takes `seconds[stage]`. Returns the places that ran."""

    def install(card, seconds=(2.0,), sent=GATHERS):
        places = []

        def run(self, option, launcher, resources, context, place=None):
            assert resources.ranks == 1
            places.append(place)
            if (value := seconds[place.rank * option.layout.pp // place.ranks]) is None:
                return Outcome(status=Status.OOM, reason="CUDA out of memory")
            figures = {"collectives": sent, "peak_memory_gib": 30 - place.rank}
            return Outcome(status=Status.OK, value=value, samples=(value,), figures=figures)

        fake_nvml.install(monkeypatch, *card)
        monkeypatch.setattr(BuiltIn, "run", run)
        return places

    return install


def projected(layout=FSDP, **more):
    run = {"layouts": [layout], "single_rank": True, "trials": 1, "trace": False}
    return autotune.search(**LLAMA | run | more)["evidence"]


def test_stubs_leave_usual_values_log_their_traffic_and_deal_tokens_evenly():
    done = subprocess.run([sys.executable, "-c", STUBS], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["flat"] == [1, 2] * 4
    assert (found["shard"], found["swapped"]) == ([2, 3], [*range(8)])
    assert (found["tokens"], found["large"]) == (20, [1] * 100)
    assert all(abs(value) < 1 for value in found["received"])
    assert ["all_gather", 32, 4, 1, None, 2, 0] in found["sent"]
    assert ["all_reduce", 400, 2, 2, None, 1, 0] in found["sent"]
    assert found["shares"] == [16] * 8
    assert "even shares" in found["refusal"]


def test_built_in_workload_is_projected_in_the_answer_the_study_and_the_report(cli):
    layouts = [FSDP | {"tp": 2, "pp": 2, "zero": 1}, FSDP | {"cp": 2}]
    job = TINY | ON_CPU | {"global_batch": 8, "layouts": layouts, "trials": 2, "study": "one"}

    evidence = autotune.search(**job)["evidence"]

    assert evidence["trials"] == {"ok": 2}
    for result in (evidence, *evidence["alternatives"]):
        figures = result["figures"]
        low, high = figures["predicted_seconds_range"]
        assert result["basis"] == "projected" and "step_seconds_range" not in figures
        assert figures["measured_seconds"] > 0 and 0 < low < figures["predicted_seconds"] < high
        whole = figures["measured_seconds"] + figures["predicted_seconds"]
        assert figures["step_seconds"] == pytest.approx(whole)
    assert studies.read(studies.find("one", None)).basis == "projected"
    assert "projected from one rank" in cli("show", "one").stdout
    assert cli("report", "one", "-o", "one.html").exit_code == 0
    assert "The measured and the predicted part of a step" in Path("one.html").read_text()
    with pytest.raises(autotune.InvalidInput):  # real ranks may not add to it
        autotune.search(**job | {"single_rank": False})


def test_any_module_is_projected():
    Path("net.py").write_text(MODULE)
    job = ON_CPU | {"global_batch": 8, "framework": "torch", "zero": 3, "trace": False, "trials": 1}

    evidence = autotune.search(model="net.py:build", **job)["evidence"]

    assert evidence["basis"] == "projected" and evidence["figures"]["predicted_seconds"] > 0


def test_observed_job_for_two_nodes_starts_one_process(scripts_on_path):
    Path("loop.py").write_text(LOOP)
    command = "torchrun --nnodes 2 --nproc-per-node 4 --master-addr 127.0.0.1 loop.py"

    config = autotune.search(**ON_CPU, command=command, trials=1)

    assert Path("started").read_text() == "0 of 8;"
    assert (config["gpus"], config["global_batch"]) == (8, 32)
    assert config["evidence"]["basis"] == "projected"
    assert config["evidence"]["figures"]["predicted_seconds"] > 0


def test_overlap_hides_a_part_of_the_communication_and_nccl_adds_to_the_memory(on_a_gpu):
    on_a_gpu(H100)
    figures = projected()["figures"]
    on_a_gpu(H100, sent=[["all_gather", 2**30, 8, 1, None, 40, 10]])
    waited = projected()["figures"]["predicted_seconds"]

    low, high = figures["predicted_seconds_range"]
    assert waited == pytest.approx(40 * 2**30 * 7 / 8 / 350e9, rel=0.25)  # NVLink's bus bandwidth
    assert low == 0 < figures["predicted_seconds"] < waited < high
    assert figures["measured_seconds"] == pytest.approx(2)
    assert figures["peak_memory_gib"] == 30 + figures["nccl_memory_gib"] > 30


def test_pipeline_takes_its_slowest_stage_and_the_memory_of_its_fullest(on_a_gpu):
    places = on_a_gpu(H100, seconds=(1.6, None, None, 2.0), sent=[])

    figures = projected(FSDP | {"pp": 4, "zero": 1})["figures"]

    assert [place.rank for place in places] == [0, 6]
    assert figures["measured_seconds"] == pytest.approx(2)
    assert figures["predicted_seconds"] == pytest.approx(3 * 1.6 / 16)
    assert figures["peak_memory_gib"] == 30 + figures["nccl_memory_gib"]


def test_another_kind_of_gpu_measures_only_the_memory_within_the_target_s_size(on_a_gpu, cli):
    places = on_a_gpu(H100)

    evidence = projected(gpu="a100-40gb", study="other")

    assert 37 < places[0].allowed_gib < 40
    assert evidence["figures"]["measured_seconds"] == 0
    assert evidence["figures"]["step_seconds"] == pytest.approx(
        evidence["predicted"]["step_seconds"]
    )
    assert "only the memory was measured" in " ".join(cli("show", "other").stdout.split())


def test_oom_on_a_smaller_gpu_is_no_verdict_on_the_target(on_a_gpu):
    on_a_gpu(A100_40, seconds=(None,))

    with pytest.raises(autotune.NothingFits, match=r"\(failed\).*may fit a h100"):
        projected(gpu="h100")
    with pytest.raises(autotune.InvalidInput, match="more than the 40 GiB"):
        projected(FSDP | {"micro_batch": 4}, gpu="h100")


def test_calibrate_fits_only_the_measured_part(on_a_gpu, cli):
    on_a_gpu(H100)
    before = projected(study="one")["predicted"]["step_seconds"]

    [run] = read_study_runs("one", None, print)
    result = cli("calibrate", "one", "--out", "site.yaml")

    assert run.measured["compute time"] == 2 and "time" not in run.measured
    assert result.exit_code == 0, result.output
    assert before < autotune.estimate(**LLAMA | FSDP, profile="site.yaml")["step_seconds"] < 2.5


def test_jobs_gives_each_trial_a_local_gpu_of_its_own(on_a_gpu):
    if topology.detect().usable < 2:
        pytest.skip("needs two cores")
    on_a_gpu((H100[0], 2, H100[2]))

    warnings = projected(jobs=3)["warnings"]

    assert any("Trials ran 2 at a time" in warning for warning in warnings)


def test_too_few_gpus_get_an_offer_and_no_trial(on_a_gpu, cli):
    places = on_a_gpu(H100)

    result = cli("search", "--model", "stories15M", "--gpus", 2, "--json")

    evidence = json.loads(result.stdout)["evidence"]
    assert evidence["basis"] == "predicted" and not places
    assert sum("--single-rank" in warning for warning in evidence["warnings"]) == 1


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        ({"gpu": "h100"}, "no NVIDIA GPU"),
        ({"gpu": "h100", "measure": lambda config: 1.0}, "inside the job"),
        ({"gpu": ["h100", "h200"], "trials": None}, "one cluster"),
        ({"device": "cpu", "layouts": [{"framework": "deepspeed", "pp": 2}]}, "pipeline"),
    ],
)
def test_what_one_rank_cannot_stand_in_for_is_refused(monkeypatch, asked, reason):
    fake_nvml.install_cards(monkeypatch)

    with pytest.raises(autotune.InvalidInput, match=reason):
        autotune.search(**TINY | {"gpus": 8, "single_rank": True} | asked)
