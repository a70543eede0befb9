"""What is found in a traced loss. Building an optimizer also checks that Σ a gᵀ is each gradient."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from kfac_helpers import blocks_of, estimated, flat, regression, variable

from acktr import KfacOptimizer
from acktr.curvature import tag_conv2d, tag_dense, tag_scale_shift
from acktr.curvature.capture.convolutions import Geometry, extract_patches
from acktr.distributions import DiagGaussian, Gaussian
from acktr.errors import CurvatureWarning

RNG = np.random.default_rng(0)


def normal(*shape):
    return tf.constant(np.random.default_rng(1).normal(size=shape), tf.float32)


def weights(*shape, name):
    return variable(np.random.default_rng(2), *shape, name=name, dtype=tf.float32)


def built(model, variables, x, **options):
    optimizer = KfacOptimizer(regression(model), variables, **options)
    optimizer.build(x)
    return optimizer


def found(optimizer):
    """Each layer as 'kind: its variables' short names'."""
    return [
        f"{kind}: {' + '.join(name.split('/')[-1] for name in names.split(' + '))}"
        for names, kind in (
            [cell.strip() for cell in line.split("  ") if cell][:2]
            for line in optimizer.describe().splitlines()[1:-1]
        )
    ]


DENSE, CONV, DEPTHWISE = (f"{kind}: kernel + bias" for kind in ("dense", "conv", "depthwise"))
NORM = "scale_shift: gamma + beta"
KERAS_LAYERS = {
    "dense": (lambda: layers.Dense(1), (3,), [DENSE]),
    "dense of rank 4": (lambda: layers.Dense(3), (2, 4, 5), [DENSE]),
    "mixed precision": (lambda: layers.Dense(3, dtype="mixed_bfloat16"), (5,), [DENSE]),
    "einsum": (lambda: layers.EinsumDense("abc,cde->abde", (None, 2, 3), bias_axes="de"), (4, 5), [DENSE]),
    "einsum per position": (
        lambda: layers.EinsumDense("abc,bcd->abd", (4, 3), bias_axes="bd"),
        (4, 5),
        [DENSE],
    ),
    "conv2d strided": (lambda: layers.Conv2D(3, (3, 2), strides=2, padding="same"), (7, 6, 2), [CONV]),
    "conv2d dilated": (lambda: layers.Conv2D(3, 3, dilation_rate=2, padding="same"), (7, 7, 2), [CONV]),
    "conv1d strided": (lambda: layers.Conv1D(3, 3, strides=2), (9, 2), [CONV]),
    "conv1d causal": (lambda: layers.Conv1D(3, 2, dilation_rate=3, padding="causal"), (8, 2), [CONV]),
    "depthwise": (
        lambda: layers.DepthwiseConv2D(3, depth_multiplier=2, padding="same"),
        (5, 5, 3),
        [DEPTHWISE],
    ),
    "depthwise dilated": (lambda: layers.DepthwiseConv2D(2, dilation_rate=2), (7, 7, 3), [DEPTHWISE]),
    "separable": (
        lambda: layers.SeparableConv2D(4, 2),
        (5, 5, 3),
        ["depthwise: depthwise_kernel", "conv: pointwise_kernel + bias"],
    ),
    "layer norm": (layers.LayerNormalization, (4, 5), [NORM]),
    "lstm": (lambda: layers.LSTM(3, unroll=True), (4, 2), [DENSE, "dense: recurrent_kernel"]),
    "gru": (lambda: layers.GRU(3, unroll=True), (4, 2), [DENSE, "dense: recurrent_kernel + bias"]),
    "gru with a sliced kernel": (
        lambda: layers.GRU(3, unroll=True, reset_after=False),
        (4, 2),
        [DENSE, "dense: recurrent_kernel", "dense: recurrent_kernel"],
    ),
}


@pytest.mark.parametrize("name", KERAS_LAYERS)
def test_keras_layers(name):
    make, shape, expected = KERAS_LAYERS[name]
    keras.utils.set_random_seed(0)
    layer, x = make(), normal(6, *shape)
    layer(x)
    assert found(built(layer, layer.trainable_variables, x)) == expected


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("options", [{}, {"center": False}, {"scale": False}], ids=str)
def test_batch_normalization_has_gradients_per_example(training, options):
    layer, x = layers.BatchNormalization(**options), normal(5, 4, 3) + 1
    layer(x)
    variables = layer.trainable_variables
    loss_fn = regression(lambda x: layer(x, training=training))
    optimizer = estimated(
        loss_fn, variables, (x,), estimation_mode="curvature_prop", default_blocks={"bias": "diagonal"}
    )
    assert len(found(optimizer)) == 1
    assert "naive" not in optimizer.describe()


def test_attention_and_embedding():
    embed, attend = layers.Embedding(7, 4), layers.MultiHeadAttention(2, 3)
    ids = tf.constant(RNG.integers(7, size=(6, 5)))

    def model(ids):
        return attend(embed(ids), embed(ids))

    model(ids)
    optimizer = built(model, embed.trainable_variables + attend.trainable_variables, ids)
    assert found(optimizer) == ["embedding: embeddings", *[DENSE] * 4]


PLAIN_CODE = {
    "weight on the left": lambda x, w, b: tf.transpose(tf.matmul(w, x, True, True) + b[:, None]),
    "transposed twice": lambda x, w, b: tf.matmul(x, tf.transpose(w), transpose_b=True) + b,
    "tensordot": lambda x, w, b: b + tf.tensordot(x, w, 1),
    "einsum": lambda x, w, b: tf.einsum("...i,io->...o", x, w) + b,
    "matvec": lambda x, w, b: tf.linalg.matvec(w, x, transpose_a=True) + b,
    "nested function": tf.function(lambda x, w, b: x @ w + b),
    "beside a stopped copy": lambda x, w, b: x @ w + b + 0 * tf.stop_gradient(tf.reduce_sum(w)),
}


@pytest.mark.parametrize("name", PLAIN_CODE)
def test_every_spelling_of_a_dense_layer_has_the_same_factors(name):
    w, b, x = weights(3, 2, name="w"), weights(2, name="b"), normal(6, 3)
    optimizer = KfacOptimizer(
        regression(lambda x: PLAIN_CODE[name](x, w, b)), [w, b], estimation_mode="exact"
    )
    [(a, g)] = optimizer.compute_statistics(x)
    rows = np.c_[x, np.ones(6)]
    np.testing.assert_allclose(a.total / a.count, rows.T @ rows / 6, atol=1e-6)
    np.testing.assert_allclose(g.total / g.count, np.eye(2), atol=1e-6)


def test_a_dilated_convolution_counts_no_padding_rows():
    w, x = weights(3, 3, 2, 2, name="w"), normal(3, 7, 7, 2)
    optimizer = KfacOptimizer(regression(lambda x: tf.nn.convolution(x, w, 1, "SAME", dilations=2)), [w])
    [(a, _)] = optimizer.compute_statistics(x)
    rows = extract_patches(x, Geometry((3, 3), (1, 1), "SAME", (2, 2))).numpy().reshape(-1, 18)
    np.testing.assert_allclose(a.total / a.count, rows.T @ rows / len(rows), atol=1e-5)


def test_a_layer_used_twice_pools_its_rows():
    w, b, x = weights(3, 3, name="w"), weights(3, name="b"), normal(6, 3)
    [(a, g)] = KfacOptimizer(regression(lambda x: tf.tanh(x @ w + b) @ w + b), [w, b]).compute_statistics(x)
    rows = np.c_[np.r_[x, np.tanh(x @ w + b)], np.ones(12)]
    np.testing.assert_allclose(a.total / a.count, rows.T @ rows / 12, atol=1e-6)
    assert g.count == 6


def test_a_bias_along_another_axis_is_not_joined():
    w, b, x = weights(3, 3, name="w"), weights(3, 1, name="b"), normal(6, 3, 3)
    assert found(built(lambda x: x @ w + b, [w, b], x)) == ["dense: w", "bias: b"]


def test_a_free_log_std_has_a_fisher_of_two():
    w, log_std, x = weights(3, 2, name="w"), weights(2, name="log_std"), normal(6, 3)
    optimizer = estimated(lambda x: (0.0, [DiagGaussian(x @ w, log_std)]), [w, log_std], (x,))
    np.testing.assert_allclose(optimizer.multiply([None, [1.0, 3.0]], power=1)[1], [2, 6], rtol=1e-5)


OPAQUE = {
    "a function of the weight": (lambda x, w: x @ tf.exp(w), "Exp"),
    "a product of weights": (lambda x, w: x @ (w @ w), "MatMul"),
    "one use seen and one not": (lambda x, w: x @ w + tf.reduce_sum(w), "Sum"),
    "a tied transpose": (lambda x, w: tf.matmul(x @ w, w, transpose_b=True), "different ways"),
    "a part": (lambda x, w: x @ w[:, :2], "in part"),
}


@pytest.mark.parametrize("name", OPAQUE)
def test_what_is_not_understood_gets_a_diagonal_block_and_a_warning(name):
    model, reason = OPAQUE[name]
    w = weights(3, 3, name="odd_one")
    with pytest.warns(CurvatureWarning, match=f"odd_one gets a diagonal block.*{reason}"):
        optimizer = built(lambda x: model(x, w), [w], normal(6, 3))
    assert blocks_of(optimizer) == {"odd_one": ("opaque", "naive_diagonal")}


def test_a_rolled_cell_of_ones_own_is_opaque_and_still_steps():
    class Cell(layers.LSTMCell):
        pass

    layer, x = layers.RNN(Cell(3)), normal(6, 4, 2)
    layer(x)
    before = flat(layer.trainable_variables)
    with pytest.warns(CurvatureWarning, match="unroll=True") as caught:
        info = KfacOptimizer(regression(layer), layer.trainable_variables).step(x)
    assert len([w for w in caught if w.category is CurvatureWarning]) == 3
    assert not info.skipped
    assert np.all(flat(layer.trainable_variables) != before)


def test_a_grouped_convolution_stays_compiled_and_may_be_tagged_too():
    layer, x = layers.Conv2D(4, 2, groups=2), normal(6, 5, 5, 4)
    layer(x)
    assert not KfacOptimizer(regression(layer), layer.trainable_variables).step(x).skipped
    tagged = built(lambda x: tag_conv2d(layer(x), x, layer.kernel, layer.bias), layer.trainable_variables, x)
    assert "2 of 9×9 ⊗ 2 of 2×2" in tagged.describe()


def test_explicit_padding_and_a_channels_first_bias():
    w, b = weights(2, 2, 2, 3, name="w"), weights(3, name="b")

    def model(x):
        y = tf.nn.conv2d(x, w, 1, [[0, 0], [1, 0], [0, 2], [0, 0]])
        return tf.nn.bias_add(tf.transpose(y, [0, 3, 1, 2]), b, "NCHW")

    assert found(built(model, [w, b], normal(6, 3, 3, 2))) == ["conv: w", "bias: b"]


def test_a_custom_gradient_is_opaque():
    w = weights(3, 2, name="w")

    @tf.custom_gradient
    def doubled(x, w):
        return x @ w, lambda g: (None, 2 * tf.matmul(x, g, transpose_a=True))

    with pytest.warns(CurvatureWarning, match="tag_dense"):
        built(lambda x: doubled(x, w), [w], normal(6, 3))


def test_a_variable_that_no_distribution_depends_on_is_named():
    w, critic, unused = (weights(3, 1, name=name) for name in ("w", "critic", "unused"))
    with pytest.warns(CurvatureWarning) as caught:
        KfacOptimizer(lambda x: (tf.reduce_mean(x @ critic), [Gaussian(x @ w)]), [w, critic, unused]).build(
            normal(6, 3)
        )
    [message] = [str(warning.message) for warning in caught]
    assert message.startswith("critic has a gradient, but no returned distribution depends on it")


def test_a_learned_std_of_a_fixed_gaussian_is_named():
    w = weights(3, 2, name="w")
    optimizer = KfacOptimizer(lambda x: (0.0, [Gaussian((x @ w)[:, 0], tf.exp(x @ w)[:, 1])]), [w])
    with pytest.warns(CurvatureWarning, match="w feeds the std of a Gaussian"):
        optimizer.build(normal(6, 3))


def test_tags_give_opaque_layers_the_blocks_that_discovery_would():
    shapes = {"kernel": (2, 2, 2, 3), "bias": (3,), "scale": (3,), "shift": (3,), "w": (3, 2), "b": (2,)}
    variables = kernel, bias, scale, shift, w, b = [
        weights(*shape, name=name) for name, shape in shapes.items()
    ]
    parts = [
        lambda x: tf.nn.conv2d(x, kernel, 2, "SAME") + bias,
        lambda x: x * scale + shift,
        lambda x: x @ w + b,
    ]
    specs = [tf.TensorSpec([None, None, None, channels]) for channels in (2, 3, 3)]
    conv, norm, dense = (tf.function(f).get_concrete_function(s) for f, s in zip(parts, specs, strict=True))

    def tagged(x):
        h = tf.tanh(tag_conv2d(tf.ensure_shape(conv(x), [6, 2, 2, 3]), x, kernel, bias, (2, 2), "same"))
        h = tf.tanh(tag_scale_shift(tf.ensure_shape(norm(h), h.shape), h, scale, shift))
        return tag_dense(tf.ensure_shape(dense(h), [6, 2, 2, 2]), h, w, b)

    x = normal(6, 4, 4, 2)
    models = tagged, lambda x: parts[2](tf.tanh(parts[1](tf.tanh(parts[0](x)))))
    got, want = (KfacOptimizer(regression(model), variables).compute_statistics(x) for model in models)
    np.testing.assert_allclose(flat(tf.nest.flatten(got)), flat(tf.nest.flatten(want)), atol=1e-4)
    np.testing.assert_allclose(
        tagged(x), models[1](x), atol=1e-6
    )  # outside the optimizer, a tag does nothing


@pytest.mark.parametrize("in_function", [False, True])
def test_a_wrong_tag_fails_the_self_check(in_function):
    w = weights(3, 2, name="mistagged")
    optimizer = KfacOptimizer(regression(lambda x: tag_dense(x @ w, 2 * x, w)), [w])
    before = w.numpy()
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=r"mistagged.*do not reproduce"):
        (tf.function(optimizer.step) if in_function else optimizer.step)(normal(6, 3))
    np.testing.assert_array_equal(w, before)
    unchecked = KfacOptimizer(regression(lambda x: tag_dense(x @ w, 2 * x, w)), [w], check=False)
    assert not (tf.function(unchecked.step) if in_function else unchecked.step)(normal(6, 3)).skipped


def test_a_loss_that_needs_autograph():
    w = weights(3, 2, name="w")

    def model(x):
        if tf.reduce_sum(x) > 0:
            x = -x
        return tf.reshape(x, [len(x), 3]) @ w

    assert found(built(model, [w], normal(6, 3))) == ["dense: w"]
