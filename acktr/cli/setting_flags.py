"""Turns the settings into flags, with their help."""

import argparse
import typing
from typing import Any, Literal

from acktr.cli.flags import KeysAndValues, assignment, number
from acktr.config.descriptions import default_of, meaning_of, preset_values_of, range_of
from acktr.config.metadata import Scope, without_markup
from acktr.config.settings import ABOUT, FIELDS

BRIEF_LEGEND = "Brackets show the default for continuous actions; * if other tasks differ."
FULL_LEGEND = "\n".join(
    [
        "A flag overrides a config file, which overrides the preset, which overrides the default. "
        "Changing a setting that would have no effect is refused.",
        "",
        "A setting's scope says how long it has to keep its value:",
        *(f"  {scope.name.lower()}: {without_markup(scope.value)}" for scope in Scope),
    ]
)
_OTHER_AUTOMATIC_PRESETS = ("discrete", "images", "atari")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def syntax_of(name: str) -> dict[str, Any]:
    """The keywords of `add_argument`. A flag that is not given is left out, so that the preset decides."""
    kind = FIELDS[name].type
    syntaxes: dict[Any, dict[str, Any]] = {
        bool: {"action": argparse.BooleanOptionalAction},
        int: {"type": number, "metavar": "N"},
        float: {"type": number, "metavar": "X"},
        str: {"metavar": "NAME"},
        Literal: {"choices": typing.get_args(kind), "metavar": "NAME"},
        tuple[int, ...]: {"type": number, "nargs": "*", "metavar": "N"},
        tuple[str, ...]: {"nargs": "*", "action": "extend", "metavar": "NAME"},
        dict[str, Any]: {"type": assignment, "nargs": "*", "action": KeysAndValues, "metavar": "KEY=VALUE"},
    }
    return {"default": argparse.SUPPRESS, **syntaxes[Literal if typing.get_origin(kind) is Literal else kind]}


def brief_help(name: str) -> str:
    """A common setting's sentence and default, as `BRIEF_LEGEND` explains. The others are hidden."""
    if not ABOUT[name].is_common:
        return argparse.SUPPRESS
    default = default_of(name, "continuous")
    varies = any(default_of(name, preset) != default for preset in _OTHER_AUTOMATIC_PRESETS)
    if default == "0" and ABOUT[name].zero_means:
        default = f"0: {ABOUT[name].zero_means}"
    return _as_help(f"{ABOUT[name].sentence} [{default}{'*' if varies else ''}]")


def full_help(name: str) -> str:
    default = f"Default: {default_of(name)}"
    if others := preset_values_of(name):
        default += f", but {'; '.join(others)}"
    scope = ABOUT[name].scope.name.lower()
    return _as_help(f"{meaning_of(name)}\nRange: {range_of(name)}.\nScope: {scope}.\n{default}.")


def _as_help(text: str) -> str:
    return without_markup(text).replace("%", "%%")  # argparse formats it
