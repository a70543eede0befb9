"""The cost of a training step in PyTorch, with Adam and with each K-FAC on PyPI. Time nothing else meanwhile.

pip install --pre asdfghjkl && pip install singd curvlinops-for-pytorch nngeometry backpack-for-pytorch
python benchmarks/torch_step.py mlp cnn [--device cuda]

A step is the forward pass, the backward pass and the update. Every K-FAC renews its curvature once in
`interval` steps, and keeps its own defaults otherwise.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from acktr.torch import KFAC

Step = Callable[[Tensor, Tensor, bool], None]  # of the inputs, the labels, and whether the curvature is due
DAMPING, RATE = 1e-2, 1e-4
OURS = ("acktr", "subsampled")


def mlp() -> tuple[nn.Module, list[int]]:
    """Stable-Baselines3's and acktr's usual policy, on a rollout of 2,048 steps."""
    layers = nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6)
    return nn.Sequential(*layers), [2048, 17]


def cnn() -> tuple[nn.Module, list[int]]:
    """The ACKTR paper's network for Atari, on its rollout of 640 frames."""
    convolutions = nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 32, 3)
    layers = [part for layer in convolutions for part in (layer, nn.ReLU())]
    head = nn.Flatten(), nn.Linear(1568, 512), nn.ReLU(), nn.Linear(512, 6)
    return nn.Sequential(*layers, *head), [640, 4, 84, 84]


def stepping(optimizer: torch.optim.Optimizer, find_gradients: Callable[..., Any]) -> Step:
    def step(x: Tensor, y: Tensor, is_due: bool) -> None:
        optimizer.zero_grad()
        find_gradients(x, y, is_due)
        optimizer.step()

    return step


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), RATE, momentum=0.9)


def adam(model: nn.Module, interval: int) -> Step:
    return stepping(
        torch.optim.Adam(model.parameters()), lambda x, y, _: cross_entropy(model(x), y).backward()
    )


def acktr(model: nn.Module, interval: int, subsample: int | None = None) -> Step:
    optimizer = KFAC(model, subsample=subsample)

    def find_gradients(x: Tensor, y: Tensor, is_due: bool) -> None:
        logits = model(x)
        if is_due:
            optimizer.update_statistics(Categorical(logits=logits))
        cross_entropy(logits, y).backward()

    return stepping(optimizer, find_gradients)


def subsampled(model: nn.Module, interval: int) -> Step:
    """acktr, with its statistics from as many examples as its own Atari preset takes."""
    return acktr(model, interval, subsample=64)


def asdl(model: nn.Module, interval: int) -> Step:
    import asdl

    config = asdl.PreconditioningConfig(preconditioner_upd_interval=interval, damping=DAMPING, data_size=1)
    maker = asdl.KfacGradientMaker(model, config)

    def find_gradients(x: Tensor, y: Tensor, is_due: bool) -> None:
        maker.config.data_size = len(x)
        maker.setup_loss_call(cross_entropy, maker.setup_model_call(model, x), y)
        maker.forward_and_backward()

    return stepping(sgd(model), find_gradients)


def singd(model: nn.Module, interval: int) -> Step:
    """Its inverse-free K-FAC, on the empirical Fisher."""
    from singd.optim.optimizer import SINGD

    optimizer = SINGD(model, lr=RATE, damping=DAMPING, T=interval, kfac_like=True, alpha1=0)
    return stepping(optimizer, lambda x, y, _: cross_entropy(model(x), y).backward())


def preconditioned(model: nn.Module, invert: Callable[[Tensor, Tensor], Callable[[], Any]]) -> Step:
    """For a library with no optimizer. `invert` gives a function that preconditions the gradients."""
    inverses: list[Callable[[], Any]] = []

    def find_gradients(x: Tensor, y: Tensor, is_due: bool) -> None:
        if is_due:
            inverses[:] = [invert(x, y)]
        model.zero_grad()
        cross_entropy(model(x), y).backward()
        for parameter, gradient in zip(model.parameters(), inverses[0](), strict=True):
            parameter.grad = gradient.reshape(parameter.shape)

    return stepping(sgd(model), find_gradients)


def curvlinops(model: nn.Module, interval: int) -> Step:
    from curvlinops import KFACInverseLinearOperator, KFACLinearOperator

    def invert(x: Tensor, y: Tensor) -> Callable[[], Any]:
        options = {"check_deterministic": False, "separate_weight_and_bias": False}
        counts = {"num_data": len(x), "num_per_example_loss_terms": 1}
        fisher = KFACLinearOperator(
            model, nn.CrossEntropyLoss(), [*model.parameters()], [(x, y)], **options, **counts
        )
        inverse = KFACInverseLinearOperator(fisher, DAMPING, use_heuristic_damping=True)
        return lambda: inverse @ [parameter.grad for parameter in model.parameters()]

    return preconditioned(model, invert)


def nngeometry(model: nn.Module, interval: int) -> Step:
    from nngeometry.metrics import FIM_MonteCarlo
    from nngeometry.object import PMatKFAC, PVector

    def invert(x: Tensor, y: Tensor) -> Callable[[], Any]:
        loader = DataLoader(range(len(x)), len(x), collate_fn=lambda _: (x, y))  # the batch, at no cost
        inverse = FIM_MonteCarlo(model, loader, PMatKFAC, device=x.device).inverse(DAMPING)
        return lambda: [
            g for own in inverse.mv(PVector.from_model_grad(model)).to_dict().values() for g in own
        ]

    return preconditioned(model, invert)


def backpack(model: nn.Module, interval: int) -> Step:
    from backpack import backpack, extend, extensions

    model, loss_fn, inverses = extend(model), extend(nn.CrossEntropyLoss()), {}

    def inverse(factor: Tensor) -> Tensor:
        return torch.linalg.inv(factor + DAMPING**0.5 * torch.eye(len(factor), device=factor.device))

    def find_gradients(x: Tensor, y: Tensor, is_due: bool) -> None:
        with backpack(*[extensions.KFAC()] * is_due):
            loss_fn(model(x), y).backward()
        for p in model.parameters():
            if is_due:
                inverses[p] = [*map(inverse, p.kfac)]
            g, *a = inverses[p]
            p.grad = (g @ p.grad.flatten(1) @ a[0]).view_as(p) if a else g @ p.grad

    return stepping(sgd(model), find_gradients)


def seconds_per_step(step: Step, batches: list[tuple[Tensor, Tensor]], steps: int, interval: int) -> float:
    started = time.perf_counter()
    for index in range(steps):
        step(*batches[index % len(batches)], index % interval == 0)
    torch.get_device_module(batches[0][0].device).synchronize()
    return (time.perf_counter() - started) / steps


def compare(name: str, interval: int, device: str, rounds: int, only: list[str]) -> None:
    """They take turns, after a warm-up on small batches."""
    problem, least_steps = {"mlp": (mlp, 200), "cnn": (cnn, 3)}[name]
    makers = [adam, acktr, subsampled, asdl, singd, curvlinops, nngeometry, backpack]
    contestants = {
        m.__name__: m(problem()[0].to(device), interval) for m in makers if m is adam or m.__name__ in only
    }
    shape = problem()[1]
    batches = [
        (torch.rand(shape, device=device), torch.randint(6, shape[:1], device=device)) for _ in range(4)
    ]
    for each, step in contestants.items():  # acktr's early decompositions come closer together
        seconds_per_step(
            step,
            [(x[:8], y[:8]) for x, y in batches],
            40 if each in OURS else interval,
            1 if each in OURS else interval,
        )
    # A turn holds whole periods. acktr decomposes its largest factors once in 20 updates.
    steps = {each: max(least_steps, 20 if each in OURS else interval) for each in contestants}
    times = [
        {n: seconds_per_step(s, batches, steps[n], interval) for n, s in contestants.items()}
        for _ in range(rounds)
    ]
    print(f"{name}, with new curvature once in {interval} steps")
    for each in contestants:
        milliseconds = 1e3 * statistics.median(turn[each] for turn in times)
        ratios = sorted(turn[each] / turn["adam"] for turn in times)
        spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"  {each:11} {milliseconds:8.2f} ms   {spread} times Adam's", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="+", choices=["mlp", "cnn"])
    parser.add_argument("--intervals", nargs="+", type=int, default=[1, 10])
    parser.add_argument(
        "--peers", nargs="*", default=["asdl", "singd", "curvlinops", "nngeometry", "backpack"]
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    for name in arguments.names:
        for interval in arguments.intervals:
            compare(name, interval, arguments.device, arguments.rounds, [*OURS, *arguments.peers])


if __name__ == "__main__":
    main()
