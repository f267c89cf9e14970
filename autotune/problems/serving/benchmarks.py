"""The engines' own benchmarks: how each is started, and where it puts the generated tokens' rate.

Each also reports a rate that counts the prompts. That one is never read.
"""

import json
import re
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.exporters.base import Export, flags
from autotune.exporters.engines.deployment import Deployment

Figures = dict[str, float]
THROUGHPUT = "output_tokens_per_second"

# Sources: vLLM 0.35.0, SGLang 1.0.1, llama.cpp build 9222, and TensorRT-LLM issues 260 and 5872.
ENGINE_OOM = (
    r"Executor creation failed due to insufficient GPU memory",
    r"CUDA runtime error in .*: out of memory",
    r"No available memory for the cache blocks",
    r"KV cache is needed, which is larger than the available KV cache memory",
    r"is larger than the maximum number of tokens that can be stored in KV cache",  # older vLLM
    r"Cannot auto-fit max_model_len: not enough GPU memory",
    r"Not enough memory\. Please try to increase --mem-fraction-static",
    r"Loaded weights leave no GPU memory for the KV cache",
    r"(Prefill|Decode) out of memory\.|Out of memory\. Try to lower your batch size",
    r"cudaMalloc failed|unable to allocate .* buffer|failed to allocate buffer for kv cache",
    r"failed to allocate compute (pp|tg) buffers",
)
GPU_IN_USE = "on startup is less than desired GPU memory utilization"

_NUMBER = r"(\d[\d,]*(?:\.\d+)?(?:[eE][-+]?\d+)?)"
# What those benchmarks print, and our own keys for a program of the user's.
PRINTED = {
    THROUGHPUT: (
        rf"Output token throughput \(tok/s\):\s*{_NUMBER}",
        rf"{_NUMBER} output tokens/s",
        rf"Total Output Throughput \(tokens/sec\):\s*{_NUMBER}",
        rf"\b{THROUGHPUT}\"?\s*[:=]\s*{_NUMBER}",
    ),
    **{
        f"{name.lower()}_ms": (
            rf"(?:Mean {name}|Average \S+ \[{name}\]) \(ms\):\s*{_NUMBER}",
            rf"\b{name.lower()}_ms\"?\s*[:=]\s*{_NUMBER}",
        )
        for name in ("TTFT", "TPOT")
    },
}

RESULT_FILE = "result.json"
ROUNDS = 3  # requests for each place in flight, so that the start and the end count little
_LOOPBACK = ["--host", "127.0.0.1", "--port", "{port}"]


@dataclass(frozen=True)
class Benchmark:
    title: str
    program: str
    # The server's argv, if there is one, and the commands, for one replica's export.
    plan: Callable[[Deployment, Export, Path], tuple[list[str] | None, list[list[str]]]]
    read: Callable[[Mapping[str, Any], Deployment], Figures]

    @property
    def installed(self) -> bool:
        return shutil.which(self.program) is not None

    def result(self, folder: Path, plan: Deployment) -> Figures:
        """Raises ValueError, with the reason, where the run left no sound result."""
        try:
            return self.read(json.loads((folder / RESULT_FILE).read_bytes()), plan)
        except (OSError, json.JSONDecodeError):
            raise ValueError(f"{self.title} left no readable {RESULT_FILE}") from None
        except (KeyError, TypeError) as error:
            raise ValueError(f"{RESULT_FILE} from {self.title} lacks {error}") from None


def _requests(plan: Deployment) -> int:
    return ROUNDS * plan.layout.concurrency


def _traffic(plan: Deployment) -> list[str]:
    options = {
        "model": plan.model,
        "random-input-len": plan.job.input_tokens,
        "random-output-len": plan.job.output_tokens,
        "num-prompts": _requests(plan),
        "max-concurrency": plan.layout.concurrency,
    }
    return [*_LOOPBACK, *flags(options)]


def _vllm(plan: Deployment, export: Export, folder: Path) -> tuple[list[str], list[list[str]]]:
    options = {
        "dataset-name": "random",
        "ignore-eos": True,
        "num-warmups": 1,
        "save-result": True,
        "result-dir": folder,
        "result-filename": RESULT_FILE,
    }
    client = ["vllm", "bench", "serve", *_traffic(plan), *flags(options)]
    return [*export.argv, *_LOOPBACK, "--no-enable-prefix-caching"], [client]


def _sglang(plan: Deployment, export: Export, folder: Path) -> tuple[list[str], list[list[str]]]:
    options = {
        "backend": "sglang",
        "dataset-name": "random-ids",  # `random` would download ShareGPT
        "random-range-ratio": 1.0,  # the default draws lengths from 1 up
        "tokenize-prompt": True,
        "output-file": folder / RESULT_FILE,
    }
    client = [_python_of("sglang"), "-m", "sglang.benchmark.server_traffic"]
    client += [*_traffic(plan), *flags(options)]
    return [*export.argv, *_LOOPBACK, "--disable-radix-cache"], [client]


def _python_of(program: str) -> str:
    """An engine often has an environment of its own, whose Python lies beside its command."""
    found = shutil.which(program)
    return (found and shutil.which("python", path=Path(found).parent)) or sys.executable


def _trtllm(plan: Deployment, export: Export, folder: Path) -> tuple[None, list[list[str]]]:
    assert isinstance(export.content, dict)
    settings, dataset = export.content, str(folder / "dataset.jsonl")
    lengths = {
        "num-requests": _requests(plan),
        "input-mean": plan.job.input_tokens,
        "output-mean": plan.job.output_tokens,
        "input-stdev": 0,
        "output-stdev": 0,
    }
    options = {
        "dataset": dataset,
        "tp": plan.layout.tp,
        "pp": plan.layout.pp,
        **{key: settings[key] for key in ("max_batch_size", "max_num_tokens", "max_seq_len")},
        "kv_cache_free_gpu_mem_fraction": settings["kv_cache_config"]["free_gpu_memory_fraction"],
        "extra_llm_api_options": folder / next(iter(export.files)),
        "concurrency": plan.layout.concurrency,
        "streaming": True,  # without it there are no latencies
        "report_json": folder / RESULT_FILE,
    }
    bench = ["trtllm-bench", "--model", plan.model]
    if Path(plan.model).is_dir():
        bench += ["--model_path", plan.model]
    prepare = [*bench, "prepare-dataset", "--output", dataset, "token-norm-dist", *flags(lengths)]
    return None, [prepare, [*bench, "throughput", *flags(options)]]


def _read_serving(report: Mapping[str, Any], plan: Deployment) -> Figures:
    if report["completed"] < _requests(plan):
        raise ValueError(f"only {report['completed']} of {_requests(plan)} requests completed")
    return {
        THROUGHPUT: float(report["output_throughput"]),
        "ttft_ms": float(report["mean_ttft_ms"]),
        "tpot_ms": float(report["mean_tpot_ms"]),
    }


def _read_trtllm(report: Mapping[str, Any], plan: Deployment) -> Figures:
    streaming = report.get("streaming_metrics") or {}
    latencies = {key: streaming.get(f"avg_{key}") for key in ("ttft_ms", "tpot_ms")}
    found = {THROUGHPUT: float(report["performance"]["system_output_throughput_tok_s"])}
    return found | {key: float(ms) for key, ms in latencies.items() if ms is not None}


BENCHMARKS = {
    "vllm": Benchmark("vllm bench serve", "vllm", _vllm, _read_serving),
    "sglang": Benchmark("SGLang's benchmark", "sglang", _sglang, _read_serving),
    "trtllm": Benchmark("trtllm-bench", "trtllm-bench", _trtllm, _read_trtllm),
}


def read_printed(line: str, patterns: Mapping[str, tuple[str, ...]]) -> Figures:
    """The figures on one line of output."""
    found = {}
    for key, alternatives in patterns.items():
        for match in filter(None, (re.search(pattern, line) for pattern in alternatives)):
            try:
                found[key] = float(match[1].replace(",", ""))
            except (ValueError, AttributeError):
                continue  # the user's own pattern may also match other things
    return found
