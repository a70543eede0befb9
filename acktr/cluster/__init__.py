"""Training on Ray: one run on many workers, and what a suite needs to reach a cluster."""

import faulthandler
import importlib.util
import os
import signal

from acktr.common.cores import thread_limits
from acktr.errors import missing_extra


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise missing_extra("Training on several workers or on a cluster", "ray")


def keep_to_own_resources(device: str) -> None:
    """For a process that Ray has given one core, and a GPU only on request. Call it before TensorFlow."""
    os.environ.update(thread_limits(1), ACKTR_CORES="1")
    if device != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    _keep_sigterm_for_children()


def _keep_sigterm_for_children() -> None:
    """A private Ray's workers start with SIGTERM blocked, which an environment's simulator would inherit.

    A handler that does nothing is not inherited. Unlike `signal`, `faulthandler` sets one from any thread.
    """
    if hasattr(signal, "pthread_sigmask") and signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, ()):
        faulthandler.register(signal.SIGTERM, os.open(os.devnull, os.O_WRONLY), all_threads=False)
        os.register_at_fork(after_in_child=lambda: faulthandler.unregister(signal.SIGTERM))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
