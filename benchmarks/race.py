"""Wall-clock time to a score, start-up included: acktr's median over three seeds against the best peer's."""

import contextlib
import os
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from contest import Contestant
from training import SEEDS, verdict

BUDGET = 1_000_000  # the steps that the schedules are laid out for
PEERS = {  # by how many run at a time: some use both cores, and the others one
    1: ("rlgames", "sb3 sbx-quick"),
    2: ("sb2", "sb3 ppo-16", "sb3 trpo", "sb3 a2c"),
}
PATIENCE = float(os.environ.get("PATIENCE", "20"))  # times our time, after which the peers are stopped
ROUND = 15  # seconds


def time_to_score(env: str, goal: float, out: Path) -> list[bool]:
    times = []
    for seed in SEEDS:
        with Contestant(f"ours {env} {seed} {BUDGET}", out, goal) as ours:
            ours.run_until(float("inf"))
            times.append(ours.arrival)
            print(f"acktr, seed {seed}: {ours.standing()}", flush=True)
    best = PATIENCE * min(statistics.median(times), 600)
    for at_once, peers in PEERS.items():
        best = best_peer(peers, at_once, env, goal, best, out)
    return [
        verdict(
            f"{env} to {goal:,}: our time over the best peer's", statistics.median(times) / best, most=0.1
        )
    ]


def best_peer(peers: Sequence[str], at_once: int, env: str, goal: float, limit: float, out: Path) -> float:
    """The least median time of a peer, or else `limit`.

    A median is the second arrival, so a peer's third seed starts only when one of its others has arrived.
    """
    field: dict[str, list[Contestant]] = {peer: [] for peer in peers}
    horizon = 0.0
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(at_once) as cores:

        def enter(peer: str, seed: int) -> None:
            contestant = stack.enter_context(Contestant(f"{peer} {env} {seed} {10 * BUDGET}", out, goal))
            field[peer].append(contestant)

        def advance() -> None:
            list(cores.map(lambda c: c.run_until(horizon), [c for own in field.values() for c in own]))

        list(cores.map(enter, [*peers] * 2, [seed for seed in SEEDS[:2] for _ in peers]))
        while (best := min(sorted(c.arrival for c in own)[1] for own in field.values())) > horizon < limit:
            horizon += ROUND
            advance()
            for peer, own in field.items():
                if len(own) == 2 and any(c.report["arrived"] for c in own):
                    enter(peer, SEEDS[2])
            advance()
    for peer, own in field.items():
        print(f"{peer}: {'; '.join(contestant.standing() for contestant in own)}")
    return min(best, limit)
