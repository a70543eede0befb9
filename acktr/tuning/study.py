"""The search and the final round. One process owns the study's database, and has others train."""

import dataclasses
import functools
import statistics
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import optuna
import sqlalchemy
from optuna.trial import FrozenTrial, TrialState

from acktr.errors import InputError, RunWarning, TrainingError, one_line
from acktr.runtime.output import say, show_number
from acktr.tuning import space as spaces
from acktr.tuning.plan import StudyPlan
from acktr.tuning.trainees import Job, Order, Outcome

DATABASE = "study.db"
_RANDOM_TRIALS = 6  # before the sampler follows the results
_UNPRUNED_TRIALS = 4  # whose scores the later ones are held to
_FAILURES_AT_FIRST = 3  # that show the fault to lie with the task


class Finalist(NamedTuple):
    trial: FrozenTrial | None  # None for the defaults
    scores: list[float | None]  # by fresh seed, with None where the run failed

    @property
    def name(self) -> str:
        return f"trial {self.trial.number}" if self.trial else "defaults"

    @property
    def mean(self) -> float | None:
        known = [score for score in self.scores if score is not None]
        return statistics.fmean(known) if len(known) == len(self.scores) else None


class Study:
    """Each result is committed as it comes, so a kill loses only the runs under way."""

    def __init__(self, plan: StudyPlan, folder: Path) -> None:
        self._plan, self._warned = plan, set[str]()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        url = sqlalchemy.URL.create("sqlite", database=str((folder / DATABASE).absolute()))
        try:
            self._study = study = optuna.create_study(
                storage=url.render_as_string(),
                study_name="acktr",
                direction="maximize",
                load_if_exists=True,
                # A slow starter often wins in the end, so the first stage prunes nothing.
                pruner=optuna.pruners.MedianPruner(_UNPRUNED_TRIALS, n_warmup_steps=2),
            )
        except (sqlalchemy.exc.DatabaseError, RuntimeError) as error:
            cause = one_line(getattr(error, "orig", error))
            raise InputError(f"Cannot open {folder / DATABASE} ({cause}). Choose another --out.") from None
        if "plan" not in study.user_attrs:
            study.set_user_attr("plan", dataclasses.asdict(plan))
        plan.require_same(study.user_attrs["plan"], folder)
        self._retry_interrupted()

    def finished(self) -> list[FrozenTrial]:
        """Not those that were interrupted, which are tried again under a new number."""
        marks = self._study.user_attrs
        return [
            t
            for t in self._study.get_trials(deepcopy=False)
            if t.state.is_finished() and f"interrupted/{t.number}" not in marks
        ]

    def trials(self, count: int) -> Iterator[Job]:
        """Those that are missing of that many."""
        distributions = spaces.distributions(self._plan.space)
        for _ in range(count - len(self.finished())):
            # With a seed for each trial, a resumed study does not draw its first ones again.
            seed = self._plan.trial_seed(len(self._study.get_trials(deepcopy=False))) % 2**32
            self._study.sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
            trial = self._study.ask(distributions)
            order = self._order(trial.params, self._plan.trial_seed(trial.number))
            yield Job(
                order, functools.partial(self._finish, trial, count), functools.partial(_goes_on, trial)
            )

    def finalists(self, count: int, seeds: int) -> list[Finalist]:
        """The defaults and the best trials, with the scores that they have on fresh seeds so far."""
        scores = self._study.user_attrs
        return [
            Finalist(trial, [scores.get(_key(trial, seed)) for seed in range(seeds)])
            for trial in self._contenders(count)
        ]

    def reruns(self, count: int, seeds: int) -> Iterator[Job]:
        """All finalists get the same seeds, which no trial has had."""
        done = self._study.user_attrs
        for trial in self._contenders(count):
            for seed in (seed for seed in range(seeds) if done.get(_key(trial, seed)) is None):
                order = self._order(trial.params if trial else None, self._plan.fresh_seed(seed))
                yield Job(order, functools.partial(self._finish_rerun, trial, seed))

    def recall(self, key: str) -> Any:
        return self._study.user_attrs.get(key)

    def remember(self, key: str, value: Any) -> None:
        self._study.set_user_attr(key, value)

    def _contenders(self, count: int) -> list[FrozenTrial | None]:
        complete = [trial for trial in self.finished() if trial.state == TrialState.COMPLETE]
        # Where final scores are equal, as on a task that all solve, the quicker learner goes first.
        complete.sort(
            key=lambda t: (t.value, statistics.fmean(t.intermediate_values.values() or [0])), reverse=True
        )
        distinct: dict[str, FrozenTrial] = {}
        for trial in complete:
            distinct.setdefault(repr(self._plan.config(trial.params)), trial)
        return [None, *list(distinct.values())[:count]]

    def _retry_interrupted(self) -> None:
        for trial in self._study.get_trials(states=[TrialState.RUNNING]):
            self._study.set_user_attr(f"interrupted/{trial.number}", True)
            self._study.tell(trial.number, state=TrialState.FAIL)
            self._study.enqueue_trial(trial.params)

    def _order(self, parameters: Mapping[str, Any] | None, seed: int) -> Order:
        return Order(self._plan.config(parameters), seed, self._plan.score, self._plan.episodes)

    def _finish(self, trial: optuna.Trial, count: int, outcome: Outcome) -> None:
        if outcome.score is not None:
            self._study.tell(trial, outcome.score)
        else:
            self._study.tell(trial, state=TrialState.FAIL if outcome.failure else TrialState.PRUNED)
        finished, values = self.finished(), spaces.values_of(trial.params, self._plan.space)
        drawn = ", ".join(f"{name} {value}" for name, value in values.items())
        say(f"[{len(finished)}/{count}] Trial {trial.number} ({drawn}): {self._verdict(outcome)}")
        if len(finished) >= min(_FAILURES_AT_FIRST, count) and all(
            t.state == TrialState.FAIL for t in finished
        ):
            raise TrainingError(f"Every trial so far has failed. {outcome.failure}")

    def _finish_rerun(self, trial: FrozenTrial | None, seed: int, outcome: Outcome) -> None:
        self._study.set_user_attr(_key(trial, seed), outcome.score)
        name = Finalist(trial, []).name.capitalize()
        say(f"{name} on seed {self._plan.fresh_seed(seed)}: {self._verdict(outcome)}")

    def _verdict(self, outcome: Outcome) -> str:
        for message in sorted(set(outcome.warnings) - self._warned):
            self._warned.add(message)
            warnings.warn(message, RunWarning, stacklevel=1)
        if outcome.score is not None:
            return show_number(outcome.score)
        return f"failed. {outcome.failure}" if outcome.failure else "pruned"


def _goes_on(trial: optuna.Trial, stage: int, score: float) -> bool:
    trial.report(score, stage)
    return not trial.should_prune()


def _key(trial: FrozenTrial | None, seed: int) -> str:
    return f"rerun/{trial.number if trial else 'defaults'}/{seed}"
