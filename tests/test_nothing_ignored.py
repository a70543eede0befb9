"""No setting, edit or failure is passed over in silence."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import tomli_w
import toy_envs
from run_helpers import FORMAT_1

from acktr import ACKTR
from acktr.bench import plan
from acktr.bench.suites import SUITES
from acktr.cli import main
from acktr.common.task import Task
from acktr.config.files import read_config
from acktr.config.presets import resolve_preset
from acktr.config.relevance import idle_settings
from acktr.config.settings import FIELDS, Settings
from acktr.errors import InputError

pytestmark = pytest.mark.usefixtures("elsewhere")
LEARN = ACKTR.learn


@pytest.fixture
def settings_of(monkeypatch):
    """The settings that a command would train with."""
    seen = []
    monkeypatch.setattr(ACKTR, "learn", lambda self, *_, **__: seen.append(self.settings))

    def run(arguments):
        assert main(["train", *arguments.split()]) == 0
        return seen.pop()

    return run


def test_a_long_config_file_keeps_its_preset(settings_of):
    left_out, recipe = {"max_kl", "gae_lambda", "critic_hidden_sizes"}, resolve_preset("continuous", {})
    repeated = {k: v for k, v in dataclasses.asdict(recipe).items() if k not in left_out}
    Path("long.toml").write_text(tomli_w.dumps(repeated))
    assert len(repeated) > len(FIELDS) * 0.8
    assert settings_of("Pendulum-v1 --config long.toml") == resolve_preset("continuous", {})


def test_a_runs_config_file_has_a_format_and_repeats_the_run(capsys, settings_of):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ACKTR, "learn", LEARN)
        agent = ACKTR("Pendulum-v1", preset="a2c", gamma=0.9).learn(0, out="run")
    assert Path("run/config.toml").read_text().startswith("acktr_format = 5\n")
    assert settings_of("--config run/config.toml") == agent.settings
    assert main(["train", "--config", "run/config.toml", "--damping", "5"]) == 2
    assert main(["train", "--config", "run/config.toml", "--preset", "continuous"]) == 2
    Path("new.toml").write_text("acktr_format = 6")
    assert main(["train", "Pendulum-v1", "--config", "new.toml"]) == 2
    idle, preset, newer = capsys.readouterr().err.splitlines()
    assert "damping would have no effect" in idle and "--preset would have no effect" in preset
    assert "format 6, of a newer acktr" in newer


def test_typing_the_defaults_changes_nothing(settings_of):
    assert settings_of("Pendulum-v1 --gamma 0.99 --max-kl 0.16") == resolve_preset("continuous", {})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "Pendulum-v1 --optimizer adam --damping 5",
            "damping would have no effect here: it needs optimizer kfac",
        ),
        ("Pendulum-v1 --preset a2c --learning-rate 0.1", "first_order_rate"),
        ("Pendulum-v1 --first-order-rate 0.1", "it needs RMSProp or Adam"),
        ("Pendulum-v1 --shared-trunk --critic-steps 9", "it needs a critic of its own"),
        ("Pendulum-v1 --value-coef 9", "it needs shared_trunk or joint_update"),
        ("Pendulum-v1 --recurrent-size 9", "it needs recurrent lstm or gru"),
        ("Pendulum-v1 --conv-leak 0.1", "it needs a built-in CNN"),
        ("Pendulum-v1 --eval-episodes 3", "it needs eval_every"),
        ("CartPole-v1 --initial-log-std 0", "it needs continuous actions"),
        ("CartPole-v1 --episodic-life", "it needs an Atari id"),
        ("CartPole-v1 --env Acrobot-v1", "Name one environment"),
        (f"Pendulum-v1 --init-from {FORMAT_1 / 'run'} --policy-gain 1", "it needs new weights"),
    ],
)
def test_a_setting_without_effect_is_refused(arguments, message, capsys):
    assert main(["train", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "options", [{"optimizer": "adam"}, {"shared_trunk": True, "curvature": "none"}], ids=str
)
def test_what_is_called_idle_really_changes_nothing(options):
    base = dataclasses.asdict(resolve_preset("discrete", {"num_envs": 2, "rollout_steps": 8, **options}))
    idle = idle_settings(Task("CartPole-v1"), Settings(**base))
    changed = {
        name: not value
        if isinstance(value, bool)
        else value + 1
        if isinstance(value, int)
        else value / 2 + 0.01
        for name in idle
        if isinstance(value := base[name], int | float)
    }
    if options.get("optimizer") == "adam":  # its critic would borrow them
        base |= {"critic_damping": 0.1, "critic_stats_decay": 0.8, "critic_cold_steps": 1}
        changed = {name: v for name, v in changed.items() if "cold_" not in name or name == "cold_steps"}
    assert len(changed) >= 25
    plain, other = (
        ACKTR("CartPole-v1", **base | own).learn(48).state.policy.arrays() for own in ({}, changed)
    )
    assert all((plain[name] == other[name]).all() for name in plain)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('env = "Pendulum-v1"', 'env = "toy_envs:Echo"', "use --env"),
        ('network = "mlp"', 'network = "toy_envs:keras_trunk"', "use --network"),
        ("gamma = 0.99", "gamma = 0.5", "has gamma 0.99, not 0.5 as in its config.toml"),
    ],
)
def test_an_edit_that_a_resume_cannot_follow_is_refused_and_kept(old, new, message, capsys):
    path = shutil.copytree(FORMAT_1 / "run", Path("run")) / "config.toml"
    path.write_text(edited := path.read_text().replace(old, new))
    assert main(["train", "--resume", "run", "--steps", "2000"]) == 2
    assert message in capsys.readouterr().err
    with pytest.raises(InputError, match=message):
        ACKTR.load("run").learn(1, out="run")
    assert path.read_text() == edited


def test_an_edit_that_a_resume_can_follow_holds_in_python_too():
    path = shutil.copytree(FORMAT_1 / "run", Path("run")) / "config.toml"
    path.write_text(path.read_text().replace("log_interval = 1", "log_interval = 7"))
    agent = ACKTR.load("run").learn(0, out="run")
    assert read_config(path)["log_interval"] == agent.settings.log_interval == 7
    path.write_text(path.read_text().replace("log_interval = 7", "log_interval = 8"))
    with pytest.raises(InputError, match="Load the run again"):
        agent.learn(0, out="run")


def test_a_failed_evaluation_is_raised_even_if_the_callback_stops_the_run(monkeypatch):
    monkeypatch.setattr(ACKTR, "evaluate", lambda *_, **__: 1 / 0)
    seen, agent = [], ACKTR(toy_envs.Counter, num_envs=2, rollout_steps=4, eval_every=8)
    with pytest.raises(ZeroDivisionError):
        agent.learn(80, callback=lambda metrics: bool(seen.append(metrics)))
    assert len(seen) == 1


def test_a_suite_refuses_a_setting_only_if_it_has_no_effect_in_any_run():
    def resolve_preset(*tasks):
        return plan.settings_by_run(
            plan.plan(SUITES["quick"], tasks, None, range(1), {"initial_log_std": [0]})
        )

    assert len(resolve_preset("CartPole-v1", "Pendulum-v1")) == 4
    with pytest.raises(InputError, match="initial_log_std would have no effect"):
        resolve_preset("CartPole-v1")
