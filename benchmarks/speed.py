"""Times acktr, its peers and the bare environments side by side. Linux only; time nothing else meanwhile.

python benchmarks/speed.py halfcheetah halfcheetah-v5 walker ant robot pong start-up race

The peers are installed under --out on first use. stable-baselines needs python3.7, or its path in PYTHON37.
"""

import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from contest import Contestant
from race import time_to_score
from training import main, verdict

ENDLESS = 10**9
Rates = Mapping[str, Sequence[float]]


def rates(
    commands: Mapping[str, str], out: Path, seconds: float = 3, rounds: int = 5, warm_up: int = 0
) -> Rates:
    """Steps per second in each round. `acktr` first makes `warm_up` steps."""
    with contextlib.ExitStack() as stack:
        field = {name: stack.enter_context(Contestant(line, out)) for name, line in commands.items()}
        ours = field["acktr"]
        while ours.report["steps"] < warm_up:
            ours.turn(0)
        before, started, computed = ours.report["timings"], ours.seconds, ours.report["cpu_seconds"]
        turns = [{name: c.turn(seconds) for name, c in field.items()} for _ in range(rounds)]
        spent = {phase: total - before[phase] for phase, total in ours.report["timings"].items()}
    spent["other"] += ours.seconds - started - sum(spent.values())  # without the others' turns
    found = {name: [one[name] for one in turns] for name in field}
    print("Steps/s:", "; ".join(f"{name} {statistics.median(r):,.0f}" for name, r in found.items()))
    busy = (ours.report["cpu_seconds"] - computed) / (ours.seconds - started)
    print(f"Our peak RssAnon: {ours.peak_memory:.3f} GB. Cores that we keep busy: {busy:.2f}")
    print("Our time:", "; ".join(f"{phase} {s / sum(spent.values()):.0%}" for phase, s in spent.items() if s))
    return found


def ratio(label: str, above: Sequence[float], below: Sequence[float], **target: float) -> bool:
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    return verdict(f"{label} ({min(ratios):.2f} to {max(ratios):.2f})", statistics.median(ratios), **target)


def faster(found: Rates, *names: str) -> Sequence[float]:
    return max((found[name] for name in names), key=statistics.median)


def halfcheetah(out: Path) -> list[bool]:
    task = f"HalfCheetah-v4 1 {ENDLESS}"  # the newest version that stable-baselines' Python can have
    peers = {name: f"sb3 {name} {task}" for name in ("ppo-1", "ppo-16", "trpo", "a2c", "sbx", "sbx-quick")}
    peers |= {"sb2-acktr": f"sb2 {task}", "rl_games": f"rlgames {task}"}
    ours = {"acktr": f"ours {task}", "limit": "limit HalfCheetah-v4 16 auto"}
    found = rates(ours | peers, out, seconds=2)
    return [
        ratio("HalfCheetah over the limit", found["acktr"], found["limit"], least=0.65),
        ratio("HalfCheetah over stable-baselines' ACKTR", found["acktr"], found["sb2-acktr"], least=4),
        ratio("HalfCheetah over the faster PPO", found["acktr"], faster(found, "ppo-1", "ppo-16"), least=10),
        ratio("HalfCheetah over SBX's PPO", found["acktr"], faster(found, "sbx", "sbx-quick"), least=1),
        ratio("HalfCheetah over rl_games", found["acktr"], found["rl_games"], least=1),
    ]


def against_limit(env: str, backends: Sequence[str], share: float, out: Path) -> list[bool]:
    limits = {f"limit-{backend}": f"limit {env} 16 {backend}" for backend in backends}
    found = rates({"acktr": f"ours {env} 1 {ENDLESS}", **limits}, out)
    return [ratio(f"{env} over the limit", found["acktr"], faster(found, *limits), least=share)]


def pong(out: Path) -> list[bool]:
    task = f"PongNoFrameskip-v4 1 {ENDLESS}"
    ours = {"acktr": f"ours {task}", "no-curvature": f"ours {task} curvature=none"}
    others = {"limit": "limit PongNoFrameskip-v4 32 auto", "a2c": f"sb3 a2c {task}", "ppo": f"sb3 ppo {task}"}
    others["rl_games"] = f"rlgames {task}"
    warm_up = 80 * 640  # past the frequent early decompositions
    found = rates(ours | others, out, seconds=10, rounds=3, warm_up=warm_up)
    return [
        ratio("Pong over A2C", found["acktr"], found["a2c"], least=3.2),
        ratio("Pong over PPO", found["acktr"], found["ppo"], least=4),
        ratio("Pong over rl_games", found["acktr"], found["rl_games"], least=1),
        ratio("Pong: cost of K-FAC", found["no-curvature"], found["acktr"], most=1.1),
    ]


def start_up(out: Path) -> list[bool]:
    extras = []
    for _ in range(4):  # the first warms the file cache
        started = time.perf_counter()
        script = "import os, tensorflow; os._exit(0)"
        subprocess.check_call([sys.executable, "-c", script], stderr=subprocess.DEVNULL)
        imported = time.perf_counter() - started
        with Contestant(f"ours HalfCheetah-v5 1 {ENDLESS}", out) as ours:
            extras.append(ours.seconds - imported)
    label = f"Seconds to the first update, beyond the import ({min(extras[1:]):.1f} to {max(extras[1:]):.1f})"
    return [verdict(label, statistics.median(extras[1:]), most=3)]


BENCHMARKS = {
    "halfcheetah": halfcheetah,
    "halfcheetah-v5": lambda out: against_limit("HalfCheetah-v5", ["auto"], 0.65, out),
    "walker": lambda out: against_limit("Walker2d-v5", ["auto"], 0.75, out),
    "ant": lambda out: against_limit("Ant-v5", ["auto"], 0.75, out),
    "robot": lambda out: against_limit("robot:Courier-v0", ["serial", "workers"], 0.8, out),
    "pong": pong,
    "start-up": start_up,
    "race": lambda out: time_to_score("HalfCheetah-v4", 3000, out) + time_to_score("Hopper-v4", 2000, out),
}

if __name__ == "__main__":
    sys.exit(main(BENCHMARKS, __doc__))
