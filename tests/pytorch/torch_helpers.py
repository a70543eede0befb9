"""Ground truth for the PyTorch optimizer's tests, computed without any of its code."""

import re

import torch
from torch import nn
from torch.distributions import Categorical, Independent, Normal, kl_divergence

from acktr.torch import KFAC


class Net(nn.Module):
    """A function of some modules and parameters: `Net(lambda net, x: net.a(x), a=nn.Linear(2, 3))`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def mlp(sizes=(4, 5, 3), seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(*sizes[:2]), nn.Tanh(), nn.Linear(*sizes[1:]))


def batch(seed=0, examples=12, sizes=(4, 5, 3)):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(examples, sizes[0], generator=generator)
    return x, torch.randint(sizes[-1], [examples], generator=generator)


def classify(optimizer, model, x, y, closure=None):
    """One step, as the manual writes it. Returns the loss before it."""
    optimizer.zero_grad()
    prediction = Categorical(logits=model(x), validate_args=False)
    optimizer.update_statistics(prediction)
    loss = -prediction.log_prob(y).mean()
    loss.backward()
    optimizer.step(closure)
    return loss.item()


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def weights(model):
    return flat(model.parameters())


def unit_normal(outputs):
    """Unit Gaussians about each example's flattened outputs."""
    return Independent(Normal(outputs.reshape(len(outputs), -1), 1), 1)


def explicit_fisher(model, predict):
    """The Hessian of the mean KL from the present predictions, over the flattened parameters."""
    with torch.no_grad():
        fixed = predict()
    parameters = list(model.parameters())
    kl = sum(kl_divergence(_detached(old), new).mean() for old, new in zip(fixed, predict(), strict=True))
    first = torch.cat([g.flatten() for g in torch.autograd.grad(kl, parameters, create_graph=True)])
    rows = (torch.autograd.grad(g, parameters, retain_graph=True, materialize_grads=True) for g in first)
    return torch.stack([flat(row) for row in rows])


def _detached(prediction):
    """A Normal may hold a view of a parameter, which keeps its gradient even under no_grad."""
    if isinstance(prediction, Independent):
        return Independent(_detached(prediction.base_dist), prediction.reinterpreted_batch_ndims)
    if isinstance(prediction, Normal):
        return Normal(prediction.loc.detach(), prediction.scale.detach())
    return prediction


def estimated(model, predict, targets=None, **options):
    """An optimizer that has seen one batch; exact and undamped unless the options say otherwise."""
    optimizer = KFAC(model, **{"estimation_mode": "exact", "damping": 0.0, **options})
    optimizer.update_statistics(predict(), targets=targets)
    return optimizer


def approximation(optimizer, model, power=1):
    """The optimizer's damped curvature as a matrix over the flattened parameters."""
    parameters = list(model.parameters())
    sizes = [parameter.numel() for parameter in parameters]
    columns = []
    for unit in torch.eye(sum(sizes)):
        vectors = [part.view_as(p) for part, p in zip(unit.split(sizes), parameters, strict=True)]
        columns.append(flat(optimizer.multiply(vectors, power)))
    return torch.stack(columns, dim=1)


def blocks_of(optimizer):
    """{parameters: (kind of layer, block)}, read from the description."""
    rows = [re.split(r"\s{2,}", line) for line in optimizer.describe().splitlines()[1:-1]]
    return {row[0]: (row[1], row[2]) for row in rows}


def within_blocks(matrix, optimizer, model):
    """The matrix, with zeros between entries that the description puts in different blocks."""
    owners = {name: torch.full(p.shape, -1) for name, p in model.named_parameters()}
    for index, names in enumerate(blocks_of(optimizer)):
        for name in names.split(" + "):
            name, _, part = name.rstrip("]").partition("[")
            (owners[name].chunk(3)["qkv".index(part)] if part else owners[name]).fill_(index)
    owner = flat(owners.values())
    assert (owner >= 0).all()
    return matrix * (owner[:, None] == owner)
