"""The ACKTR update (Wu et al., 2017): an actor-critic step along the natural gradient, in a trust region."""

from typing import Any

import numpy as np

from acktr.algorithm.actors import PolicyGradientActor
from acktr.algorithm.advantages import estimate_advantages, standardize
from acktr.algorithm.buffer import ReplayBuffer
from acktr.algorithm.critics import Critic, JointCritic, ValueCritic
from acktr.algorithm.curiosity import Curiosity
from acktr.algorithm.interface import UpdatePlan, UpdateReport
from acktr.algorithm.rewards import RewardScaler
from acktr.algorithm.setup import Setup
from acktr.algorithm.transitions import Transitions
from acktr.config.schedules import critic_lambda, kl_share
from acktr.curvature.state import by_path
from acktr.runner import Rollout


class OnPolicyLearner:
    """A `Learner` that uses each rollout once."""

    buffer: ReplayBuffer | None = None

    def __init__(self, setup: Setup) -> None:
        self.settings, self.team = setup.settings, setup.team
        self.scale_rewards = RewardScaler(setup)
        self.actor = PolicyGradientActor(setup)
        self.critic: Critic = JointCritic(setup) if setup.settings.is_joint else ValueCritic(setup)
        self.curiosity = Curiosity(setup) if setup.settings.is_curious else None
        self._units = setup.policy.reward_units

    def update(self, rollout: Rollout, plan: UpdatePlan) -> UpdateReport:
        """One update on N transitions. Rewards, values, returns and advantages are [N]."""
        actor, critic, settings, gamma = self.actor, self.critic, self.settings, plan.gamma
        is_first = not self._units.returns.count  # of these weights, whichever run they are from
        rewards, unscaled_rewards = self.scale_rewards(rollout, gamma)
        if self.curiosity:
            rewards = rewards + settings.curiosity * plan.exploring * self.curiosity.bonus(rollout)

        # The critic's targets are λ-returns: Rₜ = V(sₜ) + Aₜ.
        values = critic.values(rollout)
        target_lambda = critic_lambda(settings, gamma)
        returns = values.now + estimate_advantages(rollout, rewards, values, gamma, target_lambda)
        batch = Transitions.of(rollout, returns, settings, plan.exploring)

        # A few outcomes make noisy targets, which a lightly damped critic would learn by heart.
        critic.use_outcome_damping(plan.late_outcome)

        # While this block runs, the critic takes Gauss-Newton steps on ½ mean((V − R)²).
        with critic.fitting(batch, plan.new_statistics) as fit:
            if plan.new_statistics:  # some presets renew the curvature only now and then
                # A layer's Fisher is F ≈ E[aaᵀ] ⊗ E[ggᵀ], with its inputs a and its outputs' gradients g.
                actor.update_statistics(batch)
            if settings.critic_first:
                values = critic.fitted_values(rollout)  # waits, so that a better critic judges the actions

            # Aₜ = δₜ + γλ Aₜ₊₁, where δₜ = rₜ + γ V(sₜ₊₁) − V(sₜ).
            heeds_outcomes = plan.late_outcome and settings.outcome_lambda > 0
            actor_lambda = settings.outcome_lambda if heeds_outcomes else settings.gae_lambda
            advantages = estimate_advantages(rollout, rewards, values, gamma, actor_lambda)
            advantages, variance = standardize(advantages, rollout.valid, settings, self.team)
            batch = batch.with_advantages(advantages)

            # A batch whose advantages vary more than usual gets more of the bound on the KL.
            # But the few in which an outcome is paid would leave too little for the many that lead up to it.
            max_kl = plan.max_kl * (
                1
                if heeds_outcomes
                else kl_share(settings, variance, plan.usual_variance, plan.least_kl_share)
            )

            # θ ← θ − η F⁻¹∇L, where L = −mean(A log π) and η = min(rate, √(2 max_kl / ∇Lᵀ F⁻¹ ∇L)).
            # `Descent` in curvature/descent.py has these formulas.
            gradient = actor.gradient(batch, rollout.activations)
            step = actor.descend(batch, gradient, max_kl, plan.learning_rate)

        if is_first and self.curiosity and self.curiosity.need == 1:
            actor.raise_noise(settings.sparse_noise)  # with little, a cost of acting ends the search at once
        if not step.skip:  # an action with no bounds gets a larger unit if its best value lies far away
            actor.widen_unbounded_actions(rollout, advantages)
        return UpdateReport.of(rollout, step, fit.result(), variance, returns, unscaled_rewards)

    def build(self, rollout: Rollout) -> None:
        """Creates the optimizers' variables without learning, so that a checkpoint can fill them."""
        batch = Transitions.of(rollout, np.zeros_like(rollout.values), self.settings)
        self.actor.build(batch)
        self.critic.build(batch)
        if self.curiosity:
            self.curiosity.build(rollout)

    def state(self) -> dict[str, Any]:
        curiosity = self.curiosity.state() if self.curiosity else {}
        return by_path(actor=self.actor.state(), critic=self.critic.state(), curiosity=curiosity)
