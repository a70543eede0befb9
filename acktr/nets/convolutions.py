"""The built-in networks for images."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from acktr.config.settings import Settings
from acktr.nets.images import Brightness, cells
from acktr.nets.layers import Activations, Affine
from acktr.nets.weights import Role, Weights
from acktr.runtime.loading import is_bfloat16_quick

_FILTERS = {"paper_cnn": (32, 64, 32), "cnn": (32, 64, 64), "cnn_small": (8, 16)}


class Convolutions:
    """8×8/4, 4×4/2 and perhaps 3×3/1, with ReLUs.

    The first is computed as a 2×2/1 convolution over 4×4 cells of pixels. That is the same layer with its
    inputs in another order, and faster on a CPU.
    """

    _SHAPES = ((2, 1), (4, 2), (3, 1))  # window, stride
    _FEWEST_CELLS = 9  # what they need; a smaller image is padded

    def __init__(
        self,
        weights: Weights,
        name: str,
        brightness: Brightness,
        filters: Sequence[int],
        leak: float,
        bfloat16_gradients: bool = False,
    ) -> None:
        before, height, width, after = brightness.part.picture
        self._brightness, self._leak = brightness, leak
        self._padding = [max(self._FEWEST_CELLS - side // 4, 0) for side in (height, width)]
        sides, channels = np.array([height // 4, width // 4]) + self._padding, 16 * before * after
        self.layers = []
        for index, (count, (window, stride)) in enumerate(zip(filters, self._SHAPES, strict=False)):
            shape = (window, window, channels, count)
            self.layers.append(Affine(weights, f"{name}/conv{index}", shape, role=Role.CONVOLUTION))
            sides, channels = (sides - window) // stride + 1, count
        self.shape = (*sides.tolist(), channels)
        is_halved = bfloat16_gradients and is_bfloat16_quick(self.layers[0].kernel.device)
        self._backward_dtype = tf.bfloat16 if is_halved else tf.float32

    def __call__(self, images: tf.Tensor, activations: Activations) -> tf.Tensor:
        """What is in `activations` is not computed again, and the rest is added to it."""
        key = f"{self.layers[0].name}/input"
        if key not in activations:
            activations[key] = cells(images, self._brightness.part, 4)
        x = self._brightness(activations[key], 4)
        if any(self._padding):
            x = tf.pad(x, [[0, 0], *([0, extra] for extra in self._padding), [0, 0]])
        if self.layers[-1].name in activations:
            return self._recall([x, *(activations[layer.name] for layer in self.layers)])
        for layer, (_, stride) in zip(self.layers, self._SHAPES, strict=False):
            activations[layer.name] = x = layer.rectify(x, stride, self._leak)
        return x

    def _recall(self, known: Sequence[tf.Tensor]) -> tf.Tensor:
        """The last of the input and each layer's output. Only the backward pass is computed."""

        @tf.custom_gradient
        def chain(*weights: tf.Tensor) -> tuple[tf.Tensor, Any]:
            return known[-1], lambda dy: self._backward(dy, known, kernels=weights[::2])

        return chain(*(tf.convert_to_tensor(v) for layer in self.layers for v in (layer.kernel, layer.bias)))

    def _backward(
        self, dy: tf.Tensor, known: Sequence[tf.Tensor], kernels: Sequence[tf.Tensor]
    ) -> list[tf.Tensor]:
        """The gradients of each layer's kernel and bias, from that of the last output."""
        dy, known, kernels = tf.nest.map_structure(
            lambda tensor: tf.cast(tensor, self._backward_dtype), (dy, known, kernels)
        )
        gradients: list[tf.Tensor] = []
        for index, kernel in reversed(list(enumerate(kernels))):
            x, y, (_, stride) = known[index], known[index + 1], self._SHAPES[index]
            dy = tf.raw_ops.LeakyReluGrad(gradients=dy, features=y, alpha=self._leak)
            layer = {"out_backprop": dy, "strides": [1, stride, stride, 1], "padding": "VALID"}
            of_kernel = tf.raw_ops.Conv2DBackpropFilter(input=x, filter_sizes=kernel.shape, **layer)
            gradients = [of_kernel, tf.raw_ops.BiasAddGrad(out_backprop=dy), *gradients]
            dy = tf.raw_ops.Conv2DBackpropInput(input_sizes=tf.shape(x), filter=kernel, **layer)
        return [tf.cast(gradient, tf.float32) for gradient in gradients]


class Impala:
    """The residual network of Espeholt et al. (2018): thrice a convolution, a pool and two blocks."""

    def __init__(self, weights: Weights, name: str, brightness: Brightness) -> None:
        before, height, width, after = brightness.part.picture
        self._brightness, self._stages, channels = brightness, [], before * after
        convolution = functools.partial(Affine, weights, gain=1, role=Role.CONVOLUTION)
        for stage, depth in enumerate((16, 32, 32)):
            shapes = enumerate((3, 3, inputs, depth) for inputs in (channels, *[depth] * 4))
            self._stages.append([convolution(f"{name}/conv{stage}{i}", shape) for i, shape in shapes])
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
    filters, leak = _FILTERS[settings.network], settings.conv_leak
    return ImageEncoder(
        Convolutions(weights, name, brightness, filters, leak, settings.bfloat16_gradients), most
    )
