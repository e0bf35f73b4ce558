"""A short run of benchmarks/kills.py, which holds the checks."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "kills.py"


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and RLIMIT_FSIZE")
def test_kills_and_a_full_disk_lose_nothing():
    command = [sys.executable, SCRIPT, "--kills", "2"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("kills of") == done.stdout.count("full disks") == 2
