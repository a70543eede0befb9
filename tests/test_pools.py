"""`envpool:TaskId`, with one task of each way in which EnvPool presents them."""

import contextlib
import ctypes.util

import gymnasium as gym
import numpy as np
import pytest
from subprocesses import run_python

from acktr import ACKTR
from acktr.cli import main
from acktr.common import mujoco
from acktr.common.factory import Customisation
from acktr.common.task import Task
from acktr.errors import InputError

pytestmark = [
    pytest.mark.usefixtures("elsewhere"),
    pytest.mark.skipif(not mujoco.envpool_installed(), reason="EnvPool is installed on Linux only"),
]


def random_steps(task, backend, count=2, steps=60):
    rng, actions = np.random.default_rng(0), task.actions
    with contextlib.closing(task.open(backend, count, np.random.SeedSequence(0))) as environments:
        environments.reset()
        draws = rng.uniform(-1, 1, (steps, environments.count, actions.size))
        return [environments.step(actions.decode(actions.best(row, environments.masks))) for row in draws]


@pytest.mark.parametrize(
    "name",
    ["HopperStand-v1", "CartPole-v1", "FrozenLake-v1", "MiniGrid-Empty-5x5-v0", "Knapsack-v1"],
)
def test_the_pool_and_single_environments_take_the_same_steps(name):
    task = Task(f"envpool:{name}", Customisation({"max_episode_steps": 50}))
    assert (task.choose_backend("auto"), task.time_limit) == ("envpool", 50)
    pooled, single = (random_steps(task, backend) for backend in ("envpool", "serial"))
    for ours, theirs in zip(pooled, single, strict=True):
        np.testing.assert_equal(ours[:4], theirs[:4])
        np.testing.assert_equal(ours.final_observations[ours.starts], theirs.final_observations[ours.starts])
    assert any(step.starts.any() for step in pooled)


def test_dm_controls_time_limit_is_a_truncation_with_the_true_last_observation():
    *_, last = random_steps(Task("envpool:CartpoleSwingup-v1"), "auto", steps=1000)
    assert last.truncated.all() and not last.terminated.any()
    assert (last.final_observations != last.observations).all()


def test_whole_numbers_are_choices_and_masks_hold():
    task = Task("envpool:Cleaner-v0")
    assert task.actions.classes == (4, 4, 4)
    assert not any(
        step.terminated.any() for step in random_steps(task, "auto")
    )  # an illegal move would end it


def test_a_game_is_atari_with_its_lives():
    task = Task("envpool:Breakout-v5")
    assert task.is_atari and not Task("envpool:CartPole-v1").is_atari
    assert any(step.life_lost.any() for step in random_steps(task, "auto", steps=100))


def test_players_who_take_turns_each_have_a_row():
    steps = random_steps(Task("envpool:TicTacToe-v1"), "auto", steps=200)
    ends = np.flatnonzero([step.terminated.all() for step in steps])
    assert set(np.diff(ends)) <= {5, 6, 7, 8, 9}  # an illegal move would end a game sooner
    assert {tuple(steps[end].rewards) for end in ends} >= {(1, -1), (-1, 1)}
    assert len(ACKTR("envpool:IntersectionMultiAgent-v0").evaluate(2)) == 2  # these move at once


def test_a_task_trains_is_scored_and_plays(capsys):
    arguments = "envpool:FetchReach-v4 --num-envs 2 --rollout-steps 50 --steps 100 --out run"
    assert main(["train", *arguments.split()]) == 0
    assert main(["eval", "run", "--episodes", "2"]) == 0
    output = capsys.readouterr().out
    assert "back end envpool" in output and "  success " in output and "Success rate " in output
    assert len(ACKTR("envpool:CartPole-v1").play(video="pole.gif")) == 1


@pytest.mark.skipif(not ctypes.util.find_library("EGL"), reason="needs libegl1")
def test_a_robot_is_drawn_in_a_process_that_has_loaded_no_opengl():
    script = """
        from acktr.common.task import Task
        env = Task("envpool:HopperStand-v1").make_env(render_mode="rgb_array")
        env.reset(seed=0)
        print(env.render().std() > 5)
    """
    assert run_python(script) == "True\n"


def test_every_id_is_a_valid_name():
    assert all(
        gym.envs.registration.EnvSpec(f"envpool:{name}", "a:b")
        for name in mujoco.load_envpool().list_all_envs()
    )


def test_what_is_wrong_is_named(monkeypatch):
    for name, arguments, cause in [
        ("HoperStand-v1", {}, "no task HoperStand-v1. Did you mean HopperStand-v1"),
        ("HopperStand-v1", {"batch_size": 1}, "acktr sets EnvPool's batch_size itself"),
        ("HopperStand-v1", {"gravity": 1}, "cannot be made: .*gravity"),
    ]:
        with pytest.raises(InputError, match=cause):
            ACKTR(f"envpool:{name}", env_kwargs=arguments)
    monkeypatch.setattr(mujoco, "envpool_installed", lambda: False)
    with pytest.raises(InputError, match=r'pip install "\.\[envpool\]"'):
        Task("envpool:HopperStand-v1")
