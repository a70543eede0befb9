"""`agent.envs`: the way to the training environments, wherever they run."""

from collections.abc import Callable
from typing import Any

from acktr.common.steering import Request


class TrainingEnvironments:
    """Use it in a callback, or between calls of `learn`. The environments of evaluations are others."""

    def __init__(self, reach: Callable[[Request], list[Any]]) -> None:
        self._reach = reach

    def call(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        """Calls that method of each environment, and returns their results."""
        return self._reach(Request("call", name, arguments, keywords))

    def get_attr(self, name: str) -> list[Any]:
        return self._reach(Request("get", name))

    def set_attr(self, name: str, value: Any) -> None:
        """Gives each environment's attribute this value. The attribute must exist."""
        self._reach(Request("set", name, (value,)))
