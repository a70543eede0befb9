import os
import subprocess
import sys
import textwrap
from pathlib import Path


def run_python(script):
    """The output of a script in a process of its own, which can import the tests' helpers."""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent)}
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
