"""The launcher and the thread variables that the training targets share."""

from autotune.frameworks.export import MASTER_ADDR, ByHand, Export, flags, present, refuse
from autotune.specs.settings.training import Job, Layout

SCRIPT = "train.py"


def torchrun(job: Job) -> list[str]:
    """The same words on every node: the nodes find their ranks at the rendezvous."""
    if job.cluster.nodes == 1:
        return ["torchrun", *flags({"nproc-per-node": job.cluster.gpus})]
    options = {
        "nnodes": job.cluster.nodes,
        "nproc-per-node": ranks_per_node(job),
        "rdzv-backend": "c10d",
    }
    return ["torchrun", *flags(options), "--rdzv-endpoint", MASTER_ADDR]


def ranks_per_node(job: Job) -> int:
    gpus, nodes = job.cluster.gpus, job.cluster.nodes
    refuse((gpus % nodes, f"{gpus} GPUs do not split evenly over {nodes} nodes"))
    return gpus // nodes


def flags_after(script: str, export: Export) -> list[str]:
    return export.argv[export.argv.index(script) + 1 :]


def thread_variables(layout: Layout) -> dict[str, str]:
    # Left unset, torchrun gives each rank one thread, and an offloaded optimizer runs on that one.
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(layout.threads))


def launch_notes(job: Job, script: str | None = SCRIPT) -> tuple[str, ...]:
    return present(
        [
            script and f"{script} stands for your training script.",
            job.cluster.nodes > 1
            and ByHand(
                f"Run the line on each of the {job.cluster.nodes} nodes, with MASTER_ADDR set to "
                "the first one's host name."
            ),
        ]
    )
