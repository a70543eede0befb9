"""The block-diagonal approximation to the Fisher matrix of all variables."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from acktr.curvature.blocks import Embedding
from acktr.curvature.capture.variables import Variables
from acktr.curvature.choice import BlockChooser, block_name
from acktr.curvature.layers import Activity, Layer, Piece
from acktr.curvature.queue import DecompositionQueue, Period, schedule_for
from acktr.curvature.state import State, by_path, without_aliases
from acktr.curvature.teamwork import pool, team_mean
from acktr.errors import InputError, require_range
from acktr.kfac_utils import Moment, Vectors, full_precision
from acktr.runtime.team import ALONE, Team

Statistics = list[list[Moment]]  # for each block, one moment per average
NO_STATISTICS = "There are no curvature statistics yet. Update them from a batch first"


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
    """A block for each layer, and the queues that keep their decompositions up to date."""

    def __init__(
        self, parameters: Variables, layers: Iterable[Layer], chooser: BlockChooser, upkeep: Upkeep
    ) -> None:
        self._parameters, self._upkeep = parameters, upkeep
        self.blocks = [chooser.block(layer) for layer in layers]
        decompositions = [each for block in self.blocks for each in block.decompositions()]
        by_schedule = defaultdict(list)
        for decomposition in decompositions:
            by_schedule[schedule_for(decomposition.size, upkeep.period, upkeep.lag)].append(decomposition)
        # They are dealt out to the team, the largest first.
        own = sorted(decompositions, key=lambda each: -each.size)[upkeep.team.rank :: upkeep.team.size]
        self.queues = [
            DecompositionQueue(by_schedule[schedule], schedule, upkeep.team, own)
            for schedule in sorted(by_schedule)
        ]
        self.updates = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.last_update_finite = tf.Variable(False, trainable=False)

    def state(self) -> State:
        return by_path(
            blocks=[type(block).state(block) for block in self.blocks],
            queues=[queue.state() for queue in self.queues],
            updates=self.updates,
            last_update_finite=self.last_update_finite,
        )

    def statistics(self, activities: Mapping[Layer, Activity]) -> Statistics:
        if list(activities) != [block.layer for block in self.blocks]:
            changed = {layer.name for layer in set(activities) ^ {block.layer for block in self.blocks}}
            raise InputError(
                f"The loss uses {', '.join(sorted(changed))} differently than on its first call."
            )
        with full_precision(self._parameters.values):
            return [list(block.statistics(activities[block.layer])) for block in self.blocks]

    def update(self, statistics: Statistics) -> None:
        """Averages the statistics in, unless any is non-finite, here or elsewhere in the team."""
        team = self._upkeep.team
        queued = {a for block in self.blocks for each in block.decompositions() for a in each.averages()}

        def average_in() -> None:
            for block, moments in zip(self.blocks, statistics, strict=True):
                block.update(moments, self._upkeep.decay)
            pool(team, [a for block in self.blocks for a in block.averages() if a not in queued])
            self.updates.assign_add(1)

        sums = team_mean(team, [tf.reduce_sum(tensor) for tensor in tf.nest.flatten(statistics)])
        finite = tf.reduce_all([*map(tf.math.is_finite, sums), True])
        tf.cond(finite, average_in, lambda: None)
        self.last_update_finite.assign(finite)

    def refresh(self) -> None:
        """Submits and installs the decompositions that are due."""
        for queue in self.queues:
            queue.advance(tf.convert_to_tensor(self.updates))

    def take_failure(self) -> Exception | None:
        """The exception that a decomposition raised since the last call, if any."""
        for queue in self.queues:
            failure, queue.worker.failure = queue.worker.failure, None
            if failure:
                return failure
        return None

    def multiply(self, vectors: Vectors, power: float) -> Vectors:
        """The damped Fisher to a power, times one vector per variable. None counts as zero and stays None."""
        with full_precision(self._parameters.values):
            return self._multiply(vectors, power)

    def _multiply(self, vectors: Vectors, power: float) -> Vectors:
        variables, dtype = self._parameters.values, self._parameters.dtype
        products: Vectors = [None] * len(vectors)
        parts: dict[int, list[tuple[Piece, tf.Tensor]]] = defaultdict(list)
        for block in self.blocks:
            pieces = block.layer.pieces
            first = vectors[pieces[0].variable]
            if (
                isinstance(first, tf.IndexedSlices)
                and isinstance(block, Embedding)
                and pieces[0].selection is None
            ):
                products[pieces[0].variable] = block.multiply_sparse(first, power)
            elif any(vectors[piece.variable] is not None for piece in pieces):
                dense = {
                    i: tf.zeros(variables[i].shape, dtype)
                    if vectors[i] is None
                    else tf.convert_to_tensor(vectors[i])
                    for i in (piece.variable for piece in pieces)
                }
                product = block.multiply(block.layer.stack(dense), power)
                for piece, part in zip(pieces, block.layer.unstack(product), strict=True):
                    parts[piece.variable].append((piece, part))
        for index, own in parts.items():
            if vectors[index] is not None:
                products[index] = tf.reshape(_assemble(own), variables[index].shape)
        return products

    def describe(self) -> str:
        table = [("variables", "layer", "block", "factors", "memory")]
        for block in self.blocks:
            layer, size = block.layer, _memory(type(block).state(block))
            table.append((layer.name, layer.kind, block_name(type(block)), block.describe_factors(), size))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return "\n".join([*lines, f"In all, with the queue's snapshots: {_memory(self.state())}"])


def _assemble(parts: Sequence[tuple[Piece, tf.Tensor]]) -> tf.Tensor:
    """A variable's entries in order, from its pieces."""
    if parts[0][0].selection is None:
        return parts[0][1]
    order = np.argsort(np.concatenate([piece.positions() for piece, _ in parts]))
    return tf.gather(tf.concat([tf.reshape(part, [-1]) for _, part in parts], axis=0), order)


def _memory(state: State) -> str:
    variables = without_aliases(state).values()
    size = sum(math.prod(variable.shape) * variable.dtype.size for variable in variables)
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"
