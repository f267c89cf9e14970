import json
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed and CPU ranks need Linux")
def test_poor_deepspeed_config_goes_in_and_the_changed_one_trains(repo, scripts_on_path):
    example = repo / "examples" / "baseline"

    ran = subprocess.run(
        ["sh", example / "tune.sh", "--trials", "0"], capture_output=True, text=True
    )

    assert ran.returncode == 0, ran.stderr[-3000:]
    before, after = (
        json.loads((each / "ds_config.json").read_text()) for each in (example, Path("tuned"))
    )
    stage = after["zero_optimization"]["stage"]
    assert stage < 3
    assert after == before | {"zero_optimization": before["zero_optimization"] | {"stage": stage}}
    assert re.search(
        rf"Trained with ZeRO-{stage}, micro-batch [248], global batch 16\.", ran.stdout
    )
    losses = [float(loss) for loss in re.findall(r"'loss': '?([\d.]+)", ran.stdout)]
    assert losses[-1] < losses[0] - 1
