"""Generalised advantage estimation (Schulman et al., 2016). Arrays have a row for each of N transitions."""

from typing import NamedTuple

import numpy as np

from acktr.common.normalizers import Moments
from acktr.config.settings import Settings
from acktr.runner import Rollout
from acktr.runtime.team import Team


class Values(NamedTuple):
    now: np.ndarray  # V(sₜ)
    following: np.ndarray  # V(sₜ₊₁): 0 after a termination, and after a cut that of the true last observation


def estimate_advantages(
    rollout: Rollout, rewards: np.ndarray, values: Values, gamma: float, gae_lambda: float
) -> np.ndarray:
    """Aₜ = δₜ + γλ Aₜ₊₁ within an episode. At λ = 1, A + V is the n-step return."""
    errors = rewards + gamma * values.following - values.now  # δₜ
    advantages = discounted_sums(rollout.by_step(errors), rollout.by_step(rollout.ended), gamma * gae_lambda)
    return advantages.astype(np.float32).ravel()


def discounted_sums(terms: np.ndarray, ended: np.ndarray, discount: float) -> np.ndarray:
    """Sₜ = xₜ + discount · Sₜ₊₁, which starts anew wherever an episode has `ended`. All are [T, E]."""
    sums, carried = terms.copy(), discount * ~ended
    later = sums[-1]
    for now, share in zip(sums[-2::-1], carried[-2::-1], strict=True):
        later = np.add(now, share * later, out=now)
    return sums


def standardize(
    advantages: np.ndarray, valid: np.ndarray, settings: Settings, team: Team
) -> tuple[np.ndarray, float]:
    """Applies `normalize_advantages`. Also gives the variance before, or 0 if no setting needs it."""
    if not ((settings.normalize_advantages or settings.usual_kl_share) and valid.any()):
        return advantages, 0.0
    rows, mean, variance = Moments.of(advantages[valid], team, np.float32)
    if settings.normalize_advantages and rows > 1:
        advantages = (advantages - mean) / (np.sqrt(variance) + np.float32(1e-8))
    return advantages, float(variance)
