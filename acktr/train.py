"""The training loop. `python -m acktr.train` is `acktr train`."""

import functools
import math
import runpy
import sys
import time
from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits

from acktr.algorithm.interface import Trainer, Update, UpdatePlan
from acktr.common.episodes import Episode
from acktr.common.returns import explained_variance
from acktr.common.stopwatch import Stopwatch
from acktr.common.vector import EnvironmentFault
from acktr.config.schedules import discount, kl_bound, learning_rate, moving_average, rate_change
from acktr.config.settings import Settings
from acktr.errors import TrainingError
from acktr.runs.metrics import Metrics, Progress
from acktr.runs.signals import Signals

_MAX_SKIPS_IN_A_ROW = 10


def train(
    trainer: Trainer,
    settings: Settings,
    progress: Progress,
    end: int,
    continuous_actions: int,
    evaluate: Callable[[], float],
    report: Callable[[Metrics, list[Episode]], bool],
    signals: Signals,
    stopwatch: Stopwatch,
) -> None:
    """Orders updates until `progress` reaches `end`, or `report` returns False.

    The schedules run out at `settings.steps`.
    """
    started, goes_on = time.perf_counter() - progress.seconds, True
    # NumPy's products are too small to gain from threads, which would only fight the environments' own.
    with threadpool_limits(1, "blas"):
        while goes_on and progress.steps < end:
            stopwatch.lap("other")
            before = progress.steps
            max_kl = kl_bound(settings, before, continuous_actions)
            rate = learning_rate(settings, before) * progress.rate_factor
            lengths = (episode.length for episode in progress.episodes)
            gamma = discount(settings, progress.reward_mean, progress.reward_square, lengths)
            order = UpdatePlan(before, progress.updates, max_kl, rate, gamma, progress.usual_variance)
            update = trainer.update(order, stopwatch, signals.allowed)
            stopwatch.warmed_up()

            _count(progress, update, rate_change(settings, rate, update.report.kl))
            progress.seconds = time.perf_counter() - started
            metrics = _metrics(progress, order, update)
            try:
                if (every := settings.eval_every) and progress.steps // every > before // every:
                    with signals.allowed():
                        metrics = metrics._replace(eval_return=evaluate())
            except EnvironmentFault as fault:
                fault.step = progress.steps
                raise
            finally:  # the update is reported even if its evaluation fails
                goes_on = report(metrics, update.episodes)

            if progress.skips_in_a_row == _MAX_SKIPS_IN_A_ROW:
                progress.skips_in_a_row = 0
                raise TrainingError(
                    f"{_MAX_SKIPS_IN_A_ROW} updates in a row were skipped, up to step {progress.steps:,}: "
                    f"{update.report.skipped}. The largest observation was {update.largest_observation:.3g}, "
                    f"and the largest return {np.abs(update.returns).max():.3g}."
                )


def _count(progress: Progress, update: Update, rate_factor: float) -> None:
    if update.report.skipped:
        progress.skipped_updates += 1
        progress.skips_in_a_row += 1
    else:
        _average_in(progress, update)
        progress.rate_factor *= rate_factor
        progress.skips_in_a_row = 0
    progress.steps += len(update.values)
    progress.updates += 1
    progress.episodes += update.episodes


def _metrics(progress: Progress, order: UpdatePlan, update: Update) -> Metrics:
    report, values, returns = update.report, update.values.astype(float), update.returns.astype(float)
    return Metrics(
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
        max_kl=order.max_kl,
        vFv=report.vFv,
        learning_rate=order.learning_rate,
        time=progress.seconds,
        scale=report.scale,
        skipped_updates=progress.skipped_updates,
        eval_return=math.nan,
    )


def _average_in(progress: Progress, update: Update) -> None:
    average = functools.partial(moving_average, updates=progress.updates)
    progress.usual_variance = average(progress.usual_variance, update.report.advantage_variance)
    if (rewards := update.rewards).size:
        progress.reward_mean = average(progress.reward_mean, float(rewards.sum()) / rewards.size)
        progress.reward_square = average(progress.reward_square, float(rewards @ rewards) / rewards.size)


if __name__ == "__main__":
    sys.argv.insert(1, "train")
    runpy.run_module("acktr", run_name="__main__")
