import numpy as np
import pytest
import tensorflow as tf
from kfac_helpers import approximation, estimated, variable

from acktr.distributions import Bernoulli, Categorical, DiagGaussian, Distribution, Gaussian, MultiCategorical

FAMILIES = {
    "categorical": Categorical,
    "masked": lambda p: Categorical(p, mask=[True, False, True, True]),
    "equal choices": lambda p: MultiCategorical(p, [2, 2]),
    "unequal choices": lambda p: MultiCategorical(p, [1, 3], mask=[True, True, False, True]),
    "bernoulli": Bernoulli,
    "gaussian": lambda p: Gaussian(p, std=0.7),
    "diagonal gaussian": lambda p: DiagGaussian(p[..., :2], p[..., 2:]),
}
P, Q = tf.constant(np.random.default_rng(0).normal(size=(2, 1, 4)) * 0.5)


@pytest.mark.parametrize("name", FAMILIES)
def test_entropy_and_kl_are_expectations_of_the_log_probability(name):
    p, q = (FAMILIES[name](tf.repeat(parameters, 200_000, axis=0)) for parameters in (P, Q))
    outcomes = p.sample(seed=(1, 2))
    assert np.mean(-p.log_prob(outcomes)) == pytest.approx(p.entropy()[0].numpy(), abs=0.02)
    assert np.mean(p.log_prob(outcomes) - q.log_prob(outcomes)) == pytest.approx(p.kl(q)[0].numpy(), abs=0.02)
    assert p.log_prob(p.mode())[0] >= np.max(p.log_prob(outcomes))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_fisher_factor_squares_to_the_hessian_of_the_kl(name):
    fixed, point = FAMILIES[name](P), tf.Variable(P)
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            kl = fixed.kl(FAMILIES[name](point))
        gradient = inner.gradient(kl, point)
    factor = np.concatenate(
        [tf.concat(fixed.fisher_factor(unit[None]), -1) for unit in tf.eye(4, dtype=tf.float64)]
    )
    np.testing.assert_allclose(
        factor.T @ factor, np.reshape(outer.jacobian(gradient, point), (4, 4)), atol=1e-10
    )


def test_masked_and_infinite_logits_stay_finite():
    logits = tf.Variable([[0.0, -np.inf, 1.0], [1.0, 2.0, 3.0]])
    with tf.GradientTape() as tape:
        policy = Categorical(logits, mask=[[True, True, True], [False, True, False]])
        total = policy.entropy() + policy.log_prob([2, 1]) + policy.kl(policy)
    assert np.isfinite(total).all()
    assert np.isfinite(tape.gradient(total, logits)).all()
    np.testing.assert_array_equal(policy.probs[1], [0, 1, 0])


def test_a_class_out_of_range_is_not_silently_certain():
    assert Categorical([[0.0, 1.0]]).log_prob([2]) <= -1e9


def test_predictions_are_counted_over_all_leading_axes():
    assert Categorical(tf.zeros([2, 3, 4])).count() == 6
    assert Categorical(tf.zeros([2, 3, 4]), weights=[1, 0]).count() == 3
    assert Gaussian(tf.zeros([5])).count() == Gaussian(tf.zeros([5, 1]), weights=tf.ones([5, 1])).count() == 5
    assert Gaussian(tf.zeros([2, 3])).count() == 2
    assert Gaussian(tf.zeros([2, 3]), weights=tf.ones([2, 3])).count() == 6
    assert Gaussian(tf.zeros([5, 1])).log_prob(tf.zeros([5])).shape == [5]


def test_a_users_own_distribution():
    class Poisson(Distribution):
        def __init__(self, log_rate):
            super().__init__([log_rate])
            self.rate = tf.exp(self.parameters[0])

        def log_prob(self, counts):
            return tf.reduce_sum(counts * self.parameters[0] - self.rate - tf.math.lgamma(counts + 1), -1)

        def sample(self, seed=None):
            return tf.random.stateless_poisson(tf.shape(self.rate), seed, self.rate, self.dtype)

        def kl(self, other):
            return tf.reduce_sum(self.rate * (self.parameters[0] - other.parameters[0] - 1) + other.rate, -1)

        def fisher_factor(self, u):
            return [tf.sqrt(self.rate) * u]

    b = variable(np.random.default_rng(0), 2)
    arguments = (lambda x: (0.0, [Poisson(x + b)])), [b], (tf.zeros([100_000, 2], tf.float64),)
    np.testing.assert_allclose(
        approximation(estimated(*arguments, estimation_mode="gradients"), [b]), np.diag(np.exp(b)), atol=0.04
    )
