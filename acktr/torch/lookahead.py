"""Runs the user's closure at trial weights, to measure a step's KL and its change of the loss."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from acktr.errors import InputError
from acktr.torch.passes import as_predictions, mean_kl, own_randomness
from acktr.torch.replicas import Replicas


class _Outcome(NamedTuple):
    loss: Tensor | None
    predictions: list[Any]


class Lookahead:
    """Every run has the same dropout, and leaves no trace in batch normalisation's averages."""

    def __init__(
        self, closure: Callable[[], Any], model: nn.Module, like: Tensor, replicas: Replicas
    ) -> None:
        """Its figures are tensors `like` that one. Make it outside `computing_on`, which hides autocast."""
        self._closure, self._buffers, self._replicas = closure, list(model.buffers()), replicas
        self._device, self._dtype, kind = like.device, like.dtype, like.device.type
        self._autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def loss(self, has_moved: bool = False) -> Tensor:
        return self._replicas.mean(self._or_nan(self._loss) if has_moved else self._loss())

    def kl_from_now(self) -> Callable[[], Tensor]:
        before = copy.deepcopy(self._predictions())  # a distribution may hold a parameter itself

        def measure() -> Tensor:
            kl = self._or_nan(lambda: mean_kl(before, self._predictions(), self._dtype))
            return self._replicas.mean(kl)

        return measure

    def _loss(self) -> Tensor:
        if (loss := self._run().loss) is None:
            raise InputError("With adapt_damping, the closure must return the loss, or (loss, predictions).")
        return loss.to(self._dtype)

    def _predictions(self) -> list[Distribution]:
        if not (predictions := self._run().predictions):
            raise InputError(
                "With measure_kl, the closure must return the predictions, or (loss, predictions)."
            )
        return as_predictions(predictions)

    def _run(self) -> _Outcome:
        kept = [buffer.clone() for buffer in self._buffers]
        torch.clear_autocast_cache()  # it holds casts of the weights as they were
        try:
            with own_randomness(self._device), torch.autocast(self._device.type, *self._autocast):
                returned = self._closure()
        finally:
            for buffer, value in zip(self._buffers, kept, strict=True):
                buffer.copy_(value)
        parts = list(returned) if isinstance(returned, list | tuple) else [returned]
        return (
            _Outcome(parts[0], parts[1:]) if parts and isinstance(parts[0], Tensor) else _Outcome(None, parts)
        )

    def _or_nan(self, measure: Callable[[], Tensor]) -> Tensor:
        """A distribution refuses parameters that are not finite, as they are after far too long a step."""
        try:
            return measure()
        except InputError:
            raise
        except ValueError:
            return torch.scalar_tensor(math.nan, dtype=self._dtype, device=self._device)
