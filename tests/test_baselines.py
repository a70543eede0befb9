"""Scripts and files from OpenAI baselines and stable-baselines."""

import inspect
import json
import pickle
import shutil
import struct
import types
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import toy_envs
from gymnasium import spaces
from run_helpers import column

from acktr import ACKTR, compat
from acktr.cli import main
from acktr.compat.baselines import Model
from acktr.config.schedules import learning_rate
from acktr.config.settings import Settings
from acktr.errors import InputError, RunWarning
from acktr.runs import stable_baselines

pytestmark = pytest.mark.usefixtures("elsewhere")
SAVED = Path(__file__).parent / "data/stable_baselines"
STATISTICS = SAVED / "statistics/normalized.pkl"


class VecEnv:
    """The interface of baselines' vector environments, around `Echo`."""

    num_envs, observation_space, action_space = 8, spaces.Box(-1, 1, (1,)), toy_envs.Echo.action_space

    def __init__(self):
        self.envs = [toy_envs.Echo() for _ in range(self.num_envs)]
        for seed, env in enumerate(self.envs):
            env.reset(seed=seed)

    def reset(self):
        return np.array([env.reset()[0] - 100 for env in self.envs])

    def step_async(self, actions):
        raise NotImplementedError

    def step(self, actions):
        rewards = [env.step(action)[1] for env, action in zip(self.envs, actions, strict=True)]
        return self.reset(), np.array(rewards), np.ones(self.num_envs, bool), [{}] * self.num_envs


def test_learn_has_baselines_signature():
    parameters = inspect.signature(compat.learn).parameters.values()
    positional = [(p.name, p.default) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    names = (
        "network env seed total_timesteps gamma log_interval nprocs nsteps ent_coef vf_coef vf_fisher_coef lr"
    )
    names += " max_grad_norm kfac_clip save_interval lrschedule load_path is_async"
    defaults = [*[inspect.Parameter.empty] * 3, 40e6, 0.99, 100, 32, 20, 0.01, 0.5, 1, 0.25, 0.5, 0.001, None]
    assert positional == list(zip(names.split(), [*defaults, "linear", None, True], strict=True))


def test_learn_returns_a_model_that_steps_saves_and_loads():
    model = compat.learn("mlp", VecEnv(), 0, 40_100, kfac_clip=0.01, num_hidden=16, value_network="copy")
    assert model.agent.steps == 40_000
    observations = np.tile([[-1], [1]], (2000, 1))
    actions, values, state, surprises = model.step(observations)
    np.testing.assert_allclose(actions.reshape(-1, 2).mean(axis=0), [4, 6], atol=0.2)
    assert state is None is model.initial_state
    np.testing.assert_array_equal(values, model.value(observations))
    rewards = -np.abs(actions.ravel() - 5 - observations.ravel())
    assert values.mean() == pytest.approx(rewards.mean(), abs=0.1)
    entropy = model.agent.state.policy.log_std.numpy().sum() + 0.5 * np.log(2 * np.pi * np.e)
    assert surprises.mean() == pytest.approx(entropy, abs=0.05)

    model.save("model")
    other = compat.learn("mlp", VecEnv(), 1, 0, num_hidden=16, value_network="copy")
    assert np.all(other.value(observations) != values)
    other.load("model")
    for loaded in (other, compat.learn("mlp", VecEnv(), 1, 0, load_path="model")):
        np.testing.assert_array_equal(loaded.value(observations), values)


def test_a_vec_envs_own_monitor_gives_the_scores():
    class Monitored(VecEnv):
        def step(self, actions):
            return *super().step(actions)[:3], [{"episode": {"r": 21.0, "l": 9}}] * self.num_envs

    assert ACKTR(Monitored()).evaluate(3) == [21] * 3


def test_a_baselines_command_line_learns_and_logs():
    command = "--alg=acktr --env CartPole-v1 --num_timesteps=6.01e4 --num_env 8 --seed=1 --log_path=logs"
    assert main(["train", *command.split(), "--save_path=models/final", "--save_interval=200"]) == 0
    assert list(column("logs", "nupdates")) == [1, 100, 200, 300, 375]
    assert column("logs", "learning_rate")[:2] == pytest.approx([0.25, 0.25 * (1 - 99 / 375)])
    assert column("logs", "eprewmean")[-1] > 100
    assert sorted(path.name for path in Path("logs").glob("checkpoint0*")) == [
        "checkpoint00001",
        "checkpoint00200",
    ]
    assert ACKTR.load("models/final").steps == 60_000

    # What baselines' and Stable-Baselines3's readers need.
    header, columns, *rows = Path("logs/monitor.csv").read_text().splitlines()
    assert (header[0], sorted(json.loads(header[1:])), columns) == ("#", ["env_id", "t_start"], "r,l,t")
    assert 58_000 < sum(int(row.split(",")[1]) for row in rows) <= 60_000


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--env=PongNoFrameskip-v4 --kfac_clip=0.004 --vf_fisher_coef 2 --num_env=3 --is_async=False",
            {"max_kl": 0.002, "value_std": 0.25, "value_coef": 0.5, "network": "cnn", "num_envs": 3}
            | {"episodic_life": True, "shared_trunk": True, "background_decomposition": False},
        ),
        (
            "--env=Hopper-v5 --reward_scale=0.1 --num_layers=3 --activation=tf.nn.relu --lrschedule=constant",
            {
                "rollout_steps": 2500,
                "num_envs": 1,
                "shared_trunk": False,
                "joint_update": True,
                "reward_scale": 0.1,
            }
            | {"normalize_rewards": True, "critic_hidden_sizes": (64, 64, 64), "activation": "relu"},
        ),
    ],
)
def test_flags_keep_their_meanings(flags, expected):
    assert main(["train", "--alg", "acktr", "--num_timesteps=0", "--save_path=model", *flags.split()]) == 0
    settings = vars(ACKTR.load("model").settings)
    assert {name: settings[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--alg=ppo2", "--alg=ppo2 is not supported"),
        ("--env=Hopper-v2", "Did you mean Hopper-v5?"),
        ("--gamestate=Level1", "--gamestate is not supported"),
        ("--save_video_interval=100", "--save_video_interval is not supported"),
        ("--layer_norm=True", "layer_norm is not supported"),
        ("--nstep=5", "Did you mean nsteps?"),
        ("--lr=__import__('os').mkdir('evaluated')", "never evaluated"),
        ("--lrschedule=cosine", "not 'cosine'"),
        ("--lr", "--lr needs a value"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_by_name(flags, message, capsys):
    assert main(["train", "--alg=acktr", "--env=CartPole-v1", flags]) == 2
    assert message in capsys.readouterr().err
    assert not [path for path in Path().rglob("*") if path.name != "runs"]


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("linear", [0.8, 0.7, 0.2]),
        ("middle_drop", [0.8, 0.075, 0.075]),
        ("double_linear_con", [0.6, 0.4, 0.125]),
        ("double_middle_drop", [0.8, 0.075, 0.125]),
    ],
)
def test_the_schedules_are_baselines(name, rates):
    settings = Settings(steps=10, learning_rate=1, learning_rate_schedule=name)
    assert [learning_rate(settings, steps) for steps in (2, 3, 8)] == pytest.approx(rates)


@pytest.mark.parametrize("name", ["discrete", "box", "mixed", "binary", "cnn", "linear"])
def test_a_stable_baselines_file_gives_the_same_actions_without_unpickling(name, monkeypatch):
    for function in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, function, None)
    expected = np.load(SAVED / f"{name}.npz")
    assert len(np.unique(expected["actions"], axis=0)) > 1
    ACKTR.load(SAVED / f"{name}.zip").save("ours.zip")
    agent = ACKTR.load("ours.zip")
    np.testing.assert_allclose(agent.predict(expected["observations"]), expected["actions"], atol=1e-5)
    values = Model(agent, None, None).value(expected["observations"])
    np.testing.assert_allclose(values, expected["values"], atol=1e-4)


def stated(name, facts):
    """A copy of a model, with its user's statements beside it."""
    Path(f"{name}.zip.toml").write_text(facts)
    return shutil.copy(SAVED / f"{name}.zip", ".")


def test_a_policy_subclass_is_refused_until_its_activation_is_stated():
    with pytest.raises(InputError, match=r'activation = "tanh" .* in .*subclass.zip.toml'):
        ACKTR.load(SAVED / "subclass.zip")
    agent = ACKTR.load(stated("subclass", 'activation = "relu"\nvec_normalize = false'))
    expected = np.load(SAVED / "subclass.npz")
    np.testing.assert_array_equal(agent.predict(expected["observations"]), expected["actions"])


@pytest.mark.parametrize("place", ["vec_normalize.pkl", "Task-v0/vecnormalize.pkl"])
def test_a_model_beside_vec_normalize_is_refused_until_it_is_given_those_statistics(place, monkeypatch):
    for function in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, function, None)
    Path(place).parent.mkdir(exist_ok=True)
    shutil.copy(STATISTICS, place)
    with pytest.raises(InputError, match=f'normalized.zip.toml, write vec_normalize = "{place}"'):
        ACKTR.load(stated("normalized", ""))
    ACKTR.load(stated("normalized", f'vec_normalize = "{place}"')).save("ours.zip")
    expected = np.load(SAVED / "normalized.npz")
    actions = ACKTR.load("ours.zip").predict(expected["observations"])
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)


def test_vec_normalizes_own_clipping_is_kept():
    ten, two = (b"G" + struct.pack(">d", limit) for limit in (10, 2))
    Path("2.pkl").write_bytes((STATISTICS).read_bytes().replace(ten, two))
    shutil.copy(STATISTICS, "10.pkl")
    narrow, wide = (ACKTR.load(stated("normalized", f'vec_normalize = "{n}.pkl"')) for n in (2, 10))
    # The second element has a mean near -1 and a deviation near 0.2.
    within, beyond, far = np.float32([[3, -0.8, 0], [3, -0.4, 0], [3, 0.5, 0]])
    np.testing.assert_allclose(narrow.predict(within), wide.predict(within), atol=1e-5)
    np.testing.assert_array_equal(narrow.predict(beyond), narrow.predict(far))
    assert not np.allclose(wide.predict(beyond), wide.predict(far))


def test_a_model_without_statistics_says_that_it_takes_raw_observations():
    with pytest.warns(RunWarning, match="takes observations as they are"):
        ACKTR.load(stated("box", ""))
    with warnings.catch_warnings(action="error", category=RunWarning):
        ACKTR.load(stated("box", "vec_normalize = false"))
        ACKTR.load(SAVED / "cnn.zip")


@pytest.mark.parametrize(
    ("name", "facts", "cause"),
    [
        ("box", 'activation = "relu"', "its activation is tanh, not relu"),
        ("box", 'activaton = "relu"', "Did you mean activation"),
        ("box", "activation = relu", "as TOML"),
        ("box", "vec_normalize = true", "name in quotes, or false"),
        ("box", 'vec_normalize = "absent.pkl"', "Cannot read absent.pkl"),
        ("box", 'vec_normalize = "cut.pkl"', "not a whole file"),
        ("mixed", 'vec_normalize = "normalized.pkl"', "of 3 numbers, and the model takes 6"),
    ],
)
def test_wrong_statements_about_a_model_are_refused(name, facts, cause):
    Path("cut.pkl").write_bytes(Path(shutil.copy(STATISTICS, ".")).read_bytes()[:-9])
    with pytest.raises(InputError, match=cause):
        ACKTR.load(stated(name, facts))


def test_an_imported_cnn_takes_the_environments_layout():
    env, expected = toy_envs.Recall((2, 44, 36)), np.load(SAVED / "cnn.npz")
    env.action_space = spaces.Discrete(4)
    actions = ACKTR.load(SAVED / "cnn.zip", env).predict(expected["observations"].transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(actions, expected["actions"])


def test_an_imported_atari_cnn_keeps_its_plain_inputs_and_relus():
    stored = ACKTR.load(SAVED / "cnn.zip").state.origin
    game = types.SimpleNamespace(is_atari=True, observations=stored.observations, actions=stored.actions)
    settings = stable_baselines.read_model(SAVED / "cnn.zip", game).settings
    assert (settings.clip_rewards, settings.center_images, settings.conv_leak) == (True, False, 0)


def test_a_stable_baselines_policy_that_cannot_be_rebuilt_is_refused():
    with zipfile.ZipFile(SAVED / "mixed.zip") as source, zipfile.ZipFile("swish.zip", "w") as changed:
        for member in source.namelist():
            changed.writestr(member, source.read(member).replace(b"<function relu", b"<function swish"))
    with pytest.raises(InputError, match="its activation is swish"):
        ACKTR.load("swish.zip")
    with pytest.raises(InputError, match="trained on observation: numbers of shape"):
        ACKTR.load(SAVED / "box.zip", "CartPole-v1")
