"""How a thread setting reaches a program: its variables, and the CPUs that it may use."""

from collections.abc import Mapping, Sequence
from typing import Any

from autotune.specs.hardware.topology import Topology
from autotune.specs.settings.threads import UNTOUCHED

# Set together, since each library prefers its own: MKL_NUM_THREADS beats OMP_NUM_THREADS in torch.
USUAL_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
)


def thread_variables(threads: int | None, names: Sequence[str], cores: int) -> dict[str, str]:
    if threads is None:
        return {}
    variables = dict.fromkeys(names, str(threads))
    if "MKL_NUM_THREADS" in names and threads > cores:
        variables["MKL_DYNAMIC"] = "FALSE"  # or MKL, and torch with it, stops at the core count
    return variables


def policy_variables(settings: Mapping[str, Any]) -> dict[str, str]:
    variables = {}
    if (policy := settings.get("wait_policy", UNTOUCHED)) != UNTOUCHED:
        variables["OMP_WAIT_POLICY"] = policy.upper()
    if (bind := settings.get("bind")) in ("close", "spread"):
        variables |= {"OMP_PROC_BIND": bind, "OMP_PLACES": "cores"}
    return variables


def pinned_cpus(settings: Mapping[str, Any], topology: Topology) -> list[list[int] | None]:
    """The CPUs of each instance, or None where it is left to the system.

    Bound instances get cores of their own: OpenMP would otherwise pin them all to the same ones.
    """
    instances, threads = settings.get("instances", 1), settings["threads"]
    bind = settings.get("bind", UNTOUCHED)
    wanted = bind == "cores" or (instances > 1 and bind != UNTOUCHED)
    if not (wanted and threads and topology.can_pin):
        return [None] * instances
    each = len(topology.cores) // instances
    if each == 0:
        return [[topology.cpus[n % len(topology.cpus)]] for n in range(instances)]
    shares = (Topology(cores=topology.cores[n * each :][:each]) for n in range(instances))
    return [sorted(share.cpus[:threads]) for share in shares]
