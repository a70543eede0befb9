"""`acktr train`: starts a run, or continues one."""

from __future__ import annotations

import argparse
import shlex
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from acktr.cli.flags import Subcommands, add_command, number
from acktr.cli.setting_flags import BRIEF_LEGEND, FULL_LEGEND, brief_help, flag_of, full_help, syntax_of
from acktr.common.stopwatch import PHASES
from acktr.config.files import is_complete, read_config
from acktr.config.metadata import SettingGroup
from acktr.config.presets import PRESETS, unadapted
from acktr.config.settings import ABOUT, ADJUSTABLE
from acktr.config.values import checked_settings
from acktr.errors import InputError, require_range
from acktr.runtime.files import user_path
from acktr.runtime.output import say

if TYPE_CHECKING:
    from acktr.agent import ACKTR

_BRIEF_ENDING = f"{BRIEF_LEGEND}\nExample: acktr train CartPole-v1 --steps 1e5 --out runs/pole"
_FULL_ENDING = f"{FULL_LEGEND}\n\nWith --alg=acktr, the flags are those of OpenAI baselines instead."


def add_train_command(commands: Subcommands, shows_all: bool) -> None:
    """Every flag works either way. `shows_all` only decides which of them the help shows."""
    ending = _FULL_ENDING if shows_all else _BRIEF_ENDING
    parser = add_command(commands, "train", _train, "Train an agent, or continue a run.", "ENV", ending)
    parser.add_argument(
        "--help-all", action="help", help="show it with every flag, its range and its presets"
    )
    groups = {group: parser.add_argument_group(group.value) for group in SettingGroup}
    _add_run_flags(groups[SettingGroup.RUN], shows_all)
    for name, about in ABOUT.items():
        text = full_help(name) if shows_all else brief_help(name)
        groups[about.group].add_argument(flag_of(name), help=text, **syntax_of(name))


def _add_run_flags(flags: argparse._ArgumentGroup, shows_all: bool) -> None:
    """Those that are no settings, since a run does not store them."""

    def text(brief: str = "", full: str = "") -> str:
        return f"{brief} {full}".strip() if shows_all else brief or argparse.SUPPRESS

    flags.add_argument(
        "env",
        metavar="ENV",
        nargs="?",
        help="Train on this Gymnasium id, such as CartPole-v1, or on your own module:id or module:factory.",
    )
    flags.add_argument(
        "--out", type=user_path, metavar="DIR", help="Keep the run here. [a new folder under runs/]"
    )
    flags.add_argument(
        "--resume",
        type=user_path,
        nargs="?",
        const=True,
        default=False,
        metavar="DIR",
        help=text("Continue the run in DIR, or in --out.", "With ENV, start one if there is none."),
    )
    flags.add_argument(
        "--env",
        dest="other_env",
        metavar="ENV",
        help=text(full="Continue a resumed run on this environment, which must have the same spaces."),
    )
    flags.add_argument(
        "--init-from",
        type=user_path,
        metavar="PATH",
        help=text("Start from the weights of this run or agent.", "Schedules and curvature start anew."),
    )
    flags.add_argument(
        "--config",
        type=user_path,
        metavar="FILE",
        dest="config_file",
        help=text("Read settings from this TOML file.", "A run's own config.toml repeats that run."),
    )
    flags.add_argument(
        "--preset",
        choices=PRESETS,
        default=argparse.SUPPRESS,
        metavar="NAME",
        help=text(
            "Start from this recipe, such as a2c or paper-mujoco, instead of the one that suits ENV.",
            f"The presets are {', '.join(PRESETS)}.",
        ),
    )
    flags.add_argument("--max-hours", type=number, metavar="X", help="Save and stop after this many hours.")
    flags.add_argument(
        "--ray-address", metavar="HOST:PORT", help=text(full="Run the --workers on this Ray cluster.")
    )
    flags.add_argument(
        "--profile", action="store_true", help=text(full="Show where the time went, at the end.")
    )


def _train(
    env: str | None,
    other_env: str | None,
    out: Path | None,
    resume: Path | bool,
    config_file: Path | None,
    init_from: Path | None,
    max_hours: float | None,
    profile: bool,
    ray_address: str | None,
    **flags: Any,
) -> None:
    require_range("max_hours", max_hours, above=0)
    deadline = None if max_hours is None else time.monotonic() + 3600 * max_hours
    written = read_config(config_file) if config_file else {}
    if env and other_env and not resume:
        raise InputError(f"Name one environment, not both {env} and {other_env}. --env is for --resume.")
    named = written.pop("env", None)
    env = env or named
    if isinstance(resume, Path) and out and out.resolve() != resume.resolve():
        raise InputError(f"--resume {resume} and --out {out} differ. A run continues in its own folder.")
    out = resume if isinstance(resume, Path) else out
    if resume and not out:
        raise InputError("--resume needs the run's folder.")

    from acktr.runs.folder import RunFolder, fresh_path

    if out and resume and RunFolder(out).checkpoints():
        agent = _resumed(out, env, other_env, written | flags)
    elif env := other_env or env:
        if out:
            RunFolder(out).require_unused()
        agent = _started(env, init_from, written, flags)
    elif resume:
        raise InputError(
            f"{out} holds no checkpoint. To start a run there if there is none, name its environment."
        )
    else:
        raise InputError("Name an environment, as in: acktr train HalfCheetah-v5")

    is_fresh, out = not out, out or fresh_path(str(env))
    try:
        agent.learn(
            max(agent.settings.steps - agent.steps, 0),
            out=out,
            verbose=True,
            allow_workers=True,
            ray_address=ray_address,
            callback=lambda _: deadline is None or time.monotonic() < deadline,
        )
    except (KeyboardInterrupt, SystemExit):
        _conclude(agent, out, profile, ray_address)
        raise
    finally:
        agent.close()
        if is_fresh and not any(out.iterdir()):  # the run was refused
            out.rmdir()
    _conclude(agent, out, profile, ray_address)


def train_as_baselines(arguments: Sequence[str]) -> None:
    from acktr.compat import run

    run.run(arguments)


def _resumed(out: Path, env: str | None, other_env: str | None, flags: dict[str, Any]) -> ACKTR:
    """The run in `out`. Its first command line may be repeated, but may change only what is adjustable."""
    from acktr.agent import ACKTR
    from acktr.config.fitting import preset_for
    from acktr.runs.folder import RunFolder, remedy_for

    RunFolder(out).require_idle()
    preset, network = flags.pop("preset", None), flags.pop("network", None)
    asked = checked_settings(flags)
    adjustable = ADJUSTABLE | ({"env_kwargs", "wrappers"} if other_env else set())
    adjusted = {name: asked.pop(name) for name in adjustable & set(asked)}
    agent = ACKTR.load(out, other_env, network, **adjusted)
    stored_env = agent.state.home and agent.state.home.written.get("env")
    if env and not (stored_env or other_env):
        agent = ACKTR.load(out, env, network, **adjusted)
    elif env and stored_env and env != stored_env and other_env != stored_env:
        raise InputError(f"{out} holds a run on {stored_env}, not {env}. {remedy_for('env')}")
    began = agent.state.origin.preset  # its values may have been retuned since, so names are compared
    if preset and began and began != preset_for(agent.state.require_task(), preset):
        raise InputError(f"The run in {out} has preset {began}, not {preset}. {remedy_for('preset')}")
    for name, value in asked.items():
        if value != (kept := getattr(agent.settings, name)):
            raise InputError(f"The run in {out} has {name} {kept}, not {value}. {remedy_for(name)}")
    return agent


def _started(env: str, init_from: Path | None, written: Mapping[str, Any], flags: Mapping[str, Any]) -> ACKTR:
    """The flags override what is `written` in a config file, and that the preset."""
    from acktr.agent import ACKTR
    from acktr.runs.state import RunState

    given = {**written, **flags}
    preset, is_a_runs = given.pop("preset", None), is_complete(written)
    if is_a_runs and "preset" in flags and not written.get("preset", "").startswith(flags["preset"]):
        raise InputError(
            "The config file lists every setting, so --preset would have no effect. Leave one out."
        )
    # A flag is taken as it stands, whatever the file says of adapting it.
    given |= {k: 0 for k in unadapted(flags, {**PRESETS["continuous"], **written}) if k in written}
    chosen = [name for name in given if name in flags or not (is_a_runs or given[name] != written[name])]
    return ACKTR.from_state(RunState.begin(env, preset, init_from, given, chosen))


def _conclude(agent: ACKTR, out: Path, profile: bool, ray_address: str | None) -> None:
    if profile and (total := sum(agent.timings.values())):
        for phase, seconds in agent.timings.items():
            say(f"{phase:14}{seconds:8.1f} s {seconds / total:4.0%}  {PHASES[phase]}")
    folder = shlex.quote(str(out))
    if agent.steps < agent.settings.steps:
        cluster = f" --ray-address {shlex.quote(ray_address)}" if ray_address else ""
        say(f"Stopped at step {agent.steps:,}. To continue: acktr train --resume {folder}{cluster}")
    else:
        say(f"Done at step {agent.steps:,}. To score it: acktr eval {folder}")
