"""The settings of a run, their presets and schedules, and how they are fitted to a task."""

from acktr.config.presets import PRESETS
from acktr.config.settings import Settings

__all__ = ["PRESETS", "Settings"]
