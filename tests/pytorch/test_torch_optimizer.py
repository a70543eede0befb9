"""The step, and what PyTorch's users expect of an optimizer."""

import copy
import gc
import io
import math
import weakref

import pytest
import torch
from subprocesses import run_python
from test_arrays import OPERATIONS
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence
from torch.testing import assert_close
from torch_helpers import Net, approximation, batch, blocks_of, classify, flat, mlp, weights

from acktr.curvature.factors import Factor
from acktr.errors import RunWarning, TrainingError
from acktr.torch import KFAC
from acktr.torch.arrays import TorchArrays

PLAIN = {"max_kl": None, "momentum": 0, "estimation_mode": "exact"}


def trained(steps=5, model=None, **options):
    model = model or mlp()
    optimizer = KFAC(model, **options)
    for step in range(steps):
        classify(optimizer, model, *batch(step))
    return model, optimizer


def first_step(make):
    """How far each parameter moves, under the optimizer that `make` gives for the model."""
    model = mlp()
    before = copy.deepcopy(model)
    classify(make(model), model, *batch())
    return [(p - q).detach() for p, q in zip(model.parameters(), before.parameters(), strict=True)]


def test_tensorflow_is_never_loaded():
    script = """
        import sys
        sys.path.append(sys.path[1] + "/pytorch")
        from torch_helpers import KFAC, batch, classify, mlp

        model = mlp()
        optimizer = KFAC(model, decomposition_lag=1)
        losses = [classify(optimizer, model, *batch()) for _ in range(5)]
        optimizer.load_state_dict(optimizer.state_dict())
        print(losses[-1] < losses[0], sorted({"tensorflow", "keras", "gymnasium"} & sys.modules.keys()))
    """
    assert run_python(script).strip() == "True []"


def test_a_program_may_end_during_a_decomposition():
    script = """
        import sys, threading
        sys.path.append(sys.path[1] + "/pytorch")
        import torch
        from torch_helpers import KFAC, batch, classify, mlp
        from acktr.curvature.factors import Factor

        compute, is_busy = Factor.compute, threading.Event()

        def slowly(factor, *snapshot):
            if threading.current_thread() is not threading.main_thread():
                is_busy.set()
                for _ in range(2000):
                    torch.linalg.eigh(torch.eye(30))
            return compute(factor, *snapshot)

        Factor.compute = slowly
        model = mlp()
        optimizer = KFAC(model, decomposition_lag=1)
        while not is_busy.wait(0.02):
            classify(optimizer, model, *batch())
        print("ended")
    """
    assert run_python(script).strip() == "ended"


def test_the_namespace_has_every_operation():
    assert not [name for name in OPERATIONS if not hasattr(TorchArrays(), name)]


@pytest.mark.usefixtures("double")
def test_a_full_step_solves_least_squares():
    model, x, y = nn.Linear(3, 2), torch.randn(20, 3), torch.randn(20, 2)
    optimizer = KFAC(model, lr=1, damping=0, **PLAIN)
    prediction = Normal(model(x), 1)
    optimizer.update_statistics(prediction)
    (-prediction.log_prob(y).mean()).backward()
    optimizer.step()
    solution = torch.linalg.lstsq(torch.cat([x, torch.ones(20, 1)], 1), y).solution
    assert_close(torch.cat([model.weight.t(), model.bias[None]]), solution)


@pytest.mark.usefixtures("double")
def test_a_step_is_clipped_to_the_predicted_kl():
    model = mlp()
    before, optimizer = weights(model), KFAC(model, lr=1, max_kl=1e-4, momentum=0)
    classify(optimizer, model, *batch())
    step = weights(model) - before
    assert optimizer.last_step.scale < 1
    assert float(step @ approximation(optimizer, model) @ step / 2) == pytest.approx(1e-4)


def test_the_measured_kl_holds_the_bound_with_dropout_and_batch_norm():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Tanh(), nn.Linear(8, 3))
    optimizer, (x, y) = KFAC(model, lr=10, max_kl=0.01, momentum=0, measure_kl=True), batch(examples=64)
    for step in range(1, 4):
        before = copy.deepcopy(model)
        classify(optimizer, model, x, y, lambda: Categorical(logits=model(x)))
        assert model[1].num_batches_tracked == step
        predictions = []
        for each in (before, copy.deepcopy(model)):
            with torch.random.fork_rng():
                predictions.append(Categorical(logits=each(x)))
        kl = kl_divergence(*predictions).mean().item()
        assert kl == pytest.approx(float(optimizer.last_step.kl), rel=1e-3)
        assert 0.008 < kl <= 0.011


@pytest.mark.parametrize(("curvature", "change"), [(1, 0.95**5), (100, 0.95**-5)])
def test_the_damping_follows_how_well_the_quadratic_model_holds(curvature, change):
    """The loss is `curvature` times as curved as the distribution says."""
    model, x, y = nn.Linear(3, 1), torch.randn(50, 3), torch.randn(50, 1)
    optimizer = KFAC(model, lr=0.05, damping=0.01, adapt_damping=True, **PLAIN)

    def loss():
        return curvature * (model(x) - y).square().mean() / 2

    for step in range(5):
        assert optimizer.param_groups[0]["damping"] == 0.01, step
        optimizer.zero_grad()
        optimizer.update_statistics(Normal(model(x), 1))
        loss().backward()
        optimizer.step(loss)
    assert optimizer.param_groups[0]["damping"] == pytest.approx(0.01 * change)


def test_the_usual_closure_gives_the_same_steps():
    model = mlp()
    optimizer = KFAC(model)

    def closure():
        optimizer.zero_grad()
        prediction = Categorical(logits=model(x))
        optimizer.update_statistics(prediction)
        (loss := -prediction.log_prob(y).mean()).backward()
        return loss

    for step in range(5):
        x, y = batch(step)
        assert optimizer.step(closure) > 0
    assert torch.equal(weights(model), weights(trained()[0]))


def test_the_speed_of_the_background_thread_changes_nothing(monkeypatch):
    options, compute = {"decompose_every": 2, "decomposition_lag": 2}, Factor.compute
    quick = weights(trained(8, **options)[0])

    def slowly(factor, *snapshot):
        sum(range(200_000))
        return compute(factor, *snapshot)

    monkeypatch.setattr(Factor, "compute", slowly)
    assert torch.equal(weights(trained(8, **options)[0]), quick)
    assert not torch.equal(weights(trained(8)[0]), quick)


def test_a_decomposition_that_fails_is_tried_in_double_precision(monkeypatch):
    usual, eigh = weights(trained()[0]), torch.linalg.eigh

    def only_in_double(matrix):
        if matrix.dtype != torch.float64:
            raise torch.linalg.LinAlgError("The algorithm failed to converge.")
        return eigh(matrix)

    monkeypatch.setattr(torch.linalg, "eigh", only_in_double)
    torch.testing.assert_close(weights(trained()[0]), usual, rtol=1e-3, atol=1e-4)


def test_autograd_notices_that_a_step_has_changed_the_weights():
    model, optimizer = trained()[:2]
    x, y = batch()
    stale = model(x).sum()
    torch.nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_the_users_random_stream_and_gradients_are_left_alone():
    model, (x, _) = mlp(), batch()
    optimizer, state = KFAC(model), torch.get_rng_state()
    optimizer.update_statistics(Categorical(logits=model(x)))
    assert torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not torch.equal(weights(trained(seed=1)[0]), weights(trained(seed=2)[0]))


@pytest.mark.filterwarnings("ignore:K-FAC dropped")
@pytest.mark.parametrize("cause", ["statistics", "gradient"])
def test_a_step_that_is_not_finite_is_skipped(cause):
    model, optimizer = trained(max_skips=3)
    before, (x, y) = weights(model), batch()

    def spoilt_step():
        optimizer.zero_grad()
        prediction = Categorical(
            logits=model(x * math.nan if cause == "statistics" else x), validate_args=False
        )
        optimizer.update_statistics(prediction)
        (prediction.log_prob(y).mean() * math.nan).backward()
        optimizer.step()

    for _ in range(2):
        with pytest.warns(RunWarning, match=f"skipped a step, because the (curvature )?{cause}"):
            spoilt_step()
        assert optimizer.last_step.skipped
        assert torch.equal(weights(model), before)
    with pytest.raises(TrainingError, match="3 steps in a row"):
        spoilt_step()
    classify(optimizer, model, x, y)
    assert weights(model).isfinite().all()
    assert not torch.equal(weights(model), before)


def test_each_group_has_its_own_rate():
    def with_groups(model):
        groups = [{"params": model[0].parameters(), "lr": 0.02}, {"params": model[2].parameters()}]
        return KFAC(model, lr=0.1, params=groups, **PLAIN)

    whole = first_step(lambda model: KFAC(model, lr=0.1, **PLAIN))
    assert_close(first_step(with_groups), [whole[0] / 5, whole[1] / 5, *whole[2:]])


def test_weight_decay_is_the_gradient_of_a_penalty():
    model, (x, y) = mlp(), batch()
    before, optimizer = copy.deepcopy(model), KFAC(model, lr=1, weight_decay=0.3, **PLAIN)
    classify(optimizer, model, x, y)
    penalised = [
        p.grad + 0.3 * old.detach() for p, old in zip(model.parameters(), before.parameters(), strict=True)
    ]
    assert_close(weights(before) - weights(model), flat(optimizer.multiply(penalised)))


def test_a_new_damping_holds_at_once():
    model, optimizer = trained(1, factored_damping=False, damping=0.1)
    before = approximation(optimizer, model)
    optimizer.param_groups[0]["damping"] = 1.1
    assert_close(approximation(optimizer, model), before + torch.eye(len(before)))


def test_a_scheduler_sets_the_rate():
    def scheduled(model):
        optimizer = KFAC(model, lr=0.5, **PLAIN)
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.2)
        return optimizer

    assert_close(first_step(scheduled), first_step(lambda model: KFAC(model, lr=0.1, **PLAIN)))


def test_a_scheduler_may_cycle_the_rate_and_the_momentum():
    model = mlp()
    optimizer = KFAC(model, max_kl=0.1)
    scheduler, losses = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=20), []
    for _ in range(20):
        losses.append(classify(optimizer, model, *batch()))
        scheduler.step()
    assert losses[-1] < losses[0] / 2


def test_a_frozen_parameter_stays_and_can_be_thawed():
    model = mlp()
    model[0].requires_grad_(False)
    frozen, (_, optimizer) = weights(model[0]), trained(model=model)
    assert torch.equal(weights(model[0]), frozen)
    assert list(blocks_of(optimizer)) == ["2.weight + 2.bias"]

    model[0].requires_grad_(True)
    model[2].requires_grad_(False)
    head = weights(model[2])
    classify(optimizer, model, *batch())
    assert not torch.equal(weights(model[0]), frozen)
    assert torch.equal(weights(model[2]), head)


def test_two_optimizers_share_a_model_and_a_group_can_be_added():
    model, (x, y) = mlp(), batch()
    start, halves = weights(model), [KFAC(model, params=model[i].parameters(), **PLAIN) for i in (0, 2)]
    prediction = Categorical(logits=model(x))
    for optimizer in halves:
        optimizer.update_statistics(prediction)
    (-prediction.log_prob(y).mean()).backward()
    for optimizer in halves:
        optimizer.step()

    def grown(model):
        optimizer = KFAC(model, params=model[0].parameters(), **PLAIN)
        optimizer.add_param_group({"params": model[2].parameters()})
        return optimizer

    assert_close(weights(model) - start, flat(first_step(grown)))


def test_accumulated_parts_give_the_step_of_the_whole_batch():
    model, (x, y) = mlp(), batch()
    start, optimizer = weights(model), KFAC(model, estimation_mode="exact")
    for part in (slice(0, 4), slice(4, 12)):
        prediction = Categorical(logits=model(x[part]))
        optimizer.update_statistics(prediction)
        (-prediction.log_prob(y[part]).sum() / 12).backward()
    optimizer.step()
    assert_close(weights(model) - start, flat(first_step(lambda model: KFAC(model, estimation_mode="exact"))))


def test_the_statistics_need_no_update_at_every_step():
    model, optimizer = trained(1, **PLAIN)
    before, (x, y) = weights(model), batch(1)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    assert_close(
        before - weights(model), 0.25 * flat(optimizer.multiply([p.grad for p in model.parameters()]))
    )


def test_a_sparse_gradient_gives_the_step_of_a_dense_one():
    def run(sparse):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 4, sparse=sparse), nn.Linear(4, 3))
        optimizer = KFAC(model, momentum=0)
        for _ in range(3):
            classify(optimizer, model, torch.randint(6, [12]), torch.randint(3, [12]))
        return weights(model)

    assert_close(run(sparse=True), run(sparse=False))


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("stop", [0, 1, 4, 5])
def test_a_stored_state_resumes_exactly(stop):
    """At some of these steps a decomposition is under way."""
    options = {"decompose_every": 2, "decomposition_lag": 1}
    model, optimizer = trained(stop, **options)
    optimizer.param_groups[0]["max_kl"] = 0.01
    stored = through_a_file({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    twin = mlp(seed=1)
    resumed = KFAC(twin, **options)
    twin.load_state_dict(stored["model"])
    resumed.load_state_dict(stored["optimizer"])
    for step in range(stop, 9):
        classify(optimizer, model, *batch(step))
        classify(resumed, twin, *batch(step))
    assert torch.equal(weights(twin), weights(model))


def test_a_deep_copy_goes_on_like_the_original():
    model, optimizer = trained()
    twin, copied = copy.deepcopy((model, optimizer))
    classify(optimizer, model, *batch())
    classify(copied, twin, *batch())
    assert torch.equal(weights(twin), weights(model))


def test_nothing_is_kept_alive():
    model, (x, y) = mlp(), batch()
    optimizer, hidden = KFAC(model), []
    watch = model[1].register_forward_hook(
        lambda _, inputs, output: hidden.append(weakref.ref(output.untyped_storage()))
    )
    gc.disable()
    try:
        model(x)  # a pass that is dropped
        classify(optimizer, model, x, y)
        assert [reference() for reference in hidden] == [None, None]
    finally:
        gc.enable()
    watch.remove()
    del optimizer
    gc.collect()
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("measure_kl", [False, True])
def test_autocast_gives_nearly_the_same_step(measure_kl):
    def step(is_on):
        model, (x, y) = mlp(), batch(examples=200)
        start = weights(model)
        optimizer = KFAC(model, 1, 0.01, momentum=0, estimation_mode="exact", measure_kl=measure_kl)
        with torch.autocast("cpu", enabled=is_on):
            classify(
                optimizer, model, x, y, (lambda: Categorical(logits=model(x).float())) if measure_kl else None
            )
        assert optimizer.last_step.vFv.dtype == torch.float32
        return weights(model) - start

    assert 0 < (step(True) - step(False)).norm() < 0.1 * step(False).norm()


def test_a_gradient_scaler_changes_nothing():
    def scaled_step(model):
        optimizer, scaler, (x, y) = KFAC(model), torch.amp.GradScaler("cpu"), batch()
        prediction = Categorical(logits=model(x))
        optimizer.update_statistics(prediction)
        scaler.scale(-prediction.log_prob(y).mean()).backward()
        scaler.step(optimizer)
        return weights(model)

    assert_close(scaled_step(mlp()), weights(trained(1)[0]))


def test_the_curvature_follows_the_model_to_another_precision():
    model, optimizer = trained()
    before = approximation(optimizer, model)
    model.double()
    assert_close(approximation(optimizer, model), before.double(), rtol=1e-4, atol=1e-6)
    x, y = batch()
    classify(optimizer, model, x.double(), y)
    assert optimizer.last_step.vFv.dtype == torch.float64


def test_every_tensor_is_made_on_the_models_device():
    """With another default device, a tensor that is made without one cannot meet the model's."""
    model = Net(
        lambda n, ids: n.head(n.norm(n.attention(*[n.lstm(n.conv(n.table(ids)))[0]] * 3)[0][:, 0])),
        table=nn.Embedding(5, 4),
        conv=nn.Conv1d(3, 3, 1),
        lstm=nn.LSTM(4, 4, batch_first=True),
        attention=nn.MultiheadAttention(4, 2, batch_first=True),
        norm=nn.LayerNorm(4),
        head=nn.Linear(4, 3),
    )
    ids, y, start = torch.randint(5, [8, 3]), torch.randint(3, [8]), weights(model)
    for mode in ("gradients", "exact", "curvature_prop"):
        with torch.device("meta"):
            optimizer = KFAC(model, estimation_mode=mode, measure_kl=True, subsample=4, decomposition_lag=1)
            for _ in range(3):
                classify(optimizer, model, ids, y, lambda: Categorical(logits=model(ids)))
        assert {t.device.type for t in optimizer.state_dict()["curvature"]["tensors"].values()} == {"cpu"}
    assert not torch.equal(weights(model), start)


def test_the_curvatures_products_keep_their_precision(monkeypatch):
    """The switch that allows TF32 on a GPU has this twin on a CPU."""
    switch, matmul, seen = torch.backends.mkldnn.matmul, TorchArrays.matmul, set()

    def watched(*args, **kwargs):
        seen.add(switch.fp32_precision)
        return matmul(*args, **kwargs)

    monkeypatch.setattr(TorchArrays, "matmul", watched)
    switch.fp32_precision = "bf16"
    try:
        trained(2, check=False)
        assert (seen, switch.fp32_precision) == ({"ieee"}, "bf16")
    finally:
        switch.fp32_precision = "none"


def test_a_compiled_model_takes_the_same_steps():
    compiled = torch.compile(mlp(), backend="aot_eager")
    assert_close(weights(trained(model=compiled)[0]), weights(trained()[0]))


def test_gradient_checkpointing_takes_the_same_steps():
    model = Net(lambda n, x: torch.utils.checkpoint.checkpoint(n.inner, x, use_reentrant=False), inner=mlp())
    assert_close(weights(trained(model=model)[0]), weights(trained()[0]))
