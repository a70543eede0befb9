"""Actor-critic networks, with shared or separate trunks and categorical or Gaussian actions.

`inputs` is one array per part of the observation, and `outputs` are logits or the means of actions. `state`
is the memory, [B, state_size], of the trunks' cells or of the `context`. Without either it has no columns.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from acktr.common.actions import Actions
from acktr.common.normalizers import RunningMoments, with_steady_constants
from acktr.common.observations import Observations, Part
from acktr.common.rewards import RewardUnits
from acktr.config.settings import Settings
from acktr.distributions import DiagGaussian, MultiCategorical
from acktr.nets import context
from acktr.nets.behaviour import Behaviour, Pass
from acktr.nets.images import Centred
from acktr.nets.keras_trunk import TrunkFunction
from acktr.nets.layers import TENSORFLOW, Activations, Affine, Ops, numpy_ops
from acktr.nets.trunks import History, Inputs, Trunk
from acktr.nets.weights import Weights
from acktr.runtime.graphs import QuickFunction
from acktr.runtime.loading import HOST
from acktr.runtime.team import ALONE, Team

Normalizer = TypeVar("Normalizer", RunningMoments, RewardUnits)
_LARGEST_UNIT = 1e12  # for a reward that grows for ever with an action
_IMAGE_STRIDE = 20  # steps between the frames that the background is taken from


class ActorCritic:
    """The networks, and the normalisers of observations and rewards. Make it within `tf.device`."""

    def __init__(
        self,
        observations: Observations,
        actions: Actions,
        settings: Settings,
        weights: Weights,
        function: TrunkFunction | None = None,
    ) -> None:
        self.observations, self.actions, self.variables = observations, actions, weights.named
        self.masked = False  # whether it has been trained under action masks
        self.is_mlp = settings.network == "mlp"  # and so acts in NumPy
        centers = settings.center_images and not function
        self.moments = {
            part.name: _restored(RunningMoments((part.size,)), weights, f"normalizer/{part.name}")
            for part in observations.parts
            if (centers if self.sees_image(part) else settings.normalize_observations and not part.classes)
        }
        self.centred = {
            part.name: Centred(part, self.moments[part.name])
            for part in observations.parts
            if centers and self.sees_image(part)
        }
        self.reward_units, self.clips_observations = RewardUnits(), settings.clip_observations
        if weights.has("returns/count"):  # another library's file has none
            _restored(self.reward_units, weights, "returns")
        self.recurrent, self._shared = settings.recurrent != "none", settings.shared_trunk
        self._has_context = settings.paper_inputs
        previous, critics = context.sizes(observations, actions) if self._has_context else (0, 0)
        trunk = functools.partial(
            Trunk,
            weights,
            parts=observations.parts,
            settings=settings,
            function=function,
            centred=self.centred,
        )
        self.actor_trunk = self.critic_trunk = trunk("actor", context_size=previous)
        if not self._shared:
            self.critic_trunk = trunk("critic", context_size=previous + critics)
        self.state_size = (
            previous + 1 if previous else self.actor_trunk.state_size * (1 if self._shared else 2)
        )
        self.policy_head = Affine(
            weights, "policy", (self.actor_trunk.size, actions.size), gain=settings.policy_gain
        )
        self.value_head = Affine(weights, "value", (self.critic_trunk.size, 1), gain=1)
        self.device, self.log_std = self.value_head.kernel.device, None
        if not actions.classes:
            shape = [actions.size]
            self.log_std = weights.add(
                "policy/log_std", shape, lambda: np.full(shape, settings.initial_log_std)
            )
        self.units = None  # of the actions, if any lacks a bound
        if actions.has_units:
            self.units = weights.add("actions/units", [actions.size], lambda: np.ones(actions.size))
        self._graph = QuickFunction(self.stepper(TENSORFLOW))
        # Reading one variable costs as much as reading all in one call.
        self._read = QuickFunction(lambda: [tf.identity(v) for v in self.variables.values()], optimize=False)
        self._write = QuickFunction(self._assign_all, optimize=False)
        self._preparers = [self._preparer(part) for part in observations.parts]
        self._behaviour: Behaviour | None = None

    def heads(
        self,
        inputs: Inputs,
        history: History | None,
        activations: Activations | None = None,
        critic: bool = True,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Outputs [..., actions] and, with `critic`, values [..., 1]. A graph computes only what it uses."""
        split = self.actor_trunk.state_size
        own, critics = (
            history and History(history.state[:, s], history.starts) for s in np.s_[:split, split:]
        )
        features = self.actor_trunk.features(
            inputs[:-1] if self._has_context else inputs, own, dict(activations or {})
        )
        outputs = self.policy_head.dense(TENSORFLOW)(features)
        if critic and not self._shared:
            features = self.critic_trunk.features(inputs, critics, {})
        return outputs, self.value_head.dense(TENSORFLOW)(features) if critic else None

    def stepper(self, ops: Ops) -> Callable[..., Pass]:
        """(inputs, state, whether the values are needed) → a pass through the networks."""
        actor, policy = self.actor_trunk.stepper(ops), self.policy_head.dense(ops)
        critic_trunk, value = self.critic_trunk.stepper(ops), self.value_head.dense(ops)
        split, log_std = self.actor_trunk.state_size, None if self.log_std is None else ops.read(self.log_std)

        def step(inputs: Inputs, state: Any, critic: bool = True) -> Pass:
            activations: Activations = {}
            features, following = actor(inputs, state[:, :split], activations)
            outputs = policy(features)
            if critic and not self._shared:
                features, critics = critic_trunk(inputs, state[:, split:], {})
                following = ops.concat([following, critics], 1)
            return Pass(outputs, value(features)[:, 0] if critic else None, following, [], activations)

        def step_in_context(inputs: Inputs, state: Any, critic: bool = True) -> Pass:
            further, values = [context.previous(state)], None
            outputs = policy(actor([*inputs, *further], None, {})[0])
            if critic:
                further.append(context.for_critic(outputs, log_std, state, ops))
                values = value(critic_trunk([*inputs, *further], None, {})[0])[:, 0]
            return Pass(outputs, values, context.following(inputs, state, ops), further, {})

        return step_in_context if self._has_context else step

    def distribution(self, outputs: tf.Tensor, mask: tf.Tensor | None, **options: Any) -> Any:
        if self.log_std is None:
            return MultiCategorical(outputs, self.actions.classes, mask=mask, **options)
        return DiagGaussian(outputs, self.log_std, **options)

    def trainable(self, *roles: str) -> list[Any]:
        """The variables of `actor`, `policy`, `critic` and `value`."""
        return [v for name, v in self.variables.items() if name.split("/")[0] in roles and v.trainable]

    @property
    def widest_layer(self) -> int:
        """The most inputs, with the bias, or outputs of a layer of the actor: its largest factor's size."""
        shapes = [tuple(v.shape) for v in self.trainable("actor", "policy") if len(v.shape) > 1]
        return max(max(math.prod(shape[:-1]) + 1, shape[-1]) for shape in shapes)

    def sees_image(self, part: Part) -> bool:
        return bool(part.white) and not self.is_mlp

    def prepare(self, packed: np.ndarray) -> list[np.ndarray]:
        """A batch of packed observations → inputs: images as they are, and anything else as vectors."""
        return list(map(operator.call, self._preparers, self.observations.split(packed)))

    def prepare_again(self, packed: np.ndarray, sent: Sequence[Inputs]) -> list[Any]:
        """`prepare` for a whole rollout. Images stay on the device that acting has `sent` them to."""
        parts = zip(self.observations.parts, self.prepare(packed), strict=True)
        return [
            tf.concat([step[index] for step in sent], 0) if self.sees_image(part) and sent[0] else rows
            for index, (part, rows) in enumerate(parts)
        ]

    def _preparer(self, part: Part) -> Callable[[np.ndarray], np.ndarray]:
        width = math.prod(part.shape)
        if self.sees_image(part):
            return lambda batch: batch.astype(np.float32) if batch.dtype == np.float64 else batch
        if part.classes:
            elements, values = part.categories
            return lambda batch: (batch.reshape(-1, width)[:, elements] == values).astype(np.float32)
        if moments := self.moments.get(part.name):
            return lambda batch: moments.standardize(batch.reshape(-1, width), self.clips_observations)
        return lambda batch: ((batch.reshape(-1, width) - part.black) / (part.white or 1)).astype(np.float32)

    def adapt(self, packed: np.ndarray, environments: int = 1, team: Team = ALONE) -> None:
        """Adds a rollout to the normalisers."""
        for part, batch in zip(self.observations.parts, self.observations.split(packed), strict=True):
            if moments := self.moments.get(part.name):
                steps = batch.reshape(-1, environments, part.size)
                sample = steps[::-_IMAGE_STRIDE] if self.sees_image(part) else steps
                rows = sample.reshape(-1, part.size)
                is_single = part.dtype == "float32" and rows.dtype == np.float64
                moments.update(with_steady_constants(rows) if is_single else rows, team)
        self.refresh()

    def widen(self, which: np.ndarray) -> None:
        """Doubles the units of those actions, and so their noise. Their means stay where they are."""
        assert self.units is not None
        factors = np.where(which & (self.units.numpy() < _LARGEST_UNIT), 2, 1).astype(np.float32)
        self.units.assign(self.units * factors)
        for variable in (self.policy_head.kernel, self.policy_head.bias):
            variable.assign(variable / factors)
        self.refresh()

    def behaviour(self) -> Behaviour:
        def through_graph(inputs: Inputs, state: np.ndarray, critic: bool = True) -> Pass:
            with tf.device(self.device):
                sent = list(map(tf.constant, inputs))
                outputs, values, state, context, activations, _ = self._graph(sent, tf.constant(state))
            kept = () if self.device.endswith(HOST) else sent  # the host has them already
            return Pass(outputs.numpy(), values.numpy(), state.numpy(), context, activations, kept)

        if self._behaviour is None:
            values = dict(zip(map(id, self.variables.values()), self._read(), strict=True))
            # A vector becomes a row, which NumPy need not broadcast for a lone environment.
            ops = numpy_ops(lambda variable: np.atleast_2d(values[id(variable)]))
            std = None if self.log_std is None else np.exp(ops.read(self.log_std))
            units = 1 if self.units is None else ops.read(self.units)
            forward = self.stepper(ops) if self.is_mlp else through_graph
            self._behaviour = Behaviour(forward, self.actions, std, units)
        return self._behaviour

    def blank_state(self, count: int) -> np.ndarray:
        return np.zeros((count, self.state_size), np.float32)

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = {name: value.numpy() for name, value in zip(self.variables, self._read(), strict=True)}
        for name, moments in self._normalizers().items():
            arrays |= {f"{name}/{key}": value for key, value in moments.state().items()}
        return arrays

    def assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Copies in the `arrays` of another instance of this policy."""
        with tf.device(self.device):
            self._write([tf.constant(arrays[name]) for name in self.variables])
        for name, moments in self._normalizers().items():
            moments.set_state({key: np.array(arrays[f"{name}/{key}"]) for key in moments.state()})
        self.refresh()

    def refresh(self) -> None:
        """Call it when the weights or the normalisers have changed."""
        self._behaviour = None
        for centred in self.centred.values():
            centred.refresh()

    def _assign_all(self, values: Sequence[tf.Tensor]) -> None:
        for variable, value in zip(self.variables.values(), values, strict=True):
            variable.assign(value)

    def _normalizers(self) -> dict[str, RunningMoments | RewardUnits]:
        named = {f"normalizer/{name}": moments for name, moments in self.moments.items()}
        return {**named, "returns": self.reward_units}


def _restored(normalizer: Normalizer, weights: Weights, name: str) -> Normalizer:
    fresh = normalizer.state().items()
    normalizer.set_state({key: weights.value(f"{name}/{key}", a.shape, a.copy) for key, a in fresh})
    return normalizer
