"""Meta-programs: gene programs that recur across samples, from components fitted in each sample separately.

A component is represented by the genes that correlate most with it. Such a signature overfits its own sample, so it is
validated by the correlation of its genes in the other samples, and then re-estimated from all samples that show it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from cytostate._numerics.blocks import Array, Block
from cytostate._numerics.matching import find_recurring_groups, group_similar, normalize_columns
from cytostate._numerics.moments import TARGET_SUM, compute_column_moments, get_stored_values, normalize_total
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._numerics.signatures import assign_expression_bins
from cytostate._numerics.sparse_matmul import multiply_block, multiply_transposed_block

_SIGNATURE_SIZE = 50
_MAX_BINS, _MIN_GENES_PER_BIN = 20, 100
_MAX_SEEDS = 200
_N_ITERATIONS = 3
_FAMILYWISE_ERROR = 0.01
_MIN_DUPLICATE_CORRELATION = 0.8
_BETWEEN_SAMPLE_VARIANCE = 0.01  # of a gene's correlation with a program; bounds the weight of a large sample
_MIN_Z_SCORE = 3
_MIN_CORRELATION = 0.05  # compositional shifts give unrelated genes up to about 0.04
_MIN_RELATIVE_CORRELATION = 0.25
_MIN_UP_TO_DOWN = 0.5
_MIN_SAMPLE_FRACTION = 0.05
_MIN_MEMBER_SIMILARITY = 0.15

# Applies a function to the linear expression of each sample, possibly concurrently, and yields the results in order.
SampleMapper: TypeAlias = Callable[[Callable[[RowBlocks], Any]], Iterable[Any]]


@dataclass(frozen=True)
class MetaPrograms:
    """Pooled gene correlations of programs, and the evidence for each program in each sample."""

    scores: Array  # genes x programs: the correlation of each gene with the program's other genes
    correlation: Array  # samples x programs: the weighted mean correlation between the signature genes
    z_scores: Array  # samples x programs: `correlation` in standard errors under independence of the genes

    @property
    def present(self) -> Array:
        """Samples x programs, bool: whether the correlation is significant and not small."""
        significant = self.z_scores > _MIN_Z_SCORE
        relative = _MIN_RELATIVE_CORRELATION * np.where(significant, self.correlation, 0).max(axis=0)
        return significant & (self.correlation >= np.maximum(relative, _MIN_CORRELATION))

    @property
    def disjoint_signatures(self) -> Array:
        """Genes x programs: signatures in which each gene belongs only to the program that it follows most.

        With overlapping signatures, related programs such as G1/S and G2/M would converge to each other.
        """
        return compute_signatures(self.scores * (self.scores == self.scores.max(axis=1, keepdims=True)))

    def select_programs(self, indices: Array) -> "MetaPrograms":
        """Return the programs at `indices`."""
        return MetaPrograms(self.scores[:, indices], self.correlation[:, indices], self.z_scores[:, indices])


class SampleExpression:
    """One sample's z-scores of log expression, centered per cell within bins of mean expression. Never dense.

    The centering removes library complexity and compositional shifts, which move all genes of a bin together.
    """

    def __init__(self, linear: RowBlocks) -> None:
        self.n_cells, n_genes = linear.shape
        self._rows = linear.apply(_normalize_log).persist()
        moments = compute_column_moments(self._rows)
        varying = np.flatnonzero(moments.variance > 1e-12)
        self._inverse_std = np.zeros((n_genes, 1))
        self._inverse_std[varying, 0] = moments.variance[varying] ** -0.5
        n_bins = int(np.clip(len(varying) // _MIN_GENES_PER_BIN, 1, _MAX_BINS))
        bins = assign_expression_bins(moments.mean[varying], n_bins) if len(varying) else varying
        entries = np.bincount(bins)[bins] ** -0.5
        self._bin_basis = sparse.csr_array((entries, (varying, bins)), shape=(n_genes, bins.max(initial=0) + 1))

    def center_genes(self, values: Array) -> Array:
        """Subtract the bin means from `values` (genes x columns), and set the rows of constant genes to 0."""
        return values * (self._inverse_std > 0) - self._bin_basis @ (self._bin_basis.T @ values)

    def score_cells(self, centered: Array) -> Array:
        """Return cells x programs: the sums of z-scores with the weights `centered`, up to a constant."""
        return self._rows.map_concat(multiply_block, (centered * self._inverse_std).astype(np.float32))

    def correlate_genes(self, weights: Array) -> Array:
        """Return genes x columns: the bin-centered correlation of each gene with `weights` (cells x columns)."""
        unit_weights = normalize_columns(weights, center=True).astype(np.float32)
        products = self._rows.map_sum(multiply_transposed_block, by_row=[unit_weights])
        return self.center_genes(products * self._inverse_std / np.sqrt(self.n_cells - 1))


def _normalize_log(block: sparse.csr_array) -> Block:
    scaled = normalize_total(block, TARGET_SUM)
    values = get_stored_values(scaled)
    values += 1
    np.log(values, out=values)  # without AVX-512, NumPy vectorizes log but not log1p
    return scaled


def get_default_min_samples(n_samples: int) -> int:
    """Return the support that a meta-program needs by default: 5% of the samples, and at least 2."""
    return max(2, int(np.ceil(_MIN_SAMPLE_FRACTION * n_samples)))


def compute_signatures(scores: Array) -> Array:
    """Return unit-length gene weights: the excess of each column's top scores over the next score, or over 0."""
    return normalize_columns(np.maximum(scores - _get_cutoffs(scores), 0))


def find_meta_programs(
    components: sparse.csc_array,
    sources: Array,
    map_samples: SampleMapper,
    threshold: float,
    min_samples: int,
) -> MetaPrograms:
    """Find the programs that are present in at least `min_samples` samples, the best supported first.

    `components` (genes x components) has the signatures of the per-sample fits, and `sources` their sample indices.
    Components are clustered down to a cosine similarity of `threshold`, and each cluster gives one seed.
    """
    seeds, group_sizes = _select_seeds(components, sources, threshold)
    programs, n_cells = _pool_correlations(components[:, seeds].toarray(), map_samples)
    if min_samples > 1:
        replicates = _test_replication(programs.z_scores, n_cells, sources[seeds])
        programs, group_sizes = programs.select_programs(replicates), group_sizes[replicates]
    for _ in range(_N_ITERATIONS - 1):
        if len(group_sizes) == 0:
            return programs
        programs, group_sizes = _merge_duplicates(programs, group_sizes)
        programs, _ = _pool_correlations(programs.disjoint_signatures, map_samples)
    programs, group_sizes = _merge_duplicates(programs, group_sizes)

    # Where a large program is off, the fractions of all other genes rise together, but fewer of its own genes fall.
    cutoffs = _get_cutoffs(programs.scores)
    up, down = (np.linalg.norm(np.maximum(sign * programs.scores - cutoffs, 0), axis=0) for sign in (1, -1))
    support = np.where(up > _MIN_UP_TO_DOWN * down, programs.present.sum(axis=0), 0)
    order = np.lexsort((-group_sizes, -support))
    return programs.select_programs(order[support[order] >= min_samples])


def assign_members(programs: MetaPrograms, components: sparse.csc_array, sources: Array) -> tuple[Array, Array]:
    """Return the cosine similarity and the membership mask, both programs x components.

    A component is a member of its most similar program, if that is present in the component's sample.
    """
    similarity = (components.T @ compute_signatures(programs.scores)).T
    is_nearest = similarity == np.maximum(similarity.max(axis=0), _MIN_MEMBER_SIMILARITY)
    return similarity, is_nearest & programs.present[sources].T


def get_signature_size(n_genes: int) -> int:
    """Return the number of genes in a signature."""
    return int(np.clip(n_genes // 10, min(5, n_genes - 1), _SIGNATURE_SIZE))


def _get_cutoffs(scores: Array) -> Array:
    index = len(scores) - 1 - get_signature_size(len(scores))
    return np.maximum(np.partition(scores, index, axis=0)[index], 0)


def _select_seeds(components: sparse.csc_array, sources: Array, threshold: float) -> tuple[Array, Array]:
    """Cluster the components. Return the medoids and sizes of the clusters that span the most samples."""
    similarity = (components.T @ components).toarray()
    groups = find_recurring_groups(similarity, sources, threshold, 1)[:_MAX_SEEDS]
    totals = [similarity[np.ix_(members, members)].sum(axis=0) for members in groups]
    # The two members of a pair tie, and rounding errors must not decide between them.
    medoids = [members[np.argmax(total > total.max() - 1e-4)] for members, total in zip(groups, totals, strict=True)]
    return np.array(medoids), np.array([len(members) for members in groups])


def _pool_correlations(signatures: Array, map_samples: SampleMapper) -> tuple[MetaPrograms, Array]:
    """Measure `signatures` (genes x programs) in every sample, and average the gene correlations over the samples.

    A sample's weight is proportional to the program's strength in it. Also return the cell count of each sample.
    """
    total, statistics = np.zeros(signatures.shape), []
    for weighted_correlations, *sample_statistics in map_samples(partial(_measure_signatures, signatures)):
        total += weighted_correlations
        statistics.append(sample_statistics)
    weights, correlations, z_scores, n_cells = map(np.array, zip(*statistics, strict=True))
    return MetaPrograms(total / weights.sum(axis=0), correlations, z_scores), n_cells


def _measure_signatures(signatures: Array, linear: RowBlocks) -> tuple[Array, Array, Array, Array, int]:
    """Return one sample's weighted gene correlations, weights, signature correlations, z-scores and cell count."""
    sample = SampleExpression(linear)
    centered = sample.center_genes(signatures)
    scores = sample.score_cells(centered)
    # The variance of a weighted sum of z-scores is the sum of the squared weights plus the weighted correlations.
    variance = scores.var(axis=0, ddof=1, dtype=np.float64) + 1e-12
    null_variance = (centered**2).sum(axis=0) + 1e-12
    correlation = (variance - null_variance) / np.maximum(signatures.sum(axis=0) ** 2 - 1, 1)
    z_scores = (variance / null_variance - 1) * np.sqrt((sample.n_cells - 1) / 2)
    weight = np.maximum(correlation, 1e-9) / (1 / sample.n_cells + _BETWEEN_SAMPLE_VARIANCE)
    # Subtract each gene's correlation with itself, so that a gene that entered by chance drops out.
    gene_correlations = sample.correlate_genes(scores) - centered / np.sqrt(variance)
    return weight * gene_correlations, weight, correlation, z_scores, sample.n_cells


def _test_replication(z_scores: Array, n_cells: Array, sources: Array) -> Array:
    """Return the indices of the seeds whose genes correlate outside their source sample (chi-squared, Bonferroni)."""
    from scipy.special import chdtrc

    df = (n_cells[:, None] - 1) * (np.arange(len(n_cells))[:, None] != sources)
    pvalues = chdtrc(df.sum(axis=0), (df + z_scores * np.sqrt(2 * df)).sum(axis=0))
    return np.flatnonzero(pvalues < _FAMILYWISE_ERROR / len(sources))


def _merge_duplicates(programs: MetaPrograms, group_sizes: Array) -> tuple[MetaPrograms, Array]:
    """Average the programs that are one factor, weighted by the number of components behind each.

    The mean correlation between two gene sets, over the geometric mean of that within each, estimates the correlation
    of their activities free of noise. It is near 1 for two subsets of one large module, however few genes they share.
    """
    between = np.maximum(compute_signatures(programs.scores).T @ programs.scores, 0)
    relative = between / (between.diagonal() + 1e-12)
    labels = group_similar(np.sqrt(relative * relative.T), _MIN_DUPLICATE_CORRELATION)
    weights = (labels[:, None] == np.unique(labels)) * group_sizes[:, None]
    group_sizes = weights.sum(axis=0)
    weights = weights / group_sizes
    merged = MetaPrograms(programs.scores @ weights, programs.correlation @ weights, programs.z_scores @ weights)
    return merged, group_sizes
