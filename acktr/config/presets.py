"""The recipes: where each differs from the defaults of `Settings`. docs/recipes.md and paper.md say why."""

from collections.abc import Mapping
from typing import Any

from acktr.config.settings import ABOUT, FIELDS, NETWORKS, Settings
from acktr.config.values import checked_settings
from acktr.errors import InputError

_ANY_TASK = {
    "horizon_scale": 400.0,
    "horizon_to_outcome": True,
    "max_kl_floor": 0.02,
    "critic_activation": "relu",
    "critic_first": True,
}
_DISCRETE = {
    **_ANY_TASK,
    "rollout_steps": 64,
    "gae_lambda": 0.9,
    "barrier_coef": 0.05,
    "curiosity": 3.0,
    "max_kl": 0.04,
    "usual_kl_share": 1.0,
    "short_run_kl_share": 0.12,
    "critic_steps": 8,
    "critic_damping": 0.05,
    "critic_learning_rate": 0.5,
}
_CONTINUOUS = {
    **_ANY_TASK,
    "stagger_episodes": True,
    "curiosity": 1.0,
    "sparse_noise": 1.0,
    "gae_lambda": 0.8,
    "outcome_lambda": 0.98,
    "outcome_damping": 0.05,
    "initial_log_std": -1.0,
    "min_log_std": -2.3,
    "max_kl": 0.16,
    "max_kl_per_action": 0.027,
    "usual_kl_share": 0.25,
    "short_run_kl_share": 0.1,
    "overshoot_coef": 0.3,
    "damping": 0.03,
    "critic_hidden_sizes": (128, 128),
    "critic_damping": 0.005,
}
_REPLAY = {
    "replay": True,
    "num_envs": 4,
    "gamma": 0.995,
    "normalize_rewards": False,  # the critics' bins span the values, whatever their units
    "hidden_sizes": (128, 128),
    "activation": "normalized_relu",
    "initialization": "unit_columns",
    "initial_log_std": -0.7,
    "min_log_std": -2.3,
    "overshoot_coef": 0.25,
    "max_kl": 0.04,
    "max_kl_floor": 0.03,
    "measure_kl": False,
    "learning_rate": 1.0,
    "momentum": 0.5,
    "damping": 0.003,
    "stats_interval": 20,
    "stats_decay": 0.9,
    "decompose_every": 1,
    "background_decomposition": False,
    "critic_hidden_sizes": (128, 128),
    "critic_activation": "normalized_relu",
    "critic_learning_rate": 0.25,
    "critic_max_kl": 0.03,
    "critic_damping": 0.001,
    "log_interval": 4,
}
# More steps raise most robots' last scores. In a short run, they leave Humanoid's last policy less steady.
_LONG_REPLAY_STEPS, _LONG_REPLAY = 500_000, {"critic_steps": 8}
_SHARED_CNN = {
    "num_envs": 32,
    "rollout_steps": 20,
    "normalize_advantages": False,
    "network": "paper_cnn",
    "shared_trunk": True,
    "measure_kl": False,
    "learning_rate": 0.25,
    "momentum": 0.9,
    "entropy_coef": 0.01,
    "decompose_every": 1,
    "subsample": 64,
}
_IMAGES = {
    **_SHARED_CNN,
    "center_images": True,
    "max_image_features": 4000,  # so that the dense layer's factor stays within max_factor_size
    "max_kl": 0.002,
    "max_kl_floor": 1.0,
    "damping": 0.01,
    "factored_damping": False,
    "stats_interval": 3,
    "stats_decay": 0.97,
}
# Bolder. On scenes with only a few different images, such light damping lets the value diverge.
_TUNED_FOR_ATARI = {
    "rollout_steps": 10,
    "stats_interval": 6,
    "max_kl": 0.004,
    "max_kl_floor": 0.1,
    "max_kl_steps": 700_000,
    "conv_leak": 0.05,
    "bfloat16_gradients": True,
    "conv_rate": 2.0,
    "head_rate": 3.0,
    "value_coef": 1.0,
    "damping": 0.002,
    "factored_damping": True,
}
_ATARI = {"steps": 10_000_000, "normalize_rewards": False, "clip_rewards": True, "episodic_life": True}

# The authors' clip_kl bounds vFv, so it is twice our max_kl.
_PAPER_ATARI = {
    **_SHARED_CNN,
    **_ATARI,
    "gae_lambda": 1.0,
    "policy_gain": 1.0,
    "max_kl": 0.0005,
    "max_kl_floor": 1.0,
    "learning_rate_schedule": "linear",
    "cold_steps": 11,
    "damping": 0.01,
    "factored_damping": False,
    "join_biases": False,
    "stats_interval": 1,
    "stats_decay": 0.99,
}
_PAPER_MUJOCO = {
    "num_envs": 1,
    "rollout_steps": 2500,
    "whole_episodes": True,
    "backend": "serial",  # handing a lone environment to EnvPool's thread costs more than it saves
    "gae_lambda": 0.97,
    "normalize_rewards": False,
    "clip_observations": True,
    "paper_inputs": True,
    "initialization": "unit_columns",
    "policy_gain": 0.1,
    "initial_log_std": 0.0,
    "max_kl": 0.005,
    "max_kl_floor": 1.0,
    "measure_kl": False,
    "learning_rate": 0.03,
    "target_kl": 0.002,
    "momentum": 0.9,
    "log_std_rate": 1.0,
    "log_std_curvature": False,
    "cold_steps": 2,
    "cold_learning_rate": 0.003,
    "cold_max_norm": 1e9,  # no clip
    "damping": 0.0103,  # with the weight decay, which is not in the actor's loss
    "factored_damping": False,
    "stats_interval": 1,
    "stats_decay": 0.99,
    "decompose_every": 1,
    "critic_activation": "elu",
    "critic_targets": "returns",
    "critic_steps": 25,
    "critic_momentum": 0.9,
    "critic_cold_steps": 51,
    "critic_stats_decay": 0.28,  # 0.95 at each of the 25 steps
    # The authors' critic has twice our loss and four times our Fisher. These give the same steps as theirs.
    "critic_learning_rate": 0.001 / 2,
    "critic_cold_learning_rate": 0.0001 * 2,
    "critic_max_kl": 0.3 / 2 / 4,
    "critic_damping": 0.1 / 4,
    "critic_weight_decay": 3e-4 / 2,
}
_A2C = {
    "num_envs": 16,
    "rollout_steps": 5,
    "learning_rate_schedule": "linear",
    "joint_update": True,
    "normalize_advantages": False,
    "log_std_rate": 1.0,
    "log_interval": 10,
}
_A2C_IMAGES = {
    **_A2C,
    "optimizer": "rmsprop",
    "entropy_coef": 0.01,
    "gae_lambda": 1.0,
    "network": "cnn",
    "shared_trunk": True,
}

PRESETS: Mapping[str, Mapping[str, Any]] = {
    "continuous": _CONTINUOUS,
    "discrete": _DISCRETE,
    "images": _IMAGES,
    "atari": {**_IMAGES, **_ATARI, **_TUNED_FOR_ATARI},
    "replay": _REPLAY,
    "plain": {},
    "paper-mujoco": _PAPER_MUJOCO,
    "paper-atari": _PAPER_ATARI,
    "a2c": {**_A2C, "optimizer": "torch_rmsprop", "value_coef": 0.5, "initial_log_std": -0.5},
    "a2c-images": _A2C_IMAGES,
    "a2c-atari": {**_A2C_IMAGES, **_ATARI},
}


def default_preset(*, images: bool, atari: bool, discrete: bool) -> str:
    if images:
        return "atari" if atari else "images"
    return "discrete" if discrete else "continuous"


def resolve_preset(preset: str, values: Mapping[str, Any]) -> Settings:
    if not isinstance(preset, str) or preset not in PRESETS:
        raise InputError(f"Unknown preset {preset}. Choose from: {', '.join(PRESETS)}.")
    network = values.get("network", PRESETS[preset].get("network", "mlp"))
    sizes, activation = NETWORKS.get(network, ((), "relu"))
    layers: dict[str, Any] = {"hidden_sizes": sizes, "activation": activation}
    layers |= {f"critic_{name}": value for name, value in layers.items()}
    is_own = network == PRESETS[preset].get("network", "mlp")  # a preset's layers are for its own network
    recipe = {**layers, **PRESETS[preset]} if is_own else {**PRESETS[preset], **layers}
    if preset == "replay" and checked_settings(values).get("steps", Settings.steps) > _LONG_REPLAY_STEPS:
        recipe |= _LONG_REPLAY
    return Settings(**checked_settings({**recipe, **unadapted(values, recipe), **values}))


def unadapted(values: Mapping[str, Any], recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Turns off whatever would adapt a value that differs from the recipe's, unless it is among them."""
    adapted = {about.adapts for about in ABOUT.values() if about.adapts}.intersection(values)
    changed = {name for name in adapted if values[name] != recipe.get(name, FIELDS[name].default)}
    return {name: 0 for name, about in ABOUT.items() if about.adapts in changed and name not in values}
