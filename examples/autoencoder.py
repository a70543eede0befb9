"""A deep autoencoder of scikit-learn's digits, trained with K-FAC."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

from acktr import KfacOptimizer
from acktr.distributions import Bernoulli

BATCH_SIZE, STEPS = 512, 1800
SETTINGS: dict[str, Any] = {
    "learning_rate": keras.optimizers.schedules.CosineDecay(0.5, STEPS),
    "max_kl": 0.05,  # much larger early steps end at a worse loss
    "damping": 5e-3,
    "momentum": 0.6,
    "stats_decay": 0.99,
    "decompose_every": 10,
}


def problem(seed: int) -> tuple[Any, keras.Model, tuple[np.ndarray, ...]]:
    """The loss function, the model and the data."""
    keras.utils.set_random_seed(seed)
    encoder = [*(keras.layers.Dense(size, "tanh") for size in (64, 48, 32)), keras.layers.Dense(6)]
    decoder = [*(keras.layers.Dense(size, "tanh") for size in (32, 48, 64)), keras.layers.Dense(64)]
    model = keras.Sequential([keras.Input([64]), *encoder, *decoder])

    def loss_fn(pixels: tf.Tensor) -> tuple[tf.Tensor, list[Bernoulli]]:
        reconstruction = Bernoulli(model(pixels, training=True))
        return -tf.reduce_mean(reconstruction.log_prob(pixels)) + sum(model.losses), [reconstruction]

    return loss_fn, model, (load_digits().data.astype(np.float32) / 16,)


def main(steps: int = STEPS) -> float:
    loss_fn, model, (pixels,) = problem(seed=0)
    optimizer = KfacOptimizer(loss_fn, model.trainable_variables, **SETTINGS)
    rng = np.random.default_rng(0)
    for step in range(steps):
        info = optimizer.step(pixels[rng.choice(len(pixels), BATCH_SIZE, replace=False)])
        if step % 200 == 0:
            print(f"step {step}: loss {info.loss:.2f}, KL {info.kl:.3f}")
    error = float(np.mean(np.square(tf.sigmoid(model(pixels)) - pixels)))
    print(f"After {steps} steps: mean squared error per pixel {error:.4f}")
    return error


if __name__ == "__main__":
    main()
