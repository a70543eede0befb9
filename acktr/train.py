"""The training loop. `python -m acktr.train` is `acktr train`."""

from __future__ import annotations

import math
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from threadpoolctl import threadpool_limits

from acktr.common.episodes import Episode
from acktr.common.returns import explained_variance
from acktr.config import Settings
from acktr.errors import TrainingError
from acktr.runner import Runner
from acktr.runs.metrics import Metrics, Reporter

if TYPE_CHECKING:
    from acktr.learner import Learner
    from acktr.policies import ActorCritic

__all__: list[str] = []

_MAX_SKIPS_IN_A_ROW = 10


@dataclass
class Progress:
    steps: int = 0
    updates: int = 0
    seconds: float = 0.0
    episodes: deque[Episode] = field(default_factory=lambda: deque(maxlen=100))

    def mean(self, quantity: str) -> float:
        """The mean `score` or `length` of the last 100 episodes."""
        return statistics.fmean(getattr(e, quantity) for e in self.episodes) if self.episodes else math.nan


def kl_bound(settings: Settings, steps: int) -> float:
    """Falls linearly towards zero at the end of the budget, but not below its floor."""
    return settings.max_kl * max(1 - steps / settings.steps, settings.max_kl_floor)


def train(
    policy: ActorCritic,
    runner: Runner,
    learner: Learner,
    settings: Settings,
    progress: Progress,
    reporters: Sequence[Reporter],
    should_stop: Callable[[], bool],
) -> None:
    """Alternates rollouts and updates until `progress` reaches `settings.steps`."""
    started, skips = time.perf_counter() - progress.seconds, 0
    # NumPy's products are too small to gain from threads, which would only fight the environments' own.
    with threadpool_limits(1, "blas"):
        while progress.steps < settings.steps and not should_stop():
            rollout = runner.collect()
            max_kl = kl_bound(settings, progress.steps)
            report = learner.update(rollout, max_kl)
            policy.adapt(rollout.observations)

            progress.steps += int(rollout.valid.sum())
            progress.updates += 1
            progress.seconds = time.perf_counter() - started
            progress.episodes += rollout.episodes
            values, returns = rollout.values[rollout.valid], rollout.returns[rollout.valid]
            metrics = Metrics(
                eplenmean=progress.mean("length"),
                eprewmean=progress.mean("score"),
                explained_variance=explained_variance(values, returns),
                fps=progress.steps / progress.seconds,
                nupdates=progress.updates,
                policy_entropy=report.policy_entropy,
                policy_loss=report.policy_loss,
                total_timesteps=progress.steps,
                value_loss=float(np.mean(np.square(returns - values))),
                kl=report.kl,
                max_kl=max_kl,
                vFv=report.vFv,
                learning_rate=settings.learning_rate,
                time=progress.seconds,
                scale=report.scale,
            )
            for reporter in reporters:
                reporter.report(metrics, rollout.episodes)

            skips = skips + 1 if report.skipped else 0
            if skips == _MAX_SKIPS_IN_A_ROW:
                raise TrainingError(
                    f"{skips} updates in a row had non-finite gradients, up to step {progress.steps}."
                )


if __name__ == "__main__":
    from acktr.cli import main

    sys.exit(main(["train", *sys.argv[1:]]))
