"""The command line of `python -m baselines.run --alg=acktr`."""

import inspect
import itertools
import numbers
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from acktr.acting import play
from acktr.common.cores import usable_cores
from acktr.common.task import Task
from acktr.compat.baselines import learn
from acktr.config.values import parse_value
from acktr.errors import InputError
from acktr.runs.folder import RunFolder, fresh_path
from acktr.runtime.output import say

_REFUSED = {
    "gamestate": "Retro games are not supported.",
    "save_video_interval": "Record afterwards, with: acktr play DIR --video FILE.mp4",
}
_PATHS = ("env", "save_path", "log_path", "load_path")


def run(arguments: Sequence[str]) -> None:
    flags = _parse(arguments)
    if (algorithm := flags.pop("alg")) != "acktr":
        raise InputError(f"--alg={algorithm} is not supported: this is ACKTR.")
    flags.pop("save_video_length", None)  # it means nothing without an interval
    for name, reason in _REFUSED.items():
        if flags.pop(name, None):
            raise InputError(f"--{name} is not supported. {reason}")
    if watch := flags.pop("play", False):
        play.require_screen_or_encoder(None)

    env = flags.pop("env", "Reacher-v2")
    task = Task(env)
    kind = flags.pop("env_type", None) or (
        "atari" if task.is_atari else "mujoco" if task.is_mujoco else "other"
    )
    if kind == "retro" or (kind == "atari") != task.is_atari:
        raise InputError(f"--env_type={kind} is not supported for {env}.")
    settings = {
        "num_envs": flags.pop("num_env", None) or (usable_cores() if kind == "atari" else 1),
        "reward_scale": flags.pop("reward_scale", 1.0),
        **dict.fromkeys(("clip_rewards", "episodic_life"), kind == "atari"),
        **dict.fromkeys(("normalize_observations", "normalize_rewards"), kind == "mujoco"),
    }
    defaults: dict[str, Any] = {"network": "cnn" if kind == "atari" else "mlp", "seed": None}
    defaults |= {"total_timesteps": flags.pop("num_timesteps", 1e6)}
    if kind == "mujoco":
        defaults |= {"nsteps": 2500, "value_network": "copy"}

    save_path, out = (
        flags.pop("save_path", None),
        flags.pop("log_path", None) or os.environ.get("OPENAI_LOGDIR"),
    )
    if save_path and Path(save_path).is_dir():
        raise InputError(f"--save_path {save_path} is a folder. Name a file.")
    if out:
        RunFolder(Path(out)).require_unused()
    fresh = None if out else fresh_path(env)
    try:
        model = learn(
            env=env,
            log_path=out or fresh,
            acktr_settings=settings,
            **defaults | flags,
        )
    finally:
        if fresh and not any(fresh.iterdir()):
            fresh.rmdir()
    if save_path:
        model.save(save_path)
    for episode in itertools.count() if watch else ():
        [score] = model.agent.play(seed=episode, deterministic=False)
        say(f"episode_rew={score}")


def _parse(arguments: Sequence[str]) -> dict[str, Any]:
    """`--name=value` and `--name value`. Baselines evaluates the values; here they are only parsed."""
    flags: dict[str, Any] = {}
    words = list(arguments)
    numeric = {n for n, p in inspect.signature(learn).parameters.items() if type(p.default) in (int, float)}
    numeric |= {"num_timesteps", "num_env", "reward_scale", "seed", "save_interval", "num_layers"}
    while words:
        flag, equals, text = words.pop(0).partition("=")
        name = flag.removeprefix("--")
        if name == flag or name == "acktr_settings":
            raise InputError(
                f"Unexpected argument {flag}. With --alg, the flags are those of OpenAI baselines."
            )
        if not equals and name != "play" and (not words or words[0].startswith("--")):
            raise InputError(f"{flag} needs a value.")
        text = text if equals else "True" if name == "play" else words.pop(0)
        flags[name] = os.path.expanduser(text) if name in _PATHS else parse_value(text)  # noqa: PTH111
        optional = flags[name] is None and name in ("seed", "save_interval", "num_env")
        if name in numeric and not (optional or isinstance(flags[name], numbers.Real)):
            raise InputError(f"{flag} must be a plain number, not {text}. Expressions are never evaluated.")
    return flags
