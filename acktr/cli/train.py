"""`acktr train`: starts a run, or continues one."""

from __future__ import annotations

import shlex
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from acktr.common.stopwatch import PHASES
from acktr.config.files import is_complete, read_config
from acktr.config.presets import PRESETS, unadapted
from acktr.config.settings import ADJUSTABLE
from acktr.config.values import checked_settings
from acktr.errors import InputError, require_range
from acktr.runtime.output import say

if TYPE_CHECKING:
    from acktr.agent import ACKTR


def run_train(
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
    stored_env = agent._home and agent._home.written.get("env")
    if env and not (stored_env or other_env):
        agent = ACKTR.load(out, env, network, **adjusted)
    elif env and stored_env and env != stored_env and other_env != stored_env:
        raise InputError(f"{out} holds a run on {stored_env}, not {env}. {remedy_for('env')}")
    began = agent._stored.preset  # its values may have been retuned since, so names are compared
    if preset and began and began != preset_for(agent._require_task(), preset):
        raise InputError(f"The run in {out} has preset {began}, not {preset}. {remedy_for('preset')}")
    for name, value in asked.items():
        if value != (kept := getattr(agent.settings, name)):
            raise InputError(f"The run in {out} has {name} {kept}, not {value}. {remedy_for(name)}")
    return agent


def _started(env: str, init_from: Path | None, written: Mapping[str, Any], flags: Mapping[str, Any]) -> ACKTR:
    """The flags override what is `written` in a config file, and that the preset."""
    from acktr.agent import ACKTR

    given = {**written, **flags}
    preset, is_a_runs = given.pop("preset", None), is_complete(written)
    if is_a_runs and "preset" in flags and not written.get("preset", "").startswith(flags["preset"]):
        raise InputError(
            "The config file lists every setting, so --preset would have no effect. Leave one out."
        )
    # A flag is taken as it stands, whatever the file says of adapting it.
    given |= {k: 0 for k in unadapted(flags, {**PRESETS["continuous"], **written}) if k in written}
    chosen = [name for name in given if name in flags or not (is_a_runs or given[name] != written[name])]
    return ACKTR._of_recipe(env, preset, init_from, given, chosen)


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
