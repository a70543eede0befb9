"""What the default recipes add to plain ACKTR, each on a task with a known answer."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
import toy_envs
from rollouts import PLAIN, collect, estimate, learner_for, runner_for

from acktr import ACKTR
from acktr.algorithm.interface import UpdatePlan
from acktr.algorithm.losses import surrogate_loss
from acktr.cli import main
from acktr.config.files import read_config
from acktr.config.presets import resolve_preset
from acktr.config.schedules import critic_lambda, discount, kl_bound, kl_share, moving_average

pytestmark = pytest.mark.usefixtures("elsewhere")


def limited(steps, length=-1):
    return lambda: gym.wrappers.TimeLimit(toy_envs.Counter(length), steps)


def test_staggering_spreads_the_time_limits_and_logs_only_whole_episodes():
    runner, _ = runner_for(limited(16), count=4, stagger_episodes=True, rollout_steps=2, **PLAIN)
    rollouts = [collect(runner) for _ in range(20)]
    ages = np.concatenate([rollout.observations for rollout in rollouts]).reshape(40, 4)
    assert ages[32].tolist() == [0, 4, 8, 12]
    np.testing.assert_array_equal(np.concatenate([r.starts for r in rollouts]).reshape(40, 4), ages == 0)
    assert {episode[:2] for rollout in rollouts for episode in rollout.episodes} == {(48, 16)}


def test_staggering_leaves_alone_what_ends_by_itself():
    runner, _ = runner_for(limited(16, 3), count=4, stagger_episodes=True, rollout_steps=2, **PLAIN)
    ages = np.concatenate([collect(runner).observations for _ in range(9)]).reshape(18, 4)
    assert (np.arange(18) % 3 == ages.T).all()


@pytest.mark.parametrize(
    ("mean", "deviation", "lengths", "horizon"),
    [
        (0, 0, [], 100),
        (5, 1, [1000], 100),
        (-2, 1, [1000], 200),
        (0, 1, [], 1000),
        (0.01, 1, [300, 10**6], 300),
        (0.01, 1, [20, 1000], 100),
    ],
)
def test_the_horizon_grows_where_rewards_cancel_but_not_past_an_episode(mean, deviation, lengths, horizon):
    gamma = discount(resolve_preset("continuous", {}), mean, mean**2 + deviation**2, lengths)
    assert 1 / (1 - gamma) == pytest.approx(horizon)


@pytest.mark.parametrize(("steps", "horizon"), [(8e4, 100), (15e4, 250), (3e5, 1000), (1e7, 1000)])
def test_a_short_run_is_held_to_a_short_horizon(steps, horizon):
    gamma = discount(resolve_preset("continuous", {"steps": steps}), 0, 1, [])
    assert 1 / (1 - gamma) == pytest.approx(horizon)


@pytest.mark.parametrize(("given", "gamma", "reach"), [(0.99, 0.99, 5), (0.99, 0.999, 50), (1, 1, 5)])
def test_the_critics_targets_reach_further_with_the_horizon(given, gamma, reach):
    assert 1 / (1 - critic_lambda(resolve_preset("continuous", {"gamma": given}), gamma)) == pytest.approx(
        reach
    )


@pytest.mark.parametrize(("actions", "steps", "bound"), [(3, 4e6, 0.081), (17, 1e6, 0.16), (1, 25e4, 0.054)])
def test_few_actions_get_a_smaller_bound(actions, steps, bound):
    class Wide(toy_envs.Counter):
        action_space = gym.spaces.Box(-1, 1, (actions,))

    seen = []
    ACKTR(Wide, num_envs=2, rollout_steps=4).learn(steps, callback=lambda metrics: bool(seen.append(metrics)))
    assert seen[0].max_kl == pytest.approx(bound)


@pytest.mark.parametrize(
    ("budget", "step", "share"), [(7e4, 35e3, 0.5), (1e6, 35e4, 0.5), (1e7, 35e4, 0.5), (1e7, 1e6, 0.1)]
)
def test_on_atari_the_bound_falls_as_fast_in_a_long_run(budget, step, share):
    settings = resolve_preset("atari", {"steps": budget})
    assert kl_bound(settings, step, 0) == pytest.approx(share * settings.max_kl)


def test_the_noise_is_held_at_its_floor():
    agent = ACKTR(toy_envs.Echo, num_envs=4)
    agent.state.policy.log_std.assign([-3.0])
    assert agent.learn(1).state.policy.log_std.numpy() == pytest.approx(-2.3)


def test_the_critic_learns_the_value_under_the_raised_discount():
    class Uneven(toy_envs.Counter):  # a mean of 3 and a deviation of 1
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward + self.np_random.choice([-1, 1]), *rest

    options = {**PLAIN, "horizon_scale": 12, "num_envs": 32, "rollout_steps": 128, "critic_hidden_sizes": ()}
    agent = ACKTR(lambda: gym.wrappers.TimeLimit(Uneven(-1), 8), **options, critic_max_kl=1).learn(4096 * 60)
    values = agent.state.policy.behaviour().forward([np.float32([[0], [5]])], np.zeros((2, 0))).values
    np.testing.assert_allclose(values, 3 * 4, rtol=0.02)  # with gamma itself it would be 3 * 2


def test_a_given_gamma_or_max_kl_is_taken_as_it_stands():
    own, given = (resolve_preset("continuous", v) for v in ({}, {"gamma": 0.9, "max_kl": 0.01}))
    assert own.horizon_scale and own.usual_kl_share and own.max_kl_per_action
    assert (given.horizon_scale, given.usual_kl_share, given.max_kl_per_action) == (0, 0, 0)


def test_a_flag_is_taken_as_it_stands_over_a_config_file():
    Path("c.toml").write_text("horizon_scale = 400\nusual_kl_share = 0.5\nnum_envs = 2\nrollout_steps = 4")
    assert (
        main(
            ["train", "toy_envs:Echo", "--config", "c.toml", "--gamma", "0.9", "--steps", "8", "--out", "run"]
        )
        == 0
    )
    written = read_config(Path("run/config.toml"))
    assert (written["horizon_scale"], written["usual_kl_share"]) == (0, 0.5)


def test_the_presets_critic_is_for_its_own_network():
    assert resolve_preset("continuous", {"network": "mlp"}).critic_hidden_sizes == (128, 128)
    assert resolve_preset("continuous", {"network": "mine:trunk"}).critic_hidden_sizes == ()


@pytest.mark.parametrize(("times_usual", "share"), [(0.2, 0.05), (2, 0.5), (100, 1)])
def test_a_batchs_kl_follows_the_variance_of_its_advantages_up_to_the_bound(times_usual, share):
    runner, _ = runner_for(toy_envs.Echo, "continuous", count=8, critic_first=False)
    rollout = collect(runner)
    order = UpdatePlan(0, 0, 0.02, 10, 0.99, float(estimate(runner, rollout).advantages.var()) / times_usual)
    report = learner_for(runner, rollout).update(rollout, order)
    assert report.actor.kl == pytest.approx(0.02 * share, rel=0.1)


def test_a_solved_task_gets_small_steps_however_usual_its_variance():
    normalised, raw = (resolve_preset("continuous", {"normalize_rewards": on}) for on in (True, False))
    assert kl_share(normalised, 1e-5, 1e-5) == pytest.approx(0.25 / 11)
    assert kl_share(raw, 1e-5, 1e-5) == pytest.approx(0.25)  # their unit is unknown


def test_a_moving_average_starts_as_a_plain_mean():
    average = 0
    for update, value in enumerate([1, 2, 6]):
        average = moving_average(average, value, update)
    assert average == 3
    assert moving_average(3, 53, 10**6) == 4


@pytest.mark.parametrize("options", [{}, {"recurrent": "gru"}, {"paper_inputs": True}], ids=str)
def test_the_actor_can_learn_from_the_critic_after_its_fit(options):
    class Uneven(toy_envs.Echo):
        """One observation is worth more than the other, so the critic has something to learn."""

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward + self.sign, *rest

    runner, policy = runner_for(Uneven, "continuous", count=8, steps=256, **options)
    rollout = collect(runner)
    first, learner = estimate(runner, rollout), learner_for(runner, rollout)
    batch = first.batch
    unfitted = policy.behaviour().forward(rollout.inputs, rollout.states).values
    np.testing.assert_allclose(unfitted, rollout.values, atol=1e-5)
    report = learner.update(rollout, UpdatePlan(0, 0, 1e-9, 10, 0.99))
    # An episode is one step, so an advantage is the critic's error.
    errors = batch.returns - policy.networks.values(batch.inputs, batch.history)[..., 0]
    assert report.advantage_variance == pytest.approx(np.var(errors), rel=1e-3)
    assert report.advantage_variance != pytest.approx(first.advantages.var(), rel=0.02)


def test_only_a_mean_beyond_a_bound_is_penalised():
    class Three(toy_envs.Counter):
        action_space = gym.spaces.Box(np.float32([0, 0, 0]), np.float32([5, 5, np.inf]))

    runner, policy = runner_for(Three, "continuous", rollout_steps=2, overshoot_coef=0.5)
    batch = estimate(runner, collect(runner)).batch.with_advantages(np.zeros(2, np.float32))
    loss = surrogate_loss(policy, runner._settings, batch, tf.constant([[-3.0, 0.9, 7], [1.5, 2, -7]])).loss
    assert loss.numpy() == pytest.approx(0.5 * (4 + 0.25 + 1 + 49) / 2)


def test_centred_images_lose_their_background_and_keep_it_in_every_file():
    agent = ACKTR(toy_envs.Sides, num_envs=64, rollout_steps=2, network="cnn_small").learn(1024)
    env, [centred] = toy_envs.Sides(), agent.state.policy.preprocessor.centred.values()
    images = np.array([env.reset(seed=seed)[0] for seed in range(400)])
    inputs = centred(images).numpy()
    assert np.abs(inputs.mean(0)).max() < 0.06
    assert inputs.std() == pytest.approx(0.25, rel=0.05)

    agent.save("agent.zip")
    agent.export("model")
    loaded = ACKTR.load("agent.zip")
    np.testing.assert_array_equal(loaded.state.policy.preprocessor.centred["observation"](images), inputs)
    actions = agent.predict(images)
    assert len(set(actions)) == 2
    np.testing.assert_array_equal(tf.saved_model.load("model")(images)["action"], actions)


@pytest.mark.parametrize("leak", [0, 0.1])
def test_a_leak_lets_the_gradient_through_a_silent_convolution(leak):
    options = {"rollout_steps": 8, "network": "cnn_small", "conv_leak": leak}
    runner, policy = runner_for(toy_envs.Sides, "images", count=4, **options)
    bias = policy.variables["actor/observation/conv1/bias"]
    bias.assign(bias - 20)
    rollout = collect(runner)
    batch = estimate(runner, rollout).batch
    actor = learner_for(runner).actor.minimizer
    recalled, computed = (tf.function(actor.gradient)(batch, kept)[0] for kept in (rollout.activations, ()))
    assert rollout.activations
    assert np.any(computed[0]) == bool(leak)
    for found, truth in zip(recalled, computed, strict=True):
        np.testing.assert_allclose(found, truth, rtol=1e-3, atol=1e-5)


def test_a_layers_rate_multiplies_its_step():
    def steps(**rates):
        options = {"rollout_steps": 8, "network": "cnn_small"}
        runner, policy = runner_for(toy_envs.Sides, "images", count=4, **options, **rates)
        rollout, before = collect(runner), policy.arrays()
        learner_for(runner, rollout).update(rollout, UpdatePlan(0, 0, 1e9, 0.01, 0.99))
        return [np.abs(v - before[name]).max() for name, v in policy.variables.items() if "kernel" in name]

    ratios = np.divide(steps(conv_rate=2, head_rate=5), steps())
    np.testing.assert_allclose(ratios, [2, 2, 1, 5, 5], rtol=0.01)


def test_a_resume_may_repeat_its_preset_but_not_name_another(capsys):
    command = "train toy_envs:Echo --num-envs 2 --rollout-steps 4 --steps 8 --resume --out run --preset"
    assert [main([*command.split(), preset]) for preset in ("a2c", "a2c", "continuous")] == [0, 0, 2]
    assert "has preset a2c, not continuous" in capsys.readouterr().err
