"""Everything that a file stores of an agent."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from acktr import config
from acktr.common.actions import Actions
from acktr.common.episodes import Episode
from acktr.common.observations import Observations
from acktr.errors import InputError
from acktr.runs import archive
from acktr.runs.metrics import Progress


@dataclass(frozen=True)
class Snapshot:
    settings: config.Settings
    observations: Observations
    actions: Actions
    arrays: Mapping[str, np.ndarray]
    progress: Progress = field(default_factory=Progress)
    env: str | None = None  # its id or import path
    registration: str | None = None  # what a bare id stood for
    folder: str | None = None  # where the user's modules and files were
    masked: bool = False  # whether the environment has given action masks
    score: float | None = None  # what made it a run's best
    preset: str | None = None  # that the run began with

    def write(self, path: Path) -> None:
        described = dataclasses.asdict(dataclasses.replace(self, arrays={}, progress=Progress()))
        progress = {**vars(self.progress), "episodes": list(self.progress.episodes)}
        archive.write(path, {**described, "progress": progress}, self.arrays)

    @classmethod
    def read(cls, path: Path) -> Self:
        with archive.opened(path) as file:
            header, arrays = archive.read(file, path)
            if not arrays:
                raise archive.DamagedFile(f"{path} holds no weights.")
            episodes = header["progress"].pop("episodes")
            progress = Progress(**header["progress"])
            progress.episodes += (Episode(*episode) for episode in episodes)
            try:
                settings = config.Settings(**config.checked(config.completed(header["settings"])))
            except InputError as error:
                raise InputError(f"{path} is of a newer acktr, or was edited: {error}") from None
            spaces = Observations.from_json(header["observations"]), Actions.from_json(header["actions"])
            plain = {key: header[key] for key in ("env", "registration", "folder", "masked", "score")}
            return cls(settings, *spaces, arrays, progress, **plain, preset=header.get("preset"))

    def named(self, prefix: str) -> dict[str, np.ndarray]:
        return {name: array for name, array in self.arrays.items() if name.startswith(prefix)}
