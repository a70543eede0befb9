"""Which settings have an effect in a run. One that the user gave and that has none is refused."""

from collections.abc import Iterator
from typing import Any

from acktr.common.task import Task
from acktr.config.settings import NETWORKS, Settings


def idle_settings(task: Task, settings: Settings, has_weights: bool = False) -> dict[str, str]:
    """The settings that would change nothing, each with what it needs."""
    idle: dict[str, str] = {}
    for is_met, need, names in _needs(task, settings, has_weights):
        idle = idle if is_met else dict.fromkeys(names.split(), need) | idle
    return idle


def _needs(task: Task, s: Settings, has_weights: bool) -> Iterator[tuple[Any, str, str]]:
    """Whether a need is met, the need in words, and the settings that have it."""
    actor_is_kfac, critic_is_kfac = s.optimizer == "kfac", s.critic_optimizer == "kfac" and not s.is_joint
    is_cnn = s.network in NETWORKS and s.network != "mlp"
    yield (
        not s.is_joint,
        "a critic of its own, with no shared_trunk or joint_update",
        "critic_optimizer critic_first critic_steps critic_weight_decay " + _OF_A_KFAC_CRITIC,
    )
    yield actor_is_kfac, "optimizer kfac (the rate of RMSProp and Adam is first_order_rate)", "learning_rate"
    yield (
        actor_is_kfac,
        "optimizer kfac",
        "max_kl max_kl_floor max_kl_steps max_kl_per_action usual_kl_share measure_kl momentum damping "
        "stats_decay cold_steps cold_learning_rate estimation_mode log_std_curvature",
    )
    yield critic_is_kfac, "critic_optimizer kfac", _OF_A_KFAC_CRITIC
    yield (
        actor_is_kfac or critic_is_kfac,
        "optimizer kfac",
        "curvature stats_interval subsample cold_max_norm " + _OF_FACTORS,
    )
    yield (
        not actor_is_kfac or not (critic_is_kfac or s.is_joint),
        "RMSProp or Adam as an optimizer",
        "first_order_rate max_grad_norm",
    )
    yield s.curvature not in ("diagonal", "none"), "curvature kronecker or series", _OF_FACTORS
    yield s.curvature != "none", "a curvature", "damping stats_decay critic_damping critic_stats_decay"
    yield s.cold_steps, "cold_steps", "cold_learning_rate"
    yield s.cold_steps or s.critic_cold_steps, "cold_steps", "cold_max_norm critic_cold_learning_rate"
    yield s.is_joint, "shared_trunk or joint_update", "value_coef value_std"
    yield actor_is_kfac, "optimizer kfac", "value_std"
    yield not s.shared_trunk, "a critic with its own trunk", "critic_hidden_sizes critic_activation"
    yield s.hidden_sizes, "hidden_sizes", "activation"
    yield s.critic_hidden_sizes, "critic_hidden_sizes", "critic_activation"
    yield s.recurrent != "none", "recurrent lstm or gru", "recurrent_size"
    yield is_cnn, "a built-in CNN", "center_images conv_leak conv_rate max_image_features"
    yield s.network != "impala_cnn", "a CNN other than impala_cnn", "conv_leak"
    yield not has_weights, "new weights, not those of init_from", "initialization policy_gain initial_log_std"
    yield (
        not task.actions.classes,
        "continuous actions",
        "initial_log_std min_log_std log_std_rate log_std_curvature overshoot_coef max_kl_per_action",
    )
    yield task.actions.classes or task.actions.bounded.any(), "actions with two bounds", "min_log_std"
    yield s.normalize_observations, "normalize_observations", "clip_observations"
    yield task.is_atari, "an Atari id", "episodic_life"
    yield s.num_envs > 1 and not task.is_atari, "several environments other than Atari's", "stagger_episodes"
    yield s.eval_every, "eval_every", "eval_episodes"


_OF_FACTORS = "factored_damping join_biases decompose_every max_factor_size background_decomposition"
_OF_A_KFAC_CRITIC = (
    "critic_learning_rate critic_max_kl critic_momentum critic_damping critic_stats_decay critic_cold_steps "
    "critic_cold_learning_rate"
)
