"""Stands in for a library's method while a graph is traced."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any


@contextlib.contextmanager
def substituting(owner: Any, name: str, substitute: Callable[..., Any]) -> Iterator[None]:
    """Within it, this thread's calls of the method go to `substitute(original, *arguments)`."""
    original, is_own = getattr(owner, name), name in vars(owner)
    is_active = ContextVar("acktr_substituting", default=False)

    @functools.wraps(original)
    def method(*arguments: Any, **options: Any) -> Any:
        if is_active.get():
            return substitute(original, *arguments, **options)
        return original(*arguments, **options)

    token = is_active.set(True)
    setattr(owner, name, method)
    try:
        yield
    finally:
        is_active.reset(token)
        if is_own:
            setattr(owner, name, original)
        elif name in vars(owner):
            delattr(owner, name)
