"""Which settings have an effect in a run. One that the user gave and that has none is refused."""

from acktr.common.task import Task
from acktr.config.metadata import Need, without_markup
from acktr.config.settings import ABOUT, NETWORKS, Settings


def idle_settings(task: Task, settings: Settings, has_weights: bool = False) -> dict[str, str]:
    """The settings that would change nothing, each with what it needs."""
    is_met = _needs_met(task, settings, has_weights)
    unmet = {name: [need for need in about.needs if not is_met[need]] for name, about in ABOUT.items()}
    return {name: without_markup(needs[0].value) for name, needs in unmet.items() if needs}


def _needs_met(task: Task, settings: Settings, has_weights: bool) -> dict[Need, bool]:
    actor_is_kfac = settings.optimizer == "kfac"
    critic_is_kfac = not settings.is_joint and settings.critic_optimizer == "kfac"
    critic_is_first_order = not settings.is_joint and settings.critic_optimizer != "kfac"
    return {
        Need.KFAC_ACTOR: actor_is_kfac,
        Need.KFAC_RATE: actor_is_kfac,
        Need.KFAC_CRITIC: critic_is_kfac,
        Need.ANY_KFAC: actor_is_kfac or critic_is_kfac,
        Need.ANY_FIRST_ORDER: not actor_is_kfac or critic_is_first_order,
        Need.CURVATURE: settings.curvature != "none",
        Need.FACTORS: settings.curvature in ("kronecker", "series"),
        Need.ACTOR_COLD_STEPS: settings.cold_steps > 0,
        Need.ANY_COLD_STEPS: settings.cold_steps > 0 or settings.critic_cold_steps > 0,
        Need.JOINT_UPDATE: settings.is_joint,
        Need.SEPARATE_CRITIC: not settings.is_joint,
        Need.CRITIC_TRUNK: not settings.shared_trunk,
        Need.HIDDEN_LAYERS: bool(settings.hidden_sizes),
        Need.CRITIC_HIDDEN_LAYERS: bool(settings.critic_hidden_sizes),
        Need.RECURRENT_CELL: settings.recurrent != "none",
        Need.BUILT_IN_CNN: settings.network in NETWORKS and settings.network != "mlp",
        Need.PLAIN_CNN: settings.network != "impala_cnn",
        Need.NEW_WEIGHTS: not has_weights,
        Need.FIRST_NOISE: settings.replay or not has_weights,
        Need.ON_POLICY: not settings.replay,
        Need.REPLAY: settings.replay,
        Need.MLP: settings.network == "mlp",
        Need.DISCRETE_ACTIONS: bool(task.actions.classes),
        Need.CONTINUOUS_ACTIONS: not task.actions.classes,
        Need.BOUNDED_ACTIONS: bool(task.actions.classes or task.actions.bounded.any()),
        Need.NORMALIZED_OBSERVATIONS: settings.normalize_observations,
        Need.NORMALIZED_REWARDS: settings.normalize_rewards,
        Need.RAISED_HORIZON: settings.horizon_scale > 0,
        Need.SHARED_KL: settings.usual_kl_share > 0,
        Need.CURIOSITY: settings.is_curious,
        Need.ATARI: task.is_atari,
        Need.SEVERAL_ENVIRONMENTS: settings.num_envs > 1 and not task.is_atari,
        Need.EVALUATIONS: settings.eval_every > 0,
    }
