"""The step itself, and the ways in which users' code drives it."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from kfac_helpers import classifier, estimated, flat, gradients, variable

from acktr import KfacOptimizer
from acktr.curvature import FactoredBlock
from acktr.distributions import Categorical, Gaussian
from acktr.kfac_utils import Moment, MovingAverage


def weights_after(drive, steps=3, problem=classifier, **options):
    loss_fn, variables, batch = problem()
    optimizer = KfacOptimizer(loss_fn, variables, **options)
    step = drive(optimizer, loss_fn, variables)
    for _ in range(steps):
        step(*batch)
    return flat(variables)


def by_step(optimizer, *_):
    return optimizer.step


def by_parts(optimizer, loss_fn, variables):
    def step(*batch):
        optimizer.update_statistics(*batch)
        optimizer.apply_gradients(zip(gradients(loss_fn, variables, batch), variables, strict=True))

    return step


def by_seams(optimizer, loss_fn, variables):
    def step(*batch):
        halves = [
            optimizer.compute_statistics(*(rows[part] for rows in batch))
            for part in (slice(5), slice(5, None))
        ]
        optimizer.apply_statistics(tf.nest.map_structure(tf.add, *halves))
        before = flat(variables)
        proposal = optimizer.propose_step(zip(gradients(loss_fn, variables, batch), variables, strict=True))
        np.testing.assert_array_equal(flat(variables), before)
        optimizer.apply_step(proposal, batch)

    return step


def in_a_loop(optimizer, *_):
    @tf.function
    def step(*batch):
        for _ in tf.range(1):
            optimizer.step(*batch)

    return step


def with_functions_run_eagerly(optimizer, *_):
    def step(*batch):
        tf.config.run_functions_eagerly(True)
        try:
            optimizer.step(*batch)
        finally:
            tf.config.run_functions_eagerly(False)

    return step


EVERYTHING = {"estimation_mode": "exact", "measure_kl": True, "decomposition_lag": 1}


@pytest.fixture(scope="module")
def stepped():
    return weights_after(by_step, **EVERYTHING)


@pytest.mark.parametrize(
    "drive", [by_parts, by_seams, in_a_loop, with_functions_run_eagerly, lambda *a: tf.function(by_parts(*a))]
)
def test_every_way_to_drive_it_gives_the_same_steps(drive, stepped):
    np.testing.assert_allclose(weights_after(drive, **EVERYTHING), stepped, atol=1e-10)


def test_xla_gives_the_same_steps(stepped):
    np.testing.assert_allclose(weights_after(by_step, jit_compile=True, **EVERYTHING), stepped, atol=1e-10)


def test_cold_start_clip_and_momentum_follow_the_formulas():
    loss_fn, variables, batch = classifier()
    optimizer = KfacOptimizer(
        loss_fn, variables, 0.3, 1e-3, momentum=0.8, cold_steps=2, cold_learning_rate=0.05, cold_max_norm=0.1
    )
    m = 0
    for step in range(5):
        before, gradient = flat(variables), gradients(loss_fn, variables, batch)
        info = optimizer.step(*batch)
        if step < 2:
            m, rate = 0.8 * m + 0.1 * flat(gradient) / np.linalg.norm(flat(gradient)), 0.05
        else:
            direction = flat(optimizer.multiply(gradient))
            vFv = 0.3**2 * direction @ flat(gradient)
            m, rate = 0.8 * m * (step > 2) + 0.2 * np.sqrt(2e-3 / vFv) * direction, 0.3
            np.testing.assert_allclose([info.vFv, info.kl, info.scale], [vFv, 1e-3, np.sqrt(2e-3 / vFv)])
        np.testing.assert_allclose(flat(variables), before - rate * m, atol=1e-12)


def test_the_measured_trust_region_holds_the_real_kl():
    loss_fn, variables, batch = classifier(examples=200)
    optimizer = KfacOptimizer(loss_fn, variables, 100.0, 0.02, damping=1e-6, momentum=0, measure_kl=True)
    for _ in range(10):
        [before] = loss_fn(*batch)[1]
        info = optimizer.step(*batch)
        real = np.mean(before.kl(loss_fn(*batch)[1][0]))
        assert float(info.kl) == pytest.approx(real)
        assert 0.005 < real <= 0.022

    optimizer.learning_rate = 1e-3  # a step that is not clipped is not lengthened either
    assert optimizer.step(*batch).scale == 1


def test_schedules_and_assignment():
    loss_fn, variables, batch = classifier()
    rate, bound = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5), tf.Variable(1e-4)
    optimizer = KfacOptimizer(loss_fn, variables, rate, bound, lambda step: 0.1 / (step + 1))
    assert float(optimizer.step(*batch).kl) == pytest.approx(1e-4)
    bound.assign(1e-5)
    assert float(optimizer.step(*batch).kl) == pytest.approx(1e-5)
    np.testing.assert_allclose([optimizer.learning_rate, optimizer.damping], [0.25, 0.1 / 3], rtol=1e-6)
    with pytest.raises(AttributeError, match="damping follows a schedule"):
        optimizer.damping = 1.0


@pytest.mark.filterwarnings("ignore::acktr.errors.RunWarning")
@pytest.mark.parametrize("measure_kl", [False, True])
def test_non_finite_batches_change_nothing(measure_kl):
    def with_bad_batches(optimizer, loss_fn, variables):
        def step(x, y):
            assert optimizer.step(x * np.nan, y).skipped
            assert not optimizer.step(x, y).skipped
            assert optimizer.apply_gradients([(variables[0] * np.inf, variables[0])], (x, y)).skipped
            assert optimizer.skipped_steps == 2 * optimizer.iterations

        return step

    got, want = (weights_after(drive, measure_kl=measure_kl) for drive in (with_bad_batches, by_step))
    np.testing.assert_array_equal(got, want)


def test_a_padded_batch_gives_the_unpadded_step():
    def padded(optimizer, *_):
        def step(x, y):
            weights = np.r_[np.zeros(3), np.ones(len(y))]
            optimizer.step(tf.concat([100 * x[:3], x], 0), np.r_[-1, -100, 0, y], weights)

        return step

    got, want = (weights_after(drive, **EVERYTHING) for drive in (padded, by_step))
    np.testing.assert_allclose(got, want, atol=1e-10)


@pytest.mark.parametrize("layout", ["batch-major", "time-major", "unrolled"])
def test_padded_time_steps_are_left_out_of_the_factors(layout):
    rng = np.random.default_rng(0)
    w, x, mask = (
        variable(rng, 3, 2),
        variable(rng, 3, 4, 3) + 0,
        tf.sequence_mask([4, 1, 2], dtype=tf.float64),
    )
    models = {
        "batch-major": lambda x: x @ w,
        "time-major": lambda x: tf.transpose(tf.transpose(x, [1, 0, 2]) @ w, [1, 0, 2]),
        "unrolled": lambda x: tf.stack([x[:, t] @ w for t in range(4)], axis=1),
    }
    [(a, g)] = KfacOptimizer(
        lambda x: (0.0, [Categorical(models[layout](x), weights=mask)]), [w]
    ).compute_statistics(x)
    rows = x.numpy()[mask.numpy() > 0]
    np.testing.assert_allclose(a.total, rows.T @ rows)
    assert a.count == g.count == 7


def test_each_head_gives_its_own_layers_their_weights():
    rng = np.random.default_rng(0)
    actor, critic, x = variable(rng, 3, 2), variable(rng, 3, 1), variable(rng, 4, 3) + 0

    def loss_fn(x):
        return 0.0, [Categorical(x @ actor), Gaussian(x @ critic, weights=[2, 0, 1, 0])]

    (for_actor, _), (for_critic, _) = KfacOptimizer(loss_fn, [actor, critic]).compute_statistics(x)
    rows = x.numpy()
    np.testing.assert_allclose(for_actor.total, rows.T @ rows)
    np.testing.assert_allclose(for_critic.total, rows[[0, 0, 2]].T @ rows[[0, 0, 2]])


def test_code_that_needs_a_known_batch_size_may_vary_it():
    w = tf.Variable(tf.ones([2, 1]))

    def loss_fn(x):
        value = Gaussian(tf.squeeze(tf.reshape(x, [x.shape[0], -1]) @ w))
        return -tf.reduce_mean(value.log_prob(tf.zeros(x.shape[0]))), [value]

    optimizer = KfacOptimizer(loss_fn, [w])
    losses = [float(optimizer.step(tf.ones([size, 2])).loss) for size in (6, 4, 1)]
    assert losses[0] > losses[1] > losses[2]


def test_a_kl_that_cannot_be_measured_is_refused():
    loss_fn, variables, (x, y) = classifier()
    with pytest.raises(ValueError, match="Turn off dropout"):
        KfacOptimizer(lambda x, y: loss_fn(tf.nn.dropout(x, 0.5), y), variables, measure_kl=True).step(x, y)
    optimizer = estimated(loss_fn, variables, (x, y), measure_kl=True)
    with pytest.raises(RuntimeError, match="pass batch="):  # the graph would keep this batch for ever
        tf.function(lambda: optimizer.apply_gradients(zip(variables, variables, strict=True)))()


def test_masked_logits_give_finite_steps():
    rng = np.random.default_rng(0)
    w, x = variable(rng, 3, 4), variable(rng, 8, 3) + 0

    def loss_fn(x):
        policy = Categorical(x @ w, mask=[True, False, True, False])
        return -tf.reduce_mean(policy.log_prob([0] * 8) + 0.01 * policy.entropy()), [policy]

    before = w.numpy()
    assert not KfacOptimizer(loss_fn, [w], measure_kl=True).step(x).skipped
    np.testing.assert_array_equal(np.abs(w - before).max(axis=0) > 1e-9, [True, False, True, False])


def test_an_actor_and_a_critic_under_one_optimizer_or_two():
    rng = np.random.default_rng(0)
    actor, critic, x = variable(rng, 3, 2), variable(rng, 3, 1), variable(rng, 8, 3) + 0

    def loss_fn(x):
        policy, value = Categorical(x @ actor), Gaussian(x @ critic)
        return -tf.reduce_mean(policy.log_prob([1] * 8) + value.log_prob(x[:, 0])), [policy, value]

    pair = gradients(loss_fn, [actor, critic], (x,))
    together = estimated(loss_fn, [actor, critic], (x,), damping=0.1).multiply(pair)
    apart = [
        estimated(loss_fn, [v], (x,), damping=0.1).multiply([g])[0]
        for v, g in zip([actor, critic], pair, strict=True)
    ]
    np.testing.assert_allclose(flat(together), flat(apart))


def test_batch_sizes_may_vary_and_a_keras_model_learns():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(8, "tanh"), keras.layers.Dense(2)])

    def loss_fn(x, y):
        prediction = Categorical(model(x))
        return -tf.reduce_mean(prediction.log_prob(y)), [prediction]

    optimizer, rng = KfacOptimizer(loss_fn, model.trainable_variables), np.random.default_rng(0)
    for _ in range(150):
        x = rng.normal(size=(rng.integers(1, 100), 2))
        optimizer.step(x, x[:, 0] * x[:, 1] > 0)
    x = rng.normal(size=(500, 2))
    assert np.mean(np.argmax(model(x), axis=1) == (x[:, 0] * x[:, 1] > 0)) > 0.9


def test_a_subsample_takes_fresh_examples_at_each_update():
    w, x = tf.Variable(tf.ones([6, 1])), tf.eye(6)
    optimizer, seen = KfacOptimizer(lambda x: (0.0, [Gaussian(x @ w)]), [w], subsample=2), 0
    for _ in range(20):
        statistics = [(a, g)] = optimizer.compute_statistics(x)
        assert a.count == g.count == np.trace(a.total) == 2
        optimizer.apply_statistics(statistics)
        seen += np.diag(a.total)
    assert seen.min() > 0


def test_precond_updates_take_none_subsets_and_any_order():
    loss_fn, variables, batch = classifier()
    optimizer = KfacOptimizer(loss_fn, variables, max_kl=None)
    gradient = gradients(loss_fn, variables, batch)
    with pytest.raises(RuntimeError, match="no curvature statistics yet"):
        optimizer.getKfacPrecondUpdates(gradient, variables)
    optimizer.build(*batch)
    with pytest.raises(RuntimeError, match="no curvature statistics yet"):
        optimizer.apply_gradients(zip(gradient, variables, strict=True))
    with pytest.raises(tf.errors.InvalidArgumentError, match="no curvature statistics yet"):
        tf.function(optimizer.multiply)(gradient)

    optimizer.update_statistics(*batch)
    whole = optimizer.getKfacPrecondUpdates(gradient, variables)
    backwards = tf.function(lambda g: optimizer.getKfacPrecondUpdates(g, variables[::-1]))(gradient[::-1])
    np.testing.assert_allclose(flat(backwards[::-1]), flat(whole))
    np.testing.assert_allclose(
        flat(optimizer.getKfacPrecondUpdates(gradient[2:], variables[2:])), flat(whole[2:])
    )
    kernel, bias = optimizer.getKfacPrecondUpdates([gradient[0], None], variables[:2])
    assert bias is None
    np.testing.assert_allclose(kernel, optimizer.multiply([gradient[0], 0 * gradient[1], None, None])[0])
    with pytest.raises(ValueError, match="stranger:0 is not among"):
        optimizer.getKfacPrecondUpdates([1.0], [tf.Variable(1.0, name="stranger")])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimation_mode": "fisher"}, "gradients, empirical, curvature_prop, exact"),
        ({"momentum": 1}, "momentum must be at least 0 and below 1"),
        ({"damping": -1}, "damping must be at least 0"),
        ({"max_kl": None, "measure_kl": True}, "needs a max_kl"),
        ({"blocks": {"w1": "kron"}}, "Unknown block 'kron'"),
        ({"blocks": {"W1": "full"}}, "Did you mean w1"),
        ({"default_blocks": {"linear": "full"}}, "Unknown kind of layer 'linear'"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        KfacOptimizer(*classifier()[:2], **options)


def test_a_loss_that_breaks_the_contract_is_refused():
    w = tf.Variable(tf.ones([2, 2]))
    with pytest.raises(TypeError, match=r"must return \(loss, \[distributions"):
        KfacOptimizer(lambda x: tf.reduce_mean(x @ w), [w]).step(tf.ones([3, 2]))
    with pytest.raises(ValueError, match="must be a scalar"):
        KfacOptimizer(lambda x: (x, [Gaussian(x @ w)]), [w]).step(tf.ones([3, 2]))
    with pytest.raises(ValueError, match="pass targets= to Gaussian"):
        KfacOptimizer(lambda x: (0.0, [Gaussian(x @ w)]), [w], estimation_mode="empirical").step(
            tf.ones([3, 2])
        )


STORED = {"decompose_every": 3, "decomposition_lag": 2, "estimation_mode": "exact"}


def test_a_checkpoint_restores_exactly_with_a_decomposition_pending(tmp_path):
    def fresh():
        loss_fn, variables, batch = classifier()
        optimizer = KfacOptimizer(loss_fn, variables, **STORED | {"estimation_mode": "gradients"})
        return optimizer, variables, batch, tf.train.Checkpoint(optimizer=optimizer, weights=variables)

    def continued(optimizer, variables, batch):
        for _ in range(6):
            optimizer.step(*batch)
        return flat(variables)

    *original, checkpoint = fresh()
    for _ in range(2):  # the second step submits a snapshot that is due at the fourth
        original[0].step(*original[2])
    path = checkpoint.save(tmp_path / "checkpoint")
    expected = continued(*original)

    *new, new_checkpoint = fresh()
    status = new_checkpoint.restore(path)
    np.testing.assert_array_equal(continued(*new), expected)
    status.assert_consumed()
    checkpoint.restore(path)  # into an optimizer whose worker has run ahead
    np.testing.assert_array_equal(continued(*original), expected)


def test_a_checkpoint_of_format_1_opens_whole():
    loss_fn, variables, batch = classifier()
    optimizer = KfacOptimizer(loss_fn, variables, **STORED)
    stored = Path(__file__).parent / "data/formats/1/optimizer"  # after two steps
    status = tf.train.Checkpoint(optimizer=optimizer, weights=variables).read(str(stored))
    for _ in range(4):
        optimizer.step(*batch)
    status.assert_consumed()
    np.testing.assert_allclose(flat(variables), weights_after(by_step, steps=6, **STORED), atol=1e-9)


def test_the_state_has_the_names_of_format_1():
    loss_fn, variables, batch = classifier()
    optimizer = KfacOptimizer(loss_fn, variables, **STORED)
    assert {name.partition("/")[0] for name in optimizer.state()} == {"descent"}
    optimizer.build(*batch)
    stored = tf.train.list_variables(str(Path(__file__).parent / "data/formats/1/optimizer"))
    expected = {
        name.replace("/_", "/").removeprefix("optimizer/").partition("/.ATTRIBUTES")[0]: shape
        for name, shape in stored
        if name.startswith("optimizer/")
    }
    assert {name: variable.shape for name, variable in optimizer.state().items()} == expected


def test_the_state_names_a_series_block_and_the_cold_rate_and_leaves_out_a_schedule():
    loss_fn, variables, batch = classifier()
    options = {"cold_steps": 1, "cold_learning_rate": 0.1, "damping": lambda step: 0.1, "momentum": 0}
    optimizer = KfacOptimizer(loss_fn, variables[:1], blocks={"w1": "series_long"}, **options)
    optimizer.build(*batch)
    averages = ["steps", *(f"sides/{side}/{lag}_step" for side in (0, 1) for lag in ("same", "next"))]
    assert set(optimizer.state()) == {
        *(f"descent/{name}" for name in ("iterations", "skipped_steps")),
        *(f"descent/{name}/variable" for name in ("learning_rate", "cold_learning_rate", "max_kl")),
        *(f"fisher/blocks/0/{average}/{part}" for average in averages for part in ("total", "weight")),
        *(f"fisher/blocks/0/sides/{side}/results/{index}" for side in (0, 1) for index in range(5)),
        *(f"fisher/{name}" for name in ("updates", "last_update_finite")),
        *(f"fisher/queues/0/{name}" for name in ("next_snapshot", "due")),
    }


def test_a_users_block_is_saved_through_its_attributes(tmp_path):
    class Counting(FactoredBlock):
        def __init__(self, layer, options):
            super().__init__(layer, options)
            self.factors = [self.factor(layer.size, diagonal=True)]
            self.only_factor = self.factors[0]
            self._extras = {"variables": [MovingAverage([], options.dtype)]}
            self.state, self.helper = tf.Variable(0), tf.Module()
            self.helper.calls = tf.Variable(0)

        def statistics(self, activity):
            return [Moment(tf.ones(self.layer.size, self.options.dtype), activity.examples)]

    def fresh():
        loss_fn, variables, batch = classifier()
        optimizer = KfacOptimizer(loss_fn, variables[:1], blocks={"w1": Counting})
        optimizer.build(*batch)
        prefix = "fisher/blocks/0/"
        return optimizer, {k.removeprefix(prefix): v for k, v in optimizer.state().items() if prefix in k}

    (old, saved), (new, restored) = fresh(), fresh()
    averages = ["factors/0/average", "extras/variables/0"]
    assert set(saved) == {
        "state",
        "helper/calls",
        *(f"{a}/{b}" for a in averages for b in ("total", "weight")),
    }
    for kept in saved.values():
        kept.assign(tf.ones_like(kept))
    tf.train.Checkpoint(new).read(tf.train.Checkpoint(old).write(tmp_path / "checkpoint")).assert_consumed()
    np.testing.assert_array_equal(flat(restored.values()), 1)
