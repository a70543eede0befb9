"""The training loop. `python -m acktr.train` is `acktr train`."""

import dataclasses
import runpy
import sys
import time
from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits

from acktr.acting.evaluation import Scores
from acktr.algorithm.interface import UpdatePlan, UpdateReport
from acktr.common.episodes import Episode
from acktr.common.vector import EnvironmentFault
from acktr.config.schedules import (
    discount,
    exploring,
    is_outcome_late,
    kl_bound,
    learning_rate,
    least_kl_share,
    rate_change,
)
from acktr.config.settings import Settings
from acktr.errors import TrainingError
from acktr.runs.metrics import Metrics, Progress
from acktr.runs.signals import Signals
from acktr.runs.state import RunState

_MAX_SKIPS_IN_A_ROW = 10


def train(
    run: RunState,
    end: int,
    evaluate: Callable[[], Scores],
    publish: Callable[[Metrics, list[Episode]], bool],
    signals: Signals,
) -> None:
    """Has the run's trainer update it until step `end`, or until `publish` returns False."""
    trainer, progress = run.trainer, run.progress
    assert trainer
    settings = dataclasses.replace(run.settings, steps=progress.budget)  # where the schedules run out
    started, goes_on = time.perf_counter() - progress.seconds, True
    # NumPy's products are too small to gain from threads, which would only fight the environments' own.
    with threadpool_limits(1, "blas"):
        while goes_on and progress.steps < end:
            run.stopwatch.lap("other")
            plan = plan_update(settings, progress, len(run.policy.actions.low))
            report = trainer.update(plan, signals.allowed)
            run.stopwatch.warmed_up()

            progress.record(plan, report, rate_change(settings, plan.learning_rate, report.actor.kl))
            progress.seconds = time.perf_counter() - started
            metrics = Metrics.of(progress, plan, report, settings.info_keys)
            try:
                if _is_evaluation_due(settings, plan.steps, progress.steps):
                    scores = _evaluation(evaluate, signals, progress.steps)
                    metrics = metrics.with_evaluation(scores.mean_return, scores.info, settings.info_keys)
            finally:  # the update is published even if its evaluation fails
                goes_on = publish(metrics, report.episodes)
            _stop_if_stuck(progress, report)


def plan_update(settings: Settings, progress: Progress, continuous_actions: int) -> UpdatePlan:
    lengths = [episode.length for episode in progress.episodes]
    late_outcome = is_outcome_late(settings, progress.final_squares / (progress.squares or 1), lengths)
    return UpdatePlan(
        steps=progress.steps,
        updates=progress.updates,
        max_kl=kl_bound(settings, progress.steps, continuous_actions),
        learning_rate=learning_rate(settings, progress.steps) * progress.rate_factor,
        gamma=discount(settings, progress.reward_mean, progress.reward_square, lengths, late_outcome),
        usual_variance=progress.usual_variance,
        # Statistics that were not finite hold up every step until new ones come.
        new_statistics=progress.updates % settings.stats_interval == 0 or progress.skips_in_a_row > 0,
        late_outcome=late_outcome,
        exploring=exploring(settings, progress.steps),
        least_kl_share=least_kl_share(settings),
        budget=settings.steps,
    )


def present_discount(run: RunState) -> float:
    settings = dataclasses.replace(run.settings, steps=run.progress.budget or run.settings.steps)
    return plan_update(settings, run.progress, len(run.policy.actions.low)).gamma


def _is_evaluation_due(settings: Settings, before: int, after: int) -> bool:
    return bool(settings.eval_every) and after // settings.eval_every > before // settings.eval_every


def _evaluation(evaluate: Callable[[], Scores], signals: Signals, steps: int) -> Scores:
    try:
        with signals.allowed():
            return evaluate()
    except EnvironmentFault as fault:
        fault.step = steps
        raise


def _stop_if_stuck(progress: Progress, report: UpdateReport) -> None:
    if progress.skips_in_a_row == _MAX_SKIPS_IN_A_ROW:
        progress.skips_in_a_row = 0  # so that a resumed run gets as many tries
        raise TrainingError(
            f"{_MAX_SKIPS_IN_A_ROW} updates in a row were skipped, up to step {progress.steps:,}: "
            f"{report.skipped}. The largest observation was {report.largest_observation:.3g}, "
            f"and the largest return {np.abs(report.returns).max():.3g}."
        )


if __name__ == "__main__":
    sys.argv.insert(1, "train")
    runpy.run_module("acktr", run_name="__main__")
