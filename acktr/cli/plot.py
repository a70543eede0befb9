"""`acktr plot`: draws learning curves."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from acktr.cli.flags import Subcommands, add_command, count
from acktr.runtime.files import user_path
from acktr.runtime.output import say


def add_plot_command(commands: Subcommands) -> None:
    summary = "Draw the learning curves and diagnostics of runs."
    example = "Example: acktr plot runs/pole --out pole.png"
    flags = add_command(commands, "plot", _plot, summary, "PATH [PATH ...]", example).add_argument_group(
        "The plot"
    )
    flags.add_argument(
        "paths",
        metavar="PATH",
        type=user_path,
        nargs="+",
        help="Draw this run folder, the runs in this folder, or this CSV log. "
        "Runs that differ only in their seed share one curve.",
    )
    flags.add_argument(
        "--out",
        type=user_path,
        default=Path("curves.png"),
        metavar="FILE",
        help="Write the curves to this .png, .svg or .pdf, and the diagnostics beside it. [%(default)s]",
    )
    flags.add_argument(
        "--x",
        choices=("steps", "time"),
        default="steps",
        help="Draw the returns against this quantity. [%(default)s]",
    )
    flags.add_argument(
        "--window",
        type=count,
        default=100,
        metavar="N",
        help="Average the return over this many episodes. [%(default)s]",
    )


def _plot(paths: Sequence[Path], out: Path, x: Literal["steps", "time"], window: int) -> None:
    from acktr.plotting import plots

    say(f"Wrote {' and '.join(map(str, plots.plot(paths, out, x, window)))}.")
