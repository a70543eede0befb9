"""What a user's program may ask of the training environments, between two updates."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from acktr.errors import InputError, describe, suggestion


class Request(NamedTuple):
    """It is plain data, so that it can travel to the process where an environment lives."""

    kind: Literal["call", "get", "set"]
    name: str
    arguments: tuple[Any, ...] = ()  # to set an attribute, its value
    keywords: Mapping[str, Any] = {}

    def put_to(self, envs: Sequence[Any]) -> list[Any]:
        """Each one's answer. The outermost wrapper that has the name gives it."""
        return [self._answer(self._owner(env)) for env in envs]

    def refusal(self, known: Sequence[str] = ()) -> InputError:
        kind = "method" if self.kind == "call" else "attribute"
        return InputError(f"The environment has no {kind} {self.name}.{suggestion(self.name, known)}")

    def _owner(self, env: Any) -> Any:
        for layer in _layers(env):
            if self.name in dir(layer):  # `hasattr` would follow a wrapper that forwards reads but not writes
                return layer
        raise self.refusal([name for layer in _layers(env) for name in dir(layer)])

    def _answer(self, owner: Any) -> Any:
        try:
            if self.kind == "set":
                return setattr(owner, self.name, *self.arguments)
            found = getattr(owner, self.name)
            return found(*self.arguments, **self.keywords) if self.kind == "call" else found
        except Exception as error:
            raise InputError(f"The environment's {self.name} raised {describe(error)}") from error


def _layers(env: Any) -> Iterator[Any]:
    """Its wrappers and itself, from the outside in. They may be Gymnasium's, `gym`'s or PettingZoo's."""
    while env is not None:
        yield env
        held = getattr(env, "__dict__", {})
        env = next((held[name] for name in ("adapted", "aec_env", "env") if name in held), None)
