"""Finds out what a batch did at each layer, from the predictions of its forward pass."""

import math
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from acktr.curvature.layers import Activity, Layer, Rows, Use
from acktr.errors import InputError
from acktr.torch import hooks, readers, replays
from acktr.torch.passes import BackwardPass, PassPlan
from acktr.torch.readers import Reader, Tap, stacked
from acktr.torch.structure import Findings, Structure, free_scale_site

_READERS: Mapping[type[Reader], Sequence[type[nn.Module]]] = {
    readers.LinearReader: [nn.Linear],
    readers.ConvolutionReader: [nn.Conv1d, nn.Conv2d, nn.Conv3d],
    readers.EmbeddingReader: [nn.Embedding],
    readers.LayerNormReader: [nn.LayerNorm, nn.RMSNorm],
    readers.ChannelNormReader: [nn.BatchNorm1d, nn.InstanceNorm1d, nn.GroupNorm],  # and those for 2 or 3 axes
    replays.AttentionReader: [nn.MultiheadAttention],
    replays.CellReader: [nn.RNNCell, nn.LSTMCell, nn.GRUCell],
    replays.SequenceReader: [nn.RNN, nn.LSTM, nn.GRU],
}
# A subclass that keeps its parent's `forward` computes what its parent does.
_BY_FORWARD = {kind.forward: reader for reader, kinds in _READERS.items() for kind in kinds}
_OLDER_PASS = (
    "These predictions are of an older forward pass. "
    "Call update_statistics right after the pass that made them, before backward and step."
)


class Collected(NamedTuple):
    activities: dict[Layer, Activity]  # of the layers that the predictions depend on
    inexact: set[Layer]  # whose rows need not reproduce the gradient


class Collector:
    """Its hooks stay on the model until it is dropped."""

    def __init__(self, model: nn.Module) -> None:
        self._readers = {module: reader for module in model.modules() if (reader := _reader_for(module))}
        self.sites = [site for reader in self._readers.values() for site in reader.sites()]
        self._read = {view.parameter for site in self.sites for view in (site.weight, site.bias) if view}
        for module in self._readers:
            # First, so that it sees the module's own output and not what another hook makes of that.
            handle = module.register_forward_hook(hooks.note_call, prepend=True, with_kwargs=True)
            weakref.finalize(self, handle.remove)

    def release(self) -> None:
        hooks.release(self._readers)

    def reach(self, estimate: PassPlan) -> hooks.Reach:
        reach = hooks.reach_of((t for each in estimate.passes for t in each.tensors), self._readers)
        if not hooks.are_current(reach.calls):
            raise InputError(_OLDER_PASS)
        uses_modules = any(id(leaf) in self._read for leaf in reach.leaves)
        if uses_modules and not any(map(hooks.was_called, self._readers)):
            raise InputError(
                "K-FAC has seen no forward pass. Make the optimizer before the pass, "
                "and call the model's modules themselves, as in layer(x) and not layer.forward(x)."
            )
        return reach

    def findings(
        self, known: Findings, parameters: Sequence[nn.Parameter], reach: hooks.Reach, estimate: PassPlan
    ) -> Findings:
        """What was `known`, with what this batch adds."""
        trained = {position for position, parameter in enumerate(parameters) if parameter.requires_grad}
        used_outside = set(map(id, reach.leaves))
        outside = {position for position in trained if id(parameters[position]) in used_outside}
        if not (outside or reach.calls):
            raise InputError(
                "These predictions do not depend on the model's parameters. "
                "Compute them with gradients: not under torch.no_grad(), and without detach()."
            )
        new = outside - known.loose - known.free_scales
        free = {
            p for p in new if id(parameters[p]) not in self._read and _is_free_scale(parameters[p], estimate)
        }
        return Findings(known.trained | trained, known.loose | (new - free), known.free_scales | free)

    def collect(
        self,
        structure: Structure,
        reach: hooks.Reach,
        estimate: PassPlan,
        dtype: torch.dtype,
        subsample: int | None,
    ) -> Collected:
        """Runs the backward passes."""
        parameters, free_scales = structure.parameters, structure.free_scales
        edges = [(call, place, edge) for call, own in reach.calls.items() for place, edge in own.items()]
        opaque = {p: layer for p, layer in structure.opaque.items() if parameters[p].requires_grad}
        scales = estimate.scales if free_scales else []
        targets = [*(edge for *_, edge in edges), *scales, *(parameters[p] for p in opaque)]
        found = iter(_gradients_at(targets, estimate.passes, dtype))

        by_call: dict[hooks.Call, dict[int, Tensor]] = defaultdict(dict)
        for call, place, _ in edges:
            if (gradients := next(found)) is not None:
                by_call[call][place] = gradients
        taps = [
            tap
            for call in sorted(by_call, key=lambda call: call.number)  # a series block needs them in order
            for tap in self._readers[call.module].taps(call, by_call[call], estimate.batch_size)
        ]
        for scale in scales:
            gradients = next(found)
            taps += (tap for p in free_scales if (tap := _free_scale_tap(p, scale, gradients)))

        uses: dict[Layer, list[Rows]] = defaultdict(list)
        inexact, chosen = set(), _Subsample(subsample)
        for tap in taps:
            for rows in structure.rows(chosen.of(tap)) if structure.knows(tap.site) else ():
                uses[rows.layer].append(rows)
                if not tap.is_exact:
                    inexact.add(rows.layer)
        for layer, gradients in zip(opaque.values(), found, strict=True):
            if gradients is not None:  # with no structure to go by, the batch's gradient is a single row
                row = gradients.reshape(len(gradients), 1, 1, -1)
                uses[layer].append(Rows(layer, Use("opaque", layer.pieces[0]), row, None))
        examples = torch.scalar_tensor(estimate.examples, dtype=dtype, device=parameters[0].device)
        return Collected(
            {k: Activity(own, examples, estimate.batch_size) for k, own in uses.items()}, inexact
        )

    def check(self, structure: Structure, estimate: PassPlan, dtype: torch.dtype) -> bool:
        """Raises unless, in the first pass, each layer's Σ a gᵀ is the gradient of its parameters.

        Returns whether all was finite, as it must be to prove anything.
        """
        activities, inexact = self.collect(structure, self.reach(estimate), estimate, dtype, subsample=None)
        trained = [parameter for parameter in structure.parameters if parameter.requires_grad]
        found = dict(zip(trained, _gradients_at(trained, estimate.passes[:1], dtype), strict=True))
        truth = structure.viewed([g if (g := found.get(p)) is None else g[0] for p in structure.parameters])
        is_conclusive = True
        for layer, activity in activities.items():
            is_frozen = any(truth[piece.variable] is None for piece in layer.pieces)
            if is_frozen or layer in inexact or activity.uses[0].use.kind == "opaque":
                continue
            # The user's pass may have been in half precision, or in a GPU's TF32.
            is_wrong, is_finite = activity.misses(layer.stack(truth), has_half_precision=True)
            if is_wrong:
                raise InputError(
                    f"{layer.name}: the inputs and outputs of this {layer.kind} layer do not reproduce its "
                    "gradient. If a hook changes that, choose naive_diagonal for it in blocks=."
                )
            is_conclusive &= bool(is_finite)
        return is_conclusive


def _reader_for(module: nn.Module) -> Reader | None:
    """There is none where a weight is computed, as under `weight_norm`, or where it is rescaled."""
    reader = _BY_FORWARD.get(type(module).forward)
    own = {id(parameter) for parameter in module.parameters()}
    if reader is None or not own or "forward" in vars(module) or getattr(module, "scale_grad_by_freq", False):
        return None
    views = (view for site in reader(module).sites() for view in (site.weight, site.bias) if view)
    return reader(module) if all(view.parameter in own for view in views) else None


def _gradients_at(targets: Sequence[Any], passes: Sequence[BackwardPass], dtype: torch.dtype) -> list[Any]:
    """For each target, [P, *its shape] or None. The graph stays whole for the user's own backward pass."""
    if not targets:
        return []
    try:
        by_pass = [
            torch.autograd.grad(each.tensors, targets, each.vectors, retain_graph=True, allow_unused=True)
            for each in passes
        ]
    except RuntimeError as error:
        if "backward through the graph a second time" in str(error):
            raise InputError("Call update_statistics before backward, which frees the graph.") from None
        raise
    return [stacked(own, dtype) for own in zip(*by_pass, strict=True)]


def _free_scale_tap(parameter: Tensor, scale: Tensor, gradients: Tensor | None) -> Tap | None:
    """If σ[n, j] = f(θ[j]) in every row n, that row's gradient is f′(θ[j]) times the one at σ[n, j]."""
    if gradients is None or not parameter.requires_grad or scale.numel() % parameter.numel():
        return None
    [slopes] = torch.autograd.grad(
        scale, parameter, torch.ones_like(scale), retain_graph=True, allow_unused=True
    )
    if slopes is None:
        return None
    examples = len(scale) if scale.numel() > parameter.numel() else 1
    if scale.numel() // examples % parameter.numel():
        return None
    rows = gradients.reshape(len(gradients), examples, -1, parameter.numel())
    return Tap(
        free_scale_site(parameter), None, rows * (slopes.flatten() * (parameter.numel() / scale.numel()))
    )


def _is_free_scale(parameter: Tensor, estimate: PassPlan) -> bool:
    """It is if those rows add up to its gradient, for random vectors at the predictions."""
    tensors = [*{id(t): t for each in estimate.passes for t in each.tensors}.values()]
    trial = BackwardPass(tensors, [torch.randn_like(tensor) for tensor in tensors])
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    truth, *at_scales = _gradients_at([parameter, *estimate.scales], [trial], dtype)
    taps = (_free_scale_tap(parameter, *pair) for pair in zip(estimate.scales, at_scales, strict=True))
    rows = [tap.gradients.flatten(0, 2) for tap in taps if tap]
    if not rows or truth is None:
        return False
    stacked_rows = torch.cat(rows)
    precision = 0.05 if any(scale.itemsize < 4 for scale in estimate.scales) else 1e-3
    return not (stacked_rows.sum(0) - truth.flatten()).norm() > precision * stacked_rows.norm()


class _Subsample:
    """Takes the same random examples from every use. Their g grows so that Σ g gᵀ keeps its expectation."""

    def __init__(self, size: int | None) -> None:
        self._size = size
        self._chosen: dict[int, Tensor] = {}  # by the number of examples

    def of(self, tap: Tap) -> Tap:
        examples = tap.gradients.shape[1]
        if self._size is None or examples <= self._size:
            return tap
        if examples not in self._chosen:
            self._chosen[examples] = torch.randperm(examples, device=tap.gradients.device)[: self._size]
        chosen = self._chosen[examples]
        return tap._replace(
            inputs=None if tap.inputs is None else tap.inputs[chosen],
            gradients=tap.gradients[:, chosen] * math.sqrt(examples / self._size),
            weights=None if tap.weights is None else tap.weights[chosen],
        )
