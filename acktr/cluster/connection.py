"""Joins the user's Ray cluster, or starts a private Ray that nothing outside this machine can reach."""

import logging
import os
import signal
import socket
import sys
import weakref
from pathlib import Path
from typing import Any
from unittest import mock

import ray

from acktr.errors import InputError, one_line
from acktr.threads import Background

_CONNECT_SECONDS = 5
_OBJECT_STORE_BYTES = 2**31  # Ray would reserve 30% of the memory
_NOT_UPLOADED = [
    ".venv*/",
    "**/checkpoints/step-*",
    "best.zip",
    "progress.csv",
    "monitor.csv",
    "events.out.*",
]
# Ray's processes end with the thread that started them. On the main one, Ray would also take over SIGTERM.
_starter = Background("acktr-ray")


class Connection:
    """Ray is shut down when nothing holds this any longer, unless the user's program had started it."""

    def __init__(self, address: str | None, project: str | None) -> None:
        self.address, self.project, self.is_private = address, project, False
        if ray.is_initialized():
            if address:
                raise InputError("This program has called ray.init already. Leave out ray_address.")
            return
        os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")  # one failure calls off many calls
        _starter.submit(lambda: _join(address, project) if address else _start_private()).result()
        self.is_private = not address
        weakref.finalize(self, ray.shutdown).atexit = False  # Ray sees to that itself

    def resources(self, device: str) -> dict[str, Any]:
        """What Ray sets aside for one learner. A private Ray counts no cores, and so always has room."""
        return {"num_cpus": int(not self.is_private), "num_gpus": int(device == "gpu")}

    def room(self, device: str, most: int) -> int:
        """For how many learners the nodes that are alive have resources, in use or not."""
        found, each = ray.cluster_resources(), self.resources(device)
        needed = (kind for kind in ("CPU", "GPU") if each[f"num_{kind.lower()}s"])
        return min([most, *(int(found.get(kind, 0)) for kind in needed)])


_open: weakref.WeakSet[Connection] = weakref.WeakSet()  # a process can have only one


def connect(address: str | None, project: str | None) -> Connection:
    """`project` is a folder whose modules and files a cluster's nodes need."""
    if any(other.address != address or project not in (None, other.project) for other in _open):
        raise InputError("Another agent is using another Ray, or has uploaded other files. Close it first.")
    connection = next(iter(_open), None) or Connection(address, project)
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
    try:
        ray.init(address, runtime_env=project and _upload(Path(project)), logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        ray.shutdown()
        cause = one_line(error.__cause__ or error)
        if "No node info" in cause:
            cause = f"this machine is none of its nodes. Run: ray start --address {address} --num-cpus 0"
        raise InputError(f"Cannot use the Ray cluster at {address}: {cause}") from None


def _upload(project: Path) -> dict[str, Any]:
    """A runtime environment with that folder, in which the same subfolders are searched for modules."""
    searched, packages = (Path(entry).resolve() for entry in sys.path), Path(sys.prefix).resolve()
    if packages.is_relative_to(project):  # the nodes have their own
        searched = (path for path in searched if not path.is_relative_to(packages))
    within = [str(path.relative_to(project)) for path in searched if project in path.parents]
    variables = {"PYTHONPATH": os.pathsep.join([*within, "${PYTHONPATH}"])}
    return {"working_dir": str(project), "excludes": _NOT_UPLOADED, "env_vars": variables}


def _start_private() -> None:
    variables = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps a node on loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    if hasattr(signal, "pthread_sigmask"):  # so that workers outlast a whole job's SIGTERM, until it is saved
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    with (
        mock.patch.dict(os.environ, variables),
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
