"""SAC with its library's defaults, from Stable-Baselines3 or from SBX: sac.py LIBRARY ENV SEED STEPS"""

import importlib
import sys

from stable_baselines3.common.callbacks import BaseCallback
from turns import Turns

library, name, seed, steps = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
turns = Turns()


class TakeTurns(BaseCallback):
    def _on_step(self) -> bool:
        turns.record(info["episode"]["r"] for info in self.locals["infos"] if "episode" in info)
        if self.model._n_updates:
            turns.after_update(self.model.num_timesteps)
        return True


importlib.import_module(library).SAC("MlpPolicy", name, seed=seed).learn(steps, callback=TakeTurns())
