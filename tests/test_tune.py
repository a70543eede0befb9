"""`acktr tune`. Most tests put a known function of the settings in the place of training."""

import csv
import math
import sys
import tomllib
from pathlib import Path

import pytest

from acktr import ACKTR
from acktr.cli import main
from acktr.config.presets import PRESETS, resolve_preset
from acktr.config.values import checked_settings
from acktr.tuning import space as spaces
from acktr.tuning.plan import StudyPlan
from acktr.tuning.trainees import STAGES, Outcome, Trainees

pytestmark = pytest.mark.usefixtures("elsewhere")


def tune(more="", space="damping = {low = 1e-3, high = 10, log = true}", out="study?"):
    Path("space.toml").write_text(space)
    return main(
        ["tune", "CartPole-v1", "--steps", "1e3", "--out", out, "--space", "space.toml", *more.split()]
    )


def best(out="study?"):
    return tomllib.loads(Path(out, "best.toml").read_text())


def trials(out="study?"):
    return list(csv.DictReader(Path(out, "trials.csv").read_text().splitlines()))


@pytest.fixture
def scored_by(monkeypatch):
    """Installs a function of an order, and returns the list of the orders that were begun."""

    def install(score):
        def carry_out(_, jobs):
            for job in jobs:
                orders.append(job.order)
                result = score(job.order)
                if not isinstance(result, Outcome):
                    result = Outcome(
                        result if all(job.goes_on(n, result) for n in range(1, STAGES)) else None
                    )
                job.finish(result)

        orders = []
        monkeypatch.setattr(Trainees, "carry_out", carry_out)
        return orders

    return install


def near_one(order):
    return -abs(math.log10(order.config.get("damping", 0.01)))


def test_the_search_closes_in_and_prunes_poor_trials(scored_by, capsys):
    scored_by(near_one)
    assert tune("--trials 20 --gamma 0.9") == 0
    found = best()
    assert found.pop("damping") == pytest.approx(1, rel=0.5)
    assert found == {"env": "CartPole-v1", "preset": "discrete", "steps": 1000, "gamma": 0.9}
    assert len(trials()) == 20 and {row["state"] for row in trials()[4:]} == {"complete", "pruned"}
    assert "defaults               -                -2   -2  -2  -2" in capsys.readouterr().out


def test_a_lucky_seed_does_not_win(scored_by):
    orders = scored_by(lambda order: 99 if order.seed == 1 else near_one(order))
    assert tune("--trials 4 --finalists 4") == 0
    searched, fresh = orders[:4], orders[4:]
    assert best()["damping"] == max(searched, key=near_one).config["damping"] != searched[1].config["damping"]
    assert len(fresh) == 15 and not {order.seed for order in fresh} & {order.seed for order in searched}


def test_the_defaults_stay_unless_they_are_beaten(scored_by, capsys):
    scored_by(lambda order: 1)
    assert tune("--trials 2") == 0
    assert "damping" not in best() and "No trial has beaten the defaults." in capsys.readouterr().out


def test_an_interrupted_study_goes_on_and_repeats_no_finished_run(scored_by, capsys):
    def stops(order):
        if len(first) in (3, 7):
            raise KeyboardInterrupt
        return near_one(order)

    first = scored_by(stops)
    assert [tune("--trials 4"), tune("--trials 4"), tune("--trials 4")] == [130, 130, 0]
    assert first[3].config == first[2].config and len(trials()) == 4
    assert len(first) == 4 + 4 * 3 + 2

    Path("study?/best.toml").write_text("# mine\n")
    later = scored_by(near_one)
    assert tune("--trials 4") == 0 and not later
    assert Path("study?/best-edited.toml").read_text() == "# mine\n" and "damping" in best()
    assert tune("--trials 5 --gamma 0.5") == 2 and "has gamma left out" in capsys.readouterr().err
    assert tune("--trials 5", "damping = [1]") == 2 and "has another space" in capsys.readouterr().err


def test_a_failed_trial_is_passed_over_unless_all_fail(scored_by, capsys):
    scored_by(lambda order: Outcome(failure="It broke.") if order.seed == 0 else near_one(order))
    assert tune("--trials 3") == 0 and [row["state"] for row in trials()] == ["fail", "complete", "complete"]
    orders = scored_by(lambda order: Outcome(failure="It broke."))
    assert tune("--trials 9", out="other") == 1 and len(orders) == 3
    assert "Every trial so far has failed. It broke." in capsys.readouterr().err


def test_a_space_as_windows_saves_it_has_lists_whole_numbers_and_texts(scored_by):
    orders = scored_by(lambda order: len(order.config.get("hidden_sizes", ())))
    lines = (
        "hidden_sizes = [[8], [8, 8, 8]]",
        "rollout_steps = {low = 4, high = 1e1}",
        "activation = ['relu']",
    )
    Path("own.toml").write_bytes(("\ufeff" + "\r\n".join(lines)).encode())
    assert tune("--trials 6 --space own.toml") == 0
    assert (best()["hidden_sizes"], best()["activation"]) == ([8, 8, 8], "relu")
    assert {order.config["rollout_steps"] for order in orders[:6]} <= set(range(4, 11))


def test_the_winners_file_leaves_out_what_it_has_no_use_for(scored_by):
    scored_by(lambda order: order.config.get("recurrent") == "none")
    assert tune("--trials 6", "recurrent = ['none', 'gru']\nrecurrent_size = [4, 8]") == 0
    assert best()["recurrent"] == "none" and "recurrent_size" not in best()


@pytest.mark.parametrize(
    ("more", "space", "cause"),
    [
        ("", "dampng = [1]", "Unknown setting dampng. Did you mean damping?"),
        ("", "damping = 1", "must be a list of choices, or a range"),
        ("", "damping = {low = 2, high = 1}", "low end of damping must be below"),
        ("", "gamma = {low = 0, high = 1, log = true}", "needs a range of gamma above 0"),
        ("", "gamma = [0.9, 2]", "gamma must be at least 0 and at most 1"),
        ("", "seed = [1, 2]", "cannot be tuned"),
        ("", "initial_log_std = [0]", "needs continuous actions"),
        ("", "", "names no setting"),
        ("--gamma 0.5", "gamma = [0.9]", "both searched and fixed"),
        ("--trials 0", "gamma = [0.9]", "trials must be at least 1"),
    ],
)
def test_wrong_input_is_refused_before_anything_is_written(more, space, cause, capsys):
    assert tune(more, space) == 2
    assert cause in capsys.readouterr().err and not Path("study?").exists()


def test_a_file_of_the_users_and_a_missing_extra_are_named(capsys, monkeypatch):
    Path("mine").mkdir()
    Path("mine/best.toml").write_text("gamma = 0.5")
    assert tune(out="mine") == 2 and "already has a best.toml" in capsys.readouterr().err
    Path("mine/study.db").write_text("no database" * 99)
    assert tune(out="mine") == 2 and "Cannot open" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert tune() == 2 and 'pip install ".[tune]"' in capsys.readouterr().err


@pytest.mark.parametrize("preset", PRESETS)
def test_each_presets_space_is_within_the_limits_and_holds_its_own_values(preset):
    recipe = resolve_preset(preset, {})
    for name, values in spaces.usual_space(recipe).items():
        ends = [checked_settings({name: value})[name] for value in spaces.extremes(values)]
        assert min(ends) <= getattr(recipe, name) <= max(ends), name


def test_only_what_has_an_effect_and_is_not_fixed_is_searched():
    def searched(env, **given):
        return set(StudyPlan.of(env, {"steps": 1000, **given}, None, "return", 1).space)

    assert searched("Pendulum-v1") - searched("CartPole-v1", gamma=0.9) == {"gamma", "initial_log_std"}
    assert searched("CartPole-v1", preset="a2c") ^ searched("CartPole-v1") == {
        "first_order_rate",
        "max_kl",
        "damping",
    }


def test_a_real_study_writes_a_file_that_trains_its_winner(monkeypatch):
    Path("space.toml").write_text("first_order_rate = [0.1]")
    flags = (
        "--preset a2c --hidden-sizes --critic-hidden-sizes --space space.toml --trials 1 --seeds 1 --jobs 1"
    )
    assert (
        main(["tune", "reporting_envs:second_pays", "--steps", "400", "--out", "study", *flags.split()]) == 0
    )
    [row] = trials("study")
    seen = []
    monkeypatch.setattr(ACKTR, "learn", lambda self, *_, **__: seen.append(self.settings))
    assert main(["train", "--config", "study/best.toml"]) == 0
    assert (row["state"], seen[0].steps, seen[0].optimizer) == ("complete", 400, "torch_rmsprop")
    assert float(row["return"]) == 1
