"""Three agents learn to meet, with one policy between them. It needs the pettingzoo extra.

python examples/rendezvous.py
cd examples && acktr train rendezvous:Rendezvous --steps 2e4 --info-keys spread
"""

from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from acktr import ACKTR

_STEPS = 20
_MOVES = 0.1 * np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])
_OBSERVATIONS = spaces.Box(-np.inf, np.inf, (2,), np.float32)
_ACTIONS: spaces.Space[Any] = spaces.Discrete(len(_MOVES))


class Rendezvous(ParallelEnv):
    """Each agent sees where the centre of the group lies from it. All pay for the group's spread."""

    def __init__(self, agents: int = 3) -> None:
        self.metadata, self.render_mode = {"name": "rendezvous"}, None
        self.possible_agents = [f"walker_{number}" for number in range(agents)]
        self._rng = np.random.default_rng()

    def observation_space(self, agent: str) -> spaces.Box:
        return _OBSERVATIONS

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return _ACTIONS

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self.agents, self._steps = list(self.possible_agents), 0
        self._places = self._rng.uniform(-1, 1, (len(self.agents), 2))
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, int]) -> tuple[dict[str, Any], ...]:
        self._places += _MOVES[[actions[agent] for agent in self.agents]]
        self._steps += 1
        seen, is_over = self._observe(), self._steps == _STEPS
        spread = float(np.mean([np.linalg.norm(offset) for offset in seen.values()]))
        shared = -spread, False, is_over, {"spread": spread, "is_success": spread < 0.15}
        rewards, terminations, truncations, infos = (dict.fromkeys(self.agents, value) for value in shared)
        self.agents = [] if is_over else self.agents
        return seen, rewards, terminations, truncations, infos

    def _observe(self) -> dict[str, Any]:
        offsets = (self._places.mean(axis=0) - self._places).astype(np.float32)
        return dict(zip(self.agents, offsets, strict=True))


def main(steps: int = 20_000) -> float:
    agent = ACKTR(Rendezvous, info_keys=["spread"]).learn(steps, verbose=True)

    env = Rendezvous()  # to use the policy, ask it once for each agent
    observations, _ = env.reset(seed=0)
    while env.agents:
        observations, *_, infos = env.step({name: agent.predict(observations[name]) for name in env.agents})
    print(f"One game ended with a spread of {infos['walker_0']['spread']:.2f}.")

    success_rate = agent.evaluate(50).success_rate
    print(f"They met in {success_rate:.0%} of 50 games.")
    return success_rate


if __name__ == "__main__":
    main()
