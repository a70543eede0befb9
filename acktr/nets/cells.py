"""LSTM and GRU cells whose weights get Kronecker or series curvature.

Shapes: B sequences, T steps, H units. An LSTM's state is [h, c] and a GRU's is h.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from acktr.nets.layers import TENSORFLOW, Affine, Ops
from acktr.nets.weights import Role, Weights


class Cell:
    def __init__(self, weights: Weights, name: str, kind: str, inputs: int, size: int) -> None:
        self._is_lstm, self.size = kind == "lstm", size
        self.state_size, gates = (2 * size, 4 * size) if self._is_lstm else (size, 3 * size)
        self.from_input = Affine(weights, f"{name}/{kind}_input", (inputs, gates), gain=1)
        self.from_state = Affine(weights, f"{name}/{kind}_state", (size, gates), gain=1, role=Role.RECURRENT)

    def stepper(self, ops: Ops) -> Callable[[Any, Any], Any]:
        """(features [B, F], state) → the next state, whose first H entries are the output."""
        from_input, from_state = self.from_input.dense(ops), self.from_state.dense(ops)
        return lambda x, state: self._advance(from_input(x), from_state(state[:, : self.size]), state, ops)

    def unroll(self, features: tf.Tensor, state: tf.Tensor, starts: tf.Tensor) -> tf.Tensor:
        """Outputs [B, T, H] from features [B, T, F]. The state is cleared where an episode `starts`.

        K-FAC cannot see into a loop, and T unrolled steps are slow to compile. So a first pass finds each
        step's previous output h̄, and `from_state` acts on all of them at once, as a plain dense layer. The
        second pass adds (h − h̄) W with W held constant. That is zero, but carries the gradient through time.
        """
        kernel, bias = tf.stop_gradient(self.from_state.kernel), tf.stop_gradient(self.from_state.bias)
        from_input, kept = (
            self.from_input.dense(TENSORFLOW)(features),
            1 - tf.cast(starts, tf.float32)[..., None],
        )

        def run(from_input: tf.Tensor, offsets: tf.Tensor) -> tf.Tensor:
            def step(state: tf.Tensor, now: list[tf.Tensor]) -> tf.Tensor:
                state *= now[2]
                return self._advance(now[0], now[1] + state[:, : self.size] @ kernel, state, TENSORFLOW)

            by_time = [tf.transpose(x, [1, 0, 2]) for x in (from_input, offsets, kept)]
            return tf.transpose(tf.scan(step, by_time, state), [1, 0, 2])[..., : self.size]

        outputs = run(tf.stop_gradient(from_input), tf.zeros_like(from_input) + bias)
        previous = tf.stop_gradient(tf.concat([state[:, None, : self.size], outputs[:, :-1]], 1) * kept)
        return run(from_input, self.from_state.dense(TENSORFLOW)(previous) - previous @ kernel)

    def _advance(self, from_input: Any, from_state: Any, state: Any, ops: Ops) -> Any:
        tanh, n = ops.activations["tanh"], self.size

        def gate(index: int, bias: float = 0) -> Any:
            columns = slice(index * n, (index + 1) * n)
            total = from_input[:, columns] + from_state[:, columns] + bias
            return 0.5 + 0.5 * tanh(0.5 * total)  # a sigmoid

        if self._is_lstm:
            candidate = tanh(from_input[:, 3 * n :] + from_state[:, 3 * n :])
            c = gate(0, bias=1) * state[:, n:] + gate(1) * candidate
            return ops.concat([gate(2) * tanh(c), c], 1)
        kept = gate(0)
        return kept * state + (1 - kept) * tanh(from_input[:, 2 * n :] + gate(1) * from_state[:, 2 * n :])
