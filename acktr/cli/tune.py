"""`acktr tune`: searches for better settings."""

import argparse
import importlib.util
from pathlib import Path
from typing import Any

from acktr.cli.flags import Subcommands, add_command, count
from acktr.cli.setting_flags import flag_of, syntax_of
from acktr.config.files import is_complete, read_config
from acktr.config.presets import PRESETS
from acktr.config.settings import ABOUT
from acktr.errors import InputError, missing_extra, require_range
from acktr.runtime.files import user_path

_MOST_TRIALS, _MOST_JOBS, _MOST_RERUNS = 10_000, 1024, 100
_ENDING = """\
Every setting of acktr train is a flag here too. It holds in all trials, and is not searched.
Example: acktr tune Pendulum-v1 --trials 30 --steps 3e4 --out tuned"""


def add_tune_command(commands: Subcommands) -> None:
    summary = "Search for the settings that suit a task."
    parser = add_command(commands, "tune", _tune, summary, "ENV --steps N --out DIR", _ENDING)
    flags = parser.add_argument_group("The search")
    flags.add_argument("env", metavar="ENV", nargs="?", help="Tune on this environment, named as for train.")
    flags.add_argument("--steps", help="Train each trial for this many steps.", **syntax_of("steps"))
    flags.add_argument(
        "--out",
        type=user_path,
        required=True,
        metavar="DIR",
        help="Keep the study and best.toml here. The same command continues it.",
    )
    flags.add_argument(
        "--space", type=user_path, metavar="FILE", help="Search this TOML file's ranges. [the preset's]"
    )
    flags.add_argument(
        "--score",
        choices=("return", "success_rate"),
        default="return",
        metavar="NAME",
        help="Maximise the return or the success_rate. [%(default)s]",
    )
    for name, default, text in (
        ("trials", 30, "Try this many settings in all."),
        ("episodes", 20, "Score each run on this many episodes."),
        ("finalists", 3, "Score this many of the best trials again."),
        ("seeds", 3, "Give each finalist, and the defaults, this many fresh seeds."),
    ):
        flags.add_argument(f"--{name}", type=count, default=default, metavar="N", help=f"{text} [{default}]")
    flags.add_argument(
        "--jobs", type=count, metavar="N", help="Train this many runs at a time. [one for each core]"
    )
    flags.add_argument("--config", type=user_path, metavar="FILE", help="Read fixed settings from this file.")
    flags.add_argument(
        "--preset", choices=PRESETS, default=argparse.SUPPRESS, metavar="NAME", help="Tune this recipe."
    )
    for name in ABOUT.keys() - {"steps"}:
        flags.add_argument(flag_of(name), help=argparse.SUPPRESS, **syntax_of(name))


def _tune(
    env: str | None,
    out: Path,
    space: Path | None,
    score: str,
    trials: int,
    episodes: int,
    finalists: int,
    seeds: int,
    jobs: int | None,
    config: Path | None,
    **flags: Any,
) -> None:
    require_range("trials", trials, 1, _MOST_TRIALS)
    require_range("episodes", episodes, 1)
    require_range("finalists", finalists, 1, _MOST_RERUNS)
    require_range("seeds", seeds, 1, _MOST_RERUNS)
    require_range("jobs", jobs, 1, _MOST_JOBS)
    written = read_config(config) if config else {}
    if is_complete(written):
        raise InputError(f"{config} fixes every setting, which leaves none to search. List only your own.")
    named = written.pop("env", None)
    if not (env := env or named) or "steps" not in written | flags:
        raise InputError(f"Name an environment and the steps of a trial. {_ENDING.splitlines()[-1]}")
    if not importlib.util.find_spec("optuna"):
        raise missing_extra("acktr tune", "tune")

    from acktr.tuning.command import tune
    from acktr.tuning.plan import StudyPlan

    tune(StudyPlan.of(env, written | flags, space, score, episodes), out, trials, finalists, seeds, jobs)
