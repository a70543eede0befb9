"""What a study is to do. All that is wrong with it is refused before the first trial."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from acktr.common.task import Task
from acktr.config import fitting
from acktr.config.relevance import idle_settings
from acktr.config.settings import FIELDS
from acktr.config.values import checked_settings
from acktr.errors import InputError
from acktr.tuning import space as spaces

_FRESH_SEEDS = 1_000_000  # above the first seed, where no trial's lies


@dataclasses.dataclass(frozen=True)
class StudyPlan:
    """A study keeps it, and goes on only with the same."""

    env: str
    preset: str
    fixed: dict[str, Any]  # the user's settings, with the steps of a trial
    space: dict[str, Any]
    adaptations: dict[str, Any]  # see `kept_adaptations`
    score: str  # return or success_rate
    episodes: int
    seed: int

    @classmethod
    def of(
        cls, env: str, given: Mapping[str, Any], space_file: Path | None, score: str, episodes: int
    ) -> Self:
        fixed = dict(given)
        named, seed = fixed.pop("preset", None), checked_settings({"seed": fixed.pop("seed", 0)})["seed"]
        fixed = json.loads(json.dumps(checked_settings(fixed)))
        if fixed.get("workers", 1) > 1:
            raise InputError("A trial trains in one process. To use more cores, raise --jobs.")
        own = spaces.read_space(space_file) if space_file else None
        task = fitting.make_task(env, fixed)
        preset, recipe = fitting.preset_for(task, named), fitting.settings_for(task, named, fixed)
        for message in fitting.idle_choices(task, preset, recipe, checked_settings(fixed)).values():
            raise InputError(message)
        if own is None:
            unwanted = {*fixed, *idle_settings(task, recipe)}
            space = {
                name: values for name, values in spaces.usual_space(recipe).items() if name not in unwanted
            }
        else:
            space = own
        if not space:
            raise InputError(
                "Every setting that would be searched is fixed. Leave some out, or give a --space."
            )
        for name in sorted(space.keys() & fixed.keys()):
            raise InputError(f"{name} is both searched and fixed. Leave it out of one.")
        _require_effects(task, preset, fixed, space)
        adaptations = {k: v for k, v in spaces.kept_adaptations(space, recipe).items() if k not in fixed}
        return cls(env, preset, fixed, space, adaptations, score, episodes, seed)

    def config(self, parameters: Mapping[str, Any] | None) -> dict[str, Any]:
        """The config file of a trial, or of the defaults."""
        tuned = {} if parameters is None else spaces.values_of(parameters, self.space) | self.adaptations
        return {"env": self.env, "preset": self.preset, **self.fixed, **tuned}

    def valid_config(self, parameters: Mapping[str, Any] | None) -> dict[str, Any]:
        """Without what the searched settings have left with no effect, which `train` would refuse."""
        config = self.config(parameters)
        given = checked_settings({name: value for name, value in config.items() if name in FIELDS})
        task = fitting.make_task(self.env, given)
        idle = fitting.idle_choices(task, self.preset, fitting.settings_for(task, self.preset, given), given)
        return {name: value for name, value in config.items() if name not in idle}

    def trial_seed(self, number: int) -> int:
        return (self.seed + number) % 2**63

    def fresh_seed(self, number: int) -> int:
        return self.trial_seed(_FRESH_SEEDS + number)

    def require_same(self, stored: Mapping[str, Any], folder: Path) -> None:
        """Trials of two plans cannot be compared."""
        earlier, now = (
            {**plan, **plan["fixed"], "fixed": None} for plan in (stored, dataclasses.asdict(self))
        )
        for name in ["env", "preset", *self.fixed, *earlier]:
            if earlier.get(name) != now.get(name):
                was = "another space" if name == "space" else f"{name} {earlier.get(name, 'left out')}"
                raise InputError(
                    f"The study in {folder} has {was}. Repeat its command, or choose another --out."
                )


def _require_effects(task: Task, preset: str, fixed: Mapping[str, Any], space: spaces.Space) -> None:
    """A searched setting may owe its effect to another's choice, as `recurrent_size` does to `recurrent`."""
    choices = [checked_settings({name: value}) for name in space for value in spaces.extremes(space[name])]
    idle = [idle_settings(task, fitting.settings_for(task, preset, {**fixed, **one})) for one in choices]
    for name in space:
        if all(name in each for each in idle):
            raise InputError(f"{name} would have no effect here: it needs {idle[0][name]}. Leave it out.")
