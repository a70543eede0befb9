"""`acktr eval`: scores a trained agent."""

import json
import statistics
from collections.abc import Mapping
from typing import Any

from acktr.cli.trained import load_agent, show_score
from acktr.errors import require_range
from acktr.runtime.output import say


def run_eval(as_json: bool, sample: bool, source: Mapping[str, Any], **options: Any) -> None:
    from acktr.acting.evaluation import confidence_interval

    require_range("episodes", options["episodes"], 1)
    returns = load_agent(source).evaluate(deterministic=not sample, **options)
    mean, std, interval = statistics.fmean(returns), statistics.pstdev(returns), confidence_interval(returns)
    if as_json:
        say(
            json.dumps(
                {"mean": mean, "std": std, "episodes": len(returns), "returns": returns, "ci95": interval}
            )
        )
    elif interval:
        low, high = map(show_score, interval)
        say(
            f"Mean return {show_score(mean)} over {len(returns)} episodes "
            f"(95% interval {low} to {high}, std {show_score(std)})."
        )
    else:
        say(f"Return {show_score(mean)} in one episode.")
