"""The layers that policies are built from."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from acktr.common.spaces import Observations

_ACTIVATIONS: dict[str, tuple[Callable[[Any], Any], ...]] = {  # in TensorFlow, and in NumPy
    "linear": (lambda x: x, lambda x: x),
    "tanh": (tf.tanh, np.tanh),
    "relu": (tf.nn.relu, lambda x: np.maximum(x, 0)),
}
HIDDEN_GAIN = math.sqrt(2)


class Layer(tf.Module):
    """A dense layer, or with a kernel of rank 4 a convolution. Orthogonal weights, zero biases."""

    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        activation: str,
        gain: float,
        rng: np.random.Generator,
        stride: int = 1,
    ) -> None:
        super().__init__()
        self.kernel = tf.Variable(gain * _orthogonal(shape, rng), dtype=tf.float32, name=f"{name}/kernel")
        self.bias = tf.Variable(tf.zeros(shape[-1]), name=f"{name}/bias")
        self._activation, self._stride = activation, stride

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        dense = self.kernel.shape.rank == 2
        y = x @ self.kernel if dense else tf.nn.conv2d(x, self.kernel, self._stride, "VALID")
        return _ACTIVATIONS[self._activation][0](tf.nn.bias_add(y, self.bias))


class Mlp(tf.Module):
    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.layers = list(layers)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        for layer in self.layers:
            x = layer(x)
        return x

    def in_numpy(self) -> Callable[[np.ndarray], np.ndarray]:
        """The same function at the present weights. A TensorFlow call costs as much as a vector step."""
        layers = [(ly.kernel.numpy(), ly.bias.numpy(), _ACTIVATIONS[ly._activation][1]) for ly in self.layers]

        def forward(x: np.ndarray) -> np.ndarray:
            for kernel, bias, activation in layers:
                x = activation(x @ kernel + bias)
            return x

        return forward


class Convolutions(tf.Module):
    """The ACKTR paper's image trunk: 32 8×8/4, 64 4×4/2 and 32 3×3/1, with ReLUs, flattened.

    The first is computed as a 2×2/1 convolution over 4×4 cells of pixels. That is the same layer with its
    inputs in another order, and faster on a CPU.
    """

    def __init__(self, name: str, observations: Observations, rng: np.random.Generator) -> None:
        super().__init__()
        self._channels_first = observations.channels_first
        channels, height, width = np.roll(observations.shape, 0 if self._channels_first else 1).tolist()
        self._cells = rows, columns = height // 4, width // 4
        self._channels, inputs, self.layers = channels, 16 * channels, []
        for index, (window, stride, filters) in enumerate([(2, 1, 32), (4, 2, 64), (3, 1, 32)]):
            shape = (window, window, inputs, filters)
            self.layers.append(Layer(f"{name}/conv{index}", shape, "relu", HIDDEN_GAIN, rng, stride))
            rows, columns, inputs = (rows - window) // stride + 1, (columns - window) // stride + 1, filters
        self.size = rows * columns * inputs

    def __call__(self, images: tf.Tensor) -> tf.Tensor:
        (rows, columns), channels = self._cells, self._channels
        if self._channels_first:
            cells = tf.reshape(images[:, :, : 4 * rows, : 4 * columns], [-1, channels, rows, 4, columns, 4])
            cells = tf.transpose(cells, [0, 2, 4, 1, 3, 5])
        else:
            cells = tf.reshape(images[:, : 4 * rows, : 4 * columns], [-1, rows, 4, columns, 4 * channels])
            cells = tf.transpose(cells, [0, 1, 3, 2, 4])
        x = tf.cast(tf.reshape(cells, [-1, rows, columns, 16 * channels]), tf.float32) * (1 / 255)
        for layer in self.layers:
            x = layer(x)
        return tf.reshape(x, [-1, self.size])


def _orthogonal(shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    fan_in, fan_out = math.prod(shape[:-1]), shape[-1]
    q, r = np.linalg.qr(rng.standard_normal((max(fan_in, fan_out), min(fan_in, fan_out))))
    q *= np.sign(np.diag(r))  # makes the distribution uniform
    return (q if fan_in >= fan_out else q.T).reshape(shape)
