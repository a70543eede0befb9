"""How many cores this process may use, and which of them its simulators' threads get."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from acktr.errors import InputError

_OWN_PROCESS = Path("/proc/self")
_POOL_SIZES = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS")


def core_ids() -> list[int]:
    """The cores that this process may run on, which a scheduler may have narrowed."""
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def usable_cores() -> int:
    """What `ACKTR_CORES` says, or else the least that the CPU affinity and the cgroups' quotas allow."""
    stated = os.environ.get("ACKTR_CORES", "").strip()
    if not stated:
        return min([len(core_ids()), *_quotas()])
    if not stated.isdecimal() or int(stated) < 1:
        raise InputError(f"ACKTR_CORES must be a whole number from 1, not {stated}. Correct or unset it.")
    return int(stated)


def thread_limits(cores: int) -> dict[str, str]:
    """Environment variables that size the libraries' thread pools, which follow only the affinity."""
    return dict.fromkeys(_POOL_SIZES, str(cores))


@contextlib.contextmanager
def simulator_threads(environments: int) -> Iterator[int]:
    """Gives the number of threads for a pool that the block makes, and then deals the cores out to them.

    Linux often wakes such threads on one core, where they take turns. Each keeps a choice among its own
    cores, so that runs on a large machine do not pile up on the first few.
    """
    count, before = min(environments, usable_cores()), set(thread_ids())
    yield count
    workers = [thread for thread in thread_ids() if thread not in before][-count:]  # a pool starts them last
    cores = core_ids()
    for index, thread in enumerate(workers):
        with contextlib.suppress(OSError):  # a sandbox may forbid it, which only costs time
            os.sched_setaffinity(thread, cores[index % len(cores) :: len(workers)])


def thread_ids() -> list[int]:
    """This process's, from the oldest. Only Linux tells."""
    return [int(task.name) for task in (_OWN_PROCESS / "task").glob("*")]


def _quotas() -> Iterator[int]:
    """In cores, rounded up. Libraries such as joblib read only the root's, and so miss systemd's."""
    for group in _cgroups():
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # version 2, version 1
            with contextlib.suppress(OSError, ValueError):  # no such file, or the quota is "max"
                quota, period = (int(word) for name in names for word in (group / name).read_bytes().split())
                if quota > 0 and period > 0:
                    yield math.ceil(quota / period)


def _cgroups() -> Iterator[Path]:
    """The folders of this process's CPU cgroup and of those above it, whose quotas hold for it too."""
    try:
        memberships, mounts = (
            os.fsdecode((_OWN_PROCESS / name).read_bytes()).splitlines() for name in ("cgroup", "mountinfo")
        )
    except OSError:  # not Linux
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = PurePosixPath(path)
        for root, mount_point in _mounts(mounts, "cgroup" if controllers else "cgroup2"):
            # A container has only its own part of the tree mounted.
            below = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount_point, group) for group in (below, *below.parents))


def _mounts(lines: list[str], file_system: str) -> Iterator[list[str]]:
    """Of each such mount in `mountinfo`: the folder that is mounted, and where."""
    for line in lines:
        mount, _, source = line.partition(" - ")
        if source.startswith(f"{file_system} "):
            yield mount.split()[3:5]
