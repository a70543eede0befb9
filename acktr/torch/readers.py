"""Reads a layer's inputs a and back-propagated vectors g from a call of its module.

Shapes are those of `curvature/layers.py`: P passes, B examples and T rows for each example.
"""

import abc
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from acktr.torch.hooks import Call

Gradients = Mapping[int, Tensor]  # at a call's outputs, by position: each is [P, *its shape]


class View(NamedTuple):
    """A parameter, or one of its equal parts, as the maths sees it. It shares the parameter's memory."""

    parameter: int  # its id
    groups: int = 0  # of a kernel, which goes from [groups · out, in, *window] to [groups, *window, in, out]
    part: int = 0
    parts: int = 1

    def of(self, tensor: Tensor) -> Tensor:
        """That view of the parameter, or of any tensor in its shape."""
        if self.parts > 1:
            tensor = tensor.chunk(self.parts)[self.part]
        if not self.groups:
            return tensor
        if self.groups == 1 and tensor.ndim == 2:
            return tensor.t()
        grouped = tensor.unflatten(0, (self.groups, -1))
        return grouped.permute(0, *range(3, grouped.ndim), 2, 1)


class ModuleSite(NamedTuple):
    """A place in a module at which a weight is applied, and then a bias is added."""

    kind: str  # as of a `Use`
    weight: View | None
    bias: View | None
    window: int = 1  # the size of a convolution's


class Tap(NamedTuple):
    """What one call did at a site."""

    site: ModuleSite
    inputs: Tensor | None  # [B, ...]
    gradients: Tensor  # g: [P, B, T, *groups, out]
    input_rows: Callable[[Tensor], Tensor] = lambda rows: rows  # makes the inputs [B, T, *groups, in]
    weights: Tensor | None = None  # [B, T]: 0 for padding
    is_exact: bool = True  # whether Σ a gᵀ must be the very gradient


def dense_site(weight: Tensor, bias: Tensor | None, part: int = 0, parts: int = 1) -> ModuleSite:
    return ModuleSite("dense", View(id(weight), 1, part, parts), view_of(bias, part, parts))


def view_of(parameter: Tensor | None, part: int = 0, parts: int = 1) -> View | None:
    return None if parameter is None else View(id(parameter), 0, part, parts)


class Reader(abc.ABC):
    """Knows one kind of module."""

    def __init__(self, module: Any) -> None:
        self.module = module

    @abc.abstractmethod
    def sites(self) -> list[ModuleSite]: ...

    @abc.abstractmethod
    def taps(self, call: Call, gradients: Gradients, batch_size: int) -> list[Tap]: ...


class _OneSite(Reader):
    """A module of one input and one output."""

    @functools.cached_property
    def site(self) -> ModuleSite:
        return self.sites()[0]

    def taps(self, call: Call, gradients: Gradients, batch_size: int) -> list[Tap]:
        args, kwargs = call.args_and_kwargs()
        return [self._tap(call, [*args, *kwargs.values()][0], gradients[0], batch_size)]

    @abc.abstractmethod
    def _tap(self, call: Call, x: Tensor, g: Tensor, batch_size: int) -> Tap: ...


class LinearReader(_OneSite):
    def sites(self) -> list[ModuleSite]:
        return [dense_site(self.module.weight, self.module.bias)]

    def _tap(self, call: Call, x: Tensor, g: Tensor, batch_size: int) -> Tap:
        return Tap(self.site, *_as_rows(x, g, x.shape[:-1], batch_size))


class EmbeddingReader(_OneSite):
    def sites(self) -> list[ModuleSite]:
        return [ModuleSite("embedding", view_of(self.module.weight), None)]

    def _tap(self, call: Call, x: Tensor, g: Tensor, batch_size: int) -> Tap:
        ids, g = _as_rows(x, g, x.shape, batch_size)
        ids = ids[..., 0]
        if self.module.padding_idx is None:
            return Tap(self.site, ids, g)
        weights = (ids != self.module.padding_idx).to(g.dtype)  # that row never gets a gradient
        return Tap(self.site, ids, g * weights[..., None], weights=weights)


class ConvolutionReader(_OneSite):
    """For one, two or three dimensions. A row is a patch, in the order [*window, channels]."""

    def sites(self) -> list[ModuleSite]:
        module = self.module
        kind = "depthwise" if 1 < module.groups == module.in_channels else "conv"
        kernel = View(id(module.weight), module.groups)
        return [ModuleSite(kind, kernel, view_of(module.bias), math.prod(module.kernel_size))]

    def _tap(self, call: Call, x: Tensor, g: Tensor, batch_size: int) -> Tap:
        if x.ndim == len(self.module.kernel_size) + 1:  # it was not batched
            x, g = x[None], g[:, None]
        g = g.flatten(3).transpose(2, 3)  # [P, B, T, groups · out]
        groups = self.module.groups
        return Tap(self.site, x, g.unflatten(3, (groups, -1)) if groups > 1 else g, self._patches)

    def _patches(self, x: Tensor) -> Tensor:
        """[B, channels, *places] → [B, T, *groups, in]."""
        module, rank = self.module, len(self.module.kernel_size)
        if any(padding := module._reversed_padding_repeated_twice):
            x = functional.pad(
                x, padding, "constant" if module.padding_mode == "zeros" else module.padding_mode
            )
        x = x.movedim(1, -1).contiguous().unflatten(-1, (module.groups, -1))  # [B, *places, groups, channels]
        for axis, (size, stride, gap) in enumerate(
            zip(module.kernel_size, module.stride, module.dilation, strict=True), start=1
        ):
            x = x.unfold(axis, gap * (size - 1) + 1, stride)[..., ::gap]  # adds a last axis, for the window
        patches = x.movedim(rank + 2, -1).flatten(rank + 2).flatten(1, rank)
        return patches if module.groups > 1 else patches[:, :, 0]


class _NormReader(_OneSite):
    """y = x̂ · scale + shift, where a is the normalised x̂."""

    def sites(self) -> list[ModuleSite]:
        return [ModuleSite("scale", view_of(self.module.weight), view_of(getattr(self.module, "bias", None)))]


class LayerNormReader(_NormReader):
    def _tap(self, call: Call, x: Tensor, g: Tensor, batch_size: int) -> Tap:
        shape, eps = self.module.normalized_shape, self.module.eps
        normalize = functional.rms_norm if isinstance(self.module, nn.RMSNorm) else functional.layer_norm
        return Tap(self.site, *_as_rows(normalize(x, shape, eps=eps), g, x.shape[: -len(shape)], batch_size))


class ChannelNormReader(_NormReader):
    """Batch, instance and group normalisation, on [B, channels, *places]."""

    def _tap(self, call: Call, x: Tensor, g: Tensor, batch_size: int) -> Tap:
        module, x = self.module, x.to(g.dtype)
        if isinstance(module, nn.GroupNorm):
            x = functional.group_norm(x, module.num_groups, eps=module.eps)
        else:
            is_instance = isinstance(module, nn.modules.instancenorm._InstanceNorm)
            if is_instance and x.ndim == module._get_no_batch_dim():
                x, g = x[None], g[:, None]
            uses_batch = call.was_training or module.running_mean is None
            mean = None if uses_batch else module.running_mean.to(x.dtype)
            variance = None if uses_batch else module.running_var.to(x.dtype)
            normalize = functional.instance_norm if is_instance else functional.batch_norm
            x = normalize(x, mean, variance, None, None, uses_batch, 0.0, module.eps)
        return Tap(self.site, x.reshape(*x.shape[:2], -1).mT, g.reshape(*g.shape[:3], -1).mT)


def _as_rows(x: Tensor, g: Tensor, leading: Sequence[int], batch_size: int) -> tuple[Tensor, Tensor]:
    """[*leading, ...] → [B, T, in], and [P, *leading, ...] → [P, B, T, out].

    The examples lie along the first axis, or in PyTorch's layout for sequences along the second.
    """
    examples = leading[0] if leading else 1
    if len(leading) > 1 and examples != batch_size == leading[1]:
        x, g, examples = x.transpose(0, 1), g.transpose(1, 2), batch_size
    rows = math.prod(leading) // max(examples, 1)
    inputs, outputs = (math.prod(shape[len(leading) :]) for shape in (x.shape, g.shape[1:]))
    return x.reshape(examples, rows, inputs), g.reshape(len(g), examples, rows, outputs)


def stacked(by_pass: Sequence[Tensor | None], dtype: torch.dtype) -> Tensor | None:
    """[P, ...], with zeros for a pass that did not get there. None if none did."""
    found = next((gradient for gradient in by_pass if gradient is not None), None)
    if found is None:
        return None
    dense = [torch.zeros_like(found) if gradient is None else gradient for gradient in by_pass]
    dense = [gradient.to_dense() if gradient.is_sparse else gradient for gradient in dense]
    return (dense[0][None] if len(dense) == 1 else torch.stack(dense)).to(dtype)
