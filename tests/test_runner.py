"""Returns and episode boundaries, on environments and critics with known answers."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from rollouts import PLAIN, collect, counter_rollout, estimate, learner_for, runner_for
from toy_envs import Counter, Recall, vector_of

from acktr.algorithm.advantages import Values, estimate_advantages
from acktr.common import stopwatch
from acktr.common.normalizers import RunningMoments
from acktr.common.rewards import RewardNormalizer, RewardUnits
from acktr.common.stopwatch import Stopwatch
from acktr.config.settings import NETWORKS
from acktr.nets.trunks import History


def test_a_termination_ends_the_return():
    rollout, report = counter_rollout(Counter)
    np.testing.assert_array_equal(rollout.observations[:, 0], [0, 1, 2, 0, 1, 2, 0])
    np.testing.assert_allclose(report.returns, [5.25, 4.5, 3, 5.25, 4.5, 3, 3 + 110 / 2])


def test_a_time_limit_bootstraps_from_the_true_last_observation():
    last = 3 + 130 / 2
    expected = [3 + (3 + last / 2) / 2, 3 + last / 2, last]
    np.testing.assert_allclose(
        counter_rollout(lambda: Counter(truncate=True, reuses=True))[1].returns[:6], expected * 2
    )


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_no_transition_spans_a_reset_in_any_autoreset_mode(mode):
    rollout, report = counter_rollout(vector_of([lambda: Counter(truncate=True)], mode))
    expected, truth = counter_rollout(lambda: Counter(truncate=True))
    np.testing.assert_allclose(rollout.observations[rollout.valid][:6], expected.observations[:6])
    np.testing.assert_allclose(report.returns[:6], truth.returns[:6])
    assert rollout.episodes == expected.episodes


@pytest.mark.parametrize("option", ["normalize_rewards", "clip_rewards"])
def test_logged_scores_are_raw(option):
    _, report = counter_rollout(Counter, **{option: True})
    assert report.returns[2] != 3
    assert report.episodes == [(9, 3, 0, {})] * 2


def test_a_lost_life_ends_the_return_but_not_the_game():
    runner, policy = runner_for(
        "BreakoutNoFrameskip-v4", "atari", rollout_steps=700, gamma=1, gae_lambda=0, hidden_sizes=()
    )
    policy.networks.value_head.kernel.assign(0 * policy.networks.value_head.kernel)
    policy.networks.value_head.bias.assign([100.0])
    rollout = collect(runner)
    game = rollout.episodes[0]
    returns = estimate(runner, rollout).returns[: game.length]  # the reward, plus 100 if the return goes on
    assert np.sum(returns < 50) == 5
    assert returns[-1] < 50
    assert game.score == np.sum(returns % 100)


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_memory_is_cleared_between_episodes_and_carried_between_rollouts(mode):
    envs = vector_of([lambda: Counter(truncate=True)], mode)
    runner, policy = runner_for(envs, **PLAIN, recurrent="lstm", rollout_steps=5)
    rollouts = [collect(runner) for _ in range(2)]
    values = np.concatenate([rollout.values[rollout.valid] for rollout in rollouts])
    np.testing.assert_allclose(values[3:6], values[:3], atol=1e-6)

    # The time limit's value is that of the last observation, after the episode so far.
    whole = [tf.constant(np.arange(4, dtype=np.float32).reshape(1, 4, 1))]
    expected = policy.networks.values(whole, History(policy.blank_state(1), np.zeros((1, 4), bool)))[0, :, 0]
    np.testing.assert_allclose(values[:3], expected[:3], atol=1e-6)
    assert estimate(runner, rollouts[0]).returns[2] == pytest.approx(3 + expected[3].numpy() / 2, abs=1e-6)

    later = rollouts[1]
    replayed = policy.networks.values(
        [tf.constant(later.inputs[0][None])], History(later.states[:1], later.starts[None])
    )
    np.testing.assert_allclose(replayed[0, :, 0], later.values, atol=1e-6)


@given(st.integers(0, 2**31), st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_discounted_sum_of_an_episodes_errors(seed, gamma, gae_lambda):
    rng = np.random.default_rng(seed)
    (rewards, values, after), ended = rng.normal(size=(3, 8, 2)), rng.random((8, 2)) < 0.3
    errors, expected = rewards + gamma * after - values, np.zeros((8, 2))
    for t, env in np.ndindex(8, 2):
        last = next((k for k in range(t, 8) if ended[k, env]), 7)
        expected[t, env] = sum((gamma * gae_lambda) ** (k - t) * errors[k, env] for k in range(t, last + 1))
    rollout = SimpleNamespace(ended=ended.ravel(), by_step=lambda rows: rows.reshape(8, 2))
    found = estimate_advantages(
        rollout, rewards.ravel(), Values(values.ravel(), after.ravel()), gamma, gae_lambda
    )
    np.testing.assert_allclose(found, expected.ravel())


@given(st.integers(0, 2**31), st.integers(1, 19))
def test_running_moments_are_those_of_all_rows(seed, split):
    rows, moments = np.random.default_rng(seed).normal(1e4, 3, size=(20, 2)), RunningMoments((2,))
    moments.update(rows[:split])
    moments.update(rows[split:])
    np.testing.assert_allclose(moments.standardize(rows), (rows - rows.mean(0)) / rows.std(0), atol=1e-5)
    assert moments.standardize(np.array([[1e9, -1e9]]), clip=True).tolist() == [[10, -10]]


def test_rewards_are_centred_on_their_median_and_scaled_by_the_deviation_of_the_return():
    rewards, ended = np.array([[7.0], [5], [5], [9]]), np.array([[False], [True], [False], [False]])
    scaled = RewardNormalizer(RewardUnits())(rewards, ended, ended, np.ones((4, 1), bool), 0.5)
    centre = 7 + (1 - np.exp(-4 / 40)) * (6.5 - 7)  # from the median towards the mean, over 20/(1 − γ) steps
    np.testing.assert_allclose(scaled, (rewards - centre) / np.std([0, -2, -2, 1]), rtol=1e-6)


def test_the_stopwatch_shares_out_all_the_time(monkeypatch):
    clock = iter([0, 5, 6, 16])
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    watch = Stopwatch()
    watch.lap("gradient")
    watch.warmed_up()
    watch.lap("gradient")
    watch.warmed_up()
    watch.lap("decomposition", {"waiting": 3})
    spent = {phase: seconds for phase, seconds in watch.seconds.items() if seconds}
    assert spent == {"start-up": 5, "gradient": 1, "decomposition": 7, "waiting": 3}


@pytest.mark.parametrize(
    "options",
    [*({"network": name} for name in NETWORKS), {"recurrent": "lstm"}, {"recurrent": "gru"}],
    ids=str,
)
def test_the_layers_found_in_a_built_in_network_reproduce_its_gradient(options):
    options = {"rollout_steps": 3, "shared_trunk": True, "hidden_sizes": [4], **options}
    runner, _ = runner_for(lambda: Recall((16, 16)), **options)
    batch = estimate(runner, collect(runner)).batch
    observer = learner_for(runner).actor.minimizer.optimizer._observer
    observer._checks = True
    observer.check((batch,))
    assert not observer._survey.found.unseen
