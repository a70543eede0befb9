"""ACKTR as a subclass of Stable-Baselines3's A2C. It needs that package, and the extras torch and mujoco."""

from typing import Any

import torch
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize
from torch.distributions import Bernoulli, Independent, Normal

from acktr.torch import KFAC


class ACKTR(A2C):
    """The actor takes one natural-gradient step on each rollout, and the critic a few Gauss-Newton steps."""

    def __init__(
        self, policy: Any, env: Any, max_kl: float = 0.04, critic_steps: int = 4, **options: Any
    ) -> None:
        self.max_kl, self.critic_steps = max_kl, critic_steps
        own = {"share_features_extractor": False, "log_std_init": -0.8}
        options["policy_kwargs"] = own | options.get("policy_kwargs", {})
        defaults = {"n_steps": 32, "gae_lambda": 0.9, "learning_rate": 10.0, "use_rms_prop": False}
        super().__init__(policy, env, **defaults | options)

    def _setup_model(self) -> None:
        super()._setup_model()
        net = self.policy
        critics = torch.nn.ModuleList([net.vf_features_extractor, net.mlp_extractor.value_net, net.value_net])
        actors = [p for p in net.parameters() if p not in set(critics.parameters())]
        shared: dict[str, Any] = {"stats_decay": 0.9, "decompose_every": 3, "seed": self.seed or 0}
        net.optimizer = KFAC(net, params=actors, damping=0.1, momentum=0, measure_kl=True, **shared)
        self.critic_optimizer = KFAC(critics, lr=0.3, max_kl=0.02, damping=0.005, momentum=0.5, **shared)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "critic_optimizer"], []

    def train(self) -> None:
        net, actor, critic = self.policy, self.policy.optimizer, self.critic_optimizer
        net.set_training_mode(True)
        [batch] = self.rollout_buffer.get(batch_size=None)
        advantages = (batch.advantages - batch.advantages.mean()) / (batch.advantages.std() + 1e-8)
        self._update_learning_rate(actor)
        actor.param_groups[0]["max_kl"] = self.max_kl * max(self._current_progress_remaining, 0.05)

        policy = net.get_distribution(batch.observations)
        actor.update_statistics(as_prediction(policy.distribution))
        log_prob = policy.log_prob(batch.actions.squeeze(1) if not self.action_space.shape else batch.actions)
        actor.zero_grad()
        (-(advantages * log_prob + self.ent_coef * policy.entropy()).mean()).backward()
        actor.step(lambda: as_prediction(net.get_distribution(batch.observations).distribution))

        for step in range(self.critic_steps):
            value = Normal(net.predict_values(batch.observations).flatten(), 1)
            if step == 0:
                critic.update_statistics(value)
            critic.zero_grad()
            (-value.log_prob(batch.returns).mean()).backward()
            critic.step()
        self._n_updates += 1
        self.logger.record("train/kl", float(actor.last_step.kl))


def as_prediction(distribution: Any) -> Any:
    """The log-probabilities of an action's elements are summed, which `Independent` says."""
    return Independent(distribution, 1) if isinstance(distribution, Normal | Bernoulli) else distribution


def main(env_id: str = "HalfCheetah-v5", steps: int = 300_000, seed: int = 0) -> float:
    envs = VecNormalize(make_vec_env(env_id, n_envs=16, seed=seed))
    model = ACKTR("MlpPolicy", envs, seed=seed).learn(steps)
    envs.training = False
    return float(evaluate_policy(model, envs, n_eval_episodes=16)[0])


if __name__ == "__main__":
    print(f"The mean return is {main():.0f}.")
