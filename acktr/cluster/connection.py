"""Joins the user's Ray cluster, or starts a private Ray that nothing outside this machine can reach."""

import contextlib
import logging
import os
import signal
import socket
import sys
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import ray

from acktr.cluster.project import Project
from acktr.errors import InputError, TrainingError, one_line
from acktr.runtime.output import say
from acktr.runtime.threads import Background

_CONNECT_SECONDS = 5
_OBJECT_STORE_BYTES = 2**31  # Ray would reserve 30% of the memory
_START_ATTEMPTS = 3
# Ray's processes end with the thread that started them. On the main one, Ray would also take over SIGTERM.
_starter = Background("acktr-ray")


class Connection:
    """Ray is shut down when nothing holds this any longer, unless the user's program had started it."""

    def __init__(self, address: str | None, project: Project | None) -> None:
        self.address, self.project, self.is_private = address, project, False
        if ray.is_initialized():
            if address:
                raise InputError("This program has called ray.init already. Leave out ray_address.")
            return
        os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")  # one failure calls off many calls
        _starter.submit(lambda: _join(address, project) if address else _start_private()).result()
        self.is_private = not address
        weakref.finalize(self, ray.shutdown).atexit = False  # Ray sees to that itself

    def serves(self, address: str | None, project: Project | None) -> bool:
        has_files = not (project and project.files) or bool(self.project and self.project.covers(project))
        return address == self.address and has_files

    def resources(self, device: str) -> dict[str, Any]:
        """What Ray sets aside for one learner. A private Ray counts no cores, and so always has room."""
        return {"num_cpus": int(not self.is_private), "num_gpus": int(device == "gpu")}

    def room(self, device: str, most: int) -> int:
        """For how many learners the nodes that are alive have resources, in use or not."""
        found, each = ray.cluster_resources(), self.resources(device)
        needed = (kind for kind in ("CPU", "GPU") if each[f"num_{kind.lower()}s"])
        return min([most, *(int(found.get(kind, 0)) for kind in needed)])


_open: weakref.WeakSet[Connection] = weakref.WeakSet()  # a process can have only one


def connect(address: str | None, project: Project | None) -> Connection:
    if not all(other.serves(address, project) for other in _open):
        raise InputError("Another agent is using another Ray, or has uploaded other files. Close it first.")
    connection = next(iter(_open), None) or Connection(address, project)
    _open.add(connection)
    return connection


def _join(address: str, project: Project | None) -> None:
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdecimal() and int(port) < 2**16):
        raise InputError(f"ray_address must be the head's HOST:PORT, as in 10.0.0.1:6379, not {address}.")
    try:  # Ray would keep trying for many minutes
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f"No Ray cluster answers at {address}: {error}.") from None
    try:
        with tempfile.TemporaryDirectory(prefix="acktr-") as staging:
            if project and (project.files or project.left_out):
                say(project.describe(address), sys.stderr)
            _init(address, runtime_env=project.stage(Path(staging)) if project and project.files else None)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        ray.shutdown()
        cause = one_line(error.__cause__ or error)
        if "No node info" in cause:
            cause = f"this machine is none of its nodes. Run: ray start --address {address} --num-cpus 0"
        raise InputError(f"Cannot use the Ray cluster at {address}: {cause}") from None


def _start_private() -> None:
    """Ray's processes can miss its fixed time limits, or find that a port has been taken meanwhile."""
    for attempt in range(1, _START_ATTEMPTS + 1):
        try:
            _try_private()
            return
        except OSError:  # such as a token that cannot be stored
            raise
        except Exception as error:  # Ray raises this very class
            ray.shutdown()
            if attempt == _START_ATTEMPTS:
                raise TrainingError(f"Ray did not start in {attempt} attempts: {one_line(error)}") from error


def _try_private() -> None:
    variables = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps a node on loopback
        "RAY_AUTH_MODE": "token",  # or any user of this machine could run code as us
        "RAY_AUTH_SKIP_METRICS": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    if hasattr(signal, "pthread_sigmask"):  # so that workers outlast a whole job's SIGTERM, until it is saved
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    with (
        mock.patch(
            "ray._private.services.start_raylet", _with_agent_ports(ray._private.services.start_raylet)
        ),
        mock.patch.dict(os.environ, variables),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with no dashboard and no usage reports, this server asks three clouds' metadata services.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        _init(
            "local",  # whatever RAY_ADDRESS says
            num_cpus=0,
            resources={"TPU": 0},  # or Ray may ask Google's metadata service about them
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
        )


def _with_agent_ports(start_raylet: Callable[..., Any]) -> Callable[..., Any]:
    """A node whose agents choose their own ports gives them only 15 seconds, even on a busy machine."""
    names = ("metrics_agent", "metrics_export", "dashboard_agent_listen", "runtime_env_agent")
    ports = {f"{name}_port": port for name, port in zip(names, _free_ports(len(names)), strict=True)}
    if ray._private.utils.get_dashboard_dependency_error():
        ports["metrics_agent_port"] = -1  # only ray[default] has it, and Ray would complain of its silence
    return lambda *arguments, **options: start_raylet(*arguments, **options | ports)


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def _init(address: str, **options: Any) -> None:
    ray._raylet.Config.initialize("")  # or Ray keeps the RAY_AUTH_MODE that it saw first
    ray.init(address, logging_level=logging.ERROR, **options)
