"""The background decompositions."""

import threading

import numpy as np
import pytest
from kfac_helpers import classifier, flat
from subprocesses import run_python

from acktr import KfacOptimizer
from acktr.curvature.queue import schedule_for

EIGH = np.linalg.eigh


def intercept_worker(monkeypatch, action):
    def eigh(matrix):
        if threading.current_thread().name == "acktr-decomposition":
            action()
        return EIGH(matrix)

    monkeypatch.setattr(np.linalg, "eigh", eigh)


def test_updates_go_on_until_a_held_result_is_due(monkeypatch):
    def problem():
        loss_fn, variables, batch = classifier()
        optimizer = KfacOptimizer(loss_fn, variables, decompose_every=10, decomposition_lag=3)
        return (lambda: optimizer.step(*batch)), variables

    step, unhindered = problem()
    for _ in range(5):
        step()

    held, release = threading.Event(), threading.Event()
    intercept_worker(monkeypatch, lambda: (held.set(), release.wait(60)))
    step, variables = problem()
    for _ in range(4):  # the first is decomposed at once; the second's snapshot is due at the fifth
        before = flat(variables)
        step()
        assert np.any(flat(variables) != before)
    assert held.wait(60)

    fifth = threading.Thread(target=step)
    before = flat(variables)
    fifth.start()
    fifth.join(1)
    assert fifth.is_alive()
    np.testing.assert_array_equal(flat(variables), before)
    release.set()
    fifth.join()
    np.testing.assert_array_equal(flat(variables), flat(unhindered))


@pytest.mark.parametrize(("lag", "installed"), [(0, [1, 2, 4, 8, 13]), (1, [1, 3, 5, 9, 14])])
def test_intervals_double_up_to_the_period(lag, installed):
    loss_fn, variables, (x, y) = classifier()
    optimizer = KfacOptimizer(loss_fn, variables, decompose_every=5, decomposition_lag=lag)
    products = [None]
    for update in range(1, 15):
        optimizer.update_statistics(x * update, y)
        products.append(flat(optimizer.multiply(variables)))
    assert [t for t in range(1, 15) if not np.array_equal(products[t], products[t - 1])] == installed


def test_larger_factors_are_decomposed_less_often_and_in_the_background():
    small, medium, large = (schedule_for(size) for size in (65, 513, 1569))
    assert small == (1, 0)
    assert small.period < medium.period < large.period
    assert 0 < medium.lag <= large.lag


def test_the_workers_exception_is_raised_in_the_caller(monkeypatch):
    def fail():
        raise np.linalg.LinAlgError("did not converge")

    intercept_worker(monkeypatch, fail)
    loss_fn, variables, batch = classifier()
    optimizer = KfacOptimizer(loss_fn, variables, decomposition_lag=1)
    optimizer.step(*batch)
    optimizer.step(*batch)
    with pytest.raises(np.linalg.LinAlgError, match="did not converge"):
        optimizer.step(*batch)
    assert not optimizer.step(*batch).skipped  # the snapshot is still there, and is decomposed in place


def test_a_worker_that_never_ends_does_not_keep_the_process_alive():
    script = """
        import threading, numpy as np
        from acktr import KfacOptimizer
        from kfac_helpers import classifier

        loss_fn, variables, batch = classifier()
        optimizer = KfacOptimizer(loss_fn, variables, decomposition_lag=1)
        optimizer.step(*batch)
        np.linalg.eigh = lambda matrix: threading.Event().wait()
        optimizer.step(*batch)
        print(sorted(thread.name for thread in threading.enumerate()))
    """
    assert "acktr-decomposition" in run_python(script)
