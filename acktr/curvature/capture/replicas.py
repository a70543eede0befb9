"""Joins the replicas of a `tf.distribute` strategy. Without a strategy, every function here is trivial."""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from acktr.errors import InputError

T = TypeVar("T")


def in_replica() -> bool:
    return bool(tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context())


def replica_id() -> int:
    if not in_replica():
        return 0
    return int(tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group))


def once(function: Callable[..., T], summed: Any = (), joined: Any = ()) -> T:
    """Calls `function(summed, joined)` once for all replicas, with their tensors added or concatenated."""
    if not in_replica():
        return function(summed, joined)

    def merged(strategy: tf.distribute.Strategy, summed: Any, joined: Any) -> T:
        def add(values: Any) -> Any:
            return None if values is None else strategy.reduce("SUM", values, axis=None)

        def concatenate(values: Any) -> Any:
            # Not strategy.gather, whose collective op keeps the shape that it first saw.
            parts = strategy.experimental_local_results(values)
            if not (isinstance(values, tf.distribute.DistributedValues) and parts[0].shape.rank):
                return parts[0]
            if len(parts) < strategy.num_replicas_in_sync:
                raise InputError("measure_kl needs all replicas on one machine.")
            return tf.concat(parts, axis=0)

        return function(tf.nest.map_structure(add, summed), tf.nest.map_structure(concatenate, joined))

    return tf.distribute.get_replica_context().merge_call(merged, (summed, joined))
