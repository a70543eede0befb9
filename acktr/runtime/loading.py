"""Loads TensorFlow quietly, and set up for training."""

import contextlib
import gc
import importlib
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from acktr.errors import InputError

HOST = "/device:CPU:0"


def load_tensorflow() -> None:
    """Leaves it be if the user's program has loaded it already, and overrides no variable that they set."""
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # or it takes all of a GPU's memory at once
    if "tensorflow" in sys.modules:
        return
    if platform.machine() in ("x86_64", "AMD64"):
        # Off by default on older processors, where it still halves the time of a convolution's gradient.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "0":
        return
    # The C++ libraries write some notices before they read the log level.
    with silenced(), _without_keras():
        load_library("tensorflow")


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Drops what compiled code writes to the standard error, unless TensorFlow's whole log was asked for."""
    standard_error = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "0":
                os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(standard_error, 2)
        os.close(standard_error)


def choose_device(asked: str, is_small: bool) -> str:
    """For a small network, a GPU's calls cost more than its arithmetic saves."""
    import tensorflow as tf

    if asked == "cpu" or (asked == "auto" and is_small):
        return HOST
    if gpus := tf.config.list_logical_devices("GPU"):
        return gpus[0].name
    if asked == "gpu":
        raise InputError(
            "device is gpu, but TensorFlow finds none. It needs an NVIDIA GPU with its driver, and the "
            'gpu extra: in the acktr checkout, run pip install ".[gpu]". Or set device to auto.'
        )
    return HOST


def is_bfloat16_quick(device: str) -> bool:
    """Whether the device is a CPU with instructions for it, and oneDNN is on to use them."""
    from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]
    from tensorflow.python.util._pywrap_util_port import IsMklEnabled

    return device.endswith(HOST) and __cpu_features__.get("AVX512BF16", False) and IsMklEnabled()


@contextlib.contextmanager
def _without_keras() -> Iterator[None]:
    """TensorFlow imports this module ahead of need if it can, which takes seconds. Keras loads on use."""
    name = "keras.src.optimizers"
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[name]


def load_library(name: str) -> Any:
    """Imports it without the collector, which would search its many lasting objects again and again."""
    if name in sys.modules or not gc.isenabled() or gc.get_freeze_count():
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.unfreeze()  # into the oldest generation, unsearched
        gc.enable()
