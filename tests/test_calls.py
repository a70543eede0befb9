"""What the quick paths assume of TensorFlow, and that they change no result."""

import gc
import threading

import numpy as np
import pytest
import tensorflow as tf
import toy_envs
from rollouts import collect, estimate, learner_for, runner_for

from acktr.runtime.graphs import QuickFunction
from acktr.runtime.threads import Background


def test_nested_arguments_keep_their_places_through_new_shapes():
    scale = tf.Variable(2.0)
    function = QuickFunction(lambda named, rest: {"out": scale * (named["z"] - named["a"]) + rest[1]})
    for size in (1, 2, 3, 1):
        ones = tf.ones(size)
        assert (
            function({"z": 5 * ones, "a": ones}, [None, ones])["out"].numpy().tolist()
            == [4 * scale.numpy() + 1] * size
        )
        scale.assign_add(1)


@pytest.mark.parametrize("optimize", [True, False])
def test_the_graph_optimizer_is_left_out_on_request_and_only_there(optimize):
    def simplifiable(x):
        return tf.where(~(x > 2 * x), 1.0, 0.0)  # the optimizer makes this x <= 2x, which differs for NaN

    assert QuickFunction(simplifiable, optimize=optimize)(tf.constant(np.nan)) == float(not optimize)
    assert tf.function(simplifiable)(tf.constant(np.nan)) == 0


def test_the_gradient_from_the_rollouts_activations_is_the_same_and_convolves_nothing():
    runner, _ = runner_for(toy_envs.Sides, "images", count=7, rollout_steps=24, hidden_sizes=[8])
    rollout = collect(runner)
    batch, actor = estimate(runner, rollout).batch, learner_for(runner).actor
    assert len(rollout.activations) == 24  # a chunk of 160 rows ends within a step
    reused, anew = (actor.gradient(batch, list(known)).by_variable for known in (rollout.activations, []))
    for ours, truth in zip(reused, anew, strict=True):
        np.testing.assert_allclose(ours, truth, atol=1e-5 * np.abs(truth).max())
        assert np.any(truth)

    zeros = tf.nest.map_structure(tf.zeros_like, rollout.activations)
    assert not np.any(actor.gradient(batch, zeros).by_variable[0])


def test_a_background_thread_reports_errors_and_ends_with_its_owner():
    background = Background("test")
    thread = background.submit(threading.current_thread).result()
    assert isinstance(background.submit(lambda: 1 / 0).exception(), ZeroDivisionError)
    del background
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()
