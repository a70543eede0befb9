"""Shows a policy's episodes, in a window or as a video."""

import contextlib
import itertools
import math
import os
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from acktr.acting import videos
from acktr.acting.actor import Actor
from acktr.common import mujoco
from acktr.common.parallel import ParallelEnvironments
from acktr.common.serial import mask_reader
from acktr.common.task import Task
from acktr.errors import InputError, RunWarning, describe, missing_extra
from acktr.runtime.files import user_path

_VIDEO_STEPS = 3000  # per episode, by default
_ATARI_STEPS_PER_SECOND = 15


def require_screen_or_encoder(video: Path | None) -> None:
    """Refuses what cannot work, and picks MuJoCo's OpenGL. Call it before any environment is made."""
    if video is None and mujoco.is_headless():
        raise InputError("There is no display to open a window on. Record instead, with --video FILE.mp4.")
    if video:
        videos.require_writable(user_path(video))
    if mujoco.is_headless():
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # else pygame prints errors as it seeks a screen
    mujoco.choose_opengl()


def play(
    task: Task, actor: Actor, episodes: int, video: Path | None, seed: int, max_steps: int | None
) -> list[float]:
    returns, cut_off = [], 0
    limit = max_steps or (_VIDEO_STEPS if video else None)
    env = task.make_env(render_mode="rgb_array" if video else "human")
    rate = _ATARI_STEPS_PER_SECOND if task.is_atari else getattr(env, "metadata", {}).get("render_fps") or 30
    with contextlib.closing(env), _recorder(env, user_path(video), rate) if video else _pacer(rate) as show:
        for episode in range(episodes):
            actor.reset()
            steps = (_game if task.agents else _episode)(env, task, actor, seed, episode, show, not video)
            rewards, ends = zip(*itertools.islice(steps, limit), strict=True)
            returns.append(sum(rewards))
            cut_off += not ends[-1]
    if cut_off:
        warnings.warn(
            f"{cut_off} of {episodes} episodes were cut off at {limit:,} steps, and their returns count "
            "only those. To see more, raise max_steps.",
            RunWarning,
            stacklevel=3,
        )
    return returns


def _episode(
    env: Any, task: Task, actor: Actor, seed: int, number: int, show: Callable[[], None], draws_itself: bool
) -> Iterator[tuple[float, bool]]:
    """Each step's reward, and whether it was the last."""
    with _rendering(env, active=draws_itself):
        observation, info = env.reset(seed=None if number else seed)
    if task.is_mujoco and not number:
        mujoco.follow_robot(env.unwrapped)
    read_mask, ended = mask_reader(env, task.interface), False
    while not ended:
        show()
        mask = read_mask(info)  # as in training, a step without one allows everything
        action = actor(observation, True if mask is None else mask)
        observation, reward, terminated, truncated, info = env.step(action)
        yield float(reward), (ended := bool(terminated or truncated))


def _game(
    env: Any, task: Task, actor: Actor, seed: int, number: int, show: Callable[[], None], draws_itself: bool
) -> Iterator[tuple[float, bool]]:
    """The same for several agents, with their mean reward."""
    game = ParallelEnvironments(lambda: env, task.interface, [seed + number] * len(task.agents), owned=False)
    observations, starts, ended = game.reset(), None, False
    while not ended:
        show()
        step = game.step(actor.go_on(observations, game.masks, starts))
        observations, starts = step.observations, step.starts
        yield float(step.rewards.mean()), (ended := bool(starts.all()))


@contextlib.contextmanager
def _pacer(rate: float) -> Iterator[Callable[[], None]]:
    """An environment in a window draws itself. Not all keep to real time."""
    last = time.monotonic()

    def wait() -> None:
        nonlocal last
        time.sleep(max(last + 1 / rate - time.monotonic(), 0))
        last = time.monotonic()

    yield wait


@contextlib.contextmanager
def _recorder(env: gym.Env[Any, Any], path: Path, rate: float) -> Iterator[Callable[[], None]]:
    stride, steps = math.ceil(rate / videos.format_of(path).max_rate), itertools.count()
    with videos.writing(path, rate / stride) as add_frame:

        def record() -> None:
            if next(steps) % stride == 0:
                with _rendering(env):
                    frame = np.asarray(env.render())
                add_frame(frame)

        yield record


@contextlib.contextmanager
def _rendering(env: gym.Env[Any, Any], active: bool = True) -> Iterator[None]:
    try:
        yield
    except gym.error.DependencyNotInstalled as error:
        raise missing_extra("Drawing this environment", "video") from error
    except Exception as error:
        if not active:
            raise
        is_mujoco = hasattr(env.unwrapped, "mujoco_renderer")
        raise InputError(
            f"{mujoco.NO_OPENGL if is_mujoco else 'The environment cannot render'} ({describe(error)})"
        ) from error
