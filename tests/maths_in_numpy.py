"""Checks of the K-FAC maths against explicit matrices, for a process that has NumPy and no framework."""

import warnings

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from numpy_arrays import NumpyArrays, SparseRows

from acktr import arrays
from acktr.curvature import Activity, BlockOptions, Layer, Rows
from acktr.curvature.choice import BlockChooser
from acktr.curvature.descent import ColdStart, Descent
from acktr.curvature.fisher import Fisher, Upkeep
from acktr.curvature.layers import Piece, Use
from acktr.curvature.parameters import Parameters
from acktr.curvature.skips import SkipWatch
from acktr.runtime.team import ALONE, Team

arrays.register("numpy", NumpyArrays())
FLOAT = np.dtype(np.float64)
RNG = np.random.default_rng(0)
WARM = ColdStart(0, None, None)
DENSE = Layer("dense", "w + b", (Piece(0, (3, 2)), Piece(1, (1, 2))))


def weights(*shapes):
    return Parameters([RNG.normal(size=shape) for shape in shapes], FLOAT, constraints={})


def fisher_of(parameters, layers, block=None, damping=0.0, factored=False, period=1, lag=0, team=ALONE):
    options = BlockOptions(lambda: np.float64(damping), FLOAT, factored, True, 4096, None)
    by_kind = {layer.kind: block for layer in layers if block}
    chooser = BlockChooser(options, by_variable={}, by_kind=by_kind, weight_decay={}, join_biases=True)
    return Fisher(parameters, layers, chooser, Upkeep(0.0, period, lag, team))


def activity(layer, *uses, examples=None):
    """From each use's inputs a, as [B, T, in], and its g, as [B, T, out]."""
    examples = examples or len(uses[0][0])
    rows = [Rows(layer, Use(layer.kind, layer.pieces[0], a), g[None], weights=None) for a, g in uses]
    return Activity(rows, np.float64(examples), examples)


def observe(fisher, *activities):
    fisher.update(fisher.statistics({each.uses[0].layer: each for each in activities}))
    fisher.refresh()


def flat(vectors):
    return np.concatenate([np.ravel(vector) for vector in vectors])


def matrix_of(fisher, parameters, power=1):
    def product(unit):
        parts = np.split(unit, np.cumsum([v.size for v in parameters.values])[:-1])
        vectors = [part.reshape(v.shape) for part, v in zip(parts, parameters.values, strict=True)]
        return flat(fisher.multiply(vectors, power))

    return np.array([product(unit) for unit in np.eye(len(flat(parameters.values)))]).T


def with_ones(a):
    return np.concatenate([a, np.ones_like(a[..., :1])], axis=-1)


def products(rows):
    rows = rows.reshape(-1, rows.shape[-1])
    return rows.T @ rows


def dense_batch(steps=2):
    """a and g of six examples, and the factors A and G."""
    a, g = RNG.normal(size=(6, steps, 3)), RNG.normal(size=(6, steps, 2))
    return a, g, products(with_ones(a)) / (6 * steps), products(g) / 6


def check_kronecker_blocks():
    parameters, (a, g, A, G) = weights((3, 2), (2,)), dense_batch()
    pi = np.sqrt((np.trace(A) / 4) / (np.trace(G) / 2))
    reduced = products(with_ones(a).mean(axis=1)) / 6, products(g.sum(axis=1)) / 6
    for block, factored, expected in [
        ("kronecker", False, np.kron(A, G) + 0.09 * np.eye(8)),
        ("kronecker", True, np.kron(A + 0.3 * pi * np.eye(4), G + 0.3 / pi * np.eye(2))),
        ("reduced_kronecker", False, np.kron(*reduced) + 0.09 * np.eye(8)),
        ("identity", False, np.eye(8)),
    ]:
        fisher = fisher_of(parameters, [DENSE], block, damping=0.09, factored=factored)
        observe(fisher, activity(DENSE, (a, g)))
        assert_allclose(matrix_of(fisher, parameters), expected, atol=1e-12)
        assert_allclose(fisher.blocks[0].to_dense(-1), np.linalg.inv(expected), atol=1e-10)
        assert block in fisher.describe()


def check_full_and_diagonal_blocks():
    parameters = weights((3, 2), (2,))
    for steps in (1, 2):
        a, g, *_ = dense_batch(steps)
        expected = products(np.einsum("bti,bto->bio", with_ones(a), g).reshape(6, 8)) / 6
        towers, in_turn = [(a[:2], g[:2]), (a[2:], g[2:])], [(a[:, [t]], g[:, [t]]) for t in range(steps)]
        for uses in ([(a, g)], towers, in_turn):
            for block, matrix in [("full", expected), ("diagonal", np.diag(np.diag(expected)))]:
                fisher = fisher_of(parameters, [DENSE], block)
                observe(fisher, activity(DENSE, *uses, examples=6))
                assert_allclose(matrix_of(fisher, parameters), matrix, atol=1e-12)


def check_channel_factors():
    parameters, layer = weights((6, 2)), Layer("conv", "kernel", (Piece(0, (6, 2)),), window=2)
    patches, g = RNG.normal(size=(5, 4, 2, 3)), RNG.normal(size=(5, 4, 2))
    fisher = fisher_of(parameters, [layer], "channel_factored")
    observe(fisher, activity(layer, (patches.reshape(5, 4, 6), g)))
    S, K = products(patches.mT) / 20, products(patches) / np.sum(patches**2)
    assert_allclose(matrix_of(fisher, parameters), np.kron(np.kron(S, K), products(g) / 5), atol=1e-12)


def check_series_blocks():
    def power_of(matrix, power):
        values, basis = np.linalg.eigh(matrix)
        return (basis * values**power) @ basis.T

    def correlation(rows, count):
        inverse_root = power_of(products(rows) / count, -0.5)
        return inverse_root @ np.einsum("bti,btj->ij", rows[:, 1:], rows[:, :-1]) / count @ inverse_root

    parameters, (a, g, A, G) = weights((3, 2), (2,)), dense_batch(steps=3)
    P_A, P_G, root = correlation(with_ones(a), 18), correlation(g, 6), power_of(np.kron(A, G), 0.5)
    psi, symmetric = np.kron(P_A, P_G), np.kron(P_A + P_A.T, P_G + P_G.T) / 4
    undo = np.linalg.inv(np.eye(8) - psi)
    for block, H in {
        "series_symmetric": sum(np.linalg.matrix_power(symmetric, abs(s - t)) for s, t in np.ndindex(3, 3))
        / 3,
        "series_long": undo @ (np.eye(8) - psi @ psi.T) @ undo.T,
    }.items():
        fisher = fisher_of(parameters, [DENSE], block)
        observe(fisher, activity(DENSE, (a, g)))
        for power in (1, -1, 0.5):
            assert_allclose(matrix_of(fisher, parameters, power), power_of(root @ H @ root, power), atol=1e-7)


def check_a_variable_that_spans_two_blocks():
    parameters, positions = weights((3, 4)), np.arange(12).reshape(3, 4)
    halves = positions[:, :2], positions[:, 2:]
    layers = [Layer("dense", "half", (Piece(0, (3, 4)).select(half),)) for half in halves]
    a, g = RNG.normal(size=(6, 1, 3)), RNG.normal(size=(2, 6, 1, 2))
    fisher, expected = fisher_of(parameters, layers), np.zeros((12, 12))
    observe(fisher, *(activity(layer, (a, own)) for layer, own in zip(layers, g, strict=True)))
    for half, own in zip(halves, g, strict=True):
        expected[np.ix_(half.ravel(), half.ravel())] = np.kron(products(a) / 6, products(own) / 6)
    assert_allclose(matrix_of(fisher, parameters), expected, atol=1e-12)


def check_a_sparse_step():
    parameters, layer = weights((4, 2)), Layer("embedding", "table", (Piece(0, (4, 2)),))
    ids, g = np.array([[0], [2], [2]]), RNG.normal(size=(3, 1, 2))
    fisher, descent = fisher_of(parameters, [layer], damping=0.1), Descent(parameters, 0.5, 1e9, 0.1, 0, WARM)
    observe(fisher, activity(layer, (ids, g)))
    gradient, before = SparseRows(ids[:, 0], g[:, 0], count=4), flat(parameters.values)
    proposal = descent.propose(fisher, [gradient])
    descent.apply(fisher, proposal, None)
    F = np.kron(np.diag([1, 0, 2, 0]) / 3, products(g) / 3) + 0.1 * np.eye(8)
    dense = flat([g[0, 0], [0, 0], g[1, 0] + g[2, 0], [0, 0]])
    assert_array_equal(proposal.steps[0].ids, [0, 2])
    assert_allclose(proposal.vFv, 0.25 * dense @ np.linalg.solve(F, dense))
    assert_allclose(flat(parameters.values), before - 0.5 * np.linalg.solve(F, dense))


def check_the_queue_and_its_state():
    parameters, batches = weights((3, 2), (2,)), [dense_batch() for _ in range(10)]
    fisher = fisher_of(parameters, [DENSE], period=4, lag=1)
    # Snapshots are taken at updates 1, 2, 4 and 8. All but the first are installed one update later.
    for (a, g, *_), in_use in zip(batches, [1, 1, 2, 2, 4, 4, 4, 4, 8, 8], strict=True):
        observe(fisher, activity(DENSE, (a, g)))
        assert_allclose(matrix_of(fisher, parameters), np.kron(*batches[in_use - 1][2:]), atol=1e-12)
        if fisher.updates == 4:  # go on with a copy, while a snapshot is pending
            saved, fisher = fisher.state(), fisher_of(parameters, [DENSE], period=4, lag=1)
            for name, variable in fisher.state().items():
                variable[...] = saved[name]


def check_a_team_pools_its_factors():
    class WithAnIdlePartner(Team):
        def join(self, own, combine):
            return own  # the partner adds zeros

    parameters, (a, g, *_) = weights((3, 2), (2,)), dense_batch()
    alone, halved = (
        fisher_of(parameters, [DENSE], "diagonal", team=t) for t in (ALONE, WithAnIdlePartner(0, 2, 4))
    )
    for fisher in (alone, halved):
        observe(fisher, activity(DENSE, (a, g)))
    assert_allclose(matrix_of(halved, parameters), matrix_of(alone, parameters) / 2)


def curved():
    """Variables, their damped Fisher, and that as a matrix."""
    parameters, (a, g, A, G) = weights((3, 2), (2,)), dense_batch()
    fisher = fisher_of(parameters, [DENSE], damping=0.1)
    observe(fisher, activity(DENSE, (a, g)))
    return parameters, fisher, np.kron(A, G) + 0.1 * np.eye(8)


def check_the_cold_start_the_clip_and_momentum():
    parameters, fisher, F = curved()
    descent, m = Descent(parameters, lambda step: 0.3, 1e-3, 0.1, 0.8, ColdStart(2, 0.05, 0.1)), 0
    for step in range(5):
        before, gradients = flat(parameters.values), weights((3, 2), (2,)).values
        info = descent.apply(fisher, descent.propose(fisher, gradients), None)
        if step < 2:
            m, rate = 0.8 * m + 0.1 * flat(gradients) / np.linalg.norm(flat(gradients)), 0.05
        else:
            direction = np.linalg.solve(F, flat(gradients))
            vFv = 0.3**2 * direction @ flat(gradients)
            m, rate = 0.8 * m * (step > 2) + 0.2 * np.sqrt(2e-3 / vFv) * direction, 0.3
            assert_allclose([info.vFv, info.kl], [vFv, 1e-3])
        assert_allclose(flat(parameters.values), before - rate * m, atol=1e-12)
    assert descent.state()["iterations"] == 5


def check_the_measured_bound():
    parameters, fisher, F = curved()
    descent, gradients = Descent(parameters, 10.0, 1e-3, 0.1, 0, WARM), weights((3, 2), (2,)).values
    start = flat(parameters.values)

    def nine_times_the_predicted_kl():
        step = flat(parameters.values) - start
        return 9 * step @ F @ step / 2

    proposal = descent.propose(fisher, gradients)
    assert descent.apply(fisher, proposal, lambda: lambda: np.float64(1)).skipped  # no length holds the bound
    assert_array_equal(flat(parameters.values), start)
    info = descent.apply(fisher, proposal, lambda: nine_times_the_predicted_kl)
    assert_allclose([info.kl, info.scale], [1e-3, proposal.scale / 3])
    assert_allclose(flat(parameters.values), start + flat(proposal.steps) / 3)


def check_what_is_not_finite_is_skipped_and_reported():
    parameters, fisher, F = curved()
    descent, start, (a, g, *_) = (
        Descent(parameters, 0.3, 1e-3, 0.1, 0.8, WARM),
        flat(parameters.values),
        dense_batch(),
    )
    observe(fisher, activity(DENSE, (a * np.nan, g)))
    info = descent.apply(fisher, descent.propose(fisher, parameters.values), None)
    with warnings.catch_warnings(record=True) as caught:
        SkipWatch(10).step(info.skipped, lambda: descent.explain_skip(fisher, info.vFv))
    assert "the curvature statistics were not finite" in str(caught[0].message)
    assert_array_equal(flat(parameters.values), start)
    assert_allclose(matrix_of(fisher, parameters), F, atol=1e-12)
