"""`acktr plot`: draws learning curves."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from acktr.runtime.output import say


def run_plot(paths: Sequence[Path], **options: Any) -> None:
    from acktr.plotting import plots

    say(f"Wrote {' and '.join(map(str, plots.plot(paths, **options)))}.")
