"""From raw observations to the networks' inputs, and the running statistics that this takes."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from acktr.common.normalizers import Moments, RunningMoments, with_steady_constants
from acktr.common.observations import Observations, Part
from acktr.config.settings import NETWORKS, Settings
from acktr.nets.images import Centred
from acktr.nets.weights import Weights
from acktr.runtime.team import ALONE, Team

_IMAGE_STRIDE = 20  # steps between the frames that the background is taken from


class Preprocessor:
    """Numbers are standardised and classes become one-hot vectors. Images stay bytes until they are used."""

    def __init__(self, observations: Observations, settings: Settings, weights: Weights) -> None:
        self._observations, self._has_convolutions = observations, settings.network != "mlp"
        self.clips = settings.clip_observations
        self.moments: dict[str, RunningMoments] = {}  # these two are by the name of a part
        self.centred: dict[str, Centred] = {}
        centers = settings.center_images and settings.network in NETWORKS
        for part in observations.parts:
            is_image = self.is_image(part)
            if centers if is_image else settings.normalize_observations and not part.classes:
                self.moments[part.name] = moments = RunningMoments((part.size,))
                weights.restore(f"normalizer/{part.name}", moments)
                if is_image:
                    self.centred[part.name] = Centred(part, moments)
        self._preparers = [self._preparer(part) for part in observations.parts]

    @property
    def is_new(self) -> bool:
        """Whether it needs statistics, and has seen no observation yet."""
        return any(not moments.count for moments in self.moments.values())

    def is_image(self, part: Part) -> bool:
        """To an MLP, pixels are numbers like any others."""
        return bool(part.white) and self._has_convolutions

    def prepare(self, packed: np.ndarray) -> list[np.ndarray]:
        """A batch of packed observations → one input for each part."""
        return list(map(operator.call, self._preparers, self._observations.split(packed)))

    def prepare_again(self, packed: np.ndarray, sent: Sequence[Sequence[Any]]) -> list[Any]:
        """`prepare` for a whole rollout. Images stay on the device that acting has `sent` them to."""
        parts = zip(self._observations.parts, self.prepare(packed), strict=True)
        return [
            tf.concat([step[index] for step in sent], 0) if self.is_image(part) and sent[0] else rows
            for index, (part, rows) in enumerate(parts)
        ]

    def adapt(self, packed: np.ndarray, environments: int = 1, team: Team = ALONE) -> None:
        """Adds a rollout to the statistics."""
        self.adaptation(packed, environments, team)()

    def adaptation(self, packed: np.ndarray, environments: int, team: Team) -> Callable[[], None]:
        """A function that does `adapt`. Until it is called, the inputs stay as they are."""
        additions = {}
        for part, batch in zip(self._observations.parts, self._observations.split(packed), strict=True):
            if part.name in self.moments:
                steps = batch.reshape(-1, environments, part.size)
                sample = steps[::-_IMAGE_STRIDE] if self.is_image(part) else steps
                rows = sample.reshape(-1, part.size)
                is_single = part.dtype == "float32" and rows.dtype == np.float64
                additions[part.name] = Moments.later(with_steady_constants(rows) if is_single else rows, team)

        def apply() -> None:
            for name, addition in additions.items():
                self.moments[name].add(addition())
            self.refresh()

        return apply

    def refresh(self) -> None:
        """Call it when the moments have changed."""
        for centred in self.centred.values():
            centred.refresh()

    def _preparer(self, part: Part) -> Callable[[np.ndarray], np.ndarray]:
        width = math.prod(part.shape)
        if self.is_image(part):
            return lambda batch: batch.astype(np.float32) if batch.dtype == np.float64 else batch
        if part.classes:
            elements, values = part.categories
            return lambda batch: (batch.reshape(-1, width)[:, elements] == values).astype(np.float32)
        if moments := self.moments.get(part.name):
            return lambda batch: moments.standardize(batch.reshape(-1, width), self.clips)
        return lambda batch: ((batch.reshape(-1, width) - part.black) / (part.white or 1)).astype(np.float32)
