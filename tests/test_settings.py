"""What each setting declares, and the checks, the help and the reference page that follow from it."""

import dataclasses
import math
import re
import tomllib
from pathlib import Path

import pytest
from run_helpers import FORMAT_1

from acktr import ACKTR
from acktr.cli import main
from acktr.cli.setting_flags import flag_of
from acktr.config.descriptions import meaning_of
from acktr.config.files import read_config
from acktr.config.fitting import with_architecture
from acktr.config.metadata import Limits, Need, Scope, SettingGroup
from acktr.config.presets import PRESETS, resolve_preset
from acktr.config.reference import reference_page
from acktr.config.settings import ABOUT, ADJUSTABLE, ARCHITECTURE, FIELDS, Settings
from acktr.config.values import checked_settings
from acktr.errors import InputError

pytestmark = pytest.mark.usefixtures("elsewhere")
COMMON = [name for name, about in ABOUT.items() if about.is_common]
NUMERIC = [name for name, field in FIELDS.items() if field.type in (int, float, tuple[int, ...])]
PAGE = Path(__file__).parents[1] / "docs/settings.md"


@pytest.fixture
def help_of(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")

    def show(arguments):
        with pytest.raises(SystemExit) as stop:
            main(arguments.split())
        assert stop.value.code == 0
        return capsys.readouterr().out

    return show


def entries(text):
    """Each flag of a help, with its heading and its text on one line."""
    found = {}
    for section in text.split("\n\n"):
        heading, *flags = re.split(r"\n  (?=--)", section)
        for entry in flags:
            found[re.match(r"[\w-]+", entry)[0]] = heading.partition(":")[0], " ".join(entry.split())
    return found


def test_the_short_help_has_the_common_settings_in_groups_within_70_lines(help_of):
    text = help_of("train --help")
    assert len(text.splitlines()) <= 70 and max(map(len, text.splitlines())) <= 80
    shown = entries(text)
    headings = {name: shown[flag_of(name)][0] for name in FIELDS if flag_of(name) in shown}
    assert headings == {name: ABOUT[name].group.value for name in COMMON}
    assert {"steps", "seed", "num_envs", "gamma", "max_kl", "network"} < set(COMMON)
    assert {"--out", "--resume", "--config", "--preset", "--help-all"} < set(shown)
    assert shown["--gamma"][1].endswith("[0.99]") and shown["--max-kl"][1].endswith("[0.16*]")


@pytest.mark.parametrize("command", ["", "eval", "play", "plot", "export", "bench"])
def test_the_other_helps_are_short_too(command, help_of):
    lines = help_of(f"{command} --help").splitlines()
    assert len(lines) <= 70 and max(map(len, lines)) <= 80


def test_help_works_beside_baselines_flags(help_of):
    assert help_of("train --alg=acktr --help") == help_of("train --help")


@pytest.mark.parametrize("command", ["train", "bench"])
def test_the_full_help_has_every_setting_with_its_sentence_range_scope_and_default(command, help_of):
    text = help_of(f"{command} --help-all")
    shown = entries(text)
    assert text.isascii() and set(entries(help_of(f"{command} --help"))) < set(shown)
    for name in FIELDS.keys() - ({"seed"} if command == "bench" else set()):
        about, (heading, entry) = ABOUT[name], shown[flag_of(name)]
        assert heading == about.group.value and about.sentence.replace("`", "") in entry
        assert re.search(rf"\. Range: \S.*\. Scope: {about.scope.name.lower()}\. Default: \S.*\.$", entry)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--gamma", "Range: 0 to 1. Scope: run. Default: 0.99, but 0.995 in replay."),
        ("--gamma", "Any value but the preset's turns off horizon_scale"),
        ("--momentum", "Range: at least 0 and below 1."),
        ("--steps", "Default: 1e6, but 1e7 in atari, paper-atari, a2c-atari."),
        ("--hidden-sizes", "whole numbers, each 1 to 16384. Scope: architecture. Default: 64 64, but 512 in"),
        ("--recurrent", "Range: none, lstm or gru."),
        ("--critic-damping", "0 means the same as damping."),
        ("--eval-episodes", "It needs eval_every."),
        ("--ray-address", "Ray cluster"),
    ],
)
def test_the_full_help_puts_the_metadata_into_words(flag, words, help_of):
    assert words in entries(help_of("train --help-all"))[flag][1]


@pytest.mark.parametrize("name", FIELDS)
def test_a_setting_has_a_whole_sentence_that_names_only_real_settings(name):
    sentence = ABOUT[name].sentence
    assert re.fullmatch(r"[A-Z][a-z]+( \S+){4,}\.", sentence) and ". " not in sentence
    assert sentence.split()[0] not in ("It", "Its", "They", "Their", "Those", "Of")
    assert [about.sentence for about in ABOUT.values()].count(sentence) == 1
    assert re.fullmatch(r"([A-Z`].*\.)?", ABOUT[name].details)
    others = {"paper_cnn", "cnn_small", "impala_cnn", "torch_rmsprop", "curvature_prop", "action_mask"}
    others |= {"is_success", "success_rate", "normalized_relu"}
    assert set(re.findall(r"\b[a-z]+(?:_[a-z]+)+\b", meaning_of(name))) <= {*FIELDS, *others, "init_from"}


def test_every_group_and_need_is_in_use():
    assert {about.group for about in ABOUT.values()} == set(SettingGroup)
    assert {need for about in ABOUT.values() for need in about.needs} == set(Need)


def test_every_flag_works_whether_the_help_shows_it_or_not(monkeypatch):
    seen = []
    monkeypatch.setattr(ACKTR, "learn", lambda self, *_, **__: seen.append(self.settings))
    arguments, wanted = [], resolve_preset("paper-mujoco", {"wrappers": ["TimeLimit(50)"]})
    wanted = dataclasses.replace(wanted, env_kwargs={"g": 9}, eval_every=9, eval_env_kwargs={"g": 9})
    for name, value in dataclasses.asdict(wanted).items():
        if isinstance(value, bool):
            arguments.append(flag_of(name if value else f"no_{name}"))
        elif isinstance(value, dict):
            arguments += [flag_of(name), "g=1", flag_of(name), "g=9"]
        else:
            arguments += [flag_of(name), *map(str, value if isinstance(value, tuple) else [value])]
    assert main(["train", "Pendulum-v1", "--preset", "continuous", *arguments]) == 0
    assert seen == [wanted]


@pytest.mark.parametrize("name", NUMERIC)
def test_a_number_is_held_to_its_range(name):
    kind, limits = FIELDS[name].type, ABOUT[name].limits
    assert limits != Limits()

    def step(value, direction):
        return math.nextafter(value, direction * math.inf) if kind is float else value + direction

    def check(value):
        checked_settings({name: [value] if kind == tuple[int, ...] else value})

    for side, outwards in {"least": -1, "above": -1, "most": 1, "below": 1}.items():
        if (limit := getattr(limits, side)) is not None:
            last = limit if side in ("least", "most") else step(limit, -outwards)
            check(last)
            with pytest.raises(InputError, match=f"^{name} must be .*{side}"):
                check(step(last, outwards))


def test_a_zero_with_a_meaning_is_allowed():
    for name, about in ABOUT.items():
        assert about.zero_means or not about.adapts
        assert not about.zero_means or checked_settings({name: 0}) == {name: 0}


@pytest.mark.parametrize(
    ("given", "turned_off"),
    [
        ({}, set()),
        ({"gamma": 0.99, "max_kl": 0.16}, set()),
        ({"gamma": 0.9}, {"horizon_scale"}),
        ({"max_kl": 0.1}, {"max_kl_per_action", "usual_kl_share"}),
        ({"max_kl": 0.1, "usual_kl_share": 0.5}, {"max_kl_per_action"}),
        ({"gae_lambda": 0.9, "critic_damping": 0.1}, {"outcome_lambda", "outcome_damping"}),
    ],
)
def test_a_chosen_value_turns_off_what_would_adapt_it(given, turned_off):
    settings = resolve_preset("continuous", given)
    assert {
        name for name, about in ABOUT.items() if about.adapts and not getattr(settings, name)
    } == turned_off


def test_the_scopes_are_those_that_stored_runs_rely_on():
    assert {
        *("steps", "backend", "workers", "device", "env_timeout", "checkpoint_seconds", "keep_checkpoints"),
        *("log_interval", "eval_every", "eval_episodes", "eval_env", "eval_env_kwargs", "info_keys"),
    } == ADJUSTABLE
    assert set(ARCHITECTURE) == {
        *(
            "network",
            "shared_trunk",
            "hidden_sizes",
            "activation",
            "critic_hidden_sizes",
            "critic_activation",
        ),
        "replay",
        *("recurrent", "recurrent_size", "paper_inputs", "normalize_observations", "clip_observations"),
        *("center_images", "max_image_features", "conv_leak", "frame_stack"),
    }


@pytest.mark.parametrize(
    ("name", "value", "scope"),
    [
        ("log_interval", 7, Scope.ADJUSTABLE),
        ("gamma", 0.5, Scope.RUN),
        ("activation", "elu", Scope.ARCHITECTURE),
    ],
)
def test_the_scope_decides_what_a_resumed_run_and_a_new_one_from_its_weights_may_change(name, value, scope):
    assert ABOUT[name].scope is scope
    if scope is Scope.ADJUSTABLE:
        assert getattr(ACKTR.load(FORMAT_1 / "run", **{name: value}).settings, name) == value
    else:
        with pytest.raises(InputError, match=name):
            ACKTR.load(FORMAT_1 / "run", **{name: value})
    if scope is Scope.ARCHITECTURE:
        with pytest.raises(InputError, match=f"The stored weights need {name}"):
            with_architecture({name: value}, Settings())
    else:
        assert with_architecture({name: value}, Settings())[name] == value


def test_a_config_file_of_format_1_repeats_its_run(monkeypatch):
    seen, path = [], FORMAT_1 / "run/config.toml"
    monkeypatch.setattr(ACKTR, "learn", lambda self, *_, **__: seen.append(self.settings))
    assert "acktr_format" not in tomllib.loads(path.read_text())
    assert read_config(path).keys() >= FIELDS.keys()
    assert main(["train", "--config", str(path)]) == 0
    assert seen == [ACKTR.load(FORMAT_1 / "run").settings]


def test_the_reference_page_is_up_to_date():
    page = PAGE.read_text(encoding="utf-8")
    assert page == reference_page(), "Write it again with: make docs"
    assert all(len(re.findall(rf"^\| \**`{name}`\** \|", page, re.M)) == 1 for name in FIELDS)
    assert all(f"`{preset}`" in page for preset in PRESETS)
