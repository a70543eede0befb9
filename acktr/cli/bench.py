"""`acktr bench`: runs a suite of tasks."""

import argparse
import math
from collections.abc import Sequence
from typing import Any

from acktr.bench.suites import DEFAULT, FIRST_SEED, SEEDS, SUITES
from acktr.cli.flags import KeysAndValues, Parser, Subcommands, add_command, count
from acktr.cli.setting_flags import FULL_LEGEND, flag_of, full_help, syntax_of
from acktr.config.metadata import SettingGroup
from acktr.config.presets import PRESETS
from acktr.config.settings import ABOUT, FIELDS
from acktr.errors import InputError
from acktr.runtime.files import user_path

_KEYWORDS = {"env_kwargs", "eval_env_kwargs"}
_SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend"}
_ABLATIONS = """\
Every setting of acktr train but the seed is a flag here too. Give it several values to compare them. \
For layer sizes or a switch, repeat the flag:
  acktr bench quick --gae-lambda 0.8 0.95
  acktr bench quick --hidden-sizes 64 64 --hidden-sizes 256
  acktr bench quick --measure-kl --no-measure-kl
--env-kwargs and --wrappers apply to all runs, and --steps replaces the suite's."""


def add_bench_command(commands: Subcommands, shows_all: bool) -> None:
    summary = "Run a suite of tasks, and compare with the published scores."
    ending = f"{_ABLATIONS}\n\n{FULL_LEGEND}" if shows_all else _ABLATIONS
    parser = add_command(commands, "bench", _bench, summary, "SUITE", ending)
    parser.add_argument("--help-all", action="help", help="show it with all the settings")
    _add_run_flags(parser)
    _add_report_flags(parser)
    groups = {group: parser.add_argument_group(group.value) for group in SettingGroup}
    for name, about in ABOUT.items():
        if name != "seed":
            flags, syntax = _taking_several_values(name)
            text = full_help(name) if shows_all else argparse.SUPPRESS
            groups[about.group].add_argument(*flags, help=text, **syntax)


def _add_run_flags(parser: Parser) -> None:
    flags = parser.add_argument_group("The suite")
    suites = [f"{name}: {len(suite.tasks)} tasks of {suite.steps:,} steps" for name, suite in SUITES.items()]
    flags.add_argument(
        "suite", metavar="SUITE", choices=SUITES, help="\n  ".join(["Run one of these suites:", *suites])
    )
    flags.add_argument("--tasks", metavar="ENV", help="Run these tasks in place of the suite's.", **_SEVERAL)
    flags.add_argument(
        "--preset",
        "--presets",
        dest="presets",
        choices=(DEFAULT, *PRESETS),
        metavar="NAME",
        help=f"Run each task with each of these presets: {', '.join(PRESETS)}, "
        f"or {DEFAULT} for the one that acktr train would choose. [the suite's]",
        **_SEVERAL,
    )
    flags.add_argument(
        "--seeds", type=count, default=SEEDS, metavar="N", help="Run each with this many seeds. [%(default)s]"
    )
    flags.add_argument(
        "--first-seed",
        type=count,
        default=FIRST_SEED,
        metavar="N",
        help="Count the seeds from this one. [%(default)s]",
    )
    flags.add_argument(
        "--jobs", type=count, metavar="N", help="Train this many runs at a time. [one for each core]"
    )
    flags.add_argument("--ray-address", metavar="HOST:PORT", help="Spread the runs over this Ray cluster.")


def _add_report_flags(parser: Parser) -> None:
    flags = parser.add_argument_group("The report")
    flags.add_argument(
        "--out",
        type=user_path,
        metavar="DIR",
        help="Keep the runs and the report in this folder. The same command continues a suite that was "
        "stopped. [runs/bench-SUITE]",
    )
    flags.add_argument(
        "--threshold",
        dest="thresholds",
        type=threshold,
        default=[],
        metavar="ENV=SCORE",
        help="Report how many steps a task takes to reach this score.",
        **_SEVERAL,
    )
    flags.add_argument(
        "--report-only", action="store_true", help="Run nothing, and write the report again from DIR/results."
    )


def _taking_several_values(name: str) -> tuple[list[str], dict[str, Any]]:
    """A setting's flags, and their keywords of `add_argument`."""
    flags, syntax = [flag_of(name)], syntax_of(name)
    if FIELDS[name].type is bool:
        return [*flags, flag_of(f"no_{name}")], syntax | {"action": _Switches, "nargs": 0}
    if syntax.get("action") is KeysAndValues:  # as pairs, so that a repeated key shows
        return flags, syntax | {"action": "extend"}
    if "nargs" in syntax:
        return flags, {"action": "append"} | syntax
    return flags, syntax | _SEVERAL


class _Switches(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        is_on = option_string == flag_of(self.dest)
        setattr(namespace, self.dest, [*getattr(namespace, self.dest, []), is_on])


def threshold(text: str) -> tuple[str, float]:
    """argparse shows this function's name in its errors."""
    task, _, score = text.rpartition("=")
    if not (task and math.isfinite(float(score))):
        raise ValueError
    return task, float(score)


def _bench(thresholds: Sequence[tuple[str, float]], **options: Any) -> None:
    from acktr.bench.command import bench

    values = {name: options.pop(name) for name in FIELDS if name in options}
    for name in _KEYWORDS & set(values):
        if len(dict(values[name])) < len(values[name]):
            raise InputError(
                f"{flag_of(name)} takes one value for each key. Repeat the command for each value."
            )
        values[name] = dict(values[name])
    for name in {*_KEYWORDS, "wrappers"} & set(values):  # these add up, and make no ablation
        values[name] = [values[name]]
    bench(thresholds=dict(thresholds), values=values, **options)
