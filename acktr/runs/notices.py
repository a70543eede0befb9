"""What a run tells its user besides its progress: what it has detected, and what is wrong."""

from __future__ import annotations

import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from acktr.common.infos import SUCCESS
from acktr.errors import RunWarning
from acktr.runs.diagnosis import Finding
from acktr.runs.metrics import Metrics, column_of
from acktr.runtime.output import say

if TYPE_CHECKING:
    from acktr.common.episodes import Episode
    from acktr.runs.state import RunState


class Detections:
    """Speaks after the first update, since only acting shows whether the environment gives masks."""

    def __init__(self, run: RunState) -> None:
        self._run, self._has_spoken = run, False

    def report(self, metrics: Metrics, episodes: Sequence[Episode]) -> None:
        if not self._has_spoken:
            self._has_spoken = True
            say(f"Detected: {'; '.join(self._facts())}.")
            if self._run.progress.vitals.is_waiting:
                start = self._run.settings.replay_start
                say(f"Learning begins when the replay buffer holds {start:,} transitions of this task.")

    def _facts(self) -> list[str]:
        policy, settings, task = self._run.policy, self._run.settings, self._run.require_task()
        parts, actions = policy.observations.parts, policy.actions
        seen = [f"images of {'x'.join(map(str, part.shape))}" for part in parts if part.white]
        for kind, chosen in (("numbers", lambda p: not p.classes), ("categories", lambda p: p.classes)):
            if size := sum(part.size for part in parts if chosen(part) and not part.white):
                seen.append("1 number" if size == 1 else f"{size:,} {kind}")
        if actions.classes:
            counts = " or ".join(map(str, sorted(set(actions.classes))))
            several = f"{len(actions.classes)} choices, each among " if len(actions.classes) > 1 else ""
            acts = f"{several}{counts} discrete actions"
            acts += ", with action masks" if policy.masked else ", without action masks"
        else:
            acts = _some(actions.size, "continuous action")
        memory = "" if settings.recurrent == "none" else f" with {settings.recurrent}"
        facts = [f"observations of {' and '.join(seen)}", acts, f"network {settings.network}{memory}"]
        facts += [f"{_some(len(task.agents), 'agent')} with one policy"] if task.agents else []
        return facts + ([f"a time limit of {task.time_limit:,} steps"] if task.time_limit else [])


class InfoWarnings:
    """One warning for each key that gives no number. The run goes on, and logs NaN for it."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def report(self, metrics: Metrics, episodes: Sequence[Episode]) -> None:
        faults = {key: x for episode in episodes for key, x in episode.figures.items() if isinstance(x, str)}
        for key in sorted(faults.keys() - self._warned):
            if math.isnan(metrics.success_rate if key == SUCCESS else metrics.info[column_of(key)]):
                self._warned.add(key)
                message = (
                    f"The info key {key} {faults[key]} Training goes on, and logs it once it is a number."
                )
                warnings.warn(message, RunWarning, stacklevel=1)


def say_findings(findings: Sequence[Finding]) -> None:
    if findings:
        say("This run shows signs of trouble:")
    for finding in findings:
        say(textwrap.fill(str(finding), 100, initial_indent="- ", subsequent_indent="  "))


def _some(count: int, thing: str) -> str:
    return f"{count} {thing}{'' if count == 1 else 's'}"
