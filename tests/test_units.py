"""A task is learned alike whatever the units of its rewards, observations and actions."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import toy_envs
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from rollouts import collect, learner_for, runner_for

from acktr import ACKTR
from acktr.algorithm.advantages import discounted_sums
from acktr.common.normalizers import RunningMoments, with_steady_constants
from acktr.common.observations import Observations
from acktr.common.rewards import Lifetimes, RewardNormalizer, RewardUnits
from acktr.common.widening import too_narrow
from acktr.errors import CurvatureWarning

pytestmark = pytest.mark.usefixtures("elsewhere")
SCALES = st.integers(-15, 15).map(lambda power: 3.0 * 10.0**power)
OFFSETS = st.floats(-1e4, 1e4)  # in units of the scale


class Track(gym.Env):
    """Five steps, in each of which the action should follow the observation. Each side has its own units."""

    def __init__(self, reward=(1, 0), observation=(1, 0), action=(1, 0), terminates=False):
        self.reward, self.observation, self.action, self.terminates = reward, observation, action, terminates
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.action_space = spaces.Box(self.to(action, -1), self.to(action, 1), (1,), np.float64)

    @staticmethod
    def to(units, value):
        return units[0] * (value + units[1])

    def look(self):
        self.goal = self.np_random.uniform(-0.5, 0.5)
        return self.to(self.observation, np.array([self.goal, 9.81]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        self.time += 1
        reward = -abs(action[0] / self.action[0] - self.action[1] - self.goal)
        over = self.time == 5
        return (
            self.look(),
            self.to(self.reward, reward),
            over and self.terminates,
            over and not self.terminates,
            {},
        )


def actions_after_training(**units):
    env = Track(**units)
    agent = ACKTR(lambda: Track(**units), num_envs=8, rollout_steps=8, critic_hidden_sizes=[16]).learn(256)
    actions = agent.predict(env.to(env.observation, np.array([[-0.4, 9.81], [0.4, 9.81]])))
    return actions / env.action[0] - env.action[1]


@pytest.fixture(scope="module", params=[False, True], ids=["truncated", "terminated"])
def plain(request):
    actions = actions_after_training(terminates=request.param)
    assert actions[1] - actions[0] > 0.1
    return request.param, actions


@settings(max_examples=3)
@given(st.integers(1, 2**31))
def test_training_gives_the_same_policy_in_any_units(plain, seed):
    rng, (terminates, expected) = np.random.default_rng(seed), plain
    units = {
        side: (10 ** rng.uniform(-15, 15), rng.uniform(-1e4, 1e4))
        for side in ("reward", "observation", "action")
    }
    np.testing.assert_allclose(actions_after_training(terminates=terminates, **units), expected, atol=2e-3)


@given(SCALES, OFFSETS, st.integers(0, 99))
def test_normalised_rewards_do_not_depend_on_their_units(scale, offset, seed):
    rewards = np.random.default_rng(seed).normal(size=(3, 8, 2))
    ended, valid = np.zeros((8, 2), bool), np.ones((8, 2), bool)
    plain, other = RewardNormalizer(RewardUnits()), RewardNormalizer(RewardUnits())
    for batch in rewards:
        expected = plain(batch, ended, ended, valid, 0.99)
        np.testing.assert_allclose(
            other(scale * (batch + offset), ended, ended, valid, 0.99), expected, atol=1e-5
        )


def test_rare_large_rewards_stay_apart():
    rewards, ended = np.zeros((2, 1000, 2))
    rewards[-1], ended[-1] = [100, 70], 1
    scaled = RewardNormalizer(RewardUnits())(rewards, ended > 0, ended > 0, ended >= 0, 0.99)
    assert scaled[-1, 1] > 10
    first, second = scaled[-1] - scaled[0]
    assert first / second == pytest.approx(100 / 70)


@pytest.mark.parametrize("constant", [-1.0, 0.0, 1e6])
def test_a_constant_reward_is_a_small_cost_until_there_is_a_signal(constant):
    rewards, never, always = np.full((32, 16), constant), np.zeros((32, 16), bool), np.ones((32, 16), bool)
    normalize = RewardNormalizer(RewardUnits())
    np.testing.assert_allclose(normalize(rewards, never, never, always, 0.99), -0.03, rtol=1e-6)
    rewards[0, 0] += 1
    assert normalize(rewards, never, never, always, 0.99)[0, 0] > 1


def test_acrobots_distant_goal_is_found_on_every_seed():
    for seed in range(5):
        agent, rows = ACKTR("Acrobot-v1", seed=seed, steps=300_000), []
        agent.learn(20_000, callback=rows.append)
        assert rows[-1].eprewmean > -300  # it is −500 if the goal is never reached


def test_the_centre_follows_the_rewards_until_lifetimes_vary():
    units, never, always = RewardUnits(), np.zeros((32, 16), bool), np.ones((32, 16), bool)
    normalize = RewardNormalizer(units)
    centred = [
        normalize(np.full((32, 16), r), never, never, always, 0.99).mean() for r in [-5.0] + [3.0] * 50
    ]
    assert centred[1] > 0.01 > 1e-6 > abs(centred[-1])
    units.lifetimes = Lifetimes(10, 20)
    normalize(np.full((32, 16), 9.0), never, never, always, 0.99)
    assert units.offset + units.progress == pytest.approx(3, abs=1e-3)


@given(st.floats(0, 1), st.integers(1, 500), OFFSETS)
def test_where_lifetimes_vary_centring_changes_no_advantage(gamma, shortest, offset):
    units, rng = RewardUnits(), np.random.default_rng(0)
    units.offset, units.lifetimes = offset, Lifetimes(shortest, 1000)
    (rewards, values, after), terminal = rng.normal(size=(3, 9, 2)), rng.random((9, 2)) < 0.3
    shift = offset * min(shortest, 1 / max(1 - gamma, 1e-9))

    def advantages(rewards, shift):
        errors = rewards + gamma * (after - shift) * ~terminal - (values - shift)
        return discounted_sums(errors, terminal, gamma * 0.9)

    centred = units.centred(rewards, terminal, gamma)
    np.testing.assert_allclose(advantages(centred, shift), advantages(rewards, 0), atol=1e-6)


@pytest.mark.parametrize(
    ("lengths", "truncate", "vary"),
    [((3, 3), False, False), ((3, 5), True, False), ((3, 5), False, True), ((3, -1), False, True)],
)
def test_a_reward_for_staying_alive_is_kept_only_where_lifetimes_vary(lengths, truncate, vary):
    envs = gym.vector.SyncVectorEnv([lambda n=n: toy_envs.Counter(n, truncate) for n in lengths])
    runner, _ = runner_for(envs, count=2, rollout_steps=8)
    _, earned = learner_for(runner).scale_rewards(collect(runner), 0.99)
    assert set(earned) == {3 if vary else 0}


@given(SCALES, OFFSETS)
def test_standardised_observations_do_not_depend_on_their_units(scale, offset):
    rows = np.c_[np.random.default_rng(0).normal(size=500), np.full(500, 0.3), np.arange(500) == 7]
    found = []
    for batch in (rows, scale * (rows + offset)):
        moments = RunningMoments((3,))
        assert not moments.standardize(batch).any()  # before the first rollout
        moments.update(batch)
        found.append(moments.standardize(batch))
    np.testing.assert_allclose(*found, atol=1e-4)
    assert not found[1][:, 1].any()


def test_rare_large_observations_stay_apart():
    rows, moments = np.r_[np.zeros(998), 70, 100][:, None], RunningMoments((1,))
    moments.update(rows)
    scores = (rows[-2:, 0] - rows.mean()) / rows.std()
    np.testing.assert_allclose(moments.standardize(rows)[-2:, 0], 10 + np.log1p(scores - 10), rtol=1e-6)


def test_a_constant_that_is_only_sometimes_rounded_is_constant_but_a_fine_signal_is_not():
    rows = np.array([[9.81, 1e9 + 1, 1e7], [np.float32(9.81), 1e9 + 2, 1e7 + 1]], float)
    assert np.ptp(with_steady_constants(rows), axis=0).tolist() == [0, 1, 1]


def test_the_first_rollout_is_counted_once():
    agent = ACKTR(toy_envs.Counter, num_envs=2, rollout_steps=4).learn(16)
    assert agent.state.policy.preprocessor.moments["observation"].count == 16


class Aim(gym.Env):
    """One step. Beside a constant, the observation says whether the best action is a tenth less or more."""

    observation_space = spaces.Box(-20, 20, (2,))

    def __init__(self, low, high, best):
        self.action_space, self.best = spaces.Box(low, high, (1,)), best

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = np.float32([self.np_random.choice([-1, 1]), 9.81])
        return self.seen, {}

    def step(self, action):
        return self.seen, -abs(action[0] - self.best * (1 + self.seen[0] / 10)), True, False, {}


@pytest.mark.parametrize(
    ("low", "high", "best"), [(0, np.inf, 50), (-np.inf, np.inf, -1000), (-np.inf, -100, -300)]
)
def test_an_action_without_a_bound_finds_a_far_optimum_and_acts_alike_everywhere(low, high, best):
    agent = ACKTR(lambda: Aim(low, high, best), critic_hidden_sizes=[16]).learn(40_000)
    rows = [[-1, 9.81], [1, 9.81], [30, 9.81]]
    actions = agent.predict(rows)
    np.testing.assert_allclose(actions[:2, 0], [0.9 * best, 1.1 * best], rtol=0.05)
    agent.save("agent.zip")
    agent.export("policy.onnx")
    [exported] = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": np.float32(rows)})
    for other in (agent.predict(np.float32(rows)), ACKTR.load("agent.zip").predict(rows), exported):
        np.testing.assert_allclose(other, actions, rtol=1e-4)


def test_only_an_action_whose_optimum_is_far_beyond_its_noise_is_widened():
    rng = np.random.default_rng(0)
    noise, sides = rng.normal(size=(4000, 4)), rng.choice([-1, 1], 4000)
    best = np.c_[np.full(4000, 8), np.full(4000, 1), 8 * sides]  # the fourth action has no effect
    advantages = -np.square(noise[:, :3] - best).sum(axis=1)
    means = np.ones((4000, 4)) * sides[:, None]
    assert too_narrow(means, noise, advantages - advantages.mean()).tolist() == [True, False, True, False]


@pytest.mark.parametrize(
    ("low", "high", "dtype"), [(-1, 1, np.float32), (0, 65535, np.uint16), (5, 6, np.float64)]
)
def test_an_image_gives_the_same_inputs_in_any_range(low, high, dtype):
    def rescaled():
        space = spaces.Box(low, high, (38, 41, 1), dtype)
        return gym.wrappers.TransformObservation(
            toy_envs.Sides(), lambda image: dtype(low + image / 255 * (high - low)), space
        )

    options = {"rollout_steps": 4, "network": "cnn_small"}
    plain, other = (collect(runner_for(env, "images", 4, **options)[0]) for env in (toy_envs.Sides, rescaled))
    np.testing.assert_array_equal(other.actions, plain.actions)
    np.testing.assert_allclose(other.values, plain.values, atol=1e-3)


def test_a_number_beside_an_image_keeps_its_precision():
    space = spaces.Dict(clock=spaces.Box(0, np.inf, (), np.float64), image=toy_envs.Sides.observation_space)
    packed = Observations.of(space).pack({"clock": 1e9 + 1, "image": space["image"].sample()})
    assert packed[0] == 1e9 + 1


def test_a_factor_that_keeps_only_its_diagonal_does_not_let_the_kl_past_its_bound():
    seen = []
    agent = ACKTR(
        toy_envs.Sides, num_envs=8, rollout_steps=21, network="cnn_small", max_factor_size=8, momentum=0
    )
    with pytest.warns(CurvatureWarning, match="only its diagonal"):
        agent.learn(168 * 4, callback=seen.append)
    assert all(0 < metrics.kl < 2 * metrics.max_kl for metrics in seen)
