"""OpenAI baselines' ACKTR trainer: its `learn` function, and the model that it returns."""

import math
import os
import secrets
from pathlib import Path
from typing import Any

import numpy as np

from acktr.acting.actor import masks_for
from acktr.agent import ACKTR, Metrics
from acktr.config.settings import ARCHITECTURE
from acktr.errors import InputError, require_range, suggestion
from acktr.runs.state import RunState
from acktr.runtime.files import PathLike, user_path

__all__ = ["Model", "learn"]

_NETWORK_OPTIONS = ("value_network", "num_layers", "num_hidden", "activation", "nlstm")
_NETWORKS: dict[str, dict[str, Any]] = {
    "conv_only": {"network": "cnn", "hidden_sizes": (), "critic_hidden_sizes": ()},
    "lstm": {"network": "mlp", "hidden_sizes": (), "critic_hidden_sizes": (), "recurrent": "lstm"},
    "cnn_lstm": {"network": "cnn", "recurrent": "lstm"},
}


def learn(
    network: Any,
    env: Any,
    seed: int | None,
    total_timesteps: float = 40e6,
    gamma: float = 0.99,
    log_interval: int = 100,
    nprocs: int = 32,
    nsteps: int = 20,
    ent_coef: float = 0.01,
    vf_coef: float = 0.5,
    vf_fisher_coef: float = 1.0,
    lr: float = 0.25,
    max_grad_norm: float = 0.5,
    kfac_clip: float = 0.001,
    save_interval: int | None = None,
    lrschedule: str = "linear",
    load_path: PathLike | None = None,
    is_async: bool = True,
    *,
    log_path: PathLike | None = None,
    acktr_settings: dict[str, Any] | None = None,
    **network_kwargs: Any,
) -> "Model":
    """Baselines' recipe, with its arguments. `nprocs` is unused, as it is there.

    Args:
        log_path: the run folder, which baselines takes from its global logger. By default `OPENAI_LOGDIR`.
        acktr_settings: fields of `acktr.config.Settings`, which override the recipe.
    """
    for name, value in {"vf_fisher_coef": vf_fisher_coef, "kfac_clip": kfac_clip}.items():
        require_range(name, value, above=0)
    require_range("total_timesteps", total_timesteps, 0, below=math.inf)
    require_range("save_interval", save_interval, 0)
    recipe = {
        "seed": secrets.randbelow(2**31) if seed is None else seed,
        "rollout_steps": nsteps,
        "gamma": gamma,
        **dict.fromkeys(("normalize_observations", "clip_rewards", "episodic_life"), False),
        "clip_observations": True,
        "policy_gain": 0.01,
        "join_biases": True,
        "initial_log_std": 0.0,
        "log_std_rate": 1.0,
        "entropy_coef": ent_coef,
        "value_coef": vf_coef,
        "value_std": 0.5 / vf_fisher_coef,  # its value's curvature is 4c², that of a Gaussian with this std
        "max_kl": kfac_clip / 2,  # it bounds vFv, which is twice the KL
        "learning_rate": lr,
        "learning_rate_schedule": lrschedule,
        "cold_max_norm": max_grad_norm,
        "background_decomposition": is_async,
        "log_interval": log_interval,
        **_network_settings(network, network_kwargs),
    }
    settings = recipe | (acktr_settings or {})
    if settings["network"] == "mlp":
        settings.setdefault("subsample", 0)
    if load_path is not None:  # its weights decide the network
        settings = {k: v for k, v in settings.items() if k not in ARCHITECTURE or callable(v)}
    agent = ACKTR.from_state(RunState.begin(env, "paper-atari", load_path, settings))

    out = log_path or os.environ.get("OPENAI_LOGDIR")
    if save_interval and not out:
        raise InputError("save_interval needs a folder: give log_path, or set OPENAI_LOGDIR.")

    def save_now_and_then(metrics: Metrics) -> None:
        if out and save_interval and (metrics.nupdates == 1 or metrics.nupdates % save_interval == 0):
            agent.save(Path(user_path(out), f"checkpoint{metrics.nupdates:05d}"))

    batch = agent.settings.batch_size
    try:
        if steps := int(total_timesteps) // batch * batch:
            agent.learn(steps, out=out, callback=save_now_and_then, verbose=True)
    finally:
        agent.close()
    return Model(agent, env, network)


def _network_settings(network: Any, options: dict[str, Any]) -> dict[str, Any]:
    for name, value in options.items():
        if name not in _NETWORK_OPTIONS and (name, value) != ("layer_norm", False):
            known = (*_NETWORK_OPTIONS, *learn.__annotations__)
            raise InputError(f"{name} is not supported.{suggestion(name, set(known) - {name})}")
    if options.get("value_network") not in (None, "shared", "copy"):
        raise InputError(f"value_network must be shared or copy, not {options['value_network']}.")
    settings = {"shared_trunk": options.get("value_network") != "copy", "joint_update": True}
    settings |= _NETWORKS.get(network, {"network": network})
    for name, needed in {
        "num_layers": "mlp",
        "num_hidden": "mlp",
        "activation": "mlp",
        "nlstm": "lstm",
    }.items():
        if name in options and not str(network).endswith(needed):
            raise InputError(f"{name} is for the network {needed}, not {network}.")
    if "recurrent" in settings:
        settings["recurrent_size"] = options.get("nlstm", 128)
    if network == "mlp":
        require_range("num_layers", options.get("num_layers"), 0, 100)
        activation = options.get("activation", "tanh")  # a function, or its name as typed: tf.nn.relu
        own = {
            "hidden_sizes": [options.get("num_hidden", 64)] * int(options.get("num_layers", 2)),
            "activation": str(getattr(activation, "__name__", activation)).rpartition(".")[2],
        }
        settings |= own | {f"critic_{name}": value for name, value in own.items()}
    return settings


class Model:
    """What `learn` returns. Observations come in batches. `agent` is the `ACKTR` behind it."""

    def __init__(self, agent: ACKTR, env: Any, network: Any) -> None:
        self.agent, self._env, self._network = agent, env, network if callable(network) else None

    @property
    def initial_state(self) -> np.ndarray | None:
        policy = self.agent.state.policy
        return policy.blank_state(self.agent.settings.num_envs) if policy.state_size else None

    def step(
        self, observation: Any, S: Any = None, M: Any = None, action_mask: Any = None
    ) -> tuple[Any, ...]:
        """Sampled actions, values, the next state and −log π. `S` is the state; `M` marks new episodes."""
        policy, (inputs, state) = self.agent.state.policy, self._inputs(observation, S, M)
        behaviour = policy.behaviour()
        outputs, values, following, *_ = behaviour.forward(inputs, state)
        masks = masks_for(policy, action_mask, len(outputs))
        actions = behaviour.choose(
            outputs, behaviour.noise(self.agent.state.prediction_rng, len(outputs)), masks
        )
        surprise = -policy.distribution(outputs, masks).log_prob(actions).numpy()
        return behaviour.decode(actions), values, following if policy.state_size else None, surprise

    def value(self, observation: Any, S: Any = None, M: Any = None) -> np.ndarray:
        return self.agent.state.policy.behaviour().forward(*self._inputs(observation, S, M)).values

    def save(self, save_path: PathLike) -> None:
        self.agent.save(save_path)

    def load(self, load_path: PathLike) -> None:
        self.agent = ACKTR.load(load_path, self._env, self._network)

    def _inputs(self, observation: Any, state: Any, starts: Any) -> tuple[list[np.ndarray], np.ndarray]:
        policy, space = self.agent.state.policy, self.agent.state.policy.observations
        packed = space.pack(observation, space.batch_shape(observation)).reshape(-1, *space.shape)
        if state is None or not policy.state_size:
            return policy.preprocessor.prepare(packed), policy.blank_state(len(packed))
        kept = 1 if starts is None else 1 - np.reshape(starts, (-1, 1)).astype(np.float32)
        return policy.preprocessor.prepare(packed), np.asarray(state, np.float32) * kept
