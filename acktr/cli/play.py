"""`acktr play`: shows or records a trained agent."""

from collections.abc import Mapping
from typing import Any

from acktr.cli.trained import load_agent, show_score
from acktr.runtime.output import say


def run_play(sample: bool, source: Mapping[str, Any], **options: Any) -> None:
    from acktr.acting.play import require_screen_or_encoder

    require_screen_or_encoder(options["video"])
    returns = load_agent(source).play(deterministic=not sample, **options)
    say(
        f"Returns: {'; '.join(map(show_score, returns))}."
        + (f" Wrote {options['video']}." if options["video"] else "")
    )
