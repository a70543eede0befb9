"""What the quick paths assume of TensorFlow, and that they change no result."""

import gc
import threading
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import toy_envs
from rollouts import collect, estimate, learner_for, runner_for

from acktr.nets import convolutions
from acktr.runtime import loading
from acktr.runtime.graphs import GraphFunction, QuickFunction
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


@pytest.mark.parametrize("is_hidden", [True, False])
def test_bfloat16_rounds_only_the_convolutions_gradients_and_only_where_it_is_quick(is_hidden, monkeypatch):
    if is_hidden:
        monkeypatch.setattr(convolutions, "is_bfloat16_quick", lambda device: False)
    is_quick = convolutions.is_bfloat16_quick(loading.HOST)
    options = {"rollout_steps": 8, "hidden_sizes": [8], "bfloat16_gradients": True}
    runner, _ = runner_for(toy_envs.Sides, "images", count=4, **options)
    rollout = collect(runner)
    batch, actor = estimate(runner, rollout).batch, learner_for(runner).actor
    halved, whole = (actor.gradient(batch, list(known)).by_variable for known in (rollout.activations, []))
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(halved, whole, strict=True)]
    assert max(errors) < 0.02
    assert [error > 1e-4 for error in errors] == [is_quick] * 6 + [False] * 6


def test_numpy_tells_whether_an_x86_cpu_has_bfloat16():
    cpu, features = Path("/proc/cpuinfo"), np._core._multiarray_umath.__cpu_features__
    if not (cpu.exists() and "AVX512BF16" in features):
        pytest.skip("needs Linux, and a NumPy that lists the feature")
    assert features["AVX512BF16"] == ("avx512_bf16" in cpu.read_text())
    assert loading.is_bfloat16_quick(loading.HOST) in (False, features["AVX512BF16"])
    assert not loading.is_bfloat16_quick("/device:GPU:0")


def test_a_quick_function_takes_in_the_ops_of_a_graph_function_unless_xla_compiles_it():
    def calls(jit_compile, outer):
        inner, found = GraphFunction(tf.square, jit_compile), []
        assert outer(lambda x: found.append(y := inner(x)) or y)(tf.constant(3.0)) == 9
        return "Call" in found[0].op.type

    assert not calls(False, QuickFunction)
    assert calls(True, QuickFunction) and calls(False, GraphFunction)


def test_a_background_thread_reports_errors_and_ends_with_its_owner():
    background = Background("test")
    thread = background.submit(threading.current_thread).result()
    assert isinstance(background.submit(lambda: 1 / 0).exception(), ZeroDivisionError)
    del background
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()
