"""Chooses and builds the block for each layer."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from acktr import arrays
from acktr.arrays import Tensor, Variable
from acktr.curvature import blocks, series
from acktr.curvature.blocks import Block, BlockOptions
from acktr.curvature.layers import KINDS, Layer
from acktr.errors import InputError, require_range

BLOCKS: Mapping[str, type[Block]] = {
    "kronecker": blocks.Kronecker,
    "inverted_kronecker": blocks.InvertedKronecker,
    "corrected_kronecker": blocks.CorrectedKronecker,
    "reduced_kronecker": blocks.ReducedKronecker,
    "channel_factored": blocks.ChannelFactored,
    "embedding": blocks.Embedding,
    "tied_embedding": blocks.TiedEmbedding,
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
    "tied_embedding": "tied_embedding",
    "bias": "full",
    "scale_shift": "diagonal",
    "opaque": "naive_diagonal",
}

DEFAULT_MAX_FACTOR_SIZE = 4096

BlockChoice = str | type[Block]


@dataclass(frozen=True)
class BlockChooser:
    """The user's choices of block. A variable is known by its position, and its own choice comes first."""

    options: BlockOptions
    by_variable: Mapping[int, BlockChoice]
    by_kind: Mapping[str, BlockChoice]
    weight_decay: Mapping[int, float]
    join_biases: bool
    relative_damping: Mapping[str, float] = field(default_factory=dict)  # by the kind of layer
    units: Mapping[int, Variable | float] = field(default_factory=dict)  # as in `Parameters`

    def __post_init__(self) -> None:
        require_range("max_factor_size", self.options.max_factor_size, 1)
        for weight_decay in self.weight_decay.values():
            require_range("weight_decay", weight_decay, 0)
        for choice in (*self.by_variable.values(), *self.by_kind.values()):
            _look_up(choice)
        for share in self.relative_damping.values():
            require_range("relative_damping", share, 0)
        for kind in {*self.by_kind, *self.relative_damping} - set(KINDS):
            raise InputError(f"Unknown kind of layer {kind!r}. Choose from: {', '.join(KINDS)}.")

    def block(self, layer: Layer) -> Block:
        """A new block for the layer. The curvature of its weight decay adds to its damping."""
        variable = layer.pieces[0].variable
        block = self._block_class(variable, layer.kind)
        if not _suits(block, layer.kind):
            suitable = [name for name, other in BLOCKS.items() if _suits(other, layer.kind)]
            raise InputError(
                f"{layer.name}: a {block_name(block)} block does not suit this {layer.kind} layer. "
                f"Choose from: {', '.join(suitable)}."
            )
        if issubclass(block, series.Series) and max(layer.shape) > self.options.max_factor_size:
            block = blocks.Kronecker  # which can keep a diagonal, and says so
        share = self.relative_damping.get(layer.kind, 0.0)
        return block(
            layer, replace(self.options, damping=lambda: self._damping(variable), relative_damping=share)
        )

    def _damping(self, variable: int) -> Tensor:
        damping = self.options.damping()
        if variable in self.units:
            damping = damping / arrays.of(damping).cast(self.units[variable], damping.dtype) ** 2
        return damping + self.weight_decay.get(variable, 0.0)

    def needs_structure(self, variable: int, kind: str) -> bool:
        """Whether the variable's block wants rows, or only the batch's summed gradient."""
        return self._block_class(variable, kind).needs_structure

    def joins(self, weight: int, kind: str, shift: int) -> bool:
        """Whether a kernel or a scale shares its block with the shift that follows it."""
        block = self._block_class(weight, kind)
        agreed = _look_up(self.by_variable.get(shift, block)) is block
        return agreed and block.joins and (self.join_biases or kind == "scale_shift")

    def _block_class(self, variable: int, kind: str) -> type[Block]:
        return _look_up(self.by_variable.get(variable) or self.by_kind.get(kind) or _DEFAULTS[kind])


def block_name(block: type[Block]) -> str:
    return next((name for name, known in BLOCKS.items() if known is block), block.__name__)


def _suits(block: type[Block], kind: str) -> bool:
    return kind in block.kinds or not block.needs_structure


def _look_up(choice: BlockChoice) -> type[Block]:
    if isinstance(choice, type) and issubclass(choice, Block):
        return choice
    if choice not in BLOCKS:
        raise InputError(
            f"Unknown block {choice!r}. Pass a subclass of Block or one of: {', '.join(BLOCKS)}."
        )
    return BLOCKS[choice]
