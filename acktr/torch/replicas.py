"""The processes of `torch.distributed`, which each see a part of the batch and must all take one step."""

from typing import Any

import torch
from torch import Tensor, distributed

from acktr.curvature.fisher import Statistics
from acktr.kfac_utils import Moment


class Replicas:
    """Without `torch.distributed`, a process is alone. A `group` of None is the default group."""

    def __init__(self, group: Any) -> None:
        self._group = group

    @property
    def size(self) -> int:
        is_on = distributed.is_available() and distributed.is_initialized()
        return distributed.get_world_size(self._group) if is_on else 1

    @property
    def rank(self) -> int:
        return distributed.get_rank(self._group) if self.size > 1 else 0

    def mean(self, value: Tensor) -> Tensor:
        return self._sum(value.clone()) / self.size if self.size > 1 else value

    def total(self, statistics: Statistics) -> Statistics:
        """Sums and counts add, so the parts need not be of one size. They travel as one message."""
        tensors = [tensor for moments in statistics for moment in moments for tensor in moment]
        if self.size == 1 or not tensors:
            return statistics
        message = self._sum(torch.cat([tensor.flatten() for tensor in tensors]))
        parts = message.split([tensor.numel() for tensor in tensors])
        sums = (part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True))
        return [[Moment(next(sums), next(sums)) for _ in moments] for moments in statistics]

    def _sum(self, tensor: Tensor) -> Tensor:
        distributed.all_reduce(tensor, group=self._group)
        return tensor
