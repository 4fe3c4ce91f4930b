"""Runs the checks for accelerators on an emulated one."""

import subprocess
import sys
from pathlib import Path


def test_on_an_emulated_device():
    checks = Path(__file__).with_name("on_device.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", str(checks)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]
