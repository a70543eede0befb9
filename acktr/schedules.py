"""Schedules and random seeds. They follow from the settings and the counters, and so need no saving."""

import enum
import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from acktr.config import Settings

_RATES: Mapping[str, Callable[[float], float]] = {  # of the share of the budget that is left
    "constant": lambda left: 1,
    "linear": lambda left: left,
    "middle_drop": lambda left: left if left >= 0.75 else 0.075,
    "double_linear_con": lambda left: max(2 * left - 1, 0.125),
    "double_middle_drop": lambda left: left if left >= 0.75 else 0.075 if left >= 0.25 else 0.125,
}
_LONGEST_HORIZON = 500  # steps, which horizon_share does not go beyond
_VARIANCE_MEMORY = 50  # updates
_LEAST_KL_SHARE = 0.01  # far below it, rounding would decide a measured KL


class Stream(enum.IntEnum):
    WEIGHTS, ENVIRONMENTS, ACTIONS, CURVATURE, PREDICTION, EVALUATION = range(6)


def seeds(settings: Settings, stream: Stream, counter: int = 0) -> np.random.SeedSequence:
    return np.random.SeedSequence(settings.seed, spawn_key=(int(stream), counter))


def kl_bound(settings: Settings, steps: int) -> float:
    """Falls linearly towards zero at the end of the budget, but not below its floor."""
    if settings.optimizer != "kfac":
        return math.nan
    return settings.max_kl * max(1 - steps / settings.steps, settings.max_kl_floor)


def kl_share(settings: Settings, variance: float, usual: float) -> float:
    """How much of the bound a batch gets, by the variance of its advantages.

    With equal steps, the rare batch in which a robot falls would count for no more than any other. The policy
    would then take risks until it fell in most of them.
    """
    if not (settings.usual_kl_share and usual):
        return settings.usual_kl_share or 1
    return min(max(settings.usual_kl_share * variance / usual, _LEAST_KL_SHARE), 1)


def usual_variance(usual: float, variance: float, updates: int) -> float:
    """The moving average of the advantages' variance, after one more batch."""
    return usual + (variance - usual) / (min(updates + 1, _VARIANCE_MEMORY) if usual else 1)


def discount(settings: Settings, episode_lengths: Iterable[int]) -> float:
    """The horizon grows once all recent episodes are long."""
    horizon = min(settings.horizon_share * min(episode_lengths, default=0), _LONGEST_HORIZON)
    return max(settings.gamma, 1 - 1 / horizon) if horizon else settings.gamma


def learning_rate(settings: Settings, steps: int) -> float:
    first = settings.learning_rate if settings.optimizer == "kfac" else settings.first_order_rate
    return first * _RATES[settings.learning_rate_schedule](1 - steps / settings.steps)


def rate_change(settings: Settings, rate: float, kl: float) -> float:
    """The 2017 rule: by 1.5 if the KL missed its target by a factor of 2, within rates of 1e-8 to 1."""
    if settings.target_kl and kl > 2 * settings.target_kl:
        return min(max(1 / 1.5, 1e-8 / rate), 1)
    if settings.target_kl and kl < settings.target_kl / 2:
        return max(min(1.5, 1 / rate), 1)
    return 1
