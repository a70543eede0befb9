"""ACKTR in one file of PyTorch, for tasks with discrete actions. It needs the extra torch."""

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Normal

from acktr.torch import KFAC

ENVIRONMENTS, ROLLOUT_STEPS, GAMMA, LAMBDA = 16, 32, 0.99, 0.95


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


def tensor(array: np.ndarray) -> Tensor:
    return torch.as_tensor(array, dtype=torch.float32)


class Agent:
    def __init__(self, observation_size: int, action_count: int) -> None:
        self.actor, self.critic = mlp(observation_size, action_count), mlp(observation_size, 1)
        self.actor_kfac = KFAC(self.actor, lr=10, max_kl=0.01, damping=0.1, momentum=0, measure_kl=True)
        self.critic_kfac = KFAC(self.critic, lr=0.3, max_kl=0.02, momentum=0.5)

    def policy(self, observations: Tensor) -> Categorical:
        return Categorical(logits=self.actor(observations))

    def value(self, observations: Tensor) -> Tensor:
        return self.critic(observations).squeeze(-1)

    def update(self, observations: Tensor, actions: Tensor, advantages: Tensor, returns: Tensor) -> None:
        # The natural policy gradient, scaled until its measured KL meets the bound.
        policy = self.policy(observations)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        self.actor_kfac.zero_grad()
        self.actor_kfac.update_statistics(policy)
        (-(advantages * policy.log_prob(actions)).mean()).backward()
        self.actor_kfac.step(lambda: self.policy(observations))

        # Under a unit Gaussian, the critic's natural gradient is the Gauss-Newton step.
        for _ in range(4):
            value = Normal(self.value(observations), 1)
            self.critic_kfac.zero_grad()
            self.critic_kfac.update_statistics(value)
            (-value.log_prob(returns).mean()).backward()
            self.critic_kfac.step()


@torch.no_grad()
def collect(agent: Agent, envs: gym.vector.VectorEnv, now: np.ndarray) -> tuple[list[Tensor], np.ndarray]:
    """The arguments of `Agent.update`, each [steps · environments, ...], and the next observations."""
    steps = []
    for _ in range(ROLLOUT_STEPS):
        actions = agent.policy(tensor(now)).sample()
        following, rewards, terminated, truncated, info = envs.step(actions.numpy())
        reached, ended = following.copy(), terminated | truncated
        for index in np.flatnonzero(ended):  # it has already begun its next episode
            reached[index] = info["final_obs"][index]
        steps.append([tensor(now), actions, *map(tensor, (rewards, reached, ~terminated, ~ended))])
        now = following
    observations, actions, rewards, reached_states, is_alive, goes_on = map(
        torch.stack, zip(*steps, strict=True)
    )
    values = agent.value(observations)
    advantages = rewards + GAMMA * is_alive * agent.value(reached_states) - values
    for t in reversed(range(ROLLOUT_STEPS - 1)):
        advantages[t] += GAMMA * LAMBDA * goes_on[t] * advantages[t + 1]
    return [each.flatten(0, 1) for each in (observations, actions, advantages, values + advantages)], now


def main(env_id: str = "CartPole-v1", steps: int = 100_000, seed: int = 0) -> float:
    """Returns the mean return of the last 20 episodes."""
    torch.manual_seed(seed)
    plain = gym.make_vec(env_id, ENVIRONMENTS, "sync", {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP})
    scores = gym.wrappers.vector.RecordEpisodeStatistics(plain, buffer_length=20)
    envs = gym.wrappers.vector.NormalizeReward(scores, GAMMA)
    now, _ = envs.reset(seed=seed)
    assert isinstance(envs.single_action_space, gym.spaces.Discrete)
    agent = Agent(now.shape[1], int(envs.single_action_space.n))
    for _ in range(steps // (ENVIRONMENTS * ROLLOUT_STEPS)):
        batch, now = collect(agent, envs, now)
        agent.update(*batch)
    return float(np.mean(scores.return_queue))


if __name__ == "__main__":
    print(f"The mean return is {main():.0f}.")
