"""`KFAC` takes the same steps as TensorFlow's `KfacOptimizer`, on the same model and data."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn
from torch.distributions import Independent, Normal
from torch_helpers import Net

from acktr import KfacOptimizer, distributions
from acktr.torch import KFAC

pytestmark = pytest.mark.usefixtures("double")
LAYOUTS = {4: (2, 3, 1, 0), 2: (1, 0), 1: (0,)}  # PyTorch's axes, in TensorFlow's order


def in_torch(net, x):
    features = net.norm(net.dense(net.conv(x.movedim(-1, 1)).tanh().movedim(1, -1).flatten(1))).tanh()
    policy = Independent(Normal(net.mean(features), net.log_std.exp()), 1)
    return [policy, Normal(net.value(features)[:, 0], 1)]


def in_tensorflow(w, x, actions, returns):
    image = tf.tanh(tf.nn.conv2d(x, w["conv.weight"], 2, "VALID") + w["conv.bias"])
    hidden = tf.reshape(image, [-1, 12]) @ w["dense.weight"] + w["dense.bias"]
    mean, variance = tf.nn.moments(hidden, [1], keepdims=True)
    features = tf.tanh((hidden - mean) / tf.sqrt(variance + 1e-5) * w["norm.weight"] + w["norm.bias"])
    policy = distributions.DiagGaussian(
        features @ w["mean.weight"] + w["mean.bias"], w["log_std"], targets=actions
    )
    value = distributions.Gaussian(features @ w["value.weight"] + w["value.bias"], targets=returns[:, None])
    return -sum(tf.reduce_mean(head.log_prob(head.targets)) for head in (policy, value)), [policy, value]


def exported(parameter):
    return parameter.detach().permute(LAYOUTS[parameter.ndim]).numpy()


@pytest.mark.parametrize(
    "options",
    [
        {"estimation_mode": "exact"},
        {"estimation_mode": "empirical", "factored_damping": False, "momentum": 0, "max_kl": 10},
        {"estimation_mode": "exact", "measure_kl": True, "decompose_every": 3, "decomposition_lag": 2},
    ],
    ids=["defaults", "unclipped", "measured, in the background"],
)
def test_the_steps_are_the_same(options):
    model = Net(
        in_torch,
        conv=nn.Conv2d(2, 3, 3, stride=2),
        dense=nn.Linear(12, 6),
        norm=nn.LayerNorm(6),
        mean=nn.Linear(6, 2),
        value=nn.Linear(6, 1),
        log_std=nn.Parameter(torch.randn(2) / 2),
    )
    start = {name: exported(parameter).copy() for name, parameter in model.named_parameters()}
    variables = {name: tf.Variable(value, name=name) for name, value in start.items()}
    theirs = KfacOptimizer(lambda *batch: in_tensorflow(variables, *batch), variables.values(), **options)
    ours = KFAC(model, **options)
    for _ in range(10):
        x, *targets = batch = torch.randn(16, 5, 5, 2), torch.randn(16, 2), torch.randn(16)
        expected = theirs.step(*(part.numpy() for part in batch))

        ours.zero_grad()
        heads = model(x)
        ours.update_statistics(heads, targets=targets if options["estimation_mode"] == "empirical" else None)
        (-sum(head.log_prob(target).mean() for head, target in zip(heads, targets, strict=True))).backward()
        ours.step((lambda x=x: model(x)) if "measure_kl" in options else None)

        for field in ("vFv", "kl", "scale"):
            assert float(getattr(ours.last_step, field)) == pytest.approx(
                float(getattr(expected, field)), 1e-6
            )
    for name, parameter in model.named_parameters():
        moved = variables[name].numpy() - start[name]
        assert np.abs(moved).max() > 1e-4
        np.testing.assert_allclose(exported(parameter) - start[name], moved, rtol=1e-5, atol=1e-9)
