"""How far each call of `learn` trains, and which total the schedules follow meanwhile."""

from typing import NamedTuple

_OPEN_END = 1.5  # times the steps so far. Short calls then get a third of the first KL bound, however many.


class Stint(NamedTuple):
    end: int  # the step at which this call ends
    total: int  # that at which the run does, unless it is extended again
    budget: int  # that at which the schedules run out


def plan_stint(more: int, asked: int, done: int, total: int, budget: int) -> Stint:
    """`more` steps follow the `asked` ones, of which `done` is the rounding up to whole rollouts.

    A `budget` of 0 means that the `total` is only a preset's. Within a real one, calls add up to a single
    call. Beyond it, the run's end is unknown, and a schedule that ran out in each call would stop learning.
    """
    if budget and asked + more <= total:
        return Stint(asked + more, total, max(budget, total))
    end = max(asked + more, done + 1)
    return Stint(end, end, max(end, int(_OPEN_END * done)))
