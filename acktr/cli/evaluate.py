"""`acktr eval`: scores a trained agent."""

import json
import math
import statistics
from typing import Any

from acktr.cli.flags import Subcommands, add_command
from acktr.cli.setting_flags import syntax_of
from acktr.cli.trained_agent import add_episode_flags, load_agent
from acktr.config.descriptions import range_of
from acktr.config.metadata import without_markup
from acktr.errors import require_range
from acktr.runtime.output import say, show_number


def add_eval_command(commands: Subcommands) -> None:
    summary = "Score a trained agent on fresh episodes."
    parser = add_command(commands, "eval", _evaluate, summary, "AGENT", "Example: acktr eval runs/pole")
    flags = add_episode_flags(parser, episodes=10, step_limit="the environment's time limit, or else 30000")
    flags.add_argument(
        "--backend",
        help=f"Choose what steps the environments: {without_markup(range_of('backend'))}. [auto]",
        **syntax_of("backend"),
    )
    flags.add_argument(
        "--info-keys", help="Also average these numbers from info. [the run's]", **syntax_of("info_keys")
    )
    parser.set_defaults(backend="auto")
    flags.add_argument(
        "--json",
        action="store_true",
        dest="as_json",
        help="Print the result as JSON, with the keys mean, std, episodes, returns, ci95, "
        "and any success_rate and info.",
    )


def _evaluate(
    episodes: int, seed: int, max_steps: int | None, sample: bool, backend: str, as_json: bool, **source: Any
) -> None:
    from acktr.acting.evaluation import confidence_interval

    require_range("episodes", episodes, 1)
    agent = load_agent(**source)
    returns = agent.evaluate(
        episodes, seed=seed, deterministic=not sample, backend=backend, max_steps=max_steps
    )
    mean, std, interval = statistics.fmean(returns), statistics.pstdev(returns), confidence_interval(returns)
    success = None if math.isnan(returns.success_rate) else returns.success_rate
    info = {key: returns.info.get(key) for key in agent.settings.info_keys}
    if as_json:
        result = {"mean": mean, "std": std, "episodes": len(returns), "returns": returns, "ci95": interval}
        result |= {} if success is None else {"success_rate": success}
        say(json.dumps(result | {"info": info} if info else result))
        return
    if interval:
        low, high = map(show_number, interval)
        say(
            f"Mean return {show_number(mean)} over {len(returns)} episodes "
            f"(95% interval {low} to {high}, std {show_number(std)})."
        )
    else:
        say(f"Return {show_number(mean)} in one episode.")
    if success is not None:
        say(f"Success rate {success:.0%}.")
    for key, value in info.items():
        say(
            f"No episode's info had a number for {key}."
            if value is None
            else f"Mean {key} {show_number(value)}."
        )
