"""An objective's gradient, and the optimizers that descend it: K-FAC, or a first-order baseline."""

import abc
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from acktr.algorithm.losses import Objective, Transitions
from acktr.curvature.capture.variables import Variables
from acktr.kfac import KfacOptimizer
from acktr.nets.layers import Activations

_CHUNK = 160  # transitions per backward pass of a large network, which bounds the activations' memory
SKIP_CAUSES = (
    None,
    "no step along the natural gradient kept the KL within its bound",
    "the gradient was not finite",
    "the curvature statistics were not finite",
)
Evaluation = tuple[list[tf.Tensor], list[tf.Tensor]]  # the gradients, and the figures to log


class Outcome(NamedTuple):
    kl: tf.Tensor | float
    vFv: tf.Tensor | float
    scale: tf.Tensor
    skip_cause: tf.Tensor  # an index into `SKIP_CAUSES`


class Minimizer(abc.ABC):
    """An objective, the variables that it trains, and their optimizer."""

    optimizer: Any

    def __init__(
        self, objective: Callable[[Transitions], Objective], variables: Sequence[Any], in_chunks: bool
    ) -> None:
        self._objective, self.variables, self._in_chunks = objective, list(variables), in_chunks

    @abc.abstractmethod
    def descend(
        self, batch: Transitions, gradients: Sequence[tf.Tensor], schedule: tf.Tensor | None = None
    ) -> Outcome:
        """One step. `schedule` is a new KL bound and learning rate."""

    def build(self, batch: Transitions) -> None:  # noqa: B027
        """Creates any state that depends on the batch."""

    def observe(self, batch: Transitions) -> None:  # noqa: B027
        """Adds the batch to any curvature statistics."""

    def queue_seconds(self) -> dict[str, float]:
        """The time that decompositions have taken so far, by the stopwatch's phase."""
        return {}

    def gradients(self, batch: Transitions, by_step: Sequence[Activations] = ()) -> Evaluation:
        """`by_step` is what acting computed at the present weights. It spares a forward pass."""
        if not self._in_chunks:
            return self._evaluate(batch)
        size, total = batch.returns.shape[0], None
        weights = tf.ones(size) if batch.weights is None else batch.weights
        length = max(1, _CHUNK * size // batch.transitions)
        for chunk in (slice(start, min(start + length, size)) for start in range(0, size, length)):
            with tf.control_dependencies(tf.nest.flatten(total) if total else []):  # one chunk at a time
                rows = batch.map(lambda tensor, chunk=chunk: tensor[chunk])  # type: ignore[misc]
                part = self._evaluate(rows._replace(activations=_join(by_step, chunk, size)))
            share = tf.math.divide_no_nan(tf.reduce_sum(weights[chunk]), tf.reduce_sum(weights))
            part = tf.nest.map_structure(functools.partial(tf.multiply, share), part)
            total = tf.nest.map_structure(tf.add, total, part) if total else part
        assert total is not None
        return total

    def state(self, path: str) -> dict[str, tf.Variable]:
        """The optimizer's variables, by their names in a checkpoint."""
        return dict(_variables(self.optimizer, path, set()))

    def _evaluate(self, batch: Transitions) -> Evaluation:
        with tf.GradientTape() as tape:
            objective = self._objective(batch)
        gradients = tape.gradient(objective.loss, self.variables, unconnected_gradients="zero")
        return [tf.convert_to_tensor(gradient) for gradient in gradients], objective.logged


class Natural(Minimizer):
    """K-FAC. The options are `KfacOptimizer`'s."""

    def __init__(
        self,
        objective: Callable[[Transitions], Objective],
        variables: Sequence[Any],
        in_chunks: bool,
        **options: Any,
    ) -> None:
        super().__init__(objective, variables, in_chunks)
        if not options.get("cold_steps"):
            options.pop("cold_learning_rate", None)  # a preset's, when the run has turned its cold start off
        # The trainer reports skipped updates itself.
        self.optimizer = KfacOptimizer(
            lambda batch: objective(batch)[:2], variables, max_skips=None, **options
        )

    def build(self, batch: Transitions) -> None:
        self.optimizer.build(batch)

    def observe(self, batch: Transitions) -> None:
        self.optimizer.update_statistics(batch)

    def queue_seconds(self) -> dict[str, float]:
        return {"decomposition": self.optimizer.seconds_decomposing, "waiting": self.optimizer.seconds_waited}

    def descend(
        self, batch: Transitions, gradients: Sequence[tf.Tensor], schedule: tf.Tensor | None = None
    ) -> Outcome:
        optimizer = self.optimizer
        if schedule is not None:
            optimizer.max_kl, optimizer.learning_rate = tf.unstack(schedule)
        info = optimizer.apply_gradients(zip(gradients, self.variables, strict=True), (batch,))
        cause = tf.where(optimizer.statistics_finite, tf.where(tf.math.is_finite(info.vFv), 1.0, 2.0), 3.0)
        return Outcome(info.kl, info.vFv, info.scale, tf.where(info.skipped, cause, 0.0))


class FirstOrder(Minimizer):
    """RMSProp or Adam, on a clipped gradient. It has no trust region.

    `rmsprop` is TensorFlow's, as in OpenAI baselines: its mean square starts at 1, and ε is inside the root,
    which slows any gradient below 0.003. `torch_rmsprop` is PyTorch's: it starts at 0, with ε outside.
    """

    def __init__(
        self,
        objective: Callable[[Transitions], Objective],
        variables: Sequence[Any],
        in_chunks: bool,
        kind: str,
        rate: float,
        max_norm: float,
    ) -> None:
        super().__init__(objective, variables, in_chunks)
        self._kind, self._rate, self._max_norm = kind, rate, max_norm
        unwrapped = Variables(variables)
        self._values, self._constraints = unwrapped.values, unwrapped.constraints
        self.optimizer = state = tf.Module()
        state.steps = tf.Variable(0.0)
        state.means = [tf.Variable(tf.zeros_like(value)) for value in self._values]
        start = tf.ones_like if kind == "rmsprop" else tf.zeros_like
        state.squares = [tf.Variable(start(value)) for value in self._values]

    def descend(
        self, batch: Transitions, gradients: Sequence[tf.Tensor], schedule: tf.Tensor | None = None
    ) -> Outcome:
        state, rate = self.optimizer, self._rate if schedule is None else schedule[1]
        clipped, norm = tf.clip_by_global_norm(gradients, self._max_norm)

        def move() -> None:
            steps = state.steps.assign_add(1)
            for slots in zip(self._values, state.means, state.squares, clipped, strict=True):
                self._move(*slots, rate, steps)
            for index, constraint in self._constraints.items():
                self._values[index].assign(constraint(self._values[index].read_value()))

        finite = tf.math.is_finite(norm)
        tf.cond(finite, move, lambda: None)
        scale = tf.where(finite, tf.minimum(self._max_norm / norm, 1), 0.0)
        return Outcome(float("nan"), float("nan"), scale, tf.where(finite, 0.0, 2.0))

    def _move(
        self, value: Any, mean: Any, square: Any, gradient: tf.Tensor, rate: Any, steps: tf.Tensor
    ) -> None:
        common = {"var": value.handle, "grad": gradient, "lr": rate}
        if self._kind == "rmsprop":
            tf.raw_ops.ResourceApplyRMSProp(
                mom=mean.handle, ms=square.handle, rho=0.99, momentum=0.0, epsilon=1e-5, **common
            )
            return
        adam = functools.partial(tf.raw_ops.ResourceApplyAdam, m=mean.handle, v=square.handle, **common)
        if self._kind == "adam":
            adam(beta1=0.9, beta2=0.999, beta1_power=0.9**steps, beta2_power=0.999**steps, epsilon=1e-8)
        else:  # Adam without momentum or bias correction
            adam(beta1=0.0, beta2=0.99, beta1_power=0.0, beta2_power=0.0, epsilon=1e-5)


def _join(by_step: Sequence[Activations], rows: slice, size: int) -> Activations | None:
    """Those rows of the batch, whose `size` rows are the steps' rows in order."""
    if not by_step:
        return None
    count = size // len(by_step)
    first, last = rows.start // count, (rows.stop - 1) // count

    def join(*steps: tf.Tensor) -> tf.Tensor:
        starts = range(first * count, rows.stop, count)
        return tf.concat(
            [x[max(rows.start - at, 0) : rows.stop - at] for at, x in zip(starts, steps, strict=True)], 0
        )

    return tf.nest.map_structure(join, *by_step[first : last + 1])


def _variables(node: Any, path: str, seen: set[int]) -> Iterator[tuple[str, tf.Variable]]:
    """What `tf.train.Checkpoint` would store, each variable under the first path that leads to it."""
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, tf.Variable):
        yield path, node
    for name, child in tf.train.TrackableView.children(node).items():
        yield from _variables(child, f"{path}/{name.lstrip('_')}", seen)
