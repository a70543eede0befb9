"""Everything that a file stores of an agent."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from acktr.common.actions import Actions
from acktr.common.episodes import Episode
from acktr.common.observations import Observations
from acktr.config.settings import Settings
from acktr.config.values import checked_settings
from acktr.errors import InputError
from acktr.runs import archive, formats
from acktr.runs.metrics import Progress
from acktr.runs.vitals import Vitals


@dataclass(frozen=True)
class Snapshot:
    settings: Settings
    observations: Observations
    actions: Actions
    arrays: Mapping[str, np.ndarray]
    progress: Progress = field(default_factory=Progress)
    env: str | None = None  # its id or import path
    registration: str | None = None  # what a bare id stood for
    files: tuple[str, ...] = ()  # of the working directory, that `env_kwargs` name
    masked: bool = False  # whether the environment has given action masks
    score: float | None = None  # what made it a run's best
    preset: str | None = None  # that the run began with
    allows_normalizers: bool = False  # it may have been trained within a wrapper such as NormalizeObservation

    @property
    def task(self) -> tuple[Any, ...]:
        """What must be equal for scores to be compared."""
        return self.env, self.registration, self.settings.env_kwargs, self.settings.wrappers

    @property
    def policy_arrays(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in self.arrays.items() if not name.startswith("optimizer/")}

    def as_config(self) -> dict[str, Any]:
        named = {key: value for key, value in (("env", self.env), ("preset", self.preset)) if value}
        return named | dataclasses.asdict(self.settings)

    def write(self, path: Path) -> None:
        described = dataclasses.asdict(dataclasses.replace(self, arrays={}, progress=Progress()))
        progress = {**vars(self.progress), "episodes": list(self.progress.episodes)}
        progress["vitals"] = vars(self.progress.vitals)
        archive.write_archive(path, {**described, "progress": progress}, self.arrays)

    @classmethod
    def read(cls, path: Path) -> Self:
        with archive.opened(path) as file:
            header, arrays = archive.read_archive(file, path)
            if not arrays:
                raise archive.DamagedFile(f"{path} holds no weights.")
            formats.upgrade(header, arrays)
            episodes = header["progress"].pop("episodes")
            vitals = Vitals.from_json(header["progress"].pop("vitals", {}))  # earlier runs kept none
            progress = Progress(**header["progress"], vitals=vitals)
            progress.episodes += (Episode(*episode) for episode in episodes)
            try:
                settings = Settings(**checked_settings(header["settings"]))
            except InputError as error:
                raise InputError(f"{path} is of a newer acktr, or was edited: {error}") from None
            spaces = Observations.from_json(header["observations"]), Actions.from_json(header["actions"])
            plain = {
                key: header[key]
                for key in ("env", "registration", "masked", "score", "preset", "allows_normalizers")
            }
            return cls(settings, *spaces, arrays, progress, files=tuple(header["files"]), **plain)

    def named(self, prefix: str) -> dict[str, np.ndarray]:
        return {name: array for name, array in self.arrays.items() if name.startswith(prefix)}
