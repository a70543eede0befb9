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


_ROBOTS = (
    *("HalfCheetah", "Hopper", "Walker2d", "Ant"),
    *("Swimmer", "Reacher", "InvertedPendulum", "InvertedDoublePendulum"),
)
_GAMES = ("BeamRider", "Breakout", "Pong", "Qbert", "Seaquest", "SpaceInvaders")

SUITES = {
    "mujoco": Suite(tuple(f"{robot}-v4" for robot in _ROBOTS), 1_000_000),
    "atari": Suite(tuple(f"{game}NoFrameskip-v4" for game in _GAMES), 10_000_000),
    "pixels": Suite(
        ("HalfCheetah-v4", "Walker2d-v4", "Reacher-v4"),
        10_000_000,
        settings={"wrappers": ["acktr.wrappers:Pixels"], "frame_stack": 3},
    ),
    "quick": Suite(("CartPole-v1", "Acrobot-v1"), 50_000, (DEFAULT, "a2c")),
}
