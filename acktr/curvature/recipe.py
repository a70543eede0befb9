"""Chooses and builds the block for each layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from acktr.curvature import blocks, series
from acktr.curvature.blocks import Block, BlockOptions
from acktr.curvature.capture.discovery import Discovery, discover
from acktr.curvature.capture.tags import Tag
from acktr.curvature.capture.variables import Variables
from acktr.curvature.layers import KINDS, Layer
from acktr.curvature.queue import Period
from acktr.errors import InputError, require_range
from acktr.runtime.team import ALONE, Team

BLOCKS: Mapping[str, type[Block]] = {
    "kronecker": blocks.Kronecker,
    "reduced_kronecker": blocks.ReducedKronecker,
    "channel_factored": blocks.ChannelFactored,
    "embedding": blocks.Embedding,
    "series_symmetric": series.SeriesSymmetric,
    "series_long": series.SeriesLong,
    "full": blocks.Full,
    "diagonal": blocks.Diagonal,
    "naive_diagonal": blocks.NaiveDiagonal,
    "identity": blocks.Identity,
}
_DEFAULTS = {
    **dict.fromkeys(("dense", "conv", "depthwise"), "kronecker"),
    "embedding": "embedding",
    "bias": "full",
    "scale_shift": "diagonal",
    "opaque": "naive_diagonal",
}

DEFAULT_MAX_FACTOR_SIZE = 4096

BlockChoice = str | type[Block]


@dataclass(frozen=True)
class Recipe:
    """How to build the curvature of some variables, once their layers are known."""

    variables: Variables
    options: BlockOptions
    decay: float
    by_variable: Mapping[int, BlockChoice]
    by_kind: Mapping[str, BlockChoice]
    weight_decay: Mapping[int, float]
    join_biases: bool
    period: Period | None
    lag: int | None
    team: Team = ALONE

    def __post_init__(self) -> None:
        require_range("stats_decay", self.decay, 0, 1)
        require_range("max_factor_size", self.options.max_factor_size, 1)
        require_range("decompose_every", None if callable(self.period) else self.period, 1)
        require_range("decomposition_lag", self.lag, 0)
        for weight_decay in self.weight_decay.values():
            require_range("weight_decay", weight_decay, 0)
        for choice in (*self.by_variable.values(), *self.by_kind.values()):
            _look_up(choice)
        for kind in set(self.by_kind) - set(KINDS):
            raise InputError(f"Unknown kind of layer {kind!r}. Choose from: {', '.join(KINDS)}.")

    def discover(self, outputs: Sequence[tf.Tensor], tags: Sequence[Tag] = ()) -> Discovery:
        """The layers behind `outputs`, taken apart wherever the chosen blocks need that."""
        return discover(outputs, self.variables, tags, self._joins, self._needs_structure)

    def block(self, layer: Layer) -> Block:
        variable = layer.pieces[0].variable
        block = self._block_class(variable, layer.kind)
        if block.needs_structure and layer.kind not in block.kinds:
            suitable = [
                n for n, other in BLOCKS.items() if layer.kind in other.kinds or not other.needs_structure
            ]
            raise InputError(
                f"{layer.name}: a {block_name(block)} block does not suit this {layer.kind} layer. "
                f"Choose from: {', '.join(suitable)}."
            )
        if issubclass(block, series.Series) and max(layer.shape) > self.options.max_factor_size:
            block = blocks.Kronecker  # which can keep a diagonal, and says so
        weight_decay = self.weight_decay.get(variable, 0.0)
        return block(layer, replace(self.options, damping=lambda: self.options.damping() + weight_decay))

    def _block_class(self, variable: int, kind: str) -> type[Block]:
        return _look_up(self.by_variable.get(variable) or self.by_kind.get(kind) or _DEFAULTS[kind])

    def _needs_structure(self, variable: int, kind: str) -> bool:
        return self._block_class(variable, kind).needs_structure

    def _joins(self, weight: int, kind: str, shift: int) -> bool:
        block = self._block_class(weight, kind)
        agreed = _look_up(self.by_variable.get(shift, block)) is block
        return agreed and block.joins and (self.join_biases or kind == "scale_shift")


def block_name(block: type[Block]) -> str:
    return next((name for name, known in BLOCKS.items() if known is block), block.__name__)


def _look_up(choice: BlockChoice) -> type[Block]:
    if isinstance(choice, type) and issubclass(choice, Block):
        return choice
    if choice not in BLOCKS:
        raise InputError(
            f"Unknown block {choice!r}. Pass a subclass of Block or one of: {', '.join(BLOCKS)}."
        )
    return BLOCKS[choice]
