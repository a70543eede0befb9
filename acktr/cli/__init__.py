"""The `acktr` command."""

from acktr.cli.flags import main

__all__ = ["main"]
