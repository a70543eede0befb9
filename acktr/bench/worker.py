"""The process of one run: `python -m acktr.bench.worker ORDER`. It prints its steps as they grow."""

import io
import json
import math
import os
import signal
import sys
import time
from pathlib import Path

from acktr.errors import EXPECTED

_SECONDS_BETWEEN_REPORTS = 0.25


def work(order: str) -> int:
    fields, out, cores = json.loads(order)
    if hasattr(os, "sched_setaffinity"):  # before any library sizes its thread pool
        os.sched_setaffinity(0, cores)
    if isinstance(sys.stderr, io.TextIOWrapper):  # the run's log, which is UTF-8 in any locale
        sys.stderr.reconfigure(encoding="utf-8", errors="backslashreplace")
    from acktr.bench import job, plan

    due = -math.inf

    def report_steps(steps: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _SECONDS_BETWEEN_REPORTS
            print(f"\nacktr steps {steps}", flush=True)

    try:
        job.carry_out(plan.Run(**fields), Path(out), report_steps)
    except EXPECTED as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(work(sys.argv[1]))
