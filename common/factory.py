"""Makes one environment as the agent sees it: with the user's arguments, wrappers and frame stack."""

import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from acktr.common import atari, imports, legacy, mujoco, pools
from acktr.common.parallel import is_parallel
from acktr.errors import InputError, describe


@dataclass(frozen=True)
class Customisation:
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: tuple[str, ...] = ()
    frame_stack: int = 0
    action_masks: bool = True
    info_keys: tuple[str, ...] = ()

    @property
    def changes_task(self) -> bool:
        return bool(self.env_kwargs or self.wrappers or self.frame_stack)


class _Copied(gym.ObservationWrapper[Any, Any, Any], gym.utils.RecordConstructorArgs):
    """An environment may return its own buffer each time. A wrapper that keeps observations needs copies."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.ObservationWrapper.__init__(self, env)

    def observation(self, observation: Any) -> Any:
        return copy.deepcopy(observation)


def make(source: Any, custom: Customisation, **options: Any) -> Any:
    """`source` is a spec, a factory or an instance. Options such as `render_mode` join its arguments."""
    arguments = {**copy.deepcopy(dict(custom.env_kwargs)), **options}  # an environment may change its own
    is_atari = isinstance(source, EnvSpec) and atari.is_atari(source, arguments)
    try:
        if "xml_file" in arguments and Path(arguments["xml_file"]).is_file():
            # Gymnasium looks for a bare name among its own models.
            arguments["xml_file"] = str(Path(arguments["xml_file"]).absolute())
        env = _bare(source, arguments, custom.frame_stack)
        if is_parallel(env) and (custom.wrappers or custom.frame_stack > 1):
            raise InputError(
                "An environment of several agents takes no wrappers or frame_stack. Use a factory."
            )
        for text in custom.wrappers:
            env = _wrap(env, text)
    except InputError:
        raise
    except Exception as error:
        name = getattr(source, "id", None) or imports.path_of(source) or "The environment"
        raise InputError(f"{name} cannot be made: {describe(error)}") from error
    stacks = custom.frame_stack > 1 and not is_atari
    return gym.wrappers.FrameStackObservation(_Copied(env), custom.frame_stack) if stacks else env


def accepts(factory: Callable[..., Any], keyword: str) -> bool:
    parameters = inspect.signature(factory).parameters
    return keyword in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())


def is_env_class(candidate: Any) -> bool:
    return isinstance(candidate, type) and (issubclass(candidate, gym.Env) or legacy.is_gym_class(candidate))


def _bare(source: Any, arguments: dict[str, Any], frame_stack: int) -> Any:
    if isinstance(source, gym.Env) or is_parallel(source):
        return source
    if pools.is_pooled(source):
        return pools.make_pooled(source, **arguments)
    if isinstance(source, EnvSpec) and atari.is_atari(source, arguments):
        return atari.make_game(source, frame_stack or atari.FRAME_STACK, **arguments)
    if isinstance(source, EnvSpec):
        arguments = {"disable_env_checker": True, **arguments}  # the back ends check every step
        return (mujoco.make_stock_task if mujoco.is_stock_task(source) else gym.make)(source, **arguments)
    render_mode = arguments.pop("render_mode", None)
    if render_mode and accepts(source, "render_mode"):
        arguments["render_mode"] = render_mode
    made = source(**arguments)
    if (hasattr(made, "num_envs") and hasattr(made, "step_async")) or isinstance(made, gym.vector.VectorEnv):
        raise InputError("A factory must return one environment. Pass a vector environment itself instead.")
    env = legacy.modernised(made)
    if not (isinstance(env, gym.Env) or is_parallel(env)):
        raise InputError(f"The factory must return an environment, not {type(env).__name__}.")
    if render_mode and getattr(env, "render_mode", None) != render_mode:
        env.unwrapped.render_mode = render_mode  # most environments read it only when they draw
    return env


def from_script(text: str, setting: str) -> str:
    """A stored name. If it was a class of the script that trained, the running one must have it too."""
    if isinstance(text, imports.StandIn) or not text.startswith(imports.IN_SCRIPT):
        return text
    name = imports.parse_call(text)[0].removeprefix(imports.IN_SCRIPT)
    if not is_env_class(found := getattr(sys.modules["__main__"], name, None)):
        raise InputError(
            f"{name}, in {setting}, has no import path and is no class of the running script. "
            f"Pass it again, as in ACKTR.load(path, {setting}=…), or move it to a module."
        )
    return imports.StandIn.of(found, text)


def _wrapper_at(path: str) -> Any:
    wrapper = imports.load(path if ":" in path else f"gymnasium.wrappers:{path}")
    if not is_env_class(wrapper) and imports.is_installed(wrapper):
        raise InputError(f"{path} is neither a wrapper class nor a function of your own project.")
    return wrapper


def _wrap(env: gym.Env[Any, Any], text: str) -> gym.Env[Any, Any]:
    path, arguments, keywords = imports.parse_call(text)
    wrapper = text.target if isinstance(text, imports.StandIn) else _wrapper_at(path)
    # One of the user's may look at `self.env`.
    is_gymnasiums = getattr(wrapper, "func", wrapper).__module__.startswith("gymnasium.")
    wrapped = legacy.modernised(wrapper(_Copied(env) if is_gymnasiums else env, *arguments, **keywords))
    if not isinstance(wrapped, gym.Env):
        raise InputError(f"The wrapper {path} must return an environment, not {type(wrapped).__name__}.")
    return wrapped
