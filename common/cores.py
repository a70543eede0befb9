"""How many cores this process may use."""

import os


def core_ids() -> list[int]:
    """The cores that this process may run on, which a scheduler may have narrowed."""
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def usable_cores() -> int:
    """Where cores are shared but not pinned, as under Ray, `ACKTR_CORES` says how many are ours."""
    return int(os.environ.get("ACKTR_CORES") or len(core_ids()))
