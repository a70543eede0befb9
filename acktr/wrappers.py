"""Wrappers to name in `--wrappers`."""

from typing import Any

import gymnasium as gym
import numpy as np

from acktr.common import mujoco
from acktr.errors import InputError, describe

__all__ = ["Pixels"]


class Pixels(gym.ObservationWrapper[Any, Any, Any]):
    """A MuJoCo task seen only through its camera: `size` × `size` RGB, with no shadows or reflections."""

    def __init__(self, env: gym.Env[Any, Any], size: int = 42) -> None:
        super().__init__(env)
        if not hasattr(env.unwrapped, "mujoco_renderer"):
            raise InputError("Pixels is for Gymnasium's MuJoCo tasks. For others, use AddRenderObservation.")
        self.observation_space = gym.spaces.Box(0, 255, (size, size, 3), np.uint8)
        self._camera = mujoco.own_camera(env.unwrapped, size)

    def observation(self, observation: Any) -> np.ndarray:
        try:
            if self._camera.viewer:  # Gymnasium would draw in the context of the last environment to be made
                self._camera.viewer.make_context_current()
            else:
                mujoco.open_plain_viewer(self._camera)
            return self._camera.render("rgb_array")
        except Exception as error:
            raise InputError(f"{mujoco.NO_OPENGL} ({describe(error)})") from error

    def close(self) -> None:
        if self._camera.viewer:
            self._camera.viewer.make_context_current()
        self._camera.close()
        super().close()
