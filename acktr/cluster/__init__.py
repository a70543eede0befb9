"""Training on Ray: one run on many workers, and what a suite needs to reach a cluster."""

import importlib.util
import os

from acktr.common.cores import thread_limits
from acktr.errors import missing_extra

__all__: list[str] = []


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise missing_extra("Training on several workers or on a cluster", "ray")


def keep_to_own_resources(device: str) -> None:
    """For a process that Ray has given one core, and a GPU only on request. Call it before TensorFlow."""
    os.environ.update(thread_limits(1), ACKTR_CORES="1")
    if device != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
