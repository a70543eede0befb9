"""`acktr eval`: scores a trained agent."""

import json
import statistics
from typing import Any

from acktr.cli.flags import Subcommands, add_command
from acktr.cli.setting_flags import syntax_of
from acktr.cli.trained_agent import add_episode_flags, load_agent, show_score
from acktr.config.descriptions import range_of
from acktr.config.metadata import without_markup
from acktr.errors import require_range
from acktr.runtime.output import say


def add_eval_command(commands: Subcommands) -> None:
    summary = "Score a trained agent on fresh episodes."
    parser = add_command(commands, "eval", _evaluate, summary, "AGENT", "Example: acktr eval runs/pole")
    flags = add_episode_flags(parser, episodes=10, step_limit="the environment's time limit, or else 30000")
    flags.add_argument(
        "--backend",
        help=f"Choose what steps the environments: {without_markup(range_of('backend'))}. [auto]",
        **syntax_of("backend"),
    )
    parser.set_defaults(backend="auto")
    flags.add_argument(
        "--json",
        action="store_true",
        dest="as_json",
        help="Print the result as JSON, with the keys mean, std, episodes, returns and ci95.",
    )


def _evaluate(
    episodes: int, seed: int, max_steps: int | None, sample: bool, backend: str, as_json: bool, **source: Any
) -> None:
    from acktr.acting.evaluation import confidence_interval

    require_range("episodes", episodes, 1)
    returns = load_agent(**source).evaluate(
        episodes, seed=seed, deterministic=not sample, backend=backend, max_steps=max_steps
    )
    mean, std, interval = statistics.fmean(returns), statistics.pstdev(returns), confidence_interval(returns)
    if as_json:
        result = {"mean": mean, "std": std, "episodes": len(returns), "returns": returns, "ci95": interval}
        say(json.dumps(result))
    elif interval:
        low, high = map(show_score, interval)
        say(
            f"Mean return {show_score(mean)} over {len(returns)} episodes "
            f"(95% interval {low} to {high}, std {show_score(std)})."
        )
    else:
        say(f"Return {show_score(mean)} in one episode.")
