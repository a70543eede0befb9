"""`ACKTR` learns, repeats itself, and survives saving."""

import csv
import json
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
import toy_envs

from acktr import ACKTR
from acktr.common import mujoco
from acktr.errors import InputError
from acktr.networks import Convolutions
from acktr.runs import archive

FORMAT_1 = Path(__file__).parent / "data/formats/1"


def column(run, name):
    with (run / "progress.csv").open() as file:
        return np.array([float(row[name]) for row in csv.DictReader(file)])


def stored_arrays(agent, path):
    agent.save(path)
    return archive.read(path)[1]


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    run = tmp_path_factory.mktemp("cartpole")
    return ACKTR("CartPole-v1", seed=5).learn(50_000, out=run), run


def test_cartpole_is_learned_within_the_trust_region(cartpole):
    agent, run = cartpole
    assert np.mean(agent.evaluate(10)) >= 475
    assert np.mean(column(run, "kl") <= 1.5 * column(run, "max_kl")) >= 0.95
    assert np.median(column(run, "kl") / column(run, "max_kl")) > 0.8


def test_a_plain_loop_over_make_env_scores_as_well(cartpole):
    agent = ACKTR.load(cartpole[1])
    env, actor, steps, done = agent.make_env(), agent.actor(), 0, False
    observation, _ = env.reset(seed=0)
    actor.reset()
    while not done:
        observation, _, terminated, truncated, _ = env.step(actor(observation))
        steps, done = steps + 1, terminated or truncated
    assert steps >= 475


def test_predict_takes_one_observation_or_a_batch_and_a_mask(cartpole):
    agent, batch = cartpole[0], np.random.default_rng(0).normal(size=(50, 4)) * 0.05
    actions = agent.predict(batch)
    assert set(actions) == {0, 1}
    assert [agent.predict(observation) for observation in batch] == list(actions)
    assert set(agent.predict(batch, deterministic=False, action_mask=[False, True])) == {1}
    assert set(agent.predict(np.zeros((500, 4)), deterministic=False)) == {0, 1}
    with pytest.raises(InputError, match="allows no action"):
        agent.predict(batch, action_mask=[False, False])
    with pytest.raises(InputError, match=r"shape \(4,\)"):
        agent.predict(np.zeros(3))


@pytest.mark.skipif(not mujoco.envpool_installed(), reason="EnvPool is installed on Linux only")
def test_a_policy_trained_in_envpool_scores_the_same_in_gymnasium():
    agent = ACKTR("HalfCheetah-v5").learn(60_000)
    pool, own = (np.array(agent.evaluate(12, backend=backend)) for backend in ("envpool", "serial"))
    assert pool.mean() > 300  # a random policy scores about −280
    assert abs(pool.mean() - own.mean()) < 3 * np.sqrt((pool.var() + own.var()) / 12)


def test_a_shared_trunk_learns_from_a_vector_environment_that_idles(tmp_path):
    envs = gym.vector.SyncVectorEnv([toy_envs.Echo] * 8)  # every second step only resets
    agent = ACKTR(envs, shared_trunk=True, rollout_steps=32).learn(8000)
    assert agent.steps == 8064
    agent.save(tmp_path / "echo.zip")
    loaded = ACKTR.load(tmp_path / "echo.zip")
    np.testing.assert_allclose(loaded.predict([[99], [101]]), [[[4]], [[6]]], atol=0.1)
    with pytest.raises(InputError, match="has no id"):
        loaded.evaluate()
    assert np.mean(ACKTR.load(tmp_path / "echo.zip", env=toy_envs.Echo).evaluate()) > -0.1
    with pytest.raises(InputError, match=r"trained on observations of shape \(1,\)"):
        ACKTR.load(tmp_path / "echo.zip", env="CartPole-v1")


@pytest.mark.parametrize("options", [{}, {"shared_trunk": False, "curvature": "diagonal"}], ids=str)
def test_a_cnn_learns_from_images(options, tmp_path):
    agent = ACKTR(toy_envs.Sides, hidden_sizes=[32], num_envs=8, rollout_steps=21, max_kl=0.02, **options)
    agent.learn(4000).save(tmp_path / "sides.zip")
    assert np.mean(ACKTR.load(tmp_path / "sides.zip", env=toy_envs.Sides).evaluate(50)) == 1


@pytest.mark.parametrize("shape", [(4, 84, 84), (41, 38, 3)])
def test_the_first_convolution_is_eight_by_eight_with_stride_four(shape):
    env = gym.Env()
    env.observation_space, env.action_space = gym.spaces.Box(0, 255, shape, np.uint8), gym.spaces.Discrete(2)
    rng = np.random.default_rng(0)
    trunk, images = (
        Convolutions("trunk", ACKTR(env)._policy.observations, rng),
        rng.integers(256, size=(2, *shape)),
    )
    cells = trunk.layers[0].kernel.numpy()
    if shape[0] == 4:
        pixels, kernel = (
            images.transpose(0, 2, 3, 1),
            cells.reshape(2, 2, 4, 4, 4, 32).transpose(0, 3, 1, 4, 2, 5),
        )
    else:
        pixels, kernel = images, cells.reshape(2, 2, 4, 4, 3, 32).transpose(0, 2, 1, 3, 4, 5)
    first = tf.nn.relu(tf.nn.conv2d(np.float32(pixels / 255), kernel.reshape(8, 8, -1, 32), 4, "VALID"))
    expected = trunk.layers[2](trunk.layers[1](first))
    np.testing.assert_allclose(trunk(tf.constant(images, tf.uint8)), np.reshape(expected, (2, -1)), atol=1e-4)


@pytest.mark.parametrize(
    ("env", "steps", "options"), [("Hopper-v5", 4096, {}), ("ALE/Breakout-v5", 240, {"num_envs": 2})]
)
def test_one_seed_gives_one_run(env, steps, options, tmp_path):
    first, again = (ACKTR(env, seed=3, **options).learn(steps) for _ in range(2))
    np.testing.assert_equal(stored_arrays(first, tmp_path / "a"), stored_arrays(again, tmp_path / "b"))
    kernels = [
        stored_arrays(a, tmp_path / "c")["policy/kernel"]
        for a in (first, *(ACKTR(env, seed=s) for s in (3, 4)))
    ]
    assert len({kernel.tobytes() for kernel in kernels}) == 3


def test_learning_goes_on_after_a_load_and_in_the_same_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    agent = ACKTR.load(FORMAT_1 / "run")
    before = agent.predict([1.0, 0.0, 0.0])
    assert agent.learn(512) is agent
    assert agent.predict([1.0, 0.0, 0.0]) != before
    assert not list(tmp_path.iterdir())
    agent.learn(512, out="run").learn(1000, out="run", verbose=True)
    assert "the KL bound is now 0.009843" in capsys.readouterr().out
    assert list(column(Path("run"), "total_timesteps")) == [2048, 2560, 3072]
    assert ACKTR.load("run").steps == 3072


def test_an_instance_keeps_the_batch_size():
    for agent in (ACKTR(gym.make("Pendulum-v1")), ACKTR.load(FORMAT_1 / "run", env=gym.make("Pendulum-v1"))):
        assert (agent.settings.num_envs, agent.settings.rollout_steps) == (1, 512)


def test_a_run_folder_of_format_1_opens_whole(tmp_path):
    agent, expected = ACKTR.load(FORMAT_1 / "run"), json.loads((FORMAT_1 / "actions.json").read_text())
    np.testing.assert_allclose(agent.predict(expected["observations"]), expected["actions"], atol=1e-6)
    agent.save(tmp_path / "again.zip")
    [original] = (FORMAT_1 / "run/checkpoints").iterdir()
    np.testing.assert_equal(archive.read(tmp_path / "again.zip"), archive.read(original))


def test_foreign_damaged_and_newer_files_are_refused(tmp_path):
    [original] = (FORMAT_1 / "run/checkpoints").iterdir()
    header, arrays = archive.read(original)
    (tmp_path / "cut").write_bytes(original.read_bytes()[:2000])
    archive.write(tmp_path / "newer", {**header, "acktr_format": 99}, arrays)
    archive.write(tmp_path / "short", header, {**arrays, "policy/bias": np.zeros(7)})
    for name in ("foreign", "pickled"):
        with zipfile.ZipFile(tmp_path / name, "w") as file:
            file.writestr("data" if name == "foreign" else "agent.json", json.dumps(header))
            with file.open("x.npy", "w") as member:
                np.save(member, np.array([{}]), allow_pickle=True)
    reasons = {
        "cut": "damaged",
        "newer": "newer acktr",
        "short": "policy/bias",
        "foreign": "not saved by acktr",
    }
    for name, reason in {
        **reasons,
        "pickled": "allow_pickle=False",
        "absent": "No such file",
        ".": "no checkpoint",
    }.items():
        with pytest.raises(InputError, match=reason):
            ACKTR.load(tmp_path / name)
