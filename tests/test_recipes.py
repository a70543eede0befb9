"""The paper's recipes and the first-order baselines, against their formulas."""

import ctypes.util

import numpy as np
import pytest
import tensorflow as tf
import toy_envs
from rollouts import PLAIN, collect, counter_rollout, estimate, learner_for, runner_for
from run_helpers import column

from acktr import ACKTR
from acktr.algorithm.interface import Skip, UpdatePlan
from acktr.algorithm.minimizers import FirstOrder
from acktr.cli import main
from acktr.common.task import Task
from acktr.config.fitting import make_task, settings_for
from acktr.config.presets import resolve_preset
from acktr.config.schedules import rate_change
from acktr.config.settings import Settings

pytestmark = pytest.mark.usefixtures("elsewhere")


def test_a_batch_of_whole_episodes_ends_with_one_unless_that_takes_too_long():
    assert len(counter_rollout(toy_envs.Counter, whole_episodes=True)[1].returns) == 9
    assert len(counter_rollout(lambda: toy_envs.Counter(-1), whole_episodes=True)[1].returns) == 14


def test_the_critic_may_learn_plain_returns_while_the_advantages_are_gaes():
    options = {"gae_lambda": 0, "critic_targets": "returns", "rollout_steps": 3, "usual_kl_share": 0.5}
    _, report = counter_rollout(toy_envs.Counter, **options)
    np.testing.assert_allclose(report.returns, [5.25, 4.5, 3])
    assert report.advantage_variance == pytest.approx(np.var([3 + 55 - 100, 3 + 60 - 110, 3 - 120]))


def test_the_papers_inputs_are_the_previous_observation_the_policy_and_the_time():
    class Continuous(toy_envs.Counter):
        action_space = toy_envs.Echo.action_space

    runner, policy = runner_for(Continuous, **PLAIN, paper_inputs=True, rollout_steps=4, policy_gain=1)
    rollouts = [collect(runner) for _ in range(2)]
    now, before, extra = map(np.concatenate, zip(*(r.inputs + r.context for r in rollouts), strict=True))
    assert (now.ravel().tolist(), before.ravel().tolist()) == (
        [0, 1, 2, 0, 1, 2, 0, 1],
        [0, 0, 1, 0, 0, 1, 0, 0],
    )
    means, values = policy.networks.outputs_and_values([now, before, extra], None)
    np.testing.assert_allclose(extra, np.c_[means, np.full(8, np.exp(-0.8)), now / 10, np.ones(8)], atol=1e-6)
    np.testing.assert_allclose(values[:, 0], np.concatenate([r.values for r in rollouts]), atol=1e-6)


@pytest.mark.parametrize("reward_scale", [1, 1000], ids=["within the clip", "clipped"])
def test_the_papers_recipe_takes_the_steps_of_the_2017_code(reward_scale):
    linear = {"hidden_sizes": (), "critic_hidden_sizes": (), "cold_steps": 0, "critic_cold_steps": 0}
    own = {"rollout_steps": 40, "reward_scale": reward_scale, "initial_log_std": -1}
    runner, policy = runner_for(toy_envs.Echo, "paper-mujoco", **own, **linear)
    rollout = collect(runner)
    returns, advantages, _ = estimate(runner, rollout)
    x = np.c_[(*rollout.inputs, *rollout.context, np.ones(40))].astype(float)

    def weights():
        return np.r_[
            policy.networks.value_head.kernel.numpy()[:, 0], policy.networks.value_head.bias.numpy()
        ].astype(float)

    start, velocity, clips = weights(), 0, []
    expected, decayed = start.copy(), np.r_[np.ones(len(start) - 1), 0]
    for _ in range(25):
        gradient = 2 * x.T @ (x @ expected - returns) / 40 + 3e-4 * decayed * expected
        u = np.linalg.solve(4 * x.T @ x / 40 + (0.1 + 3e-4) * np.eye(len(start)), gradient)
        clips.append(min(1, np.sqrt(0.3 / (0.001**2 * u @ gradient))))
        velocity = 0.9 * velocity + clips[-1] * u
        expected -= 0.001 * (1 - 0.9) * velocity
    report = learner_for(runner, rollout).update(rollout, UpdatePlan(0, 0, 0.005, 0.03, 0.99))
    assert (min(clips) < 1) == (reward_scale > 1)
    np.testing.assert_allclose(weights() - start, expected - start, rtol=0.01, atol=1e-6)

    # d log π / d log σ is ε² − 1. stable-baselines 2.10.2's optimizer gives the authors' graph 2 / (N σ²).
    advantages, std = (advantages - advantages.mean()) / advantages.std(), np.exp(-1)
    ascent = np.mean(advantages * (((rollout.actions[:, 0] - rollout.context[1][:, 0]) / std) ** 2 - 1))
    step = 0.03 * 0.1 * report.actor.scale * ascent / (2 / (40 * std**2) + 0.0103)
    assert policy.log_std.numpy() + 1 == pytest.approx(step, rel=0.01)


@pytest.mark.parametrize(
    ("rate", "kl", "following"),
    [
        (0.03, 0.0041, 0.02),
        (0.03, 0.0039, 0.03),
        (0.03, 0.0011, 0.03),
        (0.03, 0.0009, 0.045),
        (0.9, 0, 1),
        (1.2e-8, 1, 1e-8),
    ],
)
def test_the_rate_adapts_to_the_measured_kl(rate, kl, following):
    assert rate * rate_change(resolve_preset("paper-mujoco", {}), rate, kl) == pytest.approx(
        following, rel=1e-9, abs=0
    )
    assert rate_change(Settings(), rate, kl) == 1


@pytest.mark.parametrize(("preset", "rate"), [("paper-mujoco", 0.03), ("a2c", 7e-4)])
def test_the_measured_kl_holds_the_change_of_the_noise(preset, rate):
    runner, policy = runner_for(toy_envs.Echo, preset, rollout_steps=200)
    rollout = collect(runner)
    report = learner_for(runner, rollout).update(rollout, UpdatePlan(0, 0, 0.005, rate, 0.99))
    policy.refresh()
    after = policy.behaviour()
    shift = after.forward(rollout.inputs, rollout.states).outputs - rollout.outputs
    ratio = (rollout.std / after.std).astype(float)
    of_noise = np.sum((ratio**2 - 1) / 2 - np.log(ratio))
    of_means = np.mean(np.sum((shift / after.std) ** 2, axis=1)) / 2
    assert of_noise > 3e-3 * of_means  # or the tolerance below would hide it
    assert report.actor.kl == pytest.approx(of_means + of_noise, rel=1e-3)


def test_the_papers_recipe_learns_from_batches_of_any_size_and_resumes_its_rate():
    class Uneven(toy_envs.Echo):
        def step(self, action):
            _, reward, *_ = super().step(action)
            return np.float32([100 + self.sign]), reward, self.np_random.random() < 0.3, False, {}

    agent = ACKTR(Uneven, preset="paper-mujoco", rollout_steps=100, critic_steps=2).learn(6000, out="run")
    ACKTR.load("run", env=Uneven).learn(1, out="run")
    rates, kls = column("run", "learning_rate"), column("run", "kl")
    assert len(set(np.diff(column("run", "total_timesteps")))) > 3
    assert rates[-1] != rates[0] == 0.03
    changes = [rate_change(agent.settings, *pair) for pair in zip(rates, kls, strict=True)]
    np.testing.assert_allclose(rates[1:], (rates * changes)[:-1], rtol=1e-5)
    low, high = agent.actor()([[99], [101]]).ravel()
    assert low < 4.7 < 5.3 < high


@pytest.mark.parametrize("kind", ["rmsprop", "torch_rmsprop", "adam"])
def test_first_order_steps_follow_their_formulas_and_skip_a_nan(kind):
    variable = tf.Variable([1.0, 2.0])
    minimizer = FirstOrder(None, [variable], False, kind, rate=0.1, max_norm=0.5)
    expected, mean, square = np.array([1.0, 2.0]), 0, 1 if kind == "rmsprop" else 0
    for step, gradient in enumerate(np.array([[3, 4], [0.1, -0.2], [0, 0.01]]), start=1):
        assert minimizer.descend(None, [tf.constant([np.nan, 1])]).skip == Skip.GRADIENT
        assert minimizer.descend(None, [tf.constant(gradient, tf.float32)]).skip == Skip.NONE
        gradient *= min(1, 0.5 / np.linalg.norm(gradient))
        if kind != "adam":
            square = 0.99 * square + 0.01 * gradient**2
            root = np.sqrt(square + 1e-5) if kind == "rmsprop" else np.sqrt(square) + 1e-5
            expected -= 0.1 * gradient / root
        else:
            mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
            expected -= 0.1 * mean / (1 - 0.9**step) / np.sqrt(square / (1 - 0.999**step))
        np.testing.assert_allclose(variable - [1, 2], expected - [1, 2], rtol=1e-4)  # the way moved


def test_a_first_order_critic_fits_the_returns():
    seen, options = (
        [],
        {"critic_optimizer": "adam", "first_order_rate": 0.01, "num_envs": 4, "rollout_steps": 6},
    )
    agent = ACKTR(toy_envs.Counter, **options).learn(1200, callback=seen.append)
    assert seen[-1].value_loss < 0.01 * seen[0].value_loss
    assert not any("critic/fisher" in name for name in agent.state.optimizers())


def test_a2c_follows_the_kind_of_task_also_on_resuming():
    games = settings_for(Task("PongNoFrameskip-v4"), "a2c", {})
    assert (games.network, games.clip_rewards, games.optimizer) == ("cnn", True, "rmsprop")
    command = "train toy_envs:Sides --preset a2c --num-envs 4 --hidden-sizes 8 --resume --out run --steps"
    for steps in ("80", "160"):
        assert main([*command.split(), steps]) == 0
    assert ACKTR.load("run").settings.network == "cnn"
    assert main(["plot", "run"]) == 0


@pytest.mark.skipif(not ctypes.util.find_library("EGL"), reason="needs libegl1 and libgl1-mesa-dri")
def test_each_robot_sees_its_own_pixels():
    task = make_task("Reacher-v4", {"wrappers": ["acktr.wrappers:Pixels"]})
    with task.make_env() as first, task.make_env() as second:
        images = [env.reset(seed=seed)[0] for env, seed in [(first, 0), (second, 1), (first, 1), (second, 0)]]
    assert images[0].shape == (42, 42, 3)
    np.testing.assert_array_equal(images[:2], images[:1:-1])
    assert not np.array_equal(images[0], images[1])


@pytest.mark.skipif(not ctypes.util.find_library("EGL"), reason="needs libegl1 and libgl1-mesa-dri")
def test_coarse_facets_hardly_show_in_the_pixels_and_do_not_reach_the_robots_own_camera(monkeypatch):
    def picture():
        with make_task("HalfCheetah-v4", {"wrappers": ["acktr.wrappers:Pixels"]}).make_env() as env:
            image, quality = env.reset(seed=0)[0], env.unwrapped.model.vis.quality
            assert (quality.numslices, quality.shadowsize) == (28, 4096)
            return image.astype(float)

    coarse = picture()
    monkeypatch.setattr("acktr.common.mujoco._DETAIL", {})
    assert 0 < np.abs(coarse - picture()).mean() < 1
