"""`acktr bench`: its plan, its runs, its statistics and its report."""

import csv
import dataclasses
import json
import math
import os
import shutil
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from run_helpers import FORMAT_1, column

from acktr import ACKTR
from acktr.bench import command, job, published, report, results, summary
from acktr.bench.board import Board
from acktr.bench.plan import Run, plan
from acktr.bench.suites import SUITES
from acktr.cli import main
from acktr.common import registry
from acktr.common.task import Task

pytestmark = pytest.mark.usefixtures("elsewhere")

# While the file is there it is far too slow to finish, however late the signal comes on a busy machine.
HELD_COUNTER = """
import os, time, toy_envs

class HeldCounter(toy_envs.Counter):
    def step(self, action):
        if os.path.exists("hold"):
            time.sleep(0.01)
        return super().step(action)
"""


def result(task, score, seed=1, preset="default", steps=1_000_000, **overrides):
    """Its curve rises evenly from 0 to the score."""
    curve = [None, *np.linspace(0, score, 101)[2:]]
    run = Run(task, preset, overrides, steps, seed)
    return results.Result(run, curve, [score] * 3, [2 * score], True, 0, None, 60, 1, {}, {"acktr": "1"})


def rows(name):
    with Path(name).open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_generality_suite_gives_each_task_its_budget_unless_one_is_chosen():
    suite = SUITES["generality"]
    steps = {run.task: run.steps for run in plan(suite, None, None, range(1), {})}
    assert (steps["LunarLander-v3"], steps["Blackjack-v1"], len(steps)) == (300_000, 50_000, 22)
    assert {run.steps for run in plan(suite, None, None, range(1), {"steps": [1000]})} == {1000}
    assert suite.own_steps.keys() <= steps.keys()
    assert all(callable(registry.find(task)) for task in steps if ":" in task)


def test_a_suite_is_stopped_resumed_and_skipped_and_a_failure_loses_nothing(monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", str(Path(toy_envs.__file__).parent), prepend=os.pathsep)
    Path("held.py").write_text(HELD_COUNTER)
    Path("hold").touch()
    monkeypatch.syspath_prepend(Path.cwd())
    line = "bench quick --preset a2c --seeds 1 --steps 4e4 --out out --tasks held:HeldCounter"
    words = line.split()
    advance, signals = Board.advance, [signal.SIGTERM]

    def stop_once_under_way(board, run, steps):
        advance(board, run, steps)
        if steps and signals:
            os.kill(os.getpid(), signals.pop())

    monkeypatch.setattr(Board, "advance", stop_once_under_way)
    with pytest.raises(SystemExit, match="143"):
        main(words)
    Path("hold").unlink()
    [folder] = Path("out/runs").glob("*seed1")
    assert 0 < ACKTR.load(folder).steps < 40_000
    before = (folder / "progress.csv").read_text()

    assert main([*words, "toy_envs:Broken-v0"]) == 1
    output = capsys.readouterr()
    assert "1 of 2 runs failed" in output.err
    assert "It raised ZeroDivisionError" in output.out
    assert "It raised ZeroDivisionError" in Path("out/report.md").read_text()
    assert (folder / "progress.csv").read_text().startswith(before)
    assert column(folder, "total_timesteps")[-1] == 40_000
    [done] = results.read_all(Path("out")).values()
    assert (done.curve, done.last_returns, done.evaluation, done.random_return) == (
        [9] * 100,
        [9] * 100,
        [9] * 20,
        9,
    )

    shutil.rmtree("out/runs")
    assert main([*words, "--keep-checkpoints", "9"]) == 0
    assert "of which 1 are finished" in capsys.readouterr().out
    assert not Path("out/runs").exists()

    dataclasses.replace(done, settings={**done.settings, "gamma": 0.5}).write(Path("out"))
    assert main(words) == 2
    assert "was run with gamma 0.5, not 0.99" in capsys.readouterr().err


def test_several_values_make_an_ablation(monkeypatch):
    planned = []
    monkeypatch.setattr(command.Pool, "run", lambda _, runs, host, board: planned.extend(runs))
    flags = "--gamma 0.9 0.99 .99 --hidden-sizes 8 8 --hidden-sizes 4 --measure-kl --no-measure-kl"
    others = "--tasks CartPole-v1 --env-kwargs sutton_barto_reward=true --seeds 2 --first-seed 7"
    assert main(f"bench quick {flags} {others}".split()) == 0
    assert len({run.name for run in planned}) == len(planned) == 2**5
    assert [run.seed for run in planned] == [7] * 16 + [8] * 16
    last = {
        "gamma": 0.99,
        "hidden_sizes": [4],
        "measure_kl": False,
        "env_kwargs": {"sutton_barto_reward": True},
    }
    assert planned[-1] == Run("CartPole-v1", "a2c", last, 50_000, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mujco", "invalid choice"),
        ("quick --tasks CartPole-v1 Hoper-v4", "Did you mean Hopper-v4?"),
        ("quick --gamma 0.9 2", "gamma must be at least 0 and at most 1"),
        ("quick --preset paper-atari", "needs images"),
        ("quick --preset paper-mujoco --num-envs 2", "whole_episodes is for one environment"),
        ("quick --preset a2c --critic-optimizer adam", "a critic of its own"),
        ("quick --paper-inputs --recurrent gru", "no recurrent cell"),
        ("quick --learning-rate 1 2", "With the preset a2c, learning_rate would have no effect"),
        ("quick --env-kwargs g=5 g=10", "one value for each key"),
        ("quick --seeds 0", "seeds must be at least 1"),
        ("quick --first-seed -1", "seed must be at least 0"),
        ("atari --seeds 9999", "the limit is 10,000"),
        ("quick --threshold CartPole=9", "not among the tasks"),
        ("quick --threshold CartPole-v1", "invalid threshold"),
        ("quick --report-only", "holds no result"),
        (
            "quick --report-only --tasks Acrobot-v1 --seeds 1 --gamma 0",
            "Leave out --seeds, --tasks, --gamma.",
        ),
        ("quick --checkpoint-seconds 1 2", "makes no ablation"),
    ],
)
def test_wrong_input_is_refused_before_any_run(arguments, message, capsys):
    assert main(["bench", *arguments.split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(Path().iterdir())


def test_the_users_wrappers_join_the_suites():
    for given, count in [("ClipAction", 2), ("acktr.wrappers:Pixels(size=64)", 1)]:
        wrappers = plan(SUITES["pixels"], None, None, range(1), {"wrappers": [[given]]})[0].overrides[
            "wrappers"
        ]
        assert (len(wrappers), wrappers[-1]) == (count, given)


def test_the_papers_tasks_exist_and_have_its_scores():
    for name in ("mujoco", "atari"):
        for task in SUITES[name].tasks:
            assert isinstance(registry.find(task), gym.envs.registration.EnvSpec)
            assert published.papers(task).timesteps == SUITES[name].steps
    assert published.scores("ALE/Pong-v5") == published.scores("Pong-v4") == []


def test_the_random_policy_keeps_to_the_masks():
    assert 0.25 <= job.random_return(Task(toy_envs.Switches)) < 1  # it asserts that its actions are legal


def test_the_bootstrap_matches_the_normal_interval_and_the_iqm_drops_both_ends():
    scores = np.random.default_rng(0).normal(size=400)
    half = 1.96 * scores.std() / 20
    assert summary.mean_of(scores) == pytest.approx(scores.mean() + np.array([0, -half, half]), abs=half / 10)
    assert math.isnan(summary.mean_of([3]).low)
    assert summary.interquartile_mean([np.array([-99.0, 0, 1, 2]), np.array([3.0, 6, 7, 99])]).value == 3
    # Seeds are resampled within their task, so the difference between tasks is no uncertainty.
    assert summary.interquartile_mean([np.zeros(4), np.ones(4)]) == (0.5, 0.5, 0.5)


def test_the_report_sets_our_scores_beside_the_like_published_ones():
    found = [result("Hopper-v4", score, seed) for seed, score in enumerate([1750, 3500, 5250])]
    found += [result("Hopper-v4", 350, preset="a2c"), result("Reacher-v4", -5), result("=1|<b>$x$", 4)]
    text = report.write_report(Path(), found, {"=1|<b>$x$": 2}, {}).read_text()
    assert (
        "| 3 | 3,500 (1,750 to 5,250) | 7,000 (3,500 to 10,500) | 3,500 | 2,625 | 750,000 (2 of 3) |" in text
    )
    assert "| -4.5 | -6 |" in text
    assert "| a2c | 0.10 |\n| default | 1.00 (0.50 to 1.50) |" in text  # on the one task that both have
    assert "| Hopper | ACKTR | 3,500 | Training | ACKTR paper Figure 3 |" in text
    assert "| Hopper | ACKTR | 2,428 | not comparable | TD3 paper" in text
    assert "| Hopper | TRPO | 3,618 | Evaluation | RL Baselines3 Zoo |" in text
    assert r"| =1\|\<b\>\$x\$ |" in text
    assert [(row["task"], row["steps_to_threshold"]) for row in rows("scores.csv")][-1] == (
        "'=1|<b>$x$",
        "500000",
    )
    assert len(rows("curves.csv")) == 400
    assert {row["env"] for row in rows("published.csv")} == {"Hopper", "Reacher"}
    assert all(Path(name).read_bytes().startswith(b"\x89PNG") for name in ("curves.png", "scores.png"))


def test_no_published_score_stands_beside_another_task_or_budget():
    assert summary.summarise([result("Hopper-v4", 1, wrappers=["Pixels"])], {})[0].published == []
    assert (
        "None is known"
        in report.write_report(Path(), [result("Hopper-v4", 1, steps=500)], {}, {}).read_text()
    )


def test_a_recipe_names_its_budget_only_on_a_task_that_has_several():
    found = [result("Hopper-v4", 1), result("Ant-v4", 1, steps=500), result("Reacher-v4", 1, steps=500)]
    assert summary.recipes_of(summary.summarise(found, {})) == ["default"]
    tasks = summary.summarise([*found, result("Ant-v4", 1, steps=900)], {})
    assert summary.recipes_of(tasks) == ["default", "default steps=500", "default steps=900"]


def test_stored_results_rebuild_the_report_and_damaged_ones_are_named(capsys):
    shutil.copytree(FORMAT_1 / "bench", "out")
    words = ["bench", "quick", "--out", "out", "--report-only"]
    [path] = Path("out/results").iterdir()
    stored = json.loads(path.read_text())
    assert main(words) == 0
    assert float(rows("out/scores.csv")[0]["training"]) == pytest.approx(np.mean(stored["last_returns"]))
    damage = {"newer acktr": {**stored, "acktr_bench_format": 2}, "damaged": {**stored, "curve": [1]}}
    for message, fields in damage.items():
        path.write_text(json.dumps(fields))
        assert main(words) == 2
        assert message in capsys.readouterr().err
