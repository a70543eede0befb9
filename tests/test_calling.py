"""The way of calling does not matter: one `learn` or many; an id, a factory, an instance or a vector."""

import copy
import pickle
import random

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from hypothesis import given, settings
from hypothesis import strategies as st
from rollouts import PLAIN, collect, runner_for
from run_helpers import stored_arrays

from acktr import ACKTR
from acktr.common.factory import Customisation
from acktr.common.task import Task
from acktr.config.budget import plan_stint
from acktr.errors import InputError, RunWarning

pytestmark = pytest.mark.usefixtures("elsewhere")
SMALL = {"rollout_steps": 8, "hidden_sizes": [8], "critic_hidden_sizes": [8], "steps": 1000}
MODES = gym.vector.AutoresetMode


def pendulum():
    """Its rewards draw from the global generator, and its time limit comes soon."""
    env = gym.make("Pendulum-v1", max_episode_steps=40)
    return gym.wrappers.TransformReward(env, lambda reward: reward + np.random.normal() + random.random())


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    agent = ACKTR(pendulum, num_envs=4, **SMALL).learn(1000)
    return stored_arrays(agent, tmp_path_factory.mktemp("whole") / "agent.zip")


@settings(max_examples=3)
@given(st.lists(st.integers(1, 999), min_size=19, max_size=19, unique=True))
def test_twenty_calls_give_the_weights_of_one(whole, tmp_path_factory, cuts):
    agent = ACKTR(pendulum, num_envs=4, **SMALL)
    for steps in np.diff([0, *sorted(cuts), 1000]):
        agent.learn(steps)
        np.random.seed(int(steps))  # the script's own use of it
    np.testing.assert_equal(stored_arrays(agent, tmp_path_factory.mktemp("loop") / "agent.zip"), whole)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_vector_environment_gives_the_weights_of_a_factory(whole, mode, wrapped):
    envs = gym.vector.SyncVectorEnv([pendulum] * 4, autoreset_mode=mode)
    agent = ACKTR(gym.wrappers.vector.TransformReward(envs, lambda r: r) if wrapped else envs, **SMALL)
    for _ in range(4):
        agent.learn(250)
    np.testing.assert_equal(stored_arrays(agent, "agent.zip"), whole)


@settings(max_examples=2)
@given(st.integers(0, 2**31))
def test_an_id_a_factory_and_an_instance_give_the_same_weights(seed):
    ways = "CartPole-v1", lambda: gym.make("CartPole-v1"), gym.make("CartPole-v1")
    first, *others = (ACKTR(env, seed=seed, num_envs=1, **SMALL).learn(20).learn(20) for env in ways)
    for other in others:
        np.testing.assert_equal(other.state.policy.arrays(), first.state.policy.arrays())


def test_processes_of_a_vector_environment_give_the_rollouts_of_a_factory():
    def make():
        return gym.make("Pendulum-v1", max_episode_steps=8)

    envs, options = gym.vector.AsyncVectorEnv([make] * 2, context="spawn"), {"count": 2, "rollout_steps": 5}
    runners = [runner_for(env, "continuous", **options)[0] for env in (make, envs)]
    for _ in range(4):
        np.testing.assert_array_equal(*(collect(runner).observations for runner in runners))
    envs.close()


def test_without_a_budget_short_calls_keep_a_third_of_the_bound_and_long_ones_run_it_down():
    assert plan_stint(1000, 0, 0, 1_000_000, 0) == (1000, 1000, 1000)
    assert plan_stint(1000, 30_000, 30_000, 30_000, 43_000) == (31_000, 31_000, 45_000)
    assert plan_stint(30_000, 30_000, 30_000, 30_000, 30_000) == (60_000, 60_000, 60_000)
    seen, agent = [], ACKTR(toy_envs.Counter, num_envs=2, rollout_steps=4, max_kl=0.3)
    for _ in range(4):
        agent.learn(8, callback=seen.append)
    assert [metrics.max_kl for metrics in seen] == pytest.approx([0.3, 0.15, 0.1, 0.1])


def test_an_instances_episodes_go_on_unless_it_is_used_between_two_calls():
    env = toy_envs.Counter(-1)
    agent = ACKTR(env, rollout_steps=4).learn(4).learn(4)
    assert env.state == 8
    assert copy.deepcopy(env).step(0)[0] == 9
    assert agent.learn(4) and env.state == 12
    env.step(0)
    assert not {"step", "reset"} & set(vars(env))
    assert agent.learn(4) and env.state == 4
    with pytest.warns(RunWarning, match="cut off"):
        agent.evaluate(1, max_steps=7)
    assert agent.learn(4) and env.state == 4


def test_the_scripts_global_generators_are_left_alone():
    class Seeds(toy_envs.Counter):
        def __init__(self):
            super().__init__()
            random.seed(0)

    random.seed(5), np.random.seed(5)
    expected = [(random.random(), np.random.random()) for _ in range(3)]
    random.seed(5), np.random.seed(5)
    drawn, agent = [], ACKTR(Seeds, num_envs=2, rollout_steps=4)
    agent.learn(16, callback=lambda _: drawn.append((random.random(), np.random.random())))
    assert [*drawn, (random.random(), np.random.random())] == expected


def test_only_false_stops_a_run():
    agent = ACKTR(toy_envs.Counter, num_envs=2, rollout_steps=4)
    answers = iter([0, 0.0, "", [], np.zeros(2), None, np.False_, False])
    assert agent.learn(800, callback=lambda _: next(answers)).steps == 7 * 8
    assert agent.learn(callback=lambda _: next(answers)).steps == 8 * 8


def ages_at_step_32(env):
    runner, _ = runner_for(env, count=4, stagger_episodes=True, rollout_steps=2, **PLAIN)
    return [collect(runner) for _ in range(17)][-1].observations[:4, 0].tolist()


@pytest.mark.parametrize("truncate", [False, True])
def test_episodes_are_staggered_under_an_environments_own_time_limit(truncate):
    assert ages_at_step_32(lambda: toy_envs.Counter(16, truncate)) == [0, 4, 8, 12]


def test_episodes_that_cannot_be_staggered_are_pointed_out():
    envs = toy_envs.vector_of([lambda: toy_envs.Counter(16, True)] * 4, MODES.SAME_STEP)
    with pytest.warns(RunWarning, match="stay in step"):
        assert ages_at_step_32(envs) == [0] * 4


@pytest.mark.parametrize("custom", [{"frame_stack": 3}, {"wrappers": ("FrameStackObservation(3)",)}], ids=str)
def test_stacked_frames_outlast_the_environments_buffer(custom):
    env = Task(lambda: toy_envs.Counter(reuses=True), Customisation(**custom)).make_env()
    env.reset()
    env.step(0)
    assert env.step(0)[0].ravel().tolist() == [0, 1, 2]


def test_each_environment_gets_its_own_arguments():
    lengths, arguments = [], {"config": {"length": 7}}

    def make(config):
        lengths.append(config.pop("length", None))
        return toy_envs.Counter()

    agent = ACKTR(make, env_kwargs=arguments, num_envs=2)
    arguments["config"]["length"] = 9
    agent.evaluate(2)
    assert (lengths, agent.settings.env_kwargs) == ([7] * 3, {"config": {"length": 7}})


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, copy.copy, lambda agent: pickle.loads(pickle.dumps(agent))]
)
def test_a_copy_is_an_agent_of_its_own(duplicate):
    agent = ACKTR(toy_envs.Echo, num_envs=4, **SMALL).learn(32, out="run")
    twin, before = duplicate(agent), stored_arrays(agent, "before.zip")
    agent.learn(32, out="run")
    np.testing.assert_equal(stored_arrays(twin, "twin.zip"), before)
    assert (twin.steps, agent.steps) == (32, 64)
    with pytest.raises(InputError, match="already holds a run"):
        twin.learn(32, out="run")
    with pytest.raises(TypeError, match="Copy the agent"):
        duplicate(agent.actor())
