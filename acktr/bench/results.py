"""The small file that a finished run leaves. A report needs nothing else."""

import dataclasses
import json
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from acktr.bench.plan import Run
from acktr.errors import InputError
from acktr.runtime.files import replacing

RESULT_FORMAT = 1
CURVE_POINTS = 100
EVALUATION_EPISODES, RANDOM_EPISODES = 20, 10
_MAX_BYTES = 2**20


@dataclass(frozen=True)
class Result:
    run: Run
    curve: Sequence[float | None]  # the mean of the last 100 episodes, at each hundredth of the budget
    last_returns: Sequence[float]  # of the last 100 training episodes
    evaluation: Sequence[float]  # the final policy's returns
    deterministic: bool  # whether that took the likeliest actions
    random_return: float  # a uniformly random policy's mean
    solved_at: float | None  # the environment's own threshold
    seconds: float
    cores: int
    settings: Mapping[str, Any]
    versions: Mapping[str, str]

    @property
    def training_score(self) -> float:
        return statistics.fmean(self.last_returns) if self.last_returns else math.nan

    @property
    def evaluation_score(self) -> float:
        return statistics.fmean(self.evaluation)

    @property
    def is_stock(self) -> bool:
        """Whether the task is the one that others have published scores for."""
        return not {"env_kwargs", "wrappers"} & set(self.run.overrides)

    def steps_to(self, threshold: float) -> float:
        """Infinite if the curve never got there."""
        reached = np.array(self.curve, float) >= threshold
        return float(curve_steps(self.run.steps)[reached.argmax()]) if reached.any() else math.inf

    def write(self, out: Path) -> None:
        fields = {"acktr_bench_format": RESULT_FORMAT, **dataclasses.asdict(self)}
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items())
        with replacing(result_path(self.run, out)) as file:
            file.write(f"{{\n{lines}\n}}\n".encode())

    @classmethod
    def read(cls, path: Path) -> Self:
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path} is over 1 MiB, so it is no result of acktr bench. Move it away.")
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("acktr_bench_format")) <= RESULT_FORMAT:
                result = cls(**{**fields, "run": Run(**fields["run"])})
                np.array(result.curve, float).reshape(CURVE_POINTS)
                np.array([result.training_score, result.evaluation_score, result.random_return], float)
                return result
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is damaged ({type(error).__name__}: {error}). Move it away.") from None
        raise InputError(f"{path} has format {version}, of a newer acktr. Upgrade to open it.")


def rounded(values: Sequence[float] | np.ndarray) -> list[float]:
    return [float(f"{value:.5g}") for value in values]


def curve_steps(budget: int) -> np.ndarray:
    return np.arange(1, CURVE_POINTS + 1) * budget / CURVE_POINTS


def result_path(run: Run, out: Path) -> Path:
    return out / "results" / f"{run.name}.json"


def read_all(out: Path) -> dict[str, Result]:
    """By the run's name, so that a copied file counts once."""
    found = (Result.read(path) for path in sorted(out.glob("results/[!.]*.json")) if _is_result(path))
    return {result.run.name: result for result in found}


def _is_result(path: Path) -> bool:
    """The user may keep other files here. A result is known by its mark, or if that is lost by its name."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        is_marked = b'"acktr_bench_format"' in file.read(_MAX_BYTES)
    return is_marked or re.fullmatch(r".+_.+_\d+_seed\d+", path.stem) is not None
