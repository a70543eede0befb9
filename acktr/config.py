"""The settings of a run, and the presets that give each kind of environment its defaults."""

import dataclasses
import math
import numbers
import tomllib
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from acktr.errors import InputError, require_range, suggestion

__all__ = ["PRESETS", "Settings"]

Activation = Literal["tanh", "relu"]
MAX_CONFIG_BYTES = 2**20
MAX_ROLLOUT_BYTES = 2**32


def _setting(default: Any, description: str, **limits: float) -> Any:
    return dataclasses.field(default=default, metadata={"help": description, "limits": limits})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each is a flag, a key of a config file and a keyword of `ACKTR`. The defaults are `continuous`'s."""

    steps: int = _setting(1_000_000, "transitions to train on, rounded up to whole rollouts", least=1)
    seed: int = _setting(0, "decides the whole run", least=0, below=2**63)
    num_envs: int = _setting(16, "environments stepped together", least=1, most=16_384)
    rollout_steps: int = _setting(32, "steps of each environment per update", least=1, most=1_000_000)
    backend: Literal["auto", "envpool", "ale", "serial", "workers"] = _setting("auto", "what steps them")

    gamma: float = _setting(0.99, "discount", least=0, most=1)
    gae_lambda: float = _setting(0.95, "GAE's λ; 1 gives n-step returns", least=0, most=1)
    normalize_observations: bool = _setting(True, "standardise an MLP's inputs")
    normalize_rewards: bool = _setting(True, "divide rewards by the deviation of the return")
    normalize_advantages: bool = _setting(True, "standardise each batch's advantages")
    clip_rewards: bool = _setting(False, "learn from the rewards' signs")
    episodic_life: bool = _setting(False, "on Atari, end the return at a lost life")

    network: Literal["mlp", "cnn"] = _setting("mlp", "cnn puts three convolutions before the hidden layers")
    shared_trunk: bool = _setting(False, "one trunk and one optimizer for actor and critic")
    hidden_sizes: tuple[int, ...] = _setting(
        (64, 64), "of the actor or the shared trunk", least=1, most=16_384
    )
    activation: Activation = _setting("tanh", "of those layers")
    initial_log_std: float = _setting(-0.8, "of continuous actions scaled to ±1", least=-10, most=5)

    max_kl: float = _setting(0.03, "the bound on an update's KL at the start", above=0)
    max_kl_floor: float = _setting(0.05, "the share of max_kl that the bound falls to", above=0, most=1)
    measure_kl: bool = _setting(True, "measure each update's KL and rescale it to the bound")
    learning_rate: float = _setting(10.0, "the longest step, in natural gradients", above=0)
    momentum: float = _setting(0.0, "of the actor or the shared trunk", least=0, below=1)
    log_std_rate: float = _setting(0.3, "the log-std's share of its natural gradient", least=0)
    entropy_coef: float = _setting(0.0, "weight of the entropy bonus", least=0)
    value_coef: float = _setting(0.25, "weight of the squared value error on a shared trunk", above=0)

    curvature: Literal["kronecker", "diagonal", "none"] = _setting("kronecker", "the Fisher's approximation")
    damping: float = _setting(0.1, "added to the curvature", above=0)
    factored_damping: bool = _setting(True, "damp each factor, not their product")
    stats_decay: float = _setting(0.9, "the share of the factors that an update keeps", least=0, below=1)
    subsample: int = _setting(0, "transitions that the factors are taken from; 0 for all", least=0)

    critic_hidden_sizes: tuple[int, ...] = _setting((64, 64), "of a separate critic", least=1, most=16_384)
    critic_activation: Activation = _setting("tanh", "of a separate critic")
    critic_steps: int = _setting(4, "its Gauss-Newton steps per update", least=1, most=100)
    critic_learning_rate: float = _setting(0.3, "its longest step, in Gauss-Newton steps", above=0)
    critic_max_kl: float = _setting(0.02, "the bound on half its mean squared change per step", above=0)
    critic_momentum: float = _setting(0.5, "its momentum", least=0, below=1)

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.rollout_steps


_IMAGES = {
    "num_envs": 32,
    "rollout_steps": 20,
    "normalize_advantages": False,
    "network": "cnn",
    "shared_trunk": True,
    "hidden_sizes": (512,),
    "activation": "relu",
    "max_kl": 0.002,
    "max_kl_floor": 1.0,
    "measure_kl": False,
    "learning_rate": 0.25,
    "momentum": 0.9,
    "entropy_coef": 0.01,
    "damping": 0.01,
    "factored_damping": False,
    "stats_decay": 0.99,
    "subsample": 64,
}
PRESETS: Mapping[str, Mapping[str, Any]] = {
    "continuous": {},
    "discrete": {},
    "images": _IMAGES,
    "atari": {
        **_IMAGES,
        "steps": 10_000_000,
        "normalize_rewards": False,
        "clip_rewards": True,
        "episodic_life": True,
    },
}

FIELDS = {field.name: field for field in dataclasses.fields(Settings)}


def checked(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values as their settings' types, or an error that names the one at fault."""
    for name in values:
        if name not in FIELDS:
            raise InputError(f"Unknown setting {name}.{suggestion(name, FIELDS)}")
    return {name: _convert(name, FIELDS[name].type, value) for name, value in values.items()}


def resolve(preset: str, values: Mapping[str, Any]) -> Settings:
    if not isinstance(preset, str) or preset not in PRESETS:
        raise InputError(f"Unknown preset {preset}. Choose from: {', '.join(PRESETS)}.")
    return Settings(**checked({**PRESETS[preset], **values}))


def read_config(path: Path) -> dict[str, Any]:
    """A TOML file of settings, which may also name the `env` and the `preset`."""
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError("a config file is at most 1 MiB.")
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        names = {key: values.pop(key) for key in ("env", "preset") if key in values}
        return names | checked(values)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _convert(name: str, kind: Any, value: Any) -> Any:
    if typing.get_origin(kind) is Literal:
        if value not in typing.get_args(kind):
            raise InputError(f"{name} must be one of {', '.join(typing.get_args(kind))}, not {value!r}.")
        return value
    if typing.get_origin(kind) is tuple:
        if not isinstance(value, list | tuple):
            raise InputError(f"{name} must be a list of whole numbers, not {value!r}.")
        return tuple(_convert(name, int, item) for item in value)
    if kind is bool:
        if not isinstance(value, bool):
            raise InputError(f"{name} must be true or false, not {value!r}.")
        return value
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or (kind is int and value != int(value)):
        raise InputError(f"{name} must be a {'whole' if kind is int else 'finite'} number, not {value!r}.")
    require_range(name, kind(value), **FIELDS[name].metadata["limits"])
    return kind(value)
