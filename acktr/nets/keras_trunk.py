"""The user's own Keras layers, as the start of a trunk."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from acktr.common.observations import Part
from acktr.errors import InputError, describe
from acktr.nets.images import Brightness, cells
from acktr.nets.weights import Weights

TrunkFunction = Callable[[Any], Any]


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
