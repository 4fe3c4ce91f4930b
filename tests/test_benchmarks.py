"""The benchmarks are not timed here, but they must not rot between runs."""

import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "benchmarks"


def test_each_script_imports():
    # The twins need JAX, which the tests do not install.
    names = [path.stem for path in FOLDER.glob("*.py") if not path.stem.endswith("_numpyro")]
    code = f"import {', '.join(sorted(names))}"
    child = subprocess.run([sys.executable, "-c", code], cwd=FOLDER, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
