"""Gymnasium's stock MuJoCo tasks, stepped in C++ by EnvPool."""

import ctypes.util
import functools
import importlib.util
import math
import operator
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from acktr.common.cores import simulator_threads
from acktr.common.vector import Environments, Step
from acktr.errors import InputError
from acktr.runtime.loading import load_library

_MODULES = {
    "Ant": "ant",
    "HalfCheetah": "half_cheetah",
    "Hopper": "hopper",
    "Humanoid": "humanoid",
    "HumanoidStandup": "humanoidstandup",
    "InvertedDoublePendulum": "inverted_double_pendulum",
    "InvertedPendulum": "inverted_pendulum",
    "Pusher": "pusher",
    "Reacher": "reacher",
    "Swimmer": "swimmer",
    "Walker2d": "walker2d",
}
_SEE_CONTACTS = ("Humanoid", "HumanoidStandup")  # by default, EnvPool gives their v4 zeros for these forces
# How finely round shapes, boxes and shadows are drawn, in a picture of that many pixels across.
_DETAIL, _DETAIL_WIDTH = {"numslices": 8, "numstacks": 2, "numquads": 1, "shadowsize": 0}, 42
NO_OPENGL = "MuJoCo cannot render here. On Debian or Ubuntu, run: sudo apt install libegl1 libgl1-mesa-dri"


def is_stock_task(spec: EnvSpec) -> bool:
    """Whether EnvPool has this very task. A re-registered id may name another."""
    stock = f"gymnasium.envs.mujoco.{_MODULES.get(spec.name)}_v{spec.version}:{spec.name}Env"
    unchanged = not (spec.kwargs or spec.additional_wrappers or spec.namespace)
    return spec.version in (4, 5) and spec.entry_point == stock and unchanged and bool(spec.max_episode_steps)


def stock_arguments(spec: EnvSpec) -> dict[str, Any]:
    """With these, EnvPool's task is Gymnasium's."""
    contacts = {"post_constraint": True} if spec.name in _SEE_CONTACTS else {}
    return {"max_episode_steps": spec.max_episode_steps, **contacts}


def envpool_installed() -> bool:
    return importlib.util.find_spec("envpool") is not None


def load_envpool() -> Any:
    _why_envpool_cannot_draw()
    return load_library("envpool")


def open_pool(task_id: str, seeds: Sequence[int], arguments: Mapping[str, Any]) -> Any:
    """One of EnvPool's environments for each seed."""
    envpool = load_envpool()
    with simulator_threads(len(seeds)) as threads:
        sizes = {"num_envs": len(seeds), "num_threads": threads}
        return envpool.make(task_id, env_type="gymnasium", env_seed=list(seeds), **sizes, **arguments)


def require_envpool_can_draw() -> None:
    """Its MuJoCo would end the process."""
    if cause := _why_envpool_cannot_draw():
        raise InputError(cause)


@functools.cache
def _why_envpool_cannot_draw() -> str | None:
    """Loads the system's EGL. On Linux, EnvPool draws robots only if that comes before its own copy."""
    if sys.platform != "linux":
        return None
    if "envpool" in sys.modules:
        return "EnvPool cannot draw a robot if your program imports it before acktr does. Use acktr play."
    try:
        ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
    except OSError:
        return NO_OPENGL
    return None


def make_stock_task(spec: EnvSpec, **options: Any) -> gym.Env[Any, Any]:
    """Without MuJoCo's remarks on Gymnasium's own models, which it also logs to the working directory."""
    import mujoco

    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        return gym.make(spec, **options)
    finally:
        mujoco.set_mju_user_warning(handler)


def work_per_step(env: Any) -> int:
    """Degrees of freedom times evaluations of the dynamics. Each unit takes a few microseconds."""
    import mujoco

    stages = 4 if env.model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4 else 1
    return env.model.nv * getattr(env, "frame_skip", 1) * stages


def follow_robot(env: Any) -> None:
    """Turns on the model's `track` camera, unless one was chosen. Gymnasium 1.4's stands still."""
    import mujoco

    camera, renderer = mujoco.mj_name2id(env.model, mujoco.mjtObj.mjOBJ_CAMERA, "track"), env.mujoco_renderer
    if camera >= 0 and getattr(env, "camera_name", None) is None and getattr(env, "camera_id", None) is None:
        renderer.camera_id = camera
        if renderer.viewer:  # a window has a camera of its own
            renderer.viewer.cam.type, renderer.viewer.cam.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, camera


def is_headless() -> bool:
    return sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def choose_opengl() -> None:
    """Without a display, EGL."""
    if is_headless() and ctypes.util.find_library("EGL"):
        os.environ.setdefault("MUJOCO_GL", "egl")


def own_camera(env: Any, size: int) -> Any:
    """A renderer of small images, apart from the one that `env.render` uses. It follows the robot."""
    import mujoco
    from gymnasium.envs.mujoco import MujocoRenderer

    choose_opengl()
    track = mujoco.mj_name2id(env.model, mujoco.mjtObj.mjOBJ_CAMERA, "track")
    # Left alone, a free camera would aim at wherever the robot's parts are in the first frame.
    config = {"lookat": env.model.stat.center, **(env.mujoco_renderer.default_cam_config or {})}
    return MujocoRenderer(env.model, env.data, config, size, size, camera_id=track)


def open_plain_viewer(camera: Any) -> None:
    """Shadows, reflections and facets smaller than a pixel would take most of a software renderer's time."""
    import mujoco

    quality = camera.model.vis.quality  # a viewer reads it only as it opens
    usual = {name: getattr(quality, name) for name in _DETAIL}
    try:
        for name, count in _DETAIL.items():
            setattr(quality, name, min(usual[name], math.ceil(count * camera.width / _DETAIL_WIDTH)))
        camera.render("rgb_array")
    finally:
        for name, count in usual.items():
            setattr(quality, name, count)
    effects = mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION
    camera.viewer.scn.flags[[effect.value for effect in effects]] = 0


class EnvPoolEnvironments(Environments):
    backend = "envpool"

    def __init__(self, spec: EnvSpec, seeds: Sequence[int]) -> None:
        self.count, self._pool = len(seeds), open_pool(spec.id, seeds, stock_arguments(spec))
        self._ids = self._pool.all_env_ids
        self._fields = operator.itemgetter(
            *map(self._pool._state_keys.index, ("obs", "reward", "done", "trunc"))
        )

    def reset(self) -> np.ndarray:
        return self._pool.reset()[0]

    def step(self, actions: np.ndarray) -> Step:
        # Past EnvPool's Python wrapper, which takes longer than acting does to build what we do not read.
        self._pool._send([self._ids, self._ids, actions.astype(np.float64)])
        final, rewards, done, truncated = self._fields(self._pool._recv())
        if not np.count_nonzero(done):
            return Step(final, rewards, done, truncated, final)
        observations = final.copy()
        observations[done] = self.restart(done)  # left alone, EnvPool would spend the next step on the reset
        return Step(observations, rewards, done & ~truncated, truncated, final)

    def restart(self, which: np.ndarray) -> np.ndarray:
        self._pool._reset(self._ids[which])
        return self._fields(self._pool._recv())[0]

    def close(self) -> None:
        self._pool.close()
