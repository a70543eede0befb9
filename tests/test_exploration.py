"""What lets the default recipes learn a task that pays seldom or late."""

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from rollouts import collect, estimate, learner_for, runner_for
from run_helpers import FORMAT_1

from acktr import ACKTR
from acktr.algorithm.curiosity import action_terms, highest_usual_reward
from acktr.algorithm.interface import UpdatePlan
from acktr.algorithm.losses import surrogate_loss
from acktr.common.actions import Actions
from acktr.config.presets import PRESETS, resolve_preset
from acktr.config.schedules import kl_share, least_kl_share
from acktr.train import present_discount

pytestmark = pytest.mark.usefixtures("elsewhere")
EXPLORING = ("curiosity", "sparse_noise", "barrier_coef", "horizon_to_outcome", "outcome_lambda")
EXPLORING += ("outcome_damping", "short_run_kl_share")


class Desert(gym.Env):
    """No action changes anything."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.look(), {}

    def look(self):
        return self.np_random.uniform(-1, 1, 2).astype(np.float32)

    def step(self, action):
        self.age += 1
        return self.look(), 0.0, False, self.age == 200, {}


class Rooms(Desert):
    """The first room is seen a hundred times for each four of the second, and the third pays."""

    observation_space, pays = gym.spaces.Discrete(3), False

    def look(self):
        return 2 if self.pays else int(self.age % 26 == 25)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(self.pays), *rest


class Landing(Desert):
    """An episode ends after 20 or 300 steps, and is paid at its end or throughout."""

    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, at_end=True):
        self.at_end = at_end

    def step(self, action):
        observation, *_ = super().step(action)
        ends = self.age == 300 or (self.age == 20 and self.np_random.random() < 0.5)
        return observation, self.np_random.normal() * (ends or not self.at_end), ends, False, {}


def test_without_any_reward_the_policy_stays_near_uniform():
    rows = []
    ACKTR(Desert).learn(callback=lambda metrics: rows.append(metrics) or metrics.nupdates < 60)
    assert rows[-1].policy_entropy > 1.1


def test_a_cost_of_acting_does_not_keep_the_car_from_the_flag():
    agent = ACKTR("MountainCarContinuous-v0", seed=1).learn(50_000)
    assert np.mean(agent.evaluate(4)) > 90


def test_the_barrier_pulls_at_an_action_that_has_died_out_but_not_at_an_illegal_one():
    runner, policy = runner_for(Desert, "discrete", rollout_steps=1)
    batch = estimate(runner, collect(runner)).batch.with_advantages(np.zeros(1, np.float32))
    batch = batch._replace(barrier=tf.constant([0.5]), masks=tf.constant([[True, True, True, False]]))
    logits = tf.Variable([[0.0, -40, -40, 5]])
    with tf.GradientTape() as tape:
        loss = surrogate_loss(
            policy, runner._settings, batch._replace(actions=tf.constant([[0]])), logits
        ).loss
    np.testing.assert_allclose(tape.gradient(loss, logits)[0], 0.5 * np.array([2, -1, -1, 0]) / 3, atol=1e-6)


@pytest.mark.parametrize(
    ("reward", "is_sparse"),
    [
        (lambda action, noise: 0 * noise + 1e6, True),
        (lambda action, noise: 7 - 0.1 * action**2 + 100 * (noise > 1.5), True),
        (lambda action, noise: -1e-6 * np.abs(action), True),
        (lambda action, noise: -(action**2) + 0.01 * noise, False),
        (lambda action, noise: np.maximum(noise, 0), False),
    ],
)
def test_rewards_are_sparse_if_the_actions_alone_explain_most(reward, is_sparse):
    actions, noise = np.random.default_rng(0).normal(size=(2, 512))
    terms = action_terms(Actions.of(gym.spaces.Box(-1, 1, (1,))), actions[:, None])
    rewards = reward(np.clip(actions, -1, 1), noise)
    usual = highest_usual_reward(rewards, terms)
    assert np.isfinite(usual) == is_sparse
    if is_sparse:
        assert np.array_equal(rewards > usual, rewards > reward(np.zeros(1), np.zeros(1)) + 1)


def test_novelty_is_one_over_the_root_of_the_visits_until_rewards_are_found(monkeypatch):
    runner, _ = runner_for(Rooms, "discrete", rollout_steps=104)
    rollout = collect(runner)
    curiosity = learner_for(runner, rollout).curiosity
    for visits in (1, 2):
        bonus = curiosity.bonus(rollout)
        assert bonus[25] - bonus[0] == pytest.approx((4 * visits) ** -0.5 - (100 * visits) ** -0.5, rel=0.2)
        assert bonus.mean() == pytest.approx(0, abs=1e-6)
    monkeypatch.setattr(Rooms, "pays", True)
    assert not np.any(curiosity.bonus(collect(runner))) and curiosity.need == 0


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_dense_rewards_and_pay_for_staying_alive_get_no_bonus(env):
    curious, plain = (ACKTR(env, num_envs=4, curiosity=c).learn(512).state.policy.arrays() for c in (1, 0))
    np.testing.assert_equal(curious, plain)


def test_only_a_new_policy_has_its_noise_raised():
    agent = ACKTR("MountainCarContinuous-v0", num_envs=2).learn(1)
    assert agent.state.policy.log_std.numpy() == 0
    agent.state.policy.log_std.assign([-2.0])
    agent.save("agent.zip")
    again = ACKTR("MountainCarContinuous-v0", num_envs=2, init_from="agent.zip").learn(1)
    assert again.state.policy.log_std.numpy() < -1.5
    assert resolve_preset("continuous", {"initial_log_std": -2}).sparse_noise == 0


def test_a_resumed_run_remembers_what_it_has_seen():
    ACKTR(Rooms, num_envs=1, rollout_steps=104).learn(208).save("agent.zip")
    arrays = ACKTR.load("agent.zip", env=Rooms).learn(104).state.snapshot(True).arrays
    assert arrays["optimizer/curiosity/inputs"].tolist() == [312, 312]


@pytest.mark.parametrize(("at_end", "horizon"), [(True, 300), (False, 100)])
def test_the_horizon_spans_the_longest_episode_if_its_end_is_what_pays(at_end, horizon):
    agent = ACKTR(lambda: Landing(at_end), num_envs=4, rollout_steps=256, stagger_episodes=False)
    agent.learn(callback=lambda metrics: metrics.nupdates < 3)
    assert 1 / (1 - present_discount(agent.state)) == pytest.approx(horizon)


def test_a_late_outcome_gets_its_own_lambda_and_the_whole_bound():
    runner, _ = runner_for(Landing, "continuous", count=8, critic_first=False, outcome_lambda=0.5)
    twin, _ = runner_for(Landing, "continuous", count=8, critic_first=False, gae_lambda=0.5, curiosity=0)
    rollout, plan = collect(runner), UpdatePlan(0, 0, 0.02, 10, 0.99, usual_variance=1e3, late_outcome=True)
    report = learner_for(runner, rollout).update(rollout, plan)
    assert report.advantage_variance == pytest.approx(
        estimate(twin, collect(twin)).advantages.var(), rel=1e-4
    )
    assert report.actor.kl == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize(("at_end", "damping"), [(True, 0.05), (False, 0.005)])
def test_a_late_outcome_damps_the_critic(at_end, damping):
    agent = ACKTR(lambda: Landing(at_end), num_envs=4, rollout_steps=256, stagger_episodes=False)
    agent.learn(callback=lambda metrics: metrics.nupdates < 3)
    stored = agent.state.snapshot(True).arrays["optimizer/critic/descent/damping/variable"]
    assert stored == pytest.approx(damping)


@pytest.mark.parametrize(("steps", "share"), [(1e3, 0.5), (2.5e5, 0.1), (1e6, 0.002)])
def test_a_calm_batch_keeps_more_of_the_bound_in_a_short_run(steps, share):
    settings = resolve_preset("continuous", {"steps": steps})
    assert kl_share(settings, 1e-9, 1, least_kl_share(settings)) == pytest.approx(share)


def test_other_presets_and_stored_runs_have_none_of_it():
    others = [resolve_preset(name, {}) for name in PRESETS.keys() - {"continuous", "discrete"}]
    stored = [ACKTR.load(FORMAT_1.parent / number / "run").settings for number in "12"]
    assert not any(getattr(settings, name) for settings in others + stored for name in EXPLORING)
