"""The training loop. `python -m acktr.train` is `acktr train`."""

import functools
import math
import sys
import time
from collections.abc import Callable, Generator

import numpy as np
from threadpoolctl import threadpool_limits

from acktr.common.episodes import Episode
from acktr.common.returns import explained_variance
from acktr.common.stopwatch import Stopwatch
from acktr.common.vector import EnvironmentFault
from acktr.config import Settings
from acktr.errors import TrainingError
from acktr.runs.metrics import Metrics, Progress
from acktr.runs.signals import Signals
from acktr.schedules import discount, kl_bound, learning_rate, moving_average, rate_change
from acktr.updates import Order, Trainer, Update

__all__: list[str] = []

_MAX_SKIPS_IN_A_ROW = 10


def train(
    trainer: Trainer,
    settings: Settings,
    progress: Progress,
    continuous_actions: int,
    evaluate: Callable[[], float],
    signals: Signals,
    stopwatch: Stopwatch,
) -> Generator[tuple[Metrics, list[Episode]], None, None]:
    """Orders updates until `progress` reaches `settings.steps`, and yields after each."""
    started, skips = time.perf_counter() - progress.seconds, 0
    # NumPy's products are too small to gain from threads, which would only fight the environments' own.
    with threadpool_limits(1, "blas"):
        while progress.steps < settings.steps:
            stopwatch.lap("other")
            before = progress.steps
            max_kl = kl_bound(settings, before, continuous_actions)
            rate = learning_rate(settings, before) * progress.rate_factor
            lengths = (episode.length for episode in progress.episodes)
            gamma = discount(settings, progress.reward_mean, progress.reward_square, lengths)
            order = Order(before, progress.updates, max_kl, rate, gamma, progress.usual_variance)
            update = trainer.update(order, stopwatch, signals.allowed)
            report, values, returns = update.report, update.values.astype(float), update.returns.astype(float)
            stopwatch.warmed_up()

            if not report.skipped:
                _average_in(progress, update)
            progress.steps += len(values)
            progress.updates += 1
            progress.rate_factor *= 1 if report.skipped else rate_change(settings, rate, report.kl)
            progress.skipped_updates += bool(report.skipped)
            progress.seconds, progress.budget = time.perf_counter() - started, settings.steps
            progress.episodes += update.episodes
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
                learning_rate=rate,
                time=progress.seconds,
                scale=report.scale,
                skipped_updates=progress.skipped_updates,
                eval_return=math.nan,
            )
            try:
                if (every := settings.eval_every) and progress.steps // every > before // every:
                    with signals.allowed():
                        metrics = metrics._replace(eval_return=evaluate())
            except EnvironmentFault as fault:
                fault.step = progress.steps
                raise
            finally:  # the update is reported even if its evaluation fails
                yield metrics, update.episodes

            skips = skips + 1 if report.skipped else 0
            if skips == _MAX_SKIPS_IN_A_ROW:
                raise TrainingError(
                    f"{skips} updates in a row were skipped, up to step {progress.steps:,}: "
                    f"{report.skipped}. The largest observation was {update.largest_observation:.3g}, "
                    f"and the largest return {np.abs(returns).max():.3g}."
                )


def _average_in(progress: Progress, update: Update) -> None:
    average = functools.partial(moving_average, updates=progress.updates)
    progress.usual_variance = average(progress.usual_variance, update.report.advantage_variance)
    if (rewards := update.rewards).size:
        progress.reward_mean = average(progress.reward_mean, float(rewards.sum()) / rewards.size)
        progress.reward_square = average(progress.reward_square, float(rewards @ rewards) / rewards.size)


if __name__ == "__main__":
    from acktr.cli import main

    sys.exit(main(["train", *sys.argv[1:]]))
