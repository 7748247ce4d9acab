"""Pre-ranked gene set enrichment analysis (GSEA; Subramanian et al. 2005, PNAS 102:15545).

P-values follow fgsea (Korotkevich et al. 2021, bioRxiv 060012): random gene sets are shared between set sizes, and
small p-values are refined by adaptive multilevel splitting.

Throughout, `weights` is the absolute ranking metric of all genes in rank order (float64), and `hits` holds the sorted
ranks of the genes of one set (int64).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from cytostate._numerics.blocks import Array
from cytostate._numerics.jit import jit_kernel

_N_PERMUTATIONS = 2000
_MIN_EXCEEDANCES = 10  # with fewer, the permutation p-value is too imprecise and is refined
_N_PARTICLES = 101
_MIN_PVALUE = 1e-10
_MIN_WEIGHT = 1e-100  # the genes of a set whose metric is zero throughout get equal weights


@dataclass(frozen=True)
class GseaResult:
    """The enrichment of each gene set in one ranking."""

    es: Array
    nes: Array
    pvalue: Array
    leading_edges: list[Array]  # ranks, most extreme first


def rank_genes(metric: Array, rng: np.random.Generator) -> Array:
    """Return the gene indices by descending `metric`. Ties are shuffled, since gene families are adjacent in files."""
    return np.lexsort((rng.random(len(metric)), -metric))


def compute_normal_scores(n_genes: int) -> Array:
    """Return the standard normal quantile of each rank, in descending order."""
    return -ndtri((np.arange(n_genes) + 0.5) / n_genes)


def compute_running_sum(metric: Array, hits: Array) -> Array:
    """Return the running-sum statistic after each rank; `metric` has shape (n_genes,) and is in rank order."""
    steps = np.full(len(metric), -1 / (len(metric) - len(hits)))
    weights = np.abs(metric[hits]) + _MIN_WEIGHT
    steps[hits] = weights / weights.sum()
    return np.cumsum(steps)


def run_gsea(metric: Array, gene_sets: Sequence[Array], rng: np.random.Generator) -> GseaResult:
    """Test gene sets, each given as sorted ranks, against `metric`, which has shape (n_genes,) and is in rank order.

    Every set needs at least one gene and must omit at least one.
    """
    weights = np.abs(metric, dtype=np.float64) + _MIN_WEIGHT
    sizes, size_indices = np.unique([len(hits) for hits in gene_sets], return_inverse=True)
    samples = np.stack([rng.choice(len(weights), sizes[-1], replace=False) for _ in range(_N_PERMUTATIONS)])
    null = _score_random_sets(weights, sizes, samples, np.argsort(samples, axis=1))[size_indices]
    scores, peaks = zip(*(_compute_enrichment_score(weights, hits) for hits in gene_sets), strict=True)
    es = np.array(scores)

    same_sign = (null >= 0) == (es >= 0)[:, None]
    magnitudes, n_same_sign = np.abs(null) * same_sign, same_sign.sum(axis=1)
    n_exceedances = (same_sign & (magnitudes >= np.abs(es)[:, None])).sum(axis=1)
    with np.errstate(invalid="ignore"):
        nes = es * n_same_sign / magnitudes.sum(axis=1)
    pvalue = (n_exceedances + 1) / (n_same_sign + 1)
    # A lower tail is the upper tail of the reversed ranking.
    tail_weights = {True: weights, False: weights[::-1].copy()}
    for i in np.flatnonzero(n_exceedances < _MIN_EXCEEDANCES).tolist():
        size = len(gene_sets[i])
        particles = np.sort(samples[rng.choice(_N_PERMUTATIONS, _N_PARTICLES, replace=False), :size], axis=1)
        tail = _estimate_tail_probability(tail_weights[bool(es[i] >= 0)], particles, abs(es[i]), rng)
        pvalue[i] = np.clip(tail * (_N_PERMUTATIONS + 1) / (n_same_sign[i] + 1), _MIN_PVALUE, 1)
    leading_edges = [
        hits[: peak + 1] if score >= 0 else hits[peak:][::-1]
        for hits, score, peak in zip(gene_sets, es, peaks, strict=True)
    ]
    return GseaResult(es, nes, pvalue, leading_edges)


@jit_kernel
def _compute_enrichment_score(weights: Array, hits: Array) -> tuple[float, int]:
    """Return the running sum's largest deviation from zero, and the index in `hits` at which it occurs."""
    hit_step, miss_step = 1 / _sum_weights(weights, hits), 1 / (len(weights) - len(hits))
    cumulative = maximum = minimum = 0.0
    argmax = argmin = 0
    for i in range(len(hits)):
        penalty = (hits[i] - i) * miss_step
        if cumulative * hit_step - penalty < minimum:
            minimum, argmin = cumulative * hit_step - penalty, i
        cumulative += weights[hits[i]]
        if cumulative * hit_step - penalty > maximum:
            maximum, argmax = cumulative * hit_step - penalty, i
    return (maximum, argmax) if maximum >= -minimum else (minimum, argmin)


@jit_kernel
def _compute_positive_score(weights: Array, hits: Array) -> float:
    """Return the maximum of the running sum."""
    hit_step, miss_step = 1 / _sum_weights(weights, hits), 1 / (len(weights) - len(hits))
    cumulative = maximum = 0.0
    for i in range(len(hits)):
        cumulative += weights[hits[i]]
        maximum = max(maximum, cumulative * hit_step - (hits[i] - i) * miss_step)
    return maximum


@jit_kernel
def _sum_weights(weights: Array, hits: Array) -> float:
    total = 0.0
    for hit in hits:
        total += weights[hit]
    return total


@jit_kernel
def _score_random_sets(weights: Array, sizes: Array, samples: Array, sort_orders: Array) -> Array:
    """Return the scores of each sample's prefixes of the ascending `sizes`, with shape (n_sizes, n_samples).

    `samples` has shape (n_samples, sizes[-1]) and holds ranks in draw order; `sort_orders` is its argsort by row.
    """
    scores = np.empty((len(sizes), len(samples)))
    for sample in range(len(samples)):
        draw_indices = sort_orders[sample].copy()
        hits, n_hits = samples[sample][draw_indices], sizes[-1]
        for size_index in range(len(sizes) - 1, -1, -1):
            n_retained = 0
            for i in range(n_hits):
                hits[n_retained], draw_indices[n_retained] = hits[i], draw_indices[i]
                n_retained += draw_indices[i] < sizes[size_index]
            n_hits = n_retained
            scores[size_index, sample] = _compute_enrichment_score(weights, hits[:n_hits])[0]
    return scores


@jit_kernel
def _estimate_tail_probability(weights: Array, particles: Array, observed: float, rng: np.random.Generator) -> float:
    """Estimate the probability that the running sum of a random set reaches `observed`, by multilevel splitting.

    `particles` has shape (n_particles, set_size) and holds sorted random sets; it is overwritten. At each level, the
    sets up to the median score are replaced by copies of the others, and all take Metropolis steps above that score.
    """
    n_particles, size = particles.shape
    scores = np.array([_compute_positive_score(weights, hits) for hits in particles])
    probability, proposal = 1.0, np.empty_like(particles[0])
    while probability > _MIN_PVALUE:
        level = np.median(scores)
        survivors = np.flatnonzero(scores > level)
        if level >= observed or len(survivors) == 0:
            break
        probability *= len(survivors) / n_particles
        for copy_index, target in enumerate(np.flatnonzero(scores <= level)):
            source = survivors[copy_index % len(survivors)]
            _copy_hits(particles[source], particles[target])
            scores[target] = scores[source]
        for particle in range(n_particles):
            for _ in range(size // 10 + 5):
                removed_index, added_rank = int(rng.random() * size), int(rng.random() * len(weights))
                if _propose_swap(particles[particle], removed_index, added_rank, proposal):
                    score = _compute_positive_score(weights, proposal)
                    if score > level:
                        _copy_hits(proposal, particles[particle])
                        scores[particle] = score
    return probability * (np.count_nonzero(scores >= observed) + 1) / (n_particles + 1)


@jit_kernel
def _copy_hits(source: Array, target: Array) -> None:
    for i in range(len(source)):  # numba takes seconds to compile an assignment of arrays
        target[i] = source[i]


@jit_kernel
def _propose_swap(hits: Array, removed_index: int, added_rank: int, proposal: Array) -> bool:
    """Write `hits` with one gene replaced into `proposal`, sorted. Return False if `added_rank` is already a hit."""
    index = int(np.searchsorted(hits, added_rank))
    if index < len(hits) and hits[index] == added_rank:
        return False
    if index > removed_index:
        index -= 1
    _copy_hits(hits, proposal)
    for i in range(removed_index, index):
        proposal[i] = hits[i + 1]
    for i in range(index, removed_index):
        proposal[i + 1] = hits[i]
    proposal[index] = added_rank
    return True
