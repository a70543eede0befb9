"""The mathematics of K-FAC, which imports no framework. The names here serve to write blocks and tag layers.

Read it in this order:

    layers      the inputs a and the back-propagated vectors g of a layer
    factors     A = E[a aᵀ] and G = E[g gᵀ], and their eigendecompositions
    blocks      a layer's Fisher matrix as A ⊗ G, and its damped inverse
    fisher      the blocks of all layers as one matrix F
    descent     the step F⁻¹∇, in a trust region

`capture` reads the layers, and their a and g, from a TensorFlow graph.
"""

from typing import TYPE_CHECKING, Any

from acktr.curvature.blocks import Block, BlockOptions, FactoredBlock
from acktr.curvature.layers import Activity, Layer, Rows

if TYPE_CHECKING:
    from acktr.curvature.capture.tags import tag_conv2d, tag_dense, tag_scale_shift

__all__ = [
    "Activity",
    "Block",
    "BlockOptions",
    "FactoredBlock",
    "Layer",
    "Rows",
    "tag_conv2d",
    "tag_dense",
    "tag_scale_shift",
]


def __getattr__(name: str) -> Any:
    """The tags load TensorFlow, so they are imported on first use."""
    if name not in __all__:
        raise AttributeError(f"module 'acktr.curvature' has no attribute {name!r}")
    from acktr.curvature.capture import tags

    return getattr(tags, name)
