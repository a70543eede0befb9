"""Writes this folder's files. Run it here, with stable-baselines 2.10.2 and TensorFlow 1.15 on Python 3.7."""

import zipfile

import gym
import numpy as np
import tensorflow as tf
from gym import spaces
from stable_baselines import ACKTR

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
    actions, values = model.predict(observations, deterministic=True)[0], model.value(observations)
    np.savez_compressed(name, observations=observations, actions=actions, values=values)
