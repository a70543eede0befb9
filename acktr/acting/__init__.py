"""A trained policy at work: acting, scoring, video and export."""

from acktr.acting.actor import Actor
from acktr.acting.evaluation import Scores

__all__ = ["Actor", "Scores"]
