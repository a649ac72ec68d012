import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_own_model_csv_and_rule():
    command = [sys.executable, EXAMPLES / "own_model.py"]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    worst = {line.split()[0]: float(line.split()[-1]) for line in out.splitlines()[2:4]}
    assert worst["mean"] < 0.5 and worst["near_median"] > 0.85


@pytest.mark.slow
def test_the_flower_app_on_real_processes_in_a_network_of_its_own():
    if not shutil.which("ip") or subprocess.run(["unshare", "-rn", "true"]).returncode:
        pytest.skip("needs iproute2, and the right to make a network namespace")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    script = 'ip link set lo up && exec timeout 280 "$0"'
    done = subprocess.run(
        ["unshare", "-rn", "sh", "-c", script, EXAMPLES / "flower/run.sh"],
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert "bias holds NaN" in done.stdout, done.stdout
    assert float(re.search(r"Final accuracy: (\S+)", done.stdout)[1]) > 0.9
