"""The CPU time and RAM that `estimate --trace` takes for an 8B and a 70B, fresh and then cached.

Each is a new process, so the times include the imports. The formulas alone stand beside them.

    python benchmarks/trace_speed.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8}
SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
MODELS = {"8B": ((32, 4096, 14336, 32), 8), "70B": ((80, 8192, 28672, 64), 64)}
LAYOUT = "--gpu h100-80gb --zero 3 --recompute full --micro-batch 1 --global-batch 128 --json"


def measured(argv, cache):
    """Returns its answer, the CPU seconds of all its processes, and the most RAM that they held."""
    seconds, most_bytes = {}, 0
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen(argv, stdout=output, env=os.environ | {"XDG_CACHE_HOME": cache})
        while process.poll() is None:
            with suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                seconds |= {each.pid: sum(each.cpu_times()[:2]) for each in tree}
                most_bytes = max(most_bytes, sum(each.memory_info().rss for each in tree))
            time.sleep(0.05)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, argv)
        output.seek(0)
        return json.load(output), sum(seconds.values()), most_bytes / 2**30


def main():
    print("transformers' Llama  formulas   fresh trace   cached  (CPU seconds; RAM is summed RSS)")
    with tempfile.TemporaryDirectory() as folder:
        for name, (sizes, gpus) in MODELS.items():
            config = Path(folder, f"{name}.json")
            config.write_text(json.dumps(LLAMA | dict(zip(SIZES, sizes, strict=True))))
            for framework in ("torch", "deepspeed"):
                argv = [sys.executable, "-m", "autotune", "estimate", "--model", config]
                argv += [*LAYOUT.split(), "--gpus", str(gpus), "--framework", framework]
                plain, fresh, cached = (
                    measured([*argv, *flags], folder) for flags in ([], ["--trace"], ["--trace"])
                )
                assert fresh[0]["traced"], fresh[0]["warnings"]
                print(
                    f"{name:4}{framework:15}{plain[1]:8.1f} s{fresh[1]:6.1f} s {fresh[2]:.1f} GiB"
                    f"{cached[1]:5.1f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
