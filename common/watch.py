"""Notices whether the user's own environment is used between two calls of `learn`."""

import functools
from collections.abc import Sequence
from typing import Any

_METHODS = ("reset", "step", "step_async")


class Watch:
    """Stands in for their methods until the first call of any, or until it is ended."""

    def __init__(self, environments: Sequence[Any]) -> None:
        self._was_used = False
        self._shadowed = [
            (env, name, vars(env).get(name))
            for env in environments
            for name in _METHODS
            if hasattr(env, name)
        ]
        for env, name, _ in self._shadowed:
            stand_in = functools.partial(self._notice, env, name)
            setattr(env, name, functools.update_wrapper(stand_in, getattr(env, name)))

    def end(self) -> bool:
        """Returns whether they were used. If so, their episodes are no longer those of the training."""
        while self._shadowed:
            env, name, own = self._shadowed.pop()
            vars(env).pop(name, None)
            if own is not None:
                setattr(env, name, own)
        return self._was_used

    def _notice(self, env: Any, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        self._was_used = True
        self.end()
        return getattr(env, name)(*arguments, **keywords)
