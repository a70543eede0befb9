"""The layers that policies are built from."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from acktr.nets.weights import Role, Weights

Activations = dict[str, tf.Tensor]  # by layer
_LEAST_SQUARE = 0.01  # added to a layer's mean square, so that inputs near zero are not blown up


class Ops(NamedTuple):
    """Dense and recurrent layers also run in NumPy, as a TensorFlow call costs as much as a vector step."""

    read: Callable[[tf.Variable], Any]
    matmul: Callable[[Any, Any], Any]
    concat: Callable[[Sequence[Any], int], Any]
    exp: Callable[[Any], Any]
    clip: Callable[[Any, float, float], Any]
    softmax: Callable[[Any], Any]
    activations: Mapping[str, Callable[[Any], Any]]


def _normalized_relu(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu(x) * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + _LEAST_SQUARE)


def _numpy_normalized_relu(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0) / np.sqrt(np.einsum("ij,ij->i", x, x)[:, None] / x.shape[1] + _LEAST_SQUARE)


def _numpy_softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


TENSORFLOW = Ops(
    lambda variable: variable,
    operator.matmul,
    tf.concat,
    tf.exp,
    tf.clip_by_value,
    tf.nn.softmax,
    {
        "linear": lambda x: x,
        "tanh": tf.tanh,
        "relu": tf.nn.relu,
        "elu": tf.nn.elu,
        "normalized_relu": _normalized_relu,
    },
)
_NUMPY_ACTIVATIONS: Mapping[str, Callable[[Any], Any]] = {
    "linear": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.maximum(x, np.expm1(np.minimum(x, 0))),
    "normalized_relu": _numpy_normalized_relu,
}


def numpy_ops(read: Callable[[tf.Variable], np.ndarray]) -> Ops:
    matmul = np.ndarray.dot  # `@` takes longer to call
    return Ops(read, matmul, np.concatenate, np.exp, np.clip, _numpy_softmax, _NUMPY_ACTIVATIONS)


class Affine:
    """A dense layer, or with a kernel of rank 4 a convolution. Its bias starts at zero.

    `activation` is the dense layer's.
    """

    def __init__(
        self,
        weights: Weights,
        name: str,
        shape: Sequence[int],
        activation: str = "linear",
        gain: float | None = None,
        role: Role = Role.OTHER,
    ) -> None:
        self.name, self.kernel = name, weights.kernel(f"{name}/kernel", shape, gain, role)
        self.bias = weights.add(f"{name}/bias", shape[-1:], lambda: np.zeros(shape[-1]), role)
        self._activation = activation

    def dense(self, ops: Ops) -> Callable[[Any], Any]:
        """In NumPy, the function at the present weights."""
        kernel, bias, matmul = ops.read(self.kernel), ops.read(self.bias), ops.matmul
        activation = ops.activations[self._activation]
        return lambda x: activation(matmul(x, kernel) + bias)

    def convolve(self, x: tf.Tensor, stride: int = 1, padding: str = "VALID") -> tf.Tensor:
        return tf.nn.bias_add(tf.nn.conv2d(x, self.kernel, stride, padding), self.bias)

    def rectify(self, x: tf.Tensor, stride: int, leak: float) -> tf.Tensor:
        """`convolve`, and a ReLU with that slope below zero."""
        y = self.convolve(x, stride)
        return tf.nn.leaky_relu(y, leak) if leak else tf.nn.relu(y)
