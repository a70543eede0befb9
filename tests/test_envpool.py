"""EnvPool stands in only for tasks that it steps as Gymnasium does."""

import contextlib
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from acktr.common import cores, mujoco
from acktr.common.task import Task

pytestmark = [
    pytest.mark.skipif(not mujoco.envpool_installed(), reason="EnvPool is installed on Linux only"),
    pytest.mark.filterwarnings("ignore:.*is out of date"),
]
NAMES = [f"{name}-v{version}" for name in mujoco._MODULES for version in (4, 5)]
NAMES.remove("Pusher-v4")  # Gymnasium refuses it under MuJoCo 3


def state_in(observation, robot, name):
    """Positions and velocities. Observations leave out the place on the floor, on which nothing depends."""
    nq, nv = robot.model.nq, robot.model.nv
    if name == "Reacher":
        angles = np.arctan2(observation[2:4], observation[:2])
        return np.r_[angles, observation[4:6]], np.r_[observation[6:8], 0, 0]
    if name == "InvertedDoublePendulum":
        return np.r_[observation[0], np.arctan2(observation[1:3], observation[3:5])], observation[5:8]
    if name == "Pusher":
        slid = (observation[17:19] - robot.model.body("object").pos[:2])[::-1]
        return np.r_[observation[:7], slid, 0, 0], np.r_[observation[7:14], np.zeros(4)]
    hidden = {"InvertedPendulum": 0, "HalfCheetah": 1, "Hopper": 1, "Walker2d": 1}.get(name, 2)
    return np.r_[np.zeros(hidden), observation[: nq - hidden]], observation[nq - hidden : nq + nv - hidden]


@pytest.mark.parametrize("name", NAMES)
def test_envpool_and_gymnasium_agree_through_a_fall(name):
    task, rng = Task(name), np.random.default_rng(0)
    with contextlib.closing(task.open("auto", 1, np.random.SeedSequence(0))) as pool, task.make_env() as env:
        assert pool.backend == "envpool"
        [first], robot = pool.reset(), env.unwrapped
        env.reset(seed=0)
        robot.set_state(*state_in(first, robot, robot.spec.name))
        np.testing.assert_allclose(first, robot._get_obs(), atol=1e-6)
        # Their MuJoCo versions solve many contacts a little differently, so these start each step together.
        drifts = robot.spec.name in ("Ant", "HumanoidStandup")
        tolerance = 0.02 if drifts else 1e-3
        for _ in range(40):
            action = np.float32(rng.uniform(env.action_space.low, env.action_space.high))
            step, (observation, reward, terminated, *_) = pool.step(action[None]), env.step(action)
            np.testing.assert_allclose(step.final_observations[0], observation, tolerance, tolerance)
            assert (step.rewards[0], step.terminated[0]) == (pytest.approx(reward, abs=tolerance), terminated)
            if terminated:
                break
            if drifts:
                robot.set_state(*state_in(step.observations[0], robot, robot.spec.name))


@pytest.mark.parametrize("name", NAMES)
def test_envpool_and_gymnasium_start_episodes_alike(name):
    task, both = Task(name), np.ones(2, bool)
    with contextlib.closing(task.open("auto", 2, np.random.SeedSequence(0))) as pool, task.make_env() as env:
        pool.reset()
        ours = np.concatenate([pool.restart(both) for _ in range(200)])
        theirs = np.array([env.reset(seed=seed)[0] for seed in range(400)])
    spread = np.hypot(ours.std(0), theirs.std(0))
    assert np.all(np.abs(ours.mean(0) - theirs.mean(0)) <= 5 * spread / np.sqrt(400) + 1e-6)
    np.testing.assert_allclose(ours.std(0), theirs.std(0), rtol=0.4, atol=1e-6)


@pytest.mark.skipif(sys.platform != "linux" or len(cores.core_ids()) < 2, reason="needs two cores on Linux")
@pytest.mark.parametrize("name", ["Ant-v5", "envpool:HopperStand-v1", "PongNoFrameskip-v4"])
def test_the_threads_that_simulate_share_out_the_cores(name, monkeypatch):
    monkeypatch.setenv("ACKTR_CORES", "2")
    task, allowed = Task(name), os.sched_getaffinity(0)
    mujoco.load_envpool()
    before = set(cores.thread_ids())
    with contextlib.closing(task.open("auto", 4, np.random.SeedSequence(0))) as environments:
        environments.reset()
        actions = task.actions.decode(np.zeros((4, 1 if task.actions.classes else task.actions.size)))
        for _ in range(200):
            environments.step(actions)
        busiest = sorted(set(cores.thread_ids()) - before, key=nanoseconds_run)[-2:]
        first, second = map(os.sched_getaffinity, busiest)
    assert not first & second
    assert first | second == allowed == os.sched_getaffinity(0)


def nanoseconds_run(thread):
    return int(Path(f"/proc/self/task/{thread}/schedstat").read_text().split()[0])
