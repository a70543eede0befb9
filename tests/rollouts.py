"""A runner and a learner around one policy, without an agent."""

from typing import NamedTuple

import numpy as np

from acktr.algorithm.advantages import estimate_advantages
from acktr.algorithm.interface import UpdatePlan
from acktr.algorithm.on_policy import OnPolicyLearner
from acktr.algorithm.setup import Setup
from acktr.algorithm.transitions import Transitions
from acktr.common.stopwatch import Stopwatch
from acktr.common.task import Task
from acktr.config.presets import resolve_preset
from acktr.config.schedules import critic_lambda
from acktr.nets.weights import Weights
from acktr.policies import ActorCritic
from acktr.runner import Runner

PLAIN = {"gamma": 0.5, "gae_lambda": 1, "normalize_observations": False, "normalize_rewards": False}


def runner_for(env, preset="plain", count=1, backend="auto", **overrides):
    task, settings = Task(env), resolve_preset(preset, {"num_envs": count, **overrides})
    policy = ActorCritic(task.observations, task.actions, settings, Weights(np.random.default_rng(0)))
    environments = task.open(backend, count, np.random.SeedSequence(0))
    return Runner(environments, policy, settings, Stopwatch(), task.time_limit), policy


def collect(runner):
    return runner.collect(np.random.default_rng(0))


def learner_for(runner, rollout=None):
    learner = OnPolicyLearner(Setup(runner._policy, runner._settings))
    if rollout:
        learner.build(rollout)
    return learner


class Estimate(NamedTuple):
    returns: np.ndarray
    advantages: np.ndarray
    batch: Transitions


def estimate(runner, rollout):
    """What a new learner makes of the rollout before any step. The rewards' units stay as they are."""
    learner, settings, units = learner_for(runner), runner._settings, runner._policy.reward_units
    before = units.state()
    rewards, values = learner.scale_rewards(rollout, settings.gamma)[0], learner.critic.values(rollout)
    units.set_state(before)
    advantages, further = (
        estimate_advantages(rollout, rewards, values, settings.gamma, reach)
        for reach in (settings.gae_lambda, critic_lambda(settings, settings.gamma))
    )
    returns = values.now + further
    return Estimate(
        returns, advantages, Transitions.of(rollout, returns, settings).with_advantages(advantages)
    )


def counter_rollout(env, **overrides):
    """Seven steps, under a critic whose value is 100 + 10 · the step count, and the update's report."""
    runner, policy = runner_for(env, **{**PLAIN, "rollout_steps": 7, "critic_hidden_sizes": (), **overrides})
    policy.networks.value_head.kernel.assign([[10.0]])
    policy.networks.value_head.bias.assign([100.0])
    rollout = collect(runner)
    return rollout, learner_for(runner, rollout).update(rollout, UpdatePlan(0, 0, 0.01, 1, gamma=0.5))
