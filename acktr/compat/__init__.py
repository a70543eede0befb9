"""The interfaces of OpenAI baselines, so that code written for it runs after changing its imports."""

from acktr.compat.kfac import KfacOptimizer

__all__ = ["KfacOptimizer"]
