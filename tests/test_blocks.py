"""Blocks and estimation modes against explicit Fisher matrices and published values."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from kfac_helpers import (
    approximation,
    block_diagonal,
    blocks_of,
    classifier,
    estimated,
    explicit_fisher,
    flat,
    gradients,
    regression,
    variable,
    with_output_gradients,
)

from acktr import KfacOptimizer
from acktr.curvature import BlockOptions, FactoredBlock, Layer
from acktr.curvature.choice import BLOCKS
from acktr.curvature.layers import Piece
from acktr.distributions import Bernoulli, Categorical, DiagGaussian, Gaussian
from acktr.errors import CurvatureWarning
from acktr.kfac_utils import Moment, MovingAverage, damping_shares, gmatmul

seeds = st.integers(0, 2**31)


def M(d):
    return np.ones((d, d)) + np.diag(np.arange(1.0, d + 1))


def block_with(name, shape, factors, damping, kind="dense", window=1, factored=True):
    """A block on its own, with its factors set directly."""
    options = BlockOptions(lambda: tf.constant(damping, tf.float64), tf.float64, factored, True, 4096, None)
    block = BLOCKS[name](Layer(kind, "layer", (Piece(0, shape),), window), options)
    block.update([Moment(tf.constant(f, tf.float64), tf.constant(1, tf.float64)) for f in factors], decay=0)
    block.decompose()
    return block


def solve(block, vector):
    return block.multiply(tf.constant(np.reshape(vector, block.layer.shape), tf.float64), -1).numpy().ravel()


# From the block tests of tensorflow/kfac.
DENSE = [0.686291, 1.029437, 1.372583, 1.715729]
REFERENCE_VALUES = {
    "full identity": ("full", (1, 3), [np.eye(3)], 0.5, [2, 2, 2], [4 / 3] * 3),
    "full identity column": ("full", (2, 1), [np.eye(2)], 0.5, [2, 2], [4 / 3] * 2),
    "diagonal identity": ("naive_diagonal", (1, 3), [np.ones(3)], 0.5, [2, 2, 2], [4 / 3] * 3),
    "full": ("full", (1, 3), [M(3)], 0.5, [4, 5, 6], [0.858300, 0.914980, 0.939271]),
    "diagonal": ("naive_diagonal", (1, 3), [[2, 3, 4]], 0.5, [4, 5, 6], [1.6, 1.428571, 1.333333]),
    "dense identity": ("kronecker", (2, 2), [np.eye(2)] * 2, 0.5, [2, 3, 4, 5], DENSE),
    "dense with bias": (
        "kronecker",
        (3, 2),
        [np.eye(3), np.eye(2)],
        0.5,
        [2, 3, 4, 5, 1, 2],
        [*DENSE, 0.343146, 0.686291],
    ),
    "dense": (
        "kronecker",
        (3, 2),
        [M(3), M(2)],
        0.0,
        range(6),
        [-2 / 5, -2 / 85, 1 / 5, 16 / 85, 2 / 5, 22 / 85],
    ),
    "conv identity": (
        "kronecker",
        (8, 2),
        [np.eye(8), 4 * np.eye(2)],
        0.5,
        range(1, 17),
        [0.136455, 0.272910],
    ),
    "conv with bias": (
        "kronecker",
        (9, 2),
        [np.eye(9), 4 * np.eye(2)],
        0.5,
        range(1, 19),
        [0.136455, 0.272910, 0.409365],
    ),
    "conv": ("kronecker", (8, 2), [M(8), M(2)], 0.0, range(16), [-1.190394, -0.460711]),
    "conv of four locations": (
        "kronecker",
        (8, 2),
        [M(8), 4 * M(2)],
        0.0,
        range(16),
        [-1.190394 / 4, -0.460711 / 4],
    ),
}


@pytest.mark.parametrize("name", REFERENCE_VALUES)
def test_reference_values(name):
    *arguments, vector, expected = REFERENCE_VALUES[name]
    np.testing.assert_allclose(
        solve(block_with(*arguments), list(vector))[: len(expected)], expected, atol=1e-6
    )


def test_reference_embedding_and_depthwise_blocks():
    embedding = block_with("embedding", (5, 1), [np.ones(5), np.eye(1)], 0.0, "embedding")
    sparse = tf.IndexedSlices(tf.ones([3, 1], tf.float64), tf.constant([1, 3, 4]), tf.constant([5, 1]))
    np.testing.assert_allclose(flat([embedding.multiply_sparse(sparse, -1)]), [0, 1, 0, 1, 1])
    np.testing.assert_allclose(solve(embedding, [0, 1, 0, 1, 1]), [0, 1, 0, 1, 1])

    rng = np.random.default_rng(0)
    kernel, x = variable(rng, 3, 3, 8, 2), variable(rng, 32, 5, 5, 8) + 0
    loss_fn = regression(lambda x: tf.nn.depthwise_conv2d(x, kernel, [1] * 4, "SAME"))
    optimizer = estimated(loss_fn, [kernel], (x,), damping=0.5, estimation_mode="gradients")
    assert optimizer.multiply([kernel])[0].shape == kernel.shape


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize(("inputs", "kernel"), [((4, 6), (6, 3)), ((2, 8, 4, 6), (1, 1, 6, 3))])
def test_reference_diagonal_blocks_match_a_loop_over_examples(inputs, kernel, with_bias):
    rng = np.random.default_rng(0)
    a, g = rng.normal(size=inputs), rng.normal(size=(*inputs[:-1], 3))
    variables = [variable(rng, *kernel), variable(rng, 3)][: 1 + with_bias]

    def loss_fn(x):
        y = x @ variables[0] if len(kernel) == 2 else tf.nn.conv2d(x, variables[0], 1, "SAME")
        return 0.0, [with_output_gradients(sum(variables[1:], y), g)]

    options = {"estimation_mode": "empirical", "blocks": [(variables[0], "diagonal")]}
    optimizer, ones = estimated(loss_fn, variables, (a,), **options), [tf.ones_like(v) for v in variables]
    rows = np.concatenate([a, np.ones_like(a[..., :1])], axis=-1)[..., : 6 + with_bias]
    squares = [(x.reshape(-1, x.shape[-1]).T @ y.reshape(-1, 3)) ** 2 for x, y in zip(rows, g, strict=True)]
    for power in (1, -1):
        np.testing.assert_allclose(
            flat(optimizer.multiply(ones, power)), np.mean(squares, 0).ravel() ** power
        )


def test_pi_and_the_moving_average():
    shares = damping_shares(
        [tf.constant([1.0, 2, 0, 1]), tf.constant(np.linalg.eigvalsh(np.ones((2, 2))), tf.float32)]
    )
    np.testing.assert_allclose(shares, 1, atol=1e-6)
    np.testing.assert_array_equal(damping_shares([tf.ones(2), tf.zeros(3)]), 1)
    average = MovingAverage([], tf.float32)
    for value in (1.0, 2.0, 3.0):
        average.update(Moment(tf.constant(2 * value), tf.constant(2.0)), decay=0.5)
    assert float(average.value()) == pytest.approx(2.428571)


@given(seeds, st.integers(0, 2), st.booleans())
def test_gmatmul_multiplies_one_axis(seed, axis, transpose):
    rng = np.random.default_rng(seed)
    tensor = rng.normal(size=(2, 3, 4))
    matrix = rng.normal(size=[tensor.shape[axis]] * 2)
    expected = np.moveaxis(np.tensordot(matrix.T if transpose else matrix, tensor, (1, axis)), 0, axis)
    np.testing.assert_allclose(gmatmul(tf.constant(matrix), tf.constant(tensor), axis, transpose), expected)


def test_the_eager_kfac_toy():
    x = tf.constant([[0.0, 1], [2, 3]])  # examples in columns
    w1, w2 = tf.Variable(x / 10), tf.Variable((x + 4) / 10)

    def loss_fn(noise):
        y = tf.sigmoid(w2 @ tf.sigmoid(w1 @ x))
        return tf.reduce_sum((y - x) ** 2) / 4, [Gaussian(tf.transpose(y), targets=tf.transpose(y + noise))]

    plain = {"max_kl": None, "momentum": 0, "stats_decay": 0, "balance_damping": False}
    optimizer = KfacOptimizer(loss_fn, [w1, w2], 0.2, damping=9e-6, estimation_mode="empirical", **plain)
    rng = np.random.RandomState(1)
    losses = [optimizer.step(rng.randn(2, 2).astype(np.float32)).loss for _ in range(10)]
    expected = [
        1.879871,
        1.415868,
        1.382389,
        1.265281,
        1.254015,
        1.252886,
        1.252338,
        1.251988,
        1.251742,
        1.251557469,
    ]
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-6)


def lagged_moments(rng, size):
    rows = np.cumsum(rng.normal(size=(20, 4, size)), axis=1)
    return [np.einsum("bti,btj->ij", a, b) / 80 for a, b in ((rows, rows), (rows[:, 1:], rows[:, :-1]))]


def random_block(name, seed, factored):
    rng = np.random.default_rng(seed)
    if name.startswith("series"):
        return block_with(name, (4, 3), [*lagged_moments(rng, 4), *lagged_moments(rng, 3), 4], 0.3)
    sizes = {
        "kronecker": [4, 3],
        "channel_factored": [2, 2, 3],
        "full": [12],
        "diagonal": [12],
        "embedding": [4, 3],
    }
    factors = [lagged_moments(rng, size)[0] for size in sizes[name]]
    if name in ("diagonal", "embedding"):
        factors[0] = np.diag(factors[0])
    return block_with(name, (4, 3), factors, 0.3, window=2, factored=factored)


@pytest.mark.parametrize(
    "name",
    ["kronecker", "channel_factored", "full", "diagonal", "embedding", "series_symmetric", "series_long"],
)
@given(seed=seeds, factored=st.booleans(), power=st.sampled_from([-0.5, 0.5, 2]))
def test_powers_are_those_of_one_matrix(name, seed, factored, power):
    block, vector = random_block(name, seed, factored), np.random.default_rng(seed).normal(size=(4, 3))
    np.testing.assert_allclose(block.multiply(block.multiply(tf.constant(vector), -1), 1), vector, atol=1e-8)
    values, basis = np.linalg.eigh(np.linalg.inv(block.to_dense(-1)))
    expected = (basis * values**power) @ basis.T @ vector.ravel()
    np.testing.assert_allclose(
        flat([block.multiply(tf.constant(vector), power)]), expected, rtol=1e-5, atol=1e-6
    )


def test_plain_damping_is_exact():
    block = block_with("kronecker", (3, 2), [M(3), M(2)], 0.7, factored=False)
    np.testing.assert_allclose(block.to_dense(), np.kron(M(3), M(2)) + 0.7 * np.eye(6))


def test_kronecker_is_exact_on_one_example():
    loss_fn, variables, batch = classifier(examples=1)
    expected = block_diagonal(explicit_fisher(loss_fn, variables, batch), [25, 18])
    np.testing.assert_allclose(
        approximation(estimated(loss_fn, variables, batch), variables), expected, atol=1e-10
    )


def test_kronecker_is_exact_on_a_deep_linear_network():
    rng = np.random.default_rng(0)
    variables = w1, b1, w2, log_std = [variable(rng, *shape) for shape in ((3, 4), (4,), (4, 2), (2,))]
    arguments = (
        (lambda x: (0.0, [DiagGaussian((x @ w1 + b1) @ w2, log_std)])),
        variables,
        (variable(rng, 9, 3) + 0,),
    )
    expected = block_diagonal(explicit_fisher(*arguments), [16, 8, 2])
    np.testing.assert_allclose(approximation(estimated(*arguments), variables), expected, atol=1e-10)


@pytest.mark.parametrize("depthwise", [False, True])
def test_kfc_is_exact_on_a_linear_convolution(depthwise):
    rng = np.random.default_rng(0)
    variables = w, b = [variable(rng, 2, 2, 2, 2), variable(rng, 4 if depthwise else 2)]
    convolve = tf.nn.depthwise_conv2d if depthwise else tf.nn.conv2d
    arguments = (
        regression(lambda x: convolve(x, w, [1, 2, 2, 1], "SAME") + b),
        variables,
        (variable(rng, 3, 3, 3, 2) + 0,),
    )
    np.testing.assert_allclose(
        approximation(estimated(*arguments), variables), explicit_fisher(*arguments), atol=1e-10
    )


def test_channel_factors_are_exact_on_separable_patches():
    rng = np.random.default_rng(0)
    w = variable(rng, 2, 2, 3, 2)
    images = np.einsum("ahw,bc->abhwc", rng.normal(size=(5, 2, 2)), rng.normal(size=(4, 3))).reshape(
        20, 2, 2, 3
    )
    arguments = regression(lambda x: tf.nn.conv2d(x, w, 1, "VALID")), [w], (tf.constant(images),)
    optimizer = estimated(*arguments, default_blocks={"conv": "channel_factored"})
    assert "4×4 ⊗ 3×3 ⊗ 2×2" in optimizer.describe()
    np.testing.assert_allclose(approximation(optimizer, [w]), explicit_fisher(*arguments), atol=1e-10)


@pytest.mark.parametrize("block", ["full", "diagonal"])
def test_full_and_diagonal_blocks_are_exact_on_every_layer(block):
    rng = np.random.default_rng(0)
    shapes = ((2, 2, 2, 1), (1, 1, 2, 3), (3,), (3,), (3,), (3, 3), (3, 2), (2,))
    variables = depthwise, kernel, bias, scale, shift, shared, w, b = [
        variable(rng, *shape) for shape in shapes
    ]

    def loss_fn(x):
        h = tf.nn.conv2d(tf.nn.depthwise_conv2d(x, depthwise, [1] * 4, "VALID"), kernel, 1, "SAME") + bias
        h = tf.reduce_mean(tf.tanh(tf.tanh(h) * scale + shift), axis=[1, 2])
        outputs = tf.tanh(tf.tanh(h @ shared) @ shared) @ w + b
        return 0.0, [Bernoulli(outputs, coefficient=0.5), Gaussian(tf.reduce_sum(h, axis=1), std=2.0)]

    batch = (variable(rng, 4, 3, 3, 2) + 0,)
    optimizer = estimated(loss_fn, variables, batch, blocks=[(v, block) for v in variables])
    fisher = explicit_fisher(loss_fn, variables, batch)
    expected = block_diagonal(fisher, [8, 9, 6, 9, 8] if block == "full" else [1] * 40)
    np.testing.assert_allclose(approximation(optimizer, variables), expected, atol=1e-10)


def test_an_embedding_keeps_its_gradient_sparse():
    rng = np.random.default_rng(0)
    table, ids = variable(rng, 5, 2), tf.constant([[0, 1], [1, 2], [2, 3]])
    loss_fn = regression(lambda ids: tf.gather(table, ids))
    optimizer = estimated(loss_fn, [table], (ids,), damping=0.1, momentum=0)
    [(a, _)] = optimizer.compute_statistics(ids)
    np.testing.assert_allclose(a.total / a.count, np.array([1, 2, 2, 1, 0]) / 6)

    [gradient] = gradients(loss_fn, [table], (ids,))  # ids 1 and 2 occur twice
    [sparse], [dense] = (
        optimizer.getKfacPrecondUpdates([g], [table]) for g in (gradient, tf.convert_to_tensor(gradient))
    )
    assert sorted(sparse.indices.numpy()) == [0, 1, 2, 3]
    np.testing.assert_allclose(tf.convert_to_tensor(sparse), dense, atol=1e-12)
    before = table.numpy()
    optimizer.step(ids)
    np.testing.assert_allclose(table - before, -0.25 * dense, atol=1e-12)


def test_series_blocks_read_unrolled_uses_as_time_steps():
    rng = np.random.default_rng(0)
    w, x = variable(rng, 3, 2), variable(rng, 5, 4, 3) + 0
    models = lambda x: x @ w, lambda x: tf.stack([x[:, t] @ w for t in range(4)], axis=1)
    together, unrolled = (
        KfacOptimizer(
            regression(lambda x, f=f: tf.cumsum(f(x), 1)), [w], blocks=[(w, "series_long")]
        ).compute_statistics(x)
        for f in models
    )
    np.testing.assert_allclose(flat(tf.nest.flatten(unrolled)), flat(tf.nest.flatten(together)))


@pytest.mark.parametrize("name", ["series_symmetric", "series_long"])
def test_a_series_of_one_step_is_the_kronecker_block(name):
    a, g = np.array([[1.0, 2], [3, 4]]), np.array([[9.0, 16], [25, 36]])
    A, G, zero = a.T @ a / 2, g.T @ g / 2, np.zeros((2, 2))
    series, kronecker = (
        block_with(name, (2, 2), [A, zero, G, zero, 1], 0.5),
        block_with("kronecker", (2, 2), [A, G], 0.5),
    )
    np.testing.assert_allclose(series.to_dense(-1), kronecker.to_dense(-1))


@pytest.mark.parametrize("mode", ["gradients", "curvature_prop"])
def test_sampled_modes_converge_to_the_exact_one(mode):
    rng = np.random.default_rng(0)
    variables = w, log_std, odd = variable(rng, 3, 7), variable(rng, 2), variable(rng, 1)

    def loss_fn(x):
        logits, means, switches = tf.split(x @ w * tf.exp(odd), [3, 2, 2], axis=1)
        return 0.0, [Categorical(logits), DiagGaussian(means, log_std, coefficient=2), Bernoulli(switches)]

    x = tf.tile(variable(rng, 5, 3) + 0, [20, 1])
    expected = approximation(estimated(loss_fn, variables, (x,), blocks=[(odd, "identity")]), variables)
    expected[-1, -1] = explicit_fisher(loss_fn, [odd], (x,)).item()
    optimizer = estimated(
        loss_fn, variables, (x,), estimation_mode=mode, stats_decay=1, blocks=[(odd, "naive_diagonal")]
    )
    tf.function(
        lambda: tf.while_loop(lambda i: i < 2000, lambda i: (optimizer.update_statistics(x) or i + 1,), (0,))
    )()
    got = approximation(optimizer, variables)
    assert np.linalg.norm((got - expected)[:-1]) < 0.02 * np.linalg.norm(expected[:-1])
    assert got[-1, -1] == pytest.approx(expected[-1, -1], rel=0.12)  # one sample per batch: 3% standard error


@pytest.mark.parametrize("block", ["kronecker", "diagonal"])
def test_two_towers_equal_one(block):
    rng = np.random.default_rng(0)
    variables = w, b = variable(rng, 6, 3), variable(rng, 3)
    models = (
        lambda x: tf.tanh(x @ w + b),
        lambda x: tf.concat([tf.tanh(h @ w + b) for h in (x[:2], x[2:])], axis=0),
    )
    options = {"estimation_mode": "exact", "default_blocks": {"dense": block}}
    one, two = (KfacOptimizer(regression(model), variables, **options) for model in models)

    @given(seeds)
    def check(seed):
        x = np.random.default_rng(seed).normal(size=(4, 6))
        np.testing.assert_allclose(*(flat(tf.nest.flatten(o.compute_statistics(x))) for o in (one, two)))

    check()


def test_the_undamped_step_is_invariant_to_an_affine_change_of_the_inputs():
    loss_fn, variables, (x, y) = classifier(examples=40)
    optimizer = KfacOptimizer(
        loss_fn, variables, damping=1e-22, momentum=0, estimation_mode="exact", stats_decay=0
    )
    start = [v.numpy() for v in variables]

    def predictions_after_a_step(matrix, offset):
        kernel = np.linalg.solve(matrix, start[0])  # the same function of the changed inputs
        for v, value in zip(variables, [kernel, start[1] - offset @ kernel, *start[2:]], strict=True):
            v.assign(value)
        optimizer.step(x @ matrix + offset, y)
        return loss_fn(x @ matrix + offset, y)[1][0].probs.numpy()

    unchanged = loss_fn(x, y)[1][0].probs.numpy()
    expected = predictions_after_a_step(np.eye(4), np.zeros(4))
    assert np.abs(expected - unchanged).max() > 1e-3

    @given(seeds)
    def check(seed):
        rng = np.random.default_rng(seed)
        got = predictions_after_a_step(3 * np.eye(4) + rng.normal(size=(4, 4)), rng.normal(size=4))
        np.testing.assert_allclose(got, expected, atol=1e-6)

    check()


@pytest.mark.parametrize("block", ["kronecker", "series_long"])
def test_a_factor_past_the_limit_keeps_its_diagonal(block):
    w, x = (
        tf.Variable(tf.zeros([200_000, 2]), name="wide"),
        tf.ones([3, 200_000]),
    )  # A in full would be 160 GB
    with pytest.warns(CurvatureWarning, match="wide: a factor of size 200000 is past max_factor_size=4096"):
        optimizer = estimated(regression(lambda x: 2 * x @ w), [w], (x,), blocks={"wide": block})
    assert "diag(200000) ⊗ 2×2" in optimizer.describe()
    np.testing.assert_allclose(optimizer.multiply([tf.ones_like(w)])[0], 0.25, rtol=1e-5)


def test_users_choose_blocks_by_variable_or_kind_and_add_their_own():
    class OutputsOnly(FactoredBlock):
        """I ⊗ G."""

        kinds = ("dense",)

        def __init__(self, layer, options):
            super().__init__(layer, options)
            self.factors = [self.factor(layer.shape[0], diagonal=True), self.factor(layer.shape[1])]

        def statistics(self, activity):
            ones = tf.ones(self.layer.shape[0], self.options.dtype)
            return [Moment(ones, ones[0]), self.output_moment(activity)]

    loss_fn, variables, batch = classifier()
    optimizer = estimated(
        loss_fn,
        variables,
        batch,
        blocks={"w2": OutputsOnly, "b1": "full"},
        default_blocks={"dense": "diagonal"},
    )
    assert blocks_of(optimizer) == {
        "w1": ("dense", "diagonal"),
        "b1": ("bias", "full"),
        "w2 + b2": ("dense", "OutputsOnly"),
    }
    expected = np.kron(np.eye(6), explicit_fisher(loss_fn, variables[-1:], batch))
    np.testing.assert_allclose(approximation(optimizer, variables)[25:, 25:], expected, atol=1e-10)


def test_an_unsuitable_block_is_refused():
    loss_fn, variables, batch = classifier()
    with pytest.raises(ValueError, match="w1: a channel_factored block does not suit this dense layer"):
        estimated(loss_fn, variables, batch, blocks={"w1": "channel_factored"})


@pytest.mark.parametrize("factored", [True, False])
@pytest.mark.parametrize("groups", [(), (3,)])
def test_kept_inverses_follow_the_damping_and_the_factors_and_are_not_saved(groups, factored):
    rng, damping, shape = np.random.default_rng(0), tf.Variable(0.5, dtype=tf.float64), (*groups, 4, 2)
    options = BlockOptions(lambda: damping + 0, tf.float64, factored, True, 4096, None)
    layer = Layer("depthwise" if groups else "dense", "layer", (Piece(0, shape),), 1)
    kept, plain = (BLOCKS[name](layer, options) for name in ("inverted_kronecker", "kronecker"))
    multiply, V = tf.function(kept.multiply), tf.constant(rng.normal(size=shape))

    def new_factors():
        roots = [rng.normal(size=(*groups, size, size)) for size in shape[-2:]]
        for block in (kept, plain):
            block.update([Moment(tf.constant(r @ r.mT), tf.constant(1, tf.float64)) for r in roots], decay=0)
            block.decompose()

    for change in (new_factors, lambda: None, lambda: damping.assign(0.01), new_factors):
        change()
        for power in (-1, 1):
            np.testing.assert_allclose(multiply(V, power), plain.multiply(V, power), rtol=1e-9)
    assert kept.state().keys() == plain.state().keys()
