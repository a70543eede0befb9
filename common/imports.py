"""Import paths, `module:name`, by which flags and files name the user's code.

A path may come from someone else's file, so it must not become a way to call anything with any arguments.
Modules come from the working directory and the installed packages, never from a folder that a file names.
"""

import ast
import importlib
import site
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import cloudpickle

from acktr.errors import InputError, describe, suggestion

IN_SCRIPT = "__main__:"


class StandIn(str):
    """The name that files store for an object without an import path. In this process it holds the object."""

    target: Any

    @classmethod
    def of(cls, target: Any, name: str = "") -> Self:
        stand_in = cls(name or IN_SCRIPT + getattr(target, "__qualname__", type(target).__qualname__))
        stand_in.target = target
        return stand_in

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def unpack(recipe: bytes, module: str | None) -> Any:
    """What a worker's own trainer has sent it. The `module` registers the task's id, and may do more."""
    if module:
        load_module(module)
    _search_working_directory()
    try:
        return cloudpickle.loads(recipe)
    except Exception as error:
        raise InputError(f"Its worker cannot load it: {describe(error)}") from error


def load_module(name: str) -> ModuleType:
    if not _may_import(name):
        raise InputError(f"{name} is not the name of a module of yours. Write it as in an import statement.")
    _search_working_directory()
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise InputError(
            f"Cannot import {name}, here or among the installed packages: {type(error).__name__}: {error}."
            + (
                " Work in its project's folder, or install it."
                if isinstance(error, ModuleNotFoundError)
                else ""
            )
        ) from error


def load(path: str) -> Any:
    """The class or function at `module:name`."""
    module_name, _, name = path.partition(":")
    module = load_module(module_name)
    found = getattr(module, name, None)
    if not callable(found) or not _may_import(getattr(found, "__module__", None) or "builtins"):
        raise InputError(f"{module_name} has no class or function {name}.{suggestion(name, dir(module))}")
    return found


def path_of(target: Any) -> str | None:
    """The path that `load` finds this by, in any process. A lambda or a script's function has none."""
    module, name = getattr(target, "__module__", None) or "", getattr(target, "__qualname__", "")
    found = getattr(sys.modules.get(module), name, None) is target
    return f"{module}:{name}" if found and _may_import(module) else None


def is_installed(function: Any) -> bool:
    """Whether it belongs to an installed package, and not to the user's own project."""
    return is_installed_module(function.__module__)


def is_installed_module(name: str) -> bool:
    """The module must have been imported."""
    file = Path(getattr(sys.modules.get(name), "__file__", None) or sys.prefix).resolve()
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    return any(file.is_relative_to(Path(folder).resolve()) for folder in folders)


def parse_call(text: str) -> tuple[str, list[Any], dict[str, Any]]:
    """`path` or `path(1, key="value")`, whose arguments are literals. Nothing is evaluated."""
    path, bracket, rest = text.strip().partition("(")
    try:
        call: Any = ast.parse(f"f({rest}" if bracket else "f()", mode="eval").body
        keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        if not isinstance(call.func, ast.Name) or None in keywords:
            raise ValueError
        return path.strip(), [ast.literal_eval(argument) for argument in call.args], keywords
    except (SyntaxError, ValueError, AttributeError, TypeError):
        raise InputError(f"Cannot read {text}. Write module:Name(key=value), with plain values.") from None


def _search_working_directory() -> None:
    """A console script does not. The empty entry is wherever the process is at each import."""
    if "" not in sys.path:
        sys.path.append("")


def _may_import(module: str) -> bool:
    names = module.split(".")
    return all(names) and "__main__" not in names and names[0] not in sys.stdlib_module_names
