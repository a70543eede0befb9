"""Writes this folder's files. Run it here, with stable-baselines 2.10.2 and TensorFlow 1.15 on Python 3.7."""

import zipfile

import gym
import numpy as np
import tensorflow as tf
from gym import spaces
from stable_baselines import ACKTR
from stable_baselines.common.policies import MlpPolicy
from stable_baselines.common.vec_env import DummyVecEnv, VecNormalize


class OwnPolicy(MlpPolicy):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, net_arch=[8], act_fun=tf.nn.relu, **options)


VECTOR = spaces.Box(-5, 5, (3,))
CASES = {
    "discrete": ("MlpPolicy", spaces.Discrete(5), spaces.Discrete(3), {"net_arch": [8]}),
    "box": ("MlpPolicy", VECTOR, spaces.Box(np.float32([-2, 0.1]), np.float32([2, 0.7])), None),
    "mixed": (
        "MlpPolicy",
        spaces.Box(-5, 5, (2, 3)),
        spaces.MultiDiscrete([2, 3]),
        {"net_arch": [8, {"pi": [6], "vf": [5, 4]}], "act_fun": tf.nn.relu},
    ),
    "binary": ("MlpPolicy", spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(3), {"layers": [8]}),
    "cnn": ("CnnPolicy", spaces.Box(0, 255, (44, 36, 2), np.uint8), spaces.Discrete(4), None),
    "subclass": (OwnPolicy, VECTOR, spaces.Discrete(3), None),
    "normalized": ("MlpPolicy", VECTOR, spaces.Box(-9, 9, (2,)), {"net_arch": [8]}),
    "linear": ("MlpPolicy", spaces.Box(0, 255, (16, 17, 1), np.uint8), spaces.Discrete(4), {"net_arch": []}),
}

for name, (policy, observation_space, action_space, options) in CASES.items():
    env = gym.Env()
    env.observation_space, env.action_space = observation_space, action_space
    model, rng = ACKTR(policy, env, policy_kwargs=options, seed=0), np.random.RandomState(0)
    # Weights with few distinct values make small files, and large heads make the actions vary.
    weights = {}
    for key, value in model.get_parameters().items():
        spread = 2 / np.sqrt(np.prod(value.shape[:-1])) if "/w:" in key else 0.1
        weights[key] = np.float32(rng.randint(-1, 2, value.shape) * spread)
    model.load_parameters(weights)
    model.save(name)
    with zipfile.ZipFile(f"{name}.zip") as saved:
        members = {member: saved.read(member) for member in saved.namelist()}
    with zipfile.ZipFile(f"{name}.zip", "w", zipfile.ZIP_DEFLATED) as smaller:
        for member, content in members.items():
            smaller.writestr(member, content)

    observation_space.seed(0)
    observations = np.array([observation_space.sample() for _ in range(24)])
    if policy == "CnnPolicy":
        observations = (observations > rng.randint(130, 255, (24, 1, 1, 2))).astype(np.uint8) * 255
    seen = observations
    if name == "normalized":
        normalizer = VecNormalize(DummyVecEnv([lambda env=env: env]))
        normalizer.obs_rms.update(rng.normal([3, -1, 0], [2, 0.2, 5], (100, 3)).astype(np.float32))
        normalizer.save("statistics/normalized.pkl")
        seen = normalizer.normalize_obs(observations)
    actions, values = model.predict(seen, deterministic=True)[0], model.value(seen)
    np.savez_compressed(name, observations=observations, actions=actions, values=values)
