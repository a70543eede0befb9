"""What a step does to a model besides moving its weights: layers' state, and constraints."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from kfac_helpers import flat, gradients

from acktr import KfacOptimizer
from acktr.algorithm.minimizers import FirstOrder
from acktr.distributions import Categorical, Gaussian

pytestmark = pytest.mark.filterwarnings("ignore::acktr.errors.RunWarning")  # of the steps that are skipped

RNG = np.random.default_rng(0)
X, Y = RNG.normal(2, size=(12, 3)).astype(np.float32), RNG.integers(2, size=12)


def problem(*first, **options):
    """A classifier that starts with the given layers."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([3]), *first, layers.Dense(2)])

    def loss_fn(x, y):
        prediction = Categorical(model(x, training=True))
        return -tf.reduce_mean(prediction.log_prob(y)) + sum(model.losses), [prediction]

    return KfacOptimizer(loss_fn, model.trainable_variables, **options), loss_fn, model.trainable_variables


def assert_updated(norm, times, x=X):
    np.testing.assert_allclose(norm.moving_mean, x.mean(axis=0) * (1 - 0.5**times), rtol=1e-5)
    np.testing.assert_allclose(norm.moving_variance, 0.5**times + x.var(axis=0) * (1 - 0.5**times), rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "wrap"),
    [
        ({}, lambda step: step),
        ({"subsample": 4, "measure_kl": True}, tf.function),
        ({"jit_compile": True}, lambda step: step),
    ],
)
def test_batch_normalisation_is_updated_once_by_each_step_that_is_taken(options, wrap):
    norm = layers.BatchNormalization(momentum=0.5)
    optimizer, *_ = problem(norm, **options)
    step = wrap(optimizer.step)
    for times in (1, 2):
        assert step(X * np.nan, Y).skipped
        assert step(X, Y + 2).skipped
        assert_updated(norm, times - 1)
        assert not step(X, Y).skipped
        assert_updated(norm, times)


def test_a_batch_that_spoils_only_the_state_is_skipped():
    norm = layers.BatchNormalization(momentum=0.5)
    optimizer, *_ = problem(norm)
    assert optimizer.step(X * 1e20, Y).skipped  # the variance overflows, and the outputs are all zero
    assert_updated(norm, 0)


@pytest.mark.parametrize("statistics_first", [True, False])
def test_in_your_own_loop_only_your_pass_counts_and_a_skipped_step_undoes_it(statistics_first):
    norm = layers.BatchNormalization(momentum=0.5)
    optimizer, loss_fn, variables = problem(norm, measure_kl=True)
    optimizer.build(X, Y)

    def step(*batch):
        if statistics_first:
            optimizer.update_statistics(*batch)
        gradient = gradients(loss_fn, variables, batch)
        if not statistics_first:
            optimizer.update_statistics(*batch)
        return optimizer.apply_gradients(zip(gradient, variables, strict=True))

    for times in (1, 2):
        assert step(X * np.nan, Y).skipped
        assert_updated(norm, times - 1)
        assert not step(X, Y).skipped
        assert_updated(norm, times)


def test_a_skip_in_your_own_loop_keeps_what_earlier_steps_wrote():
    norm = layers.BatchNormalization(momentum=0.5)
    optimizer, loss_fn, variables = problem(norm)
    optimizer.step(X, Y)
    gradient = gradients(loss_fn, variables, (X, Y + 2))
    assert optimizer.apply_gradients(zip(gradient, variables, strict=True)).skipped
    assert_updated(norm, 1)


def test_plain_variables_count_as_state_in_branches_and_in_later_traces():
    w, calls = tf.Variable(tf.ones([3, 2])), tf.Variable(0)

    def loss_fn(x, counts):
        if counts:
            tf.cond(x[0, 0] < np.inf, lambda: calls.assign_add(1), lambda: calls.assign_add(0))
        return tf.reduce_mean(tf.square(x @ w)), [Gaussian(x @ w)]

    optimizer = KfacOptimizer(loss_fn, [w], subsample=4)
    for counts in (False, True, False, True):
        optimizer.step(X, counts)
    assert calls.numpy() == 2


def test_a_layer_that_writes_its_own_kernel_keeps_the_step():
    w = tf.Variable(tf.ones([3, 1]))

    def loss_fn(x):
        w.assign(w / 2)
        return tf.reduce_mean(x @ w), [Gaussian(x @ w)]

    KfacOptimizer(loss_fn, [w], 0.1, None, momentum=0, default_blocks={"dense": "identity"}).step(X)
    np.testing.assert_allclose(w[:, 0], 0.5 - 0.1 * X.mean(axis=0), rtol=1e-5)


def test_keras_dropout_has_one_mask_per_step_so_its_kl_can_be_measured():
    optimizer, loss_fn, _ = problem(dropout := layers.Dropout(0.5), measure_kl=True, learning_rate=10.0)
    seed = dropout.seed_generator.state
    start = seed.numpy()
    [before] = loss_fn(X, Y)[1]
    following = seed.numpy()
    seed.assign(start)
    info = optimizer.step(X, Y)
    np.testing.assert_array_equal(seed, following)
    seed.assign(start)
    assert float(info.kl) == pytest.approx(np.mean(before.kl(loss_fn(X, Y)[1][0])), rel=1e-2)


def test_each_replica_updates_its_state_once():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        norm = layers.BatchNormalization(momentum=0.5)
        optimizer, *_ = problem(norm, measure_kl=True)
    step = tf.function(lambda x: strategy.run(optimizer.step, (x, tf.constant(Y))))
    step(X * np.nan)
    step(X)
    for copy in strategy.experimental_local_results(norm.moving_mean.value):
        np.testing.assert_allclose(copy, X.mean(axis=0) / 2, rtol=1e-5)


def test_a_constraint_projects_the_step():
    (free, _, expected), (bound, _, variables) = (
        problem(layers.Dense(4, kernel_constraint=constraint)) for constraint in (None, "non_neg")
    )
    start = flat(variables)
    assert bound.step(X * np.nan, Y).skipped
    np.testing.assert_array_equal(flat(variables), start)
    free.step(X, Y)
    bound.step(X, Y)
    assert np.min(expected[0]) < 0
    np.testing.assert_array_equal(flat(variables), flat([np.maximum(expected[0], 0), *expected[1:]]))


def test_the_measured_kl_is_that_of_the_constrained_step():
    constrained = layers.Dense(4, kernel_constraint="non_neg")  # which its initial weights break
    optimizer, loss_fn, _ = problem(constrained, measure_kl=True, learning_rate=10.0, max_kl=0.01)
    assert not optimizer.step(X, Y).skipped
    [before] = loss_fn(X, Y)[1]
    info = optimizer.step(X, Y)
    assert float(info.kl) == pytest.approx(np.mean(before.kl(loss_fn(X, Y)[1][0])), rel=1e-3)
    assert np.min(constrained.kernel) == 0


def test_a_constraint_holds_for_a_sparse_step():
    table = tf.Variable(tf.ones([4, 2]), constraint=lambda rows: tf.math.l2_normalize(rows, axis=1))

    def loss_fn(ids):
        prediction = Categorical(tf.gather(table, ids))
        return -tf.reduce_mean(prediction.log_prob(ids)), [prediction]

    KfacOptimizer(loss_fn, [table], momentum=0).step(tf.constant([0, 1]))
    np.testing.assert_allclose(np.linalg.norm(table, axis=1), 1, rtol=1e-6)
    assert table[0, 0] > table[0, 1]


def test_the_first_order_baselines_apply_constraints_too():
    w = tf.Variable([0.05, 1.0], constraint=tf.nn.relu)
    FirstOrder(None, [w], False, "adam", rate=0.1, max_norm=10).descend(None, [tf.ones(2)])
    np.testing.assert_allclose(w, [0, 0.9], rtol=1e-5)
