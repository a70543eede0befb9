"""The replay preset: its returns, its buffer, values with known answers, and its place among the rest."""

import copy
import functools
import gc
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
import toy_envs
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from replay_envs import Aim, Ladder, Seesaw
from rollouts import collect, runner_for
from run_helpers import column, stored_arrays

from acktr import ACKTR
from acktr.algorithm.buffer import Experience, ReplayBuffer, look_ahead
from acktr.cli import main
from acktr.common.value_range import RangeFinder, ValueRange
from acktr.errors import InputError
from acktr.nets.action_values import BINS, histogram
from acktr.nets.layers import TENSORFLOW

pytestmark = pytest.mark.usefixtures("elsewhere")
SMALL = {
    **{"preset": "replay", "hidden_sizes": [32], "critic_hidden_sizes": [32, 32]},
    **{"replay_batch_size": 128, "replay_start": 128, "rollout_steps": 8},
}
ROWS = "optimizer/buffer/rows"


def numbered(first, count):
    """Transitions that hold their own number in every field."""
    numbers = np.arange(first, first + count, dtype=float)
    return Experience(
        numbers[:, None] + 1e9, -numbers[:, None], 2 * numbers, 3 * numbers, numbers[:, None] + 1e9 + 1
    )


@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("idles", [False, True])
@pytest.mark.parametrize("steps", [1, 3, 9])
def test_returns_stop_at_the_end_of_an_episode_and_of_a_rollout(steps, idles, truncate):
    lengths = (4, 5)
    factories = [functools.partial(Ladder, length, truncate) for length in lengths]
    mode = gym.vector.AutoresetMode.NEXT_STEP if idles else gym.vector.AutoresetMode.SAME_STEP
    rollout = collect(
        runner_for(toy_envs.Opaque(toy_envs.vector_of(factories, mode)), "replay", 2, rollout_steps=13)[0]
    )
    assert rollout.valid.all() != idles
    ahead = look_ahead(rollout, rollout.rewards, 0.5, steps)
    seen = np.concatenate([rollout.observations, rollout.final_observations])[:, 0]
    for row in np.flatnonzero(rollout.valid):
        age, length = int(seen[row]), lengths[row % 2]
        m = min(steps, length - age, 13 - row // 2)
        assert ahead.rewards[row] == sum(0.5**k * (age + 1 + k) for k in range(m))
        if age + m == length and not truncate:
            assert ahead.discounts[row] == 0
        else:
            assert (ahead.discounts[row], seen[ahead.rows[row]]) == (0.5**m, age + m)


@given(st.integers(1, 20), st.lists(st.integers(1, 30), min_size=1, max_size=6))
def test_the_buffer_gives_whole_rows_of_the_latest_transitions_across_its_seam(capacity, counts):
    buffer, total = ReplayBuffer(capacity, 1, 1), 0
    for count in counts:
        buffer.add(numbered(total, count))
        total += count
        stored, buffer = buffer.arrays(), ReplayBuffer(capacity, 1, 1)
        buffer.restore(stored)
        sample = buffer.sample(1000, np.random.default_rng(0))
        numbers = (sample.rewards / 2).astype(int)
        assert set(numbers) == set(range(max(total - capacity, 0), total))
        np.testing.assert_equal(tuple(sample), tuple(field[numbers] for field in numbered(0, total)))


def test_a_sample_favours_recent_transitions_and_leaves_none_out():
    buffer = ReplayBuffer(200_000, 1, 1)
    buffer.add(numbered(0, 200_000))
    numbers = buffer.sample(100_000, np.random.default_rng(0)).rewards / 2
    np.testing.assert_allclose(np.histogram(numbers, 4)[0] / 100_000, [0.1, 0.1, 0.1, 0.7], atol=0.005)


def test_a_histogram_has_its_value_as_its_mean():
    values = np.float32([0.1, 0.123, 0.5, 0.9])
    shares = histogram(tf.constant([*values, -5, 5])).numpy()
    np.testing.assert_allclose(shares.sum(axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(shares[:4] @ ((np.arange(BINS) + 0.5) / BINS), values, atol=1e-4)
    assert shares[4:].argmax(axis=1).tolist() == [0, BINS - 1]


def test_the_range_of_values_includes_a_reward_that_only_a_time_limit_ends():
    """The goal is reached halfway through each episode, and would then pay 1 for ever."""
    age = np.arange(1000)[:, None] % 80
    RangeFinder(found := ValueRange(), 0.99).add(1.0 * (age > 40), age < 0, age == 79, age >= 0)
    assert found.endless[0] == 0 and 95 < found.endless[1] <= 100


@pytest.mark.parametrize(
    "episode",
    [[1], [5, 5], [1] * 99 + [-100], [-1] * 50 + [100], [1] * 150 + [-50, -50, -50, 1], [80] + [-1] * 60],
)
def test_the_range_holds_the_values_of_episodes_that_end_and_a_resume_leaves_it(episode):
    true = [sum(0.995**k * r for k, r in enumerate(episode[t:])) for t in range(len(episode))]
    rewards = np.array(episode * 3, float)[:, None]
    terminal = np.arange(1, len(rewards) + 1)[:, None] % len(episode) == 0
    found, ranges = ValueRange(), []
    for _ in range(2):
        RangeFinder(found, 0.995).add(rewards, terminal, terminal & False, terminal | True)
        ranges.append(found.values(np.array([0, 1])).tolist())
    assert ranges[0] == ranges[1] and ranges[0][0] < min(true) <= max(true) < ranges[0][1]
    assert found.width < 3 * np.abs([*true, *episode]).max()


@pytest.mark.parametrize("scale", [1, -1e-6])
def test_values_converge_to_the_true_ones_and_end_at_a_termination(scale):
    agent = ACKTR(Ladder, env_kwargs={"scale": scale}, gamma=0.9, **SMALL).learn(6400)
    true = [sum(0.9**k * (age + 1 + k) for k in range(4 - age)) for age in range(4)]
    np.testing.assert_allclose(agent.value(np.float32([[0], [1], [2], [3]])) / scale, true, rtol=0.02)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (0.01, 1)])
def test_a_time_limit_is_bootstrapped_whatever_the_rewards_offset(scale, offset):
    agent = ACKTR(Seesaw, env_kwargs={"scale": scale, "offset": offset}, gamma=0.9, **SMALL).learn(6400)
    values = (agent.value(np.array([0, 1])) - offset / (1 - 0.9)) / scale
    np.testing.assert_allclose(values, np.array([0.9, 1]) / (1 - 0.9**2), rtol=0.02)


@pytest.fixture(scope="module")
def marksman():
    return ACKTR(Aim, **SMALL).learn(12_800)


def test_the_actor_finds_the_best_actions_and_the_critics_their_values(marksman):
    policy, cases = (
        marksman.state.policy,
        [(side, distance) for side in (0, 1) for distance in (0.2, 0.5, 0.8)],
    )
    for side, distance in cases:
        observation, best = Aim.observation(side, distance), 5 + (2 * side - 1) * distance
        assert marksman.predict(observation).item() == pytest.approx(best, abs=0.1)
        inputs = policy.preprocessor.prepare(policy.observations.pack(observation)[None])
        for action in (4.5, 5.5):
            for critic in policy.networks.critics:
                place = critic.mean(TENSORFLOW)(
                    list(map(tf.constant, inputs)), np.float32([[action - 5]]) / 2
                )
                assert policy.value_range.values(place.numpy()).item() == pytest.approx(
                    -((action - best) ** 2), abs=0.25
                )


def test_a_saved_and_an_exported_agent_act_as_it_does(marksman):
    observation = Aim.observation(1, 0.3)
    marksman.save("agent.zip")
    loaded = ACKTR.load("agent.zip")
    assert loaded.predict(observation) == marksman.predict(observation)
    assert loaded.value(observation) == marksman.value(observation)
    batch = {f"observation_{key}": np.array([part]) for key, part in observation.items()}
    marksman.export("saved")
    marksman.export("agent.onnx")
    import onnxruntime

    exported = tf.saved_model.load("saved").signatures["serving_default"](**batch)["action"]
    for actions in (exported, onnxruntime.InferenceSession("agent.onnx").run(None, batch)[0]):
        np.testing.assert_allclose(actions[0], marksman.predict(observation), rtol=1e-5)


def test_a_seed_gives_one_run_however_it_is_split():
    whole, split = (ACKTR("Pendulum-v1", steps=640, **SMALL) for _ in range(2))
    expected = stored_arrays(whole.learn(), "whole.zip")
    np.testing.assert_equal(stored_arrays(split.learn(96).learn(544), "split.zip"), expected)
    assert expected["optimizer/actor/descent/iterations"] == (640 - 128) // 32 + 1
    assert expected["optimizer/critic/descent/iterations"] == 4 * ((640 - 128) // 32 + 1)


def test_a_killed_run_resumes_with_its_buffer():
    program = f"""
import os, signal, acktr
def kill(metrics):
    if metrics.total_timesteps == 320:
        os.kill(os.getpid(), signal.SIGKILL)
agent = acktr.ACKTR("Pendulum-v1", steps=512, replay_size=400, checkpoint_seconds=0, **{SMALL})
agent.learn(out="run", callback=kill)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == -signal.SIGKILL
    twin = ACKTR.load("run")
    before = twin.state.optimizers()[ROWS]
    assert len(before) == 320
    assert main(["train", "--resume", "run"]) == 0
    after = stored_arrays(ACKTR.load("run"), "after.zip")
    np.testing.assert_equal(after[ROWS][112:320], before[112:])  # the oldest have been overwritten
    assert len(after[ROWS]) == 400 and after["optimizer/actor/descent/iterations"] == 13
    np.testing.assert_equal(stored_arrays(twin.learn(), "twin.zip"), after)
    assert column("run", "total_timesteps")[-1] == 512
    assert main(["plot", "run", "--out", "plot.png"]) == 0 and Path("plot.png").stat().st_size


def test_another_task_and_a_new_run_begin_with_an_empty_buffer():
    agent = ACKTR(Ladder, **SMALL).learn(160)
    agent.save("agent.zip")
    followers = {
        192: copy.deepcopy(agent),
        32: ACKTR.load("agent.zip", env_kwargs={"scale": -1}),
        128: ACKTR(Ladder, init_from="agent.zip"),
    }
    for rows, follower in followers.items():
        assert follower.value([1]) == agent.value([1])
        assert len(stored_arrays(follower.learn(1), "later.zip")[ROWS]) == rows
    assert followers[128].state.policy.log_std.numpy() == pytest.approx(-0.7)
    waiting = [rows for rows, each in followers.items() if "not_started" in [f.name for f in each.diagnose()]]
    assert waiting == [32, 128]
    assert len(ACKTR.load("agent.zip", env=Ladder()).state.optimizers()[ROWS]) == 160
    with pytest.raises(InputError, match="Ray worker"):
        agent.learn(1, ray_address="localhost:1")
    with pytest.raises(InputError, match="Use preset replay"):
        ACKTR(Ladder, preset="continuous", init_from="agent.zip")


def test_a_resume_leaves_the_values_as_they_were_and_holds_the_buffer_once():
    agent = ACKTR(Ladder, env_kwargs={"length": 2}, **SMALL).learn(1600)
    agent.save("agent.zip")
    resumed = ACKTR.load("agent.zip")
    stored_rows = weakref.ref(resumed.state.optimizers()[ROWS])
    assert resumed.learn(32).value([0]) == pytest.approx(1 + 0.995 * 2, rel=0.02)
    gc.collect()
    assert stored_rows() is None


def test_adam_can_stand_in_for_kfac():
    adam = {"optimizer": "adam", "critic_optimizer": "adam", "first_order_rate": 0.01}
    agent = ACKTR(Ladder, gamma=0.5, **adam, **SMALL).learn(3200)
    assert agent.value([3]) == pytest.approx(4, rel=0.05)


def with_spaces(**given):
    return type("Task", (Ladder,), given)


@pytest.mark.parametrize(
    ("env", "settings", "reason"),
    [
        ("CartPole-v1", {}, "needs continuous actions"),
        (with_spaces(action_space=spaces.Box(0, np.inf, (1,))), {}, "two bounds"),
        (with_spaces(observation_space=spaces.Box(0, 255, (32, 32), np.uint8)), {}, "images"),
        (Ladder, {"recurrent": "lstm"}, "single transitions"),
        (Ladder, {"workers": 2}, "one process holds its buffer"),
        (Ladder, {"network": toy_envs.keras_trunk}, "network mlp"),
        (Ladder, {"shared_trunk": True}, "separate critics"),
        (Ladder, {"gamma": 1}, "gamma below 1"),
        (Ladder, {"replay_size": 10**8}, "1.86 GiB; the limit is 1.5. Lower replay_size to 80,530,636"),
        (Ladder, {"replay_size": 100}, "at least replay_start"),
        (Ladder, {"steps": 4000}, "would end before it learns"),
        (Ladder, {"replay": False}, "Use another preset"),
        (Ladder, {"gae_lambda": 0.5}, "gae_lambda would have no effect here: it needs a preset other"),
        (Ladder, {"preset": None, "replay_size": 5}, "it needs the preset replay"),
    ],
)
def test_what_it_cannot_do_is_refused_with_the_reason(env, settings, reason):
    with pytest.raises(InputError, match=reason):
        ACKTR(env, **{"preset": "replay", **settings})


@pytest.mark.parametrize(
    ("given", "expected"), [({"steps": 5e5}, 4), ({"steps": 6e5}, 8), ({}, 8), ({"critic_steps": 4}, 4)]
)
def test_a_long_run_takes_more_critic_steps_unless_their_number_is_given(given, expected):
    assert ACKTR("Pendulum-v1", preset="replay", **given).settings.critic_steps == expected


def test_a_run_keeps_its_critic_steps_when_its_budget_grows():
    ACKTR("Pendulum-v1", steps=256, **SMALL).learn().save("short.zip")
    longer = ACKTR.load("short.zip").learn(600_000, callback=lambda metrics: False)
    assert (longer.settings.steps, longer.settings.critic_steps) == (600_256, 4)


def test_the_default_buffer_shrinks_to_the_limit():
    wide = with_spaces(observation_space=spaces.Box(0, 1, (1000,)))
    assert ACKTR(wide, preset="replay").settings.replay_size == 1.5 * 2**30 // (4 * 2003)
