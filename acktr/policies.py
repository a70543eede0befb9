"""Actor-critic networks, with shared or separate trunks and categorical or Gaussian actions."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from acktr.common.normalizers import RunningMoments
from acktr.common.spaces import Actions, Observations
from acktr.config import Settings
from acktr.curvature.tracing import GraphFunction
from acktr.distributions import Categorical, DiagGaussian
from acktr.networks import HIDDEN_GAIN, Convolutions, Layer, Mlp

__all__: list[str] = []

Forward = Callable[[np.ndarray], np.ndarray]


class Trunk(tf.Module):
    """Inputs → features: convolutions if there are any, then dense layers."""

    def __init__(
        self,
        name: str,
        observations: Observations,
        cnn: bool,
        sizes: Sequence[int],
        activation: str,
        rng: Any,
    ) -> None:
        super().__init__()
        self.convolutions = Convolutions(name, observations, rng) if cnn else None
        widths = [self.convolutions.size if self.convolutions else observations.size, *sizes]
        shapes = enumerate(itertools.pairwise(widths))
        self.dense = Mlp(
            [Layer(f"{name}/dense{i}", shape, activation, HIDDEN_GAIN, rng) for i, shape in shapes]
        )
        self.size = widths[-1]

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        return self.dense(self.convolutions(inputs) if self.convolutions else inputs)


class ActorCritic(tf.Module):
    """The networks and the observation normaliser. `outputs` are logits, or the means of actions."""

    def __init__(
        self, observations: Observations, actions: Actions, settings: Settings, rng: np.random.Generator
    ) -> None:
        super().__init__()
        self.observations, self.actions, self.is_cnn = observations, actions, settings.network == "cnn"
        normalized = settings.normalize_observations and not self.is_cnn and not observations.classes
        self.moments = RunningMoments((observations.size,)) if normalized else None

        self.actor_trunk = Trunk(
            "actor", observations, self.is_cnn, settings.hidden_sizes, settings.activation, rng
        )
        self.critic_trunk = self.actor_trunk
        if not settings.shared_trunk:
            sizes, activation = settings.critic_hidden_sizes, settings.critic_activation
            self.critic_trunk = Trunk("critic", observations, self.is_cnn, sizes, activation, rng)
        self.policy_head = Layer("policy", (self.actor_trunk.size, actions.size), "linear", 0.01, rng)
        self.value_head = Layer("value", (self.critic_trunk.size, 1), "linear", 1.0, rng)
        self.log_std = None
        if not actions.classes:
            self.log_std = tf.Variable(
                tf.fill([actions.size], settings.initial_log_std), name="policy/log_std"
            )
        self._heads = GraphFunction(self.heads)

    def heads(self, inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Outputs [B, actions] and values [B]. A graph computes only the one that it uses."""
        features = self.actor_trunk(inputs)
        critic_features = features if self.critic_trunk is self.actor_trunk else self.critic_trunk(inputs)
        return self.policy_head(features), self.value_head(critic_features)[:, 0]

    def distribution(self, outputs: tf.Tensor, **options: Any) -> Any:
        """A `Categorical` or a `DiagGaussian`."""
        if self.log_std is None:
            return Categorical(outputs, **options)
        return DiagGaussian(outputs, self.log_std, **options)

    def actor_variables(self) -> list[tf.Variable]:
        log_std = [] if self.log_std is None else [self.log_std]
        return [*self.actor_trunk.variables, *self.policy_head.variables, *log_std]

    def critic_variables(self) -> list[tf.Variable]:
        return [*self.critic_trunk.variables, *self.value_head.variables]

    def prepare(self, observations: np.ndarray) -> np.ndarray:
        """A batch of the environment's observations → the networks' inputs."""
        encoded = self.observations.encode(observations, self.is_cnn)
        return self.moments.standardize(encoded) if self.moments else encoded

    def adapt(self, observations: np.ndarray) -> None:
        """Adds a batch to the normaliser."""
        if self.moments:
            self.moments.update(self.observations.encode(observations, as_image=False))

    def behaviour(self) -> "Behaviour":
        """The policy as NumPy functions. Get a new one whenever the weights have changed."""
        std = None if self.log_std is None else np.exp(self.log_std.numpy())
        if self.is_cnn:

            def heads(inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
                outputs, values = self._heads(inputs)
                return outputs.numpy(), values.numpy()

            return Behaviour(heads, lambda inputs: heads(inputs)[1], std)
        actor = Mlp([*self.actor_trunk.dense.layers, self.policy_head]).in_numpy()
        critic = Mlp([*self.critic_trunk.dense.layers, self.value_head]).in_numpy()
        return Behaviour(lambda inputs: (actor(inputs), None), lambda inputs: critic(inputs)[:, 0], std)

    def state(self) -> dict[str, np.ndarray]:
        weights = {variable.name.removesuffix(":0"): variable.numpy() for variable in self.variables}
        moments = self.moments.state() if self.moments else {}
        return weights | {f"observations/{key}": value for key, value in moments.items()}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        for variable in self.variables:
            variable.assign(state[variable.name.removesuffix(":0")])
        if self.moments:
            self.moments.set_state({key: state[f"observations/{key}"] for key in self.moments.state()})


class Behaviour:
    def __init__(
        self,
        forward: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray | None]],
        values: Forward,
        std: np.ndarray | None,
    ) -> None:
        self._forward, self.values, self._std = forward, values, std

    def act(
        self, inputs: np.ndarray, rng: np.random.Generator | None, mask: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Sampled actions, or with no `rng` the likeliest; and the values, where they come at no cost."""
        outputs, values = self._forward(inputs)
        if self._std is not None:
            noise = 0 if rng is None else rng.standard_normal(outputs.shape, np.float32)
            return outputs + self._std * noise, values
        scores = outputs if rng is None else outputs + rng.gumbel(size=outputs.shape)
        return np.argmax(scores if mask is None else np.where(mask, scores, -np.inf), axis=-1), values
