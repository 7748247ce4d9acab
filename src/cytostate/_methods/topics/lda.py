"""Deterministic LDA (Blei et al. 2003) by EM, with the responsibilities of the collapsed Gibbs conditional.

With ``t = cell_counts + alpha`` and ``r = tokens / (t @ phi.T)``, an iteration sets the cell counts to
``t * (r @ phi)`` and the gene counts to ``phi * (r.T @ t)``. Momentum on both saves about two thirds of the iterations.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from cytostate._messages import track_progress
from cytostate._numerics.blocks import Array
from cytostate._numerics.row_blocks import RowBlocks, State

from .batches import count_batch_tokens, remove_batchwide_topics, sum_by_batch, update_factors
from .fold_in import fold_in_cells
from .initialization import TopicInitializer
from .kernels import GeneMatrix, extrapolate_counts
from .tokens import Tokens, take_cells

_FOLD_IN_ITERATIONS = 40
_BURN_IN_ITERATIONS = 5  # of a new batch's topic proportions, before its factors are updated
_CENTERING_ITERATIONS = (3, 6, 9)  # early, so that the fit can reuse the topics that they free
_MIN_CELLS_TO_SAMPLE, _MIN_SAMPLE_SIZE, _SAMPLE_FRACTION = 60_000, 20_000, 1 / 8
_WARM_START_ITERATIONS = 10  # of the fold-in of all cells, after the passes on a sample
_FULL_PASS_FRACTION = 1 / 6  # passes on all cells for each pass on the sample


@dataclass(frozen=True)
class TopicModel:
    """Expected token counts per topic, as float32 (n_cells, n_topics) and (n_genes, n_topics), and the priors."""

    cell_counts: Array
    gene_counts: Array
    alpha: float
    beta: float
    batch_factors: Array | None = None  # (n_batches, n_genes)

    @property
    def theta(self) -> Array:
        """Each cell's distribution over the topics."""
        return compute_dirichlet_mean(self.cell_counts, self.alpha, axis=1)

    @property
    def phi(self) -> Array:
        """Each topic's distribution over the genes, as genes x topics."""
        return compute_dirichlet_mean(self.gene_counts, self.beta, axis=0)


def compute_dirichlet_mean(counts: Array, prior: float, *, axis: int) -> Array:
    """Return the posterior mean along `axis` under a symmetric Dirichlet prior."""
    mean = counts + prior
    mean /= mean.sum(axis=axis, keepdims=True, dtype=np.float64).astype(mean.dtype)
    return mean


def fit_topics(
    tokens: RowBlocks,
    n_topics: int,
    alpha: float,
    beta: float,
    n_passes: int,
    rng: np.random.Generator,
    batches: Array | None = None,
    initializer: TopicInitializer | None = None,
) -> TopicModel:
    """Fit topics to blocks of `Tokens`, in descending order of size.

    With `batches`, a code per cell, the model includes gene x batch factors. Fits of the same `tokens` and `batches`
    can share an `initializer`, whose state covers all cells. Without one, and with many cells, the `n_passes` run on a
    random sample, and a few more on all cells.
    """
    priors, iterations = (np.float32(alpha), np.float32(beta)), range(n_passes)
    cell_mask = _draw_sample(tokens.shape[0], batches, rng) if initializer is None else None
    sample, sample_batches = tokens, batches
    if cell_mask is not None:
        sample, sample_batches = take_cells(tokens, cell_mask), None if batches is None else batches[cell_mask]
    state, gene_counts = (initializer or TopicInitializer(sample, sample_batches)).initialize_topics(n_topics, rng)
    state, gene_counts, factors = _run_em(sample, sample_batches, state, gene_counts, None, *priors, iterations)
    if cell_mask is not None:
        phi = compute_dirichlet_mean(gene_counts, beta, axis=0)
        cell_counts = infer_topic_counts(tokens, phi, alpha, batches, factors, _WARM_START_ITERATIONS)
        state, gene_counts = _distribute_counts(tokens, cell_counts), gene_counts / np.float32(cell_mask.mean())
        iterations = range(n_passes, n_passes + math.ceil(_FULL_PASS_FRACTION * n_passes))
        state, gene_counts, factors = _run_em(tokens, batches, state, gene_counts, factors, *priors, iterations)
    order = np.argsort(-gene_counts.sum(axis=0, dtype=np.float64), kind="stable")
    cell_counts = tokens.wrap_state(state, 0).map_concat(_take_topics, order)
    return TopicModel(cell_counts, gene_counts.take(order, axis=1), alpha, beta, factors)


def infer_topic_counts(
    tokens: RowBlocks,
    phi: Array,
    alpha: float,
    batches: Array | None = None,
    factors: Array | None = None,
    n_iterations: int = _FOLD_IN_ITERATIONS,
) -> Array:
    """Return the (n_cells, n_topics) counts under fixed topics and batch factors (fold-in). Cells are independent."""
    phi = np.ascontiguousarray(phi, dtype=np.float32)
    shape = tokens.shape[0], phi.shape[1]
    normalizers = np.ones(shape, dtype=np.float32) if factors is None else (factors @ phi)[batches]
    momenta = np.array([_get_momentum(iteration - 1) for iteration in range(n_iterations)])
    return tokens.map_concat(fold_in_cells, phi, np.float32(alpha), momenta, by_row=[normalizers])


def fit_new_batch_factors(tokens: RowBlocks, phi: Array, alpha: float, batches: Array) -> Array:
    """Return the (n_batches, n_genes) factors of new batches under fixed topics, by EM from factors of 1."""
    observed = count_batch_tokens(tokens, batches, batches.max() + 1)
    factors, topics = np.ones_like(observed), GeneMatrix(phi)
    state = _distribute_counts(tokens, np.zeros((tokens.shape[0], phi.shape[1]), dtype=np.float32))
    for iteration in range(_FOLD_IN_ITERATIONS):
        arguments = factors @ phi, topics, np.float32(alpha), _get_momentum(iteration - 1)
        state, (_, topic_counts) = tokens.map_with_state(_run_batch_iteration, state, *arguments, by_row=[batches])
        if iteration >= _BURN_IN_ITERATIONS:
            factors = update_factors(observed, topic_counts, phi, factors)
    return factors


def run_em_iteration(
    tokens: Tokens,
    state: tuple[Array, Array],
    phi: GeneMatrix,
    alpha: np.float32,
    momentum: np.float32,
    normalizers: Array | None = None,
) -> tuple[tuple[Array, Array], Array]:
    """Update a block's (current, previous) cell counts. Also return its (n_genes, n_topics) term of ``r.T @ t``."""
    weights = extrapolate_counts(*state, momentum, alpha)
    if normalizers is not None:
        weights /= normalizers
    cell_sums, gene_sums = phi.compute_em_sums(tokens, weights)
    return (weights * cell_sums, state[0]), gene_sums


def _draw_sample(n_cells: int, batches: Array | None, rng: np.random.Generator) -> Array | None:
    """Return a mask of random cells that includes every batch, or `None` if sampling would save little."""
    if n_cells < _MIN_CELLS_TO_SAMPLE:
        return None
    cell_mask = rng.random(n_cells) < max(_SAMPLE_FRACTION, _MIN_SAMPLE_SIZE / n_cells)
    if batches is not None:
        cell_mask[np.unique(batches, return_index=True)[1]] = True
    return cell_mask


def _run_em(
    tokens: RowBlocks,
    batches: Array | None,
    state: State,
    gene_counts: Array,
    factors: Array | None,
    alpha: np.float32,
    beta: np.float32,
    iterations: range,
) -> tuple[State, Array, Array | None]:
    tracked = track_progress(iterations, f"Fitting {gene_counts.shape[1]} topics")
    if batches is None:
        return *_run_plain_em(tokens, state, gene_counts, alpha, beta, tracked), None
    return _run_batch_em(tokens, batches, state, gene_counts, factors, alpha, beta, tracked)


def _run_plain_em(
    tokens: RowBlocks, state: State, gene_counts: Array, alpha: np.float32, beta: np.float32, iterations: Iterable[int]
) -> tuple[State, Array]:
    previous = gene_counts
    for momentum in map(_get_momentum, iterations):
        phi = _extrapolate_phi(gene_counts, previous, momentum, beta)
        state, sums = tokens.map_with_state(run_em_iteration, state, GeneMatrix(phi), alpha, momentum)
        previous, gene_counts = gene_counts, np.multiply(phi, sums, dtype=np.float32)
    return state, gene_counts


def _run_batch_em(
    tokens: RowBlocks,
    batches: Array,
    state: State,
    gene_counts: Array,
    factors: Array | None,
    alpha: np.float32,
    beta: np.float32,
    iterations: Iterable[int],
) -> tuple[State, Array, Array]:
    """Alternate the EM iteration of LDA with updates of the batch factors. See `batches` for the model."""
    observed = count_batch_tokens(tokens, batches, batches.max() + 1)
    state, _ = tokens.map_with_state(_rescale_to_totals, state)
    previous, factors = gene_counts, np.ones_like(observed) if factors is None else factors
    for iteration in iterations:
        momentum = _get_momentum(iteration)
        phi = _extrapolate_phi(gene_counts, previous, momentum, beta)
        if iteration in _CENTERING_ITERATIONS:
            cell_counts = remove_batchwide_topics(_collect_counts(tokens, state), batches)
            state = _distribute_counts(tokens, cell_counts)
            factors = update_factors(observed, sum_by_batch(cell_counts, batches, len(observed)), phi, factors)
        normalizers = factors @ phi
        arguments = normalizers, GeneMatrix(phi), alpha, momentum
        state, (sums, topic_counts) = tokens.map_with_state(_run_batch_iteration, state, *arguments, by_row=[batches])
        topic_counts = np.maximum(topic_counts, 1e-6).astype(np.float32)
        phi *= sums.astype(np.float32) / (factors.T @ (topic_counts / normalizers))
        phi = compute_dirichlet_mean(phi, 1e-30, axis=0)
        previous, gene_counts = gene_counts, phi * topic_counts.sum(axis=0)
        factors = update_factors(observed, topic_counts, phi, factors)
    return state, gene_counts, factors


def _run_batch_iteration(
    tokens: Tokens,
    state: tuple[Array, Array],
    batches: Array,
    normalizers: Array,
    phi: GeneMatrix,
    alpha: np.float32,
    momentum: np.float32,
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    state, gene_sums = run_em_iteration(tokens, state, phi, alpha, momentum, normalizers[batches])
    return state, (gene_sums, sum_by_batch(state[0], batches, len(normalizers)))


def _extrapolate_phi(counts: Array, previous: Array, momentum: np.float32, beta: np.float32) -> Array:
    phi = extrapolate_counts(counts, previous, momentum, beta)
    phi /= phi.sum(axis=0, dtype=np.float64).astype(np.float32)
    return phi


def _get_momentum(iteration: int) -> np.float32:
    return np.float32(min(0.9, max(iteration - 1, 0) / (iteration + 2)))


def _collect_counts(tokens: RowBlocks, state: State) -> Array:
    return tokens.wrap_state(state, 0).map_concat(itemgetter(0))


def _take_topics(state: tuple[Array, Array], order: Array) -> Array:
    return state[0].take(order, axis=1)


def _distribute_counts(tokens: RowBlocks, cell_counts: Array) -> State:
    return tokens.map_with_state(_make_state, None, by_row=[cell_counts])[0]


def _make_state(_tokens: Tokens, _state: None, counts: Array) -> tuple[tuple[Array, Array], int]:
    return (counts, counts), 0


def _rescale_to_totals(tokens: Tokens, state: tuple[Array, Array]) -> tuple[tuple[Array, Array], int]:
    scale = tokens.totals / np.maximum(state[0].sum(axis=1), 1e-12)
    return _make_state(tokens, None, state[0] * scale[:, None].astype(np.float32))
