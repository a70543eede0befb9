"""What `eval`, `play` and `export` have in common: they open a trained agent."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from acktr.cli.flags import Parser, count
from acktr.cli.setting_flags import syntax_of
from acktr.runtime.files import user_path

if TYPE_CHECKING:
    from acktr.agent import ACKTR


def add_agent_flags(parser: Parser) -> argparse._ArgumentGroup:
    """Those that `load_agent` takes."""
    flags = parser.add_argument_group("The agent")
    flags.add_argument(
        "path",
        metavar="AGENT",
        type=user_path,
        help="Open this run folder at its latest checkpoint, or this saved agent, such as a run's best.zip.",
    )
    flags.add_argument("--env", help="Use this environment in place of the one that the agent trained on.")
    flags.add_argument(
        "--network",
        metavar="MODULE:FUNCTION",
        help="Say where your network function is, if it has moved or had no import path.",
    )
    return flags


def add_episode_flags(parser: Parser, episodes: int, step_limit: str) -> argparse._ArgumentGroup:
    """With those of the agent that plays them."""
    add_agent_flags(parser).add_argument(
        "--env-kwargs", help="Override these arguments of the environment.", **syntax_of("env_kwargs")
    )
    flags = parser.add_argument_group("The episodes")
    flags.add_argument(
        "--episodes", type=count, default=episodes, metavar="N", help="Play this many episodes. [%(default)s]"
    )
    flags.add_argument(
        "--seed", type=count, default=0, metavar="N", help="Derive the episodes from this seed. [%(default)s]"
    )
    flags.add_argument(
        "--max-steps",
        type=count,
        metavar="N",
        help=f"Cut an episode off after this many steps. [{step_limit}]",
    )
    flags.add_argument(
        "--sample", action="store_true", help="Sample actions instead of taking the likeliest."
    )
    return flags


def load_agent(path: Path, env: str | None, network: str | None, **settings: Any) -> ACKTR:
    from acktr.agent import ACKTR

    return ACKTR.load(path, env, network, **settings)
