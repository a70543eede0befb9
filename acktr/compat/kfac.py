"""OpenAI baselines' `KfacOptimizer`, for `tf.compat.v1` graphs, over acktr's blocks."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from acktr.curvature.blocks import BlockOptions, FactoredBlock
from acktr.curvature.capture.discovery import Discovery, discover, warn_of_fallbacks
from acktr.curvature.capture.estimator import Passes, backpropagate
from acktr.curvature.capture.variables import Variables
from acktr.curvature.choice import DEFAULT_MAX_FACTOR_SIZE, BlockChooser
from acktr.curvature.descent import ColdStart, Descent
from acktr.curvature.fisher import NO_STATISTICS, Fisher, Statistics, Upkeep
from acktr.curvature.skips import DEFAULT_MAX_SKIPS, SkipWatch
from acktr.errors import InputError
from acktr.kfac_utils import Vectors, dims
from acktr.runtime.graphs import GraphFunction

__all__ = ["KfacOptimizer"]

_NO_STATISTICS = f"{NO_STATISTICS}, with compute_and_apply_stats."
_ASYNC_SPELLINGS = ("async", "async_", "async_eigen_decomp")


@contextlib.contextmanager
def _integer_shapes() -> Iterator[None]:
    """`disable_v2_behavior` turns shapes into lists of `Dimension`, which the blocks do not expect."""
    was_off = not isinstance(tf.TensorShape([1])[0], int)
    tf.compat.v1.enable_v2_tensorshape()
    try:
        yield
    finally:
        if was_off:
            tf.compat.v1.disable_v2_tensorshape()


class QueueRunner:
    """For callers that start baselines' queue runner. acktr's queue starts its own threads."""

    def create_threads(
        self, sess: Any, coord: Any = None, daemon: bool = False, start: bool = False
    ) -> list[Any]:
        return []


class KfacOptimizer:
    """The arguments are baselines'. Note that `clip_kl` is twice the KL.

    After the statistics are set up, `stats[variable]` has the factors under `fprop_concat_stats` and
    `bprop_concat_stats`, `stats_eigen[factor]` has `e` and `Q`, and `vFv` is that of the last step.
    """

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: float = 0.9,
        clip_kl: Any = 0.01,
        kfac_update: int = 2,
        stats_accum_iter: int = 60,
        full_stats_init: bool = False,
        cold_iter: int = 100,
        cold_lr: Any = None,
        is_async: bool = False,
        async_stats: bool = False,
        epsilon: Any = 0.01,
        stats_decay: float = 0.95,
        blockdiag_bias: bool = False,
        channel_fac: bool = False,
        factored_damping: bool = False,
        approxT2: bool = False,
        use_float64: bool = False,
        weight_decay_dict: Mapping[Any, float] | None = None,
        max_grad_norm: float | None = 0.5,
        **other_spellings: Any,
    ) -> None:
        if tf.executing_eagerly():
            raise RuntimeError(
                "acktr.compat.KfacOptimizer is for tf.compat.v1 graphs. Use acktr.KfacOptimizer."
            )
        if async_stats:
            raise InputError("async_stats is not supported: it would make results depend on thread timing.")
        for name in other_spellings.keys() - {*_ASYNC_SPELLINGS, "verbose"}:
            raise TypeError(f"KfacOptimizer takes no argument {name}.")
        self._is_async = is_async or any(other_spellings.get(name) for name in _ASYNC_SPELLINGS)
        self._use_float64, self._channel_fac = use_float64, channel_fac
        cold = ColdStart(cold_iter + 1, None if cold_lr is None else _read(cold_lr), max_grad_norm)
        self._paused = (cold.steps, cold.steps + (stats_accum_iter if full_stats_init else 0))
        schedules = _read(learning_rate), _read(math.inf if clip_kl is None else clip_kl / 2), _read(epsilon)

        def set_up(variables: Variables) -> tuple[Descent, BlockChooser]:
            descent = Descent(variables, *schedules, momentum, cold)
            decays = [(v, c) for v, c in (weight_decay_dict or {}).items() if variables.find(v) is not None]
            return descent, BlockChooser(
                BlockOptions(
                    descent.damping, variables.dtype, factored_damping, True, DEFAULT_MAX_FACTOR_SIZE, None
                ),
                by_variable={},
                by_kind={"conv": "reduced_kronecker"} if approxT2 else {},
                weight_decay=variables.by_position(decays),
                join_biases=not blockdiag_bias,
            )

        self._set_up, self._skips = set_up, SkipWatch(DEFAULT_MAX_SKIPS)
        self._upkeep = Upkeep(stats_decay, period=kfac_update, lag=int(self._is_async))
        self._update_stats: tf.Operation | None = None
        self.stats: dict[Any, dict[str, Any]] = {}
        self.stats_eigen: dict[Any, dict[str, Any]] = {}
        self.vFv = tf.Variable(0.0, trainable=False, name="KFAC/vFv")

    def compute_gradients(
        self, loss: tf.Tensor, var_list: Sequence[Any] | None = None
    ) -> list[tuple[Any, Any]]:
        var_list = tf.compat.v1.trainable_variables() if var_list is None else list(var_list)
        return list(zip(tf.gradients(loss, Variables(var_list).values), var_list, strict=True))

    @_integer_shapes()
    def compute_stats(self, loss_sampled: tf.Tensor, var_list: Sequence[Any] | None = None) -> Statistics:
        """The factors of `loss_sampled`, which is the Fisher loss as a mean over the batch."""
        if self.stats:
            raise RuntimeError("The statistics are set up already. Use one optimizer for each Fisher loss.")
        var_list = tf.compat.v1.trainable_variables() if var_list is None else var_list
        self._variables = variables = Variables(var_list, self._use_float64)
        with tf.name_scope("KFAC"):
            self._descent, chooser = self._set_up(variables)
            found = discover([loss_sampled], variables, chooser)
            if self._channel_fac:
                by_channel = dict.fromkeys(_single_location(found), "channel_factored")
                chooser = replace(chooser, by_variable=by_channel)
                found = discover([loss_sampled], variables, chooser)
            warn_of_fallbacks(found, found.unreached, variables, chooser)
            self._fisher = Fisher(variables, found.layers, chooser, self._upkeep)
            self._publish()
            size = _batch_size(found)
            # N times the gradient of a mean is on the scale of one example.
            examples = tf.cast(size, loss_sampled.dtype)
            start = [loss_sampled], [examples * tf.ones_like(loss_sampled)]
            passes = Passes([start], examples, size)
            return self._fisher.statistics(backpropagate(passes, found.layers, variables.dtype))

    @_integer_shapes()
    def apply_stats(self, statsUpdates: Statistics) -> tf.Operation:
        """The op that averages the statistics in. The training op runs it too."""

        def update(statistics: Statistics) -> tf.Tensor:
            self._fisher.update(statistics)
            self._skips.statistics(self._fisher.last_update_finite)
            return tf.identity(self._fisher.updates)

        self._update_stats = GraphFunction(update)(statsUpdates).op
        return self._update_stats

    def compute_and_apply_stats(
        self, loss_sampled: tf.Tensor, var_list: Sequence[Any] | None = None
    ) -> tf.Operation:
        return self.apply_stats(self.compute_stats(loss_sampled, var_list))

    @_integer_shapes()
    def getKfacPrecondUpdates(self, gradlist: Sequence[Any], varlist: Sequence[Any]) -> Vectors:
        """Whitened and clipped gradients, from the statistics as they are when these are run."""

        def precondition(gradients: Vectors) -> Vectors:
            tf.debugging.Assert(self._fisher.updates > 0, [_NO_STATISTICS])
            self._fisher.refresh()
            updates, vFv, _ = self._descent.whiten_and_clip(self._fisher, gradients)
            self.vFv.assign(tf.cast(vFv, tf.float32))
            return updates

        gradients = self._arrange(zip(gradlist, varlist, strict=True))
        return self._variables.select(GraphFunction(precondition)(gradients), varlist)

    @_integer_shapes()
    def apply_gradients(self, grads: Iterable[tuple[Any, Any]]) -> tuple[tf.Operation, QueueRunner | None]:
        """The op that updates the statistics and takes a step, and the queue runner if `is_async`."""

        def steps_for(gradients: Vectors) -> tuple[Vectors, tf.Tensor]:
            self._fisher.refresh()
            proposal = self._descent.propose(self._fisher, gradients)
            paused = (self._fisher.updates > self._paused[0]) & (self._fisher.updates <= self._paused[1])
            sound = self._descent.is_sound(self._fisher, proposal)
            taken = sound & ~paused
            self._descent.record(proposal, 1, taken)
            self._skips.step(~sound, lambda: self._descent.explain_skip(self._fisher, proposal.vFv))
            self.vFv.assign(tf.cast(proposal.vFv, tf.float32))
            return [
                None if s is None else tf.where(taken, tf.convert_to_tensor(s), 0) for s in proposal.steps
            ], taken

        def move(index: int, step: tf.Tensor) -> tf.Tensor:
            variable, constraint = variables[index], self._variables.constraints.get(index)
            if constraint is None:
                return variable.assign_add(step)
            return variable.assign(tf.where(taken, constraint(variable + step), variable))

        gradients, variables = self._arrange(grads), self._variables.values
        with tf.control_dependencies([self._update_stats]):
            steps, taken = GraphFunction(steps_for)(gradients)
            steps = self._variables.select(steps, variables)
        # Out here, because a function cannot assign to TensorFlow 1's reference variables.
        moves = [move(index, step) for index, step in enumerate(steps) if step is not None]
        return tf.group(moves), QueueRunner() if self._is_async else None

    def minimize(
        self, loss: tf.Tensor, loss_sampled: tf.Tensor, var_list: Sequence[Any] | None = None
    ) -> tuple[tf.Operation, QueueRunner | None]:
        gradients = self.compute_gradients(loss, var_list)
        self.compute_and_apply_stats(loss_sampled, var_list)
        return self.apply_gradients(gradients)

    def _arrange(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> Vectors:
        if self._update_stats is None:
            raise RuntimeError(_NO_STATISTICS)
        return self._variables.arrange(grads_and_vars)

    def _publish(self) -> None:
        for block in self._fisher.blocks:
            assert isinstance(block, FactoredBlock)
            values = [factor.average.value() for factor in block.factors]
            for value, factor in zip(values, block.factors, strict=True):
                self.stats_eigen[value] = {
                    "e": factor.eigenvalues(),
                    "Q": None if factor.diagonal else factor.results[1],
                }
            owner, *joined = (self._variables.values[piece.variable] for piece in block.layer.pieces)
            for variable, factors in [(owner, values), *((bias, []) for bias in joined)]:
                self.stats[variable] = {
                    "fprop_concat_stats": factors[:-1],
                    "bprop_concat_stats": factors[-1:],
                }


def _read(value: Any) -> Any:
    """A number, placeholder or variable, as a schedule."""
    tensor = tf.convert_to_tensor(value, dtype_hint=tf.float32)
    return lambda step: tensor


def _single_location(found: Discovery) -> list[int]:
    """The kernels of convolutions with a 1×1 output, the only ones that baselines factors by channel."""
    convolutions = [
        (layer, uses[0].outputs.shape) for layer, uses in found.layers.items() if layer.kind == "conv"
    ]
    return [
        layer.pieces[0].variable
        for layer, shape in convolutions
        if shape[1:].num_elements() == layer.shape[-1]
    ]


def _batch_size(found: Discovery) -> Any:
    """The examples of the last layer. As in baselines, the loss is taken to be a mean over those."""
    uses = [use for uses in found.layers.values() for use in uses if use.kind != "opaque"]
    if not uses:
        raise InputError("No layer was found in loss_sampled, so its batch size is unknown.")
    return dims(uses[-1].output_rows(uses[-1].outputs))[0]
