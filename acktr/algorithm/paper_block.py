"""The curvature that the authors' 2017 code gives the log-std, in place of its Fisher block of 2."""

from collections.abc import Sequence

from acktr import arrays
from acktr.arrays import Tensor, Variable
from acktr.curvature.blocks import Block, BlockOptions
from acktr.curvature.layers import Activity, Layer
from acktr.curvature.state import State, by_path
from acktr.kfac_utils import Moment, MovingAverage


def block_for(log_std: Variable, share: float) -> type[Block]:
    """`share` is the part of the N examples that this process has."""

    class MeanGradient(Block):
        """They square the batch's mean gradient, and by σ, not log σ. Its expectation is 2 / (N σ²)."""

        needs_structure = False

        def __init__(self, layer: Layer, options: BlockOptions) -> None:
            super().__init__(layer, options)
            self.average = MovingAverage(layer.shape, options.dtype)

        def averages(self) -> Sequence[MovingAverage]:
            return [self.average]

        def state(self) -> State:
            return by_path(average=self.average.state())

        def statistics(self, activity: Activity) -> Sequence[Moment]:
            xp = arrays.of(self.options.dtype)
            return [Moment(xp.reshape(2 * xp.exp(-2 * log_std), self.layer.shape), activity.examples / share)]

        def multiply(self, matrix: Tensor, power: float) -> Tensor:
            return matrix * (self.average.value() + self.options.damping()) ** power

    return MeanGradient
