"""Which settings are searched, and over which values. It is written as the user's own file would be."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from acktr.config.files import read_toml
from acktr.config.settings import ABOUT, ADJUSTABLE, FIELDS, Settings
from acktr.config.values import checked_settings
from acktr.errors import InputError

Space = Mapping[str, Any]  # for each setting, a list of choices or a table with low, high and perhaps log
_CAPS = {"max_kl_per_action", "horizon_scale"}  # these would override a searched value, and not only vary it


def usual_space(recipe: Settings) -> dict[str, Any]:
    """Around a preset's own values. Whatever has no effect in the run is dropped later."""

    def around(value: float, below: float, above: float) -> dict[str, Any]:
        return {"low": _rounded(value / below), "high": _rounded(value * above), "log": True}

    steps, entropy = recipe.rollout_steps, recipe.entropy_coef
    noise = recipe.initial_log_std
    return {
        "max_kl": around(recipe.max_kl, 10, 3),
        "first_order_rate": around(recipe.first_order_rate, 10, 10),
        "damping": around(recipe.damping, 10, 3),
        "gamma": [0.9, 0.95, 0.98, 0.99, 0.995],
        "gae_lambda": [0.7, 0.8, 0.9, 0.95, 1.0],
        "rollout_steps": sorted({max(steps // 4, 1), max(steps // 2, 1), steps, 2 * steps}),
        "entropy_coef": [entropy / 10, entropy, _rounded(3 * entropy)] if entropy else [0.0, 0.003, 0.03],
        "initial_log_std": {"low": _rounded(noise - 1), "high": _rounded(max(noise + 1, 0))},
    }


def read_space(path: Path) -> dict[str, Any]:
    space = read_toml(path)
    try:
        if not space:
            raise InputError("it names no setting.")
        for name, values in space.items():
            _require_searchable(name, values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return space


def _require_searchable(name: str, values: Any) -> None:
    is_range = isinstance(values, dict) and {"low", "high"} <= values.keys() <= {"low", "high", "log"}
    if not (is_range or (isinstance(values, list) and values)):
        raise InputError(f"{name} must be a list of choices, or a range such as {{low = 0.1, high = 1}}.")
    for value in extremes(values):
        checked_settings({name: value})
    if name in ADJUSTABLE or name == "seed":
        raise InputError(f"{name} is no part of the method, so it cannot be tuned. Give it as a flag.")
    if not is_range:
        return
    if FIELDS[name].type not in (int, float):
        raise InputError(f"{name} is no number, so it needs a list of choices.")
    if not values["low"] < values["high"]:
        raise InputError(f"the low end of {name} must be below its high end.")
    if not isinstance(values.get("log", False), bool) or (values.get("log") and values["low"] <= 0):
        raise InputError(f"log must be true or false, and needs a range of {name} above 0.")


def extremes(values: Any) -> list[Any]:
    return values if isinstance(values, list) else [values["low"], values["high"]]


def distributions(space: Space) -> dict[str, BaseDistribution]:
    """Optuna's choices must be plain values, so each is its JSON."""
    found: dict[str, BaseDistribution] = {}
    for name, values in space.items():
        if isinstance(values, list):
            found[name] = CategoricalDistribution([*dict.fromkeys(map(json.dumps, values))])
        else:
            kind = IntDistribution if FIELDS[name].type is int else FloatDistribution
            low, high = (FIELDS[name].type(end) for end in extremes(values))  # type: ignore[operator]
            found[name] = kind(low, high, log=values.get("log", False))
    return found


def values_of(parameters: Mapping[str, Any], space: Space) -> dict[str, Any]:
    """The settings that a trial's parameters stand for. Three digits are all that a search can tell."""
    values = {}
    for name, allowed in space.items():
        drawn = parameters[name]
        if isinstance(drawn, float):
            drawn = min(max(_rounded(drawn), allowed["low"]), allowed["high"])
        values[name] = json.loads(drawn) if isinstance(allowed, list) else drawn
    return values


def kept_adaptations(space: Space, recipe: Settings) -> dict[str, Any]:
    """A value of the user's turns off whatever adapts it. A searched one should still be adapted."""
    names = (name for name, about in ABOUT.items() if about.adapts in space and name not in {*space, *_CAPS})
    return {name: getattr(recipe, name) for name in names if getattr(recipe, name)}


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
