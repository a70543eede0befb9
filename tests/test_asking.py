"""`value`, `probabilities`, and evaluations in another environment."""

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from reporting_envs import Bandit, Reporting

from acktr import ACKTR
from acktr.common.ages import AgeModel
from acktr.errors import InputError
from acktr.runtime.team import ALONE

pytestmark = pytest.mark.usefixtures("elsewhere")
GAMMA, STEPS = 0.8, np.arange(6)


class Corridor(gym.Env):
    """It shows how many steps are left, and pays 100 and 20 for each of those. Actions change nothing."""

    observation_space = gym.spaces.Box(0, 6, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, kind):
        self.kind = kind

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(1, 7)) if self.kind == "varying" else 6
        return np.float32([self.left]), {}

    def step(self, action):
        reward, self.left = 100.0 + 20 * self.left, self.left - 1
        if self.kind == "endless":
            self.left = self.left or 6
        return np.float32([self.left]), reward, not self.left, False, {}


@pytest.mark.parametrize("kind", ["fixed", "varying", "endless"])
def test_the_value_is_the_true_discounted_return(kind):
    def truth(left):
        coming = [*range(left, 0, -1), *[*range(6, 0, -1)] * (30 if kind == "endless" else 0)]
        return sum(GAMMA**t * (100 + 20 * n) for t, n in enumerate(coming))

    # A rollout holds whole laps, or the rewards' centre would swing from one to the next.
    agent = ACKTR(lambda: Corridor(kind), gamma=GAMMA, reward_scale=0.1, num_envs=8, rollout_steps=18)
    agent.learn(40 * 144).save("agent.zip")
    states, expected = np.arange(1.0, 7)[:, None], [truth(left) for left in range(1, 7)]
    # The values of an endless task differ by only 100, so the tolerance is well below that.
    np.testing.assert_allclose(ACKTR.load("agent.zip").value(states), expected, atol=8)
    assert agent.value(states[0]) == pytest.approx(agent.value(states)[0]) and agent.gamma == GAMMA


def test_an_age_that_no_observation_shows_is_spread_over_the_episode():
    ages, rng, model = np.arange(1000) % 100, np.random.default_rng(0), AgeModel()
    model.update([rng.normal(size=(1000, 2))], ages, np.ones(1000, bool), ALONE)
    np.testing.assert_allclose(model.likely_ages([np.zeros((1, 2))])[0], np.arange(6.25, 100, 12.5), atol=1.5)


def test_the_probabilities_are_those_that_actions_are_sampled_with():
    space = gym.spaces.MultiDiscrete([2, 3])
    agent = ACKTR(lambda: Bandit(lambda *_: 0, space), policy_gain=9, normalize_observations=False)
    mask, many = [True, True, True, False, True], np.full((20_000, 1), 0.5)
    probabilities, actions = agent.probabilities([0.5], mask), agent.predict(many, False, mask)
    counted = np.r_[np.bincount(actions[:, 0]), np.bincount(actions[:, 1])] / len(many)
    np.testing.assert_allclose(probabilities, counted, atol=0.012)
    assert probabilities[3] == 0 and np.ptp(probabilities[[0, 1, 2, 4]]) > 0.1
    assert agent.probabilities(many[:4]).shape == (4, 5)
    with pytest.raises(InputError, match="Continuous actions have no probabilities"):
        ACKTR(toy_envs.Echo).probabilities([100])


def test_asking_an_actor_leaves_its_memory_alone():
    agent = ACKTR(
        Reporting, recurrent="gru", policy_gain=3, normalize_observations=False, normalize_rewards=False
    )
    with pytest.raises(InputError, match="memory, which value would lose"):
        agent.value([1])
    actor = agent.actor()
    first = actor.value([1]), actor.probabilities([1])[0]
    assert (actor.value([1]), actor.probabilities([1])[0]) == first
    actor([1])
    assert actor.value([1]) != first[0] and actor.probabilities([1])[0] != first[1]


def test_an_agent_is_evaluated_in_another_environment():
    agent = ACKTR(Reporting, env_kwargs={"length": 4, "level": 2}, wrappers=["ClipReward(max_reward=5)"])
    assert agent.evaluate(1) == [8]
    assert agent.evaluate(1, env_kwargs={"level": 3}) == [12]
    assert agent.evaluate(1, env=lambda: Reporting(level=9)) == [15]  # within the wrapper
    assert agent.evaluate(1, env="reporting_envs:Reporting", env_kwargs={"length": 2}) == [2]
    assert agent.evaluate(2, env=Reporting(level=9)) == [27, 27]  # ready-made, and so as it is
    assert agent.evaluate(1) == [8]
    with pytest.raises(InputError, match=r"trained on .*\(1,\), but this environment has .*\(4,\)"):
        agent.evaluate(env="CartPole-v1")
    by_id = ACKTR("toy_envs:Counter-v0", wrappers=["ClipReward(max_reward=1)"])
    assert by_id.evaluate(1, env_kwargs={"length": 2}) == [2]
