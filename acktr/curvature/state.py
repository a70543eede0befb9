"""Names the variables that outlast a step. The names are the keys of checkpoints, so they never change."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from acktr.arrays import Arrays, Variable

State: TypeAlias = dict[str, Variable]  # by path, such as "factors/0/average/total"


def by_path(**parts: Any) -> State:
    """Flattens dicts and lists of variables: `by_path(a=[x, {"b": y}])` is `{"a/0": x, "a/1/b": y}`."""
    state: State = {}
    for name, part in parts.items():
        if isinstance(part, Mapping | list):
            items = part.items() if isinstance(part, Mapping) else enumerate(part)
            state |= by_path(**{f"{name}/{key}": item for key, item in items})
        else:
            state[name] = part
    return state


def as_tree(state: State) -> dict[str, Any]:
    """The inverse of `by_path`, with dicts at every level."""
    tree: dict[str, Any] = {}
    for path, variable in state.items():
        *parents, name = path.split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = variable
    return tree


def without_aliases(state: State) -> State:
    """Each variable once, under the first path that leads to it."""
    first: dict[int, str] = {}
    for path, variable in state.items():
        first.setdefault(id(variable), path)
    return {path: state[path] for path in first.values()}


def variables_in(value: Any, xp: Arrays) -> Any:
    """The variables that an attribute of a user's block holds, nested as `by_path` takes them."""
    if xp.is_variable(value):
        return value
    if callable(getattr(type(value), "state", None)):
        return value.state()
    if isinstance(value, list | tuple):
        return [variables_in(item, xp) for item in value]
    parts = value if isinstance(value, Mapping) else xp.attributes(value)
    return {name: variables_in(part, xp) for name, part in parts.items()}
