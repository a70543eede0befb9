"""Vector environments of other libraries, and unusual ones of Gymnasium's."""

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from rollouts import collect, counter_rollout, runner_for
from test_calling import ages_at_step_32

from acktr import ACKTR
from acktr.common.vector import EnvironmentFault
from acktr.errors import InputError

TRUNCATED = [3 + (3 + (3 + 130 / 2) / 2) / 2, 3 + (3 + 130 / 2) / 2, 3 + 130 / 2]  # see `counter_rollout`


class VecEnv:
    """As Stable-Baselines3's DummyVecEnv."""

    def __init__(self, factory, count):
        self.envs, self.num_envs, self.seeds = [factory() for _ in range(count)], count, [None] * count
        self.observation_space, self.action_space = self.envs[0].observation_space, self.envs[0].action_space
        self.reset_infos = [{}] * count

    def seed(self, seed):
        self.seeds = range(seed, seed + self.num_envs)

    def has_attr(self, name):
        return hasattr(self.envs[0], name)

    def get_attr(self, name):
        return [getattr(env, name) for env in self.envs]

    def env_method(self, name, indices=None):
        return [getattr(self.envs[index], name)() for index in indices or range(self.num_envs)]

    def reset(self):
        return np.array([env.reset(seed=seed)[0] for env, seed in zip(self.envs, self.seeds, strict=True)])

    def step_async(self, actions):
        raise NotImplementedError

    def step(self, actions):
        rows = []
        for env, action in zip(self.envs, actions, strict=True):
            observation, reward, terminated, truncated, info = env.step(action)
            if terminated or truncated:
                info = {"terminal_observation": observation, "TimeLimit.truncated": not terminated}
                observation = env.reset()[0]
            rows.append((observation, reward, terminated or truncated, info))
        *arrays, infos = zip(*rows, strict=True)
        return *map(np.array, arrays), infos


class SuperSuits(gym.vector.VectorEnv):
    """It has one environment's spaces, a list of infos, and flags as bytes."""

    def __init__(self, factory):
        self.inner, self.num_envs = VecEnv(factory, 1), 1
        self.observation_space, self.action_space = self.inner.observation_space, self.inner.action_space

    def reset(self, seed=None, options=None):
        return self.inner.reset(), [{}]

    def step(self, actions):
        observations, rewards, done, infos = self.inner.step(actions)
        return observations, rewards, np.uint8([0]), np.uint8(done), list(infos)


class WithoutLastObservations(gym.vector.VectorWrapper):
    def step(self, actions):
        return *self.env.step(actions)[:4], {}


def gyms(factory):
    import gym as old

    class Old(old.Env):
        observation_space, action_space = old.spaces.Box(0, np.inf, (1,)), old.spaces.Discrete(2)

        def __init__(self):
            inner = factory()
            self.reset, self.step = inner.reset, inner.step

    return old.vector.SyncVectorEnv([Old])


@pytest.mark.parametrize("make", [lambda factory: VecEnv(factory, 1), SuperSuits, gyms])
def test_a_time_limit_bootstraps_from_the_true_last_observation(make):
    _, report = counter_rollout(make(lambda: toy_envs.Counter(truncate=True)))
    np.testing.assert_allclose(report.returns[:6], TRUNCATED * 2)


def test_a_vec_env_gets_the_seed_and_its_masks_hold():
    class Gate(toy_envs.Echo):
        action_space = gym.spaces.Discrete(2)

        def action_masks(self):
            return [self.sign < 0, self.sign > 0]

        def step(self, action):
            return np.float32([100]), 0.0, True, False, {}

    def play():
        return collect(runner_for(VecEnv(Gate, 2), count=2, rollout_steps=20)[0])

    first, again = play(), play()
    np.testing.assert_array_equal(first.observations, again.observations)
    np.testing.assert_array_equal(first.actions, first.observations > 100)


def test_a_vec_envs_episodes_are_staggered():
    assert ages_at_step_32(VecEnv(lambda: toy_envs.Counter(16, True), 4)) == [0, 4, 8, 12]


def test_a_last_observation_is_needed_only_at_a_time_limit():
    def rollout(truncate):
        envs = toy_envs.vector_of([lambda: toy_envs.Counter(3, truncate)], gym.vector.AutoresetMode.SAME_STEP)
        return counter_rollout(WithoutLastObservations(envs))[1]

    np.testing.assert_allclose(rollout(False).returns[:3], [5.25, 4.5, 3])
    with pytest.raises(EnvironmentFault, match=r"put that in info\['final_obs'\]"):
        rollout(True)


class VecNormalize:
    ret_rms = obs_rms = object()
    training = norm_obs = norm_reward = True

    def __init__(self, venv):
        self.venv = venv

    def __getattr__(self, name):
        return getattr(self.venv, name)


def sync(factory):
    return gym.vector.SyncVectorEnv([factory] * 2)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: gym.wrappers.NormalizeObservation(toy_envs.Counter()), "NormalizeObservation"),
        (lambda: sync(lambda: gym.wrappers.NormalizeReward(toy_envs.Counter())), "NormalizeReward"),
        (lambda: gym.wrappers.vector.NormalizeObservation(sync(toy_envs.Counter)), "NormalizeObservation"),
        (lambda: gym.wrappers.vector.NormalizeReward(sync(toy_envs.Counter)), "NormalizeReward"),
        (lambda: VecNormalize(VecEnv(toy_envs.Counter, 2)), "VecNormalize"),
    ],
)
def test_a_normalising_wrapper_is_refused_unless_it_is_frozen(make, name):
    env = make()
    with pytest.raises(InputError, match=f"Remove the wrapper {name}.*normalize_observations"):
        ACKTR(env)
    for wrapper in env.envs if isinstance(env, gym.vector.SyncVectorEnv) else [env]:
        wrapper.training = wrapper.update_running_mean = False
    assert ACKTR(env).steps == 0
