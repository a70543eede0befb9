"""PPO on CartPole with Keras. `--kfac` swaps Adam for K-FAC; the marked lines are the whole change."""

import argparse
from typing import Any

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

from acktr import KfacOptimizer  # K-FAC
from acktr.distributions import Categorical, Gaussian  # K-FAC

ENVS, STEPS, EPOCHS, MINIBATCHES = 16, 32, 4, 2
GAMMA, LAMBDA, CLIP = 0.98, 0.9, 0.2


def network(outputs: int, gain: float) -> keras.Model:
    hidden = [keras.layers.Dense(64, "tanh", kernel_initializer="orthogonal") for _ in range(2)]
    head = keras.layers.Dense(outputs, kernel_initializer=keras.initializers.Orthogonal(gain))
    return keras.Sequential([keras.Input([4]), *hidden, head])


def train(kfac: bool, seed: int, rollouts: int = 60, adam_rate: float = 3e-2) -> list[float]:
    """Returns the mean return of the last 20 episodes after each rollout."""
    keras.utils.set_random_seed(seed)
    rng = np.random.default_rng(seed)
    actor, critic = network(2, gain=0.01), network(1, gain=1.0)
    variables = actor.trainable_variables + critic.trainable_variables

    def loss_fn(observations: Any, actions: Any, old_log_probs: Any, advantages: Any, returns: Any) -> Any:
        logits, values = actor(observations), critic(observations)[:, 0]
        ratio = tf.exp(tf.gather(tf.nn.log_softmax(logits), actions, batch_dims=1) - old_log_probs)
        gain = tf.minimum(ratio * advantages, tf.clip_by_value(ratio, 1 - CLIP, 1 + CLIP) * advantages)
        loss = tf.reduce_mean(0.5 * tf.square(values - returns) - gain)
        return loss, [Categorical(logits), Gaussian(values)]  # K-FAC

    adam = keras.optimizers.Adam(adam_rate, global_clipnorm=0.5)

    @tf.function
    def update(*batch: Any) -> None:
        with tf.GradientTape() as tape:
            loss, _ = loss_fn(*batch)
        adam.apply(tape.gradient(loss, variables), variables)

    if kfac:  # K-FAC
        update = KfacOptimizer(loss_fn, variables, learning_rate=1, momentum=0, seed=seed).step  # K-FAC

    forward = tf.function(lambda x: (tf.nn.log_softmax(actor(x)), critic(x)[:, 0]))
    vector = gym.make_vec("CartPole-v1", ENVS, "sync", {"autoreset_mode": "SameStep"})
    envs = gym.wrappers.vector.RecordEpisodeStatistics(vector, buffer_length=20)
    observation, curve = envs.reset(seed=1000 * seed)[0], []
    for _ in range(rollouts):
        rows = []
        for _ in range(STEPS):
            log_probs, value = (tensor.numpy() for tensor in forward(observation))
            action = np.argmax(log_probs + rng.gumbel(size=log_probs.shape), axis=1)
            following, reward, terminated, truncated, _ = envs.step(action)
            reward = 0.1 * reward + GAMMA * value * truncated  # a time limit is no failure
            rows.append(
                (observation, action, log_probs[range(ENVS), action], value, reward, terminated | truncated)
            )
            observation = following
        observations, actions, old_log_probs, values, rewards, done = map(np.array, zip(*rows, strict=True))

        advantages, next_value, carried = np.zeros_like(values), forward(observation)[1].numpy(), 0.0
        for t in reversed(range(STEPS)):
            advantages[t] = rewards[t] + GAMMA * ~done[t] * (next_value + LAMBDA * carried) - values[t]
            next_value, carried = values[t], advantages[t]
        standardised = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        data = [
            np.concatenate(a)
            for a in (observations, actions, old_log_probs, standardised, advantages + values)
        ]
        for _ in range(EPOCHS):
            for chosen in np.split(rng.permutation(ENVS * STEPS), MINIBATCHES):
                update(*(array[chosen] for array in data))
        curve.append(float(np.mean(envs.return_queue or [0])))
    return curve


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kfac", action="store_true")
    parser.add_argument("--seed", type=int, default=1)
    print("Returns, every fifth rollout:", *(round(x) for x in train(**vars(parser.parse_args()))[4::5]))
