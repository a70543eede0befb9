"""Environments, spaces, normalisers, returns and episode statistics. Nothing here imports TensorFlow."""

__all__: list[str] = []
