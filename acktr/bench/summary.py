"""A suite's statistics: means over seeds, and the interquartile mean over tasks, with bootstrap intervals."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import trim_mean

from acktr.bench import published
from acktr.bench.plan import readable
from acktr.bench.published import Published
from acktr.bench.results import Result
from acktr.bench.suites import OURS, SUITES

RESAMPLES = 2000
_ORDER = list(dict.fromkeys(task for suite in SUITES.values() for task in suite.tasks))


class Estimate(NamedTuple):
    """With its 95% interval, which is NaN for a single seed."""

    value: Any
    low: Any
    high: Any


@dataclass(frozen=True)
class TaskSummary:
    name: str
    recipes: Mapping[str, Sequence[Result]]  # by seed
    published: Sequence[Published]
    paper: Published | None
    threshold: float | None

    @property
    def results(self) -> list[Result]:
        return [result for seeds in self.recipes.values() for result in seeds]

    def normalised(self, recipe: str) -> np.ndarray:
        """Each seed's training score: 0 is a random policy's, and 1 the paper's or else the best mean."""
        means = [np.mean([result.training_score for result in seeds]) for seeds in self.recipes.values()]
        top = self.paper.score if self.paper else np.fmax.reduce(means)
        floor = np.mean([result.random_return for result in self.results])
        scores = np.array([result.training_score for result in self.recipes[recipe]])
        return (scores - floor) / (top - floor if top > floor else math.nan)


def summarise(results: Iterable[Result], thresholds: Mapping[str, float]) -> list[TaskSummary]:
    results = sorted(results, key=lambda result: (_natural(result), result.run.steps, result.run.seed))
    budgets = Counter(task for task, _ in {(result.run.task, result.run.steps) for result in results})
    grouped: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        run = result.run
        grouped[run.task][run.recipe + (f" steps={run.steps}" if budgets[run.task] > 1 else "")].append(
            result
        )

    summaries = []
    for task in sorted(
        grouped, key=lambda task: (_ORDER.index(task) if task in _ORDER else len(_ORDER), task)
    ):
        own = [result for seeds in grouped[task].values() for result in seeds]
        stock = all(result.is_stock for result in own)
        paper = published.papers(task) if stock else None
        threshold = own[0].solved_at if paper is None else min(0.75 * paper.score, paper.score / 0.75)
        rows = published.scores(task) if stock else []
        threshold = thresholds.get(task, threshold)
        summaries.append(
            TaskSummary(readable(task.removeprefix(OURS)), dict(grouped[task]), rows, paper, threshold)
        )
    return summaries


def mean_of(seeds: Sequence[Any]) -> Estimate:
    """Of numbers, or of curves point by point."""
    return _bootstrap([np.array(seeds, float)], lambda scores: scores.mean(axis=1))


def interquartile_mean(tasks: Sequence[np.ndarray]) -> Estimate:
    """Of all runs' scores, with seeds resampled within each task (Agarwal et al., 2021)."""
    return _bootstrap(tasks, lambda scores: trim_mean(scores, 0.25, axis=1))


def overall(tasks: Sequence[TaskSummary]) -> tuple[list[str], dict[str, Estimate]]:
    """The tasks on which every recipe has a normalised score, and each one's interquartile mean there."""
    recipes = recipes_of(tasks)
    shared = [
        task
        for task in tasks
        if all(r in task.recipes and np.isfinite(task.normalised(r)).all() for r in recipes)
    ]
    means = {r: interquartile_mean([task.normalised(r) for task in shared]) for r in recipes if shared}
    return [task.name for task in shared], means


def recipes_of(tasks: Sequence[TaskSummary]) -> list[str]:
    return list(dict.fromkeys(recipe for task in tasks for recipe in task.recipes))


def _bootstrap(strata: Sequence[np.ndarray], statistic: Callable[[np.ndarray], np.ndarray]) -> Estimate:
    """`statistic` takes [resamples, runs, ...]."""
    value, rng = statistic(np.concatenate(strata)[None])[0], np.random.default_rng(0)
    if all(len(seeds) < 2 for seeds in strata):
        return Estimate(value, value * math.nan, value * math.nan)
    drawn = [seeds[rng.integers(len(seeds), size=(RESAMPLES, len(seeds)))] for seeds in strata]
    return Estimate(value, *np.percentile(statistic(np.concatenate(drawn, axis=1)), [2.5, 97.5], axis=0))


def _natural(result: Result) -> list[tuple[str, float, str]]:
    """Orders recipes by their settings' values, so that 128 follows 32."""
    overrides = sorted(result.run.overrides.items())
    values = [(name, v, "") if isinstance(v, int | float) else (name, 0, str(v)) for name, v in overrides]
    return [(result.run.preset, 0, ""), *values]
