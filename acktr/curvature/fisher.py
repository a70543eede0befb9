"""The Fisher matrix F of all variables, taken to be block-diagonal, with one block for each layer."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from acktr import arrays
from acktr.arrays import Tensor
from acktr.curvature.blocks import Block, Embedding
from acktr.curvature.choice import BlockChooser, block_name
from acktr.curvature.factors import Decomposition
from acktr.curvature.layers import Activity, Layer, Piece
from acktr.curvature.parameters import Parameters
from acktr.curvature.queue import DecompositionQueue, Period, schedule_for
from acktr.curvature.state import State, by_path, without_aliases
from acktr.curvature.teamwork import pool, team_mean
from acktr.errors import InputError, require_range
from acktr.kfac_utils import Moment, Vectors
from acktr.runtime.team import ALONE, Team

Statistics = list[list[Moment]]  # for each block, one moment per average
Adjust = Callable[[Layer, Tensor, Tensor], Tensor]  # from a layer's V and its product, what replaces that
NO_STATISTICS = "There are no curvature statistics yet. Update them from a batch first"
_MODES = ("gradients", "empirical", "curvature_prop", "exact")


def require_estimation_mode(mode: str) -> None:
    if mode not in _MODES:
        raise InputError(f"Unknown estimation_mode {mode!r}. Choose from: {', '.join(_MODES)}.")


@dataclass(frozen=True)
class Upkeep:
    """How the factors follow the batches."""

    decay: float  # ρ, the share of an average that each update keeps
    period: Period | None  # updates between decompositions; None suits it to each factor's size
    lag: int | None  # updates until a decomposition is installed; None likewise
    team: Team = ALONE  # the processes whose factors are averaged

    def __post_init__(self) -> None:
        require_range("stats_decay", self.decay, 0, 1)
        require_range("decompose_every", None if callable(self.period) else self.period, 1)
        require_range("decomposition_lag", self.lag, 0)


class Fisher:
    """For each batch, take its `statistics`, `update` the averages with them, `refresh`, and `multiply`."""

    def __init__(
        self, parameters: Parameters, layers: Iterable[Layer], chooser: BlockChooser, upkeep: Upkeep
    ) -> None:
        self._xp = xp = arrays.of(parameters.dtype)
        self._parameters, self._upkeep = parameters, upkeep
        self.blocks = [chooser.block(layer) for layer in layers]
        self._decompositions = [each for block in self.blocks for each in block.decompositions()]
        self.queues = _queues_for(self._decompositions, upkeep)
        self.updates = xp.variable(xp.cast(0, xp.int64))
        self.last_update_finite = xp.variable(xp.cast(False, xp.boolean))

    def statistics(self, activities: Mapping[Layer, Activity]) -> Statistics:
        """What one batch adds to each block, from what it did at the block's layer, if it got there."""
        xp = self._xp

        def moments(block: Block) -> Sequence[Moment]:
            if block.layer in activities:
                return block.statistics(activities[block.layer])
            return [Moment(xp.zeros_like(a.total), xp.zeros_like(a.weight)) for a in block.averages()]

        with xp.full_precision(self._parameters.values):
            return [list(moments(block)) for block in self.blocks]

    def update(self, statistics: Statistics) -> None:
        """Averages the statistics in, unless any is not finite, here or elsewhere in the team."""
        xp = self._xp
        sums = [xp.sum(tensor) for moments in statistics for moment in moments for tensor in moment]
        checks = [xp.isfinite(total) for total in team_mean(self._upkeep.team, sums)]
        finite = xp.all(xp.stack([*checks, xp.cast(True, xp.boolean)]))  # identity blocks have no statistics
        xp.when(finite, lambda: self._average_in(statistics))
        xp.assign(self.last_update_finite, finite)

    def refresh(self) -> None:
        """Submits and installs the decompositions that are due."""
        for queue in self.queues:
            queue.advance(self._xp.read(self.updates))

    def multiply(self, vectors: Vectors, power: float, adjust: Adjust | None = None) -> Vectors:
        """The damped F to a power, times one vector per variable. None counts as zero and stays None.

        With `adjust`, the vectors must be dense.
        """
        xp, variables = self._xp, self._parameters.values
        products: Vectors = [None] * len(vectors)
        parts: dict[int, dict[Piece, Tensor]] = defaultdict(dict)  # a variable may span several blocks
        with xp.full_precision(variables):
            for block in self.blocks:
                layer, first = block.layer, block.layer.pieces[0]
                if isinstance(block, Embedding) and first.is_whole and xp.is_sparse(vectors[first.variable]):
                    products[first.variable] = block.multiply_sparse(vectors[first.variable], power)
                elif any(vectors[piece.variable] is not None for piece in layer.pieces):
                    matrix = self._matrix(layer, vectors)
                    product = block.multiply(matrix, power)
                    product = adjust(layer, matrix, product) if adjust else product
                    for piece, part in zip(layer.pieces, layer.unstack(product), strict=True):
                        parts[piece.variable][piece] = part
        for index, own in parts.items():
            if vectors[index] is not None:
                products[index] = xp.reshape(_assemble(own), variables[index].shape)
        return products

    def take_failure(self) -> Exception | None:
        """The exception that a decomposition raised since the last call, if any."""
        for queue in self.queues:
            failure, queue.decomposer.failure = queue.decomposer.failure, None
            if failure:
                return failure
        return None

    def state(self) -> State:
        return by_path(
            blocks=[_block_state(block) for block in self.blocks],
            queues=[queue.state() for queue in self.queues],
            updates=self.updates,
            last_update_finite=self.last_update_finite,
        )

    def describe(self) -> str:
        table = [("variables", "layer", "block", "factors", "memory")]
        for block in self.blocks:
            layer, size = block.layer, _memory(_block_state(block))
            table.append((layer.name, layer.kind, block_name(type(block)), block.describe_factors(), size))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return "\n".join([*lines, f"In all, with the queue's snapshots: {_memory(self.state())}"])

    def _average_in(self, statistics: Statistics) -> None:
        for block, moments in zip(self.blocks, statistics, strict=True):
            block.update(moments, self._upkeep.decay)
        # A queue pools its averages only when it decomposes them. The others are in use at every step.
        queued = {average for each in self._decompositions for average in each.averages()}
        averages = [average for block in self.blocks for average in block.averages()]
        pool(self._upkeep.team, [average for average in averages if average not in queued])
        self._xp.assign_add(self.updates, 1)

    def _matrix(self, layer: Layer, vectors: Vectors) -> Tensor:
        """The layer's V, with zeros for a variable that has no vector."""

        def dense(index: int) -> Tensor:
            if vectors[index] is None:
                return self._xp.zeros(self._parameters.values[index].shape, self._parameters.dtype)
            return self._xp.dense(vectors[index])

        return layer.stack({piece.variable: dense(piece.variable) for piece in layer.pieces})


def _queues_for(decompositions: Sequence[Decomposition], upkeep: Upkeep) -> list[DecompositionQueue]:
    """One queue for each schedule. The work is dealt out to the team, the largest first."""
    team, by_schedule = upkeep.team, defaultdict(list)
    for decomposition in decompositions:
        by_schedule[schedule_for(decomposition.size, upkeep.period, upkeep.lag)].append(decomposition)
    own = sorted(decompositions, key=lambda each: -each.size)[team.rank :: team.size]
    return [
        DecompositionQueue(by_schedule[schedule], schedule, team, own) for schedule in sorted(by_schedule)
    ]


def _assemble(parts: Mapping[Piece, Tensor]) -> Tensor:
    """A variable's entries in order, from its pieces."""
    piece, part = next(iter(parts.items()))
    if piece.is_whole:
        return part
    xp = arrays.of(part)
    order = np.argsort(np.concatenate([piece.positions() for piece in parts]))
    return xp.take(xp.concat([xp.reshape(part, [-1]) for part in parts.values()], axis=0), order)


def _block_state(block: Block) -> State:
    """Through the class, since a user's block may have an attribute of its own that is called `state`."""
    return type(block).state(block)


def _memory(state: State) -> str:
    variables = without_aliases(state).values()
    size = sum(math.prod(v.shape) * arrays.of(v).itemsize(v.dtype) for v in variables)
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"
