"""Actor-critic networks, with shared or separate trunks and categorical or Gaussian actions.

`inputs` is one array per part of the observation, and `outputs` are logits or the means of actions. `state`
is the trunks' memory, [B, state_size]; without a recurrent cell its width is zero.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from acktr.common.actions import Actions
from acktr.common.normalizers import RunningMoments
from acktr.common.observations import Observations, Part
from acktr.config import Settings
from acktr.curvature.tracing import GraphFunction
from acktr.distributions import DiagGaussian, MultiCategorical
from acktr.networks import NUMPY, TENSORFLOW, KerasTrunk, Layer, Ops, TrunkFunction, Weights, image_encoder
from acktr.recurrent import Cell

__all__: list[str] = []

Inputs = Sequence[Any]


class History(NamedTuple):
    """What a recurrent policy needs besides its inputs, which then are sequences: [B, T, ...]."""

    state: Any  # before the first step
    starts: Any  # [B, T]: the step begins an episode


class Trunk:
    """Inputs → features: the user's Keras layers or any convolutions, then dense layers, then any cell."""

    def __init__(
        self,
        weights: Weights,
        role: str,
        parts: Sequence[Part],
        settings: Settings,
        function: TrunkFunction | None,
    ) -> None:
        self._keras = KerasTrunk(weights, role, parts, function) if function else None
        self.encoders = {
            index: image_encoder(weights, f"{role}/{part.name}", part, settings.network)
            for index, part in enumerate(parts)
            if part.white and settings.network != "mlp" and not function
        }
        sizes = [self.encoders[i].size if i in self.encoders else part.size for i, part in enumerate(parts)]
        hidden, activation = settings.hidden_sizes, settings.activation
        if role == "critic":
            hidden, activation = settings.critic_hidden_sizes, settings.critic_activation
        widths = [self._keras.size if self._keras else sum(sizes), *hidden]
        shapes = enumerate(itertools.pairwise(widths))
        self.layers = [Layer(weights, f"{role}/dense{i}", shape, activation) for i, shape in shapes]
        self.size, self.state_size, self.cell = widths[-1], 0, None
        if settings.recurrent != "none":
            self.cell = Cell(weights, role, settings.recurrent, self.size, settings.recurrent_size)
            self.size, self.state_size = self.cell.size, self.cell.state_size

    def stepper(self, ops: Ops) -> Callable[[Inputs, Any], tuple[Any, Any]]:
        """(inputs, state) → (features, the next state)."""
        encode, advance = self._encoder(ops), self.cell.stepper(ops) if self.cell else None

        def step(inputs: Inputs, state: Any) -> tuple[Any, Any]:
            if advance is None:
                return encode(inputs), state
            state = advance(encode(inputs), state)
            return state[:, : self.size], state

        return step

    def features(self, inputs: Inputs, history: History | None) -> tf.Tensor:
        if not (self.cell and history):
            return self._encoder(TENSORFLOW)(inputs)
        rows = self._encoder(TENSORFLOW)([tf.reshape(x, [-1, *x.shape[2:]]) for x in inputs])
        return self.cell.unroll(tf.reshape(rows, [-1, history.starts.shape[1], rows.shape[-1]]), *history)

    def _encoder(self, ops: Ops) -> Callable[[Inputs], Any]:
        layers = [layer.dense(ops) for layer in self.layers]

        def encode(inputs: Inputs) -> Any:
            if self._keras:
                inputs = [self._keras(inputs)]
            elif self.encoders:
                inputs = [self.encoders[i](x) if i in self.encoders else x for i, x in enumerate(inputs)]
            x = inputs[0] if len(inputs) == 1 else ops.concat(inputs, 1)
            for layer in layers:
                x = layer(x)
            return x

        return encode


class ActorCritic:
    """The networks and the observations' normalisers."""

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
        self.moments = {
            part.name: _moments(weights, part)
            for part in observations.parts
            if settings.normalize_observations and not part.classes and not self.sees_image(part)
        }
        self.actor_trunk = self.critic_trunk = Trunk(weights, "actor", observations.parts, settings, function)
        if not settings.shared_trunk:
            self.critic_trunk = Trunk(weights, "critic", observations.parts, settings, function)
        self._shared = settings.shared_trunk
        self.state_size = self.actor_trunk.state_size * (1 if self._shared else 2)
        self.policy_head = Layer(weights, "policy", (self.actor_trunk.size, actions.size), gain=0.01)
        self.value_head = Layer(weights, "value", (self.critic_trunk.size, 1), gain=1)
        self.log_std = None
        if not actions.classes:
            shape = [actions.size]
            self.log_std = weights.add(
                "policy/log_std", shape, lambda: np.full(shape, settings.initial_log_std)
            )
        self._graph = GraphFunction(self.stepper(TENSORFLOW))
        self._behaviour: Behaviour | None = None

    def heads(self, inputs: Inputs, history: History | None) -> tuple[tf.Tensor, tf.Tensor]:
        """Outputs [..., actions] and values [..., 1]. A graph computes only the one that it uses."""
        split = self.actor_trunk.state_size
        own, critics = (
            history and History(history.state[:, s], history.starts) for s in np.s_[:split, split:]
        )
        features = self.actor_trunk.features(inputs, own)
        critic_features = features if self._shared else self.critic_trunk.features(inputs, critics)
        return self.policy_head.dense(TENSORFLOW)(features), self.value_head.dense(TENSORFLOW)(
            critic_features
        )

    def stepper(self, ops: Ops) -> Callable[..., tuple[Any, Any, Any]]:
        """(inputs, state) → (outputs, values [B], the next state). Without `critic`, the values are None."""
        actor, policy = self.actor_trunk.stepper(ops), self.policy_head.dense(ops)
        critic_trunk, value = self.critic_trunk.stepper(ops), self.value_head.dense(ops)
        split = self.actor_trunk.state_size

        def step(inputs: Inputs, state: Any, critic: bool = True) -> tuple[Any, Any, Any]:
            features, following = actor(inputs, state[:, :split])
            outputs = policy(features)
            if critic and not self._shared:
                features, critics = critic_trunk(inputs, state[:, split:])
                following = ops.concat([following, critics], 1)
            return outputs, value(features)[:, 0] if critic else None, following

        return step

    def distribution(self, outputs: tf.Tensor, mask: tf.Tensor | None, **options: Any) -> Any:
        if self.log_std is None:
            return MultiCategorical(outputs, self.actions.classes, mask=mask, **options)
        return DiagGaussian(outputs, self.log_std, **options)

    def trainable(self, *roles: str) -> list[Any]:
        """The variables of `actor`, `policy`, `critic` and `value`."""
        return [v for name, v in self.variables.items() if name.split("/")[0] in roles and v.trainable]

    def sees_image(self, part: Part) -> bool:
        return bool(part.white) and not self.is_mlp

    def prepare(self, packed: np.ndarray) -> list[np.ndarray]:
        """A batch of packed observations → inputs: images as they are, and anything else as vectors."""
        inputs = []
        for part, batch in zip(self.observations.parts, self.observations.split(packed), strict=True):
            rows = batch.reshape(len(batch), -1)
            if self.sees_image(part):
                inputs.append(batch)
            elif part.classes:
                elements, values = part.categories
                inputs.append((rows[:, elements] == values).astype(np.float32))
            elif moments := self.moments.get(part.name):
                inputs.append(moments.standardize(rows))
            else:
                inputs.append((rows / (part.white or 1)).astype(np.float32))
        return inputs

    def adapt(self, packed: np.ndarray) -> None:
        """Adds a batch to the normalisers. It follows each update, so the weights are read anew too."""
        self._behaviour = None
        for part, batch in zip(self.observations.parts, self.observations.split(packed), strict=True):
            if moments := self.moments.get(part.name):
                moments.update(batch.reshape(len(batch), -1))

    def behaviour(self) -> "Behaviour":
        def through_graph(inputs: Inputs, state: np.ndarray, critic: bool = True) -> Any:
            return [tensor.numpy() for tensor in self._graph(inputs, state)]

        if self._behaviour is None:
            std = None if self.log_std is None else np.exp(self.log_std.numpy())
            self._behaviour = Behaviour(
                self.stepper(NUMPY) if self.is_mlp else through_graph, self.actions, std
            )
        return self._behaviour

    def blank_state(self, count: int) -> np.ndarray:
        return np.zeros((count, self.state_size), np.float32)

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = {name: variable.numpy() for name, variable in self.variables.items()}
        for name, moments in self.moments.items():
            arrays |= {f"normalizer/{name}/{key}": value for key, value in moments.state().items()}
        return arrays


class Behaviour(NamedTuple):
    """The policy at its present weights, on NumPy arrays."""

    forward: Callable[..., Any]
    actions: Actions
    std: np.ndarray | None

    def values(self, inputs: Inputs, state: np.ndarray) -> np.ndarray:
        return self.forward(inputs, state)[1]

    def act(
        self, inputs: Inputs, state: np.ndarray, rng: np.random.Generator | None, masks: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        """Sampled actions, or with no `rng` the likeliest; the values, unless they can wait; the state."""
        outputs, values, state = self.forward(inputs, state, bool(state.size))
        return self.choose(outputs, rng, masks), values, state

    def choose(
        self, outputs: np.ndarray, rng: np.random.Generator | None, masks: np.ndarray | None
    ) -> np.ndarray:
        if self.std is not None:
            noise = 0 if rng is None else rng.standard_normal(outputs.shape, np.float32)
            return outputs + self.std * noise
        scores = outputs if rng is None else outputs + rng.gumbel(size=outputs.shape)
        if masks is not None:  # a broken network's NaN must not outrank, nor its −∞ equal, an illegal action
            scores = np.where(masks, np.nan_to_num(scores), -np.inf)
        return np.argmax(scores[:, self.actions.slots], axis=-1)


def _moments(weights: Weights, part: Part) -> RunningMoments:
    moments = RunningMoments((part.size,))
    fresh = moments.state().items()
    moments.set_state(
        {key: weights.value(f"normalizer/{part.name}/{key}", a.shape, a.copy) for key, a in fresh}
    )
    return moments
