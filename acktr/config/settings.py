"""The settings of a run, each with all that there is to know about it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from acktr.config.metadata import About, Limits, Need, Scope, SettingGroup, setting

Activation = Literal["tanh", "relu", "elu", "normalized_relu"]
Optimizer = Literal["kfac", "rmsprop", "torch_rmsprop", "adam"]
RateSchedule = Literal["constant", "linear", "middle_drop", "double_linear_con", "double_middle_drop"]
LOG_STD_LIMITS = (-10.0, 5.0)  # beyond these, float32 can no longer tell the noise from the mean
UNNAMED_NETWORK = "unnamed"  # stands for a function that has no import path


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each is a flag, a key of a config file and a keyword of `ACKTR`. Presets build on these defaults."""

    steps: int = setting(
        1_000_000,
        "Train for this many steps in all.",
        SettingGroup.RUN,
        details="A step is one transition of one environment, which on Atari is four frames. The total is "
        "rounded up to whole rollouts.",
        limits=Limits(least=1),
        scope=Scope.ADJUSTABLE,
        is_common=True,
    )
    seed: int = setting(
        0,
        "Derive all randomness from this number.",
        SettingGroup.RUN,
        details="On one machine, the same seed and settings give the same run, bit for bit.",
        limits=Limits(least=0, below=2**63),
        is_common=True,
    )
    num_envs: int = setting(
        16,
        "Run this many environments at once.",
        SettingGroup.ENVIRONMENT,
        details="Each update has a batch of `num_envs` times `rollout_steps` new transitions.",
        limits=Limits(least=1, most=16_384),
        is_common=True,
    )
    rollout_steps: int = setting(
        32,
        "Take this many steps in each environment between two updates.",
        SettingGroup.ENVIRONMENT,
        limits=Limits(least=1, most=1_000_000),
        is_common=True,
    )
    whole_episodes: bool = setting(
        False,
        "Let each rollout go on until its episode ends, up to twice `rollout_steps`.",
        SettingGroup.ENVIRONMENT,
        details="It is only for one environment and an MLP with no recurrent cell.",
    )
    stagger_episodes: bool = setting(
        False,
        "Cut each environment's first episode short at a different step, so that the environments do not "
        "all reach their time limit together.",
        SettingGroup.ENVIRONMENT,
        needs=(Need.SEVERAL_ENVIRONMENTS,),
    )
    backend: Literal["auto", "envpool", "ale", "serial", "workers"] = setting(
        "auto",
        "Choose what steps the environments.",
        SettingGroup.ENVIRONMENT,
        details="`envpool` (for MuJoCo) and `ale` (for Atari) use C++ threads, `serial` uses the training "
        "process, `workers` uses a process for each core, and `auto` picks one that suits the task.",
        scope=Scope.ADJUSTABLE,
    )
    workers: int = setting(
        1,
        "Share the environments and the learning among this many processes, on Ray.",
        SettingGroup.RUN,
        limits=Limits(least=1, most=4096),
        scope=Scope.ADJUSTABLE,
        is_common=True,
    )
    device: Literal["auto", "cpu", "gpu"] = setting(
        "auto",
        "Run the networks on the `cpu` or the `gpu`.",
        SettingGroup.RUN,
        details="`auto` takes a GPU if there is one, except for an MLP or on Ray.",
        scope=Scope.ADJUSTABLE,
        is_common=True,
    )

    env_kwargs: dict[str, Any] = setting(
        {},
        "Make the environment with these arguments.",
        SettingGroup.ENVIRONMENT,
        details="A resumed run may change them together with `--env`.",
        is_common=True,
    )
    wrappers: tuple[str, ...] = setting(
        (),
        "Wrap the environment in these, innermost first, as in `'module:Name(key=value)'`.",
        SettingGroup.ENVIRONMENT,
        details="Gymnasium's own wrappers need no module, and the arguments are optional. A resumed run may "
        "change them together with `--env`.",
        is_common=True,
    )
    frame_stack: int = setting(
        0,
        "Show the agent this many of the latest observations at once.",
        SettingGroup.ENVIRONMENT,
        limits=Limits(least=0, most=64),
        scope=Scope.ARCHITECTURE,
        zero_means="4 on Atari, and 1 elsewhere",
        is_common=True,
    )
    action_masks: bool = setting(
        True,
        "Take only the actions that the environment allows, if it has a method `action_masks()` or reports "
        "`info['action_mask']`.",
        SettingGroup.ENVIRONMENT,
    )
    env_timeout: float = setting(
        600.0,
        "Give up on a worker process that has not answered for this many seconds.",
        SettingGroup.ENVIRONMENT,
        limits=Limits(above=0, most=1_000_000),
        scope=Scope.ADJUSTABLE,
    )

    gamma: float = setting(
        0.99,
        "Discount a reward by this factor for each step that it lies ahead.",
        SettingGroup.OBJECTIVE,
        limits=Limits(least=0, most=1),
        is_common=True,
    )
    horizon_scale: float = setting(
        0.0,
        "Raise the discount where rewards mostly cancel, until the horizon 1/(1 - `gamma`) is this number "
        "times the rewards' standard deviation over their mean.",
        SettingGroup.OBJECTIVE,
        details="It raises the horizon no further than 1,000 steps or the shortest recent episode. "
        "A run of under 300,000 steps is allowed less.",
        limits=Limits(least=0),
        zero_means="that `gamma` stays as it is",
        adapts="gamma",
        needs=(Need.ON_POLICY,),
    )
    horizon_to_outcome: bool = setting(
        False,
        "Let `horizon_scale` raise the horizon as far as the longest recent episode, if the rewards come "
        "mostly at the ends of long episodes.",
        SettingGroup.OBJECTIVE,
        needs=(Need.ON_POLICY, Need.RAISED_HORIZON),
    )
    gae_lambda: float = setting(
        0.95,
        "Estimate advantages with this lambda: lower trusts the critic more.",
        SettingGroup.OBJECTIVE,
        details="This is generalised advantage estimation (GAE). With 1, the advantages come from n-step "
        "returns.",
        limits=Limits(least=0, most=1),
        is_common=True,
        needs=(Need.ON_POLICY,),
    )
    outcome_lambda: float = setting(
        0.0,
        "Estimate the actor's advantages with this lambda, if the rewards come mostly at the ends of long "
        "episodes.",
        SettingGroup.OBJECTIVE,
        details="Every batch then gets the whole KL bound, whatever `usual_kl_share` is.",
        limits=Limits(least=0, most=1),
        zero_means="that such tasks are treated as any other",
        adapts="gae_lambda",
        needs=(Need.ON_POLICY,),
    )
    normalize_observations: bool = setting(
        True,
        "Standardise observations by their running mean and standard deviation.",
        SettingGroup.INPUTS,
        details="Categories, and images that go to a CNN, are left as they are.",
        scope=Scope.ARCHITECTURE,
    )
    clip_observations: bool = setting(
        False,
        "Cut standardised observations off at 10 standard deviations.",
        SettingGroup.INPUTS,
        details="Otherwise they grow as a logarithm beyond that.",
        scope=Scope.ARCHITECTURE,
        needs=(Need.NORMALIZED_OBSERVATIONS,),
    )
    center_images: bool = setting(
        False,
        "Subtract the running mean image from each image before the CNN sees it.",
        SettingGroup.INPUTS,
        scope=Scope.ARCHITECTURE,
        needs=(Need.BUILT_IN_CNN,),
    )
    normalize_rewards: bool = setting(
        True,
        "Normalise the rewards, so that learning does not depend on their scale or offset.",
        SettingGroup.INPUTS,
        details="The logs still show the real returns.",
        needs=(Need.ON_POLICY,),
    )
    normalize_advantages: bool = setting(
        True,
        "Standardise the advantages of each batch to a mean of 0 and a standard deviation of 1.",
        SettingGroup.OBJECTIVE,
        needs=(Need.ON_POLICY,),
    )
    clip_rewards: bool = setting(
        False, "Learn from the sign of each reward, and not from its size.", SettingGroup.INPUTS
    )
    reward_scale: float = setting(
        1.0,
        "Multiply the rewards by this factor before they are normalised.",
        SettingGroup.INPUTS,
        limits=Limits(above=0),
    )
    episodic_life: bool = setting(
        False,
        "Learn as if the episode ended at each lost life, although the game goes on.",
        SettingGroup.INPUTS,
        needs=(Need.ATARI,),
    )

    network: str = setting(
        "mlp",
        "Use this network: `mlp`, `paper_cnn`, `cnn`, `cnn_small`, `impala_cnn` or your `module:function`.",
        SettingGroup.NETWORK,
        details="It makes the first part of the trunk, which is all the layers before the output layer. "
        "Your own function builds it from Keras layers.",
        scope=Scope.ARCHITECTURE,
        is_common=True,
    )
    shared_trunk: bool = setting(
        False,
        "Let the actor and the critic share all layers but their last, and train both with one optimizer.",
        SettingGroup.NETWORK,
        scope=Scope.ARCHITECTURE,
    )
    joint_update: bool = setting(
        False,
        "Train the actor and the critic with one optimizer in one trust region, even if they share no "
        "layers.",
        SettingGroup.CRITIC,
    )
    hidden_sizes: tuple[int, ...] = setting(
        (64, 64),
        "Give the actor dense hidden layers of these widths.",
        SettingGroup.NETWORK,
        details="A shared trunk has them too. Each `network` has its own default: 512 for `paper_cnn` and "
        "`cnn`, 128 for `cnn_small`, 256 for `impala_cnn`, and no layer for your own function.",
        limits=Limits(least=1, most=16_384),
        scope=Scope.ARCHITECTURE,
        is_common=True,
    )
    activation: Activation = setting(
        "tanh",
        "Apply this function after each hidden layer of the actor or the shared trunk.",
        SettingGroup.NETWORK,
        details="With any `network` but `mlp`, the default is `relu`. `normalized_relu` first divides a "
        "layer by its root mean square.",
        scope=Scope.ARCHITECTURE,
        needs=(Need.HIDDEN_LAYERS,),
    )
    conv_leak: float = setting(
        0.0,
        "Give the ReLU after each convolution this slope below zero.",
        SettingGroup.NETWORK,
        limits=Limits(least=0, below=1),
        scope=Scope.ARCHITECTURE,
        needs=(Need.BUILT_IN_CNN, Need.PLAIN_CNN),
    )
    bfloat16_gradients: bool = setting(
        False,
        "Compute the convolutions' gradients in bfloat16, on a CPU that has instructions for it.",
        SettingGroup.NETWORK,
        details="Acting, the curvature and the weights stay in float32. It applies to a policy without "
        "memory, whose rollouts have at most 64 MiB of observations.",
        needs=(Need.BUILT_IN_CNN, Need.PLAIN_CNN),
    )
    max_image_features: int = setting(
        0,
        "Average neighbouring places of the last convolution until it gives at most this many features.",
        SettingGroup.NETWORK,
        details="This keeps the next layer's curvature factor small enough for large images.",
        limits=Limits(least=0),
        scope=Scope.ARCHITECTURE,
        zero_means="no limit",
        needs=(Need.BUILT_IN_CNN,),
    )
    recurrent: Literal["none", "lstm", "gru"] = setting(
        "none",
        "Add memory with an `lstm` or `gru` cell.",
        SettingGroup.NETWORK,
        details="The cell comes after the hidden layers.",
        scope=Scope.ARCHITECTURE,
        is_common=True,
    )
    recurrent_size: int = setting(
        32,
        "Give the recurrent cell this many units.",
        SettingGroup.NETWORK,
        limits=Limits(least=1, most=1024),
        scope=Scope.ARCHITECTURE,
        needs=(Need.RECURRENT_CELL,),
    )
    paper_inputs: bool = setting(
        False,
        "Give the networks the further inputs of the ACKTR authors' MuJoCo code.",
        SettingGroup.NETWORK,
        details="Both see the previous observation, and the critic also sees the policy's outputs and the "
        "episode's step count. It is only for separate MLPs with no recurrent cell.",
        scope=Scope.ARCHITECTURE,
    )
    initialization: Literal["orthogonal", "unit_columns"] = setting(
        "orthogonal",
        "Start each layer's weights as a random orthogonal matrix, or as random columns of equal length.",
        SettingGroup.NETWORK,
        needs=(Need.NEW_WEIGHTS,),
    )
    policy_gain: float = setting(
        0.01,
        "Multiply the initial weights of the policy's output layer by this factor.",
        SettingGroup.NETWORK,
        details="A small factor makes the first policy act alike in all states.",
        limits=Limits(above=0),
        needs=(Need.NEW_WEIGHTS,),
    )
    initial_log_std: float = setting(
        -0.8,
        "Start the noise of continuous actions at this log standard deviation.",
        SettingGroup.OBJECTIVE,
        details="It is in units in which an action's range is -1 to 1. With `replay` the noise is not "
        "learned, but falls from this value to `min_log_std` within 400,000 steps.",
        limits=Limits(least=LOG_STD_LIMITS[0], most=LOG_STD_LIMITS[1]),
        needs=(Need.FIRST_NOISE, Need.CONTINUOUS_ACTIONS),
    )
    min_log_std: float = setting(
        LOG_STD_LIMITS[0],
        "Keep the log standard deviation of the actions' noise from falling below this value.",
        SettingGroup.OBJECTIVE,
        details="If `initial_log_std` is lower, that is the floor.",
        limits=Limits(least=LOG_STD_LIMITS[0], most=LOG_STD_LIMITS[1]),
        needs=(Need.CONTINUOUS_ACTIONS, Need.BOUNDED_ACTIONS),
    )

    optimizer: Optimizer = setting(
        "kfac",
        "Train the actor with this optimizer, and in a joint update the critic too.",
        SettingGroup.ACTOR,
        details="`kfac` is ACKTR, and the others make it A2C. `rmsprop` is TensorFlow's variant, and "
        "`torch_rmsprop` is PyTorch's.",
    )
    max_kl: float = setting(
        0.03,
        "Set the step size: an update may change the policy by this KL divergence.",
        SettingGroup.ACTOR,
        details="This is the bound at the start. It then falls linearly, as `max_kl_floor` and "
        "`max_kl_steps` say.",
        limits=Limits(above=0),
        needs=(Need.KFAC_ACTOR,),
        is_common=True,
    )
    max_kl_floor: float = setting(
        0.05,
        "Let the KL bound fall no lower than this share of its first value.",
        SettingGroup.ACTOR,
        details="With 1, the bound is constant.",
        limits=Limits(above=0, most=1),
        needs=(Need.KFAC_ACTOR,),
    )
    max_kl_steps: int = setting(
        0,
        "Let the KL bound fall as fast as in a run of this many steps, if the run is longer.",
        SettingGroup.ACTOR,
        limits=Limits(least=0),
        zero_means="that it falls over the whole run",
        needs=(Need.KFAC_ACTOR,),
    )
    max_kl_per_action: float = setting(
        0.0,
        "Start the KL bound no higher than this value times the number of continuous actions.",
        SettingGroup.ACTOR,
        details="A run of under a million steps is allowed more.",
        limits=Limits(least=0),
        zero_means="no such limit",
        adapts="max_kl",
        needs=(Need.KFAC_ACTOR, Need.CONTINUOUS_ACTIONS),
    )
    usual_kl_share: float = setting(
        0.0,
        "Give a batch this share of the KL bound if its advantages vary as much as usual, and more or less "
        "in proportion to their variance.",
        SettingGroup.ACTOR,
        limits=Limits(least=0, most=1),
        zero_means="that every batch gets the whole bound",
        adapts="max_kl",
        needs=(Need.ON_POLICY, Need.KFAC_ACTOR),
    )
    short_run_kl_share: float = setting(
        0.0,
        "In a run of 250,000 steps, give every batch at least this share of the KL bound.",
        SettingGroup.ACTOR,
        details="A shorter run gets more, up to half of the bound, and one of a million steps gets none.",
        limits=Limits(least=0, most=1),
        zero_means="that short runs are treated as any other",
        needs=(Need.ON_POLICY, Need.KFAC_ACTOR, Need.SHARED_KL),
    )
    measure_kl: bool = setting(
        True,
        "Measure the real KL divergence of each update, and rescale the step to hold the bound.",
        SettingGroup.ACTOR,
        details="Otherwise the bound holds only for the KL that the curvature predicts.",
        needs=(Need.KFAC_ACTOR,),
    )
    learning_rate: float = setting(
        10.0,
        "Limit the actor's step to this multiple of the natural gradient.",
        SettingGroup.ACTOR,
        details="The KL bound usually shortens the step further, so try `max_kl` first.",
        limits=Limits(above=0),
        needs=(Need.KFAC_RATE,),
    )
    learning_rate_schedule: RateSchedule = setting(
        "constant",
        "Lower the actor's learning rate during the run by this schedule.",
        SettingGroup.ACTOR,
        details="`linear` falls to zero. The other names are those of OpenAI baselines.",
    )
    target_kl: float = setting(
        0.0,
        "Raise or lower the actor's learning rate after each update, to keep the KL divergence within a "
        "factor of 2 of this value.",
        SettingGroup.ACTOR,
        limits=Limits(least=0),
        zero_means="that the rate is not adapted",
        needs=(Need.ON_POLICY,),
    )
    momentum: float = setting(
        0.0,
        "Carry this share of the actor's previous step over into its next one.",
        SettingGroup.ACTOR,
        limits=Limits(least=0, below=1),
        needs=(Need.KFAC_ACTOR,),
    )
    conv_rate: float = setting(
        1.0,
        "Multiply the step of the actor's convolutions by this factor, relative to its other layers.",
        SettingGroup.ACTOR,
        limits=Limits(above=0),
        needs=(Need.BUILT_IN_CNN,),
    )
    head_rate: float = setting(
        1.0,
        "Multiply the step of the policy's output layer by this factor, relative to the other layers.",
        SettingGroup.ACTOR,
        details="In a joint update, it applies to the critic's output layer too.",
        limits=Limits(above=0),
        needs=(Need.ON_POLICY,),
    )
    log_std_rate: float = setting(
        0.3,
        "Multiply the step of the action noise's log standard deviation by this factor.",
        SettingGroup.OBJECTIVE,
        details="A factor below 1 makes exploration last longer.",
        limits=Limits(least=0),
        needs=(Need.ON_POLICY, Need.CONTINUOUS_ACTIONS),
    )
    log_std_curvature: bool = setting(
        True,
        "Use the true Fisher information, which is 2, as the curvature of the action noise's log standard "
        "deviation.",
        SettingGroup.CURVATURE,
        details="Otherwise it is 2/(N std^2) for a batch of N, as in the ACKTR authors' code.",
        needs=(Need.ON_POLICY, Need.KFAC_ACTOR, Need.CONTINUOUS_ACTIONS),
    )
    entropy_coef: float = setting(
        0.0,
        "Reward the policy's entropy with this weight, so that it explores more.",
        SettingGroup.OBJECTIVE,
        limits=Limits(least=0),
        is_common=True,
        needs=(Need.ON_POLICY,),
    )
    barrier_coef: float = setting(
        0.0,
        "Keep every discrete action in use, by a penalty with this weight on the KL divergence from the "
        "uniform policy.",
        SettingGroup.OBJECTIVE,
        details="The weight fades to zero over the budget.",
        limits=Limits(least=0),
        needs=(Need.DISCRETE_ACTIONS,),
    )
    curiosity: float = setting(
        0.0,
        "Where the rewards are sparse, add a bonus with this weight for observations that are seldom seen.",
        SettingGroup.OBJECTIVE,
        details="The bonus fades over the budget, and as rewards are found. The logs show the real returns.",
        limits=Limits(least=0),
        needs=(Need.ON_POLICY, Need.MLP, Need.NORMALIZED_REWARDS),
    )
    sparse_noise: float = setting(
        0.0,
        "Where `curiosity` finds no reward in the first rollout, raise the standard deviation of a new "
        "policy's continuous actions to this value.",
        SettingGroup.OBJECTIVE,
        limits=Limits(least=0, most=100),
        zero_means="that it stays at its initial value",
        adapts="initial_log_std",
        needs=(Need.ON_POLICY, Need.NEW_WEIGHTS, Need.CONTINUOUS_ACTIONS, Need.CURIOSITY),
    )
    overshoot_coef: float = setting(
        0.0,
        "Penalise the squared distance of a mean action beyond its bounds with this weight.",
        SettingGroup.OBJECTIVE,
        limits=Limits(least=0),
        needs=(Need.CONTINUOUS_ACTIONS,),
    )
    value_coef: float = setting(
        0.25,
        "Give the critic's squared error this weight in the loss of a joint update.",
        SettingGroup.CRITIC,
        limits=Limits(above=0),
        needs=(Need.JOINT_UPDATE,),
    )
    value_std: float = setting(
        0.5,
        "Treat the critic's value as a Gaussian with this standard deviation in the trust region of a joint "
        "update.",
        SettingGroup.CRITIC,
        details="A larger one lets the value change more in each step.",
        limits=Limits(above=0),
        needs=(Need.JOINT_UPDATE, Need.KFAC_ACTOR),
    )
    cold_steps: int = setting(
        0,
        "Begin with this many steps of SGD with momentum, while K-FAC gathers its first statistics.",
        SettingGroup.FIRST_ORDER,
        limits=Limits(least=0),
        needs=(Need.KFAC_ACTOR,),
    )
    cold_max_norm: float = setting(
        0.5,
        "Clip the gradient to this norm in the SGD steps that come before K-FAC's.",
        SettingGroup.FIRST_ORDER,
        limits=Limits(above=0),
        needs=(Need.ANY_KFAC, Need.ANY_COLD_STEPS),
    )
    cold_learning_rate: float = setting(
        0.0,
        "Use this learning rate in the actor's SGD steps that come before K-FAC's.",
        SettingGroup.FIRST_ORDER,
        limits=Limits(least=0),
        zero_means="the same as `learning_rate`",
        needs=(Need.KFAC_ACTOR, Need.ACTOR_COLD_STEPS),
    )
    first_order_rate: float = setting(
        7e-4,
        "Use this learning rate for RMSProp and Adam.",
        SettingGroup.FIRST_ORDER,
        limits=Limits(above=0),
        needs=(Need.ANY_FIRST_ORDER,),
    )
    max_grad_norm: float = setting(
        0.5,
        "Clip the gradient to this norm for RMSProp and Adam.",
        SettingGroup.FIRST_ORDER,
        limits=Limits(above=0),
        needs=(Need.ANY_FIRST_ORDER,),
    )

    replay: bool = setting(
        False,
        "Keep the transitions in a buffer, and learn from samples of it with critics of actions.",
        SettingGroup.REPLAY,
        details="It goes with the preset `replay`.",
        scope=Scope.ARCHITECTURE,
    )
    replay_size: int = setting(
        1_000_000,
        "Keep this many of the latest transitions in the replay buffer.",
        SettingGroup.REPLAY,
        details="The buffer may take 1.5 GiB. With large observations, the default is lowered to fit.",
        limits=Limits(least=1),
        needs=(Need.REPLAY,),
    )
    replay_start: int = setting(
        4096,
        "Collect this many transitions before learning begins.",
        SettingGroup.REPLAY,
        limits=Limits(least=1),
        needs=(Need.REPLAY,),
    )
    replay_batch_size: int = setting(
        512,
        "Draw this many transitions from the replay buffer for each step of the critics or the actor.",
        SettingGroup.REPLAY,
        limits=Limits(least=2, most=65_536),
        needs=(Need.REPLAY,),
    )
    return_steps: int = setting(
        3,
        "Sum this many rewards in the critics' targets, before their own estimate takes over.",
        SettingGroup.REPLAY,
        details="A sum ends sooner where its episode or its rollout does.",
        limits=Limits(least=1, most=1000),
        needs=(Need.REPLAY,),
    )

    curvature: Literal["kronecker", "series", "diagonal", "none"] = setting(
        "kronecker",
        "Approximate the Fisher matrix, which turns the gradient into the natural gradient, in this way.",
        SettingGroup.CURVATURE,
        details="`kronecker` is K-FAC, with two factors for each layer. `series` also models how a "
        "recurrent cell's steps are correlated. `diagonal` keeps one number for each weight, and "
        "`none` follows the plain gradient.",
        needs=(Need.ANY_KFAC,),
    )
    estimation_mode: Literal["gradients", "curvature_prop", "exact"] = setting(
        "gradients",
        "Estimate the actor's curvature by this method.",
        SettingGroup.CURVATURE,
        details="`gradients` samples actions from the policy, `curvature_prop` propagates random signs, and "
        "`exact` takes a backward pass for each output.",
        needs=(Need.KFAC_ACTOR,),
    )
    damping: float = setting(
        0.1,
        "Add this to the curvature's diagonal: more makes steps steadier, and closer to the gradient.",
        SettingGroup.CURVATURE,
        limits=Limits(above=0),
        needs=(Need.KFAC_ACTOR, Need.CURVATURE),
        is_common=True,
    )
    factored_damping: bool = setting(
        True,
        "Share the damping out between a layer's two Kronecker factors, instead of adding it to their "
        "product.",
        SettingGroup.CURVATURE,
        needs=(Need.ANY_KFAC, Need.FACTORS),
    )
    join_biases: bool = setting(
        True,
        "Treat a layer's bias as one more row of its weights, so that both share one block of the curvature.",
        SettingGroup.CURVATURE,
        needs=(Need.ANY_KFAC, Need.FACTORS),
    )
    stats_interval: int = setting(
        2,
        "Take new curvature statistics once in this many updates.",
        SettingGroup.CURVATURE,
        limits=Limits(least=1, most=1000),
        needs=(Need.ANY_KFAC,),
    )
    stats_decay: float = setting(
        0.8,
        "Keep this share of the averaged curvature each time that new statistics are added.",
        SettingGroup.CURVATURE,
        limits=Limits(least=0, below=1),
        needs=(Need.KFAC_ACTOR, Need.CURVATURE),
    )
    decompose_every: int = setting(
        3,
        "Compute the factors' eigendecompositions again after this many new statistics.",
        SettingGroup.CURVATURE,
        details="Large factors may wait longer.",
        limits=Limits(least=1, most=1000),
        needs=(Need.ANY_KFAC, Need.FACTORS),
    )
    subsample: int = setting(
        0,
        "Take the curvature statistics from this many random transitions of a batch.",
        SettingGroup.CURVATURE,
        limits=Limits(least=0),
        zero_means="the whole batch",
        needs=(Need.ANY_KFAC,),
    )
    max_factor_size: int = setting(
        4096,
        "Keep only the diagonal of a Kronecker factor that has more rows than this.",
        SettingGroup.CURVATURE,
        limits=Limits(least=1, most=16_384),
        needs=(Need.ANY_KFAC, Need.FACTORS),
    )
    background_decomposition: bool = setting(
        True,
        "Decompose large factors on another thread while training goes on.",
        SettingGroup.CURVATURE,
        details="Each result is used from a fixed later update, so runs still repeat exactly.",
        needs=(Need.ANY_KFAC, Need.FACTORS),
    )

    critic_hidden_sizes: tuple[int, ...] = setting(
        (64, 64),
        "Give the critic dense hidden layers of these widths.",
        SettingGroup.CRITIC,
        details="With a `network` other than the preset's, the default is that of `hidden_sizes`.",
        limits=Limits(least=1, most=16_384),
        scope=Scope.ARCHITECTURE,
        needs=(Need.CRITIC_TRUNK,),
    )
    critic_activation: Activation = setting(
        "tanh",
        "Apply this function after each hidden layer of the critic.",
        SettingGroup.CRITIC,
        details="With a `network` other than the preset's, the default is that of `activation`.",
        scope=Scope.ARCHITECTURE,
        needs=(Need.CRITIC_TRUNK, Need.CRITIC_HIDDEN_LAYERS),
    )
    critic_optimizer: Optimizer = setting(
        "kfac",
        "Train the critic with this optimizer.",
        SettingGroup.CRITIC,
        details="`kfac` takes Gauss-Newton steps in a trust region, and the others follow the gradient.",
        needs=(Need.SEPARATE_CRITIC,),
    )
    critic_targets: Literal["gae", "returns"] = setting(
        "gae",
        "Fit the critic to the returns that GAE estimates (`gae`), or to the plain discounted returns "
        "(`returns`).",
        SettingGroup.CRITIC,
        needs=(Need.ON_POLICY,),
    )
    critic_first: bool = setting(
        False,
        "Fit the critic to each batch before the actor's step, and estimate the advantages again with it.",
        SettingGroup.CRITIC,
        needs=(Need.ON_POLICY, Need.SEPARATE_CRITIC),
    )
    critic_steps: int = setting(
        4,
        "Let the critic take this many steps in each update.",
        SettingGroup.CRITIC,
        details="The preset `replay` takes 8 if a new agent's `steps` are above 500,000.",
        limits=Limits(least=1, most=100),
        needs=(Need.SEPARATE_CRITIC,),
    )
    critic_learning_rate: float = setting(
        0.3,
        "Limit each of the critic's steps to this multiple of the Gauss-Newton step.",
        SettingGroup.CRITIC,
        limits=Limits(above=0),
        needs=(Need.SEPARATE_CRITIC, Need.KFAC_CRITIC),
    )
    critic_max_kl: float = setting(
        0.02,
        "Bound half the mean squared change of the critic's values in one step by this number.",
        SettingGroup.CRITIC,
        details="With `replay`, it bounds the sum of the two critics' KL divergences.",
        limits=Limits(above=0),
        needs=(Need.SEPARATE_CRITIC, Need.KFAC_CRITIC),
    )
    critic_momentum: float = setting(
        0.5,
        "Carry this share of the critic's previous step over into its next one.",
        SettingGroup.CRITIC,
        limits=Limits(least=0, below=1),
        needs=(Need.SEPARATE_CRITIC, Need.KFAC_CRITIC),
    )
    critic_weight_decay: float = setting(
        0.0,
        "Add this number times half the sum of the critic's squared weights to its loss.",
        SettingGroup.CRITIC,
        details="Biases are left out.",
        limits=Limits(least=0),
        needs=(Need.ON_POLICY, Need.SEPARATE_CRITIC),
    )
    critic_damping: float = setting(
        0.0,
        "Add this number to the diagonal of the critic's curvature before it is inverted.",
        SettingGroup.CRITIC,
        limits=Limits(least=0),
        zero_means="the same as `damping`",
        needs=(Need.SEPARATE_CRITIC, Need.KFAC_CRITIC, Need.CURVATURE),
    )
    outcome_damping: float = setting(
        0.0,
        "Give the critic this damping, if the rewards come mostly at the ends of long episodes.",
        SettingGroup.CRITIC,
        limits=Limits(least=0),
        zero_means="that such tasks are treated as any other",
        adapts="critic_damping",
        needs=(Need.ON_POLICY, Need.SEPARATE_CRITIC, Need.KFAC_CRITIC, Need.CURVATURE),
    )
    critic_stats_decay: float = setting(
        0.0,
        "Keep this share of the critic's averaged curvature each time that new statistics are added.",
        SettingGroup.CRITIC,
        limits=Limits(least=0, below=1),
        zero_means="the same as `stats_decay`",
        needs=(Need.SEPARATE_CRITIC, Need.KFAC_CRITIC, Need.CURVATURE),
    )
    critic_cold_steps: int = setting(
        0,
        "Let the critic begin with this many steps of SGD with momentum, before K-FAC's.",
        SettingGroup.FIRST_ORDER,
        limits=Limits(least=0),
        zero_means="the same as `cold_steps`",
        needs=(Need.SEPARATE_CRITIC, Need.KFAC_CRITIC),
    )
    critic_cold_learning_rate: float = setting(
        0.0,
        "Use this learning rate in the critic's SGD steps that come before K-FAC's.",
        SettingGroup.FIRST_ORDER,
        limits=Limits(least=0),
        zero_means="the same as `critic_learning_rate`",
        needs=(Need.SEPARATE_CRITIC, Need.KFAC_CRITIC, Need.ANY_COLD_STEPS),
    )

    checkpoint_seconds: float = setting(
        300.0,
        "Save a checkpoint each time that this many seconds have passed.",
        SettingGroup.RUN,
        details="A run is also saved when it ends or is stopped.",
        limits=Limits(least=0),
        scope=Scope.ADJUSTABLE,
        zero_means="after every update",
    )
    keep_checkpoints: int = setting(
        3,
        "Keep this many of the latest checkpoints, and delete older ones.",
        SettingGroup.RUN,
        limits=Limits(least=1),
        scope=Scope.ADJUSTABLE,
    )
    log_interval: int = setting(
        1,
        "Write a row of `progress.csv` once in this many updates.",
        SettingGroup.RUN,
        limits=Limits(least=1),
        scope=Scope.ADJUSTABLE,
    )
    info_keys: tuple[str, ...] = setting(
        (),
        "Log these numbers from the environment's `info`.",
        SettingGroup.RUN,
        details="An episode counts with the last value that it gave. `is_success` is logged unasked, as "
        "`success_rate`.",
        scope=Scope.ADJUSTABLE,
        is_common=True,
    )
    eval_every: int = setting(
        0,
        "Score the policy on fresh episodes once in this many steps.",
        SettingGroup.RUN,
        details="These scores then decide which policy is kept as `best.zip`.",
        limits=Limits(least=0),
        scope=Scope.ADJUSTABLE,
        zero_means="never",
        is_common=True,
    )
    eval_episodes: int = setting(
        10,
        "Play this many episodes in each evaluation during training.",
        SettingGroup.RUN,
        limits=Limits(least=1, most=1_000_000),
        scope=Scope.ADJUSTABLE,
        needs=(Need.EVALUATIONS,),
    )
    eval_env: str = setting(
        "",
        "Play the evaluations during training in this environment, and not in the one that is trained on.",
        SettingGroup.RUN,
        details="It must have the same spaces. It gets the run's `wrappers` and `frame_stack`, but not its "
        "`env_kwargs`.",
        scope=Scope.ADJUSTABLE,
        needs=(Need.EVALUATIONS,),
    )
    eval_env_kwargs: dict[str, Any] = setting(
        {},
        "Make the environment of the evaluations during training with these arguments.",
        SettingGroup.RUN,
        details="Without `eval_env`, they override those of `env_kwargs`.",
        scope=Scope.ADJUSTABLE,
        needs=(Need.EVALUATIONS,),
    )

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.rollout_steps

    @property
    def is_curious(self) -> bool:
        """The bonus is in the units of normalised rewards, and is computed from an MLP's inputs."""
        return bool(self.curiosity) and self.normalize_rewards and self.network == "mlp"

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
ABOUT: Mapping[str, About] = {name: field.metadata["about"] for name, field in FIELDS.items()}
ADJUSTABLE = frozenset(name for name, about in ABOUT.items() if about.scope is Scope.ADJUSTABLE)
ARCHITECTURE = tuple(name for name, about in ABOUT.items() if about.scope is Scope.ARCHITECTURE)
