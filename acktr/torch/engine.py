"""The shared maths, set up for one structure of a model, and what it keeps between steps."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from acktr.curvature.descent import Descent
from acktr.curvature.fisher import Fisher, Statistics, Upkeep
from acktr.curvature.parameters import Parameters
from acktr.curvature.state import by_path, without_aliases
from acktr.errors import InputError
from acktr.kfac_utils import Moment
from acktr.torch.replicas import Replicas
from acktr.torch.structure import Structure


class Engine:
    """Use it within `computing_on`."""

    def __init__(
        self, structure: Structure, parameters: Parameters, descent: Descent, upkeep: Upkeep
    ) -> None:
        self.structure, self.parameters, self.descent = structure, parameters, descent
        self.fisher = Fisher(parameters, structure.layers, structure.chooser(), upkeep)
        self.settings: tuple[float, ...] = ()  # the numbers that `descent` was last given
        self._pending: Statistics | None = None  # of the batches since the last step

    def add(self, statistics: Statistics) -> None:
        """Batches add up as their gradients do, and count as one when they are averaged in."""
        if self._pending is not None:
            statistics = [
                [Moment(old.total + new.total, old.count + new.count) for old, new in zip(*pair, strict=True)]
                for pair in zip(self._pending, statistics, strict=True)
            ]
        self._pending = statistics

    def settle(self, replicas: Replicas) -> bool:
        """Averages in what is pending, and brings the decompositions up to date. Tells if there was any."""
        pending, self._pending = self._pending, None
        if pending is None:
            return False
        self.fisher.update(replicas.total(pending))
        self.fisher.refresh()
        return True

    def tensors(self) -> dict[str, Tensor]:
        pending = [[list(moment) for moment in moments] for moments in self._pending or []]
        return without_aliases(
            by_path(descent=self.descent.state(), fisher=self.fisher.state(), pending=pending)
        )

    def restore(self, stored: Mapping[str, Any]) -> None:
        """From what `tensors` gave."""
        if any(path.startswith("pending/") for path in stored):
            self._pending = self.fisher.statistics({})
        own = self.tensors()
        for path in sorted(own.keys() | stored.keys()):
            if path not in own or path not in stored or own[path].shape != stored[path].shape:
                raise InputError(
                    f"The stored state does not fit this optimizer at {path}. Give it the same model, "
                    "parameter groups, blocks and schedule of decompositions as the one that was saved."
                )
            own[path].copy_(stored[path])


def curvature_dtype(parameters: Sequence[Tensor]) -> torch.dtype:
    """At least single precision."""
    return torch.float64 if any(p.dtype == torch.float64 for p in parameters) else torch.float32
