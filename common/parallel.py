"""PettingZoo's parallel environments. One policy plays every agent, and each agent is a row of the batch."""

from collections.abc import Callable, Mapping, MutableSequence, Sequence
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from acktr.common.infos import Figures
from acktr.common.serial import OwnEnvironments, SerialEnvironments
from acktr.common.vector import EnvironmentFault, Interface, Step
from acktr.errors import InputError


class ParallelLike(Protocol):
    possible_agents: list[Any]


def is_parallel(env: Any) -> bool:
    """Told by PettingZoo's interface, so that acktr need not import it."""
    if isinstance(env, type | gym.Env | gym.vector.VectorEnv) or not hasattr(env, "possible_agents"):
        return False
    if hasattr(type(env), "agent_iter"):
        raise InputError(
            "In this PettingZoo environment the agents take turns. Pass its parallel_env, or convert it with "
            "pettingzoo.utils.aec_to_parallel or turn_based_aec_to_parallel."
        )
    return True


def shared_spaces(env: Any) -> list[Any]:
    """The observation space and the action space, which one policy needs to be the same for all agents."""
    if not env.possible_agents:
        raise InputError("The environment's possible_agents is empty.")
    first, *others = env.possible_agents
    for kind in ("observation", "action"):
        space_of = getattr(env, f"{kind}_space")
        for other in others:
            if space_of(other) != space_of(first):
                pad = "pad_observations_v0" if kind == "observation" else "pad_action_space_v0"
                raise InputError(
                    f"The agents share one policy, but {first} has the {kind} space {space_of(first)} and "
                    f"{other} has {space_of(other)}. Make them equal in a factory, as SuperSuit's {pad} does."
                )
    return [env.observation_space(first), env.action_space(first)]


def mask_of(observation: Any, info: Mapping[str, Any]) -> Any:
    """PettingZoo's environments keep an agent's action mask in either."""
    in_observation = observation.get("action_mask") if isinstance(observation, Mapping) else None
    return info.get("action_mask", in_observation)


class ParallelEnvironments(OwnEnvironments):
    """An agent's row is idle while it is out of its game. A game restarts when no agent is left."""

    idles = True

    def __init__(
        self,
        factory: Callable[[], Any],
        interface: Interface,
        seeds: Sequence[int],
        owned: bool = True,
        busy: MutableSequence[int] | None = None,
    ) -> None:
        super().__init__(factory, interface, seeds, owned, busy)
        self._present = np.zeros(self.count, bool)
        self._latest = np.zeros((self.count, *interface.observations.shape), interface.observations.dtype)
        self._legal = np.ones((self.count, interface.actions.size), bool)
        self._has_masks = False

    def reset(self) -> np.ndarray:
        return self._begin(dict(enumerate(self._seeds[:: self.seats])))

    def restart(self, which: np.ndarray) -> np.ndarray:
        return self._begin(dict.fromkeys((np.flatnonzero(which) // self.seats).tolist()))[which]

    def step(self, actions: np.ndarray) -> Step:
        idle, final, rewards = ~self._present, self._latest.copy(), np.zeros(self.count)
        terminated, truncated = np.zeros((2, self.count), bool)
        figures: dict[int, Figures] = {}
        try:
            for game, env in enumerate(self._envs):
                acting = {agent: row for agent, row in self._rows(game).items() if self._present[row]}
                seen, paid, *flags, infos = env.step(
                    {a: self._action(actions, row) for a, row in acting.items()}
                )
                for agent, row in acting.items():
                    rewards[row] = paid.get(agent, 0)
                    terminated[row], truncated[row] = (flag.get(agent, False) for flag in flags)
                    terminated[row] |= agent not in env.agents and not truncated[row]
                    ended = terminated[row] or truncated[row]
                    if ended and agent in seen:
                        final[row] = self._interface.observations.pack(seen[agent])
                    if found := self._infos.read(infos.get(agent, {}), ended):
                        figures[row] = found
                left = [a for a in env.agents if a not in acting or not (terminated | truncated)[acting[a]]]
                if left:
                    self._note(game, left, seen, infos)
                else:
                    self._start(game, None)
        except Exception as error:
            raise EnvironmentFault.caused_by(error, self._busy[0]) from error
        return Step(self._shown(), rewards, terminated, truncated, final, idle=idle, figures=figures)

    def _rows(self, game: int) -> dict[Any, int]:
        self._busy[0] = game * self.seats
        return {agent: game * self.seats + seat for seat, agent in enumerate(self._interface.agents)}

    def _begin(self, seeds: Mapping[int, int | None]) -> np.ndarray:
        try:
            for game, seed in seeds.items():
                self._start(game, seed)
        except Exception as error:
            raise EnvironmentFault.caused_by(error, self._busy[0]) from error
        return self._shown()

    def _start(self, game: int, seed: int | None) -> None:
        self._busy[0], env = game * self.seats, self._envs[game]
        seen, infos = env.reset(seed=seed)
        if not env.agents:
            raise InputError("Its list of agents is empty after reset.")
        self._note(game, env.agents, seen, infos)

    def _note(self, game: int, agents: Sequence[Any], seen: Mapping[Any, Any], infos: Any) -> None:
        """What the agents that are in the game choose their next actions from."""
        for agent, row in self._rows(game).items():
            self._present[row], self._legal[row] = agent in agents, True
            if self._present[row]:
                self._latest[row] = self._interface.observations.pack(seen[agent])
                mask = mask_of(seen[agent], infos.get(agent, {})) if self._interface.masked else None
                if mask is not None:
                    self._legal[row], self._has_masks = self._interface.actions.checked_mask(mask), True

    def _shown(self) -> np.ndarray:
        self.masks = self._legal.copy() if self._has_masks else None
        return self._latest.copy()


def own_environments(interface: Interface) -> type[OwnEnvironments]:
    """The kind that steps such environments in this process."""
    return ParallelEnvironments if interface.agents else SerialEnvironments
