"""The replay preset against SAC, and its memory. Linux only; time nothing else meanwhile.

python benchmarks/replay.py race memory

The peers are installed under --out on first use.
"""

import math
import statistics
import sys
from pathlib import Path

from contest import Contestant
from speed import ENDLESS, faster, rates, ratio
from training import SEEDS, main, train, verdict

TASK, GOAL, BUDGET = "HalfCheetah-v4", 5000, 300_000
PEERS = {library: f"sac {library} {TASK} 1 {ENDLESS}" for library in ("stable_baselines3", "sbx")}
PATIENCE = 6  # times our time, after which a peer is stopped


def race(out: Path) -> list[bool]:
    """Steps per second once all are learning, and then the time to a score, start-up included."""
    found = rates({"acktr": f"ours {TASK} 1 {BUDGET} preset=replay", **PEERS}, out, warm_up=8192)
    times = [arrival(f"ours {TASK} {seed} {BUDGET} preset=replay", math.inf, out) for seed in SEEDS]
    ours = statistics.median(times)
    limit = PATIENCE * min(ours, 600)
    theirs = min(limit, *(arrival(command, limit, out) for command in PEERS.values()))
    return [
        verdict("Steps per second", statistics.median(found["acktr"]), least=1500),
        ratio("Over the faster SAC", found["acktr"], faster(found, *PEERS), least=10),
        verdict(f"Time to {GOAL:,}, over the faster SAC's or its stop", ours / theirs, most=0.2),
    ]


def arrival(command: str, limit: float, out: Path) -> float:
    with Contestant(command, out, GOAL) as contestant:
        contestant.run_until(limit)
        print(f"{command}: {contestant.standing()}", flush=True)
        return contestant.arrival


def memory(out: Path) -> list[bool]:
    peak = train(TASK, 1_000_000, 1, out / "replay-memory", "--preset", "replay")
    return [verdict("Peak RssAnon in GB, with a full buffer", peak, most=1)]


if __name__ == "__main__":
    sys.exit(main({"race": race, "memory": memory}, __doc__))
