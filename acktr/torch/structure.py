"""Groups a model's parameters into the layers that their curvature blocks need."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from acktr.curvature.choice import BlockChooser
from acktr.curvature.layers import Layer, Piece, Rows, Use, layer_kind
from acktr.torch.readers import ModuleSite, Tap, View


class Findings(NamedTuple):
    """What the batches so far have shown of the parameters, which it names by position. It only grows."""

    trained: frozenset[int] = frozenset()  # they have required a gradient
    loose: frozenset[int] = frozenset()  # they were used outside the modules that have a reader
    free_scales: frozenset[int] = frozenset()  # they are only the scale of a Normal, entry by entry


class Structure:
    """The maths knows a variable by its position in `views`. `chooser` comes by the parameters' positions."""

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        names: Sequence[str],
        groups: Sequence[int],
        sites: Sequence[ModuleSite],
        findings: Findings,
        chooser: BlockChooser,
    ) -> None:
        self.parameters, self._names, self._chooser = parameters, names, chooser
        self._positions = {id(parameters[position]): position for position in findings.trained}
        self.free_scales = [parameters[position] for position in sorted(findings.free_scales)]
        sites = [*dict.fromkeys(sites), *map(free_scale_site, self.free_scales)]
        roles: dict[int, dict[View, ModuleSite]] = defaultdict(dict)
        for site in sites:
            for view in (site.weight, site.bias):
                if view and view.parameter in self._positions:
                    roles[self._positions[view.parameter]][view] = site

        self.views: list[View] = []
        self.owners: list[int] = []  # the parameter of each view
        self.unknown: set[int] = set()  # parameters for which no layer was recognised
        self.opaque: dict[int, Layer] = {}  # those, and the ones whose chosen block needs no structure
        self._pieces: dict[View, Piece] = {}
        for position in sorted(findings.trained):
            self._add(position, {} if position in findings.loose else roles[position])

        self._layers: dict[View, Layer] = {}
        partners = self._pair_up(sites, groups)
        for view in self._pieces:
            if view not in partners.values():
                site = roles[self._positions[view.parameter]][view]
                self._add_layer(site, [view, partners[view]] if view in partners else [view])
        layers = {*self._layers.values(), *self.opaque.values()}
        self.layers = sorted(layers, key=lambda layer: layer.pieces[0].variable)

    def chooser(self) -> BlockChooser:
        """By the views' positions."""

        def by_view(values: Mapping[int, object]) -> dict[int, object]:
            return {index: values[owner] for index, owner in enumerate(self.owners) if owner in values}

        own = {name: by_view(getattr(self._chooser, name)) for name in ("by_variable", "weight_decay")}
        return dataclasses.replace(self._chooser, **own)  # type: ignore[arg-type]

    def viewed(self, by_parameter: Sequence[Tensor | None]) -> list[Tensor | None]:
        tensors = (by_parameter[owner] for owner in self.owners)
        return [t if t is None else view.of(t) for view, t in zip(self.views, tensors, strict=True)]

    def gathered(self, by_view: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The inverse of `viewed`."""
        whole: list[Tensor | None] = [None] * len(self.parameters)
        for view, owner, tensor in zip(self.views, self.owners, by_view, strict=True):
            if tensor is not None and tensor.is_sparse:
                whole[owner] = tensor
            elif tensor is not None:
                if view.part == 0:
                    whole[owner] = torch.empty_like(self.parameters[owner], requires_grad=False)
                view.of(whole[owner]).copy_(tensor)
        return whole

    def knows(self, site: ModuleSite) -> bool:
        return site.weight in self._layers or site.bias in self._layers

    def rows(self, tap: Tap) -> list[Rows]:
        """A joined bias shares its kernel's rows. Any other has its own."""
        site, rows = tap.site, []
        if layer := self._layers.get(site.weight):  # type: ignore[arg-type]
            use = Use(site.kind, layer.pieces[0], tap.inputs, tap.input_rows)
            rows.append(Rows(layer, use, tap.gradients, tap.weights))
        if (layer := self._layers.get(site.bias)) and layer.kind in ("bias", "scale_shift"):  # type: ignore[arg-type]
            rows.append(Rows(layer, Use("shift", layer.pieces[-1]), tap.gradients.flatten(3), tap.weights))
        return rows

    def _add(self, position: int, roles: Mapping[View, ModuleSite]) -> None:
        parameter = self.parameters[position].detach()
        kinds = {(_use_kind(site, view), view.groups, view.parts) for view, site in roles.items()}
        if len(kinds) != 1:  # no use that is known, or several different ones
            self.unknown.add(position)
        kind = "opaque" if position in self.unknown else layer_kind(next(iter(kinds))[0])
        if kind == "opaque" or not self._chooser.needs_structure(position, kind):
            piece = Piece(len(self.views), (1, parameter.numel()))
            self.opaque[position] = Layer(kind, self._names[position], (piece,))
            self.views.append(View(id(self.parameters[position])))
            self.owners.append(position)
            return
        for view in sorted(roles):
            shape, size = view.of(parameter).shape, view.of(parameter).numel()
            if view.groups:
                groups = [view.groups] if view.groups > 1 else []
                matrix = (*groups, size // view.groups // shape[-1], shape[-1])
            else:
                matrix = tuple(shape) if kind == "embedding" else (1, size)
            self._pieces[view] = Piece(len(self.views), matrix)
            self.views.append(view)
            self.owners.append(position)

    def _pair_up(self, sites: Sequence[ModuleSite], groups: Sequence[int]) -> dict[View, View]:
        """A weight takes its bias along if neither is ever used without the other.

        Those of different parameter groups stay apart, so that each can have its own learning rate.
        """
        partners = {}
        for site in sites:
            weight, bias = site.weight, site.bias
            if weight and bias and weight in self._pieces and bias in self._pieces:
                own, other = self._positions[weight.parameter], self._positions[bias.parameter]
                is_faithful = all((s.weight == weight) == (s.bias == bias) for s in sites)
                joins = self._chooser.joins(own, layer_kind(site.kind), other)
                if is_faithful and joins and groups[own] == groups[other]:
                    partners[weight] = bias
        return partners

    def _add_layer(self, site: ModuleSite, members: Sequence[View]) -> None:
        first, *biases = (self._pieces[view] for view in members)
        pieces = (first, *(bias.reshape(*first.shape[:-2], 1, first.shape[-1]) for bias in biases))
        name = " + ".join(map(self._name, members))
        layer = Layer(layer_kind(_use_kind(site, members[0])), name, pieces, site.window)
        self._layers |= dict.fromkeys(members, layer)

    def _name(self, view: View) -> str:
        name = self._names[self._positions[view.parameter]]
        return name if view.parts == 1 else f"{name}[{'qkv'[view.part]}]"


def free_scale_site(parameter: Tensor) -> ModuleSite:
    """A free log-std acts as a bias does: each example adds its own gradient to it."""
    return ModuleSite("shift", None, View(id(parameter)))


def _use_kind(site: ModuleSite, view: View) -> str:
    return site.kind if view == site.weight else "shift"
