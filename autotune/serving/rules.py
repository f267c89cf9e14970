"""Whether an engine really runs a split. Each rule returns its reason, or None."""

from autotune.engines.profile import engine
from autotune.settings.serving import Job


def impossible_split(job: Job, tp: int, pp: int) -> str | None:
    if pp > job.architecture.layers:
        return f"{job.architecture.layers} layers do not fill {pp} pipeline stages"
    if job.shape.heads % tp:
        return f"{job.shape.heads} heads do not split across {tp} tensor ranks"
    return None


def refusal(job: Job, tp: int, pp: int) -> str | None:
    shape, per_node, profile = job.shape, job.cluster.gpus_per_node, engine(job.engine)
    if reason := impossible_split(job, tp, pp):
        return reason
    if shape.kv_heads % tp and tp % shape.kv_heads:
        return f"{shape.kv_heads} KV heads neither split nor repeat evenly across {tp} ranks"
    if shape.ffn_hidden % tp and job.engine != "builtin":
        return f"an MLP {shape.ffn_hidden} wide does not split across {tp} tensor ranks"
    if tp > 1 and pp > 1 and not profile.tp_with_pp:
        return f"{profile.title} splits by tp or by pp, never by both"
    if tp * pp > per_node and (tp * pp % per_node or (per_node % tp and tp % per_node)):
        return f"tp {tp} x pp {pp} does not fill whole nodes of {per_node} GPUs"
    return None
