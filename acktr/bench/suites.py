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
# The default recipes were tuned on the first tasks, with other seeds, and never on the second.
TUNED_ON = {
    "Acrobot-v1": 50_000,
    "MountainCarContinuous-v0": 100_000,
    "Pendulum-v1": 100_000,
    "LunarLander-v3": 300_000,
    "LunarLanderContinuous-v3": 300_000,
    "FrozenLake-v1": 100_000,
    f"{OURS}cliff_walking": 50_000,
    f"{OURS}door_key_5x5": 50_000,
    f"{OURS}cheetah_run": 300_000,
    f"{OURS}simple_spread": 300_000,
}
HELD_OUT = {
    "MountainCar-v0": 100_000,
    "BipedalWalker-v3": 100_000,
    "Blackjack-v1": 50_000,
    "Taxi-v4": 100_000,
    f"{OURS}lava_gap_s6": 50_000,
    f"{OURS}unlock": 100_000,
    f"{OURS}cartpole_swingup": 100_000,
    f"{OURS}ball_in_cup_catch": 100_000,
    f"{OURS}simple_reference": 100_000,
}

SUITES = {
    "mujoco": Suite(tuple(f"{robot}-v4" for robot in _ROBOTS), 1_000_000),
    "atari": Suite(tuple(f"{game}NoFrameskip-v4" for game in _GAMES), 10_000_000),
    "pixels": Suite(
        ("HalfCheetah-v4", "Walker2d-v4", "Reacher-v4"),
        10_000_000,
        settings={"wrappers": ["acktr.wrappers:Pixels"], "frame_stack": 3},
    ),
    "generality": Suite((*TUNED_ON, *HELD_OUT), 100_000, own_steps=TUNED_ON | HELD_OUT),
    "quick": Suite(("CartPole-v1", "Acrobot-v1"), 50_000, (DEFAULT, "a2c")),
}
