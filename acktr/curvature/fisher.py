"""The block-diagonal approximation to the Fisher matrix of all variables."""

import math
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import tensorflow as tf

from acktr.curvature.blocks import Embedding
from acktr.curvature.capture.discovery import Discovery
from acktr.curvature.capture.estimator import Passes, backpropagate
from acktr.curvature.layers import Piece
from acktr.curvature.queue import DecompositionQueue, schedule_for
from acktr.curvature.recipe import Recipe, block_name
from acktr.curvature.teamwork import pool, team_mean
from acktr.errors import CurvatureWarning, InputError
from acktr.kfac_utils import Moment, Vectors, full_precision

Statistics = list[list[Moment]]  # for each block, one moment per average
NO_STATISTICS = "There are no curvature statistics yet. Update them from a batch first"


class Fisher(tf.Module):
    """A block for each layer, and the queues that keep their decompositions up to date."""

    def __init__(self, recipe: Recipe, found: Discovery, unmodelled: Collection[int]) -> None:
        super().__init__()
        self._recipe = recipe
        _warn_of_fallbacks(recipe, found, unmodelled)
        self.blocks = [recipe.block(layer) for layer in found.layers]
        decompositions = [each for block in self.blocks for each in block.decompositions()]
        by_schedule = defaultdict(list)
        for decomposition in decompositions:
            by_schedule[schedule_for(decomposition.size, recipe.period, recipe.lag)].append(decomposition)
        # They are dealt out to the team, the largest first.
        own = sorted(decompositions, key=lambda each: -each.size)[recipe.team.rank :: recipe.team.size]
        self.queues = [
            DecompositionQueue(by_schedule[schedule], schedule, recipe.team, own)
            for schedule in sorted(by_schedule)
        ]
        self.updates = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.last_update_finite = tf.Variable(False, trainable=False)

    def statistics(self, passes: Passes, found: Discovery) -> Statistics:
        if list(found.layers) != [block.layer for block in self.blocks]:
            changed = {layer.name for layer in set(found.layers) ^ {block.layer for block in self.blocks}}
            raise InputError(
                f"The loss uses {', '.join(sorted(changed))} differently than on its first call."
            )
        activities = backpropagate(passes, found.layers, self._recipe.options.dtype)
        with full_precision(self._recipe.variables.values):
            return [list(block.statistics(a)) for block, a in zip(self.blocks, activities, strict=True)]

    def update(self, statistics: Statistics) -> None:
        """Averages the statistics in, unless any is non-finite, here or elsewhere in the team."""
        team = self._recipe.team
        queued = {a for block in self.blocks for each in block.decompositions() for a in each.averages()}

        def average_in() -> None:
            for block, moments in zip(self.blocks, statistics, strict=True):
                block.update(moments, self._recipe.decay)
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
        with full_precision(self._recipe.variables.values):
            return self._multiply(vectors, power)

    def _multiply(self, vectors: Vectors, power: float) -> Vectors:
        variables, dtype = self._recipe.variables.values, self._recipe.options.dtype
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
            layer, size = block.layer, _memory(block.variables)
            table.append((layer.name, layer.kind, block_name(type(block)), block.describe_factors(), size))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return "\n".join([*lines, f"In all, with the queue's snapshots: {_memory(self.variables)}"])


def _assemble(parts: Sequence[tuple[Piece, tf.Tensor]]) -> tf.Tensor:
    """A variable's entries in order, from its pieces."""
    if parts[0][0].selection is None:
        return parts[0][1]
    order = np.argsort(np.concatenate([piece.positions() for piece, _ in parts]))
    return tf.gather(tf.concat([tf.reshape(part, [-1]) for _, part in parts], axis=0), order)


def _memory(variables: Iterable[tf.Variable]) -> str:
    size = sum(math.prod(variable.shape) * variable.dtype.size for variable in variables)
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def _warn_of_fallbacks(recipe: Recipe, found: Discovery, unmodelled: Collection[int]) -> None:
    """A variable whose block the user chose needs no warning."""
    unseen = {} if "opaque" in recipe.by_kind else found.unseen
    problems = {index: f"gets a diagonal block: {reason}." for index, reason in unseen.items()}
    for index in unmodelled:
        problems[index] = (
            "has a gradient, but no returned distribution depends on it, so its curvature is only the "
            "damping. Return the distribution that it feeds from the loss function."
            if index in found.unreached
            else "feeds the std of a Gaussian, which the curvature takes as fixed. Use DiagGaussian."
        )
    for index, problem in problems.items():
        if index not in recipe.by_variable:
            warnings.warn(f"{recipe.variables.names[index]} {problem}", CurvatureWarning, stacklevel=2)
