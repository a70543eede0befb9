"""A loss, its variables and their optimizer: K-FAC, or a first-order baseline."""

import abc
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from acktr.algorithm.gradients import Batch, Gradient, Loss, chunked_gradient, whole_gradient
from acktr.algorithm.interface import Skip
from acktr.algorithm.setup import Setup
from acktr.config.schedules import Stream, seeds
from acktr.config.settings import NETWORKS
from acktr.config.step_settings import StepSettings
from acktr.curvature.capture.variables import Variables
from acktr.curvature.layers import KINDS
from acktr.curvature.queue import schedule_for
from acktr.kfac import KfacOptimizer
from acktr.nets.layers import Activations
from acktr.nets.weights import Role, Weight

_WORTH_INVERSES = 2**18  # entries of a kernel. Its factors are then decomposed only now and then.
_DEFAULT_BLOCKS = {  # by the setting `curvature`
    "diagonal": dict.fromkeys(("dense", "conv", "depthwise", "bias"), "diagonal"),
    "none": dict.fromkeys(KINDS, "identity"),
}


class StepReport(NamedTuple):
    kl: tf.Tensor | float
    vFv: tf.Tensor | float
    scale: tf.Tensor
    skip: tf.Tensor  # the number of a `Skip`


class Minimizer(abc.ABC):
    """Its methods are traced into graphs, all but `build`, `state` and `queue_seconds`."""

    has_curvature = False

    def __init__(self, loss: Loss, variables: Sequence[Any], in_chunks: bool) -> None:
        self._loss, self.variables, self._in_chunks = loss, list(variables), in_chunks

    def gradient(self, batch: Batch, by_step: Sequence[Activations] = ()) -> Gradient:
        """`by_step` is what acting has computed at the present weights."""
        if self._in_chunks:
            return chunked_gradient(self._loss, self.variables, batch, by_step)
        return whole_gradient(self._loss, self.variables, batch)

    @abc.abstractmethod
    def descend(
        self, batch: Batch, gradients: Sequence[tf.Tensor], max_kl: Any = None, rate: Any = None
    ) -> StepReport:
        """Takes one step. Without a KL bound and a learning rate, it keeps those that it was made with."""

    @abc.abstractmethod
    def state(self) -> dict[str, tf.Variable]:
        """The optimizer's variables, by their names in a checkpoint."""

    def build(self, batch: Batch) -> None:  # noqa: B027
        """Creates any state that depends on the batch."""

    def update_statistics(self, batch: Batch) -> None:  # noqa: B027
        """Adds the batch to any estimate of the curvature."""

    def queue_seconds(self) -> dict[str, float]:
        """The time that decompositions have taken so far, by the stopwatch's phase."""
        return {}


def make_minimizer(
    setup: Setup, loss: Loss, weights: Sequence[Weight], step: StepSettings, blocks: Sequence[Any] = ()
) -> Minimizer:
    """`blocks` pairs variables with curvature blocks of their own."""
    policy, settings, team = setup.policy, setup.settings, setup.team
    variables, in_chunks = [weight.variable for weight in weights], not policy.is_mlp
    if step.optimizer != "kfac":
        rate, max_norm = settings.first_order_rate, settings.max_grad_norm
        return FirstOrder(loss, variables, in_chunks, step.optimizer, rate, max_norm)

    kernels = [weight for weight in weights if weight.is_kernel]
    if settings.curvature == "series":
        blocks = [*blocks, *((k.variable, "series_long") for k in kernels if k.role is Role.RECURRENT)]
    elif settings.curvature == "kronecker" and settings.network in NETWORKS:
        large = (k.variable for k in kernels if math.prod(k.variable.shape) >= _WORTH_INVERSES)
        blocks = [*blocks, *((kernel, "inverted_kronecker") for kernel in large)]
    transitions_per_row = settings.rollout_steps if policy.recurrent else 1
    spacing = settings.stats_interval if settings.replay else 1  # its rare statistics leave time for more
    optimizer = KfacOptimizer(
        lambda batch: loss(batch)[:2],
        variables,
        # The step.
        learning_rate=step.learning_rate,
        max_kl=step.max_kl,
        measure_kl=step.measure_kl,
        momentum=step.momentum,
        cold_steps=step.cold_steps,
        cold_learning_rate=step.cold_learning_rate,
        cold_max_norm=settings.cold_max_norm,
        max_skips=None,  # the training loop counts them
        # The curvature.
        blocks=blocks,
        default_blocks=_DEFAULT_BLOCKS.get(settings.curvature),
        join_biases=settings.join_biases,
        max_factor_size=settings.max_factor_size,
        damping=step.damping,
        factored_damping=settings.factored_damping,
        weight_decay=[(kernel.variable, step.weight_decay) for kernel in kernels],
        # Its estimate.
        estimation_mode=step.estimation_mode,
        stats_decay=step.stats_decay,
        subsample=math.ceil(settings.subsample * team.share / transitions_per_row) or None,
        decompose_every=lambda size: max(settings.decompose_every, schedule_for(size).period // spacing),
        decomposition_lag=None if settings.background_decomposition else 0,
        seed=int(seeds(settings, Stream.CURVATURE).generate_state(1)[0]) + team.rank,
        check=settings.network not in NETWORKS,  # the tests check ours
        jit_compile=setup.uses_xla,
        _team=team,
    )
    return Natural(loss, variables, in_chunks, optimizer)


class Natural(Minimizer):
    """Steps along K-FAC's natural gradient, within a bound on the KL."""

    has_curvature = True

    def __init__(
        self, loss: Loss, variables: Sequence[Any], in_chunks: bool, optimizer: KfacOptimizer
    ) -> None:
        super().__init__(loss, variables, in_chunks)
        self.optimizer = optimizer

    def build(self, batch: Batch) -> None:
        self.optimizer.build(batch)

    def update_statistics(self, batch: Batch) -> None:
        self.optimizer.update_statistics(batch)

    def descend(
        self, batch: Batch, gradients: Sequence[tf.Tensor], max_kl: Any = None, rate: Any = None
    ) -> StepReport:
        optimizer = self.optimizer
        if rate is not None:
            optimizer.max_kl, optimizer.learning_rate = max_kl, rate
        info = optimizer.apply_gradients(zip(gradients, self.variables, strict=True), (batch,))
        cause = tf.where(tf.math.is_finite(info.vFv), int(Skip.KL), int(Skip.GRADIENT))
        cause = tf.where(optimizer.statistics_finite, cause, int(Skip.STATISTICS))
        return StepReport(info.kl, info.vFv, info.scale, tf.where(info.skipped, cause, int(Skip.NONE)))

    def state(self) -> dict[str, tf.Variable]:
        return self.optimizer.state()

    def queue_seconds(self) -> dict[str, float]:
        return {"decomposition": self.optimizer.seconds_decomposing, "waiting": self.optimizer.seconds_waited}


class FirstOrder(Minimizer):
    """RMSProp or Adam, on a clipped gradient. It has no trust region.

    `rmsprop` is TensorFlow's, as in OpenAI baselines: its mean square starts at 1, and ε is inside the root,
    which slows any gradient below 0.003. `torch_rmsprop` is PyTorch's: it starts at 0, with ε outside.
    """

    def __init__(
        self, loss: Loss, variables: Sequence[Any], in_chunks: bool, kind: str, rate: float, max_norm: float
    ) -> None:
        super().__init__(loss, variables, in_chunks)
        self._kind, self._rate, self._max_norm = kind, rate, max_norm
        unwrapped = Variables(variables)
        self._values, self._constraints = unwrapped.values, unwrapped.constraints
        first_square = tf.ones_like if kind == "rmsprop" else tf.zeros_like
        self._steps = tf.Variable(0.0)
        self._means = [tf.Variable(tf.zeros_like(value)) for value in self._values]
        self._squares = [tf.Variable(first_square(value)) for value in self._values]

    def descend(
        self, batch: Batch, gradients: Sequence[tf.Tensor], max_kl: Any = None, rate: Any = None
    ) -> StepReport:
        clipped, norm = tf.clip_by_global_norm(gradients, self._max_norm)

        def move() -> None:
            steps = self._steps.assign_add(1)
            for slots in zip(self._values, self._means, self._squares, clipped, strict=True):
                self._move(*slots, self._rate if rate is None else rate, steps)
            for index, constraint in self._constraints.items():
                self._values[index].assign(constraint(self._values[index].read_value()))

        finite = tf.math.is_finite(norm)
        tf.cond(finite, move, lambda: None)
        scale = tf.where(finite, tf.minimum(self._max_norm / norm, 1), 0.0)
        return StepReport(math.nan, math.nan, scale, tf.where(finite, int(Skip.NONE), int(Skip.GRADIENT)))

    def state(self) -> dict[str, tf.Variable]:
        return {
            "steps": self._steps,
            **{f"means/{index}": mean for index, mean in enumerate(self._means)},
            **{f"squares/{index}": square for index, square in enumerate(self._squares)},
        }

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
