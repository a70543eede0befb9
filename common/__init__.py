"""Environments, spaces, normalisers, returns and episode statistics. Nothing here imports TensorFlow."""
