"""The back ends, and what they assume of EnvPool, ale-py and Gymnasium."""

import contextlib
import dataclasses
import multiprocessing
import threading

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import toy_envs

from acktr.common import atari, mujoco
from acktr.common.episodes import EpisodeTracker
from acktr.common.task import Task
from acktr.common.vector import environment_seeds
from acktr.errors import InputError

gym.register_envs(ale_py)
needs_envpool = pytest.mark.skipif(
    not mujoco.envpool_installed(), reason="EnvPool is installed on Linux only"
)
NOOP, FIRE = 0, 1


def opened(env, backend="auto", count=2, seed=0):
    return contextlib.closing(Task(env).open(backend, count, np.random.SeedSequence(seed)))


@needs_envpool
def test_envpool_resets_within_the_step_that_ends_an_episode():
    with opened("InvertedPendulum-v5") as pool:
        pool.reset()
        ended = 0
        for _ in range(30):
            step = pool.step(np.float32([[3.0], [0.0]]))
            done = step.terminated
            np.testing.assert_array_equal(
                np.abs(step.final_observations[:, 1]) > 0.2, done
            )  # the pole's angle
            assert np.all(np.abs(step.observations[done]) <= 0.01)
            assert np.all(step.rewards[~done] == 1)  # a step spent on a reset would pay nothing
            ended += done.sum()
        assert ended > 5


@needs_envpool
def test_envpools_time_limit_is_a_truncation():
    with opened("Reacher-v5") as pool:
        pool.reset()
        steps = [pool.step(np.zeros((2, 2), np.float32)) for _ in range(100)]
    assert [t for t, step in enumerate(steps, 1) if step.truncated.all()] == [50, 100]
    assert not any(step.terminated.any() for step in steps)


@pytest.mark.parametrize(("name", "backend"), [("CartPole-v1", "serial"), ("Hopper-v5", "auto")])
def test_neighbouring_seeds_share_no_stream(name, backend):
    starts = []
    for seed in (0, 1, 2, 0):
        with opened(name, backend, count=4, seed=seed) as environments:
            starts += map(tuple, environments.reset())
    assert len(set(starts)) == 12
    assert starts[:4] == starts[-4:]


def test_seeds_fit_the_libraries():
    assert max(environment_seeds(np.random.SeedSequence(2**62), 1000)) < 2**31


def test_workers_agree_with_serial_stepping_and_load_no_tensorflow():
    with (
        opened("CartPole-v1", "serial") as serial,
        opened(lambda: gym.make("CartPole-v1"), "workers") as workers,
    ):
        np.testing.assert_array_equal(serial.reset(), workers.reset())
        for _ in range(30):
            ours, theirs = (environments.step(np.array([0, 1])) for environments in (serial, workers))
            np.testing.assert_equal(ours[:4], theirs[:4])
            ended = ours.terminated
            np.testing.assert_equal(ours.final_observations[ended], theirs.final_observations[ended])
    with opened(toy_envs.ReportsTensorflow, "workers", count=1) as workers:
        workers.reset()
        assert workers.step(np.array([0])).rewards == 0


@pytest.mark.parametrize("backend", [pytest.param("envpool", marks=needs_envpool), "serial", "workers"])
def test_a_restart_begins_only_the_marked_episodes_anew(backend):
    with opened("Reacher-v5", backend, count=3) as robots:
        robots.reset()
        push = np.ones((3, 2), np.float32)
        for _ in range(20):
            robots.step(push)
        [fresh] = robots.restart(np.array([False, False, True]))
        assert np.abs(fresh[6:8]).max() < 0.01  # at rest
        ends = np.argwhere([robots.step(push).truncated for _ in range(50)])
        assert ends.tolist() == [[29, 0], [29, 1], [49, 2]]


def test_a_factory_that_repeats_one_instance_is_refused():
    env = toy_envs.Counter()
    with pytest.raises(InputError, match="same environment each time"):
        opened(lambda: env)


def test_a_re_registered_id_leaves_the_fast_back_end(monkeypatch):
    changed = dataclasses.replace(gym.spec("Hopper-v5"), kwargs={"ctrl_cost_weight": 1.0})
    monkeypatch.setitem(gym.registry, "Hopper-v5", changed)
    assert Task("Hopper-v5").choose_backend("auto") == "serial"


def test_making_a_mujoco_task_leaves_no_log_behind(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Task("HalfCheetah-v5")
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("name", "sticky"), [("PongNoFrameskip-v4", 0), ("ALE/Pong-v5", 0.25)])
def test_each_spelling_of_a_game_has_its_own_sticky_actions(name, sticky, monkeypatch):
    real, options = ale_py.ALEVectorInterface, {}
    monkeypatch.setattr(ale_py, "ALEVectorInterface", lambda **given: options.update(given) or real(**given))
    with opened(name, count=1) as games, Task(name).make_env() as game:
        assert (options["repeat_action_probability"], options["frame_skip"]) == (sticky, 4)
        assert game.unwrapped.ale.getFloat("repeat_action_probability") == sticky
        frame = game.reset(seed=0)[1]["episode_frame_number"]
        assert game.step(NOOP)[-1]["episode_frame_number"] == frame + 4
        assert games.reset().shape == (1, *game.observation_space.shape) == (1, 4, 84, 84)


def test_ale_and_gymnasium_agree_on_a_first_step():
    # They draw the no-ops differently, so Gymnasium's game is given ale-py's start.
    with (
        opened("BreakoutNoFrameskip-v4", count=1) as games,
        Task("BreakoutNoFrameskip-v4").make_env() as game,
    ):
        start, frames = games._games.reset(seed=1)
        own_start, _ = game.reset(seed=0)
        assert not start[0, :3].any()  # which is why we pad it
        assert (own_start == own_start[-1]).all()
        game.unwrapped.reset()
        for action in [FIRE] + [NOOP] * (frames["episode_frame_number"][0] - 1):
            game.unwrapped.step(action)
        for action in (2, 2, 3, 0):
            np.testing.assert_array_equal(
                games._games.step(np.array([action]))[0][0, -1], game.step(action)[0][-1]
            )


@pytest.mark.parametrize("backend", ["ale", "serial"])
def test_breakout_fires_after_each_lost_life_and_scores_the_whole_game(backend):
    with opened("BreakoutNoFrameskip-v4", backend, count=1) as games:
        games.reset()
        tracker, steps, episodes = EpisodeTracker(1), [], []
        while (
            not episodes and len(steps) < 1000
        ):  # without FIRE, a paddle that stays still gets no second ball
            steps.append(games.step(np.array([NOOP])))
            episodes = tracker.record(steps[-1])
    assert sum(np.sum(step.life_lost) for step in steps) == 4
    assert steps[-1].terminated
    assert episodes == [(sum(step.rewards[0] for step in steps), len(steps), 0, {})]


@pytest.mark.parametrize("backend", ["ale", "serial"])
def test_the_frame_cap_is_a_truncation(backend, monkeypatch):
    spec = gym.spec("BreakoutNoFrameskip-v4")
    capped = dataclasses.replace(spec, kwargs={**spec.kwargs, "max_num_frames_per_episode": 80})
    monkeypatch.setitem(gym.registry, spec.id, capped)
    with opened(spec.id, backend, count=1) as games:
        games.reset()
        steps = [games.step(np.array([2 + t // 3 % 2])) for t in range(22)]  # right and left
    [last] = [step for step in steps if step.truncated]
    assert not any(step.terminated for step in steps)
    assert (last.final_observations[0] != last.final_observations[0, -1]).any()
    assert last.observations.any() and (last.observations[0] == last.observations[0, -1]).all()


def test_atari_rewards_are_not_clipped_by_the_emulator():
    with contextlib.closing(atari.AleEnvironments(gym.spec("ALE/SpaceInvaders-v5"), [1])) as games:
        games.reset()
        assert max(games.step(np.array([FIRE])).rewards[0] for _ in range(200)) >= 5


def test_a_back_end_that_cannot_run_the_task_is_refused():
    with pytest.raises(InputError, match=r"ale cannot run CartPole-v1\. Choose from: auto, serial, workers"):
        Task("CartPole-v1").choose_backend("ale")


def test_workers_end_when_their_environments_are_dropped():
    environments = Task("CartPole-v1").open("workers", 1, np.random.SeedSequence(0))
    [process] = multiprocessing.active_children()
    del environments
    assert not process.is_alive()


@pytest.mark.parametrize(
    ("env", "count", "cores", "chosen"),
    [
        (lambda: gym.make("Hopper-v5"), 16, 2, "workers"),
        (lambda: gym.make("Hopper-v5"), 16, 1, "serial"),
        (lambda: gym.make("Hopper-v5"), 0, 2, "serial"),
        (lambda: gym.make("InvertedPendulum-v5"), 16, 2, "serial"),
        (lambda unsendable=threading.Lock(): gym.make("Hopper-v5"), 16, 2, "serial"),  # noqa: B008
        ("CartPole-v1", 1000, 2, "serial"),
    ],
)
def test_workers_are_chosen_for_a_slow_simulator_where_that_is_allowed(
    env, count, cores, chosen, monkeypatch
):
    monkeypatch.setattr("acktr.common.processes.usable_cores", lambda: cores)
    assert Task(env).choose_backend("auto", count) == chosen
    assert Task(env).choose_backend("serial", count) == "serial"


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("corner_shop:shop", "corner_shop has no class or function shop, .* Did you mean Shop"),
        ("corner_shop.py", "without .py, as in corner_shop:make_env"),
        ("./corner_shop.py:Shop", "without .py, as in corner_shop:Shop"),
    ],
)
def test_a_misnamed_environment_of_the_users_gets_the_right_name(name, advice, tmp_path, monkeypatch):
    (tmp_path / "corner_shop.py").write_text("class Shop: ...")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=advice):
        Task(name)
