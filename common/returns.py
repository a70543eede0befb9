"""Advantages and returns, as pure functions of arrays shaped [T, environments]."""

import numpy as np


def generalized_advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    ended: np.ndarray,
    gamma: float,
    gae_lambda: float,
) -> np.ndarray:
    """Aₜ = δₜ + γλ Aₜ₊₁ within an episode, where δₜ = rₜ + γ V′ₜ − Vₜ. At λ = 1, A + V is the n-step return.

    V′ is the value of the state that the step led to: 0 at a termination, and at a truncation that of the
    true last observation.
    """
    advantages = rewards + gamma * next_values - values
    carried = gamma * gae_lambda * ~ended
    later = advantages[-1]
    for now, share in zip(advantages[-2::-1], carried[-2::-1], strict=True):
        later = np.add(now, share * later, now)
    return advantages


def explained_variance(values: np.ndarray, returns: np.ndarray) -> float:
    """1 for a perfect critic, 0 for one no better than a constant, NaN if the returns do not vary."""
    variance = returns.var()
    return float(1 - (returns - values).var() / variance) if variance > 0 else float("nan")
