"""`acktr bench` beside the user's own files, and with text that is not ASCII."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from run_helpers import FORMAT_1

from acktr.bench import command, figures, report, results, summary
from acktr.bench.board import say
from acktr.bench.ledger import LEDGER
from acktr.bench.local import Processes
from acktr.bench.plan import Run
from acktr.cli import main

pytestmark = pytest.mark.usefixtures("elsewhere")

REPORT_FILES = ["report.md", "scores.csv", "curves.csv", "published.csv", "curves.png", "scores.png"]
REBUILD = ["bench", "quick", "--out", ".", "--report-only"]
RUN = ["bench", "quick", "--out", ".", "--tasks", "CartPole-v1", "--preset", "a2c", "--seeds", "1"]


@pytest.fixture
def stored():
    shutil.copytree(FORMAT_1 / "bench/results", "results")
    [result] = results.read_all(Path()).values()
    return result


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refusal(words, capsys):
    """The message of a command that must change nothing."""
    before = contents()
    assert main(words) == 2
    assert contents() == before
    return capsys.readouterr().err


@pytest.mark.parametrize("name", REPORT_FILES)
def test_a_file_of_the_users_is_not_overwritten(name, capsys):
    Path("runs").mkdir()
    Path(name).write_text("# Benchmark report\n\nMine.\n")
    assert f"{name}. Move that away" in refusal(RUN, capsys)
    shutil.copytree(FORMAT_1 / "bench/results", "results")
    assert f"{name}. Move that away" in refusal(REBUILD, capsys)


def test_the_report_replaces_its_own_files_until_one_is_edited(stored, capsys):
    assert main(REBUILD) == main([*REBUILD, "--threshold", "CartPole-v1=77"]) == 0
    assert "| 77 |" in Path("report.md").read_text()
    assert {path.name for path in Path().iterdir()} == {*REPORT_FILES, LEDGER, "results"}
    with Path("scores.csv").open("a") as file:
        file.write("a row of mine\n")
    assert "scores.csv. Move that away" in refusal(REBUILD, capsys)


def test_a_file_that_appears_during_the_runs_is_not_overwritten(monkeypatch):
    monkeypatch.setattr(command.Pool, "run", lambda *_: Path("report.md").write_text("mine"))
    assert main(RUN) == 2
    assert Path("report.md").read_text() == "mine"


def test_a_folder_with_no_ledger_is_reported_again_and_loses_nothing(stored, capsys):
    assert main(REBUILD) == 0
    Path(LEDGER).unlink()
    edited = Path("report.md").read_text().replace("## Scores", "## My scores")
    Path("report.md").write_text(edited)
    Path("curves.png").rename("ours.png")
    Figure().savefig("curves.png", dpi=150)  # as `acktr plot` does
    assert "curves.png. Move that away" in refusal(REBUILD, capsys)

    Path("ours.png").replace("curves.png")
    assert main(REBUILD) == 0
    assert "## Scores" in Path("report.md").read_text()
    assert [path.read_text() for path in Path("earlier-report-1").iterdir()] == [edited]


def test_other_files_among_the_results_are_left_alone(stored, capsys):
    Path("results/ppo_seed1.json").write_text('{"score": 3}')
    Path("results/large.json").write_text(json.dumps([0] * 2**20))
    assert list(results.read_all(Path()).values()) == [stored]
    [path] = Path("results").glob("CartPole*")
    path.rename("results/CartPole-v1_a2c_50000_seed1.json")
    assert "is not the result of the run of that name" in refusal(RUN, capsys)
    path.write_text("")
    assert "is damaged" in refusal(REBUILD, capsys)


@pytest.mark.parametrize("name", ["runs", "results"])
def test_a_file_in_the_place_of_a_folder_is_refused_before_any_run(name, capsys):
    Path(name).write_text("mine")
    assert f"{name} is a file, not a folder" in refusal(RUN, capsys)


def test_a_tilde_is_the_home_folder(stored, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert main(["bench", "quick", "--out=~", "--report-only"]) == 0
    assert Path("report.md").exists()


def test_a_log_keeps_what_it_held_and_is_utf_8_in_any_locale(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    run = Run("Café-v0", "a2c", {}, 10, 1)
    Path("runs").mkdir()
    run.log_in(Path()).write_text("earlier")
    assert Processes(Path(), 1, 1).carry_out(run, print).startswith("Unknown environment Café-v0.")
    assert run.log_in(Path()).read_text("utf-8").startswith("earlier")


@pytest.mark.parametrize("typed", ["é", "é".encode().decode("ascii", "surrogateescape")], ids=["utf8", "c"])
@pytest.mark.filterwarnings("error")  # such as Matplotlib's of a missing glyph
def test_the_report_shows_text_as_it_was_typed(typed, stored):
    run = Run(f"robot:Caf{typed}-v0", "a2c", {"env_kwargs": {"name": f"{typed}日"}}, 10, 1)
    found = [dataclasses.replace(stored, run=run)]
    report.write_report(Path(), found, {}, {"other": f"No {typed}."})
    assert '| robot:Café-v0 | a2c env_kwargs={"name": "é日"} |' in Path("report.md").read_text("utf-8")
    assert "| No é. |" in Path("report.md").read_text("utf-8")
    assert '""é日""' in Path("scores.csv").read_text("utf-8")
    [label] = figures.score_figure(summary.summarise(found, {})).legends[0].get_texts()
    assert label.get_text() == 'a2c env_kwargs={"name": "é\\u65e5"}'


def test_a_stored_run_with_such_text_keeps_its_name():
    run = Run("A-v0", "a2c", {"env_kwargs": {"n": "é"}}, 10, 1)
    assert run.name == "A-v0_a2c_env_kwargs=_n_u00e9__9fdf6430_10_seed1"


def test_an_ascii_locale_gets_the_same_report(stored):
    run = dataclasses.replace(stored.run, overrides={"env_kwargs": {"name": "é"}})
    dataclasses.replace(stored, run=run).write(Path("résumé"))
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    words = [sys.executable, "-m", "acktr", "bench", "quick", "--out", "résumé", "--report-only"]
    subprocess.run(words, env=os.environ | ascii_only, check=True)
    assert '{"name": "é"}' in Path("résumé/report.md").read_text("utf-8")


def test_a_line_is_printed_in_any_encoding(monkeypatch):
    with Path("output").open("w", encoding="cp1252") as output:
        monkeypatch.setattr(sys, "stdout", output)
        say("é γ")
    assert Path("output").read_text("cp1252") == "é \\u03b3\n"
