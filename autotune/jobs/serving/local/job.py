"""What a job for llama.cpp adds to any other: a GGUF file or type, and the host's CPU and RAM."""

import re
from collections.abc import Mapping
from dataclasses import replace
from math import ceil
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.engines.profile import engine
from autotune.jobs.planning.request import pinned
from autotune.jobs.serving.constants import CONSTANTS
from autotune.jobs.serving.local.passes import BENCHMARK_PROMPT_TOKENS, USUAL_RAM_GB_PER_SECOND
from autotune.jobs.serving.local.space import LOADS, default_context
from autotune.specs.hardware import topology
from autotune.specs.hardware.apple import is_apple, this_chip
from autotune.specs.hardware.cluster import Cluster
from autotune.specs.hardware.host import measure_ram_gb_per_second
from autotune.specs.hardware.nvml import visible_devices
from autotune.specs.hardware.resolve import resolve_cluster
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.inputs.values import given
from autotune.specs.models.gguf import is_gguf
from autotune.specs.models.gguf_types import file_type
from autotune.specs.models.resolve import gguf_model, resolve_model
from autotune.specs.models.shape import Model
from autotune.specs.settings.serving import GGUF_CACHE_TYPES, PRECISIONS, Job, Layout, Synonyms

ENGINE = "llamacpp"
FULL_CONTEXT = "ok_context_filled"  # the status of a run that was timed with its cache full
DESKTOP_RAM_GB_PER_SECOND = 70.0  # two channels, between DDR4-3200's 51 and DDR5-5600's 90
_BENCHMARK_OUTPUT_TOKENS = 128  # llama-bench's
_DESKTOP_CORES = 8
_RAM_GB_PER_SECOND_A_CORE = 12  # machines with faster RAM have more cores
_LAYOUT_KEYS = ("gpu_layers", "cpu_moe_layers", "threads")


def implies_llamacpp(values: Mapping[str, Any]) -> str | None:
    """Returns the first thing among the values that only llama.cpp takes."""
    values = given(values)
    own = stated(Job, {key: values.get(key) for key in ("precision", "kv_precision")})
    precision, cache = own.get("precision", PRECISIONS[0]), own.get("kv_precision")
    signs = {
        "a GGUF file": is_gguf(values.get("model")),
        f"precision {precision}": precision not in PRECISIONS,
        f"kv_precision {cache}": cache in GGUF_CACHE_TYPES,
        "an Apple chip": is_apple(values.get("gpu")),
        **{key: key in values for key in ("gguf_type", "file_gib", *_LAYOUT_KEYS)},
        "cpu_moe_layers": str(values.get("cpu_moe_layers", 0)) != "0",  # every config has a 0
    }
    return next((sign for sign, present in signs.items() if present), None)


def with_engine(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values with the engine that they imply, and with our words for its synonyms."""
    values, sign = given(values), implies_llamacpp(values)
    name = stated(Job, {"engine": values.get("engine")}).get("engine", sign and ENGINE)
    if sign and name and name != ENGINE:
        raise InvalidInput(
            f"autotune plans {sign} for llama.cpp only, and not for {engine(name).title}. "
            "Leave engine out."
        )
    for synonym, value in stated(Synonyms, values).items():
        key = {"gguf_type": "precision", "context_tokens": "max_model_len"}.get(synonym)
        if key and stated(Job, {key: values.setdefault(key, value)})[key] != value:
            raise InvalidInput(f"{synonym} {value} contradicts {key} {values[key]}. Leave one out.")
    return values | ({"engine": name} if name else {})


def model_and_machine(values: Mapping[str, Any], detect: bool) -> tuple[Model, Cluster]:
    name = values.get("model")
    model = gguf_model(str(name)) if is_gguf(name) else resolve_model(values)
    values, ram = dict(values), _ram_as_described(values)
    if "node_memory_gib" in ram:
        values.setdefault("node_memory_gib", ram["node_memory_gib"])
    named = values.keys() & {"gpu", "instance"} or values.get("device") == "cpu"
    if str(values.get("gpus")).strip() == "0" or str(values.get("gpu", "")).lower() == "none":
        values |= {"gpu": "cpu", "gpus": 1, "device": "cpu"}
    elif not (named or (detect and visible_devices())) and str(values.get("gpus", 1)) == "1":
        values["gpu"] = (detect and this_chip()) or "cpu"
    if "instance" not in values and not (detect and visible_devices()):
        values.setdefault("gpus", 1)
    cluster = resolve_cluster(values, detect=detect, allow_apple=True)
    if cluster.device == "cpu":  # it is this machine only if nothing says that it is another
        is_here = detect and not values.keys() & {"node_memory_gib", "node_cores"}
        cluster = replace(cluster, notes=("No GPU is used.",), detected=is_here)
    return model, cluster


def settled(job: Job, values: Mapping[str, Any], searching: bool) -> Job:
    """Returns the job with the RAM's speed and the cores, and for a search with its context."""
    cluster, notes = job.cluster, list(job.notes)
    bandwidth = job.ram_gb_per_second or _ram_as_described(values).get("ram_gb_per_second")
    if not bandwidth:
        bandwidth, note = _ram_gb_per_second(cluster)
        notes += filter(None, [note])
    if not knows_cores(cluster, values):
        cores = max(_DESKTOP_CORES, ceil(bandwidth / _RAM_GB_PER_SECOND_A_CORE))
        cluster = replace(cluster, node_cores=max(cores, _largest(values, "threads")))
        notes.append(f"{cluster.node_cores} CPU cores (--node-cores).")
    if not (cluster.detected or values.keys() & {"node_memory_gib", "instance", "ram"}):
        notes.append(f"{cluster.node_memory_gib:g} GiB of RAM (--node-memory-gib).")
    job = replace(job, cluster=cluster, ram_gb_per_second=bandwidth)
    if not job.max_model_len:
        if _baseline(values).get("asks_full_length"):
            job = replace(job, max_model_len=job.model.max_seq_len)
        elif searching:
            cards = 1 if "pp" in values else cluster.ranks_per_node
            slots = _largest(values, "max_batch", "concurrency") or (
                LOADS[-1] if _has_limits(job) else 1
            )
            job = replace(job, max_model_len=default_context(job, cards, slots))
        notes.append(f"A context of {job.longest_tokens:,} tokens (--max-model-len).")
    return replace(job, notes=tuple(notes))


def file_precision(asked: str | None, model: Model) -> str:
    """A GGUF file has its own, which no setting can change."""
    if not model.gguf:
        return asked or model.weight_precision or "fp16"
    own = model.gguf.precision
    if asked and file_type(asked).name != own:
        raise InvalidInput(
            f"{model.short_name} holds {own} weights, and precision is {asked}. Leave it out, or "
            "name the model in place of the file to plan for another type."
        )
    return own


def knows_cores(cluster: Cluster, values: Mapping[str, Any]) -> bool:
    return cluster.detected or bool(values.keys() & {"node_cores", "instance"})


def default_space(job: Job, values: Mapping[str, Any], pins: Mapping[str, Any]) -> dict[str, Any]:
    """Without a load or a limit, it serves one user, or as many as the baseline has slots.

    Threads are searched only where the cores are known.
    """
    space: dict[str, list[int]] = {}
    loaded = pins.keys() & {"max_batch", "replicas"} or "layouts" in values
    if not (loaded or _has_limits(job)):
        space["concurrency"] = [stated(Layout, _baseline(values)).get("max_batch", 1)]
    if knows_cores(job.cluster, values) and "layouts" not in values:
        cores = job.cluster.node_cores
        if job.cluster.detected and "node_cores" not in values:
            cores = min(cores, len(topology.detect().performance_cores))
        space["threads"] = sorted({ceil(cores / 2), ceil(cores * 3 / 4), cores})
    return space


def _baseline(values: Mapping[str, Any]) -> Mapping[str, Any]:
    return values["baseline"] if isinstance(values.get("baseline"), Mapping) else {}


def _has_limits(job: Job) -> bool:
    return bool(job.request_rate or job.max_tpot_ms or job.max_ttft_ms)


def _largest(values: Mapping[str, Any], *keys: str) -> int:
    """Returns the largest value that these settings of a layout are given, or 0."""
    listed = (pinned(declared(Layout)[key], values[key], ["any"]) for key in keys if key in values)
    return max((each for own in listed for each in own if each != "any"), default=0)


def _ram_gb_per_second(cluster: Cluster) -> tuple[float, str | None]:
    if cluster.gpu.capabilities.vendor == "apple":
        return cluster.gpu.memory_gb_per_second, None
    if not cluster.detected:
        rated = DESKTOP_RAM_GB_PER_SECOND
        return rated, f"RAM of {rated:g} GB/s, as in a desktop (--ram-gb-per-second)."
    read = measure_ram_gb_per_second()
    share, falloff = map(CONSTANTS.shipped.get, ("gguf_ram_share", "gguf_ram_falloff"))
    relative = (read / share / USUAL_RAM_GB_PER_SECOND) ** (1 / (1 - falloff))
    rated = round(max(read, relative * USUAL_RAM_GB_PER_SECOND), 1)
    return rated, f"This machine's RAM was read at {read:.3g} GB/s, like RAM rated {rated:.3g}."


def _ram_as_described(values: Mapping[str, Any]) -> dict[str, float]:
    """Reads text such as "DDR5-6000 x2, 64 GB". A channel moves 8 bytes, and a desktop has two."""
    text, found = str(values.get("ram") or "").lower()[:200], {}
    if speed := re.search(r"ddr\d\w?[- ]?([1-9]\d{3})\b", text):
        channels = re.search(r"\bx ?([1-9]\d?)\b(?! ?gi?b)", text[speed.end() :])
        found["ram_gb_per_second"] = int(speed[1]) * 8 * (int(channels[1]) if channels else 2) / 1e3
    if size := re.search(r"(?:\b([1-9]\d?) ?x ?|\b)([1-9]\d{0,4}) ?gi?b\b", text):
        found["node_memory_gib"] = float(int(size[1] or 1) * int(size[2]))
    if text and not found and not re.search("ddr|unified", text):
        raise InvalidInput(f'ram must read like "DDR5-6000 x2, 64 GB", not {text!r:.60}.')
    return found


def as_benchmarked(row: Mapping[str, Any]) -> dict[str, Any]:
    """Completes a row that only llama.cpp could have run, as llama-bench would run it.

    That is one request, over all the cards. Without lengths it times 128 tokens from an empty
    cache, or from a full one where the row's status says so.
    """
    values = with_engine(row)
    if mixed := re.fullmatch(r"(?:\d+ ?x )?(.+?) \+ .+", str(values.get("gpu"))):
        values["gpu"] = mixed[1]  # of "2x RTX 3090 + GTX 1660"
    usual: dict[str, Any] = {}
    if not values.keys() & {"concurrency", "request_rate"}:
        usual["max_batch"] = 1
    if not values.keys() & {"tp", "replicas"} and str(values.get("gpus")).isdigit():
        usual["pp"] = max(1, int(values["gpus"]))
    if not values.keys() & {"input_tokens", "output_tokens", "workload"}:
        context = stated(Job, values).get("max_model_len", BENCHMARK_PROMPT_TOKENS)
        output = min(_BENCHMARK_OUTPUT_TOKENS, context - 1)
        usual |= {"input_tokens": 1, "output_tokens": output, "longest_request": context}
        if str(values.get("status")).lower() == FULL_CONTEXT:
            usual |= {"input_tokens": context - output, "prefix_hit_rate": 1}
    return usual | values
