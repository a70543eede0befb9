"""Checks the values that a user gives to settings, and converts them to the settings' types."""

import ast
import copy
import math
import numbers
import os
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from acktr.config.settings import ABOUT, FIELDS, NETWORKS, UNNAMED_NETWORK
from acktr.errors import InputError, require_range, suggestion

_LITERAL = "python"


def checked_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values as their settings' types, or an error that names the one at fault."""
    for name in values:
        if name not in FIELDS:
            raise InputError(f"Unknown setting {name}.{suggestion(name, FIELDS)}")
    converted = {name: convert(name, FIELDS[name].type, value) for name, value in values.items()}
    network = converted.get("network", "mlp")
    if network not in (*NETWORKS, UNNAMED_NETWORK) and ":" not in network:
        hint = (
            " For memory, set recurrent."
            if network.endswith(("lstm", "gru"))
            else suggestion(network, NETWORKS)
        )
        raise InputError(
            f"network must be one of {', '.join(NETWORKS)} or module:function, not {network!r}.{hint}"
        )
    _require_loggable(converted.get("info_keys", ()))
    return converted


def _require_loggable(keys: Sequence[str]) -> None:
    """They become headings of CSV files, whose readers ignore case and spacing."""
    for key in keys:
        if not (key and key.isprintable()):
            raise InputError(f"info_keys must be names on one line, not {key!r}.")
    headings = ["_".join(key.strip('"').lower().split()) for key in keys]
    for key, heading in zip(keys, headings, strict=True):
        if headings.count(heading) > 1:
            raise InputError(f"info_keys has {key} twice, or two keys that differ only in case or spacing.")


def parse_value(text: str) -> Any:
    """A typed value: a Python literal, true or false, or else the text itself. Nothing is evaluated."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text.strip().lower(), text.strip()))
    except (ValueError, SyntaxError, TypeError):
        return text


def convert(name: str, kind: Any, value: Any) -> Any:
    if typing.get_origin(kind) is Literal:
        if value not in typing.get_args(kind):
            raise InputError(f"{name} must be one of {', '.join(typing.get_args(kind))}, not {value!r}.")
        return value
    if typing.get_origin(kind) is tuple:
        item_kind = typing.get_args(kind)[0]
        if not isinstance(value, list | tuple):
            items = "whole numbers" if item_kind is int else "texts"
            raise InputError(f"{name} must be a list of {items}, not {value!r}.")
        return tuple(convert(name, item_kind, item) for item in value)
    if typing.get_origin(kind) is dict:
        if not isinstance(value, Mapping):
            raise InputError(f"{name} must be a table of keys and values, not {value!r}.")
        return {str(key): _storable(f"{name}.{key}", item) for key, item in value.items()}
    if kind is str:
        if not isinstance(value, str):
            raise InputError(f"{name} must be text, not {value!r}.")
        return value if value == value.strip() else value.strip()  # which keeps a `StandIn` whole
    if kind is bool:
        if not isinstance(value, bool):
            raise InputError(f"{name} must be true or false, not {value!r}.")
        return value
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or (kind is int and value != int(value)):
        raise InputError(f"{name} must be a {'whole' if kind is int else 'finite'} number, not {value!r}.")
    require_range(name, kind(value), **ABOUT[name].limits._asdict())
    return kind(value)


def arguments_in(table: Mapping[str, Any]) -> dict[str, Any]:
    """The values that `env_kwargs` stands for."""
    return {
        key: parse_value(str(value[_LITERAL]))
        if isinstance(value, dict) and list(value) == [_LITERAL]
        else value
        for key, value in table.items()
    }


def files_in(env_kwargs: Mapping[str, Any], folder: str) -> list[str]:
    """The arguments that name a file of that folder, by a relative path."""
    texts = (
        value for value in env_kwargs.values() if isinstance(value, str) and not Path(value).is_absolute()
    )
    return [text for text in texts if os.path.isfile(Path(folder, text))]  # noqa: PTH113 (Path raises if long)


def _storable(name: str, value: Any) -> Any:
    """What TOML has no type for, such as a tuple or None, is kept as its text: {python = "(0, 1)"}."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    value = value.item() if isinstance(value, numbers.Real) and hasattr(value, "item") else value  # NumPy's
    if _suits_toml(value):
        return copy.deepcopy(value)
    if type(parsed := parse_value(repr(value))) is not type(value) or parsed != value:
        raise InputError(f"{name} must be a plain value, not a {type(value).__name__}. Use a factory.")
    return {_LITERAL: repr(value)}


def _suits_toml(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _suits_toml(item) for key, item in value.items())
    return all(map(_suits_toml, value)) if isinstance(value, list) else isinstance(value, str | int | float)
