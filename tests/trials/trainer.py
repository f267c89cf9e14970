"""Stands for a user's training program: `trainer.py LAYOUT...`.

It notes each call in calls.txt. Call number N first runs the code in the file on-N.py, if any.
"""

import os
import sys
import time
from pathlib import Path


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.02)


layout = " ".join(sys.argv[1:])
line = f"{os.getpid()} {layout}"
with open("calls.txt", "a") as calls:
    calls.write(line + "\n")
call = Path("calls.txt").read_text().splitlines().index(line) + 1
for script in (Path("on-every.py"), Path(f"on-{call}.py")):
    if script.exists():
        exec(script.read_text())
for _ in range(4):
    print("step took 1.0 s")
