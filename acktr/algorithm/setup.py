"""What the parts of a learner have in common."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from acktr.common.stopwatch import Stopwatch
from acktr.config.settings import Settings
from acktr.policies import ActorCritic
from acktr.runtime.graphs import QuickFunction
from acktr.runtime.team import ALONE, Team

_XLA_PAYS_AFTER = 200  # updates


@dataclass(frozen=True)
class Setup:
    policy: ActorCritic
    settings: Settings
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    team: Team = ALONE

    @property
    def uses_xla(self) -> bool:
        """Without convolutions, XLA wins back its time only on a recurrent cell, in a long run.

        With them it is slower, and it cannot call out to a team.
        """
        is_long = self.settings.steps > _XLA_PAYS_AFTER * self.settings.batch_size
        return self.policy.is_mlp and self.policy.recurrent and is_long and self.team.size == 1

    def graph(self, function: Callable[..., Any], jit_compile: bool = False) -> QuickFunction:
        """On a small MLP, TensorFlow's graph optimizer would not win back its time either."""
        return QuickFunction(function, jit_compile, optimize=self.uses_xla or not self.policy.is_mlp)
