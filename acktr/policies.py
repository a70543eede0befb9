"""Actor-critic networks, with shared or separate trunks and categorical or Gaussian actions.

`inputs` is one array for each part of the observation. `outputs` are logits, or the means of actions.
`state` is the memory, [B, state_size]. A policy without memory has a state without columns.
"""

import abc
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from acktr.common.actions import Actions
from acktr.common.ages import AgeModel
from acktr.common.observations import Observations
from acktr.common.rewards import RewardUnits
from acktr.common.value_range import ValueRange
from acktr.config.settings import Settings
from acktr.distributions import DiagGaussian, MultiCategorical
from acktr.nets import context
from acktr.nets.action_values import BINS, ActionValue
from acktr.nets.behaviour import Behaviour, Pass
from acktr.nets.keras_trunk import TrunkFunction
from acktr.nets.layers import TENSORFLOW, Activations, Affine, Ops, numpy_ops
from acktr.nets.preprocessor import Preprocessor
from acktr.nets.trunks import History, Inputs, Trunk
from acktr.nets.weights import Normalizer, Owner, Role, Weights
from acktr.runtime.graphs import QuickFunction
from acktr.runtime.loading import HOST

_AGES = "returns/ages"  # a checkpoint has it only if the task needs it
_LARGEST_UNIT = 1e12  # for a reward that grows for ever with an action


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
        self.observations, self.actions, self.weights = observations, actions, weights
        self.is_mlp = settings.network == "mlp"  # and so acts in NumPy
        self.recurrent = settings.recurrent != "none"
        self.masked = False  # whether it has been trained under action masks

        self.preprocessor = Preprocessor(observations, settings, weights)
        self.reward_units = RewardUnits()
        if weights.has("returns/count"):  # another library's file has none
            weights.restore("returns", self.reward_units)
        self.value_range, self._has_replay = ValueRange(), settings.replay
        if settings.replay:
            weights.restore("value_range", self.value_range)
        self.ages = AgeModel()
        self.ages.products = weights.stored(_AGES)

        make_trunk = functools.partial(
            Trunk, weights, observations.parts, settings, function, self.preprocessor.centred
        )
        self.networks: Networks
        if settings.replay:
            self.networks = ReplayNetworks(weights, observations, actions, settings)
        elif settings.paper_inputs:
            self.networks = PaperNetworks(make_trunk, weights, actions, settings, observations)
        elif settings.shared_trunk:
            self.networks = SharedTrunk(make_trunk, weights, actions, settings)
        else:
            self.networks = SeparateTrunks(make_trunk, weights, actions, settings)
        self.state_size, self.log_std = self.networks.state_size, self.networks.log_std
        self.units = None  # of the actions, if any lacks a bound
        if actions.has_units:
            self.units = weights.add("actions/units", [actions.size], lambda: np.ones(actions.size))
        self.variables, self.device = weights.variables, self.networks.value_head.kernel.device

        self._graph = QuickFunction(self.networks.stepper(TENSORFLOW))
        # Reading one variable costs as much as reading all in one call.
        self._read = QuickFunction(lambda: [tf.identity(v) for v in self.variables.values()], optimize=False)
        self._write = QuickFunction(self._assign_all, optimize=False)
        self._behaviour: Behaviour | None = None

    def distribution(self, outputs: tf.Tensor, mask: Any, weights: tf.Tensor | None = None) -> Any:
        """π(· | s), from the policy's outputs."""
        if self.log_std is None:
            return MultiCategorical(outputs, self.actions.classes, mask=mask, weights=weights)
        return DiagGaussian(outputs, self.log_std, weights=weights)

    def behaviour(self) -> Behaviour:
        """The policy for acting. It holds until `refresh`."""
        if self._behaviour is None:
            values = dict(zip(map(id, self.variables.values()), self._read(), strict=True))
            # A vector becomes a row, which NumPy need not broadcast for a lone environment.
            ops = numpy_ops(lambda variable: np.atleast_2d(values[id(variable)]))
            std = None if self.log_std is None else np.exp(ops.read(self.log_std))
            units = 1 if self.units is None else ops.read(self.units)
            forward = self.networks.stepper(ops) if self.is_mlp else self._step_through_graph
            self._behaviour = Behaviour(forward, self.actions, std, units)
        return self._behaviour

    def refresh(self) -> None:
        """Call it when the weights have changed."""
        self._behaviour = None

    def blank_state(self, count: int) -> np.ndarray:
        return np.zeros((count, self.state_size), np.float32)

    @property
    def widest_layer(self) -> int:
        """The most inputs, with the bias, or outputs of a layer of the actor: its largest factor's size."""
        shapes = [weight.variable.shape for weight in self.weights.trainable(Owner.ACTOR) if weight.is_kernel]
        return max(max(math.prod(shape[:-1]) + 1, shape[-1]) for shape in shapes)

    def widen(self, which: np.ndarray) -> None:
        """Doubles the units of those actions, and so their noise. Their means stay where they are."""
        assert self.units is not None
        factors = np.where(which & (self.units.numpy() < _LARGEST_UNIT), 2, 1).astype(np.float32)
        self.units.assign(self.units * factors)
        for variable in (self.networks.policy_head.kernel, self.networks.policy_head.bias):
            variable.assign(variable / factors)
        self.refresh()

    def arrays(self) -> dict[str, np.ndarray]:
        """What a checkpoint keeps of it, by name."""
        arrays = {name: value.numpy() for name, value in zip(self.variables, self._read(), strict=True)}
        for name, normalizer in self._normalizers().items():
            arrays |= {f"{name}/{key}": value for key, value in normalizer.state().items()}
        return arrays if self.ages.products is None else arrays | {_AGES: self.ages.products}

    def assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Copies in the `arrays` of another instance of this policy."""
        with tf.device(self.device):
            self._write([tf.constant(arrays[name]) for name in self.variables])
        for name, normalizer in self._normalizers().items():
            normalizer.set_state({key: np.array(arrays[f"{name}/{key}"]) for key in normalizer.state()})
        self.ages.products = np.array(arrays[_AGES]) if _AGES in arrays else None
        self.preprocessor.refresh()
        self.refresh()

    def _step_through_graph(self, inputs: Inputs, state: np.ndarray, critic: bool = True) -> Pass:
        with tf.device(self.device):
            sent = list(map(tf.constant, inputs))
            seen = self._graph(sent, tf.constant(state))
        outputs, values, following = seen.outputs.numpy(), seen.values.numpy(), seen.state.numpy()
        kept = () if self.device.endswith(HOST) else sent  # the host has them already
        return Pass(outputs, values, following, seen.context, seen.activations, kept)

    def _assign_all(self, values: Sequence[tf.Tensor]) -> None:
        for variable, value in zip(self.variables.values(), values, strict=True):
            variable.assign(value)

    def _normalizers(self) -> dict[str, Normalizer]:
        named: dict[str, Normalizer] = {
            f"normalizer/{name}": moments for name, moments in self.preprocessor.moments.items()
        }
        named["returns"] = self.reward_units
        return named | {"value_range": self.value_range} if self._has_replay else named


class Networks(abc.ABC):
    """The policy's head and the value's, each on a trunk.

    Learning calls `outputs` and `values` on a whole batch, or on whole sequences with their `history`.
    Acting calls a `stepper` on one step at a time.
    """

    state_size: int
    value_size, value_gain = 1, 1.0  # of the value's head

    def __init__(
        self, actor: Trunk, critic: Trunk, weights: Weights, actions: Actions, settings: Settings
    ) -> None:
        self.actor_trunk, self.critic_trunk = actor, critic
        own, critics = weights.of(Owner.ACTOR), weights.of(Owner.CRITIC)
        shape = (actor.size, actions.size)
        self.policy_head = Affine(own, "policy", shape, gain=settings.policy_gain, role=Role.HEAD)
        self.value_head = Affine(
            critics, "value", (critic.size, self.value_size), gain=self.value_gain, role=Role.HEAD
        )
        self.log_std = None
        if not actions.classes:
            first = np.full(actions.size, settings.initial_log_std)
            self.log_std = own.add("policy/log_std", first.shape, first.copy, Role.LOG_STD)

    def outputs(self, inputs: Inputs, history: History | None, known: Activations | None = None) -> tf.Tensor:
        """[..., actions]. The convolutions whose activations are `known` are not computed again."""
        return self.policy_head.dense(TENSORFLOW)(self._actor_features(inputs, history, known))

    def values(self, inputs: Inputs, history: History | None) -> tf.Tensor:
        """[..., 1]. The critic's memory is the last columns of the state."""
        own = history and history.columns(slice(self.state_size - self.critic_trunk.state_size, None))
        return self.value_head.dense(TENSORFLOW)(self.critic_trunk.features(inputs, own, {}))

    def outputs_and_values(
        self, inputs: Inputs, history: History | None, known: Activations | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return self.outputs(inputs, history, known), self.values(inputs, history)

    @abc.abstractmethod
    def stepper(self, ops: Ops) -> Callable[..., Pass]:
        """A function: (inputs, state, whether the values are needed) → a pass through the networks."""

    def _actor_features(self, inputs: Inputs, history: History | None, known: Activations | None) -> Any:
        own = history and history.columns(slice(self.actor_trunk.state_size))
        return self.actor_trunk.features(inputs, own, dict(known or {}))


class SeparateTrunks(Networks):
    """The state is the actor's memory, and then the critic's."""

    def __init__(
        self, make_trunk: Callable[..., Trunk], weights: Weights, actions: Actions, settings: Settings
    ) -> None:
        super().__init__(make_trunk(Owner.ACTOR), make_trunk(Owner.CRITIC), weights, actions, settings)
        self.state_size = self.actor_trunk.state_size + self.critic_trunk.state_size

    def stepper(self, ops: Ops) -> Callable[..., Pass]:
        actor_trunk, policy = self.actor_trunk.stepper(ops), self.policy_head.dense(ops)
        critic_trunk, value = self.critic_trunk.stepper(ops), self.value_head.dense(ops)
        split = self.actor_trunk.state_size

        def step(inputs: Inputs, state: Any, critic: bool = True) -> Pass:
            activations: Activations = {}
            features, memory = actor_trunk(inputs, state[:, :split], activations)
            outputs, values = policy(features), None
            if critic:
                features, critics_memory = critic_trunk(inputs, state[:, split:], {})
                values, memory = value(features)[:, 0], ops.concat([memory, critics_memory], 1)
            return Pass(outputs, values, memory, [], activations)

        return step


class SharedTrunk(Networks):
    """Both heads read the same features."""

    def __init__(
        self, make_trunk: Callable[..., Trunk], weights: Weights, actions: Actions, settings: Settings
    ) -> None:
        trunk = make_trunk(Owner.ACTOR)
        super().__init__(trunk, trunk, weights, actions, settings)
        self.state_size = trunk.state_size

    def outputs_and_values(
        self, inputs: Inputs, history: History | None, known: Activations | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        features = self._actor_features(inputs, history, known)
        return self.policy_head.dense(TENSORFLOW)(features), self.value_head.dense(TENSORFLOW)(features)

    def stepper(self, ops: Ops) -> Callable[..., Pass]:
        trunk = self.actor_trunk.stepper(ops)
        policy, value = self.policy_head.dense(ops), self.value_head.dense(ops)

        def step(inputs: Inputs, state: Any, critic: bool = True) -> Pass:
            activations: Activations = {}
            features, memory = trunk(inputs, state, activations)
            return Pass(policy(features), value(features)[:, 0] if critic else None, memory, [], activations)

        return step


class ReplayNetworks(Networks):
    """An actor, and two critics of actions. A state's value is their mean for the mean action."""

    state_size, value_size, value_gain = 0, BINS, 0.01

    def __init__(
        self, weights: Weights, observations: Observations, actions: Actions, settings: Settings
    ) -> None:
        make_trunk = functools.partial(Trunk, weights, observations.parts, settings, None, {})
        super().__init__(
            make_trunk(Owner.ACTOR), make_trunk(Owner.CRITIC, actions.size), weights, actions, settings
        )
        twin = make_trunk(Owner.CRITIC, actions.size, "twin")
        head = Affine(
            weights.of(Owner.CRITIC), "twin/value", (twin.size, BINS), gain=self.value_gain, role=Role.HEAD
        )
        self.critics = ActionValue(self.critic_trunk, self.value_head), ActionValue(twin, head)

    def stepper(self, ops: Ops) -> Callable[..., Pass]:
        trunk, policy = self.actor_trunk.stepper(ops), self.policy_head.dense(ops)
        first, second = (critic.mean(ops) for critic in self.critics)

        def step(inputs: Inputs, state: Any, critic: bool = True) -> Pass:
            outputs, values = policy(trunk(inputs, None, {})[0]), None
            if critic:
                actions = ops.clip(outputs, -1, 1)
                values = (first(inputs, actions) + second(inputs, actions)) / 2
            return Pass(outputs, values, state, [], {})

        return step


class PaperNetworks(Networks):
    """The paper's for MuJoCo: separate trunks with further inputs, which `nets.context` describes.

    In learning, those come last among the inputs: first the previous observation, and then the critic's own.
    """

    def __init__(
        self,
        make_trunk: Callable[..., Trunk],
        weights: Weights,
        actions: Actions,
        settings: Settings,
        observations: Observations,
    ) -> None:
        previous, critics = context.sizes(observations, actions)
        trunks = make_trunk(Owner.ACTOR, previous), make_trunk(Owner.CRITIC, previous + critics)
        super().__init__(*trunks, weights, actions, settings)
        self.state_size = previous + 1

    def outputs(self, inputs: Inputs, history: History | None, known: Activations | None = None) -> tf.Tensor:
        return super().outputs(inputs[:-1], history, known)

    def stepper(self, ops: Ops) -> Callable[..., Pass]:
        actor_trunk, policy = self.actor_trunk.stepper(ops), self.policy_head.dense(ops)
        critic_trunk, value = self.critic_trunk.stepper(ops), self.value_head.dense(ops)
        log_std = None if self.log_std is None else ops.read(self.log_std)

        def step(inputs: Inputs, state: Any, critic: bool = True) -> Pass:
            further = [context.previous(state)]
            outputs, values = policy(actor_trunk([*inputs, *further], None, {})[0]), None
            if critic:
                further.append(context.for_critic(outputs, log_std, state, ops))
                values = value(critic_trunk([*inputs, *further], None, {})[0])[:, 0]
            return Pass(outputs, values, context.following(inputs, state, ops), further, {})

        return step
