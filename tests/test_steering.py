"""A program reaches the training environments, evaluates in others, and brings its own wrappers."""

import contextlib
import functools
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
from reporting_envs import Reporting, script_wrapper, wrapped
from test_foreign_vectors import VecEnv

from acktr import ACKTR
from acktr.common.steering import Request
from acktr.common.task import Task
from acktr.errors import InputError, RunWarning

pytestmark = pytest.mark.usefixtures("elsewhere")
SMALL = {"num_envs": 2, "rollout_steps": 3}


@pytest.mark.parametrize(
    ("make", "backend"),
    [
        (lambda: wrapped, "serial"),
        (lambda: wrapped, "workers"),
        (lambda: gym.vector.SyncVectorEnv([wrapped] * 2), "auto"),
        (lambda: gym.vector.AsyncVectorEnv([wrapped] * 2, context="spawn"), "auto"),
        (lambda: VecEnv(wrapped, 2), "auto"),
    ],
)
def test_requests_get_through_wrappers_on_every_back_end(make, backend):
    env = make()
    with contextlib.closing(Task(env).open(backend, 2, np.random.SeedSequence(0))) as environments:
        environments.reach(Request("set", "level", (5,)))  # before the first reset, too
        environments.reset()
        with pytest.raises(InputError, match="The environment has no attribute levle"):
            environments.reach(Request("set", "levle", (1,)))
        assert environments.reach(Request("call", "raise_level", (), {"by": 2})) == [7, 7]
        assert environments.reach(Request("get", "level")) == [7, 7]
        assert environments.step(np.zeros(2, int)).rewards.tolist() == [7, 7]
        if backend == "workers":
            with pytest.raises(InputError, match="raise_level raised TypeError"):
                environments.reach(Request("call", "raise_level"))
            with pytest.raises(InputError, match="cannot be sent to a worker"):
                environments.reach(Request("set", "level", (threading.Lock(),)))
    getattr(env, "close", list)()


def test_a_curriculum_is_evaluated_on_its_last_level():
    agent, seen = ACKTR(Reporting(), rollout_steps=3, eval_every=3, eval_env=lambda: Reporting(level=100)), []

    def harder(metrics):
        seen.append((agent.state.progress.episodes[-1].score, metrics.eval_return))
        agent.envs.call("raise_level", 1)

    agent.envs.set_attr("level", 10)
    agent.learn(9, out="run", callback=harder)
    assert seen == [(30, 300), (33, 300), (36, 300)] and agent.envs.get_attr("level") == [13]
    with pytest.raises(InputError, match=r"in eval_env, has no import path .* Pass it again"):
        ACKTR.load("run", env=Reporting).learn(3)


def test_a_wrong_evaluation_environment_is_refused_before_training():
    agent = ACKTR(Reporting, eval_every=10**6, eval_env="CartPole-v1")
    with pytest.raises(InputError, match="but this environment has"):
        agent.learn()
    with pytest.raises(InputError, match="very environment that is trained on"):
        ACKTR(env := Reporting(), eval_every=9, eval_env=env).learn()
    with pytest.raises(InputError, match="eval_env would have no effect here: it needs eval_every"):
        ACKTR(Reporting, eval_env=Reporting)


def test_a_robot_leaves_cpp_when_a_callback_reaches_for_it():
    pytest.importorskip("envpool")
    agent, rewards = ACKTR("InvertedPendulum-v5", **SMALL), []

    def slow_down(metrics):
        agent.envs.set_attr("frame_skip", 1)
        rewards.append(agent.envs.get_attr("dt"))

    with pytest.warns(RunWarning, match="goes on in the slower serial back end") as caught:
        agent.learn(18, callback=slow_down)
    assert rewards == [[0.02, 0.02]] * 3 and len([w for w in caught if w.category is RunWarning]) == 1


def test_a_wrapper_of_the_running_script_works_and_is_found_again_there(monkeypatch):
    Doubled = script_wrapper()
    monkeypatch.setattr(sys.modules["__main__"], "Doubled", Doubled, raising=False)
    agent = ACKTR(Reporting, wrappers=[Doubled])
    assert agent.evaluate(1, backend="workers") == [6]
    agent.save("agent.zip")
    assert ACKTR.load("agent.zip").evaluate(1) == [6]

    monkeypatch.setattr(sys.modules["__main__"], "Doubled", print)  # a file cannot call a script's function
    assert ACKTR.load("agent.zip").predict([0]) in (0, 1)
    with pytest.raises(InputError, match="Doubled, in wrappers, has no import path"):
        ACKTR.load("agent.zip").evaluate(1)
    shorter = functools.partial(gym.wrappers.TimeLimit, max_episode_steps=2)
    assert ACKTR.load("agent.zip", wrappers=[Doubled, shorter, lambda env: Doubled(env)]).evaluate(1) == [8]
