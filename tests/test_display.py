"""Losing its reader does a run no harm."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from acktr.runs.display import Display
from acktr.runs.metrics import Metrics

SHOW = """
import sys
from acktr.runtime.output import say
from acktr.runs.display import Display
from acktr.runs.metrics import Metrics

with Display(10) as display:
    print("ready", file=sys.__stderr__, flush=True)  # the bar takes over sys.stderr
    sys.stdin.read()
    display.report(Metrics(*[1] * len(Metrics._fields)), [])
say("Done")
print("an environment's own words")
"""


@pytest.mark.parametrize("kind", ["pipe", "openpty"])
def test_progress_goes_on_when_its_reader_leaves(kind):
    if not hasattr(os, kind):
        pytest.skip("needs a pseudo-terminal")
    reader, writer = getattr(os, kind)()
    pipes = {"stdin": subprocess.PIPE, "stdout": writer, "stderr": subprocess.PIPE}
    environment = {**os.environ, "TERM": "xterm", "PYTHONUNBUFFERED": ""}
    with subprocess.Popen([sys.executable, "-c", SHOW], text=True, env=environment, **pipes) as process:
        os.close(writer)
        assert process.stderr.readline() == "ready\n"
        os.close(reader)
        _, complaints = process.communicate("")
    assert (process.returncode, complaints) == (0, "")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_result_that_cannot_be_stored_is_an_error():
    code = "from acktr.runtime.output import say; say('a result')"
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([sys.executable, "-c", code], stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert result.stderr.endswith("No space left on device: 'the printed output'\n")


def test_the_line_shows_the_latest_evaluation_and_a_small_kl(capsys):
    first = Metrics(*[1] * len(Metrics._fields))._replace(eval_return=12.5)
    with Display(10) as display:
        display.report(first, [])
        display.report(first._replace(eval_return=math.nan, kl=4e-5, total_timesteps=2, time=2), [])
    assert (
        capsys.readouterr()
        .out.splitlines()[-1]
        .startswith("step 2  return 1  eval 12.5  1 steps/s  KL 4e-05")
    )
