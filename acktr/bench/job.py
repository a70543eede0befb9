"""Carries out one run of a suite: trains or resumes it, scores it, and writes its result."""

import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np

from acktr.acting.evaluation import DEFAULT_MAX_STEPS, play_episodes
from acktr.agent import ACKTR
from acktr.bench import plan
from acktr.bench.results import EVALUATION_EPISODES, RANDOM_EPISODES, Result, curve_steps, rounded
from acktr.common.cores import usable_cores
from acktr.common.task import Task
from acktr.config.settings import ADJUSTABLE
from acktr.runs.folder import RunFolder, versions
from acktr.runs.state import RunState


def folder_of(run: plan.Run, out: Path) -> RunFolder:
    return RunFolder(out / "runs" / run.name)


def carry_out(run: plan.Run, out: Path, report_steps: Callable[[int], None]) -> None:
    folder = folder_of(run, out)
    if folder.checkpoints():
        agent = ACKTR.load(folder.path, **{k: v for k, v in run.overrides.items() if k in ADJUSTABLE})
        plan.require_same_settings(
            folder.path, dataclasses.asdict(agent.settings), plan.settings_by_run([run])[run.name]
        )
    else:
        given = run.arguments
        agent = ACKTR.from_state(RunState.begin(run.task, given.pop("preset"), None, given))
    report_steps(agent.steps)
    with contextlib.closing(agent):
        agent.learn(
            max(run.steps - agent.steps, 0),
            out=folder.path,
            callback=lambda metrics: report_steps(metrics.total_timesteps),
            allow_workers=True,
        )

    task, progress = agent.state.require_task(), agent.state.progress
    log = np.genfromtxt(folder.path / "progress.csv", delimiter=",", names=True, ndmin=1)
    rows = np.searchsorted(log["total_timesteps"], curve_steps(run.steps))
    deterministic = not task.is_atari  # the likeliest actions can repeat one game, or stall in it
    Result(
        run,
        curve=[
            None if np.isnan(score) else score for score in rounded(log["eprewmean"].take(rows, mode="clip"))
        ],
        last_returns=rounded([episode.score for episode in progress.episodes]),
        evaluation=rounded(agent.evaluate(EVALUATION_EPISODES, seed=run.seed, deterministic=deterministic)),
        deterministic=deterministic,
        random_return=rounded([random_return(task)])[0],
        solved_at=task.solved_at,
        seconds=round(progress.seconds, 1),
        cores=usable_cores(),
        settings=dataclasses.asdict(agent.settings),
        versions=versions(),
    ).write(out)


def random_return(task: Task) -> float:
    """The mean return of uniformly random legal actions."""
    rng, actions = np.random.default_rng(0), task.actions

    def act(observations: np.ndarray, masks: np.ndarray | None, starts: np.ndarray | None) -> np.ndarray:
        draws = rng.uniform(-1, 1, (len(observations), actions.size))
        return actions.decode(actions.best(draws, masks))

    start = functools.partial(task.open, "auto", RANDOM_EPISODES, np.random.SeedSequence(0))
    return statistics.fmean(play_episodes(start, act, RANDOM_EPISODES, task.time_limit or DEFAULT_MAX_STEPS))
