"""It is the same task and the same policy everywhere, and an environment is never trained blind."""

import contextlib
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from gymnasium import spaces
from rollouts import collect, runner_for

from acktr import ACKTR
from acktr.common.factory import Customisation
from acktr.common.task import Task
from acktr.errors import InputError, TrainingError

pytestmark = pytest.mark.usefixtures("elsewhere")


@pytest.mark.parametrize("options", [{"recurrent": "gru"}, {"paper_inputs": True}], ids=str)
def test_predict_refuses_a_policy_with_memory(options):
    agent = ACKTR(toy_envs.Recall, **options)
    with pytest.raises(InputError, match=r"agent\.actor\(\)"):
        agent.predict([255])
    assert agent.actor()([255]) in (0, 1)


def test_a_masked_policy_needs_its_mask():
    agent = ACKTR(toy_envs.Switches, num_envs=2, rollout_steps=4).learn(8)
    for act in (agent.predict, agent.actor()):
        with pytest.raises(InputError, match="action_mask="):
            act([0, 1, 0])
        assert act([0, 1, 0], action_mask=[1, 0] * 4).tolist() == [[0, 0], [0, 0]]
        assert act([0, 1, 0], action_mask=True).shape == (2, 2)


@pytest.mark.parametrize(
    ("name", "arguments", "skips"),
    [("Pong-v4", {}, {2, 3, 4}), ("ALE/Pong-v5", {"frameskip": 2}, {2}), ("ALE/Backgammon-v5", {}, {4})],
)
def test_a_game_keeps_its_own_frame_skip(name, arguments, skips):
    task = Task(name, Customisation(env_kwargs=arguments))
    assert task.backends() == ["serial", "workers"]
    with task.make_env() as game:
        game.reset(seed=0)
        frames = [game.step(0)[-1]["episode_frame_number"] for _ in range(40)]
    assert (set(np.diff(frames)), game.observation_space.shape) == (skips, (4, 84, 84))


def test_a_game_can_be_played_from_its_memory():
    task = Task("ALE/Pong-v5", Customisation(env_kwargs={"obs_type": "ram"}))
    with contextlib.closing(task.open("auto", 1, np.random.SeedSequence(0))) as games:
        assert games.reset().shape == (1, 128)


class Returns(toy_envs.Counter):
    def __init__(self, space, observation):
        self.observation_space, self.observation = space, observation

    def reset(self, *, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        return self.observation, 0.0, True, False, {}


BYTES, FLOATS = spaces.Box(0, 255, (16, 16, 1), np.uint8), spaces.Box(0, 1, (16, 16, 1))


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (BYTES, np.full((16, 16, 1), 0.8), "declared as uint8 from 0 to 255, but holds float64 from 0.8"),
        (BYTES, np.full((16, 16, 1), 300), "declared as uint8"),
        (FLOATS, np.full((16, 16, 1), 200.0), "declared as float32 from 0 to 1"),
        (FLOATS, np.full((16, 16, 1), 200, np.uint8), "declared as float32 from 0 to 1"),
        (
            spaces.Dict(a=BYTES, b=spaces.Discrete(2)),
            {"a": np.full((16, 16, 1), 0.8), "b": 0},
            "observation/a is",
        ),
        (spaces.Discrete(3), 3, "holds 3, but its space has only the whole numbers from 0 to 2"),
        (spaces.Dict(a=spaces.MultiDiscrete([2, 2])), {"a": [0, 0.5]}, "observation/a holds 0.5"),
    ],
)
def test_an_observation_that_would_be_lost_is_refused(space, observation, message):
    agent = ACKTR(lambda: Returns(space, observation), num_envs=2, rollout_steps=2, hidden_sizes=[2])
    for use in (agent.learn, agent.evaluate):
        with pytest.raises(TrainingError, match=f"Environment 0 failed.*{message}"):
            use(4)
    with pytest.raises(InputError, match=message):
        agent.predict(observation)


def test_pixels_of_another_type_that_keep_their_picture_are_taken():
    runner, _ = runner_for(lambda: Returns(BYTES, np.full((16, 16, 1), 200.4)), rollout_steps=1)
    assert set(collect(runner).observations.ravel()) == {200}


def test_the_order_of_a_dicts_keys_does_not_matter():
    class Signs(Returns):
        def __init__(self, keys):
            super().__init__(
                spaces.Dict([(key, spaces.Box(0, 9, (1,))) for key in keys]), {"a": [1], "b": [2]}
            )

    ACKTR(lambda: Signs("ab")).save("agent.zip")
    for agent in (
        ACKTR.load("agent.zip", lambda: Signs("ba")),
        ACKTR(lambda: Signs("ba"), init_from="agent.zip"),
    ):
        assert agent.state.require_task().open("serial", 1, np.random.SeedSequence(0)).reset().tolist() == [
            [1, 2]
        ]


def test_only_the_present_projects_code_runs():
    for folder, length in (("old", 2), ("copy", 5)):
        Path(folder).mkdir()
        Path(folder, "twin.py").write_text(f"import toy_envs\ndef make(): return toy_envs.Counter({length})")
    script = f"""
import os, sys
sys.path[0] = {str(Path(toy_envs.__file__).parent)!r}  # as in a console script, the directory is not listed
from acktr import ACKTR
from acktr.errors import InputError
for folder in "old", "../copy", "..":
    os.chdir(folder)
    try:
        if folder == "old":
            ACKTR("twin:make").save("../agent.zip")
        print(ACKTR.load({str(Path("agent.zip").absolute())!r}).evaluate(1))
    except InputError as error:
        print(error)
    sys.modules.pop("twin", None)"""
    old, copied, neither = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert (old, copied) == ("[6.0]", "[15.0]")
    assert "Work in its project's folder" in neither


def test_a_file_named_none_is_no_model():
    Path("None").touch()
    assert isinstance(Task("CartPole-v1").make_env(), gym.Env)
