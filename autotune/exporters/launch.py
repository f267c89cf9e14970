"""The launcher and the thread variables that the training targets share."""

from autotune.exporters.base import flags, present, refuse
from autotune.exporters.run import TrainingRun
from autotune.inputs.shell import Variable

SCRIPT = "train.py"
MASTER_ADDR = Variable("$MASTER_ADDR")
NODE_RANK = Variable("$NODE_RANK")


def torchrun(run: TrainingRun) -> list[str]:
    """The same words on every node: the nodes find their ranks at the rendezvous."""
    if run.nodes == 1:
        return ["torchrun", *flags({"nproc-per-node": run.gpus})]
    options = {"nnodes": run.nodes, "nproc-per-node": ranks_per_node(run), "rdzv-backend": "c10d"}
    return ["torchrun", *flags(options), "--rdzv-endpoint", MASTER_ADDR]


def ranks_per_node(run: TrainingRun) -> int:
    refuse((run.gpus % run.nodes, f"{run.gpus} GPUs do not split evenly over {run.nodes} nodes"))
    return run.gpus // run.nodes


def thread_variables(run: TrainingRun) -> dict[str, str]:
    # Left unset, torchrun gives each rank one thread, and an offloaded optimizer runs on that one.
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(run.threads))


def launch_notes(run: TrainingRun, script: str | None = SCRIPT) -> tuple[str, ...]:
    return present(
        [
            script and f"{script} stands for your training script.",
            run.nodes > 1
            and f"Run the line on each of the {run.nodes} nodes, with MASTER_ADDR set to the first "
            "one's host name.",
        ]
    )
