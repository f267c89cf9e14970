"""A training trial that runs the user's own program and reads its log."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from autotune.errors import InvalidInput
from autotune.exporters.placeholders import FLAG_PLACEHOLDERS, PLACEHOLDERS, write_exports
from autotune.exporters.run import TrainingRun
from autotune.hardware.resolve import CLUSTER_KEYS
from autotune.inputs.values import choice
from autotune.models.shape import SHAPE_KEYS
from autotune.problems.training.logs import READERS, Pattern, Reader
from autotune.problems.training.steps import StepTimes
from autotune.trials import placeholders
from autotune.trials.classify import failure, missing
from autotune.trials.command import Command, Finished, Line, Resources, Stream
from autotune.trials.context import TrialContext
from autotune.trials.launcher import Launcher
from autotune.trials.outcome import Outcome, Status
from autotune.trials.rendezvous import NODE_PLACEHOLDERS

_CONFIG_KEYS = {*(f.name for f in fields(TrainingRun)), *SHAPE_KEYS, *CLUSTER_KEYS} - {"shape"}
_KNOWN = {*_CONFIG_KEYS, *PLACEHOLDERS, *NODE_PLACEHOLDERS, "global_batch", "nodes", "folder"}
_TRAINER_PLACEHOLDERS = {"training_args", "training_args_file"}
# Short steps are timed for this long, since the program's start-up has cost more than that anyway.
_SHORTEST_TIMING_SECONDS = 2.0
_MOST_READINGS = 500


class CommandTrials:
    def __init__(
        self,
        argv: Sequence[str],
        launcher: Launcher,
        *,
        log_format: str | None,
        metric_regex: str | None,
        steps: int,
        warmup: int,
    ) -> None:
        if isinstance(argv, str) or not argv:
            raise InvalidInput('command must be a list of arguments, as in ["python", "train.py"].')
        self._argv = [os.fspath(word) if isinstance(word, Path) else str(word) for word in argv]
        placeholders.check(self._argv, _KNOWN)
        self._names = placeholders.names_in(self._argv)
        for word in self._argv:
            for name in placeholders.names_in([word]) & set(FLAG_PLACEHOLDERS):
                if word != f"{{{name}}}":
                    raise InvalidInput(
                        f"{{{name}}} becomes many arguments, so it must stand alone."
                    )
        if log_format and metric_regex:
            raise InvalidInput("Give either log_format or metric_regex, not both.")
        self._pattern = Pattern.compile(metric_regex) if metric_regex else None
        self._format = choice("log_format", log_format, READERS) if log_format else None
        self._launcher = launcher
        self._steps = steps
        self._warmup = warmup

    def measure(
        self, config: Mapping[str, Any], resources: Resources, context: TrialContext
    ) -> Outcome:
        readers = self._readers(config["global_batch"], config["seq_len"], config["gpus"])
        log = _LogFollower(readers, config, self._steps, self._warmup, context.report)
        hints = [hint for reader in readers for hint in reader.hints]
        command = self._command(config, resources, context.folder)
        finished = self._launcher.run_command(command, context, resources, log.read, hints)

        if failed := log.failure(finished):
            return failed
        world_size = log.world_size or finished.world_size
        if world_size not in (None, resources.ranks):
            reason = (
                f"the program ran with a world size of {world_size}, not {resources.ranks}; "
                "give its launcher {gpus}, or {nodes} and {gpus_per_node}"
            )
            return Outcome(status=Status.FAILED, reason=reason, log=finished.log)
        outcome = log.outcome({"world_size": world_size} if world_size else {}, finished)
        return outcome or missing(finished, self._what_was_looked_for(log))

    def _readers(self, *job: int) -> list[Reader]:
        if self._pattern is not None:
            return [Pattern(self._pattern, *job)]
        readers = [READERS[name](*job) for name in ([self._format] if self._format else READERS)]
        if self._format or self._names & _TRAINER_PLACEHOLDERS:
            for reader in readers:
                reader.recognised = True
        return readers

    def _command(self, config: Mapping[str, Any], resources: Resources, folder: Path) -> Command:
        folder.mkdir(parents=True, exist_ok=True)
        exported, variables = write_exports(config, self._names, folder)
        values = {
            **dict.fromkeys(_CONFIG_KEYS),
            **config,
            **exported,
            **NODE_PLACEHOLDERS,
            "gpus_per_node": resources.local_ranks,
            "nodes": resources.nodes,
            "folder": folder.absolute(),
        }
        argv: list[str] = []
        for word in self._argv:
            flags = exported.get(word[1:-1]) if word.startswith("{") else None
            argv += flags if isinstance(flags, list) else [placeholders.fill(word, values)]
        if "PYTHONPATH" in variables and (own := os.environ.get("PYTHONPATH")):
            variables["PYTHONPATH"] += os.pathsep + own
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(resources.threads))
        # Python would otherwise hold back the lines that it prints to a pipe.
        env = {"PYTHONUNBUFFERED": "1", **threads, **variables}
        if resources.device == "cpu":
            env["CUDA_VISIBLE_DEVICES"] = ""
        return Command(argv, env=env, distributed=True)

    def _what_was_looked_for(self, log: "_LogFollower") -> str:
        if log.skipped:
            return "a step that fp16 did not skip"
        if self._pattern is not None:
            return f"a step's time, as {self._pattern.pattern} finds it,"
        formats = self._format or ", ".join(READERS)
        return f"a step's time (looked for: {formats}; --metric-regex reads any other log)"


class _LogFollower:
    """Follows every format at once. The first to give a step's time is the one that is used."""

    def __init__(
        self,
        readers: list[Reader],
        config: Mapping[str, Any],
        steps: int,
        warmup: int,
        report: Callable[[float], bool],
    ) -> None:
        self._global_batch = config["global_batch"]
        self._report = report
        self._times = {reader: StepTimes(steps, warmup, self._pass_on) for reader in readers}
        self._hints = {reader: [re.compile(hint) for hint in reader.hints] for reader in readers}
        self._leader: Reader | None = None
        self._reading: Reader | None = None
        self._first_step_at = 0.0

    @property
    def world_size(self) -> int | None:
        return next(filter(None, (reader.world_size for reader in self._times)), None)

    @property
    def skipped(self) -> bool:
        return any(times.skipped for times in self._times.values())

    def read(self, line: Line, stream: Stream) -> bool:
        """True once the program need not go on."""
        for reader, times in self._times.items():
            if not any(hint.search(line) for hint in self._hints[reader]):
                continue
            step = reader.read(line)
            self._reading = reader
            if step is not None and self._leader in (None, reader):
                times.add(step)
            if self._leader is None and reader.recognised and len(times):
                self._leader, self._first_step_at = reader, line.at
        if self._leader is None:
            return False
        times = self._times[self._leader]
        long_enough = abs(line.at - self._first_step_at) >= _SHORTEST_TIMING_SECONDS
        return times.too_slow or (times.enough and (long_enough or len(times) >= _MOST_READINGS))

    def _pass_on(self, seconds: float) -> bool:
        assert self._reading is not None
        return self._reading.recognised and self._report(seconds * self._scale(self._reading))

    def _scale(self, reader: Reader) -> float:
        return self._global_batch / reader.global_batch

    def failure(self, finished: Finished) -> Outcome | None:
        in_warmup = (r for r, times in self._times.items() if r.recognised and times.seen_any)
        reader = self._leader or next(in_warmup, None)
        return self._times[reader].failure(finished) if reader else failure(finished)

    def outcome(self, figures: dict[str, Any], finished: Finished) -> Outcome | None:
        readers = [reader for reader in self._times if reader.recognised]
        for name in ("peak_memory_gib", "tensor_memory_gib"):
            if known := [gib for reader in readers if (gib := getattr(reader, name))]:
                figures[name] = max(known)
        reader = self._leader or next((r for r in readers if r.whole_run_seconds), None)
        reader = reader or next((r for r in readers if self._times[r].seen_any), None)
        if reader is None:
            return None
        warnings = []
        if reader.global_batch != self._global_batch:
            warnings.append(
                f"The program ran a global batch of {reader.global_batch}, not "
                f"{self._global_batch}; its time was scaled. Pass it {{global_batch}}, or "
                "{micro_batch} and {accumulation}."
            )
        if self._leader or not reader.whole_run_seconds:
            figures |= {"warnings": warnings} if warnings else {}
            return self._times[reader].outcome(figures, finished, self._scale(reader))
        warnings.append("Only the Trainer's summary gave a time, and that includes the warm-up.")
        seconds = reader.whole_run_seconds * self._scale(reader)
        figures["warnings"] = warnings
        return Outcome(
            status=Status.OK, value=seconds, samples=(seconds,), figures=figures, log=finished.log
        )
