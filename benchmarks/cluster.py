"""One run across a head and two nodes, each node on one core and in a network namespace of its own.

python benchmarks/cluster.py rate failure
"""

import contextlib
import functools
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import namespaces
from contest import Contestant
from training import main, verdict

from acktr import ACKTR, Metrics
from acktr.common.cores import core_ids

ROUNDS, TURN = 8, 2.5  # seconds
BUDGET = 10**7
GIGABIT = 1.25e8  # bytes per second


@functools.cache
def cluster() -> namespaces.Cluster:
    built = namespaces.Cluster(Path(os.environ["CLUSTER_DISK"]))
    for core in core_ids()[:2]:
        built.add_node(core, cpus=1)
    return built


def plain_process(core: int, environments: int, out: Path) -> Contestant:
    cores = core_ids()
    os.sched_setaffinity(0, [cores[core]])
    contestant = Contestant(f"ours Ant-v5 1 {BUDGET} num_envs={environments} rollout_steps=32", out)
    os.sched_setaffinity(0, cores)
    return contestant


def turn(agent: ACKTR) -> dict[str, float]:
    """Bytes and seconds per update, over whole updates."""

    def counters() -> dict[str, float]:
        sent = statistics.fmean(namespaces.traffic()[f"node{node}"][0] for node in range(2))
        return {"bytes": sent, "seconds": time.perf_counter(), "driver": time.process_time(), **agent.timings}

    before, steps = counters(), agent.steps
    agent.learn(
        ray_address=namespaces.ADDRESS, callback=lambda _: time.perf_counter() < before["seconds"] + TURN
    )
    updates = (agent.steps - steps) / agent.settings.batch_size
    return {name: (value - before[name]) / updates for name, value in counters().items()}


def compare(environments: int, out: Path) -> bool:
    """Two workers against one plain process on one core, with the same batch. They take turns.

    So do two plain processes at once. Where cores slow each other down, no team could do better than they.
    """
    cluster()
    agent = ACKTR("Ant-v5", seed=1, steps=BUDGET, num_envs=environments, rollout_steps=32, workers=2)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(2) as threads:
        plain = [stack.enter_context(plain_process(core, environments, out)) for core in range(2)]
        stack.callback(agent.close)
        agent.learn(ray_address=namespaces.ADDRESS, callback=lambda metrics: metrics.nupdates < 3)
        rounds = [
            (sum(threads.map(lambda each: each.turn(TURN), plain)), plain[number % 2].turn(TURN), turn(agent))
            for number in range(ROUNDS)
        ]
    (pairs, rates, turns), batch = zip(*rounds, strict=True), agent.settings.batch_size
    ratios = [batch / own["seconds"] / rate for own, rate in zip(turns, rates, strict=True)]
    limits = [pair / rate for pair, rate in zip(pairs, rates, strict=True)]
    cost = {name: statistics.median(own[name] for own in turns) for name in turns[0]}
    print(f"{environments} environments: one process makes {statistics.median(rates):,.0f} steps/s.")
    print(f"Two at once: {statistics.median(limits):.2f} times ({min(limits):.2f} to {max(limits):.2f}).")
    print(f"Per update, each of two workers sends {cost.pop('bytes') / 1e3:,.0f} kB. Milliseconds:")
    print("  " + ", ".join(f"{name} {1e3 * value:.1f}" for name, value in cost.items() if value))
    project(cost, statistics.median(own["bytes"] for own in turns), batch // 2)
    label = f"Two workers over one ({min(ratios):.2f} to {max(ratios):.2f})"
    return verdict(label, statistics.median(ratios), least=1.7)


def project(cost: dict[str, float], sent: float, each: int) -> None:
    """Every worker keeps its part. Waiting and bytes grow with log₂ N, and all the driver's work with N."""
    for workers in (8, 32, 128, 256):
        exchanges = (math.log2(workers) - 1) * cost["waiting"] + math.log2(workers) * sent / GIGABIT
        seconds = cost["seconds"] + exchanges + (workers / 2 - 1) * cost["driver"]
        print(f"  Projected for {workers}: {seconds:.2f} s, {workers * each / seconds:,.0f} steps/s")


def rate(out: Path) -> list[bool]:
    return [compare(environments, out) for environments in (16, 64, 128)]


def failure(out: Path) -> list[bool]:
    """It leaves one node, so it comes last."""
    victim, times = cluster().nodes[1], []

    def kill_in_mid_run(metrics: Metrics) -> None:
        times.append(metrics.time)
        if metrics.nupdates == 20:
            print(
                f"Killing a node at step {metrics.total_timesteps:,}, at a return of {metrics.eprewmean:.0f}."
            )
            victim.kill()

    with contextlib.closing(ACKTR("CartPole-v1", seed=1, workers=2)) as agent:
        agent.learn(100_000, ray_address=namespaces.ADDRESS, callback=kill_in_mid_run)
    print(f"The run stood still for {times[21] - times[19]:.0f} s.")
    return [verdict("CartPole-v1: mean of 100 episodes", statistics.fmean(agent.evaluate(100)), least=475)]


if __name__ == "__main__":
    if "CLUSTER_DISK" in os.environ:
        sys.exit(main({"rate": rate, "failure": failure}, __doc__))
    with tempfile.TemporaryDirectory() as disk:
        inside = os.environ | {"CLUSTER_DISK": disk}
        sys.exit(subprocess.run([*namespaces.ISOLATED, sys.executable, *sys.argv], env=inside).returncode)
