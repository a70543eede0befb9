"""Training on Ray: one run on many workers, and what a suite needs to reach a cluster."""

import importlib.util

from acktr.errors import missing_extra

__all__: list[str] = []


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise missing_extra("Training on several workers or on a cluster", "ray")
