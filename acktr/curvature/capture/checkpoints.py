"""Shows named state to `tf.train.Checkpoint`, which finds variables by following attributes."""

import tensorflow as tf

from acktr.curvature.state import State


def as_module(state: State) -> tf.Module:
    """A bare module in which each variable's path is a chain of attributes."""
    root = tf.Module()
    for path, variable in state.items():
        *parents, name = path.split("/")
        node = root
        for parent in parents:
            if not hasattr(node, parent):
                setattr(node, parent, tf.Module())
            node = getattr(node, parent)
        setattr(node, name, variable)
    return root
