"""Schedules and random seeds. They follow from the settings and the counters, and so need no saving."""

import enum
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Self

import numpy as np

from acktr.config.settings import Settings

_RATES: Mapping[str, Callable[[float], float]] = {  # of the share of the budget that is left
    "constant": lambda left: 1,
    "linear": lambda left: left,
    "middle_drop": lambda left: left if left >= 0.75 else 0.075,
    "double_linear_con": lambda left: max(2 * left - 1, 0.125),
    "double_middle_drop": lambda left: left if left >= 0.75 else 0.075 if left >= 0.25 else 0.125,
}
_LONGEST_HORIZON = 1000  # steps, which horizon_scale does not go beyond
_FAR_SIGHTED_RUN = 300_000  # steps, from which a run may have that horizon
_LONG_RUN = 1_000_000  # steps, from which max_kl_per_action holds as it is
_LEAST_SHARE = 0.002  # of the KL bound; far below it, rounding would decide a measured KL
_NOISY_STEPS = 400_000  # the most that replay takes to lower its noise
_PULLED_STEPS = 70_000  # the most in which the pull on a new actor falls by a factor of e
_AVERAGED_SHARE = 0.04  # of a run with replay, at its end
_MEMORY = 50  # updates, of the moving averages
_CALM_VARIANCE = 1e-4  # of advantages from normalised rewards; less is mostly the critic's error


class Stream(enum.IntEnum):
    WEIGHTS, ENVIRONMENTS, ACTIONS, CURVATURE, PREDICTION, EVALUATION, CURIOSITY, REPLAY = range(8)


def seeds(settings: Settings, stream: Stream, counter: int = 0) -> np.random.SeedSequence:
    return np.random.SeedSequence(settings.seed, spawn_key=(int(stream), counter))


def exploring(settings: Settings, steps: int) -> float:
    """The share that is in force of what is there only for exploring. The end of a run is free of it."""
    return max(1 - steps / settings.steps, 0) ** 2


def kl_bound(settings: Settings, steps: int, continuous_actions: int) -> float:
    """Falls linearly towards zero at the end of the budget, or sooner, but not below its floor."""
    if settings.optimizer != "kfac":
        return math.nan
    first = min(
        settings.max_kl, _haste(settings) * settings.max_kl_per_action * continuous_actions or math.inf
    )
    span = min(settings.steps, settings.max_kl_steps or math.inf)
    return first * max(1 - steps / span, settings.max_kl_floor)


def least_kl_share(settings: Settings) -> float:
    """Early batches set the usual variance, and a short run would be over before that has come down."""
    return min(max(settings.short_run_kl_share * (_haste(settings) - 1), _LEAST_SHARE), 0.5)


def kl_share(settings: Settings, variance: float, usual: float, least: float = _LEAST_SHARE) -> float:
    """How much of the bound a batch gets, by the variance of its advantages.

    With equal steps, the rare batch in which a robot falls would count for no more than any other. The policy
    would then take risks until it fell in most of them.
    """
    if not (settings.usual_kl_share and usual):
        return settings.usual_kl_share or 1
    usual += _CALM_VARIANCE if settings.normalize_rewards else 0
    return min(max(settings.usual_kl_share * variance / usual, least), 1)


def _haste(settings: Settings) -> float:
    """1 for a long run, and more for a short one, which has no time to drift, or to lose."""
    return math.sqrt(max(_LONG_RUN / settings.steps, 1))


def moving_average(average: float, value: float, updates: int) -> float:
    """After one more batch. An average of 0 counts as unknown."""
    return average + (value - average) / (min(updates + 1, _MEMORY) if average else 1)


def is_outcome_late(settings: Settings, final_share: float, episode_lengths: Iterable[int]) -> bool:
    """Whether most of the squared rewards come at terminations, and episodes outlast `gamma`'s horizon."""
    return final_share > 0.5 and max(episode_lengths, default=0) * (1 - settings.gamma) > 1


def discount(
    settings: Settings, mean: float, square: float, episode_lengths: Iterable[int], late_outcome: bool = False
) -> float:
    """From the rewards' mean and mean square. Where they mostly cancel, a short horizon would mislead.

    It does not outgrow the shortest episode: a robot that can fall would settle for a slow, safe gait.
    But it may span the longest to reach a late outcome: a lander that cannot see its landing would hover.
    A short run is held to a short horizon, since a long one takes many updates to learn.
    """
    if settings.replay:  # the buffer's returns were summed with this one
        return settings.gamma
    deviation = math.sqrt(max(square - mean**2, 0))
    wanted = settings.horizon_scale * deviation / max(abs(mean), sys.float_info.min)
    longest = _LONGEST_HORIZON * min(settings.steps / _FAR_SIGHTED_RUN, 1) ** 2
    episode = max if settings.horizon_to_outcome and late_outcome else min
    horizon = min(wanted, longest, episode(episode_lengths, default=math.inf))
    return max(settings.gamma, 1 - 1 / horizon) if horizon else settings.gamma


def critic_lambda(settings: Settings, gamma: float) -> float:
    """The λ of the critic's targets. Under a raised discount they reach further by the same factor."""
    if settings.critic_targets == "returns":
        return 1
    if gamma <= settings.gamma:
        return settings.gae_lambda
    return 1 - (1 - settings.gae_lambda) * (1 - gamma) / (1 - settings.gamma)


class ReplaySchedule(NamedTuple):
    """What changes during a run with replay, besides the KL bound."""

    log_std: float  # of the actions' noise
    critic_rate: float  # as a share of its setting
    pull: float  # on the actions, towards the middle of their range
    averaging_rate: float  # at which the actor that acts follows the one that is stepped

    @classmethod
    def at(cls, settings: Settings, steps: int, budget: int, experience: int) -> Self:
        """`experience` counts the steps that the weights have been trained for, in earlier runs too."""
        left = max(1 - steps / budget, 0)
        first = math.exp(settings.initial_log_std)
        noisy = max(1 - steps / min(budget, _NOISY_STEPS), 0)
        last = min(math.exp(settings.min_log_std), first)
        # A new actor would rush to the bounds, and keep the first gait that it found there.
        novelty = math.exp(-max(experience - settings.replay_start, 0) / min(budget / 15, _PULLED_STEPS))
        # The last steps' noise is averaged out. Before, acting with an average would slow learning.
        averaged_updates = _AVERAGED_SHARE * budget / settings.batch_size
        return cls(
            log_std=math.log(last + noisy * (first - last)),
            critic_rate=0.3 + 0.7 * left,
            pull=0.01 + 1.5 * novelty,
            averaging_rate=1 if left > _AVERAGED_SHARE else min(2 / averaged_updates, 1),
        )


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
