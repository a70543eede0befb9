"""The user's own environments and networks are learned, and survive resuming, loading, scoring and export."""

import contextlib
import ctypes.util
import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import toy_envs
from run_helpers import FORMAT_1

from acktr import ACKTR
from acktr.cli import main
from acktr.common import mujoco
from acktr.common.factory import Customisation
from acktr.common.serial import mask_reader
from acktr.common.task import Task
from acktr.config.files import read_config
from acktr.config.settings import UNNAMED_NETWORK
from acktr.errors import CurvatureWarning, InputError

pytestmark = pytest.mark.usefixtures("elsewhere")

IMAGES = "--num-envs 8 --rollout-steps 21 --max-kl 0.02 --hidden-sizes 32"
MEMORY = "--num-envs 64 --rollout-steps 8"
CASES = {  # the command line, and the return of the best policy
    "nested, masked": ("toy_envs:Nested --rollout-steps 128 --steps 1e5", 1),
    "binary, masked in workers": ("toy_envs:Switches --backend workers --steps 1e4", 1),
    "whole numbers, Keras": ("toy_envs:WholeNumbers --network toy_envs:keras_trunk --steps 15e3", 1),
    "image and number": (
        f"toy_envs:Camera --network cnn_small {IMAGES} --normalize-advantages --steps 1e4",
        1,
    ),
    "stacked frames": (
        f"toy_envs:Recall --env-kwargs shape=16,16,1 --frame-stack 3 --network cnn {IMAGES} --steps 6e3",
        1,
    ),
    "impala": (
        f"toy_envs:Recall --env-kwargs shape=16,16 --frame-stack 3 --network impala_cnn {IMAGES} --steps 6e3",
        1,
    ),
    "lstm": (f"toy_envs:Recall --recurrent lstm {MEMORY} --steps 1e4", 1),
    "gru, series": (
        f"toy_envs:Recall --recurrent gru --curvature series --shared-trunk {MEMORY} --steps 1e4",
        1,
    ),
    "a2c, the paper's inputs": (
        "toy_envs:WholeNumbers --preset a2c --paper-inputs --first-order-rate 3e-3 --steps 4e4",
        1,
    ),
    "gym, wrapped": ("old_gym_envs:OldForm-v0 --wrappers TimeLimit(max_episode_steps=2) --steps 1e4", 2),
}


@pytest.mark.parametrize("case", CASES)
def test_a_task_is_learned_resumed_scored_and_exported(case, capsys):
    command, best = CASES[case]
    assert main(["train", *command.split(), "--out", "run"]) == 0
    assert main(["train", "--resume", "run", "--steps", str(ACKTR.load("run").steps + 1)]) == 0
    capsys.readouterr()
    assert main(["eval", "run", "--episodes", "40", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean"] == best
    assert_exports_act_as_the_agent(ACKTR.load("run"))


def assert_exports_act_as_the_agent(agent):
    agent.export("policy.onnx")
    agent.export("saved")
    session, saved = onnxruntime.InferenceSession("policy.onnx"), tf.saved_model.load("saved")
    names, policy = [output.name for output in session.get_outputs()], agent.state.policy
    env, actor, done = agent.make_env(), agent.actor(), True
    read_mask = mask_reader(env, agent.state.require_task().interface)
    for step in range(30):
        if done:
            observation, info = env.reset(seed=step)
            state = {"state": policy.blank_state(1)} if policy.state_size else {}
            actor.reset()
        mask, parts = read_mask(info), policy.observations.split(policy.observations.pack(observation)[None])
        feed = {
            given.name: array.astype(part.dtype)
            for given, part, array in zip(
                session.get_inputs(), policy.observations.parts, parts, strict=False
            )
        }
        feed |= state | ({} if mask is None else {"action_mask": policy.actions.checked_masks(mask, 1)})
        action, outputs = actor(observation, mask), dict(zip(names, session.run(None, feed), strict=True))
        for exported in (outputs["action"], saved.signatures["serving_default"](**feed)["action"].numpy()):
            assert (exported.dtype, exported[0].shape) == (env.action_space.dtype, action.shape)
            np.testing.assert_allclose(exported[0], action, atol=1e-5)
        state = state and {"state": outputs["next_state"]}
        observation, _, terminated, truncated, info = env.step(action)
        done = terminated or truncated


def test_onnx_runs_without_tensorflow_or_acktr():
    assert main(["export", str(FORMAT_1 / "run"), "--out", "policy.onnx"]) == 0
    expected = json.loads((FORMAT_1 / "actions.json").read_text())["run"]
    script = f"""
import sys, numpy, onnxruntime
feed = {{"observation": numpy.float32({expected["observations"]})}}
print(onnxruntime.InferenceSession("policy.onnx").run(["action"], feed)[0].tolist())
assert not {{"tensorflow", "acktr"}} & set(sys.modules)"""
    actions = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)


def test_an_export_keeps_the_normalisers_precision():
    agent = ACKTR(toy_envs.Scaled)
    agent.state.policy.preprocessor.adapt(np.array([[-1e-7, 0, 1e9, 0], [1e-7, 1e20, 1e9 + 1e-3, 0]]))
    agent.state.policy.networks.policy_head.kernel.assign(30 * agent.state.policy.networks.policy_head.kernel)
    assert_exports_act_as_the_agent(agent)


@pytest.mark.skipif(sys.platform == "linux" and not ctypes.util.find_library("EGL"), reason="needs libegl1")
def test_a_robot_is_trained_in_its_folder_and_used_in_a_moved_one(monkeypatch, capsys):
    shutil.copytree(Path(__file__).parent / "user_project", "project")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir("project")
    arguments = "train my_robot:Slider-v0 --env-kwargs goal=0.5 --steps 15e3 --out ../run"
    assert main(arguments.split()) == 0
    Path("../project").rename("../other")
    script = """
from acktr.cli import main
for command in "train --resume ../run --steps 16e3", "play ../run --video a.mp4", "play ../run --video a.gif":
    assert main(command.split()) == 0
main("eval ../run --json".split())"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd="../other", text=True)
    assert json.loads(output.splitlines()[-1])["mean"] > -2  # staying put scores −10
    for video in ("../other/a.mp4", "../other/a.gif"):
        about, *frames = imageio_ffmpeg.read_frames(video)
        assert (about["size"], about["fps"], len(frames)) == ((64, 48), 20, 20)
        red = np.frombuffer(b"".join(frames), np.uint8).reshape(20, 48, 64, 3)[..., 0] > 60
        assert np.nonzero(red[-1])[1].mean() > np.nonzero(red[0])[1].mean() + 2  # the ball moves right


@pytest.mark.parametrize(("chosen", "used"), [({}, 0), ({"camera_id": -1}, -1)])
def test_a_video_follows_the_robot_unless_a_camera_is_chosen(chosen, used, monkeypatch):
    cameras = []

    def render(self):
        cameras.append(self.mujoco_renderer.camera_id)
        return np.zeros((16, 16, 3), np.uint8)

    monkeypatch.setattr("gymnasium.envs.mujoco.MujocoEnv.render", render)
    ACKTR("HalfCheetah-v5", env_kwargs=chosen).play(video="a.mp4", max_steps=2)
    assert cameras == [used] * 2


def test_workers_import_the_named_module_in_the_working_directory(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(toy_envs.Counter, "reset", toy_envs.Counter.reset)
    Path("project").mkdir()
    Path("project/start.txt").write_text("7")
    Path("project/patched.py").write_text("""
import gymnasium, numpy, pathlib, toy_envs
start = numpy.float32([pathlib.Path("start.txt").read_text()])
toy_envs.Counter.reset = lambda self, **options: (start, {})
gymnasium.register("Patched-v0", "toy_envs:Counter")""")
    monkeypatch.chdir("project")
    task = Task("patched:Patched-v0")
    with contextlib.closing(task.open("workers", 1, np.random.SeedSequence(0))) as environments:
        assert environments.reset().tolist() == [[7]]


def test_a_model_of_ones_own_is_used_even_under_a_stock_name():
    stock = Path(gym.__file__).parent / "envs/mujoco/assets/hopper.xml"
    Path("hopper.xml").write_text(stock.read_text().replace('gear="200.0"', 'gear="7"'))
    agent = ACKTR("Hopper-v5", env_kwargs={"xml_file": "hopper.xml"})
    agent.save("hopper.zip")
    Path("other").mkdir()
    assert ACKTR.load("hopper.zip").make_env().unwrapped.model.actuator_gear[0, 0] == 7
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("other")
        with pytest.raises(InputError, match=r"needs the file hopper\.xml"):
            ACKTR.load("../hopper.zip").evaluate(1)
        moved = ACKTR.load("../hopper.zip", env_kwargs={"xml_file": "../hopper.xml"})
        assert moved.make_env().unwrapped.model.actuator_gear[0, 0] == 7


@pytest.mark.skipif(not mujoco.envpool_installed(), reason="EnvPool is installed on Linux only")
@pytest.mark.parametrize(
    "custom",
    [{"env_kwargs": {"ctrl_cost_weight": 1}}, {"wrappers": ("ClipAction",)}, {"frame_stack": 2}],
    ids=str,
)
def test_any_customisation_leaves_the_fast_back_end(custom):
    assert Task("Hopper-v5").backends()[0] == "envpool"
    assert "envpool" not in Task("Hopper-v5", Customisation(**custom)).backends()


@pytest.mark.parametrize("form", ["OldForm", "NewForm"])
def test_gym_environments_work_by_id_by_class_and_as_instances(form):
    import old_gym_envs

    cls = getattr(old_gym_envs, form)
    for env in (f"old_gym_envs:{form}-v0", f"{form}-v0", f"old_gym_envs:{form}", cls, cls()):
        game = Task(env).make_env()
        cues = [[game.reset(seed=seed)[0]["cue"] for seed in range(9)] for _ in range(2)]
        assert cues[0] == cues[1] != [cues[0][0]] * 9
        steps = [game.step(cues[0][-1]) for _ in range(4)]
        assert steps[0][1:4] == (1, False, False)
        assert steps[-1][3] == str(env).endswith("-v0")  # the time limit comes with the id


def test_gyms_own_environments_are_reached_by_their_prefix():
    import gym as old

    env = Task("gym:CartPole-v1").make_env()
    assert isinstance(env.unwrapped.adapted, old.Env)
    env.reset(seed=0)
    assert env.step(0)[1:4] == (1, False, False)
    assert Task("old_gym_envs:Lake-v0").observations.parts[0].classes == (64,)
    assert Task(old.make("CartPole-v1")).actions.classes == (2,)


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
@pytest.mark.parametrize("env", [toy_envs.Nested, toy_envs.Switches])
def test_masks_hold_in_a_vector_environment(env, mode):
    envs = toy_envs.vector_of([env] * 4, mode)  # each asserts that its actions are legal
    assert len(ACKTR(envs).evaluate(200, deterministic=False)) == 200


def test_masked_actions_have_no_part_in_the_loss_the_fisher_or_the_kl():
    agent, seen = ACKTR(toy_envs.Nested), []
    head = agent.state.policy.networks.policy_head
    head.bias.assign(np.float32(np.arange(11) == 7) * 50)  # unmasked, it would be certain
    before = head.kernel.numpy()
    agent.learn(1024, callback=seen.append)
    moved = np.abs(head.kernel.numpy() - before).max(axis=0)
    assert moved[[7, 8]].max() < 1e-6 < 1e-3 < np.delete(moved, [7, 8]).min()
    assert seen[0].policy_entropy == pytest.approx(np.log(2 * 3 * 2 * 2), abs=0.01)
    assert seen[0].kl == pytest.approx(seen[0].max_kl, rel=0.2)
    factor = agent.state.optimizers()["optimizer/actor/fisher/blocks/2/factors/1/average/total"]
    assert np.flatnonzero(np.diag(factor) == 0).tolist() == [7, 8]


def test_a_full_size_frame_trains_without_a_giant_factor():
    agent = ACKTR(lambda: toy_envs.Recall((210, 160, 3)), num_envs=2, rollout_steps=3, hidden_sizes=[8])
    assert agent.state.policy.variables["actor/dense0/kernel"].shape == (
        11 * 8 * 32,
        8,
    )  # pooled from 22 × 16
    agent = ACKTR(
        agent.state.require_task().source,
        num_envs=2,
        rollout_steps=3,
        hidden_sizes=[8],
        max_image_features=0,
    )
    with pytest.warns(CurvatureWarning, match="factor of size 11265"):
        assert agent.learn(12).steps == 12
    assert max(array.size for array in agent.state.optimizers().values()) < 1e6
    assert agent.state.progress.skipped_updates == 0


def test_a_function_without_an_import_path_is_passed_again():
    import keras

    def network(inputs):
        assert {name: x.shape[1:] for name, x in inputs.items()} == {"image": (20, 24, 2), "gauge": (1,)}
        return keras.layers.Dense(4)(keras.layers.Conv2D(2, 5, 5)(inputs["image"]))

    agent, observation = ACKTR(lambda: toy_envs.Camera(), network=network), toy_envs.Camera().reset(seed=0)[0]
    agent.save("agent.zip")
    with pytest.raises(InputError, match="Pass it again, as network= or --network"):
        ACKTR.load("agent.zip")
    loaded = ACKTR.load("agent.zip", network=network)
    assert loaded.settings.network == UNNAMED_NETWORK
    for other in (loaded, ACKTR(toy_envs.Camera, network=network)):  # the seed decides Keras's weights too
        np.testing.assert_equal(other.state.policy.arrays(), agent.state.policy.arrays())
    assert loaded.predict(observation) in toy_envs.Camera.action_space
    with pytest.raises(InputError, match=r"needs actor/keras0 of shape \(2, 3\)"):
        ACKTR.load("agent.zip", network=lambda inputs: keras.layers.Dense(3)(inputs["image"]))


def test_a_re_registered_id_is_not_loaded_as_the_stock_task():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(
            gym.registry, "CartPole-v1", dataclasses.replace(gym.spec("CartPole-v1"), max_episode_steps=5)
        )
        ACKTR("CartPole-v1").save("agent.zip")
        assert ACKTR.load("agent.zip").evaluate(2) == [5, 5]
    with pytest.raises(InputError, match=r"was registered as .*5.* but is now .*500"):
        ACKTR.load("agent.zip").evaluate()
    assert min(ACKTR.load("agent.zip", "CartPole-v1").evaluate(2)) > 5


def test_arguments_and_wrappers_come_back_as_they_were_given():
    arguments = {"map_name": None, "desc": ("SF", "FG"), "is_slippery": False}
    agent = ACKTR("FrozenLake-v1", env_kwargs=arguments, wrappers=["RecordEpisodeStatistics"], frame_stack=2)
    agent.learn(0, out="run")
    for loaded in (ACKTR.load("run"), ACKTR(**read_config(Path("run/config.toml")))):
        assert loaded.make_env().unwrapped.spec.kwargs == arguments
    changed = ACKTR.load("run", env_kwargs={"is_slippery": True})
    assert changed.make_env().unwrapped.spec.kwargs == arguments | {"is_slippery": True}
    ready = agent.make_env()
    assert ACKTR.load("run", ready).make_env() is ready
    with pytest.raises(InputError, match=r"env_kwargs\.desc must be a plain value"):
        ACKTR("FrozenLake-v1", env_kwargs={"desc": np.zeros(2)})


def test_what_would_go_wrong_silently_is_refused():
    import keras
    import old_gym_envs

    one = old_gym_envs.OldForm()
    with pytest.raises(InputError, match="same environment each time"):
        ACKTR(lambda: one).evaluate()
    with pytest.raises(InputError, match="same Keras layers"):
        ACKTR(toy_envs.Echo, network=keras.Sequential([keras.layers.Dense(2)]))


def test_an_environment_that_uses_the_global_generator_follows_the_seed():
    class Global(toy_envs.Counter):
        def step(self, action):
            return self.state, np.random.random(), True, False, {}

    agent, before = ACKTR(Global), np.random.get_state()[1].copy()
    assert agent.evaluate(3) == agent.evaluate(3) != agent.evaluate(3, seed=1)
    np.testing.assert_array_equal(np.random.get_state()[1], before)
