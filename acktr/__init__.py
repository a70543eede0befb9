"""ACKTR reinforcement learning and a K-FAC optimizer, on TensorFlow 2."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from acktr.agent import ACKTR, Metrics
    from acktr.kfac import KfacOptimizer
    from acktr.plotting.plots import plot_runs

__all__ = ["ACKTR", "KfacOptimizer", "Metrics", "plot_runs"]

# Imported on first use, so that `acktr --help` and environment workers never load TensorFlow.
_HOMES = {
    "ACKTR": "acktr.agent",
    "KfacOptimizer": "acktr.kfac",
    "Metrics": "acktr.agent",
    "plot_runs": "acktr.plotting.plots",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'acktr' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
