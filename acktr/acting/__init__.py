"""A trained policy at work: acting, scoring, video and export."""

from acktr.acting.actor import Actor

__all__ = ["Actor"]
