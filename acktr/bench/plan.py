"""From a suite and the user's overrides to a list of runs."""

import dataclasses
import hashlib
import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from acktr.bench.suites import DEFAULT, Suite
from acktr.config.files import ADDED_BY_FORMAT, upgraded
from acktr.config.fitting import idle_choices, make_task, settings_for
from acktr.config.relevance import idle_settings
from acktr.config.settings import ADJUSTABLE, Settings
from acktr.config.values import checked_settings
from acktr.errors import InputError

MAX_RUNS = 10_000
_HOUSEKEEPING = {"env_timeout", "checkpoint_seconds", "keep_checkpoints"}  # they change no result


@dataclass(frozen=True)
class Run:
    task: str
    preset: str
    overrides: Mapping[str, Any]  # as JSON gives them
    steps: int
    seed: int

    @property
    def recipe(self) -> str:
        """What the runs that are averaged together share, but for the task and the budget."""
        return readable(self._recipe(escaped=False))

    def _recipe(self, escaped: bool) -> str:
        values = {
            name: v if isinstance(v, str) else json.dumps(v, ensure_ascii=escaped)
            for name, v in sorted(self.overrides.items())
            if name not in _HOUSEKEEPING
        }
        return " ".join([self.preset, *(f"{name}={value}" for name, value in values.items())])

    @property
    def name(self) -> str:
        """Safe as a file's name, and different for each run. Stored runs are found by it."""
        plain = f"{self.task} {self._recipe(escaped=True)}"
        safe = re.sub(r"[^A-Za-z0-9.=-]+", "_", plain)[:120]
        if not re.fullmatch(r"[\w.=-]+( [a-z0-9_.=-]+)+", plain, re.ASCII) or len(plain) > 120:
            safe += f"_{hashlib.sha256(plain.encode(errors='surrogatepass')).hexdigest()[:8]}"
        return f"{safe}_{self.steps}_seed{self.seed}"

    @property
    def arguments(self) -> dict[str, Any]:
        """`ACKTR`'s keywords."""
        preset = None if self.preset == DEFAULT else self.preset
        return {**self.overrides, "preset": preset, "steps": self.steps, "seed": self.seed}

    def log_in(self, out: Path) -> Path:
        """Each attempt adds its error output to this file, in UTF-8."""
        return out / "runs" / f"{self.name}.log"


def readable(text: str) -> str:
    """Under an ASCII locale, Python keeps a typed é as stand-ins for its bytes. This restores it."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def plan(
    suite: Suite,
    tasks: Sequence[str] | None,
    presets: Sequence[str] | None,
    seeds: range,
    values: Mapping[str, Sequence[Any]],
) -> list[Run]:
    """Every combination, seed by seed, so that a stopped suite has covered the most ground."""
    for name in _HOUSEKEEPING:
        if len(set(values.get(name, ()))) > 1:
            raise InputError(f"{name} changes no result, so it makes no ablation. Give one value.")
    choices = {**{name: [value] for name, value in suite.settings.items()}, **values}
    if "wrappers" in values:  # the suite's are part of its tasks
        own = [
            w
            for w in suite.settings.get("wrappers", ())
            if not any(v.startswith(w) for v in values["wrappers"][0])
        ]
        choices["wrappers"] = [[*own, *values["wrappers"][0]]]
    axes = [seeds, tasks or suite.tasks, presets or suite.presets, *choices.values()]
    if (count := math.prod(map(len, axes))) > MAX_RUNS:
        raise InputError(f"That makes {count:,} runs; the limit is {MAX_RUNS:,}.")
    runs = {}
    for seed, task, preset, *chosen in itertools.product(*axes):
        given = {"seed": seed, "steps": suite.budget(task), **dict(zip(choices, chosen, strict=True))}
        overrides = json.loads(json.dumps(checked_settings(given)))
        run = Run(task, preset, overrides, overrides.pop("steps"), overrides.pop("seed"))
        runs[run.name] = run
    return list(runs.values())


def settings_by_run(runs: Sequence[Run]) -> dict[str, Settings]:
    """Each run's settings, by its name. What is wrong with any is refused before the first starts."""
    found: dict[tuple[str, str, int], Settings] = {}
    idle: dict[tuple[str, str], str] = {}  # these two are by preset and setting
    effective: set[tuple[str, str]] = set()
    for run in runs:
        if (run.task, run.recipe, run.steps) not in found:
            given = run.arguments
            preset = given.pop("preset")
            task = make_task(run.task, given)
            settings = settings_for(task, preset, chosen := checked_settings(given))
            found[run.task, run.recipe, run.steps] = settings
            idle |= {(run.preset, k): why for k, why in idle_choices(task, preset, settings, chosen).items()}
            effective |= {(run.preset, k) for k in chosen.keys() - idle_settings(task, settings).keys()}
    for preset, name in sorted(idle.keys() - effective):
        if not any(name == other for _, other in effective):
            raise InputError(idle[preset, name])
        if len({json.dumps(run.overrides.get(name)) for run in runs}) > 1:  # it would compare equal runs
            raise InputError(f"With the preset {preset}, {idle[preset, name]} Or choose another --preset.")
    return {
        run.name: dataclasses.replace(found[run.task, run.recipe, run.steps], seed=run.seed) for run in runs
    }


def require_same_settings(place: object, stored: Mapping[str, Any], wanted: Settings) -> None:
    """A preset may have changed since, and runs of two recipes must not be averaged."""
    earlier, now = json.loads(json.dumps([upgraded(stored, 1), dataclasses.asdict(wanted)]))
    for name, value in now.items():
        if name not in {*ADJUSTABLE, *ADDED_BY_FORMAT[2]} and (was := earlier[name]) != value:
            raise InputError(
                f"{place} was run with {name} {was}, not {value}. Delete it, or choose another --out."
            )
