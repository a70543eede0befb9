"""The vectors v that are back-propagated from `torch.distributions`, so that Σ g gᵀ estimates the Fisher."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, Independent, Normal, kl_divergence

from acktr.errors import InputError
from acktr.kfac_utils import bernoulli_root, categorical_root, log_std_root, mean_root


class BackwardPass(NamedTuple):
    tensors: list[Tensor]
    vectors: list[Tensor]  # v, at each of the tensors


class PassPlan(NamedTuple):
    passes: list[BackwardPass]
    examples: int  # N
    batch_size: int  # the length of the predictions' first axis
    scales: list[Tensor]  # of the Normals that learn theirs


def as_predictions(given: Sequence[Any]) -> list[Distribution]:
    """Several may come side by side or in a list."""
    predictions = [each for item in given for each in (item if isinstance(item, list | tuple) else [item])]
    for prediction in predictions or [None]:
        if not isinstance(prediction, Distribution):
            raise InputError(
                f"K-FAC needs predictions as torch.distributions, not {type(prediction).__name__}. "
                "Use Categorical(logits=output) for classes, or Normal(output, 1) for a squared error."
            )
    return predictions


def plan_estimate(predictions: Sequence[Distribution], mode: str, targets: Sequence[Any]) -> PassPlan:
    """Each prediction counts as a mean over its `batch_shape`, while all statistics are divided by one N."""
    examples = max(predictions[0].batch_shape.numel(), 1)
    passes = [] if mode == "exact" else [BackwardPass([], [])]
    signs: dict[torch.Size, Tensor] = {}
    for index, prediction in enumerate(predictions):
        weight: Any = math.sqrt(examples / max(prediction.batch_shape.numel(), 1))
        for part in _passes(prediction, mode, targets[index] if targets else None):
            if mode == "exact":
                passes.append(BackwardPass([], []))
            for tensor, vector in zip(*part, strict=True):
                if mode in ("exact", "empirical"):
                    # Where rows mix examples, cross terms must cancel. An example's heads share their sign.
                    shape = _examples_shape(prediction)
                    sign = signs.setdefault(shape, _signs(shape, vector))
                    vector = vector * sign.reshape(*shape, *[1] * (vector.ndim - len(shape)))
                if tensor.requires_grad:
                    passes[-1].tensors.append(tensor)
                    passes[-1].vectors.append(vector if weight == 1 else weight * vector)
    bases = map(_base, predictions)
    scales = [base.scale for base in bases if isinstance(base, Normal) and base.scale.requires_grad]
    batch_size = [*predictions[0].batch_shape, 1][0]
    return PassPlan([each for each in passes if each.tensors], examples, batch_size, scales)


def mean_kl(before: Sequence[Distribution], after: Sequence[Distribution], dtype: torch.dtype) -> Tensor:
    return sum(kl_divergence(old, new).to(dtype).mean() for old, new in zip(before, after, strict=True))


@contextlib.contextmanager
def own_randomness(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Leaves the user's random streams as they were. Distributions sample from those, and from no other."""
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        if seed is not None and on_cpu:
            torch.default_generator.manual_seed(seed)
        elif seed is not None:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


def _passes(prediction: Distribution, mode: str, target: Any) -> Iterator[BackwardPass]:
    if mode in ("gradients", "empirical"):
        yield _surprise(prediction, target)
        return
    base, shape = _base(prediction), _examples_shape(prediction)
    roots = _roots(base, mode)
    if mode == "curvature_prop":
        yield BackwardPass(list(roots), [root(_signs(at.shape, at)) for at, root in roots.items()])
        return
    for at, root in roots.items():
        columns = at.shape[len(shape) :]
        for unit in torch.eye(columns.numel(), dtype=at.dtype, device=at.device):
            yield BackwardPass([at], [root(unit.reshape(columns).expand_as(at))])


def _surprise(prediction: Distribution, target: Any) -> BackwardPass:
    """v = −∇ log p(y), for the target y, or else for a sample."""
    try:
        outcomes = prediction.sample() if target is None else _shaped_target(prediction, target)
    except RuntimeError:
        learned = [t for t in vars(_base(prediction)).values() if isinstance(t, Tensor) and t.requires_grad]
        if not any(tensor.isnan().any() for tensor in learned):
            raise
        spoilt = [torch.full_like(tensor, math.nan) for tensor in learned]  # so that the step is skipped
        return BackwardPass(learned, spoilt)
    log_prob = prediction.log_prob(outcomes)
    return BackwardPass([log_prob], [torch.full_like(log_prob, -1)])


def _shaped_target(prediction: Distribution, target: Tensor) -> Tensor:
    """Broadcasting [N] against [N, 1] would pair every target with every prediction."""
    shape = prediction.batch_shape + prediction.event_shape
    if target.numel() != shape.numel():
        raise InputError(f"These predictions need targets of shape {list(shape)}, not {list(target.shape)}.")
    return target.detach().reshape(shape)


def _roots(base: Distribution, mode: str) -> dict[Tensor, Any]:
    """For each learned parameter of the distribution, u → B u, where B Bᵀ is its Fisher."""
    if isinstance(base, Categorical):
        roots = {base.logits: lambda u: categorical_root(base.probs.detach(), u)}
    elif isinstance(base, Bernoulli):
        roots = {base.logits: lambda u: bernoulli_root(base.probs.detach(), u)}
    elif isinstance(base, Normal):
        log_std = base.scale.log()
        roots = {base.loc: lambda u: mean_root(log_std.detach(), u), log_std: log_std_root}
    else:
        raise InputError(
            f"The {mode} mode knows Categorical, Bernoulli, Normal and Independent, but not "
            f"{type(base).__name__}. The gradients mode takes any distribution that can be sampled."
        )
    return {at: root for at, root in roots.items() if at.requires_grad}


def _base(prediction: Distribution) -> Distribution:
    return _base(prediction.base_dist) if isinstance(prediction, Independent) else prediction


def _examples_shape(prediction: Distribution) -> torch.Size:
    """The last axis of a bare Normal or Bernoulli holds the outputs of one example."""
    shape = prediction.batch_shape
    return shape[:-1] if isinstance(prediction, Normal | Bernoulli) and len(shape) > 1 else shape


def _signs(shape: Sequence[int], like: Tensor) -> Tensor:
    return torch.randint(2, shape, dtype=like.dtype, device=like.device) * 2 - 1
