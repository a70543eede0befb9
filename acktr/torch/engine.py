"""The shared maths, set up for one structure of a model, and what it keeps between steps."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from acktr.curvature.blocks import Kronecker
from acktr.curvature.descent import Descent
from acktr.curvature.fisher import Fisher, Statistics, Upkeep
from acktr.curvature.layers import Activity, Layer, Rows
from acktr.curvature.parameters import Parameters
from acktr.curvature.state import by_path, without_aliases
from acktr.errors import InputError
from acktr.kfac_utils import Moment
from acktr.torch.replicas import Replicas
from acktr.torch.structure import Structure

_PART_SIZE = 2**21  # numbers in the input rows of one product


class Engine:
    """Use it within `computing_on`."""

    def __init__(
        self, structure: Structure, parameters: Parameters, descent: Descent, upkeep: Upkeep
    ) -> None:
        self.structure, self.parameters, self.descent = structure, parameters, descent
        self.fisher = Fisher(parameters, structure.layers, structure.chooser(), upkeep)
        self._settings: tuple[float, ...] = ()  # the numbers that `descent` was last given
        self._pending: Statistics | None = None  # of the batches since the last step
        self._kronecker = [block for block in self.fisher.blocks if type(block) is Kronecker]
        # On a small layer, working out the damped eigenvalues costs as much as the products with them.
        self._spectra = {block: functools.cache(block.spectrum) for block in self._kronecker}
        for block, spectrum in self._spectra.items():
            vars(block)["spectrum"] = spectrum

    def configure(self, rate: float, max_kl: float, damping: float, momentum: float) -> None:
        if (settings := (rate, max_kl, damping, momentum)) != self._settings:
            self._settings = settings
            self.descent.learning_rate.assign(rate)
            self.descent.max_kl.assign(max_kl)
            self.descent.damping.assign(damping)
            self.descent.set_momentum(momentum)
            self._forget_spectra()

    def add(self, activities: Mapping[Layer, Activity]) -> None:
        """Batches add up as their gradients do, and count as one when they are averaged in."""
        divisible = {block.layer for block in self._kronecker if block.options.max_rows is None}
        statistics = self.fisher.statistics(
            {layer: _in_parts(own) if layer in divisible else own for layer, own in activities.items()}
        )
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
        self._forget_spectra()
        return True

    def tensors(self) -> dict[str, Tensor]:
        pending = [[list(moment) for moment in moments] for moments in self._pending or []]
        return without_aliases(
            by_path(descent=self.descent.state(), fisher=self.fisher.state(), pending=pending)
        )

    def restore(self, stored: Mapping[str, Any]) -> None:
        """Fills a new engine from what `tensors` gave."""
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

    def _forget_spectra(self) -> None:
        for spectrum in self._spectra.values():
            spectrum.cache_clear()


def _in_parts(activity: Activity) -> Activity:
    """The same rows, a few examples to a use. A convolution's patches are too large to hold at once."""
    parts = []
    for rows in activity.uses:
        use, g, weights, layer = rows.use, rows.gradients, rows.weights, rows.layer
        assert use.inputs is not None
        size = max(_PART_SIZE // max(g.shape[2] * math.prod(layer.shape[:-1]), 1), 1)
        if g.shape[1] <= size:
            parts.append(rows)
            continue
        for own in (slice(start, start + size) for start in range(0, g.shape[1], size)):
            own_weights = None if weights is None else weights[own]
            parts.append(Rows(layer, replace(use, inputs=use.inputs[own]), g[:, own], own_weights))
    return replace(activity, uses=parts)


def curvature_dtype(parameters: Sequence[Tensor]) -> torch.dtype:
    """At least single precision."""
    return torch.float64 if any(p.dtype == torch.float64 for p in parameters) else torch.float32
