"""The model holds an average of the weights that the steps visit, which is free of most of their noise.

    θ̄ ← θ̄ + c (θ − θ̄),    c = 1 / (1 + share · steps)        (Shamir and Zhang 2013)

So θ̄ trails θ by about that share of the run. Only the lead θ − θ̄ is kept here, and it is added for the
length of a step. Whatever else reads or sets the model's weights deals with θ̄ alone.
"""

from collections.abc import Sequence

import keras
import tensorflow as tf


class Average:
    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        self._variables = variables
        self.leads = [tf.Variable(tf.zeros(v.shape, v.dtype), trainable=False) for v in variables]

    def run_ahead(self) -> list[tf.Tensor]:
        """Sets the variables to θ, and returns θ̄."""
        averages = [variable.value.read_value() for variable in self._variables]
        for variable, average, lead in zip(self._variables, averages, self.leads, strict=True):
            variable.assign(average + lead)
        return averages

    def catch_up(self, averages: Sequence[tf.Tensor], c: tf.Tensor) -> None:
        """Sets the variables from the new θ to the new θ̄."""
        for variable, old, lead in zip(self._variables, averages, self.leads, strict=True):
            ahead = variable.value.read_value()
            new = old + tf.cast(c, old.dtype) * (ahead - old)
            new = new if variable.constraint is None else variable.constraint(new)
            lead.assign(ahead - new)
            variable.assign(new)
