"""What a setting declares about itself. The checks, the help and the reference page all read it."""

import dataclasses
import enum
from typing import Any, NamedTuple


class SettingGroup(enum.Enum):
    """The headings of the help and of the reference page, in their order."""

    RUN = "The run"
    ENVIRONMENT = "The environment"
    INPUTS = "Observations and rewards"
    NETWORK = "The network"
    OBJECTIVE = "Returns and exploration"
    ACTOR = "The actor's step"
    CRITIC = "The critic"
    REPLAY = "Replay"
    CURVATURE = "The curvature"
    FIRST_ORDER = "First-order steps"


class Scope(enum.Enum):
    """How long a setting has to keep its value."""

    ADJUSTABLE = "A resumed run may change it."
    RUN = "It is fixed for the whole run."
    ARCHITECTURE = "It goes with the weights, so `init_from` keeps it too."


@enum.unique
class Need(enum.Enum):
    """What a run must have for a setting to have an effect. `relevance.py` tests for each."""

    KFAC_ACTOR = "`optimizer` kfac"
    KFAC_RATE = "`optimizer` kfac (the rate of RMSProp and Adam is `first_order_rate`)"
    KFAC_CRITIC = "`critic_optimizer` kfac"
    ANY_KFAC = "`optimizer` kfac, or a critic of its own with `critic_optimizer` kfac"
    ANY_FIRST_ORDER = "RMSProp or Adam as an optimizer"
    CURVATURE = "a `curvature` other than none"
    FACTORS = "`curvature` kronecker or series"
    ACTOR_COLD_STEPS = "`cold_steps`"
    ANY_COLD_STEPS = "`cold_steps` or `critic_cold_steps`"
    JOINT_UPDATE = "`shared_trunk` or `joint_update`"
    SEPARATE_CRITIC = "a critic of its own, with no `shared_trunk` or `joint_update`"
    CRITIC_TRUNK = "a critic with its own trunk"
    HIDDEN_LAYERS = "`hidden_sizes`"
    CRITIC_HIDDEN_LAYERS = "`critic_hidden_sizes`"
    RECURRENT_CELL = "`recurrent` lstm or gru"
    BUILT_IN_CNN = "a built-in CNN"
    PLAIN_CNN = "a CNN other than impala_cnn"
    NEW_WEIGHTS = "new weights, not those of `init_from`"
    FIRST_NOISE = "`replay`, or new weights and not those of `init_from`"
    ON_POLICY = "a preset other than replay"
    REPLAY = "the preset replay"
    MLP = "`network` mlp"
    DISCRETE_ACTIONS = "discrete actions"
    CONTINUOUS_ACTIONS = "continuous actions"
    BOUNDED_ACTIONS = "actions with two bounds"
    NORMALIZED_OBSERVATIONS = "`normalize_observations`"
    NORMALIZED_REWARDS = "`normalize_rewards`"
    RAISED_HORIZON = "`horizon_scale`"
    SHARED_KL = "`usual_kl_share`"
    CURIOSITY = "`curiosity`, with `network` mlp and `normalize_rewards`"
    ATARI = "an Atari id"
    SEVERAL_ENVIRONMENTS = "several environments other than Atari's"
    EVALUATIONS = "`eval_every`"


class Limits(NamedTuple):
    """Of a number, or of each number in a list. `least` and `most` are allowed values; the others are not."""

    least: float | None = None
    above: float | None = None
    most: float | None = None
    below: float | None = None


@dataclasses.dataclass(frozen=True)
class About:
    """In its texts, as in those of `Need`, backticks mark code."""

    sentence: str  # what the setting does, for a reader who has seen no other
    group: SettingGroup
    details: str = ""  # further sentences, which the short help leaves out
    limits: Limits = Limits()  # noqa: RUF009 (it is immutable)
    scope: Scope = Scope.RUN
    zero_means: str | None = None  # completes "0 means …", where 0 is more than a number
    adapts: str | None = None  # the setting whose value this one varies during a run, unless it is 0
    needs: tuple[Need, ...] = ()  # a refusal names the first that is not met
    is_common: bool = False  # whether the short help shows it


def setting(default: Any, sentence: str, group: SettingGroup, **further: Any) -> Any:
    """A field of `Settings`. The `further` keywords are those of `About`."""
    metadata = {"about": About(sentence, group, **further)}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def without_markup(text: str) -> str:
    return text.replace("`", "")
