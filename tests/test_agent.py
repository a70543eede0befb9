"""`ACKTR` learns, repeats itself, and survives saving."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from run_helpers import FORMAT_1, column, stored_arrays

import acktr
from acktr import ACKTR
from acktr.acting.evaluation import confidence_interval
from acktr.common import mujoco
from acktr.config.schedules import least_kl_share
from acktr.errors import InputError, RunWarning


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    run = tmp_path_factory.mktemp("cartpole")
    return ACKTR("CartPole-v1", seed=5).learn(50_000, out=run), run


def test_cartpole_is_learned_within_the_trust_region(cartpole):
    agent, run = cartpole
    assert np.mean(agent.evaluate(10)) >= 475
    assert np.mean(column(run, "kl") <= 1.5 * column(run, "max_kl")) >= 0.95
    shares = column(run, "kl") / column(run, "max_kl")  # the first batch gets all, and a calm one the least
    assert shares[0] > 0.8 and np.median(shares) > 0.8 * least_kl_share(agent.settings)


def test_every_phase_is_timed(cartpole):
    assert all(seconds > 0 for seconds in cartpole[0].timings.values())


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
    envs = toy_envs.vector_of([toy_envs.Echo] * 8)  # every second step only resets
    agent = ACKTR(envs, shared_trunk=True, rollout_steps=32).learn(8000)
    assert agent.steps == 8064
    agent.save(tmp_path / "echo.zip")
    loaded = ACKTR.load(tmp_path / "echo.zip")
    np.testing.assert_allclose(loaded.predict([[99], [101]]), [[[4]], [[6]]], atol=0.1)
    with pytest.raises(InputError, match="has no id"):
        loaded.evaluate()
    assert np.mean(ACKTR.load(tmp_path / "echo.zip", env=toy_envs.Echo).evaluate()) > -0.1
    with pytest.raises(InputError, match=r"trained on observation: numbers of shape \(1,\)"):
        ACKTR.load(tmp_path / "echo.zip", env="CartPole-v1")


def test_a_cnn_learns_from_images_with_separate_trunks_and_diagonal_curvature(tmp_path):
    options = {
        "shared_trunk": False,
        "curvature": "diagonal",
        "hidden_sizes": [32],
        "critic_hidden_sizes": [64],
    }
    agent = ACKTR(toy_envs.Sides, num_envs=8, rollout_steps=21, max_kl=0.02, **options)
    agent.learn(4000).save(tmp_path / "sides.zip")
    assert np.mean(ACKTR.load(tmp_path / "sides.zip", env=toy_envs.Sides).evaluate(50)) == 1


@pytest.mark.parametrize(
    ("env", "steps", "options"), [("Hopper-v5", 4096, {}), ("ALE/Breakout-v5", 240, {"num_envs": 2})]
)
def test_one_seed_gives_one_run_with_or_without_evaluations(env, steps, options, tmp_path):
    first = ACKTR(env, seed=3, **options).learn(steps)
    evaluations = {"eval_every": steps // 3, "eval_episodes": 2} if env == "Hopper-v5" else {}
    seen = []
    again = ACKTR(env, seed=3, **options, **evaluations).learn(steps, callback=seen.append)
    assert sum(metrics.eval_return > 0 for metrics in seen) == (3 if evaluations else 0)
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
    assert "the KL bound is now 0.01." in capsys.readouterr().out
    assert list(column(Path("run"), "total_timesteps")) == [2048, 2560, 3072]
    assert ACKTR.load("run").steps == 3072


def test_an_instance_keeps_the_batch_size():
    for agent in (ACKTR(gym.make("Pendulum-v1")), ACKTR.load(FORMAT_1 / "run", env=gym.make("Pendulum-v1"))):
        assert (agent.settings.num_envs, agent.settings.rollout_steps) == (1, 512)


def test_a_callback_gets_metrics_and_can_stop_the_run_which_then_goes_on():
    agent, seen = ACKTR(toy_envs.Scaled, steps=12_800), []

    def callback(metrics):
        seen.append((metrics, agent.predict([1e-7, 0, 1e9, 0]).item()))
        return metrics.nupdates != 3

    assert agent.learn(callback=callback).steps == 3 * 512
    assert agent.learn(callback=callback).steps == 12_800
    assert all(isinstance(metrics, acktr.Metrics) for metrics, _ in seen)
    assert [m.max_kl for m, _ in seen[:5]] == pytest.approx([0.16 * (1 - k / 25) for k in range(5)])
    assert len({action for _, action in seen}) == 25  # predict follows the weights

    # However badly the task is scaled, it is learned.
    assert seen[-1][0].skipped_updates == 0
    np.testing.assert_allclose(
        agent.predict([[-1e-7, 0, 1e9, 0], [1e-7, 0, 1e9, 0]]).ravel(), [4, 6], atol=0.2
    )


def test_trained_weights_start_a_new_run():
    trained, new = ACKTR.load(FORMAT_1 / "run"), ACKTR("Pendulum-v1", init_from=FORMAT_1 / "run", gamma=0.5)
    assert (new.steps, new.settings.gamma, new.settings.hidden_sizes) == (
        0,
        0.5,
        trained.settings.hidden_sizes,
    )
    assert new.predict([0.3, 0.2, 1]) == trained.predict([0.3, 0.2, 1])
    with pytest.raises(InputError, match="need activation tanh, not relu"):
        ACKTR("Pendulum-v1", init_from=FORMAT_1 / "run", activation="relu")


def test_evaluation_does_not_favour_short_episodes():
    lengths = iter([1, 1, *[50] * 15])  # the first is only looked at
    returns = ACKTR(lambda: toy_envs.Counter(next(lengths))).evaluate(32)
    assert sorted(returns) == [3] * 2 + [150] * 30


def test_evaluation_cuts_off_endless_episodes():
    agent = ACKTR("toy_envs:Counter-v0", env_kwargs={"length": -1})
    with pytest.warns(RunWarning, match="20 of 20 episodes were cut off at 7 steps"):
        assert agent.evaluate(20, max_steps=7) == [21] * 20


def test_the_confidence_interval_is_students():
    assert confidence_interval([1, 2, 3]) == pytest.approx(
        (2 - 4.3027 / 3**0.5, 2 + 4.3027 / 3**0.5), abs=1e-4
    )
