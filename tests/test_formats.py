"""What a released format stored opens whole. Each folder of data/formats was written by its release."""

import dataclasses
import json
import shutil
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest
from run_helpers import FORMAT_1, column

from acktr import ACKTR
from acktr.cli import main
from acktr.curvature.capture import patterns
from acktr.errors import CurvatureWarning
from acktr.runs.snapshot import Snapshot

pytestmark = [pytest.mark.usefixtures("elsewhere"), pytest.mark.filterwarnings("ignore:.*only its diagonal")]
RUNS = pytest.mark.parametrize("name", ["run", "unbounded", "images"])
FORMATS = pytest.mark.parametrize("stored", sorted(FORMAT_1.parent.iterdir()), ids=lambda path: path.name)


@pytest.mark.parametrize(
    "run",
    sorted(path.parent for path in FORMAT_1.parent.glob("*/*/config.toml")),
    ids=lambda p: "/".join(p.parts[-2:]),
)
def test_a_stored_run_acts_as_it_did_and_is_saved_whole(run):
    stored, name = run.parent, run.name
    expected, [checkpoint] = (
        json.loads((stored / "actions.json").read_text())[name],
        (stored / name).glob("*/*.zip"),
    )
    ACKTR.load(stored / name).save("again.zip")
    for path in (stored / name, stored / name / "best.zip", "again.zip")[:: 1 if name == "run" else 2]:
        actor = ACKTR.load(path).actor()
        np.testing.assert_allclose(list(map(actor, expected["observations"])), expected["actions"], atol=1e-5)
    saved = Snapshot.read(Path("again.zip"))
    np.testing.assert_equal(vars(saved), vars(Snapshot.read(checkpoint)))
    with zipfile.ZipFile(checkpoint) as file:
        for member in json.loads(file.read("agent.json"))["arrays"]:
            np.testing.assert_array_equal(saved.arrays[member], np.load(file.open(f"{member}.npy")))


@RUNS
@FORMATS
def test_a_stored_run_resumes_with_its_logs_whole(stored, name):
    shutil.copytree(stored / name, "run")
    assert main(["train", "--resume", "run", "--steps", "1500"]) == 0
    for log in ("progress.csv", "monitor.csv"):
        assert Path("run", log).read_text().startswith((stored / name / log).read_text())
    updates = column("run", "nupdates")
    assert updates.tolist() == [*range(1, len(updates) + 1)]
    assert column("run", "total_timesteps")[-1] >= 1500 and not column("run", "skipped_updates").any()
    assert ACKTR.load("run").state.snapshot(True).arrays["optimizer/actor/descent/iterations"] == len(updates)


def test_a_stored_replay_run_resumes_with_its_buffer():
    shutil.copytree(FORMAT_1.parent / "4/replay", "run")
    before = ACKTR.load("run").state.optimizers()
    assert main(["train", "--resume", "run", "--steps", "1152"]) == 0
    after = ACKTR.load("run").state.optimizers()
    rows, iterations = "optimizer/buffer/rows", "optimizer/actor/descent/iterations"
    assert (after[rows] == before[rows]).all(axis=1).sum() == 600 - 128
    assert after[iterations] == before[iterations] + 1


@pytest.mark.parametrize("name", ["run", "images"])
@FORMATS
def test_a_stored_config_file_gives_its_runs_settings(stored, name, monkeypatch):
    seen = []
    monkeypatch.setattr(ACKTR, "learn", lambda self, *_, **__: seen.append(self.settings))
    assert main(["train", "--config", str(stored / name / "config.toml"), "--seed", "3"]) == 0
    assert seen == [dataclasses.replace(ACKTR.load(stored / name).settings, seed=3)]
    written = tomllib.loads((stored / name / "config.toml").read_text())
    assert all(
        json.dumps(getattr(seen[0], k)) == json.dumps(v)
        for k, v in written.items()
        if k not in ("env", "seed", "preset", "acktr_format")
    )


def test_format_1_only_asks_its_folder_which_arguments_were_files():
    Path("old").mkdir()
    Path("old/2.txt").touch()
    with (
        zipfile.ZipFile(FORMAT_1 / "unbounded/best.zip") as source,
        zipfile.ZipFile("agent.zip", "w") as target,
    ):
        header = json.loads(source.read("agent.json"))
        header["folder"], header["settings"]["env_kwargs"] = (
            str(Path("old").absolute()),
            {"a": "2.txt", "b": "x"},
        )
        for member in source.namelist():
            target.writestr(member, json.dumps(header) if member == "agent.json" else source.read(member))
    assert Snapshot.read(Path("agent.zip")).files == ("2.txt",)


def test_a_stored_layer_that_had_a_diagonal_block_resumes_with_its_kronecker_block(monkeypatch):
    import keras

    def network(x):
        volumes = keras.layers.Reshape((1, 1, 4, 1))(x)
        return keras.layers.Flatten()(keras.layers.Conv3D(2, (1, 1, 2))(volumes))

    with monkeypatch.context() as earlier, pytest.warns(CurvatureWarning, match="diagonal block"):
        earlier.delitem(patterns._PATTERNS, "Conv3D")
        ACKTR("CartPole-v1", network=network, num_envs=2, rollout_steps=8).learn(32).save("agent.zip")
    agent = ACKTR.load("agent.zip", network=network).learn(16)
    arrays = agent.state.snapshot(True).arrays
    assert arrays["optimizer/actor/descent/iterations"] == 3 and arrays["optimizer/actor/fisher/updates"] == 1
