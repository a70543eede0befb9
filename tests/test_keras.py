"""`acktr.keras.KFAC`: its curvature against the loss's Hessian, and what users of `fit` expect."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses
from kfac_helpers import approximation, block_diagonal, estimated, flat

from acktr.errors import InputError, RunWarning, TrainingError
from acktr.keras import KFAC
from acktr.keras.losses import predict, run_model

pytestmark = pytest.mark.usefixtures("elsewhere")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(256, 3)).astype("float32")
Y = np.sin(X[:, :1]) + X[:, 1:2] * X[:, 2:]
QUIET = {"batch_size": 32, "verbose": 0, "shuffle": False}


def network(*hidden, outputs=1, activation=None):
    keras.utils.set_random_seed(0)
    hidden = hidden or [layers.Dense(24, "tanh")]
    return keras.Sequential([keras.Input([3]), *hidden, layers.Dense(outputs, activation)])


def compiled(model, loss="mse", optimizer=(), **options):
    model.compile(optimizer=KFAC(model, **dict(optimizer)), loss=loss, **options)
    return model


CLASSES = RNG.integers(3, size=8)
ONE_HOT = np.eye(3, dtype="float32")[CLASSES]


@pytest.mark.parametrize(
    ("loss", "activation", "y"),
    [
        ("mse", None, X[8:16]),
        (losses.Huber(delta=50.0, reduction="sum"), None, X[8:16]),
        ("binary_crossentropy", "sigmoid", ONE_HOT),
        (losses.BinaryCrossentropy(from_logits=True), None, ONE_HOT),
        ("binary_crossentropy", lambda z: 1 / (1 + tf.exp(-z)), ONE_HOT),
        (losses.CategoricalCrossentropy(label_smoothing=0.1), "softmax", ONE_HOT),
        (losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0), None, CLASSES),
    ],
)
def test_the_curvature_of_a_linear_model_is_the_hessian_of_its_weighted_loss(loss, activation, y):
    model = keras.Sequential([keras.Input([3]), layers.Dense(3, activation)])
    model.compile(loss=loss)
    batch, variables = tuple(map(tf.constant, (X[:8], y, np.arange(8, dtype="float32")))), model.weights

    def loss_fn(*batch):
        total, heads = run_model(model, batch)
        return total, [predict(head, None).distribution for head in heads]

    with tf.GradientTape(persistent=True) as outer:
        with tf.GradientTape() as inner:
            total = model.compute_loss(batch[0], batch[1], model(batch[0]), batch[2])
        entries = tf.unstack(tf.concat([tf.reshape(g, [-1]) for g in inner.gradient(total, variables)], 0))
    hessian = np.array([flat(outer.gradient(entry, variables)) for entry in entries])
    optimizer = estimated(loss_fn, variables, batch, default_blocks={"dense": "full"})
    np.testing.assert_allclose(approximation(optimizer, variables), hessian, atol=2e-4, rtol=1e-4)


def test_several_outputs_have_their_loss_weights_and_masks_in_the_curvature():
    inputs = keras.Input([4, 3])
    steps = layers.Masking()(inputs)
    model = keras.Model(inputs, {name: layers.Dense(1, use_bias=False, name=name)(steps) for name in "ab"})
    compiled(model, {"a": "mse", "b": "huber"}, loss_weights={"a": 3.0, "b": 0.5})
    x = X[:32].reshape(8, 4, 3) * (np.arange(4) < 3)[:, None]
    y = {"a": x[..., :1] / 9, "b": x[..., 1:2] / 9}
    model.set_weights([w / 99 for w in model.get_weights()])  # within Huber's parabola

    def loss_fn(*batch):
        total, heads = run_model(model, batch)
        return total, [predict(head, None).distribution for head in heads]

    rows = x[:, :3].reshape(-1, 3)
    expected = np.kron(np.diag([2 * 3.0, 0.5]), rows.T @ rows / len(rows))
    history = model.fit(x, y, epochs=30, **QUIET).history
    assert all(history[name][-1] < history[name][0] / 10 for name in ("a_loss", "b_loss"))
    curvature = approximation(estimated(loss_fn, model.weights, (x, y)), model.weights)
    np.testing.assert_allclose(curvature, block_diagonal(expected, [3, 3]), atol=1e-4)


def test_a_regression_is_learned_alike_in_any_units():
    errors = []
    for scale, offset in [(1, 0), (1e4, -3e5), (1e-4, 0)]:
        model = compiled(network(), metrics=["mae"])
        history = model.fit(X, scale * Y + offset, epochs=20, validation_split=0.25, **QUIET).history
        errors.append(history["val_mae"][-1] / scale)
    assert errors[0] < 0.25 * np.abs(Y).mean()
    assert errors[1:] == pytest.approx([errors[0]] * 2, rel=0.05)


def test_large_targets_are_learned_from_single_examples():
    model, y = compiled(network()), 1e4 + 100 * X[:, :1]
    model.fit(X, y, batch_size=1, epochs=2, verbose=0, shuffle=False)
    assert model.evaluate(X, y, verbose=0) < 0.05 * y.var()


def test_a_trained_model_is_not_rescaled():
    model = keras.Sequential([keras.Input([3]), layers.Dense(1)])
    model.set_weights(weights := [np.array([[5.0], [0], [0]]), np.array([7.0])])
    compiled(model, optimizer={"learning_rate": 0}).train_on_batch(X, 5 * X[:, :1] + 7 + Y)
    np.testing.assert_array_equal(flat(model.weights), flat(weights))


def test_a_saved_model_goes_on_as_if_it_had_not_stopped():
    model = network(layers.Dense(8), layers.BatchNormalization(), layers.ReLU())
    compiled(model, optimizer={"averaging": 0.2, "momentum": 0.5})
    saving = keras.callbacks.ModelCheckpoint("{epoch}.keras")
    model.fit(X, Y, epochs=4, callbacks=[saving], **QUIET)
    keras.saving.load_model("2.keras").save("again.keras")  # before it has seen a batch
    loaded = keras.saving.load_model("again.keras")
    loaded.save_weights("2.weights.h5")
    loaded.fit(X, Y, epochs=2, **QUIET)
    np.testing.assert_array_equal(flat(loaded.weights), flat(model.weights))
    model.load_weights("2.weights.h5")
    model.fit(X, Y, epochs=2, **QUIET)
    np.testing.assert_array_equal(flat(loaded.weights), flat(model.weights))


def test_a_stored_model_file_opens_whole():
    path = Path(__file__).parent / "data/keras/model.keras"
    model = keras.saving.load_model(path)
    stored = dict(model.optimizer._holder.arrays())
    model.optimizer.learning_rate = 0.0
    model.train_on_batch(X, Y)
    now = model.optimizer._holder.arrays()
    assert now.keys() == stored.keys() and now["descent/iterations"] == 14
    np.testing.assert_equal(*({k: v for k, v in each.items() if "fisher" in k} for each in (now, stored)))


def test_callbacks_reach_the_rate_and_the_weights():
    model = compiled(network())
    plateau = keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=99)
    stopping = keras.callbacks.EarlyStopping(patience=3, mode="max", restore_best_weights=True)
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(50)
    history = model.fit(
        data, epochs=9, validation_data=data, callbacks=[plateau, stopping], verbose=0, shuffle=False
    )
    assert history.history["learning_rate"] == pytest.approx([0.012, 0.012, 0.006, 0.003])
    assert model.evaluate(data, verbose=0) == pytest.approx(history.history["val_loss"][0])


@pytest.mark.parametrize("max_kl", [1e-6, 1e3])
def test_a_step_is_in_proportion_to_the_rate_whichever_limit_binds(max_kl):
    steps = []
    for rate in (0.01, keras.optimizers.schedules.ExponentialDecay(0.0025, 9, 0.5)):
        model = network(outputs=2, activation="softmax")
        before = flat(model.weights)
        compiled(model, "sparse_categorical_crossentropy", {"learning_rate": rate, "max_kl": max_kl})
        model.train_on_batch(X, Y > 0)
        steps.append(flat(model.weights) - before)
    assert np.abs(steps[1]).max() > 1e-6
    np.testing.assert_allclose(steps[0], 4 * steps[1], atol=5e-7, rtol=1e-3)


def test_class_weights_and_a_regulariser_move_the_optimum():
    model = keras.Sequential(
        [keras.Input([1]), layers.Dense(1, "sigmoid", kernel_regularizer=keras.regularizers.L2(1))]
    )
    y = np.arange(256) % 2
    compiled(model, "binary_crossentropy").fit(
        y[:, None] - 0.5, y, class_weight={0: 1, 1: 3}, epochs=40, **QUIET
    )
    assert float(model(np.zeros((1, 1)))[0, 0]) == pytest.approx(0.75, abs=0.01)
    assert float(model.weights[0][0, 0]) == pytest.approx(
        0.375 / (2 + 0.094), rel=0.1
    )  # one Newton step from 0


def test_constraints_frozen_layers_dropout_and_batch_normalisation():
    frozen, held = (
        layers.Dense(8, trainable=False),
        layers.Dense(8, kernel_constraint=keras.constraints.UnitNorm()),
    )
    normal = layers.BatchNormalization(momentum=0.5)
    model = compiled(network(normal, frozen, held, layers.ReLU(), layers.Dropout(0.1)))
    before = flat(frozen.weights)
    model.train_on_batch(X + 4, Y)
    np.testing.assert_allclose(normal.moving_mean, (X + 4).mean(0) / 2, rtol=1e-5)  # one update, not three
    losses = model.fit(X, Y, epochs=8, **QUIET).history["loss"]
    assert losses[-1] < losses[0] * 0.7
    np.testing.assert_array_equal(flat(frozen.weights), before)
    np.testing.assert_allclose(np.linalg.norm(held.kernel, axis=0), 1, rtol=1e-5)

    frozen.trainable = True
    compiled(model).train_on_batch(X, Y)
    assert np.all(flat(frozen.weights) != before)
    model.compile(optimizer="sgd", loss="mse")
    assert np.isfinite(model.train_on_batch(X, Y))


def test_xla_eager_steps_grouped_steps_and_an_own_train_step_change_nothing():
    class Own(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=data[1], y_pred=self(data[0], training=True))
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"loss": loss}

    models = [compiled(network(), **each) for each in ({}, {"jit_compile": True}, {"run_eagerly": True})]
    models += [compiled(network(), steps_per_execution=3), compiled(Own(network().layers))]
    for model in models:
        model.fit(X, Y, epochs=2, **QUIET)
        assert model.optimizer.iterations == 16
        np.testing.assert_allclose(flat(model.weights), flat(models[0].weights), atol=1e-3)


def test_a_model_that_is_built_by_its_first_batch_learns_under_loss_scaling():
    class Late(keras.Model):
        def __init__(self):
            super().__init__(dtype="mixed_float16")
            self.hidden, self.last = layers.Dense(24, "tanh", dtype="mixed_float16"), layers.Dense(1)

        def call(self, x):
            return self.last(self.hidden(x))

    keras.utils.set_random_seed(0)
    model = compiled(Late())
    assert model.fit(X, Y, epochs=20, **QUIET).history["loss"][-1] < 0.2 * Y.var()
    assert "kronecker" in model.optimizer.inner_optimizer.describe()


def test_an_unknown_loss_is_named_by_the_user():
    def pinball(y, f):
        return tf.reduce_mean(tf.maximum(0.9 * (y - f), 0.1 * (f - y)), axis=-1)

    with pytest.raises(InputError, match=r'distribution={"pinball": .*"gaussian" for real'):
        compiled(network(), pinball).fit(X, Y, **QUIET)
    model, noise = compiled(network(), pinball, {"distribution": {"pinball": "gaussian"}}), X[::-1, :1]
    model.fit(X, noise, epochs=20, **QUIET)
    assert np.mean(noise < model(X)) == pytest.approx(0.9, abs=0.05)


def test_a_bad_batch_is_skipped_and_bad_data_stops_the_fit():
    model, y = compiled(network(layers.Dense(4), layers.BatchNormalization())), Y.copy()
    y[0] = y[100] = np.nan
    with pytest.warns(RunWarning, match="NaN or infinite targets"):
        model.fit(X, y, epochs=3, **QUIET)
    assert model.evaluate(X, Y, verbose=0) < np.mean(Y**2) * 1.1
    with pytest.warns(RunWarning), pytest.raises(TrainingError, match="10 steps in a row"):
        model.fit(X, y * np.nan, epochs=2, **QUIET)
    assert np.isfinite(flat(model.weights)).all()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda model: KFAC(0.01), "needs the Keras model first"),
        (lambda model: KFAC(model, dampng=1), "no argument dampng.*damping"),
        (lambda model: KFAC(model, distribution="normal"), "Choose from: gaussian"),
        (lambda model: KFAC(model, clipnorm=1), "clipnorm would only stall"),
        (lambda model: KFAC(model, averaging=-1), "averaging must be"),
        (lambda model: KFAC(model).apply(model.weights, model.weights), "only within fit"),
        (
            lambda model: (model.compile(KFAC(network()), "mse"), model.fit(X, Y, **QUIET)),
            "that it was given",
        ),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(InputError, match=message):
        misuse(network())
