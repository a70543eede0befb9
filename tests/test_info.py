"""The numbers of an environment's info reach the logs, the plots, callbacks and evaluations."""

import contextlib
import csv
import json
import math
import pickle
import shutil
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from reporting_envs import Reporting
from run_helpers import FORMAT_1, column
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_foreign_vectors import VecEnv
from toy_envs import vector_of

import acktr
from acktr import ACKTR
from acktr.cli import main
from acktr.common.episodes import Episode, EpisodeTracker
from acktr.common.factory import Customisation
from acktr.common.task import Task
from acktr.errors import InputError, RunWarning
from acktr.runs.logs import Logs
from acktr.runs.metrics import Metrics, Progress, column_of

pytestmark = pytest.mark.usefixtures("elsewhere")
MODES = gym.vector.AutoresetMode


def episodes_of(env, keys, backend="auto", steps=8):
    task = Task(env, Customisation(info_keys=keys))
    with contextlib.closing(task.open(backend, 2, np.random.SeedSequence(0))) as environments:
        environments.reset()
        tracker, still = EpisodeTracker(2), task.actions.decode(np.zeros((2, math.prod(task.actions.shape))))
        return [episode for _ in range(steps) for episode in tracker.record(environments.step(still))]


class ReportingVecEnv(VecEnv):
    def step(self, actions):
        infos = [env.step(0)[-1] for env in pickle.loads(pickle.dumps(self.envs))]
        *arrays, own = super().step(actions)
        return *arrays, [info | more for info, more in zip(infos, own, strict=True)]


@pytest.mark.parametrize(
    ("make", "backend"),
    [
        (lambda: Reporting, "serial"),
        (lambda: Reporting, "workers"),
        *((lambda mode=mode: vector_of([Reporting] * 2, mode), "auto") for mode in MODES),
        (lambda: ReportingVecEnv(Reporting, 2), "auto"),
    ],
)
def test_an_episode_has_the_last_value_of_each_key_on_every_back_end(make, backend):
    found = [episode.figures for episode in episodes_of(make(), ("distance", "opening"), backend)]
    figures = {"distance": 30, "opening": 1}
    assert found == [figures | {"is_success": 1}] * 2 + [figures] * 2


def test_envpool_gives_the_keys_that_it_has_and_gymnasium_the_others():
    pytest.importorskip("envpool")
    tasks = {
        key: Task("Hopper-v5", Customisation(info_keys=(key,))) for key in ("x_position", "reward_forward")
    }
    assert [task.choose_backend("auto") for task in tasks.values()] == ["envpool", "serial"]
    ours, theirs = (episodes_of("Hopper-v5", ("x_position",), name, 250)[0] for name in ("envpool", "serial"))
    assert abs(ours.figures["x_position"]) == pytest.approx(abs(theirs.figures["x_position"]), abs=0.3)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trained at level 1 and evaluated at level 5, with three keys that give no number."""
    folder, seen = tmp_path_factory.mktemp("runs") / "first", []
    keys = ["distance", "time", "phase", "place", "distanse"]
    agent = ACKTR(
        Reporting, num_envs=2, rollout_steps=6, info_keys=keys, eval_every=24, eval_env_kwargs={"level": 5}
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RunWarning)
        agent.learn(48, out=folder, callback=seen.append)
    return folder, seen, [str(warning.message) for warning in caught if warning.category is RunWarning]


def test_they_reach_the_logs_and_the_callback(run):
    folder, seen, _ = run
    assert [(m.success_rate, m.distance, m.info["info/time"], m.eprewmean) for m in seen] == [
        (0.5, 30, 7, 3)
    ] * 4
    assert seen[1]._asdict()["eval_distance"] == 30 and pickle.loads(pickle.dumps(seen[0])).distance == 30
    assert (
        column(folder, "distance").tolist() == [30] * 4
        and column(folder, "success_rate").tolist() == [0.5] * 4
    )
    np.testing.assert_equal(column(folder, "eval_return"), [np.nan, 15] * 2)
    np.testing.assert_equal(column(folder, "eval_success_rate"), [np.nan, 1] * 2)  # each one's first episode
    episodes = list(csv.DictReader((folder / "monitor.csv").read_text().splitlines()[1:]))
    assert [(row["distance"], row["is_success"]) for row in episodes[1:3]] == [
        ("30.0", "1.0"),
        ("30.0", "nan"),
    ]
    events = EventAccumulator(str(folder)).Reload()
    assert [(e.step, e.value) for e in events.Scalars("success_rate")] == [(12 * n, 0.5) for n in range(1, 5)]
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["success_rate"], summary["info"]) == (0.5, {"distance": 30, "time": 7})


def test_a_key_without_a_number_is_named_once_and_stops_nothing(run):
    folder, _, warned = run
    assert [message.partition(" Training goes on")[0] for message in warned] == [
        "The info key distanse has not appeared in info so far. Did you mean distance?",
        "The info key phase holds a str, not a number.",
        "The info key place holds an array of shape (2,), not one number.",
    ]
    assert np.isnan(column(folder, "phase")).all() and ACKTR.load(folder).steps == 48


def test_they_reach_evaluations(run, capsys):
    scores = ACKTR.load(run[0]).evaluate(32)
    assert (scores, scores.lengths, np.mean(scores)) == ([3] * 32, [3] * 32, 3)
    assert (scores.success_rate, scores.info["distance"]) == (0.5, 30)
    assert main(["eval", str(run[0]), "--episodes", "32", "--info-keys", "opening", "absent"]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == [
        "Success rate 50%.",
        "Mean opening 1.",
        "No episode's info had a number for absent.",
    ]


def test_they_reach_the_plots(run):
    figure = acktr.plot_runs(run[0])
    drawn = {axes.get_ylabel(): [line.get_ydata()[-1] for line in axes.lines] for axes in figure.axes}
    assert drawn == {
        "Episode return": [3, 15],
        "Success rate": [0.5, 1],
        "distance": [30, 30],
        "info/time": [7, 7],
    }
    assert figure.axes[0].get_legend().get_texts()[0].get_text() == "first (1 seed)"
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_stored_run_gains_a_column_when_it_is_resumed_with_a_key(capsys):
    shutil.copytree(FORMAT_1 / "run", "run")
    before = column("run", "kl")
    assert main(["train", "--resume", "run", "--steps", "1500", "--info-keys", "height"]) == 0
    output = capsys.readouterr()
    assert "Detected: observations of 3 numbers; 1 continuous action; network mlp" in output.out
    assert "  height -  " in output.out and "own form" not in output.err
    assert np.isnan(column("run", "height")).all() and (column("run", "kl")[: len(before)] == before).all()
    [*_, mark] = acktr.plot_runs("run").axes[0].lines
    assert (mark.get_linestyle(), mark.get_xdata()[0]) == (":", 1024)


def test_a_new_column_leaves_the_users_own_alone():
    def log(update, **info):
        with Logs(Path(), "Toy-v0", Progress(update - 1, seconds=update - 1), 1) as logs:
            logs.report(Metrics(*[update] * len(Metrics._fields)).with_info(info), [Episode(1, 1, 0)])

    log(1)
    headings, row = Path("progress.csv").read_text().splitlines()
    Path("progress.csv").write_text(f'{headings},note\n{row},"good, so far"\n')
    log(2, **{"a,b": 2.5})
    log(3, **{"a,b": 3.5})
    rows = csv.DictReader(Path("progress.csv").read_text().splitlines())
    assert [(row["note"], row["a,b"]) for row in rows] == [("good, so far", "nan"), ("", "2.5"), ("", "3.5")]


def test_a_key_cannot_pass_for_another_column_or_for_a_formula():
    keys = ["reward/run", "KL", "r", "eval_x", "success_rate", "=1+1"]
    assert list(map(column_of, keys)) == ["reward/run", *(f"info/{key}" for key in keys[1:])]
    for wrong, cause in [("distance", "a list of texts"), (["a", "A"], "twice"), (["a\nb"], "one line")]:
        with pytest.raises(InputError, match=cause):
            ACKTR(Reporting, info_keys=wrong)
