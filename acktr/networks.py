"""The layers that policies are built from."""

import itertools
import math
import operator
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from acktr.common.observations import Part
from acktr.config import Settings
from acktr.errors import InputError, describe
from acktr.images import Brightness, cells

_MOST_WEIGHTS = 2**27  # with their momentum and curvature, more would not fit a checkpoint
TrunkFunction = Callable[[Any], Any]
Activations = dict[str, tf.Tensor]  # by layer


class Ops(NamedTuple):
    """Dense and recurrent layers also run in NumPy, as a TensorFlow call costs as much as a vector step."""

    read: Callable[[tf.Variable], Any]
    matmul: Callable[[Any, Any], Any]
    concat: Callable[[Sequence[Any], int], Any]
    exp: Callable[[Any], Any]
    activations: Mapping[str, Callable[[Any], Any]]


TENSORFLOW = Ops(
    lambda variable: variable,
    operator.matmul,
    tf.concat,
    tf.exp,
    {"linear": lambda x: x, "tanh": tf.tanh, "relu": tf.nn.relu, "elu": tf.nn.elu},
)
_NUMPY_ACTIVATIONS: Mapping[str, Callable[[Any], Any]] = {
    "linear": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.maximum(x, np.expm1(np.minimum(x, 0))),
}


def numpy_ops(read: Callable[[tf.Variable], np.ndarray]) -> Ops:
    return Ops(read, np.ndarray.dot, np.concatenate, np.exp, _NUMPY_ACTIVATIONS)  # `@` takes longer to call


class Weights:
    """Makes a policy's variables, fresh or from stored arrays, and keeps them by name."""

    def __init__(
        self,
        rng: np.random.Generator,
        stored: Mapping[str, np.ndarray] | None = None,
        orthogonal: bool = True,
    ) -> None:
        self.rng, self._stored, self._orthogonal = rng, stored, orthogonal
        self.named: dict[str, Any] = {}
        self._size = 0

    def has(self, name: str) -> bool:
        return name in (self._stored or ())

    def value(self, name: str, shape: Sequence[int], fresh: Callable[[], Any]) -> Any:
        if self._stored is None:
            return fresh()
        array = self._stored.get(name)
        if array is None or array.shape != tuple(shape):
            found = "none" if array is None else f"shape {array.shape}"
            raise InputError(f"The network needs {name} of shape {tuple(shape)}, but the file has {found}.")
        if array.dtype.kind not in "fiub" or not np.isfinite(array).all():
            raise InputError(f"The file's {name} is not finite.")
        return array

    def add(self, name: str, shape: Sequence[int], fresh: Callable[[], Any]) -> tf.Variable:
        self.named[name] = tf.Variable(np.asarray(self.value(name, shape, fresh), np.float32), name=name)
        return self.named[name]

    def kernel(self, name: str, shape: Sequence[int], gain: float | None) -> tf.Variable:
        """Orthogonal, or Gaussian with columns of norm 1, times the gain. None is a hidden layer's."""
        self._size += math.prod(shape)
        if self._size > _MOST_WEIGHTS and self._stored is None:
            raise InputError(
                f"With {name} of shape {tuple(shape)}, the network has more than the limit of "
                f"{_MOST_WEIGHTS:,} weights. Lower hidden_sizes, or use smaller observations."
            )
        if self._orthogonal:
            return self.add(name, shape, lambda: (gain or math.sqrt(2)) * _orthogonal(shape, self.rng))
        return self.add(name, shape, lambda: (gain or 1) * _unit_columns(shape, self.rng))

    def adopt(self, name: str, variable: Any) -> None:
        if any(variable is other for other in self.named.values()):
            raise InputError(
                "The actor and the critic were given the same Keras layers. "
                "Make new ones in each call of the function, or set shared_trunk."
            )
        variable.assign(self.value(name, variable.shape, variable.numpy))
        self.named[name] = variable


class Layer:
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
    ) -> None:
        self.name, self.kernel = name, weights.kernel(f"{name}/kernel", shape, gain)
        self.bias = weights.add(f"{name}/bias", shape[-1:], lambda: np.zeros(shape[-1]))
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

    def recall(self, x: tf.Tensor, stride: int, leak: float, y: tf.Tensor) -> tf.Tensor:
        """`rectify`, whose result y is known. Only the backward pass is computed."""

        @tf.custom_gradient
        def known(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tuple[tf.Tensor, Any]:
            def backward(dy: tf.Tensor) -> list[tf.Tensor]:
                # This forward pass is pruned from the graph.
                unused = tf.nn.bias_add(tf.nn.conv2d(x, kernel, stride, "VALID"), bias)
                through = tf.raw_ops.LeakyReluGrad(gradients=dy, features=y, alpha=leak)
                return tf.gradients(unused, [x, kernel, bias], through)

            return y, backward

        return known(x, tf.convert_to_tensor(self.kernel), tf.convert_to_tensor(self.bias))


class Convolutions:
    """8×8/4, 4×4/2 and perhaps 3×3/1, with ReLUs.

    The first is computed as a 2×2/1 convolution over 4×4 cells of pixels. That is the same layer with its
    inputs in another order, and faster on a CPU.
    """

    _SHAPES = ((2, 1), (4, 2), (3, 1))  # window, stride
    _FEWEST_CELLS = 9  # what they need; a smaller image is padded

    def __init__(
        self, weights: Weights, name: str, brightness: Brightness, filters: Sequence[int], leak: float
    ) -> None:
        before, height, width, after = brightness.part.picture
        self._brightness, self._leak = brightness, leak
        self._padding = [max(self._FEWEST_CELLS - side // 4, 0) for side in (height, width)]
        sides, channels = np.array([height // 4, width // 4]) + self._padding, 16 * before * after
        self.layers = []
        for index, (count, (window, stride)) in enumerate(zip(filters, self._SHAPES, strict=False)):
            self.layers.append(Layer(weights, f"{name}/conv{index}", (window, window, channels, count)))
            sides, channels = (sides - window) // stride + 1, count
        self.shape = (*sides.tolist(), channels)

    def __call__(self, images: tf.Tensor, activations: Activations) -> tf.Tensor:
        """What is in `activations` is not computed again, and the rest is added to it."""
        key = f"{self.layers[0].name}/input"
        if key not in activations:
            activations[key] = cells(images, self._brightness.part, 4)
        x = self._brightness(activations[key], 4)
        if any(self._padding):
            x = tf.pad(x, [[0, 0], *([0, extra] for extra in self._padding), [0, 0]])
        for layer, (_, stride) in zip(self.layers, self._SHAPES, strict=False):
            known, leak = activations.get(layer.name), self._leak
            x = layer.rectify(x, stride, leak) if known is None else layer.recall(x, stride, leak, known)
            activations[layer.name] = x
        return x


class Impala:
    """The residual network of Espeholt et al. (2018): thrice a convolution, a pool and two blocks."""

    def __init__(self, weights: Weights, name: str, brightness: Brightness) -> None:
        before, height, width, after = brightness.part.picture
        self._brightness, self._stages, channels = brightness, [], before * after
        for stage, depth in enumerate((16, 32, 32)):
            shapes = enumerate((3, 3, inputs, depth) for inputs in (channels, *[depth] * 4))
            self._stages.append([Layer(weights, f"{name}/conv{stage}{i}", s, gain=1) for i, s in shapes])
            channels = depth
        self.shape = (math.ceil(height / 8), math.ceil(width / 8), channels)

    def __call__(self, images: tf.Tensor, activations: Activations) -> tf.Tensor:
        """Its activations are too large to keep."""
        x = self._brightness(cells(images, self._brightness.part))
        for entry, *rest in self._stages:
            x = tf.nn.max_pool2d(entry.convolve(x, 1, "SAME"), 3, 2, "SAME")
            for first, second in (rest[:2], rest[2:]):
                x += second.convolve(tf.nn.relu(first.convolve(tf.nn.relu(x), 1, "SAME")), 1, "SAME")
        return tf.nn.relu(x)


class ImageEncoder:
    """Convolutions, flattened. If they give more than `most` features, neighbouring places are averaged.

    Otherwise a large image would give the next layer a curvature factor that is too large to keep.
    """

    def __init__(self, convolutions: Convolutions | Impala, most: float) -> None:
        self._convolutions, (rows, columns, channels) = convolutions, convolutions.shape
        for self._window in itertools.count(1):
            self.size = math.ceil(rows / self._window) * math.ceil(columns / self._window) * channels
            if self.size <= max(most, channels):
                break

    def __call__(self, images: tf.Tensor, activations: Activations) -> tf.Tensor:
        x = self._convolutions(images, activations)
        if self._window > 1:
            x = tf.nn.avg_pool2d(x, self._window, self._window, "SAME")
        return tf.reshape(x, [-1, self.size])


def image_encoder(
    weights: Weights, name: str, brightness: Brightness, settings: Settings, images: int
) -> ImageEncoder:
    """For one of that many images, which share `max_image_features`."""
    most = (settings.max_image_features or math.inf) / images
    if settings.network == "impala_cnn":
        return ImageEncoder(Impala(weights, name, brightness), most)
    filters = {"paper_cnn": (32, 64, 32), "cnn": (32, 64, 64), "cnn_small": (8, 16)}[settings.network]
    return ImageEncoder(Convolutions(weights, name, brightness, filters, settings.conv_leak), most)


class KerasTrunk:
    """The user's function, from Keras inputs to features. Nested observations come as a dict by path."""

    def __init__(self, weights: Weights, name: str, parts: Sequence[Part], function: TrunkFunction) -> None:
        import keras

        self._parts, self._shapes = parts, [_keras_shape(part) for part in parts]
        inputs = [keras.Input(shape) for shape in self._shapes]
        named = {"/".join(map(str, part.path)): x for part, x in zip(parts, inputs, strict=True)}
        argument = named if parts[0].path else inputs[0]
        outside = random.getstate()
        random.seed(int(weights.rng.integers(2**63)))  # Keras seeds its initialisers from it
        try:
            features = function(argument)
            features = features(argument) if isinstance(features, keras.Layer) else features
            if not isinstance(features, keras.KerasTensor):
                raise TypeError(f"it returned {type(features).__name__}, not a Keras tensor or layer")
            # The inputs are outputs too, as Keras 3.12 refuses one that the function does not use.
            outputs = [keras.layers.Flatten(dtype="float32")(x) for x in (features, *inputs)]
            self._model = keras.Model(inputs, outputs)
        except Exception as error:
            raise InputError(f"The network function failed on {argument}: {describe(error)}") from error
        finally:
            random.setstate(outside)
        self.size = self._model.outputs[0].shape[-1]
        for index, variable in enumerate(self._model.weights):
            weights.adopt(f"{name}/keras{index}", variable)

    def __call__(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        shaped = [
            Brightness(part)(cells(x, part)) if part.white else tf.reshape(x, [-1, *shape])
            for x, part, shape in zip(inputs, self._parts, self._shapes, strict=True)
        ]
        return self._model(shaped, training=False)[0]


def _keras_shape(part: Part) -> tuple[int, ...]:
    if part.white:
        before, height, width, after = part.picture
        return height, width, before * after
    return (part.size,) if part.classes or not part.shape else part.shape


def _orthogonal(shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    fan_in, fan_out = math.prod(shape[:-1]), shape[-1]
    q, r = np.linalg.qr(rng.standard_normal((max(fan_in, fan_out), min(fan_in, fan_out))))
    q *= np.sign(np.diag(r))  # makes the distribution uniform
    return (q if fan_in >= fan_out else q.T).reshape(shape)


def _unit_columns(shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    matrix = rng.standard_normal((math.prod(shape[:-1]), shape[-1]))
    return (matrix / np.linalg.norm(matrix, axis=0)).reshape(shape)
