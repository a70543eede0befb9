"""`acktr tune` from its flags to its files."""

import contextlib
import csv
import io
import json
import shlex
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w
from optuna.trial import FrozenTrial, TrialState

from acktr.common.cores import usable_cores
from acktr.errors import InputError, TrainingError
from acktr.runs.folder import RunFolder
from acktr.runs.signals import Signals
from acktr.runtime.files import replacing
from acktr.runtime.output import say, show_number
from acktr.tuning import space as spaces
from acktr.tuning.plan import StudyPlan
from acktr.tuning.study import DATABASE, Finalist, Study
from acktr.tuning.trainees import Trainees

_BEST, _TRIALS = "best.toml", "trials.csv"


def tune(plan: StudyPlan, out: Path, trials: int, finalists: int, seeds: int, jobs: int | None) -> None:
    folder, width = RunFolder(out), jobs or usable_cores()
    if not (out / DATABASE).exists():
        folder.require_unused()
        for name in (name for name in (_BEST, _TRIALS) if (out / name).exists()):
            raise InputError(f"{out} already has a {name}, but no study. Choose another --out.")
    with folder.locked(), Signals() as signals, contextlib.closing(Trainees(width, signals)) as trainees:
        study = Study(plan, out)
        _announce(plan, trials, len(study.finished()), width)
        try:
            trainees.carry_out(study.trials(trials))
            say(f"Scoring the defaults and the best trials again, each on {seeds} fresh seeds.")
            trainees.carry_out(study.reruns(finalists, seeds))
        except (KeyboardInterrupt, SystemExit):
            say("Stopped. The same command continues the study.")
            raise
        finally:
            _write(folder, study, _TRIALS, _trial_table(plan, study.finished()))
        _conclude(plan, folder, study, study.finalists(finalists, seeds))


def _announce(plan: StudyPlan, trials: int, done: int, width: int) -> None:
    start = f" {done} are done." if done else ""
    say(
        f"Tuning the preset {plan.preset} on {plan.env}: {trials} trials of {plan.fixed['steps']:,} steps, "
        f"{width} at a time.{start} The space is:"
    )
    for name, values in plan.space.items():  # as a --space file has it
        if isinstance(values, dict):
            text = f"{{{', '.join(f'{key} = {json.dumps(end)}' for key, end in values.items())}}}"
        else:
            text = json.dumps(values)
        say(f"  {name} = {text}")


def _conclude(plan: StudyPlan, folder: RunFolder, study: Study, finalists: Sequence[Finalist]) -> None:
    means = {each.name: each.mean for each in finalists if each.mean is not None}
    if not means:
        raise TrainingError("Every finalist has failed on a fresh seed. The same command tries them again.")
    best = next(each for each in finalists if each.mean == max(means.values()))  # the defaults win a tie
    table = [f"{'':12}{'in search':>12}{'on fresh seeds':>18}   each seed", *map(_row, finalists)]
    verdict = f"{best.name.capitalize()} did best." if best.trial else "No trial has beaten the defaults."
    if best.trial and not _is_clear(best, finalists[0]):
        verdict += " Its lead over the defaults is within the noise of these seeds."
    lines = [f"Mean {plan.score.replace('_', ' ')} after {plan.fixed['steps']:,} steps:", *table, verdict]
    config = tomli_w.dumps(plan.valid_config(best.trial.params if best.trial else None))
    _write(folder, study, _BEST, "".join(f"# {line}\n" for line in lines) + config)
    say(
        "\n".join(
            ["", *lines, f"To train with it: acktr train --config {shlex.quote(str(folder.path / _BEST))}"]
        )
    )


def _row(finalist: Finalist) -> str:
    def shown(score: float | None) -> str:
        return "failed" if score is None else show_number(score)

    searched = shown(finalist.trial.value) if finalist.trial else "-"
    each = "  ".join(map(shown, finalist.scores))
    return f"{finalist.name:12}{searched:>12}{shown(finalist.mean):>18}   {each}"


def _is_clear(best: Finalist, defaults: Finalist) -> bool:
    """Whether the lead is over two standard errors."""
    ours, theirs = ([s for s in each.scores if s is not None] for each in (best, defaults))
    if defaults.mean is None or len(ours) < 2:
        return defaults.mean is None
    error = ((statistics.variance(ours) + statistics.variance(theirs)) / len(ours)) ** 0.5
    return statistics.fmean(ours) - defaults.mean > 2 * error


def _trial_table(plan: StudyPlan, trials: Sequence[FrozenTrial]) -> str:
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow(["trial", "state", plan.score, "seed", *plan.space])
    for trial in trials:
        values: Mapping[str, Any] = spaces.values_of(trial.params, plan.space)
        score = trial.value if trial.state == TrialState.COMPLETE else None
        described = trial.number, trial.state.name.lower(), score, plan.trial_seed(trial.number)
        table.writerow([*described, *map(json.dumps, values.values())])  # a text keeps its quotes
    return text.getvalue()


def _write(folder: RunFolder, study: Study, name: str, text: str) -> None:
    """A file that the user has edited since is moved aside."""
    path = folder.path / name
    if path.exists() and path.read_bytes() not in (text.encode(), (study.recall(name) or "").encode()):
        kept = folder.spare_path(f"{path.stem}-edited{path.suffix}")
        path.rename(kept)
        say(f"Your version of {name} is now {kept}.")
    with replacing(path) as file:
        file.write(text.encode())
    study.remember(name, text)
