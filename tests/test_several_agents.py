"""PettingZoo's parallel environments."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image
from reporting_envs import Relay
from rollouts import collect, runner_for
from test_examples import example

from acktr import ACKTR
from acktr.common.factory import Customisation
from acktr.common.task import Task
from acktr.errors import InputError

pytestmark = pytest.mark.usefixtures("elsewhere")


@pytest.mark.parametrize("backend", ["serial", "workers"])
def test_an_agent_that_has_left_idles_until_its_game_restarts(backend, monkeypatch):
    monkeypatch.setenv("ACKTR_CORES", "2")
    task = Task(Relay, Customisation(info_keys=("number",)))
    with contextlib.closing(task.open(backend, 9, np.random.SeedSequence(0))) as games:
        games.reset()
        steps = [games.step(games.masks.argmax(axis=1)) for _ in range(4)]
    assert [step.rewards[6:].tolist() for step in steps] == [[1, 2, 3], [0, 2, 3], [0, 0, 3], [1, 2, 3]]
    assert [np.flatnonzero(step.idle).tolist() for step in steps] == [[], [0, 3, 6], [0, 1, 3, 4, 6, 7], []]
    assert np.flatnonzero(steps[1].terminated).tolist() == [1, 4, 7]
    assert np.flatnonzero(steps[2].truncated).tolist() == [2, 5, 8]
    assert (steps[2].final_observations[8, -1], steps[2].observations[8, -1]) == (33, 30)
    assert steps[2].figures == {row: {"number": 3} for row in (2, 5, 8)}


def test_a_rollout_counts_only_the_steps_of_agents_that_play():
    runner, _ = runner_for(Relay, count=6, rollout_steps=3, stagger_episodes=True)
    rollout = collect(runner)
    assert rollout.valid.sum() == 12
    assert sorted(episode[:2] for episode in rollout.episodes) == [
        (1, 1),
        (1, 1),
        (4, 2),
        (4, 2),
        (9, 3),
        (9, 3),
    ]
    assert all(collect(runner).valid.any() for _ in range(3))  # a staggered game restarts as a whole


@pytest.mark.parametrize("env", [Relay, Relay()], ids=["factory", "instance"])
def test_a_game_is_one_episode_with_its_agents_mean_return(env):
    scores = ACKTR(env, info_keys=["number"]).evaluate(5)
    assert (scores, scores.lengths, scores.info) == ([14 / 3] * 5, [3] * 5, {"number": 2})


def test_a_game_is_recorded():
    assert ACKTR(Relay).play(2, video="game.gif") == pytest.approx([14 / 3] * 2)
    with Image.open("game.gif") as video:
        assert video.n_frames > 1


def test_the_batch_holds_whole_games():
    settings = ACKTR(Relay).settings
    assert settings.num_envs % 3 == 0 and ACKTR(Relay()).settings.num_envs == 3
    with pytest.raises(InputError, match=r"num_envs counts agents, 3 to an environment\. Try 18"):
        ACKTR(Relay, num_envs=16)


def test_what_one_policy_cannot_play_is_refused():
    from pettingzoo.utils import parallel_to_aec

    class Uneven(Relay):
        def action_space(self, agent):
            return gym.spaces.Discrete(agent + 1)

    for env, settings, cause in [
        (Uneven, {}, r"1 has the action space Discrete\(2\) and 2 has Discrete\(3\)"),
        (lambda: parallel_to_aec(example("rendezvous")["Rendezvous"]()), {}, "take turns"),
        (Relay, {"frame_stack": 2}, "takes no wrappers or frame_stack"),
        (Relay, {"workers": 2}, "cannot train on Ray"),
    ]:
        with pytest.raises(InputError, match=cause):
            ACKTR(env, **settings)


@pytest.mark.filterwarnings("ignore:The old environment creation API")
def test_the_example_is_a_parallel_environment_whose_agents_learn_to_meet():
    from pettingzoo.test import parallel_api_test

    rendezvous = example("rendezvous")
    parallel_api_test(rendezvous["Rendezvous"](), 50)
    assert rendezvous["main"]() > 0.8
