import keras
import numpy as np
import pytest
import tensorflow as tf
from kfac_helpers import flat, gradients

from acktr import KfacOptimizer
from acktr.distributions import Categorical

RNG = np.random.default_rng(0)
BATCH = tf.constant(RNG.normal(size=(12, 3))), tf.constant(RNG.integers(2, size=12))


def problem(**options):
    keras.utils.set_random_seed(0)
    # In float32, the rounding of a measured KL would move the weights by more than is allowed below.
    layers = keras.layers.Dense(4, "tanh", dtype="float64"), keras.layers.Dense(2, dtype="float64")
    model = keras.Sequential([keras.Input([3], dtype="float64"), *layers])

    def loss_fn(x, y):
        prediction = Categorical(model(x))
        return -tf.reduce_mean(prediction.log_prob(y)), [prediction]

    variables = model.trainable_variables
    return (
        KfacOptimizer(loss_fn, variables, estimation_mode="exact", decomposition_lag=1, **options),
        loss_fn,
        variables,
    )


@pytest.mark.parametrize(
    ("split", "in_function", "in_parts", "measure_kl"),
    [(5, True, False, True), (5, False, False, False), (6, True, True, True)],
)
def test_two_devices_give_the_step_of_one_on_the_joined_batch(split, in_function, in_parts, measure_kl):
    alone, _, expected = problem(measure_kl=measure_kl)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        optimizer, loss_fn, variables = problem(measure_kl=measure_kl)
    shares = strategy.experimental_distribute_values_from_function(
        lambda context: tuple(
            rows[split:] if context.replica_id_in_sync_group else rows[:split] for rows in BATCH
        )
    )

    def parts(*batch):
        optimizer.update_statistics(*batch)
        return optimizer.apply_gradients(zip(gradients(loss_fn, variables, batch), variables, strict=True))

    def step():
        return strategy.run(parts if in_parts else optimizer.step, shares)

    step = tf.function(step) if in_function else step
    for _ in range(3):
        np.testing.assert_allclose(
            strategy.experimental_local_results(step())[0].vFv, alone.step(*BATCH).vFv, rtol=1e-4
        )
    for replica in range(2):
        copies = [strategy.experimental_local_results(v.value)[replica] for v in variables]
        np.testing.assert_allclose(flat(copies), flat(expected), atol=1e-9)
