"""Each finding comes from a task that is built to cause it, and healthy runs get none."""

import dataclasses
import itertools
import json
import math
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from reporting_envs import Bandit, second_pays

from acktr import ACKTR
from acktr.algorithm.interface import ActorReport, Skip, UpdatePlan, UpdateReport
from acktr.common.episodes import Episode
from acktr.runs.diagnosis import diagnose
from acktr.runs.metrics import Progress

pytestmark = pytest.mark.usefixtures("elsewhere")
BOX = gym.spaces.Box(-1, 1, (1,))
SMALL = {"num_envs": 8, "rollout_steps": 8, "hidden_sizes": [], "critic_hidden_sizes": []}


def findings(factory, updates=30, **settings):
    return [finding.name for finding in ACKTR(factory, **SMALL | settings).learn(64 * updates).diagnose()]


def test_a_run_without_reward_says_so_at_its_end_and_after_loading(capsys):
    agent = ACKTR(lambda: Bandit(lambda *_: 0, length=4), **SMALL)
    agent.learn(64 * 12, out="run", verbose=True)
    [finding] = ACKTR.load("run").diagnose()
    assert "Every reward has been 0" in finding.symptom and "entropy_coef" in finding.remedy
    assert " ".join(capsys.readouterr().out.split()).endswith(f"signs of trouble: - {finding}")
    assert json.loads(Path("run/summary.json").read_text())["findings"] == {"no_reward": str(finding)}


def test_a_policy_that_settles_for_a_sure_penny_has_collapsed_and_never_succeeds():
    found = findings(lambda: second_pays(info={"is_success": False}), max_kl=0.3)
    assert found == ["no_success", "entropy_collapsed"]


def test_rewards_of_pure_noise_leave_the_critic_nothing_to_explain():
    found = findings(lambda: Bandit(lambda _, rng: rng.normal()), max_kl=1e-3)
    assert found == ["no_progress", "critic_explains_nothing"]


def test_a_tiny_learning_rate_keeps_the_kl_far_below_its_bound():
    assert findings(second_pays, learning_rate=1e-5)[:2] == ["no_progress", "kl_too_low"]


def test_equal_features_under_a_diagonal_curvature_throw_the_kl_far_above_its_bound():
    def make():
        env = Bandit(lambda action, rng: rng.normal() * (1 + action[0]), BOX)
        return gym.wrappers.TransformObservation(
            env, lambda seen: seen.repeat(60), gym.spaces.Box(-1, 1, (60,))
        )

    settings = {"curvature": "diagonal", "measure_kl": False, "max_kl": 1e-3, "preset": "discrete"}
    assert "kl_too_high" in findings(make, 12, **settings)


def test_a_best_action_beyond_the_bounds_saturates_them():
    found = findings(
        lambda: Bandit(lambda action, _: -((action[0] - 5) ** 2), BOX), max_kl=0.3, overshoot_coef=0
    )
    assert found == ["saturated_actions"]


@pytest.mark.filterwarnings("ignore:overflow")
def test_observations_that_overflow_skip_steps():
    def make():
        factors = itertools.cycle([1] * 78 + [1e30] * 2)  # the first and the last observation of an episode
        return gym.wrappers.TransformObservation(second_pays(), lambda seen: seen * next(factors), BOX)

    assert findings(make, 12, normalize_observations=False, stats_interval=1)[0] == "skipped_steps"


@pytest.mark.parametrize("env", [second_pays, toy_envs.Echo])
def test_a_solved_task_is_healthy_although_its_entropy_and_kl_are_tiny(env):
    assert findings(env, 30, max_kl=0.3) == []


def judged(env, scores, lengths=None, rewards=(0, 1), max_kl=0.01, **vitals):
    """A run with these returns, update by update, and the other signs at their worst."""
    start, progress, rng = (
        ACKTR(env, max_kl=max_kl).state.snapshot(False),
        Progress(),
        np.random.default_rng(0),
    )
    progress.vitals = dataclasses.replace(progress.vitals, **vitals)
    for update, score in enumerate(scores):
        count = 0 if math.isnan(score) else 16
        episodes = [Episode(score + rng.normal(), lengths[update] if lengths else 9, 0) for _ in range(count)]
        actor, noise = ActorReport(0, 0, 1e-9, 0, 0.5, Skip.NONE), rng.normal(size=99)
        report = UpdateReport(actor, Skip.NONE, 1, 0 * noise, noise, noise, episodes, math.nan, rewards)
        progress.record(UpdatePlan(0, update, max_kl, 1, 0.99), report, 1)
    return {finding.name: str(finding) for finding in diagnose(dataclasses.replace(start, progress=progress))}


def test_the_returns_decide_whether_the_other_signs_count():
    rising, flat = [*range(30)], [5] * 30
    assert not judged("CartPole-v1", rising)
    assert not judged("CartPole-v1", flat, solved_at=4)
    assert not judged("CartPole-v1", flat[:9])  # too early to tell
    assert [*judged("CartPole-v1", flat)] == ["no_progress", "entropy_collapsed", "critic_explains_nothing"]
    assert [*judged("CartPole-v1", rising, solved_at=99)] == ["entropy_collapsed"]
    assert re.search(
        r"from 0\.\d+ to 2\d\.\d, and then fell to 5\.", judged("CartPole-v1", rising + flat)["return_fell"]
    )


def test_a_step_that_was_shortened_on_purpose_is_no_finding():
    assert [*judged("Pendulum-v1", [5] * 30)] == ["no_progress", "critic_explains_nothing"]
    assert "Try max_kl 0.01" in judged("Pendulum-v1", [5] * 30, max_kl=1e-7)["kl_too_low"]


def test_a_constant_reward_is_a_signal_where_lengths_differ():
    assert not judged("CartPole-v1", range(30), lengths=range(1, 31), rewards=(1, 1))


def test_a_task_without_an_end_is_told_to_get_one():
    assert [*judged("Pendulum-v1", [math.nan] * 700)] == ["no_episodes"]
