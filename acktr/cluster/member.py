"""A worker: a Ray actor around the same trainer that a lone process has."""

import contextlib
import math
import os
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import ray
from threadpoolctl import threadpool_limits

from acktr.algorithm.interface import UpdatePlan, UpdateReport
from acktr.cluster import keep_to_own_resources
from acktr.cluster.exchange import Exchange, Label, Mailbox
from acktr.common import imports
from acktr.errors import InputError
from acktr.runs.restore import make_policy
from acktr.runs.snapshot import Snapshot
from acktr.runtime import loading

_PAGE_BYTES, _MOST_PAGES = 96_000, 100  # Ray sends arguments of up to 100 KiB, 10 MiB in all, with the call


def page_count(size: int) -> int:
    """Pages travel with a call or its answer. Fetching from another node's object store takes much longer."""
    return 1 if size > _PAGE_BYTES * _MOST_PAGES else math.ceil(size / _PAGE_BYTES)


def pages(letter: bytes, count: int | None = None) -> list[bytes]:
    count = count or page_count(len(letter))
    length = math.ceil(len(letter) / count)
    return [letter[page * length : (page + 1) * length] for page in range(count)]


class Answer(NamedTuple):
    report: UpdateReport
    seconds: dict[str, float]  # by phase
    masked: bool
    policy: Mapping[str, np.ndarray]  # from the first member only, as all have the same

    @classmethod
    def read(cls, letter: Sequence[bytes]) -> Self:
        return pickle.loads(b"".join(letter))


@ray.remote(concurrency_groups={"mail": 1}, enable_task_events=False)
class Member:
    """Its mail arrives on a thread of its own, while an update waits for it."""

    def __init__(self, device: str) -> None:
        keep_to_own_resources(device)
        os.environ["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"  # the driver reports a lost member, once
        self._mailbox = Mailbox()

    def is_placed(self) -> None:
        """It answers once Ray has found room."""

    def start(
        self,
        stored: Snapshot,
        recipe: bytes,
        module: str | None,
        backend: str,
        rank: int,
        members: Sequence[Any],
    ) -> None:
        """`recipe` holds the task and any network function. A member starts again when its team grows."""
        self.close()
        settings, self._mailbox = stored.settings, Mailbox()
        loading.load_tensorflow()
        from acktr.algorithm.local import LocalTrainer
        from acktr.algorithm.setup import Setup

        def send(to: int, label: Label, value: Any) -> None:
            members[to].deliver.remote(label, *pages(pickle.dumps(value)))  # quicker than Ray's own packing

        task, network = imports.unpack(recipe, module)
        self._team = Exchange(rank, len(members), settings.num_envs, self._mailbox, send)
        self._policy = make_policy(stored, network, settings.device)
        setup = Setup(self._policy, settings, self._team.stopwatch, self._team)
        self._trainer = LocalTrainer(setup, task, stored.named("optimizer/"))
        self._trainer.start(backend, stored.progress.steps)
        threadpool_limits(1, "blas")

    def update(self, plan: UpdatePlan, count: int) -> list[bytes]:
        """Its `Answer`, in that many pages."""
        stopwatch = self._team.stopwatch
        stopwatch.clear()
        report = self._trainer.update(plan, contextlib.nullcontext)
        policy = {} if self._team.rank else self._policy.arrays()
        stopwatch.lap("other")
        return pages(pickle.dumps(Answer(report, stopwatch.seconds, self._policy.masked, policy)), count)

    def reach(self, letter: bytes) -> list[Any] | InputError:
        """A refusal is an answer too, so that the team outlives it."""
        try:
            return self._trainer.reach(imports.unpack(letter, None), 0)
        except InputError as refusal:
            return refusal

    def optimizers(self) -> Mapping[str, np.ndarray]:
        return self._trainer.arrays()

    def close(self) -> None:
        if hasattr(self, "_trainer"):
            self._trainer.close()

    @ray.method(concurrency_group="mail", max_task_retries=3, num_returns=0)
    def deliver(self, label: Label, *letter: bytes) -> None:
        self._mailbox.put(label, pickle.loads(b"".join(letter)))

    @ray.method(concurrency_group="mail")
    def call_off(self) -> None:
        self._mailbox.close()
