"""The optimizer never fails silently: what it cannot do right, it reports with the cause."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from kfac_helpers import blocks_of, classifier, estimated, flat, gradients, regression

from acktr import KfacOptimizer
from acktr.curvature import tag_dense
from acktr.distributions import Bernoulli, Categorical, Gaussian, MultiCategorical
from acktr.errors import InputError, RunWarning, TrainingError
from acktr.runtime import tensorflow_arrays

X = tf.constant(np.random.default_rng(0).normal(size=(6, 3)), tf.float32)


def kernel():
    return tf.Variable(np.random.default_rng(1).normal(size=(3, 4)), dtype=tf.float32, name="w")


@pytest.mark.parametrize("in_function", [False, True])
def test_skipped_steps_warn_and_ten_in_a_row_raise(in_function):
    loss_fn, variables, (x, y) = classifier()
    optimizer = KfacOptimizer(loss_fn, variables)
    step = tf.function(optimizer.step) if in_function else optimizer.step
    with pytest.warns(RunWarning, match="skipped a step, because the curvature statistics") as caught:
        for factor in [*[np.nan] * 9, 1, *[np.inf] * 9]:
            step(x * factor, y)
    assert len([w for w in caught if w.category is RunWarning]) == 5  # at 1, 2, 4, 8 and 16
    with pytest.raises(tf.errors.OpError if in_function else TrainingError, match="10 steps in a row"):
        step(x * np.nan, y)
    assert not step(x, y).skipped


def test_a_caller_may_watch_for_skips_itself(recwarn):
    loss_fn, variables, (x, y) = classifier()
    optimizer = KfacOptimizer(loss_fn, variables, max_skips=None)
    assert all(optimizer.step(x * np.nan, y).skipped for _ in range(12))
    assert not [w for w in recwarn if w.category is RunWarning]


@pytest.mark.parametrize(
    ("spoil", "options", "cause"),
    [
        (lambda loss: loss + np.inf, {}, "the loss"),
        (lambda loss: tf.sqrt(loss - tf.stop_gradient(loss)), {}, "the gradient"),
        (lambda loss: tf.sqrt(loss - tf.stop_gradient(loss)), {"cold_steps": 1}, "the gradient"),
        (tf.identity, {"max_kl": lambda step: step - 1}, "learning_rate, max_kl or damping"),
        (tf.identity, {"max_kl": lambda step: step / step}, "learning_rate, max_kl or damping"),
        (tf.identity, {"learning_rate": lambda step: step - 1}, "learning_rate, max_kl or damping"),
    ],
)
def test_each_cause_of_a_skip_is_named(spoil, options, cause):
    w = kernel()
    optimizer = KfacOptimizer(lambda x: (spoil(tf.reduce_mean(x @ w)), [Gaussian(x @ w)]), [w], **options)
    with pytest.warns(RunWarning, match=f"because {cause}"):
        assert optimizer.step(X).skipped
    np.testing.assert_array_equal(w, kernel())


def test_a_kl_that_cannot_be_held_is_named():
    w = kernel()

    def loss_fn(x):  # the prediction jumps at any change of the weights
        outputs = x @ w + tf.cast(tf.reduce_any(w != start), tf.float32)
        return tf.reduce_mean(outputs), [Gaussian(outputs)]

    w.assign(start := tf.zeros_like(w))
    with pytest.warns(RunWarning, match="measured KL within max_kl"):
        assert KfacOptimizer(loss_fn, [w], measure_kl=True).step(X).skipped
    np.testing.assert_array_equal(w, start)


@pytest.mark.parametrize("label", [np.nan, np.inf, 3, -1, 0.5])
def test_a_label_that_is_no_class_spoils_the_gradient_unless_it_is_padding(label):
    loss_fn, variables, (x, y) = classifier()
    labels = np.r_[label, y[1:]]
    assert not np.isfinite(flat(gradients(loss_fn, variables, (x, labels)))).any()
    padded = gradients(loss_fn, variables, (x, labels, np.arange(12) > 0))
    np.testing.assert_allclose(flat(padded), flat(gradients(loss_fn, variables, (x[1:], y[1:]))))


def test_your_own_loop_reports_dropped_statistics_and_skipped_steps():
    loss_fn, variables, (x, y) = classifier()
    optimizer = estimated(loss_fn, variables, (x, y), max_skips=2)
    pairs = [(variables[0] * np.nan, variables[0])]
    with pytest.warns(RunWarning, match="the gradient was not finite"):
        optimizer.apply_gradients(pairs)
    with pytest.raises(TrainingError, match="2 steps in a row"):
        optimizer.apply_step(optimizer.propose_step(pairs))
    with pytest.warns(RunWarning, match="dropped curvature statistics"):
        optimizer.update_statistics(x * np.nan, y)


def concrete(function):
    return tf.function(function).get_concrete_function(tf.TensorSpec([6, 4]))


def halves(logits):
    return MultiCategorical(logits, [2, 2])


PROBABILITIES = {
    "softmax layer": (Categorical, layers.Softmax()),
    "sigmoid layer": (Bernoulli, layers.Activation("sigmoid")),
    "mixed precision": (Categorical, layers.Activation("softmax", dtype="mixed_bfloat16")),
    "another axis": (Categorical, lambda z: tf.nn.softmax(z, axis=0)),
    "reshaped": (Bernoulli, lambda z: tf.identity(tf.reshape(tf.sigmoid(z), [-1, 2]))[:, 0]),
    "joined": (halves, lambda z: tf.concat([tf.nn.softmax(part) for part in tf.split(z, 2, 1)], 1)),
    "clipped": (Bernoulli, lambda z: tf.clip_by_value(1 - tf.sigmoid(z), 0.01, 0.99) + 1e-7),
    "nested function": (Bernoulli, tf.function(tf.sigmoid)),
    "concrete function": (Bernoulli, lambda z: concrete(lambda z: concrete(tf.sigmoid)(z))(z)),
    "through a function": (Bernoulli, lambda z: concrete(tf.identity)(tf.sigmoid(z))),
    "branch": (Bernoulli, lambda z: tf.cond(z[0, 0] > 0, lambda: tf.sigmoid(z), lambda: tf.sigmoid(-z))),
    "written out": (Categorical, lambda z: tf.exp(z) / tf.reduce_sum(tf.exp(z), 1, keepdims=True)),
}
LOGITS = {
    "log-softmax": (Categorical, layers.Activation("log_softmax")),
    "log of a softmax": (Categorical, lambda z: tf.math.log(tf.nn.softmax(z) + 1e-7)),
    "swish": (Bernoulli, layers.Activation("swish")),
    "bounded": (Bernoulli, lambda z: 10 * tf.sigmoid(z) - 5),
    "constant": (Categorical, lambda z: z - tf.stop_gradient(z) + 0.25),
    "a Gaussian's mean": (Gaussian, tf.sigmoid),
}


def with_head(distribution, head):
    w = kernel()
    return KfacOptimizer(lambda x: (0.0, [distribution(head(x @ w))]), [w])


@pytest.mark.parametrize("name", PROBABILITIES)
def test_probabilities_are_refused_as_logits(name):
    with pytest.raises(
        InputError, match=r"takes logits, but it was given probabilities from a s\w+\. Remove"
    ):
        with_head(*PROBABILITIES[name]).build(X)


@pytest.mark.parametrize("name", LOGITS)
def test_logits_are_accepted(name):
    optimizer = with_head(*LOGITS[name])
    optimizer.build(X)
    assert blocks_of(optimizer) == {"w": ("dense", "kronecker")}


def test_a_first_batch_that_raises_leaves_nothing_behind():
    w = kernel()
    optimizer = KfacOptimizer(regression(tf.function(lambda x: x @ w)), [w])
    with pytest.raises(ValueError, match="Dimensions must be equal"):
        optimizer.step(X[:, :2])
    assert not tf.config.functions_run_eagerly()
    optimizer.build(X)
    assert blocks_of(optimizer) == {"w": ("dense", "kronecker")}


def test_a_later_batch_that_raises_does_not_cost_a_trace_for_every_size():
    w, traces = kernel(), []
    optimizer = KfacOptimizer(regression(lambda x: traces.append(x.shape) or x @ w), [w])
    optimizer.compute_statistics(X)
    with pytest.raises((TypeError, ValueError)):
        optimizer.compute_statistics(tf.cast(X, tf.float64))
    optimizer.compute_statistics(X[:5])
    traces.clear()
    optimizer.compute_statistics(X[:4])
    assert not traces


def test_a_refused_block_is_refused_again():
    w = kernel()
    optimizer = KfacOptimizer(regression(lambda x: x @ w), [w], blocks={"w": "embedding"})
    for _ in range(2):
        with pytest.raises(InputError, match="does not suit"):
            optimizer.step(X)


def test_the_self_check_waits_for_a_finite_batch():
    w = kernel()
    optimizer = KfacOptimizer(regression(lambda x: tag_dense(x @ w, 2 * x, w)), [w])
    optimizer.build(X * np.nan)
    with pytest.raises(InputError, match="do not reproduce"):
        optimizer.step(X)


def test_a_first_decomposition_that_fails_raises(monkeypatch):
    monkeypatch.setattr(np.linalg, "eigh", lambda matrix: (np.diag(matrix) * np.nan, matrix))
    w = kernel()
    with pytest.raises(TrainingError, match="it was the first"):
        KfacOptimizer(regression(lambda x: x @ w), [w]).step(X)


@pytest.mark.parametrize("block", ["kronecker", "diagonal", "full", "series_long"])
def test_tf32_does_not_round_the_curvature(block, monkeypatch):
    def products():
        w = kernel()
        x = tf.reshape(X, [2, 3, 3]) if block == "series_long" else X
        loss_fn = regression(lambda x: tf.raw_ops.BatchMatMulV2(x=x, y=w))  # which is not rounded below
        optimizer = estimated(loss_fn, [w], (x,), damping=0.1, blocks={"w": block})
        return flat(optimizer.multiply([w]))

    def as_on_a_gpu(multiply):
        def rounded(operand):
            if not (tf.is_tensor(operand) and operand.dtype == tf.float32):
                return operand
            return tf.cast(tf.cast(operand, tf.float16), tf.float32)  # which has TF32's digits

        return lambda *operands, **options: multiply(*map(rounded, operands), **options)

    expected = products()
    for name in ("matmul", "einsum"):
        monkeypatch.setattr(tf, name, as_on_a_gpu(getattr(tf, name)))
    rounded_error = np.abs(products() - expected).max()
    monkeypatch.setattr(tensorflow_arrays, "_may_use_tf32", lambda variables: True)
    assert np.abs(products() - expected).max() < rounded_error / 50


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_another_keras_back_end_is_named(backend, monkeypatch):
    weight = keras.Variable(np.ones(2, np.float32))
    monkeypatch.setattr(weight, "_value", np.ones(2, np.float32))
    monkeypatch.setattr(keras.backend, "backend", lambda: backend)
    with pytest.raises(InputError, match=f"its {backend} back end.*KERAS_BACKEND=tensorflow"):
        KfacOptimizer(regression(tf.identity), [weight])


def test_ordinary_mistakes_are_named():
    model = keras.Sequential([keras.Input([3]), layers.BatchNormalization()])
    loss_fn, variables = regression(model), model.trainable_variables
    with pytest.raises(InputError, match="Pass a list of variables"):
        KfacOptimizer(loss_fn, model)
    with pytest.raises(InputError, match="moving_mean is not trainable"):
        KfacOptimizer(loss_fn, model.weights)
    with pytest.raises(InputError, match="does nothing without cold_steps"):
        KfacOptimizer(loss_fn, variables, cold_learning_rate=0.1)
    with pytest.raises(AttributeError, match="Assigning momentum would change nothing"):
        KfacOptimizer(loss_fn, variables).momentum = 0.5
    with pytest.raises(InputError, match="damping must be a number"):
        KfacOptimizer(loss_fn, variables).damping = lambda step: 0.1
    with pytest.raises(InputError, match="No variable has a gradient"):
        KfacOptimizer(lambda x: (0.0, loss_fn(x)[1]), variables).step(X)
    with pytest.raises(InputError, match=r"one class number per choice, in the shape \[6\], not \[6, 2\]"):
        Categorical(X).log_prob(tf.one_hot([0] * 6, 2))
    with pytest.raises(InputError, match="need 2 logits, not 3"):
        MultiCategorical(X, [1, 1])
