"""Finds the layers of a traced loss, with no registration."""

import math
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from acktr.curvature.capture.graph import RESHAPES, Paths, TracedUse
from acktr.curvature.capture.patterns import ADDITIONS, recognise
from acktr.curvature.capture.tags import Folding, Notes, Tag
from acktr.curvature.capture.variables import Variables
from acktr.curvature.choice import BlockChooser
from acktr.curvature.layers import KERNEL_KINDS, Layer, Piece, layer_kind
from acktr.errors import CurvatureWarning

_TAG_IT = "If it belongs to a layer, declare that with tag_dense, tag_conv2d or tag_scale_shift"
_REMEDIES = {
    **dict.fromkeys(("While", "StatelessWhile"), "Unroll the loop (Keras: unroll=True)"),
    "If": "Move the layer out of the tf.cond, or tag it from outside with tag_dense or tag_conv2d",
    **dict.fromkeys(
        ("PartitionedCall", "StatefulPartitionedCall"),
        "That is a concrete function, or a tf.function in a loss that needs AutoGraph or XLA. "
        "Call its Python code, or tag the layer from outside with tag_dense or tag_conv2d",
    ),
}


class Discovery(NamedTuple):
    layers: dict[Layer, list[TracedUse]]
    unseen: dict[int, str]  # why a variable is opaque, and what the user can do about it
    unreached: list[int]  # variables that no prediction depends on


def discover(
    outputs: Sequence[tf.Tensor], variables: Variables, chooser: BlockChooser, notes: Notes = ()
) -> Discovery:
    """Groups the variables into the layers that their blocks need.

    A variable is understood only if all its paths to `outputs` are.
    """
    paths = Paths(outputs, variables.values)
    pieces: dict[Piece, list[TracedUse]] = defaultdict(list)
    layers, unseen, unreached = {}, {}, []
    tags = [note for note in notes if isinstance(note, Tag)]
    for index, variable in enumerate(variables.values):
        own_tags = [t for t in tags if variables.find(t.variable) == index and t.outputs.graph is paths.graph]
        own_tags = [tag for tag in own_tags if tag.is_users] or own_tags
        uses = _uses(Piece(index, tuple(variable.shape)), paths, own_tags)
        if isinstance(uses, str):
            unseen[index], uses = uses, []
        elif not uses:
            unreached.append(index)
        for folding in (note for note in notes if isinstance(note, Folding)):
            uses = [folding.unfold(use) for use in uses]
        kind = _kind(uses)
        if uses and chooser.needs_structure(index, kind):
            for use in uses:
                pieces[use.piece].append(use)
        else:
            whole = _opaque_use(index, variable)
            layers[Layer(kind, variables.names[index], (whole.piece,))] = [whole]

    partners = _pair_up(pieces, paths, chooser)
    for piece, uses in pieces.items():
        if piece in partners.values():
            continue
        members = [piece]
        if shift := partners.get(piece):
            members.append(shift.reshape(*piece.shape[:-2], 1, piece.shape[-1]))
            if uses[0].kind == "scale":  # a joined bias shares its kernel's rows; a shift has its own
                uses = uses + pieces[shift]
        name = " + ".join(variables.names[member.variable] for member in members)
        layers[Layer(_kind(uses), name, tuple(members), uses[0].window)] = uses
    in_order = dict(sorted(layers.items(), key=lambda item: item[0].pieces[0].variable))
    return Discovery(in_order, unseen, unreached)


def warn_of_fallbacks(
    found: Discovery, unmodelled: Collection[int], variables: Variables, chooser: BlockChooser
) -> None:
    """`unmodelled` variables get a gradient by a way that the Fisher does not cover.

    A variable whose block the user chose needs no warning.
    """
    unseen = {} if "opaque" in chooser.by_kind else found.unseen
    problems = {index: f"gets a diagonal block: {reason}." for index, reason in unseen.items()}
    for index in unmodelled:
        problems[index] = (
            "has a gradient, but no returned distribution depends on it, so its curvature is only the "
            "damping. Return the distribution that it feeds from the loss function."
            if index in found.unreached
            else "feeds the std of a Gaussian, which the curvature takes as fixed. Use DiagGaussian."
        )
    for index, problem in problems.items():
        if index not in chooser.by_variable:
            warnings.warn(f"{variables.names[index]} {problem}", CurvatureWarning, stacklevel=2)


def _uses(whole: Piece, paths: Paths, tags: Sequence[Tag]) -> list[TracedUse] | str:
    """All uses of a variable, or the reason why they are not understood."""
    found = [(tag.use(whole), "its tag") for tag in tags] or [
        (recognise(site, paths), site.op.type) for site in paths.sites(whole.variable)
    ]
    for use, op in found:
        if use is None:
            return f"no layer was recognised at {op}. {_REMEDIES.get(op, _TAG_IT)}"
    uses = _tie([use for use, _ in found if use])
    pieces = {use.piece for use in uses}
    roles = {(use.piece, use.kind, use.window) for use in uses if use.kind != "readout"}
    if uses and (len(roles) > len(pieces) or not _partition(pieces, whole.size)):
        return "it is used in several different ways, or only in part. Give each role a variable of its own"
    return uses


def _tie(uses: Sequence[TracedUse]) -> list[TracedUse]:
    """A product with the transpose of an embedding's table becomes a readout of that table."""
    table = next((use.piece for use in uses if use.kind == "embedding"), None)
    transposed = table and table.transpose([1, 0])
    return [
        replace(use, kind="readout", piece=table)
        if table and (use.kind, use.piece) == ("dense", transposed)
        else use
        for use in uses
    ]


def _kind(uses: Sequence[TracedUse]) -> str:
    if any(use.kind == "readout" for use in uses):
        return "tied_embedding"
    return layer_kind(uses[0].kind) if uses else "opaque"


def _partition(pieces: Collection[Piece], size: int) -> bool:
    """Whether the pieces hold each entry of their variable exactly once."""
    if sum(piece.size for piece in pieces) != size:
        return False
    return len(pieces) == 1 or np.unique(np.concatenate([p.positions() for p in pieces])).size == size


def _opaque_use(index: int, variable: tf.Variable) -> TracedUse:
    """With no structure to go by, the whole batch's gradient counts as a single row."""
    size = math.prod(variable.shape)
    return TracedUse(
        "opaque", Piece(index, (1, size)), outputs=variable, output_rows=lambda g: tf.reshape(g, [1, 1, size])
    )


def _pair_up(pieces: dict[Piece, list[TracedUse]], paths: Paths, chooser: BlockChooser) -> dict[Piece, Piece]:
    """Gives each shift to the first kernel or scale that it follows at every use."""
    shifts = {piece: uses for piece, uses in pieces.items() if uses[0].kind == "shift"}
    partners = {}
    for piece, uses in pieces.items():
        if uses[0].kind not in (*KERNEL_KINDS, "scale"):
            continue
        reach = _same_gradient if uses[0].kind in KERNEL_KINDS else _same_normalisation
        reached = [{tensor.name for tensor in reach(use.outputs, paths)} for use in uses]
        for shift, others in shifts.items():
            follows = len(others) == len(uses) and all(
                other.outputs.name in names and _same_columns(use, other)
                for use, other, names in zip(uses, others, reached, strict=True)
            )
            if follows and chooser.joins(piece.variable, layer_kind(uses[0].kind), shift.variable):
                partners[piece] = shift
                del shifts[shift]
                break
    return partners


def _same_gradient(tensor: tf.Tensor, paths: Paths) -> Iterator[tf.Tensor]:
    """The tensor and those after it whose gradient has the same entries, in the same order."""
    yield tensor
    op = paths.sole_consumer(tensor)
    if op is not None and (
        op.type in RESHAPES or (op.type in ADDITIONS and op.outputs[0].shape == tensor.shape)
    ):
        yield from _same_gradient(op.outputs[0], paths)


def _same_normalisation(tensor: tf.Tensor, paths: Paths, depth: int = 3) -> Iterator[tf.Tensor]:
    """The tensor and the few elementwise ops after it, among which a normalisation adds its shift."""
    yield tensor
    for op, _ in paths.consumers(tensor):
        if depth and op.type in (*ADDITIONS, "Mul", "Cast"):
            yield from _same_normalisation(op.outputs[0], paths, depth - 1)


def _same_columns(weight: TracedUse, shift: TracedUse) -> bool:
    """Whether the shift has one entry per output of the weight, and adds it to that output."""
    width = weight.piece.size // weight.piece.shape[-2]
    if shift.piece.size != width:
        return False
    if weight.kind == "scale":
        return True
    return weight.columns == shift.columns
