"""Writes model.keras, after 13 steps. Run it here, with commit 55d248d of acktr."""

import keras
import numpy as np

from acktr.keras import KFAC

x = np.random.default_rng(0).normal(size=(13 * 8, 3))
model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, "tanh"), keras.layers.Dense(1)])
model.compile(optimizer=KFAC(model), loss="mse")
model.fit(x, x[:, 0], batch_size=8, verbose=0)
model.save("model.keras")
