"""The `acktr` command. A subcommand imports its libraries only when it runs, so that `--help` is quick."""

import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from acktr.cli.bench import add_bench_command
from acktr.cli.evaluate import add_eval_command
from acktr.cli.export import add_export_command
from acktr.cli.flags import Parser
from acktr.cli.play import add_play_command
from acktr.cli.plot import add_plot_command
from acktr.cli.train import add_train_command, train_as_baselines
from acktr.cli.tune import add_tune_command
from acktr.errors import EXPECTED, CurvatureWarning, InputError, RunWarning
from acktr.runtime.output import say

__all__ = ["main"]

_FIRST_STEPS = """\
To begin:
  acktr train CartPole-v1 --steps 1e5 --out runs/pole
  acktr eval runs/pole

acktr COMMAND --help explains each command."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done, 1 failed, 2 wrong input, 130 after SIGINT. SIGTERM exits with 143."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _one_line(warnings.showwarning)
            _run(sys.argv[1:] if arguments is None else list(arguments))
    except EXPECTED as error:
        say(f"acktr: {error}", sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except MemoryError:
        say("acktr: Out of memory. Lower num_envs, rollout_steps or the network's size.", sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _run(arguments: list[str]) -> None:
    words = {word.partition("=")[0] for word in arguments}
    if arguments[:1] == ["train"] and "--alg" in words and not words & {"-h", "--help", "--help-all"}:
        train_as_baselines(arguments[1:])
    else:
        flags = vars(_parser(shows_all="--help-all" in words).parse_args(arguments))
        flags.pop("command")(**flags)


def _parser(shows_all: bool) -> Parser:
    parser = Parser(
        prog="acktr",
        description="Train reinforcement-learning agents with ACKTR: natural-gradient steps, "
        "computed with K-FAC, in a trust region.",
        epilog=_FIRST_STEPS,
    )
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    add_train_command(commands, shows_all)
    add_eval_command(commands)
    add_play_command(commands)
    add_plot_command(commands)
    add_export_command(commands)
    add_tune_command(commands)
    add_bench_command(commands, shows_all)
    return parser


def _one_line(usual: Callable[..., None]) -> Callable[..., None]:
    def show(message: Any, category: type[Warning], *place: Any) -> None:
        if issubclass(category, RunWarning | CurvatureWarning):
            say(f"acktr: {message}", sys.stderr)
        else:
            usual(message, category, *place)

    return show
