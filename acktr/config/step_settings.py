"""The settings that the actor's optimizer and the critic's each have for themselves."""

from typing import NamedTuple, Self

from acktr.config.settings import Optimizer, Settings


class StepSettings(NamedTuple):
    """Every zero that stands for another setting's value is resolved here."""

    optimizer: Optimizer
    learning_rate: float
    max_kl: float
    measure_kl: bool
    momentum: float
    damping: float
    weight_decay: float
    stats_decay: float
    estimation_mode: str
    cold_steps: int
    cold_learning_rate: float | None  # None for the learning rate

    @classmethod
    def of_actor(cls, settings: Settings, largest_factor: int) -> Self:
        return cls(
            optimizer=settings.optimizer,
            learning_rate=settings.learning_rate,
            max_kl=settings.max_kl,
            # A factor that keeps only its diagonal predicts far too low a KL, so the real one is needed.
            measure_kl=settings.measure_kl or largest_factor > settings.max_factor_size,
            momentum=settings.momentum,
            damping=settings.damping,
            weight_decay=0.0,
            stats_decay=settings.stats_decay,
            estimation_mode=settings.estimation_mode,
            cold_steps=settings.cold_steps,
            cold_learning_rate=_cold_rate(settings.cold_steps, settings.cold_learning_rate),
        )

    @classmethod
    def of_critic(cls, settings: Settings) -> Self:
        cold_steps = settings.critic_cold_steps or settings.cold_steps
        return cls(
            optimizer=settings.critic_optimizer,
            learning_rate=settings.critic_learning_rate,
            max_kl=settings.critic_max_kl,
            measure_kl=False,
            momentum=settings.critic_momentum,
            damping=settings.critic_damping or settings.damping,
            weight_decay=settings.critic_weight_decay,
            stats_decay=settings.critic_stats_decay or settings.stats_decay,
            # With one output, the exact Gauss-Newton matrix takes a single pass. Replay's critics have many.
            estimation_mode="gradients" if settings.replay else "exact",
            cold_steps=cold_steps,
            cold_learning_rate=_cold_rate(cold_steps, settings.critic_cold_learning_rate),
        )


def _cold_rate(cold_steps: int, rate: float) -> float | None:
    """A preset's rate is dropped if the run has turned its cold start off."""
    return rate if cold_steps and rate else None
