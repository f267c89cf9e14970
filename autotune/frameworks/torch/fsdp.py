"""The keys of FSDP, which the Trainer, accelerate and Axolotl spell nearly alike.

Source: accelerate 1.16.0, utils/dataclasses.py and utils/constants.py.
"""

import re
from collections.abc import Callable

from autotune.frameworks.user_files.keys import Config, Found, Key, Raws, switch, truth, word
from autotune.frameworks.user_files.sections import Raw, Value

# In accelerate's order, since its older files give the number in place of the name.
STRATEGIES = {
    "full_shard": 3,
    "shard_grad_op": 2,
    "no_shard": 0,
    "hybrid_shard": 3,
    "hybrid_shard_zero2": 2,
}
# The Trainer's `fsdp_config` may be a file of its own, with these at its top.
MARKS = r"(fsdp_)?(auto_wrap_policy|reshard_after_forward|transformer_layer_cls_to_wrap)"
UNMODELLED = r"(fsdp_config\.)?(fsdp_)?(min_num_params|activation_checkpointing_offload|xla)"


def strategy(zero: int, *, hybrid: bool) -> str:
    return next(n for n, z in STRATEGIES.items() if z == zero and ("hybrid" in n) == hybrid)


def _name(raw: Raw) -> str:
    name = word(raw).lower()
    return [*STRATEGIES][int(name) - 1] if name in ("1", "2", "3", "4", "5") else name


def _zero(raw: Raw) -> int:
    return STRATEGIES[_name(raw)] if _name(raw) in STRATEGIES else 3 if truth(raw) else 2


def keys(is_used: Callable[[Raws], object], *, prefixed: bool, offload: str) -> tuple[Key, ...]:
    """`prefixed` tells whether a new key begins with `fsdp_`, and `offload` names that key."""

    def names(*bare: str) -> str:
        forms = ("fsdp_config.fsdp_{}", "fsdp_config.{}")[:: 1 if prefixed else -1]
        return " ".join(form.format(each) for each in bare for form in (*forms, "fsdp_{}"))

    def resharding(config: Config, raws: Raws) -> Value:
        old = next((word(raws[name]) for name in sharding.split() if name in raws), None)
        is_first_version = any(raws.get(name) == "1" for name in names("version").split())
        if not config["zero"] or (old is None and "shard" in word(raws.get("fsdp", ""))):
            return old
        if _name(old or "") not in STRATEGIES and not (old is None and is_first_version):
            return bool(config["zero"] == 3)
        new = strategy(config["zero"], hybrid="hybrid" in _name(old or ""))
        return new if old and old.islower() else new.upper()

    sharding = names("reshard_after_forward", "sharding_strategy")
    return (
        Key(sharding, "zero", _zero, resharding, usual=True, when=is_used),
        Key(sharding, "shards_by_node", lambda raw: "hybrid" in _name(raw), when=is_used),
        switch(names(offload, "offload_params", "cpu_offload"), "offload", "full", when=is_used),
        switch(names("activation_checkpointing"), "recompute", "full", when=is_used, adds=False),
    )


def starter(name: str, value: Value) -> Key:
    """A key that is added beside the others when a run that had no FSDP takes it up."""

    def write(config: Config, raws: Raws) -> Value:
        has_config = any(re.search("fsdp_.*(wrap|shard)", key) for key in raws)
        starts = config["framework"] == "torch" and config["zero"] and not has_config
        return raws.get(name, value if starts else None)

    return Key(name, "", lambda raw: None, write, serves="zero")


def settle_mesh(found: Found) -> list[str]:
    """Reads the sizes of a device mesh, whose product is all the GPUs."""
    if found.get("mesh_replicas", 1) > 1 and found.get("mesh_shards", 1) > 1:
        found["dp_shard"] = found["mesh_shards"] * found.get("cp", 1)
    return []


def mesh(config: Config) -> Config:
    shards = (config.get("dp_shard") or config["dp"] * config["cp"]) // config["cp"]
    shards = max(1, shards) if config["zero"] else 1
    return {"mesh_shards": shards, "mesh_replicas": config["dp"] // shards}
