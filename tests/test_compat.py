"""OpenAI baselines' interface, in `tf.compat.v1` graphs."""

import numpy as np
import pytest
import tensorflow as tf
from kfac_helpers import flat
from subprocesses import run_python

import acktr
from acktr.compat import KfacOptimizer
from acktr.distributions import Categorical
from acktr.errors import RunWarning

v1 = tf.compat.v1
RNG = np.random.default_rng(0)
IMAGES, LABELS = RNG.normal(size=(8, 3, 3, 2)).astype(np.float32), RNG.integers(3, size=8)
START = [RNG.normal(size=shape).astype(np.float32) / 2 for shape in ((2, 2, 2, 3), (3,), (2, 2, 3, 3), (3,))]


def logits(x, variables):
    hidden = tf.tanh(tf.nn.bias_add(tf.nn.conv2d(x, variables[0], 1, "VALID"), variables[1]))
    return (tf.nn.conv2d(hidden, variables[2], 1, "VALID") + variables[3])[:, 0, 0]


def old_style(steps, decayed=False, read=lambda optimizer, variables: (), **options):
    """The weights after each step, and whatever `read` asks for at the end."""
    with tf.Graph().as_default(), v1.Session() as session:
        variables = [v1.Variable(value, use_resource=False) for value in START]
        x, rate = v1.placeholder(tf.float32, [None, 3, 3, 2]), v1.placeholder(tf.float32, [])
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(LABELS, logits(x, variables)))
        decay = {variables[0]: 0.3} if decayed else {}
        optimizer = KfacOptimizer(
            rate, **{"cold_iter": 1, "kfac_update": 1, **options}, weight_decay_dict=decay
        )
        train, runner = optimizer.minimize(loss, loss)
        assert (runner is not None) == ("async" in options)
        fetches, feed, history = read(optimizer, variables), {x: IMAGES, rate: 0.2}, []
        session.run(v1.global_variables_initializer())
        for _ in range(steps):
            session.run(train, feed)
            history.append(np.concatenate([value.ravel() for value in session.run(variables)]))
        return history, session.run(fetches, feed)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"cold_lr": 0.05, "max_grad_norm": 0.1}, {"cold_learning_rate": 0.05, "cold_max_norm": 0.1}),
        (
            {"async": True, "factored_damping": True, "decayed": True, "approxT2": True, "use_float64": True},
            {
                "decomposition_lag": 1,
                "factored_damping": True,
                "weight_decay": {"v0": 0.3},
                "default_blocks": {"conv": "reduced_kronecker"},
            },
        ),
        (
            {
                "blockdiag_bias": True,
                "channel_fac": True,
                "kfac_update": 2,
                "epsilon": 0.1,
                "stats_decay": 0.5,
            },
            {
                "join_biases": False,
                "blocks": {"v2": "channel_factored"},
                "decompose_every": 2,
                "damping": 0.1,
                "stats_decay": 0.5,
            },
        ),
    ],
)
def test_each_argument_means_what_its_native_twin_does(old, new):
    variables = [tf.Variable(value, name=f"v{i}") for i, value in enumerate(START)]

    def loss_fn(x):
        prediction = Categorical(logits(x, variables), targets=LABELS)
        return -tf.reduce_mean(prediction.log_prob(LABELS)), [prediction]

    options = {"factored_damping": False, "estimation_mode": "empirical", "cold_steps": 2, **new}
    native = acktr.KfacOptimizer(loss_fn, variables, learning_rate=0.2, max_kl=0.005, **options)
    infos = [native.step(IMAGES) for _ in range(5)]
    history, vFv = old_style(5, read=lambda optimizer, _: optimizer.vFv, **old)
    np.testing.assert_allclose(history[-1], flat(variables), atol=1e-5)
    assert vFv == pytest.approx(float(infos[-1].vFv), rel=1e-3)


def test_full_stats_init_pauses_and_the_state_can_be_read():
    def read(optimizer, variables):
        entry = optimizer.stats[variables[2]]
        [a], [g] = entry["fprop_concat_stats"], entry["bprop_concat_stats"]
        [update] = optimizer.getKfacPrecondUpdates([1e-3 * tf.ones_like(variables[2])], variables[2:3])
        return a, g, optimizer.stats_eigen[a], update

    history, (a, g, eigen, update) = old_style(5, read=read, full_stats_init=True, stats_accum_iter=2)
    assert [np.any(history[t] != history[t - 1]) for t in range(1, 5)] == [True, False, False, True]
    np.testing.assert_allclose((eigen["Q"] * eigen["e"]) @ eigen["Q"].T, a, atol=1e-5)
    expected = np.linalg.solve(np.kron(a, g) + 0.01 * np.eye(39), np.r_[np.full(36, 1e-3), 0, 0, 0])
    np.testing.assert_allclose(update.ravel(), expected[:36], atol=1e-5)


def test_what_cannot_be_honoured_is_refused_by_name():
    with pytest.raises(RuntimeError, match=r"Use acktr\.KfacOptimizer"):
        KfacOptimizer()
    with tf.Graph().as_default():
        with pytest.raises(ValueError, match="async_stats"):
            KfacOptimizer(async_stats=True)
        with pytest.raises(TypeError, match="no argument clip"):
            KfacOptimizer(clip=1)
        with pytest.raises(RuntimeError, match=r"no curvature statistics yet.*compute_and_apply_stats"):
            KfacOptimizer().apply_gradients([])


@pytest.mark.parametrize("use_resource", [False, True])
def test_constraints_hold_and_skipped_steps_are_reported(use_resource):
    with tf.Graph().as_default(), v1.Session() as session:
        w = v1.Variable([[-1.0], [1.0]], use_resource=use_resource, constraint=tf.nn.relu)
        x = v1.placeholder(tf.float32, [None, 2])
        loss = tf.reduce_mean(tf.matmul(x, w))
        train, _ = KfacOptimizer(0.1, max_grad_norm=None).minimize(loss, loss)
        session.run(v1.global_variables_initializer())
        with pytest.warns(RunWarning, match="statistics") as caught:
            for _ in range(9):
                session.run(train, {x: [[np.nan, 1]]})
        assert any("skipped a step" in str(warning.message) for warning in caught)
        with pytest.raises(tf.errors.OpError, match="skipped 10 steps in a row"):
            session.run(train, {x: [[np.nan, 1]]})
        np.testing.assert_array_equal(session.run(w), [[-1], [1]])
        session.run(train, {x: [[1, 1]]})
        np.testing.assert_allclose(session.run(w), [[0], [0.9]], rtol=1e-6)


def test_a_session_style_actor_critic_learns_cartpole():
    assert float(run_python("import session_actor_critic")) > 195
