"""A mistake gets an error that names it."""

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch_helpers import Net, batch, classify, mlp, weights

from acktr.errors import CurvatureWarning, InputError
from acktr.torch import KFAC

X, Y = batch()


@pytest.fixture
def model():
    return mlp()


def predict(model):
    return Categorical(logits=model(X))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr"),
        ({"momentum": 1}, "momentum"),
        ({"damping": float("nan")}, "damping"),
        ({"estimation_mode": "fisher"}, "Unknown estimation_mode"),
        ({"blocks": {"0.wieght": "full"}}, r"Did you mean .?0\.weight"),
        ({"blocks": {"0.weight": "dense"}}, "Unknown block"),
        ({"measure_kl": True, "max_kl": None}, "needs a max_kl"),
    ],
)
def test_a_bad_setting(model, options, message):
    with pytest.raises(InputError, match=message):
        KFAC(model, **options)


def test_parameters_in_place_of_the_model(model):
    with pytest.raises(InputError, match="needs the model itself"):
        KFAC(model.parameters())


def test_groups_with_bounds_of_their_own(model):
    with pytest.raises(InputError, match="one max_kl"):
        KFAC(
            model, params=[{"params": model[0].parameters()}, {"params": model[2].parameters(), "max_kl": 1}]
        )


def test_a_step_without_statistics(model):
    optimizer = KFAC(model)
    nn.functional.cross_entropy(model(X), Y).backward()
    with pytest.raises(RuntimeError, match=r"no curvature statistics.*update_statistics"):
        optimizer.step()


def test_a_step_without_gradients(model):
    optimizer = KFAC(model)
    optimizer.update_statistics(predict(model))
    with pytest.raises(InputError, match="Call backward"):
        optimizer.step()


def test_a_prediction_of_an_older_pass(model):
    optimizer = KFAC(model)
    older, _ = predict(model), predict(model)
    with pytest.raises(InputError, match="older forward pass"):
        optimizer.update_statistics(older)


def test_a_pass_without_gradients_makes_no_prediction_old(model):
    optimizer, prediction = KFAC(model), predict(model)
    with torch.no_grad():
        model(X)
    optimizer.update_statistics(prediction)
    assert "kronecker" in optimizer.describe()


def test_a_prediction_from_before_a_step(model):
    optimizer, prediction = KFAC(model), predict(model)
    optimizer.update_statistics(prediction)
    prediction.entropy().mean().backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(InputError, match="older forward pass"):
        optimizer.update_statistics(prediction)


def test_a_prediction_from_before_the_optimizer(model):
    prediction = predict(model)
    with pytest.raises(InputError, match="Make the optimizer before the pass"):
        KFAC(model).update_statistics(prediction)


def test_statistics_after_backward(model):
    optimizer, prediction = KFAC(model), predict(model)
    prediction.log_prob(Y).mean().backward()
    with pytest.raises(InputError, match="before backward"):
        optimizer.update_statistics(prediction)


def test_a_prediction_without_gradients(model):
    optimizer = KFAC(model)
    with torch.no_grad():
        prediction = predict(model)
    with pytest.raises(InputError, match="no_grad"):
        optimizer.update_statistics(prediction)


def test_a_tensor_in_place_of_a_distribution(model):
    with pytest.raises(InputError, match=r"not Tensor. Use Categorical\(logits=output\)"):
        KFAC(model).update_statistics(model(X))


def test_targets_that_are_missing_needless_or_of_another_shape(model):
    with pytest.raises(InputError, match="empirical mode needs targets"):
        KFAC(model, estimation_mode="empirical").update_statistics(predict(model))
    with pytest.raises(InputError, match="no other takes any"):
        KFAC(model).update_statistics(predict(model), targets=Y)
    with pytest.raises(InputError, match=r"shape \[12\], not \[5\]"):
        KFAC(model, estimation_mode="empirical").update_statistics(predict(model), targets=Y[:5])


def test_a_closure_that_is_missing_needless_or_gives_too_little(model):
    start = weights(model)
    with pytest.raises(InputError, match="needs a closure"):
        classify(KFAC(model, measure_kl=True), model, X, Y)
    with pytest.raises(InputError, match=r"only with KFAC.*measure_kl"):
        classify(KFAC(model), model, X, Y, lambda: predict(model))
    with pytest.raises(InputError, match="must return the predictions"):
        classify(KFAC(model, measure_kl=True), model, X, Y, lambda: model(X).sum())
    assert torch.equal(weights(model), start)


def test_a_head_that_is_trained_but_was_left_out():
    model = Net(lambda n, x: (n.policy(x), n.value(x)), policy=nn.Linear(4, 3), value=nn.Linear(4, 1))
    optimizer, (logits, value) = KFAC(model), model(X)
    optimizer.update_statistics(Categorical(logits=logits))
    (logits.mean() + value.square().mean()).backward()
    with pytest.warns(CurvatureWarning, match=r"value\.weight .* no prediction depends on it"):
        optimizer.step()


def test_an_input_that_is_changed_after_its_use():
    model, x = nn.Linear(4, 3), X.clone()
    optimizer, prediction = KFAC(model), Normal(model(x), 1)
    x += 1
    with pytest.raises((InputError, RuntimeError), match=r"in.?place"):
        optimizer.update_statistics(prediction)


def test_a_state_that_does_not_fit_changes_nothing(model):
    optimizer, wider = KFAC(model), mlp((4, 6, 3))
    other = KFAC(wider, lr=0.5)
    classify(optimizer, model, X, Y)
    classify(other, wider, X, Y)
    before = optimizer.state_dict()
    with pytest.raises(InputError, match="does not fit"):
        optimizer.load_state_dict(other.state_dict())
    with pytest.raises(InputError, match="another kind of optimizer"):
        optimizer.load_state_dict(torch.optim.Adam(model.parameters()).state_dict())
    after = optimizer.state_dict()
    assert after["param_groups"] == before["param_groups"]
    torch.testing.assert_close(after["curvature"]["tensors"], before["curvature"]["tensors"])


def test_vectors_of_another_number_or_shape(model):
    optimizer = KFAC(model)
    classify(optimizer, model, X, Y)
    with pytest.raises(InputError, match="Expected 4 vectors"):
        optimizer.multiply([model[0].weight])
    with pytest.raises(InputError, match=r"0\.weight has shape \[4, 5\], not \[5, 4\]"):
        optimizer.multiply([model[0].weight.t(), None, None, None])
