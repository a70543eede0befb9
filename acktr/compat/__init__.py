"""The interfaces of OpenAI baselines, so that code written for it runs after changing its imports."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from acktr.compat.baselines import learn
    from acktr.compat.kfac import KfacOptimizer

__all__ = ["KfacOptimizer", "learn"]

# Imported on first use: the optimizer needs no environment library, and wrong flags need no TensorFlow.
_HOMES = {"KfacOptimizer": "acktr.compat.kfac", "learn": "acktr.compat.baselines"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'acktr.compat' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
