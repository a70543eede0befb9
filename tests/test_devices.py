"""Placement, on a second logical CPU that stands in for a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
import toy_envs

from acktr import ACKTR, cli
from acktr.runtime import loading
from acktr.runtime.graphs import QuickFunction
from acktr.runtime.tensorflow_arrays import _may_use_tf32

OTHER = "/job:localhost/replica:0/task:0/device:CPU:1"
needs_no_gpu = pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="there is a GPU")


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda _: [tf.config.LogicalDevice(OTHER, "GPU")])


def test_learning_stays_on_the_device_and_frames_cross_once_as_bytes(gpu, monkeypatch):
    places, crossed, run, constant = set(), [], QuickFunction._run, tf.constant

    def watched_run(self, trace, tensors, device):
        results = run(self, trace, tensors, device)
        if tensors:  # else it reads the weights out
            places.update(t.device for t in tf.nest.flatten([tensors, results]) if t is not None)
        return results

    def watched_constant(value, *rest, **options):
        if isinstance(value, np.ndarray) and value.shape[1:] == agent.state.policy.observations.shape:
            crossed.append((len(value), value.dtype))
        return constant(value, *rest, **options)

    settings = {
        "network": "cnn_small",
        "hidden_sizes": [4],
        "critic_hidden_sizes": [4],
        "shared_trunk": False,
    }
    agent = ACKTR(toy_envs.Sides, num_envs=2, rollout_steps=3, **settings)
    monkeypatch.setattr(QuickFunction, "_run", watched_run)
    monkeypatch.setattr(tf, "constant", watched_constant)
    agent.learn(6)
    variables = [*agent.state.policy.variables.values(), *agent.state.trainer._state().values()]
    assert places == {variable.device for variable in variables} == {OTHER}
    assert crossed == [(2, np.uint8)] * 4  # three steps, and the observations that the return ends on
    assert tf.config.experimental.tensor_float_32_execution_enabled()  # the user's switch is left alone


def test_auto_leaves_an_mlp_on_the_cpu(gpu):
    asked = [("auto", True), ("cpu", False), ("auto", False), ("gpu", True)]
    assert [loading.choose_device(*case) == OTHER for case in asked] == [False, False, True, True]


def test_an_agent_from_a_gpu_opens_without_one(gpu, monkeypatch, tmp_path):
    ACKTR("CartPole-v1", device="gpu").save(tmp_path / "agent.zip")
    monkeypatch.undo()
    assert ACKTR.load(tmp_path / "agent.zip").state.policy.device.endswith("CPU:0")


@needs_no_gpu
def test_asking_for_a_gpu_where_there_is_none_is_refused(capsys, tmp_path):
    assert cli.main(["train", "CartPole-v1", "--device", "gpu", "--out", str(tmp_path / "run")]) == 2
    assert "TensorFlow finds none" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("device", "capability", "expected"),
    [("GPU", (8, 6), True), ("GPU", (7, 5), False), ("CPU", (9, 0), False)],
)
def test_products_are_split_only_where_tf32_exists(monkeypatch, device, capability, expected):
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: ["a GPU"])
    monkeypatch.setattr(
        tf.config.experimental, "get_device_details", lambda _: {"compute_capability": capability}
    )
    assert _may_use_tf32([SimpleNamespace(device=f"/device:{device}:0")]) == expected
