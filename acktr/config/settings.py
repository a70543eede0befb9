"""The settings of a run."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

Activation = Literal["tanh", "relu", "elu"]
Optimizer = Literal["kfac", "rmsprop", "torch_rmsprop", "adam"]
RateSchedule = Literal["constant", "linear", "middle_drop", "double_linear_con", "double_middle_drop"]
LOG_STD_LIMITS = (-10.0, 5.0)  # beyond these, float32 can no longer tell the noise from the mean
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
    learning_rate_schedule: RateSchedule = _setting("constant", "its course, by OpenAI baselines' names")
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
