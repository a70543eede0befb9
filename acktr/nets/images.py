"""Images as convolutions see them: in one layout, as floats, and perhaps without their background."""

import numpy as np
import tensorflow as tf

from acktr.common.normalizers import RunningMoments
from acktr.common.observations import Part

_SPREAD = 0.25  # the root mean square of centred pixels. What moves is sparse, and so far brighter.
_LEAST_DEVIATION = 0.01  # of white, for a scene that has hardly changed yet


class Brightness:
    """Pixel values → a network's inputs, from 0 to 1."""

    def __init__(self, part: Part) -> None:
        self.part = part

    def __call__(self, values: tf.Tensor, cell: int = 1) -> tf.Tensor:
        """`values` are images that went through `cells`."""
        values = tf.cast(values, tf.float32)
        return (values - self.part.black if self.part.black else values) * (1 / self.part.white)


class Centred(Brightness):
    """Each pixel less its running mean, with one scale for all.

    A still background would dominate every input factor, and a step against it can switch off all ReLUs.
    """

    def __init__(self, part: Part, moments: RunningMoments) -> None:
        super().__init__(part)
        self._moments = moments
        self.variables = [tf.Variable(value, trainable=False) for value in self._mean_and_scale()]

    def __call__(self, values: tf.Tensor, cell: int = 1) -> tf.Tensor:
        mean, scale = map(tf.convert_to_tensor, self.variables)
        return (tf.cast(values, tf.float32) - cells(mean, self.part, cell)) * scale

    def refresh(self) -> None:
        """Call it when the moments have changed."""
        for variable, value in zip(self.variables, self._mean_and_scale(), strict=True):
            variable.assign(value)

    def _mean_and_scale(self) -> tuple[np.ndarray, np.float32]:
        moments, white = self._moments, self.part.white
        deviation = max(np.sqrt(moments.variance.mean()), _LEAST_DEVIATION * white)
        scale = _SPREAD / deviation if moments.count else 1 / white
        mean = moments.mean if moments.count else moments.mean + self.part.black
        return mean.astype(np.float32), np.float32(scale)


def cells(images: tf.Tensor, part: Part, cell: int = 1) -> tf.Tensor:
    """Any layout → [B, rows, columns, channels], where a row is `cell` pixels high and wide."""
    before, height, width, after = part.picture
    rows, columns, run = height // cell, width // cell, cell * after
    cropped = tf.reshape(images, [-1, before, height, width * after])[:, :, : rows * cell, : columns * run]
    runs = tf.reshape(cropped, [-1, before, rows, cell, columns, run])
    if run == 4 and images.dtype == tf.uint8:  # four bytes move as one word, in a third of the time
        moved = tf.bitcast(tf.transpose(tf.bitcast(runs, tf.int32), [0, 2, 4, 1, 3]), tf.uint8)
    else:
        moved = tf.transpose(runs, [0, 2, 4, 1, 3, 5])
    return tf.reshape(moved, [-1, rows, columns, before * cell * run])
