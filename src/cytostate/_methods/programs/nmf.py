"""One GMDF factorisation of a subsample of the cells.

With usages U, programs F and the coupling L of `Design`, the objective is ``|E|^2 - 2 <U'E, F> + <U'U * L, FF'>``,
so no residual is ever formed.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from cytostate._numerics.blocks import Array

from .design import SHARED, Design
from .kernels import Factorization

# Use block updates first; with joint updates from iteration 0, shared factors absorb context-specific signal.
_BLOCKWISE_ITERATIONS = 4
_MAX_ITERATIONS = 100
# Far from convergence, a quarter of the cells gives almost as good a step as all cells.
_MINIBATCH_ITERATIONS = 8
_INITIAL_MOMENTUM = 0.7


@dataclass(frozen=True)
class NmfRun:
    """The non-zero programs of one run."""

    programs: Array  # genes x programs
    factor_contexts: Array
    usage_cv: Array  # the coefficient of variation of each program's usage, where it is active
    n_shared: int  # the number of shared factors, used or not
    objective: float
    n_iterations: int


def run_nmf(
    scaled: sparse.csr_array, squares: Array, cells: Array, datasets: Array, design: Design, rng: np.random.Generator
) -> NmfRun:
    """Factorize rows `cells` of `scaled` from a random initialization. `squares` and `datasets` cover all rows."""
    if not design.paper_solver:
        cells = rng.permutation(cells)  # so that a mini-batch is a random sample
    state = Factorization(scaled, cells, datasets[cells], design)
    state.initialize_randomly(rng)
    solve = _iterate_blockwise if design.paper_solver else _iterate_jointly
    objective, n_iterations = solve(state, float(squares[cells].sum()), design.tolerance)
    programs, used = state.get_used_programs()
    usage_cv = state.compute_usage_cv()[used]
    n_shared = int(np.sum(design.factor_contexts == SHARED))
    return NmfRun(programs, design.factor_contexts[used], usage_cv, n_shared, objective, n_iterations)


def _iterate_blockwise(state: Factorization, norm: float, tolerance: float) -> tuple[float, int]:
    """Run the paper's block updates to `tolerance`. Return the objective and the iteration count."""
    state.run_iteration(*state.get_blockwise_orders(first=True))
    orders, objective, n_iterations = state.get_blockwise_orders(first=False), np.inf, 1
    while n_iterations < _MAX_ITERATIONS:
        last, objective, n_iterations = objective, norm + state.run_iteration(*orders), n_iterations + 1
        if abs(last - objective) <= tolerance * objective:
            break
    return objective, n_iterations


def _iterate_jointly(state: Factorization, norm: float, tolerance: float) -> tuple[float, int]:
    """Run joint updates with extrapolation (Ang and Gillis 2019), on mini-batches and then on all cells.

    Return the objective and the iteration count.
    """
    state.run_iteration(*state.get_blockwise_orders(first=True), minibatch=0)
    orders = state.get_blockwise_orders(first=False)
    for _ in range(_BLOCKWISE_ITERATIONS - 1):
        state.run_iteration(*orders, minibatch=0)
    orders, previous = state.get_joint_orders(), state.programs.copy()
    for minibatch in range(_MINIBATCH_ITERATIONS):
        state.run_iteration(*orders, minibatch=minibatch + 1)
        _extrapolate_programs(state.programs, previous, _INITIAL_MOMENTUM)
    objective, momentum, n_iterations = np.inf, _INITIAL_MOMENTUM, _BLOCKWISE_ITERATIONS + _MINIBATCH_ITERATIONS
    while True:
        last, objective, n_iterations = objective, norm + state.run_iteration(*orders), n_iterations + 1
        if 0 <= last - objective <= tolerance * objective or n_iterations == _MAX_ITERATIONS:
            return objective, n_iterations
        _extrapolate_programs(state.programs, previous, momentum * (objective <= last))
        momentum = min(1.1 * momentum, 1.0) if objective <= last else momentum / 1.5


def _extrapolate_programs(programs: Array, previous: Array, momentum: float) -> None:
    """Move `programs` away from `previous` by `momentum` times their difference, and store them in `previous`."""
    step = programs - previous
    previous[:] = programs
    np.maximum(previous + momentum * step, 0, out=programs)
