"""Ground truth for the optimizer's tests, computed without any of its curvature code."""

import numpy as np
import tensorflow as tf

from acktr import KfacOptimizer
from acktr.distributions import Categorical, Gaussian


def variable(rng, *shape, name=None, dtype=tf.float64):
    return tf.Variable(rng.normal(size=shape) * 0.5, dtype=dtype, name=name)


def flat(vectors):
    return np.concatenate([np.ravel(tf.convert_to_tensor(vector)) for vector in vectors])


def with_output_gradients(outputs, gradients):
    """A prediction that, in the empirical mode, back-propagates exactly `gradients` from `outputs`."""
    rows = tf.reshape(outputs, [outputs.shape[0], -1])
    return Gaussian(rows, targets=rows - tf.reshape(tf.cast(gradients, rows.dtype), rows.shape))


def regression(model):
    """A loss function: unit Gaussians about the model's flattened outputs."""

    def loss_fn(x):
        outputs = model(x)
        prediction = Gaussian(tf.reshape(outputs, [-1, outputs.shape[1:].num_elements()]))
        return tf.reduce_mean(tf.square(prediction.parameters[0] - 1)), [prediction]

    return loss_fn


def classifier(seed=0, sizes=(4, 5, 3), examples=12, dtype=tf.float64):
    """The loss function, variables and batch of a small tanh network."""
    rng = np.random.default_rng(seed)
    w1, b1 = (
        variable(rng, *sizes[:2], name="w1", dtype=dtype),
        variable(rng, sizes[1], name="b1", dtype=dtype),
    )
    w2, b2 = (
        variable(rng, *sizes[1:], name="w2", dtype=dtype),
        variable(rng, sizes[2], name="b2", dtype=dtype),
    )

    def loss_fn(x, y, weights=None):
        prediction = Categorical(tf.tanh(x @ w1 + b1) @ w2 + b2, targets=y, weights=weights)
        return -prediction.average(prediction.log_prob(y)), [prediction]

    x = tf.constant(rng.normal(size=(examples, sizes[0])), dtype)
    return loss_fn, [w1, b1, w2, b2], (x, tf.constant(rng.integers(sizes[2], size=examples)))


def gradients(loss_fn, variables, batch):
    with tf.GradientTape() as tape:
        loss, _ = loss_fn(*batch)
    return tape.gradient(loss, variables)


def explicit_fisher(loss_fn, variables, batch):
    """The Hessian of the mean KL, as Jᵀ H J with both factors from automatic differentiation."""
    with tf.GradientTape(persistent=True) as outer:
        with tf.GradientTape() as inner:
            moving = loss_fn(*batch)[1]
            with inner.stop_recording(), outer.stop_recording():
                fixed = loss_fn(*batch)[1]
            kl = sum(
                old.coefficient * old.average(old.kl(new)) for old, new in zip(fixed, moving, strict=True)
            )
        first = inner.gradient(kl, variables, unconnected_gradients="zero")
        entries = tf.unstack(tf.concat([tf.reshape(tf.convert_to_tensor(g), [-1]) for g in first], axis=0))
    return np.array(
        [flat(outer.gradient(entry, variables, unconnected_gradients="zero")) for entry in entries]
    )


def approximation(optimizer, variables, power=1):
    """The optimizer's damped curvature as a matrix over the flattened variables."""
    sizes = [int(np.prod(v.shape)) for v in variables]
    columns = []
    for unit in np.eye(sum(sizes)):
        parts = np.split(unit, np.cumsum(sizes)[:-1])
        columns.append(
            flat(
                optimizer.multiply([p.reshape(v.shape) for p, v in zip(parts, variables, strict=True)], power)
            )
        )
    return np.array(columns).T


def block_diagonal(matrix, sizes):
    owner = np.repeat(np.arange(len(sizes)), sizes)
    return np.where(owner[:, None] == owner, matrix, 0)


def estimated(loss_fn, variables, batch, **options):
    """An optimizer that has seen one batch; exact and undamped unless the options say otherwise."""
    optimizer = KfacOptimizer(loss_fn, variables, **{"estimation_mode": "exact", "damping": 0.0, **options})
    optimizer.update_statistics(*batch)
    return optimizer


def blocks_of(optimizer):
    """{variables: (kind of layer, block)}, read from the description."""
    rows = [
        [cell.strip() for cell in line.split("  ") if cell]
        for line in optimizer.describe().splitlines()[1:-1]
    ]
    return {row[0]: (row[1], row[2]) for row in rows}
