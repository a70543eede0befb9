"""An actor-critic as TensorFlow 1 programs wrote it. Prints its mean return over the last 20 episodes."""

import gymnasium as gym
import numpy as np
import tensorflow.compat.v1 as tf

from acktr.compat import KfacOptimizer

tf.disable_v2_behavior()
tf.set_random_seed(0)
ENVS, STEPS, UPDATES = 16, 20, 200


def dense(x, name, size, gain=1.0):
    w = tf.get_variable(
        f"{name}/w", [x.get_shape()[1].value, size], initializer=tf.orthogonal_initializer(gain)
    )
    return tf.matmul(x, w) + tf.get_variable(f"{name}/b", [size], initializer=tf.zeros_initializer())


X, R, LR = (
    tf.placeholder(tf.float32, [None, 4]),
    tf.placeholder(tf.float32, [None]),
    tf.placeholder(tf.float32, []),
)
A = tf.placeholder(tf.int32, [None])
logits = dense(tf.tanh(dense(X, "actor", 32)), "pi", 2, 0.01)
value = dense(tf.tanh(dense(X, "critic", 32)), "v", 1)[:, 0]
action = tf.random.categorical(logits, 1)[:, 0]
surprise = tf.nn.sparse_softmax_cross_entropy_with_logits(logits=logits, labels=A)
loss = tf.reduce_mean(tf.stop_gradient(R - value) * surprise + 0.5 * tf.square(R - value))
noisy_value = tf.stop_gradient(value + tf.random_normal(tf.shape(value)))
fisher_loss = -tf.reduce_mean(surprise + tf.square(value - noisy_value))

params = tf.trainable_variables()
optimizer = KfacOptimizer(
    LR, clip_kl=0.004, kfac_update=1, stats_decay=0.99, is_async=True, cold_iter=10, cold_lr=0.01
)
optimizer.compute_and_apply_stats(fisher_loss, var_list=params)
train_op, queue_runner = optimizer.apply_gradients(list(zip(tf.gradients(loss, params), params, strict=True)))

envs = gym.make_vec("CartPole-v1", ENVS, "sync", {"autoreset_mode": "SameStep"})
envs = gym.wrappers.vector.RecordEpisodeStatistics(envs, buffer_length=20)
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    coordinator = tf.train.Coordinator()
    threads = queue_runner.create_threads(session, coord=coordinator, start=True)
    observation, _ = envs.reset(seed=0)
    for update in range(UPDATES):
        rows = []
        for _ in range(STEPS):
            chosen = session.run(action, {X: observation})
            following, reward, terminated, truncated, _ = envs.step(chosen)
            rows.append((observation, chosen, reward, terminated | truncated))
            observation = following
        returns = [session.run(value, {X: observation})]
        for _, _, reward, done in reversed(rows):
            returns.insert(0, 0.05 * reward + 0.98 * returns[0] * ~done)
        observations, actions = (np.concatenate([row[i] for row in rows]) for i in (0, 1))
        rate = 0.25 * (1 - update / UPDATES)
        session.run(train_op, {X: observations, A: actions, R: np.concatenate(returns[:-1]), LR: rate})
    coordinator.request_stop()
    coordinator.join(threads)
print(np.mean(envs.return_queue))
