"""Put layouts and their breakdowns into words. Every sentence comes from the computation."""

from collections.abc import Mapping
from typing import Any

from autotune.models.shape import Shape
from autotune.problems.training_plan import Option, Plan
from autotune.problems.training_strategies import strategy_of
from autotune.reports.figures import count
from autotune.tuning.standings import TIE_TOLERANCE

_PARTS_NAMED = 3
_SMALLEST_SHARE_NAMED = 0.02


def job_in_words(config: Mapping[str, Any]) -> str:
    name = config["model"] or f"{config['layers']} layers x {config['hidden']}"
    ranks = "CPU ranks" if config["device"] == "cpu" else f"x {config['gpu']}"
    parameters = count(Shape.of(config).parameters)
    return (
        f"{name} ({parameters}) on {config['gpus']:,} {ranks}, "
        f"batch {config['global_batch']:,} x {config['seq_len']:,} tokens, {config['precision']}"
        + (f", LoRA rank {config['lora_rank']}" if config["lora_rank"] else "")
        + (f" on {config['weight_bits']}-bit weights" if config["weight_bits"] < 16 else "")
        + (f", {config['optimizer']}" if config["optimizer"] != "adamw" else "")
    )


def layout_in_words(config: Mapping[str, Any]) -> str:
    words = [f"{key} {config[key]}" for key in ("dp", "tp", "pp")]
    words[1] += f" {config['tp_mode']}" if config["tp_mode"] != "1d" else ""
    if config["stage_layers"]:
        words[2] += (
            f" ({config['stage_layers'][0]} layers first, {config['stage_layers'][-1]} last)"
        )
    words += [f"{key} {config[key]}" for key in ("cp", "ep") if config[key] > 1]
    optional = {
        f"{config['virtual_stages']} virtual stages": config["virtual_stages"] > 1,
        "sequence parallel": config["sequence_parallel"],
        f"ZeRO-{config['zero']}": config["zero"],
        f"{config['offload']} offload on {config['threads']} threads": config["offload"] != "none",
        f"{config['recompute']} recompute": config["recompute"] != "none",
    }
    words += [phrase for phrase, applies in optional.items() if applies]
    words.append(f"micro-batch {config['micro_batch']} x {config['accumulation']}")
    return f"{config['framework']}: {', '.join(words)}"


def describe_split(settings: Mapping[str, Any]) -> str:
    """As in "dp2 tp4 sp zero1 mb8". What is off or at 1 is left out."""
    words = [f"{key}{settings[key]}" for key in ("dp", "tp") if settings[key] > 1]
    if settings["tp_mode"] != "1d":
        words.append(settings["tp_mode"])
    if settings["sequence_parallel"]:
        words.append("sp")
    counts = {"pp": "pp", "v": "virtual_stages", "cp": "cp", "ep": "ep"}
    words += [f"{word}{settings[key]}" for word, key in counts.items() if settings[key] > 1]
    if settings["zero"]:
        words.append(f"zero{settings['zero']}")
    words.append(f"mb{settings['micro_batch']}")
    words += {"none": [], "optimizer": ["off-opt"], "full": ["off"]}[settings["offload"]]
    words += {"none": [], "selective": ["rc-sel"], "full": ["rc"]}[settings["recompute"]]
    return " ".join(words)


def describe_layout(settings: Mapping[str, Any]) -> str:
    """Settings name their batch only where batches compete. A whole config always does."""
    compared = "global_batch" in settings and "gpus" not in settings
    batch = f" at batch {settings['global_batch']}" if compared else ""
    return f"{settings['framework']} {describe_split(settings)}{batch}"


def part_name(part: str) -> str:
    return part.replace("_", " ")


def why_slower(option: Option, winner: Option) -> str:
    if not option.prediction.fits:
        return f"it {option.prediction.reason}"
    loss = 1 - option.samples_per_second / winner.samples_per_second
    if option.objection and loss < TIE_TOLERANCE:
        return option.objection
    if loss < 0 and option.prediction.tight:
        return f"{-loss:.1%} faster, but too close to the memory limit to be worth it"
    if loss < TIE_TOLERANCE:
        return "as fast, within what a prediction can tell"
    ours, theirs = _seconds_per_sample(winner), _seconds_per_sample(option)
    cause = max(theirs, key=lambda part: theirs[part] - ours.get(part, 0))
    extra = (theirs[cause] - ours.get(cause, 0)) * option.job.global_batch
    return f"{loss:.0%} slower, with {extra:.2g} s more a step in {part_name(cause)}"


def why_it_wins(plan: Plan, winner: Option) -> list[str]:
    time = winner.prediction.time
    shares = {part: seconds / winner.prediction.step_seconds for part, seconds in time.items()}
    largest = sorted(shares, key=shares.__getitem__, reverse=True)[:_PARTS_NAMED]
    named = [
        f"{shares[p]:.0%} {part_name(p)}" for p in largest if shares[p] > _SMALLEST_SHARE_NAMED
    ]
    sentences = [f"Its step is {', '.join(named)}."]
    own = strategy_of(winner.layout).family
    rivals = [o for o in plan.options if o.job.global_batch == winner.job.global_batch]
    behind = (o for o in rivals if o.can_win and strategy_of(o.layout).family != own)
    if rival := next(behind, None):
        name = strategy_of(rival.layout).name
        sentences.append(f"The best other strategy ({name}) is {why_slower(rival, winner)}.")
    faster = winner.samples_per_second * (1 + 2 * TIE_TOLERANCE)
    too_big = (o for o in rivals if not o.prediction.fits and o.samples_per_second > faster)
    if missed := next(too_big, None):
        sentences.append(f"The smallest faster layout {missed.prediction.reason}.")
    return sentences


def _seconds_per_sample(option: Option) -> dict[str, float]:
    return {part: s / option.job.global_batch for part, s in option.prediction.time.items()}
