"""Notes each call of a module on the autograd graph, and finds the calls that a prediction depends on.

A note hangs on the graph's node for the call's output. So it lives as long as the graph does, and an
in-place activation, which adds a node of its own, cannot disturb it. The hook knows of no optimizer, and so
a model can be copied with it.
"""

import itertools
import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from acktr.errors import InputError
from acktr.torch.arrays import map_nested

_NOTE = "acktr"  # the key in a node's metadata


@dataclass(eq=False)
class Call:
    """One call of a module."""

    module: nn.Module
    number: int  # of this module's calls
    was_training: bool
    arguments: list[Any] | None  # [args, kwargs as pairs], detached; None once the weights have moved on
    versions: list[tuple[Tensor, int]]  # of the tensors among them
    sources: list[Any]  # the nodes that computed those

    def args_and_kwargs(self) -> tuple[list[Any], dict[str, Any]]:
        assert self.arguments is not None
        if any(tensor._version != version for tensor, version in self.versions):
            raise InputError(
                f"The input of a {type(self.module).__name__} was changed in place after its call, so its "
                "curvature is lost. Write x = x + y for x += y."
            )
        return self.arguments[0], dict(self.arguments[1])


@dataclass
class _History:
    count: int = 0
    alive: weakref.WeakSet[Call] = field(default_factory=weakref.WeakSet)


_histories: weakref.WeakKeyDictionary[nn.Module, _History] = weakref.WeakKeyDictionary()


def note_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    """The forward hook."""
    if not torch.is_grad_enabled():
        return None
    if torch.compiler.is_compiling():  # a compiled graph has no node for each module
        return torch.compiler.disable(_note_call)(module, args, kwargs, output)
    return _note_call(module, args, kwargs, output)


def _note_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    history = _histories.get(module) or _histories.setdefault(module, _History())
    history.count += 1
    call = Call(module, history.count, module.training, None, [], [])
    is_copied = isinstance(output, Tensor) and torch.is_autocast_enabled(output.device.type)

    def keep(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.requires_grad:
            call.sources.append(value.grad_fn or get_gradient_edge(value).node)
        # Autocast works on a copy, so autograd lets the original be changed in place.
        kept = value.detach().clone() if is_copied else value.detach()
        call.versions.append((kept, kept._version))
        return kept

    positions = itertools.count()

    def mark(value: Any) -> Any:
        position = next(positions)
        if not (isinstance(value, Tensor) and value.requires_grad):
            return value
        # Changing a view in place drops its node, and one of several outputs may feed another.
        if value._base is not None or value is not output:
            value = value.clone()
        value.grad_fn.metadata[_NOTE] = _Note(call, position, value.output_nr)
        return value

    call.arguments = map_nested(keep, [args, list(kwargs.items())])
    history.alive.add(call)
    return map_nested(mark, output)


class _Note(NamedTuple):
    call: Call
    position: int  # in the call's flattened output
    output_nr: int  # among those of the node


class Reach(NamedTuple):
    """What some tensors were computed from."""

    calls: dict[Call, dict[int, GradientEdge]]  # with those of their outputs that lead to the tensors
    leaves: list[Tensor]  # that were used outside these calls


def reach_of(tensors: Iterable[Tensor], modules: Collection[nn.Module]) -> Reach:
    """Walks the graph backwards, and steps over the calls of those modules."""
    reach, seen = Reach({}, []), set()
    pending = [get_gradient_edge(tensor).node for tensor in tensors]
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        if (note := node.metadata.get(_NOTE)) and note.call.module in modules:
            reach.calls.setdefault(note.call, {})[note.position] = GradientEdge(node, note.output_nr)
            pending += note.call.sources
        elif hasattr(node, "variable"):
            reach.leaves.append(node.variable)
        else:
            pending += (source for source, _ in node.next_functions)
    return reach


def are_current(calls: Collection[Call]) -> bool:
    """Whether they belong to the latest forward pass, in which a module may have been called repeatedly."""
    if any(call.arguments is None for call in calls):
        return False
    return not calls or any(call.number == _histories[call.module].count for call in calls)


def was_called(module: nn.Module) -> bool:
    return module in _histories


def release(modules: Iterable[nn.Module]) -> None:
    """Frees the inputs of their calls so far. A loss that the user keeps would else keep those too."""
    for module in modules:
        if (history := _histories.get(module)) and history.alive:
            for call in history.alive:
                call.arguments, call.versions = None, []
            history.alive.clear()
