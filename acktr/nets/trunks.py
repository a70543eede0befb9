"""A trunk turns a policy's inputs into the features that its heads read."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from acktr.common.observations import Part
from acktr.config.settings import Settings
from acktr.nets.cells import Cell
from acktr.nets.convolutions import image_encoder
from acktr.nets.images import Brightness, Centred
from acktr.nets.keras_trunk import KerasTrunk, TrunkFunction
from acktr.nets.layers import TENSORFLOW, Activations, Affine, Ops
from acktr.nets.weights import Owner, Weights

Inputs = Sequence[Any]


class History(NamedTuple):
    """What a recurrent policy needs besides its inputs, which then are sequences: [B, T, ...]."""

    state: Any  # before the first step
    starts: Any  # [B, T]: the step begins an episode

    def columns(self, which: slice) -> "History":
        """With one trunk's part of the state."""
        return History(self.state[:, which], self.starts)


class Trunk:
    """Inputs → features: the user's Keras layers or any convolutions, then dense layers, then any cell."""

    def __init__(
        self,
        weights: Weights,
        parts: Sequence[Part],
        settings: Settings,
        function: TrunkFunction | None,
        centred: Mapping[str, Centred],
        owner: Owner,
        context_size: int = 0,
        name: str = "",
    ) -> None:
        """`name` begins those of its dense layers, if the owner has another trunk."""
        weights, name = weights.of(owner), name or owner
        self._keras = KerasTrunk(weights, owner, parts, function) if function else None
        images = sum(bool(part.white) for part in parts)
        self.encoders = {
            index: image_encoder(
                weights, f"{owner}/{part.name}", centred.get(part.name) or Brightness(part), settings, images
            )
            for index, part in enumerate(parts)
            if part.white and settings.network != "mlp" and not function
        }
        sizes = [self.encoders[i].size if i in self.encoders else part.size for i, part in enumerate(parts)]
        hidden, activation = settings.hidden_sizes, settings.activation
        if owner is Owner.CRITIC:
            hidden, activation = settings.critic_hidden_sizes, settings.critic_activation
        widths = [self._keras.size if self._keras else sum(sizes) + context_size, *hidden]
        shapes = enumerate(itertools.pairwise(widths))
        self.layers = [Affine(weights, f"{name}/dense{i}", shape, activation) for i, shape in shapes]
        self.size, self.state_size, self.cell = widths[-1], 0, None
        if settings.recurrent != "none":
            self.cell = Cell(weights, owner, settings.recurrent, self.size, settings.recurrent_size)
            self.size, self.state_size = self.cell.size, self.cell.state_size

    def stepper(self, ops: Ops) -> Callable[[Inputs, Any, Activations], tuple[Any, Any]]:
        """(inputs, state, activations to add to) → (features, the next state)."""
        encode, advance = self._encoder(ops), self.cell.stepper(ops) if self.cell else None

        def step(inputs: Inputs, state: Any, activations: Activations) -> tuple[Any, Any]:
            if advance is None:
                return encode(inputs, activations), state
            state = advance(encode(inputs, activations), state)
            return state[:, : self.size], state

        return step

    def features(self, inputs: Inputs, history: History | None, activations: Activations) -> tf.Tensor:
        if not (self.cell and history):
            return self._encoder(TENSORFLOW)(inputs, activations)
        rows = self._encoder(TENSORFLOW)([tf.reshape(x, [-1, *x.shape[2:]]) for x in inputs], {})
        return self.cell.unroll(tf.reshape(rows, [-1, history.starts.shape[1], rows.shape[-1]]), *history)

    def _encoder(self, ops: Ops) -> Callable[[Inputs, Activations], Any]:
        layers, encoders = [layer.dense(ops) for layer in self.layers], self.encoders

        def encode(inputs: Inputs, activations: Activations) -> Any:
            if self._keras:
                inputs = [self._keras(inputs)]
            elif encoders:
                inputs = [encoders[i](x, activations) if i in encoders else x for i, x in enumerate(inputs)]
            x = inputs[0] if len(inputs) == 1 else ops.concat(inputs, 1)
            for layer in layers:
                x = layer(x)
            return x

        return encode
