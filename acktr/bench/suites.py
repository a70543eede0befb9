"""The suites. Environment versions are pinned, so that results stay comparable."""

from collections.abc import Mapping
from typing import Any, NamedTuple

DEFAULT = "default"  # the preset that `acktr train` would choose for the task

SEEDS, FIRST_SEED = 3, 1


class Suite(NamedTuple):
    tasks: tuple[str, ...]
    steps: int
    presets: tuple[str, ...] = (DEFAULT,)
    settings: Mapping[str, Any] = {}
    own_steps: Mapping[str, int] = {}  # of the tasks whose budget is not `steps`

    def budget(self, task: str) -> int:
        return self.own_steps.get(task, self.steps)


_ROBOTS = (
    *("HalfCheetah", "Hopper", "Walker2d", "Ant"),
    *("Swimmer", "Reacher", "InvertedPendulum", "InvertedDoublePendulum"),
)
_GAMES = ("BeamRider", "Breakout", "Pong", "Qbert", "Seaquest", "SpaceInvaders")

OURS = "acktr.bench.tasks:"  # what the names of the suite's own factories begin with
TUNED_ON = (  # with other seeds than those of the published figures
    *("MountainCarContinuous-v0", "Pendulum-v1", "MountainCar-v0", "FrozenLake-v1", "Taxi-v4"),
    *("LunarLander-v3", "LunarLanderContinuous-v3"),
    *(f"{OURS}{task}" for task in ("cliff_walking", "door_key_5x5", "lava_gap_s6")),
    *(f"{OURS}{task}" for task in ("cheetah_run", "cartpole_swingup", "simple_spread")),
)
HELD_OUT = (
    *("BipedalWalker-v3", "Blackjack-v1", "FrozenLake8x8-v1"),
    *(f"{OURS}{task}" for task in ("dynamic_obstacles_6x6", "empty_random_6x6")),
    *(f"{OURS}{task}" for task in ("ball_in_cup_catch", "finger_spin", "walker_stand", "simple_reference")),
)
_LONGER = {
    **dict.fromkeys(
        ("MountainCarContinuous-v0", "Pendulum-v1", "FrozenLake-v1", f"{OURS}simple_spread"), 100_000
    ),
    **dict.fromkeys(("LunarLander-v3", "LunarLanderContinuous-v3", f"{OURS}cheetah_run"), 300_000),
}

SUITES = {
    "mujoco": Suite(tuple(f"{robot}-v4" for robot in _ROBOTS), 1_000_000),
    "atari": Suite(tuple(f"{game}NoFrameskip-v4" for game in _GAMES), 10_000_000),
    "pixels": Suite(
        ("HalfCheetah-v4", "Walker2d-v4", "Reacher-v4"),
        10_000_000,
        settings={"wrappers": ["acktr.wrappers:Pixels"], "frame_stack": 3},
    ),
    "generality": Suite((*TUNED_ON, *HELD_OUT), 50_000, own_steps=_LONGER),
    "quick": Suite(("CartPole-v1", "Acrobot-v1"), 50_000, (DEFAULT, "a2c")),
}
