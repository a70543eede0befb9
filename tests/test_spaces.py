"""Observations, actions and masks, and the networks' view of them."""

import numpy as np
import pytest
import tensorflow as tf
import toy_envs
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

from acktr.common.actions import Actions
from acktr.common.observations import Observations
from acktr.errors import InputError
from acktr.nets.cells import Cell
from acktr.nets.convolutions import Convolutions
from acktr.nets.images import Brightness, cells
from acktr.nets.layers import TENSORFLOW
from acktr.nets.weights import Weights
from acktr.runs.stable_baselines import _in_cells

LARGEST = np.finfo(np.float32).max


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0.1, 0.3, (2, 3)),
        spaces.Box(-1, 1, ()),
        spaces.Box(np.float32([-np.inf, 5, -np.inf, 2]), np.float32([np.inf, np.inf, -7, 2])),
        spaces.Box(-LARGEST, LARGEST, (2,)),
        spaces.Box(-np.inf, np.inf, (2,), np.float16),
        spaces.Box(0, 255, (3,), np.uint8),
        spaces.Box(-np.inf, np.inf, (2,), np.int64),
    ],
    ids=str,
)
def test_a_box_action_is_always_inside_the_space(space):
    actions = Actions.of(space)
    wild = np.float32([0, 0.3, -1, 1, 1e38, -1e38, np.inf, np.nan])[:, None] * np.ones(
        actions.size, np.float32
    )
    with np.errstate(invalid="ignore"):
        decoded = actions.decode(wild)
    assert all(decoded[row, ...] in space for row in range(len(wild)))
    assert np.isfinite(decoded).all()


def test_masks_may_be_joined_or_nested():
    actions = Actions.of(spaces.MultiDiscrete([2, 3]))
    for mask in ([1, 0, 0, 1, 1], (np.int8([1, 0]), np.int8([0, 1, 1]))):
        assert actions.checked_mask(mask).tolist() == [True, False, False, True, True]
    with pytest.raises(InputError, match="allows no action for element 1"):
        actions.checked_mask([1, 1, 0, 0, 0])
    with pytest.raises(InputError, match="should have 5 entries, not 2"):
        actions.checked_mask([1, 1])


def test_a_nested_batch_packs_as_its_rows_do_and_splits_again():
    space = batch_space(toy_envs.Nested.observation_space, 5)
    space.seed(0)
    observations, batch = Observations.of(toy_envs.Nested.observation_space), space.sample()
    packed = observations.pack(batch, observations.batch_shape(batch))
    np.testing.assert_array_equal(packed, [observations.pack(row) for row in iterate(space, batch)])
    named = dict(zip((part.name for part in observations.parts), observations.split(packed), strict=True))
    np.testing.assert_array_equal(named["observation/pair/1/Flags"], batch["pair"][1]["Flags"])
    with pytest.raises(InputError, match="observation/dials is missing"):
        observations.pack({**batch, "dials": "x"}, (5,))


@pytest.mark.parametrize(
    "space",
    [spaces.Text(3), spaces.Sequence(spaces.Discrete(2)), spaces.OneOf([spaces.Discrete(2)])],
    ids=str,
)
def test_a_space_of_no_fixed_size_is_refused_by_name(space):
    name = type(space).__name__
    with pytest.raises(InputError, match=rf"{name} observations \(at a/0\) are not supported"):
        Observations.of(spaces.Dict(a=spaces.Tuple([space])))
    with pytest.raises(InputError, match=f"{name} actions are not supported"):
        Actions.of(space)


@pytest.mark.parametrize(
    ("space", "picture"),
    [
        (spaces.Box(0, 255, (210, 160, 3), np.uint8), (1, 210, 160, 3)),
        (spaces.Box(0, 255, (64, 48), np.uint8), (1, 64, 48, 1)),
        (spaces.Box(0, 1, (3, 32, 32)), (3, 32, 32, 1)),
        (spaces.Box(0, 255, (4, 96, 96, 3), np.uint8), (4, 96, 96, 3)),
        (spaces.Box(0, 255, (4, 3, 20, 20), np.uint8), (12, 20, 20, 1)),
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), None),
        (spaces.Box(0, 255, (4, 128), np.uint8), None),
        (spaces.Box(-np.inf, np.inf, (30, 20)), None),
    ],
    ids=str,
)
def test_images_are_recognised_in_any_layout(space, picture):
    [part] = Observations.of(space).parts
    assert (part.picture if part.white else None) == picture


@pytest.mark.parametrize(("shape", "order"), [((4, 84, 84), (0, 2, 3, 1)), ((41, 38, 3), (0, 1, 2, 3))])
def test_the_first_convolution_is_eight_by_eight_with_stride_four(shape, order):
    [part], rng = Observations.of(spaces.Box(0, 255, shape, np.uint8)).parts, np.random.default_rng(0)
    trunk, images = (
        Convolutions(Weights(rng), "trunk", Brightness(part), [5], leak=0),
        rng.integers(256, size=(2, *shape), dtype=np.uint8),
    )
    plain = np.float32(images.transpose(order) / 255)
    np.testing.assert_allclose(Brightness(part)(cells(images, part)), plain, atol=1e-6)
    kernel = np.float32(rng.normal(size=(8, 8, plain.shape[-1], 5)))
    trunk.layers[0].kernel.assign(_in_cells(kernel, part))
    expected = tf.nn.relu(tf.nn.conv2d(plain, kernel, 4, "VALID"))
    np.testing.assert_allclose(trunk(images, {}), expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_cell_is_keras_and_its_two_passes_give_the_gradient_through_time(kind):
    import keras

    rng = np.random.default_rng(0)
    weights = Weights(rng)
    cell, variables = Cell(weights, "actor", kind, 2, 3), list(weights.variables.values())
    for variable in variables:
        variable.assign(rng.normal(size=variable.shape))
    x, first = (
        tf.constant(rng.normal(size=(4, 6, 2)), tf.float32),
        np.float32(rng.normal(size=(4, cell.state_size))),
    )
    starts = rng.random((4, 6)) < 0.2
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        state, stepped = first, []
        for t in range(6):
            state = cell.stepper(TENSORFLOW)(x[:, t], state * ~starts[:, t, None])
            stepped.append(state[:, :3])
        outputs = tf.stack(stepped, axis=1), cell.unroll(x, tf.constant(first), starts)
        losses = [tf.reduce_sum(output[:, -1] ** 2) for output in outputs]
    np.testing.assert_allclose(*outputs, atol=1e-5)
    for plain, ours in zip(*(tape.gradient(loss, [x, *variables]) for loss in losses), strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-4)

    kernel, bias, recurrent, recurrent_bias = (variable.numpy() for variable in variables)
    reference = (keras.layers.LSTMCell if kind == "lstm" else keras.layers.GRUCell)(3)
    reference.build((None, 2))
    if kind == "lstm":  # Keras orders the gates i, f, c, o; the forget gate's bias starts at 1
        order = np.arange(12).reshape(4, 3)[[1, 0, 3, 2]].ravel()
        reference.set_weights(
            [a[..., order] for a in (kernel, recurrent, bias + recurrent_bias + (np.arange(12) < 3))]
        )
    else:
        reference.set_weights([kernel, recurrent, np.stack([bias, recurrent_bias])])
    expected = reference(x[:, 0], np.split(first, cell.state_size // 3, axis=1))[0]
    np.testing.assert_allclose(cell.stepper(TENSORFLOW)(x[:, 0], first)[:, :3], expected, atol=1e-5)
