"""The eigenvalue correction, the quadratic model, and the damping that adapts, against explicit matrices."""

import numpy as np
import pytest
import tensorflow as tf
from kfac_helpers import approximation, classifier, estimated, explicit_fisher, flat, gradients, variable

from acktr import KfacOptimizer
from acktr.distributions import Categorical, Gaussian
from acktr.errors import InputError


@pytest.mark.parametrize("equation", ["bi,io->bo", "bti,io->bto", "btgi,gio->btgo"])
def test_the_corrected_eigenvalues_are_the_fishers_diagonal_in_the_kronecker_basis(equation):
    rng, sizes = np.random.default_rng(0), {"b": 9, "t": 2, "g": 2, "i": 3, "o": 2}
    x, w = (variable(rng, *map(sizes.get, labels)) for labels in equation.split("->")[0].split(","))

    def loss_fn(x):
        outputs = tf.reshape(tf.tanh(2 * tf.einsum(equation, x, w)), [9, -1])
        prediction = Gaussian(tf.math.cumsum(outputs, axis=1))
        return tf.reduce_mean(prediction.parameters[0]), [prediction]

    batch = (tf.constant(x),)
    optimizer = estimated(loss_fn, [w], batch, default_blocks={"dense": "corrected_kronecker"})
    kronecker = approximation(optimizer, [w])  # until there is a basis to measure in
    np.testing.assert_allclose(kronecker, approximation(estimated(loss_fn, [w], batch), [w]), atol=1e-12)
    optimizer.update_statistics(*batch)
    basis, fisher = np.linalg.eigh(kronecker)[1], explicit_fisher(loss_fn, [w], batch)
    expected = (basis * np.diag(basis.T @ fisher @ basis)) @ basis.T
    np.testing.assert_allclose(approximation(optimizer, [w]), expected, atol=1e-9)
    assert np.linalg.norm(expected - fisher) < np.linalg.norm(kronecker - fisher)


def test_the_quadratic_model_takes_the_best_step_in_the_plane_of_the_direction_and_the_last_step():
    loss_fn, variables, batch = classifier()
    optimizer, plane = KfacOptimizer(loss_fn, variables, 1.0, None, 0.1, quadratic_model=True), []
    for _ in range(3):
        optimizer.update_statistics(*batch)
        gradient, before = gradients(loss_fn, variables, batch), flat(variables)
        curvature = explicit_fisher(loss_fn, variables, batch) + 0.1 * np.eye(len(before))
        basis = np.array([flat(optimizer.multiply(gradient)), *plane]).T
        best = -basis @ np.linalg.solve(basis.T @ curvature @ basis, basis.T @ flat(gradient))
        info = optimizer.apply_gradients(zip(gradient, variables, strict=True))
        np.testing.assert_allclose(flat(variables) - before, best, atol=1e-9)
        assert float(info.vFv) == pytest.approx(best @ curvature @ best)
        plane = [best]


@pytest.mark.parametrize(("rate", "change"), [(0.1, 0.95**5), (20.0, 0.95**-5)])
def test_the_damping_falls_if_the_loss_does_as_promised_and_else_rises(rate, change):
    w = tf.Variable([[0.3]], dtype=tf.float64)

    def loss_fn(x):  # at the high rate it is far steeper than its distribution says
        return (1 if rate < 1 else 1e4) * tf.reduce_mean(tf.square(x @ w)) / 2, [Gaussian(x @ w)]

    optimizer = KfacOptimizer(
        loss_fn, [w], rate, 0.5, 0.1, momentum=0, estimation_mode="exact", adapt_damping=True
    )
    seen = [(optimizer.step(np.ones((2, 1))), float(optimizer.damping))[1] for _ in range(5)]
    assert seen == pytest.approx([0.1] * 4 + [0.1 * change])


def test_relative_damping_is_a_share_of_each_blocks_mean_eigenvalue():
    loss_fn, variables, batch = classifier()
    plain, damped = (
        approximation(estimated(loss_fn, variables[:2], batch, factored_damping=False, **more), variables[:2])
        for more in ({}, {"relative_damping": 0.5})
    )
    np.testing.assert_allclose(damped, plain + 0.5 * np.diag(plain).mean() * np.eye(len(plain)), atol=1e-12)


def test_max_change_shortens_each_layers_step_in_its_own_units():
    loss_fn, variables, batch = classifier()
    gradient, limits = (
        gradients(loss_fn, variables, batch),
        {"learning_rate": 1.0, "max_kl": None, "momentum": 0},
    )
    free, held = (
        estimated(loss_fn, variables, batch, damping=damping, **limits, **more)
        for damping, more in ((0.1, {}), (0.1, {"max_change": 1e-3, "units": {"w2": 2.0}}))
    )
    proposal = held.propose_step(zip(gradient, variables, strict=True))
    first, second = flat(proposal.steps[:2]), flat(proposal.steps[2:])
    assert np.sqrt([np.mean(first**2), np.mean(second**2)]) == pytest.approx([1e-3, 2e-3])
    less_damped = estimated(loss_fn, variables, batch, damping=0.1 / 4)
    for step, natural in ((first, free.multiply(gradient)[:2]), (second, less_damped.multiply(gradient)[2:])):
        np.testing.assert_allclose(
            step / np.linalg.norm(step), -flat(natural) / np.linalg.norm(flat(natural))
        )
    assert float(proposal.vFv) == pytest.approx(flat(proposal.steps) @ flat(held.multiply(proposal.steps, 1)))


def test_other_outputs_come_back_from_a_step_and_from_the_statistics():
    loss_fn, variables, (x, y) = classifier()

    def with_more(x, y):
        loss, [prediction] = loss_fn(x, y)
        return loss, [prediction], {"classes": prediction.mode()}

    optimizer, expected = KfacOptimizer(with_more, variables), loss_fn(x, y)[1][0].mode()
    np.testing.assert_array_equal(optimizer.update_statistics(x, y)["classes"], expected)
    np.testing.assert_array_equal(optimizer.step(x, y).aux["classes"], expected)


@pytest.mark.parametrize("softmax", [tf.nn.softmax, lambda z: tf.exp(z) / tf.reduce_sum(tf.exp(z), -1, True)])
def test_probabilities_and_one_hot_targets_give_the_step_of_logits_and_class_numbers(softmax):
    rng = np.random.default_rng(0)
    w, x, y = variable(rng, 4, 3), rng.normal(size=(8, 4)), rng.integers(3, size=8)
    twin = tf.Variable(w)

    def loss_of(prediction, y):
        return -tf.reduce_mean(prediction.log_prob(y)), [prediction]

    KfacOptimizer(lambda x, y: loss_of(Categorical(x @ w), y), [w]).step(x, y)
    KfacOptimizer(lambda x, y: loss_of(Categorical(probs=softmax(x @ twin)), y), [twin]).step(x, np.eye(3)[y])
    np.testing.assert_allclose(twin, w, atol=1e-9)


def test_options_that_contradict_each_other_are_refused():
    loss_fn, variables, _ = classifier()
    with pytest.raises(InputError, match="chooses the momentum"):
        KfacOptimizer(loss_fn, variables, momentum=0, quadratic_model=True)
    with pytest.raises(InputError, match="needs a number"):
        KfacOptimizer(loss_fn, variables, damping=lambda step: 0.1, adapt_damping=True)
    with pytest.raises(InputError, match="either logits or probs"):
        Categorical([0.0, 1.0], probs=[0.5, 0.5])
