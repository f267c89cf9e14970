"""Trials of the built-in decoder, with every replica running at once."""

import statistics
from dataclasses import dataclass
from typing import Any

from autotune.frameworks.engines.profile import engine
from autotune.jobs.serving.method import SteadyMethod
from autotune.jobs.serving.planner import Option
from autotune.specs.settings.serving import QUANTISED
from autotune.trials.classify import missing
from autotune.trials.command import Ending, Workload
from autotune.trials.context import TrialContext
from autotune.trials.launcher import Launcher
from autotune.trials.limit import Headway
from autotune.trials.load import ROUNDS
from autotune.trials.outcome import Outcome, Status


@dataclass(frozen=True)
class BuiltIn(SteadyMethod):
    name = ran = "builtin"

    def why_unable(self, launcher: str) -> str | None:
        model = self.plan.job.model
        if model.is_plain:
            return None
        return (
            f"the built-in decoder has only plain layers, and {model.short_name} has others; "
            "install the engine, or give your own command after --"
        )

    def refusal(self, option: Option) -> str | None:
        if option.layout.ep == option.layout.attention_dp == 1:
            return None
        return "the built-in decoder has no ep or attention_dp"

    @property
    def title(self) -> str:
        return "the built-in decoder"

    @property
    def _dtype(self) -> str:
        job = self.plan.job
        if job.precision not in QUANTISED:
            return job.precision
        return "fp32" if job.on_cpu else "bf16" if job.cluster.gpu.bf16 else "fp16"

    def notes(self, option: Option) -> list[str]:
        job = option.job
        differences = {
            "Every request of the trials had the workload's mean lengths.": job.workload,
            "The trials had no prefix cache, so they understate the job.": job.prefix_hit_rate,
            "The trials measured mean latencies.": job.percentile,
        }
        notes = [note for note, applies in differences.items() if applies]
        if job.engine != "builtin":
            notes.append(
                f"The built-in torch decoder stood in for {engine(job.engine).title}. It has no "
                "CUDA graphs or fused kernels, so the engine will be faster and gain more from tp."
            )
        if {job.precision, job.kv_precision} != {self._dtype}:
            notes.append(f"The built-in decoder kept its weights and KV cache in {self._dtype}.")
        return notes

    def run(self, option: Option, launcher: Launcher, context: TrialContext) -> Outcome:
        job, layout = option.job, option.layout
        replicas = min(layout.replicas, layout.concurrency)
        most = layout.max_batch
        if engine(job.engine).paged and option.prediction.fits:  # it would make the others wait
            most = min(most, option.prediction.memory.kv_capacity)
        batches = [min(most, (layout.concurrency + n) // replicas) for n in range(replicas)]
        spec = {
            "config": option.config(),
            "dtype": self._dtype,
            "batches": batches,
            "step_tokens": engine("builtin").step_tokens,
            "rounds": ROUNDS,
        }
        rounds: list[dict[str, float]] = []
        figures: dict[str, Any] = {}
        headway = Headway("round")

        def rate(seconds: float) -> float:
            return sum(batches) * job.output_tokens / seconds

        def on_event(event: dict[str, Any]) -> bool:
            if "seconds" not in event:
                figures.update(event)
                return False
            rounds.append(event)
            headway.advance()
            return context.report(rate(event["seconds"]))

        workload = Workload(
            module="autotune.workloads.decoder_trial",
            spec=spec,
            memory_limit_gib=job.cluster.memory_limit,
        )
        resources = self.resources(self.ranks(option), launcher)
        finished = launcher.run_workload(workload, context, resources, on_event)
        if failed := headway.failure(finished, has_timing=bool(rounds)):
            return failed
        if not rounds:
            return missing(finished, "a timed round")
        seconds, first = (
            statistics.median(each[key] for each in rounds)
            for key in ("seconds", "first_token_seconds")
        )
        # Those in flight without a place in the batch wait for whole rounds.
        # Under a stream they would not all come at once, so that wait would say nothing.
        if not job.request_rate:
            figures["ttft_ms"] = 1e3 * (first + seconds * (layout.concurrency / sum(batches) - 1))
        if job.output_tokens > 1:
            figures["tpot_ms"] = 1e3 * (seconds - first) / (job.output_tokens - 1)
        if warnings := headway.warnings(finished):
            figures["warnings"] = warnings
        stopped = finished.ending is Ending.STOPPED
        return Outcome(
            status=Status.SLOW if stopped else Status.OK,
            value=rate(seconds),
            samples=tuple(rate(each["seconds"]) for each in rounds),
            figures=figures,
            reason="its first rounds showed that it could not win" if stopped else "",
            log=finished.log,
        )
