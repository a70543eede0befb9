"""Curvature for `KfacOptimizer`. The names here serve to tag layers and to write blocks."""

from acktr.curvature.blocks import Block, BlockOptions, FactoredBlock
from acktr.curvature.capture.tags import tag_conv2d, tag_dense, tag_scale_shift
from acktr.curvature.layers import Activity, Layer, Rows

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
