"""The settings of a run."""

import ast
import copy
import dataclasses
import math
import numbers
import os
import tomllib
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from acktr.errors import InputError, require_range, suggestion
from acktr.presets import PRESETS

__all__ = ["PRESETS", "Settings"]

Activation = Literal["tanh", "relu", "elu"]
Optimizer = Literal["kfac", "rmsprop", "torch_rmsprop", "adam"]
Schedule = Literal["constant", "linear", "middle_drop", "double_linear_con", "double_middle_drop"]
FORMAT_VERSION, FORMAT_KEY = 2, "acktr_format"  # of a run's checkpoints and its config.toml
MAX_CONFIG_BYTES = 2**20
MAX_ROLLOUT_BYTES = 2**32
LOG_STD_LIMITS = (-10.0, 5.0)  # beyond these, float32 can no longer tell the noise from the mean
_LITERAL = "python"
UNNAMED_NETWORK = "unnamed"  # stands for a function that has no import path


def _setting(default: Any, description: str, **limits: float) -> Any:
    metadata = {"help": description, "limits": limits}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each is a flag, a key of a config file and a keyword of `ACKTR`. Presets build on these defaults."""

    steps: int = _setting(1_000_000, "transitions to train on, rounded up to whole rollouts", least=1)
    seed: int = _setting(0, "decides the whole run", least=0, below=2**63)
    num_envs: int = _setting(16, "environments stepped together", least=1, most=16_384)
    rollout_steps: int = _setting(32, "steps of each environment per update", least=1, most=1_000_000)
    whole_episodes: bool = _setting(
        False, "let a lone environment finish its episode, in up to as many again"
    )
    stagger_episodes: bool = _setting(False, "cut the first episodes short, so that time limits fall apart")
    backend: Literal["auto", "envpool", "ale", "serial", "workers"] = _setting("auto", "what steps them")
    workers: int = _setting(1, "processes that share them out and learn together, on Ray", least=1, most=4096)
    device: Literal["auto", "cpu", "gpu"] = _setting("auto", "auto takes a GPU, but not for an MLP or on Ray")

    env_kwargs: dict[str, Any] = _setting({}, "arguments that the environment is made with")
    wrappers: tuple[str, ...] = _setting((), "innermost first, each as module:Name or module:Name(key=value)")
    frame_stack: int = _setting(0, "observations seen at once; 0 for 1, or on Atari 4", least=0, most=64)
    action_masks: bool = _setting(True, "obey action_masks() or info['action_mask']")
    env_timeout: float = _setting(600.0, "seconds that a worker may stay silent", above=0, most=1_000_000)

    gamma: float = _setting(
        0.99, "the discount; any but the default also turns off horizon_scale", least=0, most=1
    )
    horizon_scale: float = _setting(
        0.0,
        "raise gamma until 1/(1 - gamma) is this times the rewards' deviation over their mean",
        least=0,
    )
    gae_lambda: float = _setting(0.95, "GAE's lambda; 1 gives n-step returns", least=0, most=1)
    normalize_observations: bool = _setting(True, "standardise an MLP's inputs")
    clip_observations: bool = _setting(False, "cut those off at 10 deviations, and not only compress them")
    center_images: bool = _setting(False, "take the running mean image from a built-in CNN's inputs")
    normalize_rewards: bool = _setting(True, "take the rewards' scale and offset out of learning")
    normalize_advantages: bool = _setting(True, "standardise each batch's advantages")
    clip_rewards: bool = _setting(False, "learn from the rewards' signs")
    reward_scale: float = _setting(1.0, "multiplies the rewards before any normalising", above=0)
    episodic_life: bool = _setting(False, "on Atari, end the return at a lost life")

    network: str = _setting("mlp", "mlp, paper_cnn, cnn, cnn_small, impala_cnn or module:function")
    shared_trunk: bool = _setting(False, "one trunk and one optimizer for actor and critic")
    joint_update: bool = _setting(False, "one optimizer, although the trunks are separate")
    hidden_sizes: tuple[int, ...] = _setting(
        (64, 64), "of the actor or the shared trunk", least=1, most=16_384
    )
    activation: Activation = _setting("tanh", "of those layers")
    conv_leak: float = _setting(
        0.0, "the ReLUs' slope below zero, in a CNN other than IMPALA's", least=0, below=1
    )
    max_image_features: int = _setting(
        0, "pool a built-in CNN's last convolution down to this many features; 0 for never", least=0
    )
    recurrent: Literal["none", "lstm", "gru"] = _setting("none", "a cell with memory, after those layers")
    recurrent_size: int = _setting(32, "its units", least=1, most=1024)
    paper_inputs: bool = _setting(
        False, "also see the previous observation; the critic also the policy's outputs and the step count"
    )
    initialization: Literal["orthogonal", "unit_columns"] = _setting("orthogonal", "of the kernels")
    policy_gain: float = _setting(0.01, "multiplies the policy head's first weights", above=0)
    initial_log_std: float = _setting(
        -0.8, "of continuous actions scaled to [-1, 1]", least=LOG_STD_LIMITS[0], most=LOG_STD_LIMITS[1]
    )
    min_log_std: float = _setting(
        LOG_STD_LIMITS[0],
        "its floor, unless it starts lower",
        least=LOG_STD_LIMITS[0],
        most=LOG_STD_LIMITS[1],
    )

    optimizer: Optimizer = _setting("kfac", "of the actor or the shared trunk")
    max_kl: float = _setting(
        0.03,
        "the first bound on the KL; any but the default also turns off max_kl_per_action and usual_kl_share",
        above=0,
    )
    max_kl_floor: float = _setting(0.05, "the share of max_kl that the bound falls to", above=0, most=1)
    max_kl_steps: int = _setting(0, "the most steps that it takes to fall; 0 for the whole run", least=0)
    max_kl_per_action: float = _setting(
        0.0, "in a long run, lower max_kl to this for each continuous action", least=0
    )
    usual_kl_share: float = _setting(
        0.0,
        "the share of the bound for advantages of the usual variance, and for others in proportion; "
        "0 for all of it",
        least=0,
        most=1,
    )
    measure_kl: bool = _setting(True, "measure each update's KL and rescale it to the bound")
    learning_rate: float = _setting(10.0, "the longest step, in natural gradients", above=0)
    learning_rate_schedule: Schedule = _setting("constant", "its course, by OpenAI baselines' names")
    target_kl: float = _setting(0.0, "adapt the learning rate to keep the KL near this; 0 for never", least=0)
    momentum: float = _setting(0.0, "of the actor or the shared trunk", least=0, below=1)
    conv_rate: float = _setting(1.0, "multiplies the step of the actor's convolutions", above=0)
    head_rate: float = _setting(
        1.0, "multiplies that of the policy's and a joint value's last layer", above=0
    )
    log_std_rate: float = _setting(0.3, "the log-std's share of its natural gradient", least=0)
    log_std_curvature: bool = _setting(True, "its Fisher block of 2, or else the 2017 code's 2/(N std^2)")
    entropy_coef: float = _setting(0.0, "weight of the entropy bonus", least=0)
    overshoot_coef: float = _setting(0.0, "weight of the squared excess of a mean over its bound", least=0)
    value_coef: float = _setting(0.25, "weight of the squared value error in a joint update", above=0)
    value_std: float = _setting(0.5, "the value's unit in a joint update's trust region", above=0)
    cold_steps: int = _setting(0, "steps of momentum SGD before K-FAC's", least=0)
    cold_max_norm: float = _setting(0.5, "the norm that their gradients are clipped to", above=0)
    cold_learning_rate: float = _setting(0.0, "their rate; 0 for the learning rate", least=0)
    first_order_rate: float = _setting(7e-4, "the learning rate of RMSProp and Adam", above=0)
    max_grad_norm: float = _setting(0.5, "the norm that their gradients are clipped to", above=0)

    curvature: Literal["kronecker", "series", "diagonal", "none"] = _setting(
        "kronecker", "the Fisher's approximation; series also models a cell's correlation over time"
    )
    estimation_mode: Literal["gradients", "curvature_prop", "exact"] = _setting(
        "gradients", "of the actor's factors; exact takes a backward pass for each output"
    )
    damping: float = _setting(0.1, "added to the curvature", above=0)
    factored_damping: bool = _setting(True, "damp each factor, not their product")
    join_biases: bool = _setting(True, "treat a bias as a row of its kernel")
    stats_interval: int = _setting(2, "updates between new statistics", least=1, most=1000)
    stats_decay: float = _setting(0.8, "the share of the factors that is kept each time", least=0, below=1)
    decompose_every: int = _setting(
        3, "new statistics between eigenbases; large factors wait longer", least=1, most=1000
    )
    subsample: int = _setting(0, "transitions that the factors are taken from; 0 for all", least=0)
    max_factor_size: int = _setting(4096, "a larger factor keeps only its diagonal", least=1, most=16_384)
    background_decomposition: bool = _setting(True, "decompose large factors while training goes on")

    critic_hidden_sizes: tuple[int, ...] = _setting((64, 64), "of a separate critic", least=1, most=16_384)
    critic_activation: Activation = _setting("tanh", "of a separate critic")
    critic_optimizer: Optimizer = _setting(
        "kfac", "kfac steps in the Gauss-Newton norm, the others in the Euclidean"
    )
    critic_targets: Literal["gae", "returns"] = _setting("gae", "GAE's returns, or the plain discounted ones")
    critic_first: bool = _setting(False, "fit it before the actor's step, and estimate the advantages again")
    critic_steps: int = _setting(4, "its steps per update", least=1, most=100)
    critic_learning_rate: float = _setting(0.3, "its longest step, in Gauss-Newton steps", above=0)
    critic_max_kl: float = _setting(0.02, "the bound on half its mean squared change per step", above=0)
    critic_momentum: float = _setting(0.5, "its momentum", least=0, below=1)
    critic_weight_decay: float = _setting(0.0, "the c of a penalty c/2 |W|^2 on its kernels", least=0)
    critic_damping: float = _setting(0.0, "0 for the same as damping", least=0)
    critic_stats_decay: float = _setting(0.0, "0 for the same as stats_decay", least=0, below=1)
    critic_cold_steps: int = _setting(0, "0 for the same as cold_steps", least=0)
    critic_cold_learning_rate: float = _setting(0.0, "0 for critic_learning_rate", least=0)

    checkpoint_seconds: float = _setting(300.0, "between checkpoints", least=0)
    keep_checkpoints: int = _setting(3, "how many of the latest stay", least=1)
    log_interval: int = _setting(1, "updates between the rows of progress.csv", least=1)
    eval_every: int = _setting(0, "steps between evaluations; 0 for none", least=0)
    eval_episodes: int = _setting(10, "in each of them", least=1, most=1_000_000)

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.rollout_steps

    @property
    def is_joint(self) -> bool:
        """Whether one optimizer trains both the actor and the critic."""
        return self.shared_trunk or self.joint_update


NETWORKS: Mapping[str, tuple[tuple[int, ...], Activation]] = {  # the dense layers that each has by default
    "mlp": ((64, 64), "tanh"),
    "paper_cnn": ((512,), "relu"),
    "cnn": ((512,), "relu"),
    "cnn_small": ((128,), "relu"),
    "impala_cnn": ((256,), "relu"),
}
FIELDS = {field.name: field for field in dataclasses.fields(Settings)}
_ADAPTS = {"horizon_scale": "gamma", "usual_kl_share": "max_kl", "max_kl_per_action": "max_kl"}
SINCE_FORMAT_1 = {"clip_observations": True, "max_image_features": 0}  # with the values that it had in effect
ADJUSTABLE = frozenset(  # a resumed run may change these
    (
        "steps",
        "backend",
        "workers",
        "device",
        "env_timeout",
        "checkpoint_seconds",
        "keep_checkpoints",
        "log_interval",
        "eval_every",
        "eval_episodes",
    )
)
ARCHITECTURE = (  # what stored weights need in order to mean the same
    *("network", "shared_trunk", "hidden_sizes", "activation", "critic_hidden_sizes", "critic_activation"),
    *(
        "recurrent",
        "recurrent_size",
        "paper_inputs",
        "normalize_observations",
        "clip_observations",
        "center_images",
        "max_image_features",
        "conv_leak",
        "frame_stack",
    ),
)


def checked(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values as their settings' types, or an error that names the one at fault."""
    for name in values:
        if name not in FIELDS:
            raise InputError(f"Unknown setting {name}.{suggestion(name, FIELDS)}")
    converted = {name: _convert(name, FIELDS[name].type, value) for name, value in values.items()}
    network = converted.get("network", "mlp")
    if network not in (*NETWORKS, UNNAMED_NETWORK) and ":" not in network:
        hint = (
            " For memory, set recurrent."
            if network.endswith(("lstm", "gru"))
            else suggestion(network, NETWORKS)
        )
        raise InputError(
            f"network must be one of {', '.join(NETWORKS)} or module:function, not {network!r}.{hint}"
        )
    return converted


def resolve(preset: str, values: Mapping[str, Any]) -> Settings:
    if not isinstance(preset, str) or preset not in PRESETS:
        raise InputError(f"Unknown preset {preset}. Choose from: {', '.join(PRESETS)}.")
    network = values.get("network", PRESETS[preset].get("network", "mlp"))
    sizes, activation = NETWORKS.get(network, ((), "relu"))
    layers: dict[str, Any] = {"hidden_sizes": sizes, "activation": activation}
    layers |= {f"critic_{name}": value for name, value in layers.items()}
    is_own = network == PRESETS[preset].get("network", "mlp")  # a preset's layers are for its own network
    recipe = {**layers, **PRESETS[preset]} if is_own else {**PRESETS[preset], **layers}
    return Settings(**checked({**recipe, **unadapted(values, recipe), **values}))


def unadapted(values: Mapping[str, Any], recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Turns off whatever would adapt a value that differs from the recipe's, unless it is among them."""
    changed = {
        name
        for name in set(_ADAPTS.values()) & set(values)
        if values[name] != recipe.get(name, FIELDS[name].default)
    }
    return {adapter: 0 for adapter, name in _ADAPTS.items() if name in changed and adapter not in values}


def upgraded(stored: Mapping[str, Any], version: int) -> dict[str, Any]:
    """A run's settings, with those that were added since its format."""
    if version > FORMAT_VERSION:
        raise InputError(f"it has format {version}, of a newer acktr. Upgrade to open it.")
    return (SINCE_FORMAT_1 if version == 1 else {}) | dict(stored)


def is_complete(values: Mapping[str, Any]) -> bool:
    """Whether they list every setting, as a run's own do, and not only those that someone chose."""
    return values.keys() >= FIELDS.keys()


def read_config(path: Path) -> dict[str, Any]:
    """A TOML file of settings, which may also name the `env` and the `preset`."""
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError("a config file is at most 1 MiB.")
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        names = {key: _convert(key, str, values.pop(key)) for key in ("env", "preset") if key in values}
        # Format 1 has no such key, but lists exactly the settings that it had.
        version = values.pop(FORMAT_KEY, 1 if is_complete(SINCE_FORMAT_1 | values) else FORMAT_VERSION)
        if not isinstance(version, int):
            raise InputError(f"{FORMAT_KEY} must be a whole number, not {version!r}.")
        return names | checked(upgraded(values, version))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def parse_value(text: str) -> Any:
    """A typed value: a Python literal, true or false, or else the text itself. Nothing is evaluated."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text.strip().lower(), text.strip()))
    except (ValueError, SyntaxError, TypeError):
        return text


def _convert(name: str, kind: Any, value: Any) -> Any:
    if typing.get_origin(kind) is Literal:
        if value not in typing.get_args(kind):
            raise InputError(f"{name} must be one of {', '.join(typing.get_args(kind))}, not {value!r}.")
        return value
    if typing.get_origin(kind) is tuple:
        item_kind = typing.get_args(kind)[0]
        if not isinstance(value, list | tuple):
            items = "whole numbers" if item_kind is int else "texts"
            raise InputError(f"{name} must be a list of {items}, not {value!r}.")
        return tuple(_convert(name, item_kind, item) for item in value)
    if typing.get_origin(kind) is dict:
        if not isinstance(value, Mapping):
            raise InputError(f"{name} must be a table of keys and values, not {value!r}.")
        return {str(key): _storable(f"{name}.{key}", item) for key, item in value.items()}
    if kind is str:
        if not isinstance(value, str):
            raise InputError(f"{name} must be text, not {value!r}.")
        return value.strip()
    if kind is bool:
        if not isinstance(value, bool):
            raise InputError(f"{name} must be true or false, not {value!r}.")
        return value
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or (kind is int and value != int(value)):
        raise InputError(f"{name} must be a {'whole' if kind is int else 'finite'} number, not {value!r}.")
    require_range(name, kind(value), **FIELDS[name].metadata["limits"])
    return kind(value)


def arguments_in(table: Mapping[str, Any]) -> dict[str, Any]:
    """The values that `env_kwargs` stands for."""
    return {
        key: parse_value(str(value[_LITERAL]))
        if isinstance(value, dict) and list(value) == [_LITERAL]
        else value
        for key, value in table.items()
    }


def files_in(env_kwargs: Mapping[str, Any], folder: str) -> list[str]:
    """The arguments that name a file of that folder, by a relative path."""
    texts = (
        value for value in env_kwargs.values() if isinstance(value, str) and not Path(value).is_absolute()
    )
    return [text for text in texts if os.path.isfile(Path(folder, text))]  # noqa: PTH113 (Path raises if long)


def _storable(name: str, value: Any) -> Any:
    """What TOML has no type for, such as a tuple or None, is kept as its text: {python = "(0, 1)"}."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    value = value.item() if isinstance(value, numbers.Real) and hasattr(value, "item") else value  # NumPy's
    if _suits_toml(value):
        return copy.deepcopy(value)
    if type(parsed := parse_value(repr(value))) is not type(value) or parsed != value:
        raise InputError(f"{name} must be a plain value, not a {type(value).__name__}. Use a factory.")
    return {_LITERAL: repr(value)}


def _suits_toml(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _suits_toml(item) for key, item in value.items())
    return all(map(_suits_toml, value)) if isinstance(value, list) else isinstance(value, str | int | float)
