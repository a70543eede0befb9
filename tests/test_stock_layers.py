"""Keras' recurrent layers, its rarer convolutions and tied embeddings, against explicit Fisher matrices."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from kfac_helpers import (
    approximation,
    block_diagonal,
    blocks_of,
    estimated,
    explicit_fisher,
    flat,
    regression,
    variable,
)

from acktr import KfacOptimizer
from acktr.distributions import Categorical

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")  # it means its outputs' mask


def normal(*shape):
    return tf.constant(np.random.default_rng(1).normal(size=shape), tf.float32)


def gauss_newton(model, variables, x):
    """JᵀJ / N, which is the Fisher of unit Gaussians."""
    with tf.GradientTape(persistent=True) as tape:
        outputs = tf.unstack(tf.reshape(model(x), [-1]))
    jacobian = np.array([flat(tape.gradient(output, variables)) for output in outputs])
    return jacobian.T @ jacobian / len(x)


CONVOLUTIONS = {
    "3-D": (lambda: layers.Conv3D(2, (2, 1, 2), strides=(2, 1, 2), padding="same"), (3, 1, 4, 2)),
    "3-D dilated": (lambda: layers.Conv3D(1, 2, dilation_rate=(2, 1, 2)), (4, 2, 5, 1)),
    "grouped": (lambda: layers.Conv2D(4, 2, strides=2, groups=2), (2, 5, 4)),
    "grouped causal": (lambda: layers.Conv1D(2, 2, groups=2, dilation_rate=2, padding="causal"), (4, 4)),
    "transposed 1-D": (lambda: layers.Conv1DTranspose(2, 3, strides=2), (2, 3)),
    "transposed same": (lambda: layers.Conv2DTranspose(1, (3, 2), strides=(2, 1), padding="same"), (2, 3, 2)),
    "transposed 3-D": (lambda: layers.Conv3DTranspose(1, (2, 1, 2), strides=(1, 1, 3)), (2, 1, 1, 2)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_the_block_of_a_last_convolution_is_its_fisher(name):
    make, shape = CONVOLUTIONS[name]
    layer, x = make(), normal(2, *shape)
    layer(x)
    optimizer = estimated(regression(layer), layer.weights, (x,))
    assert list(blocks_of(optimizer).values()) == [("conv", "kronecker")]
    expected = gauss_newton(layer, layer.weights, x)
    np.testing.assert_allclose(approximation(optimizer, layer.weights), expected, atol=1e-4)


RECURRENT = {
    "LSTM": lambda **options: layers.LSTM(2, **options),
    "GRU": lambda **options: layers.GRU(2, **options),
    "Bidirectional": lambda **options: layers.Bidirectional(layers.SimpleRNN(1, **options)),
}
MASK = tf.constant([[True, True, False, True], [False, True, True, False], [True] * 4])


@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_layers_rows_give_its_fisher_and_the_factors_of_the_unrolled_layer(name):
    layer, twin, x = RECURRENT[name](), RECURRENT[name](unroll=True), normal(3, 4, 2)
    layer(x), twin(x), twin.set_weights(layer.get_weights())
    ours, unrolled = (estimated(regression(each), each.trainable_weights, (x,)) for each in (layer, twin))
    assert set(blocks_of(ours).values()) == {("dense", "kronecker")}
    matrices = approximation(ours, layer.trainable_weights), approximation(unrolled, twin.trainable_weights)
    np.testing.assert_allclose(*matrices, atol=1e-5)

    def masked(x):
        return layer(x, mask=MASK)

    variables, full = layer.trainable_weights, {"dense": "full"}
    optimizer = estimated(regression(masked), variables, (x,), default_blocks=full, join_biases=False)
    sizes = [int(np.prod(v.shape)) for v in variables]
    if name == "GRU":  # each row of its bias has a block
        sizes[-1:] = [6, 6]
    expected = block_diagonal(gauss_newton(masked, variables, x), sizes)
    np.testing.assert_allclose(approximation(optimizer, variables), expected, atol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.LSTM(2, dropout=0.3, recurrent_dropout=0.3, return_sequences=True, go_backwards=True),
        lambda: layers.GRU(2, dropout=0.3, reset_after=False, return_sequences=True, stateful=True),
        lambda: layers.Bidirectional(layers.LSTM(2, return_sequences=True, use_bias=False)),
    ],
)
def test_a_recurrent_layer_keeps_its_outputs_state_and_gradient(make):
    before, layer, x = layers.Dense(2), make(), normal(3, 4, 2)

    def model(x):
        return layer(before(x), mask=MASK, training=True)

    model(x)
    variables = before.trainable_weights + layer.trainable_weights
    state = [*layer.non_trainable_variables, *(getattr(layer, "states", None) or ())]  # with dropout's seeds
    start, weights = [v.numpy() for v in state], flat(variables)
    with tf.GradientTape() as tape:
        loss, [prediction] = regression(model)(x)
    gradient, end = flat(tape.gradient(loss, variables)), [v.numpy() for v in state]
    for v, value in zip(state, start, strict=True):
        v.assign(value)

    def loss_fn(x):
        loss, [traced] = regression(model)(x)
        return loss, [traced], traced.parameters[0]

    plain = KfacOptimizer(loss_fn, variables, 1.0, None, 1e8, False, momentum=0)  # all damping: F = 10⁸ I
    plain.learning_rate = 1e8
    info = plain.step(x)
    np.testing.assert_allclose(info.aux, prediction.parameters[0], atol=1e-6)
    np.testing.assert_allclose(weights - flat(variables), gradient, atol=1e-6)
    for v, value in zip(state, end, strict=True):
        np.testing.assert_allclose(v, value, atol=1e-6)


def test_masked_steps_add_nothing_to_the_factors_of_sequences_of_any_length():
    layer, x = layers.LSTM(2), normal(3, 2, 2)
    layer(x)
    padded = tf.concat([x, tf.fill([3, 3, 2], 9.0)], axis=1)
    loss_fn = regression(lambda x: layer(x, mask=x[..., 0] != 9))
    optimizer = estimated(loss_fn, layer.weights, (x,), stats_decay=0)
    short = approximation(optimizer, layer.weights)
    optimizer.update_statistics(padded)
    np.testing.assert_allclose(approximation(optimizer, layer.weights), short, atol=1e-6)


def test_a_recurrent_layer_in_mixed_precision_has_its_blocks():
    layer, x = layers.LSTM(2, dtype="mixed_bfloat16"), normal(3, 2, 2)
    layer(x)
    optimizer = KfacOptimizer(regression(layer), layer.weights)
    assert not optimizer.step(x).skipped and set(blocks_of(optimizer).values()) == {("dense", "kronecker")}


def test_keras_is_as_it_was_after_tracing():
    owners = (layers.LSTM, layers.GRU, layers.RNN, keras.src.ops)
    layer, x, before = layers.GRU(2), normal(3, 2, 2), [dict(vars(owner)) for owner in owners]
    layer(x)
    KfacOptimizer(regression(layer), layer.weights).build(x)
    assert [dict(vars(owner)) for owner in owners] == before


def test_a_tied_embedding_has_the_partial_traces_of_both_uses():
    table, ids = variable(np.random.default_rng(0), 5, 3), tf.constant([3])
    twin = tf.Variable(table)

    def loss_with(readout):
        def loss_fn(ids):
            prediction = Categorical(
                tf.matmul(tf.tanh(tf.nn.embedding_lookup(tf.identity(table), ids)), readout, transpose_b=True)
            )
            return -tf.reduce_mean(prediction.log_prob(ids)), [prediction]

        return loss_fn

    optimizer = estimated(loss_with(table), [table], (ids,))
    assert list(blocks_of(optimizer).values()) == [("tied_embedding", "tied_embedding")]
    apart = explicit_fisher(loss_with(twin), [table, twin], (ids,))
    truth, ours = (
        m.reshape(5, 3, 5, 3) for m in (apart[:15, :15] + apart[15:, 15:], approximation(optimizer, [table]))
    )
    for partial_trace in ("iaib->ab", "iaia->i"):
        np.testing.assert_allclose(np.einsum(partial_trace, ours), np.einsum(partial_trace, truth), atol=1e-9)
    assert optimizer.step(ids).loss > optimizer.step(ids).loss
