"""Watch a user's training job from inside its own Python processes.

A trial copies this file into a folder on PYTHONPATH as `sitecustomize.py`, beside `orders.json`.
It then runs in the user's environment, so it needs Python 3.9 and the standard library alone, and
patches each library only when the job imports it. It does three things:

- It applies the trial's settings, and keeps the job from saving, resuming or reporting.
- It describes the job and each optimizer step, as JSON lines in `reports/`, one file a rank.
- It ends the job inside the last step, before the script's own last lines.

Launchers and DataLoader workers load it too. They make no step, and so report nothing.
"""

from __future__ import annotations

import atexit
import collections
import copy
import functools
import importlib.machinery
import importlib.util
import inspect
import json
import math
import os
import random
import signal
import sys
import time
import weakref
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_SCRATCH = os.path.join(_FOLDER, "output")  # stands in for the job's output folder
_ENDED = 75  # not 0, so that a shell's `&&` and `set -e` go no further
_LINGER_SECONDS = 120  # for which a rank that has finished waits to be ended
_SEED = 0  # on every rank, so that ranks which make up or shuffle their data agree
_MOST_STEPS = 200
_WAITS_FOR_DATA = 0.05  # of its time, from which a job's loader has to reach a steady pace
_LONGEST_LEAD_SECONDS = 20.0
_SCANNED_SAMPLES = 1000
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "NEPTUNE_MODE": "debug",
    "MLFLOW_TRACKING_URI": "sqlite:///" + os.path.join(_FOLDER, "mlflow.db"),
}
_OUTPUT_FLAGS = ("output_dir", "out_dir", "save_dir")
_LIBRARIES = ("site-packages", "dist-packages", os.path.dirname(os.__file__), _FOLDER, "<")


class _Step:
    """What one rank did between two updates. Its tensors are read a step later.

    Reading them at once would wait for the GPU, and so undo its overlap with the next batch.
    """

    def __init__(self) -> None:
        self.wait_seconds = 0.0
        self.batches = self.samples = 0
        self.inputs: list[dict[str, Any]] = []
        self.losses: list[Any] = []
        self.identities: set[int] = set()  # of samples whose tokens are not known
        self.contents: list[Any] = []
        self.comparable = True  # another epoch may be cut or shuffled differently
        self.ended_at: Any = None

    def close(self) -> None:
        torch = sys.modules["torch"]

        def fetch(tensor: Any) -> Any:
            return tensor.to("cpu", non_blocking=tensor.is_cuda)

        self.inputs = [{key: fetch(each[key]) for key in each} for each in self.inputs]
        self.losses, self.contents = [*map(fetch, self.losses)], [*map(fetch, self.contents)]
        self.ended_at = time.perf_counter()
        self.sent = sys.modules["_single_rank"].take() if "_single_rank" in sys.modules else {}
        self.event = None
        if torch.cuda.is_initialized():
            self.event = torch.cuda.Event(enable_timing=True)
            self.event.record()

    def record(self, before: _Step | None) -> dict[str, Any]:
        seconds = before and self.ended_at - before.ended_at
        if self.event is not None:
            self.event.synchronize()
            if before and before.event is not None:
                seconds = before.event.elapsed_time(self.event) / 1000
        lengths, padded, checksum = [], [], 0
        content = sum(map(float, self.contents))
        for inputs in self.inputs:
            own, size, tokens, raw = _tokens_of(inputs)
            lengths += own
            padded.append(size)
            checksum += tokens
            content += raw
        return {
            "seconds": seconds,
            "wait_seconds": self.wait_seconds,
            "batches": self.batches,
            "samples": self.samples,
            "lengths": lengths,
            "padded_tokens": sum(padded),
            "widest_tokens": max(padded, default=0),
            "checksum": (sum(self.identities) or checksum) if self.comparable else None,
            "content": content,
            "loss": sum(map(float, self.losses)) if self.losses else None,
            **self.sent,
        }


def _tokens_of(inputs: dict[str, Any]) -> tuple[list[int], int, int, int]:
    """Returns the sequences' lengths, the tokens with padding, their checksum and their plain sum.

    The checksum ignores order and padding, so every split of the same samples has the same one.
    """
    torch, labels = sys.modules["torch"], inputs.get("labels")
    if "completion_ids" in inputs and "prompt_mask" in inputs:  # GRPO
        masks = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=-1)
        return masks.sum(-1).tolist(), masks.numel(), 0, 0
    lengths, padded, checksum, raw = [], 0, 0, 0
    for key in (key for key in inputs if key.endswith("input_ids") and inputs[key].dim() == 2):
        ids, positions = inputs[key].long(), inputs.get("position_ids")
        mask = inputs.get(key.replace("input_ids", "attention_mask"))
        has_mask = mask is not None and mask.shape == ids.shape
        real: Any = mask != 0 if has_mask else torch.ones_like(ids, dtype=torch.bool)
        if not has_mask and positions is not None and positions.shape == ids.shape:
            starts = (positions.flatten() == 0).nonzero().flatten().tolist()
            lengths += [b - a for a, b in zip(starts, [*starts[1:], ids.numel()])]  # noqa: B905
        else:
            lengths += real.sum(-1).tolist()
        padded += ids.numel()
        raw += int((ids * real).sum())
        if labels is not None and labels.shape == ids.shape:  # undoes a masked model's masks
            ids = torch.where(labels >= 0, labels.long(), ids)
        checksum += _squares((ids + 1) * real)
    if not padded and labels is not None:
        checksum = _squares((labels.long() + 1).clamp(min=0))
    return lengths, padded, checksum, raw


def _squares(values: Any) -> int:
    return int((values * values).sum())


class _Observer:
    """The state of this process. `driver` names what reports the steps, once one has."""

    def __init__(self, orders: dict[str, Any]) -> None:
        self.orders = orders
        self.settings: dict[str, Any] = orders["settings"]
        self.driver: str | None = None
        self.job: dict[str, Any] = {"places": {}}  # filled in as the job is set up
        self.output_folders: set[str] = set()
        self.step = _Step()
        self.count = 0  # of the steps that have ended
        self.resting_bytes = 0  # of the GPU after a backward pass: all but the activations
        self.cycle = 1  # steps after which the job's work repeats
        self.knows_its_end = False  # otherwise it is never run for longer than it has to be
        self._unreported: _Step | None = None
        self._reported: _Step | None = None
        self._records: list[dict[str, Any]] = []
        self._random_state: Any = None
        self._pid = os.getpid()
        self._is_exiting = False

    def begin(self, **job: Any) -> None:
        torch = sys.modules["torch"]
        self._pid = os.getpid()
        self._rank, ranks = 0, 1
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        if self.orders["single_rank"]:
            self._rank = 0  # whichever it stands in for
        # Only their checksum is reported, since they may hold secrets.
        words = [word for word in sys.argv[1:] if not word.startswith("--local_rank=")]
        words = words or sys.argv[:1]
        self.job |= {
            "driver": self.driver,
            "ranks": ranks,
            "local_ranks": int(os.environ.get("LOCAL_WORLD_SIZE", ranks)),
            "cores": _usable_cores(),
            "threads": torch.get_num_threads(),
            "device": "cuda" if torch.cuda.is_initialized() else "cpu",
            "argv": [len(words), zlib.crc32("\0".join(words).encode(errors="replace"))],
            **job,
        }
        if torch.cuda.is_initialized():
            card = torch.cuda.get_device_properties(torch.cuda.current_device())
            self.job |= {"gpu": card.name, "gpu_memory_gib": card.total_memory / 2**30}
        if self._rank == 0:
            self.report({"job": self.job})
        atexit.register(self._at_exit)

    def report(self, event: dict[str, Any]) -> None:
        path = os.path.join(_FOLDER, "reports", f"rank-{self._rank}-{self._pid}.jsonl")
        with open(path, "a") as file:  # closed each time, so that other nodes see it
            file.write(json.dumps({"rank": self._rank, **event}, default=str) + "\n")

    def saw_inputs(self, inputs: Any) -> None:
        if not self.count:  # tells random augmentation from a change to the training
            floats = (each for each in _tensors_in(inputs) if each.is_floating_point())
            self.step.contents += [each.detach().float().abs().sum() for each in floats]
        if isinstance(inputs, Mapping):
            ends = ("_ids", "_mask", "labels")
            kept = {k: v for k, v in inputs.items() if str(k).endswith(ends) and _is_tensor(v)}
            self.step.inputs.append({k: v for k, v in kept.items() if v.dim() <= 2})
            if self.driver is None:  # it may be reading all of its data before it trains
                del self.step.inputs[:-_MOST_STEPS]

    def end_step(self, last: bool = False) -> None:
        self.step.close()
        self._flush()
        self._unreported, self.step = self.step, _Step()
        self.count += 1
        if self.count == 1:
            # A job may answer the signal that ends a trial by saving a checkpoint.
            with suppress(ValueError):
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self.count <= 2:
            state, self._random_state = self._random_state, _random_state()
            if state not in (None, self._random_state):
                self.report({"draws_random": True})
        if window := self.orders.get("window"):
            if last or self.count >= window[1]:
                self.end()
        elif window := self._window():
            self.end(window)  # the other ranks may never report the step that has just ended
        elif last:
            self.end()

    def _window(self) -> list[int] | None:
        """Returns the steps to time, once they have been made. Later trials time the same ones."""
        warmup, steps = self.orders["warmup"], self.orders["steps"]
        timed = self._records[warmup:]
        if len(timed) < steps:
            return None
        seconds = sum(each["seconds"] for each in timed) / len(timed)
        waited = sum(each["wait_seconds"] for each in timed) / len(timed)
        if waited > _WAITS_FOR_DATA * seconds or self.job.get("dataloader_workers"):
            # Workers load ahead during the first step, which flatters the next ones.
            lead = self.orders["prefetched_batches"] / max(1, timed[0]["batches"])
            lead = math.ceil(min(lead, _LONGEST_LEAD_SECONDS / seconds))
            warmup, steps = max(warmup, lead), max(steps, 2 * lead)
        if self.knows_its_end:
            steps = max(steps, min(self.orders["seconds"] / seconds, _MOST_STEPS))
        made = len(self._records) - warmup
        return [warmup, warmup + made] if made >= steps and made % self.cycle == 0 else None

    def left_loop(self) -> None:
        """A plain loop that has finished with a loader may be about to save and end."""
        has_enough = self.count >= self.orders["warmup"] + self.orders["steps"]
        is_open = not (self.knows_its_end or self.orders["window"])
        if has_enough and is_open and os.getpid() == self._pid and not self._is_exiting:
            self.end()

    def end(self, window: list[int] | None = None) -> None:
        """Never returns. The tuner ends all the job's processes, and its shell script with them."""
        self._flush()
        if window is None:
            first = (self.orders.get("window") or [self.orders["warmup"]])[0]
            first = min(first, self.count - 1)
            cycles = (self.count - first) // self.cycle
            window = [self.count - cycles * self.cycle if cycles else first, self.count]
        self.report({"window": window})
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        time.sleep(_LINGER_SECONDS)
        os._exit(_ENDED)

    def _at_exit(self) -> None:
        self._is_exiting = True
        if os.getpid() == self._pid:
            with suppress(Exception):  # a GPU that has failed cannot be read
                self._flush()

    def _flush(self) -> None:
        if (step := self._unreported) is not None:
            record = step.record(self._reported)
            self._reported, self._unreported = step, None
            self.report({"step": len(self._records), **record, **_peak_memory(self.resting_bytes)})
            self._records.append(record)

    def redirected(self, folder: Any) -> str:
        """Notes one of the job's output folders, and returns the one that a trial gets instead."""
        if folder and os.path.abspath(folder) != _SCRATCH:
            self.output_folders.add(path := os.path.abspath(os.path.expanduser(folder)))
            if os.path.isdir(path):  # a script may count on it being there, or on it not
                os.makedirs(_SCRATCH, exist_ok=True)
        return _SCRATCH

    def note_place(self, name: str) -> None:
        """Remembers the line of the user's own code that is running, for the export to name."""
        frame: Any = sys._getframe(1)
        while frame and any(each in frame.f_code.co_filename for each in _LIBRARIES):
            frame = frame.f_back
        if frame and os.path.basename(os.path.dirname(frame.f_code.co_filename)) != "bin":
            place = f"{os.path.abspath(frame.f_code.co_filename)}:{frame.f_lineno}"
            self.job["places"].setdefault(name, place)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, sys.modules["torch"].Tensor)


def _tensors_in(batch: Any) -> list[Any]:
    if isinstance(batch, (Mapping, list, tuple)):
        items = batch.values() if isinstance(batch, Mapping) else batch
        return [tensor for item in items for tensor in _tensors_in(item)]
    return [batch] if _is_tensor(batch) and not (batch.is_sparse or batch.is_nested) else []


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _peak_memory(resting_bytes: int) -> dict[str, float]:
    cuda = sys.modules["torch"].cuda
    if cuda.is_initialized():
        return {
            "peak_memory_gib": cuda.max_memory_reserved() / 2**30,
            "tensor_memory_gib": cuda.max_memory_allocated() / 2**30,
            "resting_memory_gib": resting_bytes / 2**30,
        }
    if sys.platform == "win32":
        return {}
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return {"peak_memory_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30}


def _random_state() -> Any:
    torch = sys.modules["torch"]
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state())
    return [state.tolist() for state in states]


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces `owner.name`, if it exists, with a function that gets the original first."""

    def replace(new: Callable[..., Any]) -> None:
        if (original := getattr(owner, name, None)) is None:
            return

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return new(original, *args, **kwargs)

        setattr(owner, name, wrapper)

    return replace


def _disable(owner: Any, *names: str) -> None:
    for name in names:
        _around(owner, name)(lambda *args, **kwargs: None)


def _override(owner: Any, name: str, **values: Any) -> None:
    """Makes every call of `owner.name` take these arguments. A function maps the given value."""

    @_around(owner, name)
    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        signature = inspect.signature(original)
        bound = signature.bind(*args, **kwargs)
        for key in values.keys() & signature.parameters.keys():
            value = values[key]
            bound.arguments[key] = value(bound.arguments.get(key)) if callable(value) else value
        return original(*bound.args, **bound.kwargs)


# Any PyTorch loop


def _patch_torch(observer: _Observer, torch: Any) -> None:
    torch.manual_seed(_SEED)  # a script may build its model before it seeds, or never seed
    _patch_data_loaders(observer, torch.utils.data.dataloader)
    if place := observer.orders["single_rank"]:
        importlib.import_module("_single_rank").stand_in(**place)
    first_optimizer: list[Any] = []

    def after_update(optimizer: Any, *_: Any) -> None:
        if observer.driver is None:
            observer.driver = "loop"
            first_optimizer.append(optimizer)
            groups = optimizer.param_groups
            observer.begin(trained_parameters=sum(p.numel() for g in groups for p in g["params"]))
        if first_optimizer and optimizer is first_optimizer[0]:
            observer.end_step()

    # torch.optim deletes its name for the module.
    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(after_update)

    @_around(torch.autograd, "backward")
    def backward(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        is_loss = _is_tensor(tensors) and tensors.numel() == 1
        if is_loss and observer.driver in (None, "loop", "deepspeed"):
            observer.step.losses.append(tensors.detach())
        return original(tensors, *args, **kwargs)

    @_around(torch, "set_num_threads")
    def set_num_threads(original: Any, threads: int) -> None:
        observer.note_place("threads")
        original(observer.settings.get("threads", threads))

    @_around(torch, "save")
    def save(original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if not (observer.count and isinstance(f, (str, os.PathLike))):
            original(obj, f, *args, **kwargs)  # a cache of the data, or a file that is open already
        elif observer.count > observer.orders["warmup"]:
            observer.end()  # what follows a save may delete older ones


def _patch_data_loaders(observer: _Observer, module: Any) -> None:
    places: Any = weakref.WeakKeyDictionary()

    @_around(module.DataLoader, "__init__")
    def create(original: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        observer.note_place("loader")
        places[loader] = observer.job["places"].pop("loader", None)

    @_around(module.DataLoader, "_get_iterator")
    def get_iterator(original: Any, loader: Any) -> Any:
        # Each worker runs the whole of an iterable dataset, so their number changes the data.
        streams = isinstance(loader.dataset, module.IterableDataset)
        if "dataloader_workers" in observer.settings and observer.driver != "trainer":
            loader.num_workers = observer.settings["dataloader_workers"]
            loader.prefetch_factor = loader.prefetch_factor or 2
            loader.timeout = loader.timeout if loader.num_workers else 0
        if not observer.count:
            observer.job |= {"dataloader_workers": loader.num_workers, "streams": streams}
            observer.job["places"]["dataloader_workers"] = places.get(loader)
        iterator = original(loader)
        weakref.finalize(iterator, observer.left_loop).atexit = False  # as after a `break`
        return iterator

    @_around(module._BaseDataLoaderIter, "_next_index")
    def next_index(original: Any, iterator: Any) -> Any:
        index = original(iterator)
        vars(iterator).setdefault("_observed_indices", collections.deque()).append(index)
        return index

    @_around(module._BaseDataLoaderIter, "__next__")
    def next_batch(original: Any, iterator: Any) -> Any:
        began_at, step = time.perf_counter(), observer.step
        first_step = vars(iterator).setdefault("_observed_from", observer.count)
        try:
            batch = original(iterator)
        except StopIteration:
            observer.left_loop()
            iterator._observed_from = math.inf  # persistent workers use it for the next epoch
            raise
        step.wait_seconds += time.perf_counter() - began_at
        step.batches += 1
        indices = vars(iterator).get("_observed_indices")
        index = indices.popleft() if indices else None
        if observer.driver != "trainer":
            observer.saw_inputs(batch)
            tensors = [each for each in _tensors_in(batch) if each.dim()]
            listed = index if isinstance(index, list) else None
            step.samples += len(listed or (tensors[0] if tensors else [None]))
            step.identities.update(map(_identity, filter(_is_index, listed or [index])))
            step.comparable &= first_step == 0
        return batch


def _is_index(value: Any) -> bool:
    return isinstance(value, int)


def _identity(value: Any) -> int:
    return zlib.crc32(repr(value).encode())


def _patch_numpy(observer: _Observer, numpy_random: Any) -> None:
    numpy_random.seed(_SEED)
    seeds = random.Random(_SEED)  # as for `datasets`' shuffle without a seed

    @_around(numpy_random, "default_rng")
    def default_rng(original: Any, seed: Any = None) -> Any:
        return original(seeds.getrandbits(32) if seed is None else seed)


def _patch_deepspeed(observer: _Observer, module: Any) -> None:
    """Under ZeRO, torch's own hook fires for each group of parameters."""

    @_around(module.DeepSpeedEngine, "step")
    def step(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
        if observer.driver is None:
            observer.driver = "deepspeed"
            observer.begin(global_batch=engine.train_batch_size())
        before = engine.global_steps
        result = original(engine, *args, **kwargs)
        if observer.driver == "deepspeed" and engine.global_steps > before:
            observer.end_step()
        return result

    _disable(module.DeepSpeedEngine, "save_checkpoint", "save_16bit_model")


def _patch_launcher(observer: _Observer, module: Any) -> None:
    """For a single rank, torchrun and accelerate start one process, and wait for no other node."""

    @_around(module, "launch_agent")
    def launch_agent(original: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        if observer.orders["single_rank"]:
            if config.max_nodes > 1:
                config.rdzv_backend, config.rdzv_endpoint = "static", "127.0.0.1:0"
            config.min_nodes = config.max_nodes = config.nproc_per_node = 1
            config.rdzv_configs["rank"] = 0
            os.environ.setdefault("OMP_NUM_THREADS", "1")  # as it does for several ranks
        return original(config, *args, **kwargs)


def _patch_argparse(observer: _Observer, argparse: Any) -> None:
    @_around(argparse.ArgumentParser, "parse_known_args")
    def parse(original: Any, parser: Any, *args: Any, **kwargs: Any) -> Any:
        namespace, rest = original(parser, *args, **kwargs)
        if "torch" in sys.modules:
            for name in _OUTPUT_FLAGS:
                if isinstance(folder := getattr(namespace, name, None), (str, os.PathLike)):
                    scratch: Any = type(folder)
                    setattr(namespace, name, scratch(observer.redirected(folder)))
            for name in ("push_to_hub", "resume_from_checkpoint"):
                if getattr(namespace, name, None):
                    setattr(namespace, name, False if name == "push_to_hub" else None)
            if hasattr(namespace, "dataloader_num_workers"):
                observer.job["takes_flags"] = True
            if hasattr(namespace, "tensor_model_parallel_size"):
                _change_megatron_arguments(observer, namespace)
        return namespace, rest


def _patch_lightning(observer: _Observer, module: Any) -> None:
    package = module.__name__.removesuffix(".trainer.trainer")

    def kept(callbacks: Any) -> list[Any]:
        own = sys.modules[f"{package}.callbacks"]
        listed = callbacks if isinstance(callbacks, list) else [callbacks] if callbacks else []
        return [
            each for each in listed if not isinstance(each, (own.Checkpoint, own.EarlyStopping))
        ]

    _override(
        module.Trainer,
        "__init__",
        callbacks=kept,
        logger=lambda _: sys.modules[f"{package}.loggers.logger"].DummyLogger(),
        default_root_dir=observer.redirected,
        enable_checkpointing=False,
        limit_val_batches=0,
        num_sanity_val_steps=0,
    )
    _override(module.Trainer, "fit", ckpt_path=None)
    _disable(module.Trainer, "save_checkpoint")

    @_around(module.Trainer, "fit")
    def fit(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if observer.count:
            observer.end()


def _patch_accelerate(observer: _Observer, module: Any) -> None:
    _override(module.Accelerator, "__init__", log_with=None)
    _disable(module.Accelerator, "save_state", "save_model")


def _patch_wandb(observer: _Observer, wandb: Any) -> None:
    _override(wandb, "init", mode="disabled")


def _patch_tensorboard(observer: _Observer, module: Any) -> None:
    _override(module.SummaryWriter, "__init__", log_dir=_SCRATCH)


def _patch_hub(observer: _Observer, module: Any) -> None:
    _disable(module.PushToHubMixin, "push_to_hub")


def _patch_saving(observer: _Observer, module: Any) -> None:
    """Scripts often write their tokenizer or config to the output folder before they train."""

    def moved(folder: Any) -> Any:
        path = os.path.abspath(folder) + os.sep
        inside = any(path.startswith(each + os.sep) for each in observer.output_folders)
        return _SCRATCH if inside or observer.count else folder

    for each in list(vars(module).values()):
        is_own = isinstance(each, type) and each.__module__ == module.__name__
        if is_own and inspect.isfunction(vars(each).get("save_pretrained")):
            _override(each, "save_pretrained", save_directory=moved)


# The Trainer of transformers, and all that is built on it

_TRAINER_ARGUMENTS = {
    "micro_batch": "per_device_train_batch_size",
    "accumulation": "gradient_accumulation_steps",
    "dataloader_workers": "dataloader_num_workers",
}
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")  # the newer name first


def _patch_training_arguments(observer: _Observer, module: Any) -> None:
    """Later than this, DeepSpeed and GRPO have derived their batches from the old values."""

    @_around(module.TrainingArguments, "__post_init__")
    def post_init(original: Any, args: Any) -> None:
        observer.note_place("arguments")
        _make_harmless(observer, args)
        _change_arguments(observer, args)
        _change_sharding(observer.settings, args)
        original(args)


def _make_harmless(observer: _Observer, args: Any) -> None:
    """Saving and evaluation are stopped as they fall due, since other arguments depend on them."""
    args.output_dir = observer.redirected(args.output_dir)
    args.report_to, args.push_to_hub, args.resume_from_checkpoint = [], False, None
    for name, value in (
        ("logging_dir", None),
        ("eval_on_start", False),
        ("enable_jit_checkpoint", False),
    ):
        if getattr(args, name, None):
            setattr(args, name, value)


def _change_arguments(observer: _Observer, args: Any) -> None:
    settings = observer.settings
    # A job that gives the older name must not be told to give the newer one too.
    named = [name for name in _CHECKPOINTING if hasattr(args, name)]
    used = next((name for name in named if getattr(args, name)), None)
    observer.job.setdefault("checkpointing_argument", used or named[0])
    observer.job.setdefault("recomputes_by_argument", bool(used))
    fixed = getattr(args, "steps_per_generation", None)
    observer.job.setdefault("fixes_generation_steps", bool(fixed))
    if "micro_batch" in settings and fixed:
        # GRPO counts these in micro-batches, and its generation batch is part of the algorithm.
        completions = args.steps_per_generation * args.per_device_train_batch_size
        args.steps_per_generation = completions // settings["micro_batch"]
    changes = {name: settings[key] for key, name in _TRAINER_ARGUMENTS.items() if key in settings}
    if "recompute" in settings:
        changes |= dict.fromkeys(_CHECKPOINTING, settings["recompute"] == "full")
    if settings.get("dataloader_workers") == 0:
        changes |= {"dataloader_prefetch_factor": None, "dataloader_persistent_workers": False}
    if (grouped := observer.orders["arguments"].get("group_by_length")) is not None:
        changes["train_sampling_strategy"] = "group_by_length" if grouped else "random"
    for name, value in (changes | observer.orders["arguments"]).items():
        if hasattr(args, name):
            setattr(args, name, value)


def _change_sharding(settings: dict[str, Any], args: Any) -> None:
    """Changes whichever of the Trainer's arguments and accelerate's variables the job uses."""
    environ, zero, offload = os.environ, settings.get("zero"), settings.get("offload")
    if not settings.keys() & {"zero", "offload", "micro_batch"}:
        return
    if args.fsdp:
        config = args.fsdp_config = _loaded(args.fsdp_config or {})
        words = args.fsdp.split() if isinstance(args.fsdp, str) else args.fsdp
        words = [getattr(w, "value", w) for w in words] if isinstance(words, list) else None
        if zero is not None:
            strategy = "full_shard" if zero == 3 else "shard_grad_op"
            old = str(config.pop("fsdp_reshard_after_forward", config.get("reshard_after_forward")))
            is_first = "shard" in old.lower() or 1 in (
                config.get("version"),
                config.get("fsdp_version"),
            )
            if words is None or old != "None":
                config["reshard_after_forward"] = strategy if is_first else zero == 3
            words = words and [strategy if "shard" in each else each for each in words]
        if offload is not None:
            config["cpu_offload"] = offload != "none"
            words = words and [each for each in words if each != "offload"]
            words = [*words, "offload"] if words and offload != "none" else words
        args.fsdp = " ".join(words) if words else args.fsdp
    elif environ.get("ACCELERATE_USE_FSDP") == "true":
        if zero is not None:
            strategy = "FULL_SHARD" if zero == 3 else "SHARD_GRAD_OP"
            is_first = environ.get("FSDP_VERSION", "1") == "1"
            environ["FSDP_SHARDING_STRATEGY"] = strategy
            environ["FSDP_RESHARD_AFTER_FORWARD"] = strategy if is_first else str(zero == 3)
        if offload is not None:
            environ["FSDP_OFFLOAD_PARAMS"] = str(offload != "none")
    elif args.deepspeed or (zero and environ.get("ACCELERATE_USE_DEEPSPEED") != "true"):
        new = {
            "bf16": {"enabled": "auto"},
            "fp16": {"enabled": "auto"},
            "gradient_clipping": "auto",
        }
        args.deepspeed = _changed_deepspeed(_loaded(args.deepspeed or new), zero, offload)
    elif environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none") != "none":
        config = _loaded(environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"])
        path = os.path.join(_FOLDER, f"deepspeed-{os.getpid()}.json")
        changed = _changed_deepspeed(config, zero, offload)
        with open(path, "w") as file:
            json.dump(changed, file)
        environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"] = path
    elif environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        environ["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"] = str(args.gradient_accumulation_steps)
        if zero is not None:
            environ["ACCELERATE_DEEPSPEED_ZERO_STAGE"] = str(zero)
            environ["ACCELERATE_DEEPSPEED_ZERO3_INIT"] = str(zero == 3)
        if offload is not None:
            for part, device in _offload_devices(offload).items():
                environ[f"ACCELERATE_DEEPSPEED_{part.upper()}_DEVICE"] = device


def _loaded(config: Any) -> dict[str, Any]:
    """Returns a copy of a config that is given as a dict, as JSON or as the path of a file."""
    if isinstance(config, dict):
        return copy.deepcopy(config)
    if str(config).startswith("{"):
        return json.loads(config)
    with open(config, encoding="utf-8") as file:
        return json.load(file)


def _offload_devices(offload: str) -> dict[str, str]:
    return {
        "offload_optimizer": "none" if offload == "none" else "cpu",
        "offload_param": "cpu" if offload == "full" else "none",
    }


def _changed_deepspeed(config: dict[str, Any], zero: Any, offload: Any) -> dict[str, Any]:
    batches = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    config |= dict.fromkeys(batches, "auto")  # DeepSpeed refuses numbers that are not the Trainer's
    sharding = config.setdefault("zero_optimization", {})
    if zero is not None:
        sharding["stage"] = zero
    if offload is not None:
        for part, device in _offload_devices(offload).items():
            sharding[part] = sharding.get(part, {}) | {"device": device}
    return config


def _patch_trainer(observer: _Observer, module: Any) -> None:
    trainer_class = module.Trainer
    _disable(trainer_class, "save_model", "_save_checkpoint", "push_to_hub", "init_hf_repo")

    @_around(trainer_class, "evaluate")
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        return collections.defaultdict(lambda: math.nan)  # the script may print any of its metrics

    @_around(trainer_class, "__init__")
    def create(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        for each in (*args, *kwargs.values()):
            if isinstance(each, module.TrainingArguments):  # the script may have changed it since
                _make_harmless(observer, each)
        original(trainer, *args, **kwargs)

    @_around(trainer_class, "train")
    def train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        observer.driver, observer.knows_its_end = "trainer", True
        _make_harmless(observer, trainer.args)
        # LLaMA-Factory, Axolotl and peft turn it on as they load the model.
        observer.job["recomputes_on_load"] = _recomputes(trainer.model)
        if observer.settings.get("recompute") == "none" and _recomputes(trainer.model):
            names = (f"{name}_disable" for name in _CHECKPOINTING)
            getattr(trainer.model, next(n for n in names if hasattr(trainer.model, n)))()
        handler = trainer.callback_handler
        handler.callbacks = [each for each in handler.callbacks if not _is_tracker(each)]
        trainer.add_callback(_callback(observer, trainer, module.TrainerCallback))
        _watch_batches(observer, trainer)
        kwargs.pop("resume_from_checkpoint", None)
        return original(trainer, None, *args[1:], **kwargs)


def _is_tracker(callback: Any) -> bool:
    homes = ("transformers.integrations", "swanlab", "wandb", "dvclive", "neptune")
    return any(each.__module__.startswith(homes) for each in type(callback).__mro__)


def _recomputes(model: Any) -> bool:
    return any(vars(each).get("gradient_checkpointing") is True for each in model.modules())


def _watch_batches(observer: _Observer, trainer: Any) -> None:
    @_around(trainer, "training_step")
    def training_step(original: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(inputs, list):  # GRPO's prompts, whose completions are still to be sampled
            observer.step.identities.update(_identity(each.get("prompt")) for each in inputs)
        else:
            observer.saw_inputs(inputs)
        loss = original(model, inputs, *args, **kwargs)
        observer.step.losses.append(loss.detach().sum())
        if loss.is_cuda and observer.count == 1:
            observer.resting_bytes = sys.modules["torch"].cuda.memory_allocated()
        return loss

    if hasattr(trainer.args, "num_generations"):

        @_around(trainer, "compute_loss")
        def compute_loss(original: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            observer.saw_inputs(inputs)
            return original(model, inputs, *args, **kwargs)


def _callback(observer: _Observer, trainer: Any, base: Any) -> Any:
    class Callback(base):
        def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
            period = (getattr(args, "steps_per_generation", 0) or 0) * getattr(
                args, "num_iterations", 1
            )
            accumulation = args.gradient_accumulation_steps
            observer.cycle = max(1, period // math.gcd(period, accumulation))
            observer.step = _Step()
            observer.begin(**_describe_trainer(observer, trainer))

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            self.on_epoch_end(args, state, control)
            observer.step.comparable = (state.epoch or 0) < 1
            observer.end_step(control.should_training_stop or state.global_step >= state.max_steps)

        def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_save = control.should_evaluate = False

    @_around(trainer.callback_handler, "on_train_end")
    def on_train_end(*args: Any) -> None:
        observer.end()  # the data ran out early, and the other callbacks may save

    return Callback()


def _describe_trainer(observer: _Observer, trainer: Any) -> dict[str, Any]:
    args, model = trainer.args, trainer.model
    config: Any = getattr(model, "config", None)
    parameters = list(model.parameters())
    batch_norm = sys.modules["torch"].nn.modules.batchnorm._BatchNorm
    replicas = args.world_size // max(1, getattr(trainer, "get_tp_size", lambda: 1)())
    total = getattr(trainer, "get_total_train_batch_size", None)
    per_pass = args.train_batch_size * replicas
    adapter = next(iter(getattr(model, "peft_config", {}).values()), None)
    targets = getattr(adapter, "target_modules", None)
    wanted = (
        *observer.orders["asked_arguments"],
        *("optim", "torch_compile", "use_liger_kernel", "auto_find_batch_size", "max_length"),
        *("packing", "padding_free", "group_by_length", "train_sampling_strategy"),
        *("pad_to_multiple_of", "precompute_ref_log_probs", "beta", "use_vllm", "vllm_mode"),
        *("num_generations", "generation_batch_size", "num_iterations", "max_completion_length"),
        *("dataloader_prefetch_factor", "dataloader_persistent_workers", "steps_per_generation"),
    )
    arguments = {name: getattr(args, name) for name in wanted if hasattr(args, name)}
    if "train_sampling_strategy" in arguments:
        arguments["group_by_length"] = args.train_sampling_strategy == "group_by_length"
    return {
        "classes": [f"{each.__module__}.{each.__name__}" for each in type(trainer).__mro__],
        "arguments_class": type(args).__name__,
        "arguments": arguments,
        "model_class": getattr(config, "model_type", None) or type(model).__name__,
        "transformers_release": int(sys.modules["transformers"].__version__.split(".")[0]),
        "hf_config": config.to_dict() if hasattr(config, "to_diff_dict") else None,
        "attention": getattr(config, "_attn_implementation", None),
        "parameters": sum(getattr(p, "ds_numel", p.numel()) for p in parameters),
        "precision": "bf16" if args.bf16 else "fp16" if args.fp16 else _widest(parameters),
        "weight_bits": _quantised_bits(model),
        "lora_rank": getattr(adapter, "r", 0),
        "lora_targets": sorted(targets) if isinstance(targets, (set, list)) else [],
        "has_reference_model": getattr(trainer, "ref_model", None) is not None,
        "gpus": args.world_size * max(1, args.n_gpu),
        "global_batch": total(args) if total else per_pass * args.gradient_accumulation_steps,
        **{key: getattr(args, name) for key, name in _TRAINER_ARGUMENTS.items()},
        "recompute": "full" if _recomputes(model) else "none",
        "can_recompute": bool(getattr(model, "supports_gradient_checkpointing", False)),
        "has_batch_norm": any(isinstance(each, batch_norm) for each in model.modules()),
        "averages_over_step": bool(getattr(trainer, "model_accepts_loss_kwargs", False)),
        "has_deepspeed": importlib.util.find_spec("deepspeed") is not None,
        **_describe_sharding(trainer),
        **_describe_data(trainer.train_dataset),
    }


def _widest(parameters: list[Any]) -> str:
    names = {str(each.dtype) for each in parameters}
    return "bf16" if "torch.bfloat16" in names else "fp16" if "torch.float16" in names else "fp32"


def _quantised_bits(model: Any) -> int | None:
    return next((n for n in (4, 8) if getattr(model, f"is_loaded_in_{n}bit", False)), None)


def _describe_sharding(trainer: Any) -> dict[str, Any]:
    state = trainer.accelerator.state
    if trainer.is_deepspeed_enabled:
        sharding = state.deepspeed_plugin.deepspeed_config.get("zero_optimization", {})
        optimizer, parameters = (
            (sharding.get(part) or {}).get("device", "none") != "none"
            for part in ("offload_optimizer", "offload_param")
        )
        offload = "full" if parameters else "optimizer" if optimizer else "none"
        return {"sharding": "deepspeed", "zero": sharding.get("stage", 0), "offload": offload}
    if trainer.is_fsdp_enabled:
        plugin = state.fsdp_plugin
        strategy = str(plugin.sharding_strategy or plugin.reshard_after_forward)
        offloads = getattr(plugin.cpu_offload, "offload_params", None) or (
            type(plugin.cpu_offload).__name__ == "CPUOffloadPolicy"
        )
        own = {"recompute": "full", "can_recompute": False}  # the Trainer's must not be added
        return {
            "sharding": "hybrid" if "HYBRID" in strategy else "fsdp",
            "zero": 2 if strategy == "False" or "GRAD_OP" in strategy or "ZERO2" in strategy else 3,
            "offload": "full" if offloads else "none",
            **(own if plugin.activation_checkpointing else {}),
        }
    return {"sharding": None, "zero": 0, "offload": "none"}


def _describe_data(dataset: Any) -> dict[str, Any]:
    """Memory has to hold the longest samples, which a trial's few steps seldom meet."""
    with suppress(Exception):  # only data that is tokenised already can be read without effects
        if isinstance(dataset, list) or dataset.format["type"] != "custom":
            stride = -(-len(dataset) // _SCANNED_SAMPLES)
            rows = (dataset[index] for index in range(0, len(dataset), stride))
            return {"lengths": [len(row["input_ids"]) for row in rows], "all_seen": stride == 1}
    return {}


def _patch_axolotl(observer: _Observer, module: Any) -> None:
    """Axolotl writes, resumes and reports by its own config, before there is a Trainer."""

    @_around(module, "load_cfg")
    def load_cfg(original: Any, *args: Any, **kwargs: Any) -> Any:
        config = original(*args, **kwargs | {"output_dir": _SCRATCH, "strict": False})
        for key in ("resume_from_checkpoint", "auto_resume_from_checkpoints", "hub_model_id"):
            config[key] = None
        for tracker in ("wandb", "mlflow", "comet", "tensorboard", "trackio"):
            config[f"use_{tracker}"] = False
        return config


# Megatron-LM

_MEGATRON_ARGUMENTS = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "micro_batch": "micro_batch_size",
    "sequence_parallel": "sequence_parallel",
    "dataloader_workers": "num_workers",
}
_MEGATRON_SHAPE = {
    "layers": "num_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "ffn_hidden": "ffn_hidden_size",
    "vocab": "vocab_size",
    "experts": "num_experts",
    "seq_len": "seq_length",
}
_MEGATRON_STAGES = (
    "num_layers_per_virtual_pipeline_stage",
    "num_virtual_stages_per_pipeline_rank",
    "pipeline_model_parallel_layout",
    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",
)


def _change_megatron_arguments(observer: _Observer, args: Any) -> None:
    settings = observer.settings
    for name in ("save", "load", "save_interval", "tensorboard_dir", "wandb_project"):
        setattr(args, name, None)
    args.eval_iters = 0
    if observer.orders["single_rank"]:
        args.fake_process_group = args.moe_router_force_load_balancing = True
    for key, name in _MEGATRON_ARGUMENTS.items():
        setattr(args, name, settings.get(key, getattr(args, name, None)))
    if "zero" in settings:
        args.use_distributed_optimizer = bool(settings["zero"])
    if recompute := settings.get("recompute"):
        full = recompute == "full"
        args.recompute_activations = False
        args.recompute_granularity = None if recompute == "none" else recompute
        args.recompute_method, args.recompute_num_layers = ("uniform", 1) if full else (None, None)
    selective = "selective" if getattr(args, "recompute_activations", False) else "none"
    if not getattr(args, "global_batch_size", None):  # then it would change with the layout
        return
    shape = {key: getattr(args, name, None) for key, name in _MEGATRON_SHAPE.items()}
    is_grouped = getattr(args, "group_query_attention", False)
    observer.job |= {
        **{key: getattr(args, name) for key, name in _MEGATRON_ARGUMENTS.items()},
        "shape": shape
        | {"family": "llama" if getattr(args, "swiglu", False) else "gpt"}
        | {"kv_heads": getattr(args, "num_query_groups", None) if is_grouped else None},
        "precision": next((p for p in ("bf16", "fp16") if getattr(args, p, False)), "fp32"),
        "has_own_stages": any(getattr(args, name, None) for name in _MEGATRON_STAGES),
        "cp": getattr(args, "context_parallel_size", 1),
        "ep": getattr(args, "expert_model_parallel_size", 1),
        "zero": int(bool(getattr(args, "use_distributed_optimizer", False))),
        "recompute": getattr(args, "recompute_granularity", None) or selective,
        "global_batch": args.global_batch_size,
        "sharding": "megatron",
    }


def _patch_megatron(observer: _Observer, module: Any) -> None:
    @_around(module, "train_step")
    def train_step(original: Any, *args: Any, **kwargs: Any) -> Any:
        if observer.driver is None:
            observer.driver = "megatron"
            observer.begin()
        result = original(*args, **kwargs)
        # Its ranks read the same samples several times over, as often as the layout makes them.
        observer.step.inputs, observer.step.comparable = [], False
        observer.end_step()
        return result


_PATCHES: dict[str, Callable[[_Observer, Any], None]] = {
    "torch": _patch_torch,
    "torch.distributed.launcher.api": _patch_launcher,
    "numpy.random": _patch_numpy,
    "argparse": _patch_argparse,
    "deepspeed.runtime.engine": _patch_deepspeed,
    "accelerate.accelerator": _patch_accelerate,
    "lightning.pytorch.trainer.trainer": _patch_lightning,
    "pytorch_lightning.trainer.trainer": _patch_lightning,
    "wandb": _patch_wandb,
    "torch.utils.tensorboard.writer": _patch_tensorboard,
    "transformers.training_args": _patch_training_arguments,
    "transformers.trainer": _patch_trainer,
    "transformers.utils.hub": _patch_hub,
    "transformers.configuration_utils": _patch_saving,
    "transformers.modeling_utils": _patch_saving,
    "transformers.processing_utils": _patch_saving,
    "transformers.tokenization_utils_base": _patch_saving,
    "peft.peft_model": _patch_saving,
    "axolotl.cli.config": _patch_axolotl,
    "megatron.training.training": _patch_megatron,
}


class _ImportHook:
    """Finds a module as the other finders would, and patches it as soon as it has loaded."""

    def __init__(self, observer: _Observer) -> None:
        self._observer = observer
        self._finding: set[str] = set()  # another hook may ask all the finders, as we do

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _PATCHES or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = (each for each in sys.meta_path if hasattr(each, "find_spec"))
            spec = next(
                filter(None, (each.find_spec(name, path, target) for each in finders)), None
            )
        finally:
            self._finding.remove(name)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):

            @_around(spec.loader, "exec_module")
            def exec_module(original: Any, module: Any) -> None:
                original(module)
                _PATCHES[name](self._observer, module)

        return spec


def _start() -> None:
    with open(os.path.join(_FOLDER, "orders.json")) as file:
        observer = _Observer(json.load(file))
    os.environ.update(_TRACKERS_OFF)
    if threads := observer.settings.get("threads"):  # a launch script may have set its own
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
    if place := observer.orders["single_rank"]:  # a script may read these before it imports torch
        if os.environ.get("LOCAL_RANK", "0") != "0":  # another launcher has started all its ranks
            os._exit(0)
        os.environ.update(RANK=str(place["rank"]), WORLD_SIZE=str(place["ranks"]), LOCAL_RANK="0")
    random.seed(_SEED)
    sys.meta_path.insert(0, _ImportHook(observer))
    for name in _PATCHES.keys() & sys.modules.keys():
        _PATCHES[name](observer, sys.modules[name])


def _load_hidden_sitecustomize() -> None:
    """Python loads only the first on its path, and Debian, for one, has its own."""
    others = [each for each in sys.path if os.path.abspath(each) != _FOLDER]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    _start()
    _load_hidden_sitecustomize()
