"""A Ray cluster on one Linux machine, with each node in namespaces of its own. It needs iproute2.

Start the script that uses it under `ISOLATED`. There nothing has a route beyond the cluster, and every
process ends with that script.
"""

import functools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

_UNSHARE = ("unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc")
ISOLATED = (*_UNSHARE, "--map-root-user", "sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh")
HEAD = "10.77.0.1"
ADDRESS = f"{HEAD}:6379"
# Without the server that would ask the clouds' metadata services, and report that usage reports are off.
_RAY = (
    "from unittest import mock; mock.patch('ray._private.node.Node.start_api_server').start(); "
    "from ray.scripts.scripts import main; main()"
)
# A node whose agents choose their own ports gives them only 15 seconds for it, even on a busy machine.
_AGENT_PORTS = (
    *("--dashboard-agent-grpc-port=7001", "--dashboard-agent-listen-port=7002"),
    *("--metrics-export-port=7003", "--runtime-env-agent-port=7004"),
)
_START = (sys.executable, "-uc", _RAY, "start", "--block", "--object-store-memory=200000000", *_AGENT_PORTS)
_ATTEMPTS = 5
_NODE = """set -e
mount -t tmpfs none "$0"
until ip link show eth0; do sleep 0.1; done
ip link set lo up; ip address add "$1/24" dev eth0; ip link set eth0 up
shift; "$@"; exit $?"""


def require_isolation() -> None:
    if list(traffic()) != ["lo"]:
        raise RuntimeError("Run this under namespaces.ISOLATED.")


def traffic() -> dict[str, tuple[int, int]]:
    """The bytes that each interface has received and sent, with all headers."""
    rows = (line.replace(":", " ").split() for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    return {row[0]: (int(row[1]), int(row[9])) for row in rows}


def ip(*commands: str) -> None:
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Cluster:
    """The head is in this process's namespace, and offers no cores. Each node has its own, empty `disk`."""

    def __init__(self, disk: Path) -> None:
        require_isolation()
        self._disk = disk
        self.nodes: list[subprocess.Popen[bytes]] = []
        os.environ.update(RAY_AUTH_TOKEN=os.urandom(16).hex(), RAY_TMPDIR=str(disk))
        ip("link add hub type bridge", f"address add {HEAD}/24 dev hub", "link set hub up")
        options = ("--head", f"--node-ip-address={HEAD}", "--num-cpus=0", "--disable-usage-stats")
        command = [*_START, *options, "--include-dashboard=false"]
        self._start(functools.partial(self._launch, command, HEAD), HEAD)

    def add_node(self, core: int, cpus: int) -> None:
        """It runs on that one core, whatever number of `cpus` it offers. Its link here is `nodeN`."""
        link, address = f"node{len(self.nodes)}", f"10.77.0.{len(self.nodes) + 2}"
        shell = ("taskset", "--cpu-list", str(core), *_UNSHARE, "sh", "-c", _NODE, str(self._disk), address)
        options = (f"--address={ADDRESS}", f"--node-ip-address={address}", f"--num-cpus={cpus}")

        def launch() -> subprocess.Popen[bytes]:
            # A failed attempt's link goes only some time after its namespace.
            subprocess.run(["ip", "link", "delete", link], stderr=subprocess.DEVNULL)
            node = self._launch([*shell, *_START, *options], address)
            while Path(f"/proc/{node.pid}/ns/net").readlink() == Path("/proc/self/ns/net").readlink():
                time.sleep(0.01)
            ip(f"link add {link} type veth peer name eth0 netns {node.pid}", f"link set {link} master hub up")
            return node

        self.nodes.append(self._start(launch, address))

    def _start(self, launch: Callable[[], subprocess.Popen[bytes]], address: str) -> subprocess.Popen[bytes]:
        """On a busy machine, Ray's processes can miss its fixed time limits."""
        log = self._disk / f"{address}.log"
        for _ in range(_ATTEMPTS):
            process = launch()
            while process.poll() is None:
                if "Ray runtime started" in log.read_text():
                    return process
                time.sleep(0.1)
        raise RuntimeError(f"Ray did not start on {address} in {_ATTEMPTS} attempts: {log.read_text()}")

    def _launch(self, command: Sequence[str], address: str) -> subprocess.Popen[bytes]:
        with (self._disk / f"{address}.log").open("w") as log:
            return subprocess.Popen(command, stdout=log, stderr=log, cwd="/")
