"""The K-FAC maths needs no framework, only the operations of `acktr.arrays`."""

import re
from pathlib import Path

import pytest
from numpy_arrays import NumpyArrays
from subprocesses import run_python

import acktr
from acktr.arrays import Arrays
from acktr.runtime.tensorflow_arrays import TensorFlowArrays

CHECKS = re.findall(r"^def (check_\w+)", Path(__file__).with_name("maths_in_numpy.py").read_text(), re.M)
OPERATIONS = {name for name in (*vars(Arrays), *Arrays.__annotations__) if not name.startswith("_")}


@pytest.mark.parametrize("check", CHECKS)
def test_the_maths_runs_on_numpy_with_no_framework_loaded(check):
    script = f"""
        import sys
        import maths_in_numpy

        maths_in_numpy.{check}()
        print(sorted({{"tensorflow", "keras", "torch"}} & sys.modules.keys()))
    """
    assert run_python(script).strip() == "[]"


def test_the_namespace_has_exactly_the_operations_that_the_maths_uses():
    package = Path(acktr.__file__).parent
    sources = [package / "kfac_utils.py", *(package / "curvature").glob("*.py")]
    calls = r"(?:xp|arrays\.of\([^()]*\))\.(\w+)"
    assert {name for source in sources for name in re.findall(calls, source.read_text())} == OPERATIONS


@pytest.mark.parametrize("namespace", [TensorFlowArrays(), NumpyArrays()], ids=["tensorflow", "numpy"])
def test_a_namespace_has_every_operation(namespace):
    assert not [name for name in OPERATIONS if not hasattr(namespace, name)]
