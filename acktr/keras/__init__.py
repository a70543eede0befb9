"""K-FAC for Keras' `compile` and `fit`.

optimizer   `KFAC`: what Keras calls, and what it saves
engine      one step of `fit`, around a `KfacOptimizer`
losses      the predictive distributions that the compiled losses imply
outputs     brings a regression's last layer to the scale of its targets
averaging   the average of the weights, which the model holds between steps
"""

from acktr.keras.optimizer import KFAC

__all__ = ["KFAC"]
