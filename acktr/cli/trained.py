"""What the commands that take a trained agent have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from acktr.agent import ACKTR


def load_agent(source: Mapping[str, Any]) -> ACKTR:
    from acktr.agent import ACKTR

    return ACKTR.load(**source)


def show_score(value: float) -> str:
    return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.3g}"
