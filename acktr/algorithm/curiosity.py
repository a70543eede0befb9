"""Where rewards are sparse, a bonus draws the policy towards observations that it has seldom seen.

    φ(s) = √(2/K) cos(xW/ρ + b)      K random features of the inputs x, whose root mean square norm is ρ
    Σ = I + Σₜ φ(sₜ) φ(sₜ)ᵀ          over the whole run
    novelty(s) = √(φᵀ Σ⁻¹ φ)         about 1/√n where n observations like s have been seen

This is the elliptical bonus of linear bandits, on random Fourier features (Rahimi and Recht, 2007).
"""

import functools

import numpy as np
import tensorflow as tf

from acktr.algorithm.setup import Setup
from acktr.common.actions import Actions
from acktr.config.schedules import Stream, seeds
from acktr.runner import Rollout

_FEATURES = 128
_SPARSE_SHARE = 0.8  # of the rewards, which the actions alone must explain
_EXACT = 1e-4  # an error below this many of the rewards' deviations is rounding
_REFITS = 5
_ENOUGH_FINDS = 100  # rewards above the usual. So many teach the task, and the bonus would only distract.


class Curiosity:
    """The first rollout decides whether the rewards are sparse. If they are not, this does nothing."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._units = setup, setup.policy.reward_units
        self._usual = tf.Variable(np.array(np.nan))  # a higher reward is a find; NaN unless they are sparse
        self._finds = tf.Variable(np.zeros(()))
        self._inputs = tf.Variable(np.zeros(2))  # how many have been seen, and the sum of their squared norms
        self._products = tf.Variable(np.eye(_FEATURES))  # Σ

    def build(self, rollout: Rollout) -> None:
        rng = np.random.default_rng(seeds(self._setup.settings, Stream.CURIOSITY))
        size = sum(part.shape[1] for part in rollout.inputs)
        self._directions = rng.standard_normal((size, _FEATURES), np.float32)  # W
        self._phases = rng.uniform(0, 2 * np.pi, _FEATURES).astype(np.float32)  # b

        actions, valid = self._setup.policy.actions, rollout.valid
        rows = np.column_stack([rollout.rewards[valid], action_terms(actions, rollout.actions[valid])])
        rows = self._setup.team.join(rows, lambda *parts: np.vstack(parts))
        self._usual.assign(highest_usual_reward(rows[:, 0], rows[:, 1:]))

    def state(self) -> dict[str, tf.Variable]:
        return {
            "usual": self._usual,
            "finds": self._finds,
            "inputs": self._inputs,
            "products": self._products,
        }

    @property
    def need(self) -> float:
        """From 1 while a sparse task has paid nothing above the usual, to 0.

        A constant reward is not sparse if it pays for staying alive.
        """
        pays_for_life = self._units.lifetimes.vary and self._units.offset > 0
        if pays_for_life or not self._is_sparse:
            return 0
        return max(1 - float(self._finds.numpy()) / _ENOUGH_FINDS, 0)

    @functools.cached_property
    def _is_sparse(self) -> bool:
        """It is settled by the first update, and reading a variable is slow."""
        return not np.isnan(self._usual.numpy())

    def bonus(self, rollout: Rollout) -> np.ndarray | float:
        """Counts the rollout as seen, and gives the bonus of its N rows."""
        if not self.need:
            return 0
        finds = np.sum(rollout.rewards[rollout.valid] > self._usual.numpy(), dtype=float)
        self._finds.assign_add(self._setup.team.join(finds, np.add))
        return self.need * self._novelty(rollout)

    def _novelty(self, rollout: Rollout) -> np.ndarray:
        """Less its mean, or the bonus would pay for making episodes last."""
        team, valid = self._setup.team, rollout.valid
        x = np.hstack(rollout.inputs)[valid]
        added = team.join(np.array([len(x), np.square(x).sum(dtype=float)]), np.add)
        count, squares = self._inputs.assign_add(added).numpy()
        rho = np.float32(np.sqrt(squares / count) if squares else 1)

        phi = np.float32(np.sqrt(2 / _FEATURES)) * np.cos(x @ self._directions / rho + self._phases)
        phi = phi.astype(float)  # Σ's eigenvalues come to span more than float32 can tell apart
        sigma = self._products.assign_add(team.join(phi.T @ phi, np.add)).numpy()
        own = np.sqrt(np.sum(phi @ np.linalg.inv(sigma) * phi, axis=1))

        novelty = np.zeros(len(valid), np.float32)
        novelty[valid] = own - team.join(own.sum(), np.add) / max(added[0], 1)
        return novelty


def action_terms(space: Actions, actions: np.ndarray) -> np.ndarray:
    """What the usual costs of acting are sums of: [N, terms]."""
    if space.classes:
        return np.hstack(
            [np.eye(count)[chosen] for count, chosen in zip(space.classes, actions.T, strict=True)]
        )
    applied = space.decode(actions).reshape(len(actions), space.size).astype(float)
    return np.hstack([np.ones((len(applied), 1)), np.abs(applied), np.square(applied)])


def highest_usual_reward(rewards: np.ndarray, terms: np.ndarray) -> float:
    """A bound on what acting alone earns, or NaN if the rewards are not sparse.

    They are sparse if most are exactly one weighted sum of the terms. Least trimmed squares looks for it.
    """
    most = int(_SPARSE_SHARE * len(rewards))
    if most <= 2 * terms.shape[1]:  # so few would fit whatever they are
        return np.nan
    centred = rewards - np.median(rewards)
    usual = np.argsort(np.abs(centred), kind="stable")[:most]
    for _ in range(_REFITS):
        errors = np.abs(terms @ np.linalg.lstsq(terms[usual], centred[usual])[0] - centred)
        usual = np.argsort(errors, kind="stable")[:most]
    if errors[usual].max() > _EXACT * centred.std():
        return np.nan
    return float(rewards[usual].max() + np.ptp(rewards[usual]))  # with room for actions not yet tried
