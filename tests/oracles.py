"""The results of stable-baselines and tensorflow/kfac that are stored in data/oracles."""

import json
from pathlib import Path

import numpy as np
import pytest

FILES = {
    path.stem: json.loads(path.read_text())
    for path in (Path(__file__).parent / "data/oracles").glob("*.json")
}


def cases(file):
    return pytest.mark.parametrize("case", FILES[file]["cases"], ids=lambda case: case["name"])


def assert_matches(got, want, file):
    if isinstance(want, dict):
        for key in want:
            assert_matches(got[key], want[key], file)
        return
    tolerance, want = FILES[file]["tolerance"], np.asarray(want)
    atol = tolerance["atol_times_max_abs"] * np.abs(want).max()
    np.testing.assert_allclose(np.reshape(got, want.shape), want, rtol=tolerance["rtol"], atol=atol)
