"""Puts a setting's metadata into words, for the help and the reference page. Backticks mark code."""

import functools
import typing
from typing import Any, Literal

from acktr.config.metadata import Limits
from acktr.config.presets import PRESETS, resolve_preset
from acktr.config.settings import ABOUT, FIELDS, Settings

_LIMIT_WORDS = {"least": "at least", "above": "above", "most": "at most", "below": "below"}


def meaning_of(name: str) -> str:
    """What the setting does, what 0 stands for, what it turns off, and when it has an effect."""
    about = ABOUT[name]
    sentences = [about.sentence, about.details]
    if about.zero_means:
        sentences.append(f"0 means {about.zero_means}.")
    if adapters := [f"`{other}`" for other in ABOUT if ABOUT[other].adapts == name]:
        sentences.append(
            f"Any value but the preset's turns off {' and '.join(adapters)}, "
            f"unless you give {'those' if len(adapters) > 1 else 'that'} too."
        )
    if needs := [need.value for need in about.needs]:
        sentences.append(f"It needs {'all of these: ' if len(needs) > 1 else ''}{'; '.join(needs)}.")
    return " ".join(filter(None, sentences))


def range_of(name: str) -> str:
    kind, limits = FIELDS[name].type, _limits_in_words(ABOUT[name].limits)
    if typing.get_origin(kind) is Literal:
        *others, last = (f"`{choice}`" for choice in typing.get_args(kind))
        return f"{', '.join(others)} or {last}"
    words: dict[Any, str] = {
        bool: "on or off",
        int: f"a whole number, {limits}",
        float: limits,
        str: "a name",
        tuple[int, ...]: f"whole numbers, each {limits}",
        tuple[str, ...]: "a list of names",
        dict[str, Any]: "keys with values",
    }
    return words[kind]


def default_of(name: str, preset: str | None = None) -> str:
    return _value_in_words(getattr(_settings_of(preset), name))


def preset_values_of(name: str) -> list[str]:
    """Each value other than the default, with the presets that have it."""
    presets_by_value: dict[str, list[str]] = {}
    for preset in PRESETS:
        if (value := default_of(name, preset)) != default_of(name):
            presets_by_value.setdefault(value, []).append(f"`{preset}`")
    return [f"{value} in {', '.join(presets)}" for value, presets in presets_by_value.items()]


@functools.cache
def _settings_of(preset: str | None) -> Settings:
    return resolve_preset(preset, {}) if preset else Settings()


def _limits_in_words(limits: Limits) -> str:
    if limits.least is not None and limits.most is not None:
        return f"{_value_in_words(limits.least)} to {_value_in_words(limits.most)}"
    stated = {side: limit for side, limit in limits._asdict().items() if limit is not None}
    return " and ".join(f"{_LIMIT_WORDS[side]} {_value_in_words(limit)}" for side, limit in stated.items())


def _value_in_words(value: Any) -> str:
    """A number is written as a flag would take it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple | dict):
        return " ".join(map(str, value)) or "none"
    if isinstance(value, str):
        return f"`{value}`" if value else "none"
    return f"{value:g}".replace("e+0", "e") if isinstance(value, float) or value % 10**6 == 0 else str(value)
