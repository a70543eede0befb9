"""A Keras classifier of scikit-learn's digits, trained with K-FAC."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

from acktr import KfacOptimizer
from acktr.distributions import Categorical

BATCH_SIZE = 256
# A bound that shrinks lets the last few mistakes be mended without making new ones.
SETTINGS: dict[str, Any] = {"learning_rate": 0.3, "max_kl": lambda step: 0.05 * 0.96**step, "damping": 1e-5}


def problem(seed: int) -> tuple[Any, keras.Model, tuple[np.ndarray, ...]]:
    """The loss function, the model and the data."""
    keras.utils.set_random_seed(seed)
    convolutions = [
        keras.layers.Conv2D(8, 3, activation="relu"),
        keras.layers.Conv2D(8, 3, activation="relu"),
    ]
    head = [keras.layers.Flatten(), keras.layers.Dense(32, "relu"), keras.layers.Dense(10)]
    model = keras.Sequential([keras.Input([8, 8, 1]), *convolutions, *head])

    def loss_fn(images: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, list[Categorical]]:
        prediction = Categorical(model(images, training=True))
        return -tf.reduce_mean(prediction.log_prob(labels)) + sum(model.losses), [prediction]

    digits = load_digits()
    return loss_fn, model, (digits.images[..., None].astype(np.float32) / 16, digits.target)


def main(steps: int = 100) -> float:
    loss_fn, model, (images, labels) = problem(seed=0)
    optimizer = KfacOptimizer(loss_fn, model.trainable_variables, **SETTINGS)
    rng = np.random.default_rng(0)
    held_out, training = np.split(rng.permutation(len(labels)), [300])
    for _ in range(steps):
        chosen = rng.choice(training, BATCH_SIZE, replace=False)
        info = optimizer.step(images[chosen], labels[chosen])
    accuracy = float(np.mean(np.argmax(model(images[held_out]), axis=1) == labels[held_out]))
    print(optimizer.describe())
    print(f"After {steps} steps: training loss {info.loss:.2g}, held-out accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
