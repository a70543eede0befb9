"""A trained policy at work: from the environment's observations to its actions."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from acktr.errors import InputError

if TYPE_CHECKING:
    from acktr.policies import ActorCritic

Conversion = Callable[[np.ndarray, list[Any]], np.ndarray]  # (the critic's values, its inputs) → values


class Actor:
    """`actor(observation)` gives an action, and carries a recurrent policy's memory. See `ACKTR.actor`."""

    def __init__(
        self, policy: ActorCritic, rng: np.random.Generator | None, to_reward_units: Conversion | None = None
    ) -> None:
        self._policy, self._rng, self._to_reward_units = policy, rng, to_reward_units
        self._state: np.ndarray | None = None

    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        """Takes one raw observation, or a batch with a row for each of several episodes."""
        packed, is_batch = self._checked(observation)
        chosen = self._act(packed, masks_for(self._policy, action_mask, len(packed)))
        return chosen if is_batch else chosen[0, ...] if self._policy.actions.low else chosen[0]

    def value(self, observation: Any) -> Any:
        """See `ACKTR.value`. Ask before acting on the observation: asking leaves the memory as it is."""
        assert self._to_reward_units
        packed, is_batch = self._checked(observation)
        inputs = self._policy.preprocessor.prepare(packed)
        seen = self._policy.behaviour().forward(inputs, self._memory(len(packed)))
        values = self._to_reward_units(seen.values, inputs)
        return values if is_batch else float(values[0])

    def probabilities(self, observation: Any, action_mask: Any = None) -> np.ndarray:
        """See `ACKTR.probabilities`. Like `value`, it leaves the memory as it is."""
        policy = self._policy
        if not policy.actions.classes:
            raise InputError(
                "Continuous actions have no probabilities. predict gives the likeliest action, "
                "and with deterministic=False a sample."
            )
        packed, is_batch = self._checked(observation)
        masks = masks_for(policy, action_mask, len(packed))
        seen = policy.behaviour().forward(policy.preprocessor.prepare(packed), self._memory(len(packed)))
        probabilities = policy.actions.probabilities(seen.outputs, masks)
        return probabilities if is_batch else probabilities[0]

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "An actor follows its agent, and so cannot be copied. Copy the agent, and take its actor."
        )

    def reset(self, which: Any = None) -> None:
        """Call it when an episode starts. In a batch, `which` marks the rows whose episodes do."""
        if which is None:
            self._state = None
        elif self._state is not None:
            self._state = self._state.copy()
            self._state[which] = 0

    def go_on(self, packed: np.ndarray, masks: np.ndarray | None, starts: np.ndarray | None) -> np.ndarray:
        """For acktr's own environments, whose observations are packed and checked already."""
        self.reset(starts)
        return self._act(packed, masks)

    def _checked(self, observation: Any) -> tuple[np.ndarray, bool]:
        """It as a packed batch, and whether it was a batch."""
        observations = self._policy.observations
        batch = observations.batch_shape(observation)
        packed = observations.pack(observation, batch).reshape(-1, *observations.shape)
        if packed.dtype.kind == "f" and not np.isfinite(packed).all():
            raise InputError("The observation is not finite.")
        if stray := observations.stray(packed):
            raise InputError(stray[1])
        return packed, bool(batch)

    def _memory(self, count: int) -> np.ndarray:
        policy = self._policy
        state = self._state if self._state is not None and policy.state_size else policy.blank_state(count)
        if len(state) != count:
            raise InputError(f"This actor remembers {len(state)} episodes, not {count}. Call reset first.")
        return state

    def _act(self, packed: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        policy, state = self._policy, self._memory(len(packed))
        behaviour = policy.behaviour()
        seen = behaviour.forward(policy.preprocessor.prepare(packed), state, policy.recurrent)
        self._state, noise = seen.state, 0 if self._rng is None else behaviour.noise(self._rng, len(packed))
        return behaviour.decode(behaviour.choose(seen.outputs, noise, masks))


def masks_for(policy: ActorCritic, action_mask: Any, count: int) -> np.ndarray | None:
    """[count, logits], from what the user passed. True allows every action."""
    if action_mask is None and policy.masked:
        raise InputError(
            "This policy was trained under action masks, and would choose illegal actions without one. "
            "Pass the environment's as action_mask=, or True to allow all."
        )
    is_free = action_mask is None or action_mask is True
    return None if is_free else policy.actions.checked_masks(action_mask, count)
