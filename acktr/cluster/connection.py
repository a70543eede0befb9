"""Joins the user's Ray cluster, or starts a private Ray that nothing outside this machine can reach."""

import contextlib
import logging
import os
import signal
import socket
import threading
import weakref
from collections.abc import Iterator
from typing import Any
from unittest import mock

import ray

from acktr.errors import InputError

_CONNECT_SECONDS = 5
_OBJECT_STORE_BYTES = 2**31  # Ray would reserve 30% of the memory
_NOT_UPLOADED = ["/runs/", "checkpoints/step-*.zip", ".venv*/", "events.out.tfevents.*"]


class Connection:
    """Ray is shut down when nothing holds this any longer, unless the user's program had started it."""

    def __init__(self, address: str | None, project: str | None) -> None:
        self.address, self.is_private = address, False
        if ray.is_initialized():
            return
        with _signals_kept():
            if address:
                _join(address, project)
            else:
                _start_private()
        self.is_private = not address
        weakref.finalize(self, ray.shutdown).atexit = False  # Ray sees to that itself

    def resources(self, device: str) -> dict[str, Any]:
        """What Ray sets aside for one learner. A private Ray counts no cores, and so always has room."""
        return {"num_cpus": int(not self.is_private), "num_gpus": int(device == "gpu")}

    def room(self, device: str, most: int) -> int:
        """For how many learners the nodes that are alive have resources, in use or not."""
        found, each = ray.cluster_resources(), self.resources(device)
        return min(
            [most, *(int(found.get(kind, 0)) for kind in ("CPU", "GPU") if each[f"num_{kind.lower()}s"])]
        )


_open: weakref.WeakSet[Connection] = weakref.WeakSet()  # a process can have only one


def connect(address: str | None, project: str | None) -> Connection:
    """`project` is a folder whose modules and files a cluster's nodes need."""
    connection = next(iter(_open), None) or Connection(address, project)
    if connection.address != address:
        raise InputError("Another agent of this program is using another Ray. Close it first.")
    _open.add(connection)
    return connection


def _join(address: str, project: str | None) -> None:
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdecimal() and int(port) < 2**16):
        raise InputError(f"ray_address must be the head's HOST:PORT, as in 10.0.0.1:6379, not {address}.")
    try:  # Ray would keep trying for many minutes
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f"No Ray cluster answers at {address}: {error}.") from None
    uploads = {"working_dir": project, "excludes": _NOT_UPLOADED} if project else None
    try:
        ray.init(address, runtime_env=uploads, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        ray.shutdown()
        cause = " ".join(str(error.__cause__ or error).split())
        raise InputError(f"Cannot use the Ray cluster at {address}: {cause}") from None


def _start_private() -> None:
    quiet = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps a node on loopback
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    with (
        mock.patch.dict(os.environ, quiet),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with no dashboard and no usage reports, this server asks three clouds' metadata services.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(
            "local",  # whatever RAY_ADDRESS says
            num_cpus=0,
            resources={"TPU": 0},  # or Ray may ask Google's metadata service about them
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
        )


@contextlib.contextmanager
def _signals_kept() -> Iterator[None]:
    """Ray would end the process at SIGTERM, with the run unsaved."""
    before = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before)
