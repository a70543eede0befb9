"""K-FAC against Adam with its learning rate tuned, on the examples. Time nothing else meanwhile.

python benchmarks/optimizer.py classifier autoencoder ppo
"""

import argparse
import math
import runpy
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from acktr import KfacOptimizer

ADAM_RATES = {
    "classifier": (3e-3, 1e-2, 3e-2, 1e-1),
    "autoencoder": (3e-3, 1e-2, 3e-2),
    "ppo": (3e-3, 1e-2, 3e-2, 1e-1),
}
ADAM_STEPS = {"classifier": 1000, "autoencoder": 10_000}
TUNING_SEED, SEEDS = 0, (1, 2, 3)

Example = dict[str, Any]


def adam_step(loss_fn: Any, variables: Any, rate: float, steps: int) -> Callable[..., Any]:
    """The rate decays along a cosine, so that the final loss is not left to the last batches' noise."""
    adam = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps))
    adam.build(variables)
    return tf.function(lambda *batch: adam.apply(tf.gradients(loss_fn(*batch)[0], variables), variables))


def run(
    example: Example, seed: int, steps: int, rate: float | None, goal: float = -math.inf
) -> tuple[float, int, float]:
    """Trains with Adam at `rate`, or else with K-FAC. Returns the loss on all the data, steps and seconds.

    The seconds include tracing, and leave out the evaluations of the loss.
    """
    loss_fn, model, data = example["problem"](seed)
    variables, rng = model.trainable_variables, np.random.default_rng(seed)
    full_loss = tf.function(lambda: loss_fn(*data)[0])
    step = (
        adam_step(loss_fn, variables, rate, steps)
        if rate
        else KfacOptimizer(loss_fn, variables, **example["SETTINGS"]).step
    )
    seconds = 0.0
    for done in range(1, steps + 1):
        started = time.perf_counter()
        chosen = rng.choice(len(data[0]), example["BATCH_SIZE"], replace=False)
        step(*(array[chosen] for array in data))
        seconds += time.perf_counter() - started
        if not rate and done % 10 == 0 and full_loss() <= goal:
            break
    return float(full_loss()), done, seconds


def supervised(name: str, example: Example) -> bool:
    steps = ADAM_STEPS[name]
    tuned = {rate: run(example, TUNING_SEED, steps, rate)[0] for rate in ADAM_RATES[name]}
    rate = min(tuned, key=tuned.__getitem__)
    print(
        f"{name}: Adam's loss after {steps:,} steps, by rate:",
        {r: f"{loss:.4g}" for r, loss in tuned.items()},
    )
    met = True
    for seed in SEEDS:
        goal, _, adam_seconds = run(example, seed, steps, rate)
        loss, needed, seconds = run(example, seed, steps // 5, None, goal)
        print(
            f"  seed {seed}: Adam {goal:.4g} in {adam_seconds:.1f} s; "
            f"K-FAC {loss:.4g} in {needed} steps, {seconds:.1f} s"
        )
        met &= loss <= goal and (name != "autoencoder" or seconds < adam_seconds)
    return met


def ppo(name: str, example: Example) -> bool:
    """The score is the mean of the learning curve."""
    tuned = {
        rate: statistics.fmean(example["train"](False, TUNING_SEED, adam_rate=rate))
        for rate in ADAM_RATES[name]
    }
    rate = max(tuned, key=tuned.__getitem__)
    print(f"{name}: Adam's score by rate:", {r: round(score) for r, score in tuned.items()})
    met = True
    for seed in SEEDS:
        adam, kfac = (example["train"](kfac, seed, adam_rate=rate) for kfac in (False, True))
        scores = statistics.fmean(adam), statistics.fmean(kfac)
        print(
            f"  seed {seed}: Adam {scores[0]:.0f}, ending at {adam[-1]:.0f}; "
            f"K-FAC {scores[1]:.0f}, ending at {kfac[-1]:.0f}"
        )
        met &= scores[1] >= scores[0]
    return met


def main() -> int:
    benchmarks = {"classifier": supervised, "autoencoder": supervised, "ppo": ppo}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="+", choices=benchmarks)
    tf.get_logger().setLevel("ERROR")  # each run traces anew, which TensorFlow would remark on
    results = []
    for name in parser.parse_args().names:
        example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))
        results.append(benchmarks[name](name, example))
        print(f"{name}: target {'met' if results[-1] else 'MISSED'}", flush=True)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
