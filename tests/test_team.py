"""What a team's members send each other, with no Ray."""

import contextlib
import functools
import math
import operator
import time
from concurrent import futures
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import toy_envs

from acktr import ACKTR
from acktr.algorithm.interface import UpdatePlan
from acktr.algorithm.local import LocalTrainer
from acktr.algorithm.setup import Setup
from acktr.cli import main
from acktr.cluster.exchange import Exchange, Mailbox
from acktr.cluster.member import pages
from acktr.cluster.project import needs_project
from acktr.common.normalizers import Moments
from acktr.curvature.teamwork import team_mean
from acktr.errors import InputError, TrainingError
from acktr.runtime.team import Team


@pytest.mark.parametrize("size", [1, 2, 3, 6, 8, 11])
def test_all_members_get_the_whole_batchs_figures_to_the_bit_in_few_messages(size):
    rows, boxes, senders = (
        np.random.default_rng(0).normal(5, 2, (13, 3)),
        [Mailbox() for _ in range(size)],
        [],
    )

    def send(to, label, value):
        senders.append(label[1])
        boxes[to].put(label, value)

    def member(rank):
        team = Exchange(rank, size, len(rows), boxes[rank], send)
        own = rows[team.own]
        return [team.mean(own.mean(0)), *Moments.of(own, team), sorted(team.join([rank], operator.add))]

    with futures.ThreadPoolExecutor(size) as threads:
        first, *others = threads.map(member, range(size))
    for found, truth in zip(first, [rows.mean(0), 13, rows.mean(0), rows.var(0), range(size)], strict=True):
        np.testing.assert_allclose(found, truth)
    np.testing.assert_equal(others, [first] * (size - 1))
    assert np.bincount(senders, minlength=1).max() <= 3 * math.ceil(math.log2(size))


def test_a_later_join_travels_with_the_next_one_or_else_alone():
    boxes, sent = [Mailbox(), Mailbox()], []

    def send(to, label, value):
        sent.append(value)
        boxes[to].put(label, value)

    def member(rank):
        team = Exchange(rank, 2, 2, boxes[rank], send)
        early = team.join_later([rank], operator.add)
        return team.join(rank + 1, max), early(), early(), team.join_later(rank + 5, min)()

    with futures.ThreadPoolExecutor(2) as threads:
        assert list(threads.map(member, range(2))) == [(2, [0, 1], [0, 1], 5)] * 2
    assert sorted(map(len, sent)) == [1, 1, 2, 2]


def test_closing_a_mailbox_ends_the_wait():
    box = Mailbox()
    with futures.ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(box.take, (0, 1))
        box.close()
        assert isinstance(waiting.exception(), TrainingError)


def test_a_graph_exchanges_in_the_order_in_which_it_was_written():
    team, variable = Mirror(), tf.Variable([1.0])

    def late(x):
        time.sleep(0.3)
        return x

    @tf.function(autograph=False)
    def both(x):
        delayed = tf.reshape(tf.numpy_function(late, [x], x.dtype, stateful=False), [1])
        first = tf.cond(x[0] > 0, lambda: team_mean(team, [variable * delayed]), lambda: [x])
        return first, team_mean(team, [2 * x])

    both(tf.constant([2.0]))
    assert np.concatenate(team.sent).tolist() == [1, 2]  # each times its share of a half


class Mirror(Team):
    """The first of two. Its partner sends the same, and finds that its factors of these sizes are I."""

    def __init__(self, sizes=()):
        super().__init__(0, 2, 4)
        self.sent = []
        self._decomposed = [[np.ones(size, np.float32), np.eye(size, dtype=np.float32)] for size in sizes]

    def join(self, own, combine):
        self.sent.append(own)
        if combine is operator.or_:
            return dict(enumerate(self._decomposed)) | own
        return combine(own, own)


def test_factors_travel_only_to_be_decomposed_and_observations_never():
    settings = {
        "num_envs": 4,
        "rollout_steps": 64,
        "shared_trunk": True,
        "hidden_sizes": [40],
        "stats_interval": 1,
    }
    sizes = (5, 40, 41, 2, 41, 1)
    agent, team = ACKTR("CartPole-v1", **settings, decompose_every=4), Mirror(sizes)
    setup = Setup(agent.state.policy, agent.settings, team=team)
    trainer = LocalTrainer(setup, agent.state.require_task(), {})
    trainer.start("serial", 0)
    numbers, decomposed = [], {}
    for update in range(1, 9):
        team.sent.clear()
        trainer.update(UpdatePlan(0, update - 1, 0.01, 1.0, 0.99), contextlib.nullcontext)
        numbers.append(max(np.size(leaf) for leaf in tf.nest.flatten(team.sent)))
        if own := [sent for sent in team.sent if isinstance(sent, dict)]:
            decomposed[update] = sum(map(len, own))
    weights = sum(variable.shape.num_elements() for variable in agent.state.policy.variables.values())
    factors = sum(size**2 for size in sizes)
    assert decomposed == {1: 3, 2: 3, 4: 3, 8: 3}  # half of the six
    assert numbers == [factors if update in decomposed else weights for update in range(1, 9)]
    assert weights < 2 * 64 * 4  # the size of its observations


@pytest.mark.parametrize(
    ("env", "settings", "needed"),
    [
        ("Pendulum-v1", {"env_kwargs": {"g": 3.0}, "wrappers": ["ClipAction"]}, False),
        ("FrozenLake-v1", {"env_kwargs": {"desc": ["SF", "FG"], "map_name": [(__file__,)]}}, True),
        ("toy_envs:Counter", {}, True),
        (functools.partial(toy_envs.Counter), {}, True),
        ("CartPole-v1", {"network": "toy_envs:keras_trunk"}, True),
    ],
)
def test_the_project_is_uploaded_only_for_the_users_own_code(env, settings, needed):
    agent = ACKTR(env, **settings)
    assert needs_project(agent.state.require_task(), agent.settings) == needed


def test_workers_that_cannot_work_are_refused(elsewhere, capsys):
    assert main(["train", "CartPole-v1", "--workers", "4096", "--num-envs", "4096"]) == 2
    assert "on one machine the limit is 4 for each core" in capsys.readouterr().err
    assert not list(Path("runs").iterdir())
    with pytest.raises(InputError, match="each needs one of the 2 environments"):
        ACKTR("CartPole-v1", workers=3, num_envs=2)
    with pytest.raises(InputError, match="make their own environments"):
        ACKTR(toy_envs.Counter(), workers=2)


def test_a_letter_is_cut_into_pages_unless_they_would_not_fit_in_one_call():
    small, large = (np.random.default_rng(0).bytes(size) for size in (9_599_999, 9_600_001))
    assert b"".join(pages(small)) == small
    assert max(map(len, pages(small))) < 100_000  # Ray's max_direct_call_object_size
    assert pages(large) == [large]
    assert pages(b"abcde", 4) == [b"ab", b"cd", b"e", b""]
