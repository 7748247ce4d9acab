"""Differential expression between all pairs of groups, from sufficient statistics that are summed in one pass."""

from dataclasses import dataclass

import numpy as np

from cytostate._numerics.blocks import Array
from cytostate._numerics.jit import jit_kernel
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._numerics.statistics import compute_one_sided_pvalues

from .mixed_model import SufficientStatistics, fit_reml

MIN_CELLS = 3
_ENTRIES_PER_CHUNK = 2**15  # samples x genes, so that the model's arrays stay in cache


@dataclass(frozen=True)
class GroupSums:
    """Sums over the cells of one group in one dataset. The last three fields have shape (n_genes,)."""

    samples: Array
    sizes: Array  # for each sample
    log_size: Array  # for each sample, the sum
    log_size_squares: float
    totals: Array  # samples x genes
    squares: Array
    log_size_products: Array
    n_detected: Array


@dataclass(frozen=True)
class DatasetTest:
    """The test of two groups in one dataset. Row 0 of `pvalues` (2, n_genes) is for first > second."""

    estimate: Array
    pvalues: Array
    n_samples: int
    between_samples: bool


@dataclass(frozen=True)
class CombinedTest:
    """The test of two groups over all datasets. P-values have one row per direction, as in `DatasetTest`."""

    estimate: Array
    pvalues: Array
    max_pvalue: Array  # the largest p-value of any dataset
    tests: list[tuple[int, int, bool]]  # dataset, number of samples, and whether it is between samples


class IntersectionUnionTest:
    """The intersection-union test of one group: per gene, the comparison with the largest p-value so far."""

    def __init__(self, n_genes: int) -> None:
        self.pvalue, self.max_pvalue, self.effect = np.zeros(n_genes), np.zeros(n_genes), np.full(n_genes, np.inf)
        self.other_group = np.zeros(n_genes, dtype=np.int64)

    def add_comparison(self, other_group: int, pair: CombinedTest, side: int) -> None:
        """Update with a comparison in which this group was the first (``side=0``) or the second (``side=1``)."""
        pvalue, effect = pair.pvalues[side], -pair.estimate if side else pair.estimate
        is_larger = (pvalue > self.pvalue) | ((pvalue == self.pvalue) & (effect < self.effect))
        self.pvalue[is_larger], self.effect[is_larger], self.other_group[is_larger] = (
            pvalue[is_larger],
            effect[is_larger],
            other_group,
        )
        self.max_pvalue = np.maximum(self.max_pvalue, pair.max_pvalue[side])


def sum_groups(rows: RowBlocks, groups: Array, samples: Array, log_size: Array) -> list[GroupSums]:
    """Sum CSR blocks by group and sample. The arrays have shape (n_cells,); each group lies within one dataset."""
    n_samples, n_groups = samples.max() + 1, groups.max() + 1
    labels, strata = np.unique(groups * n_samples + samples, return_inverse=True)
    totals, gene_sums = np.zeros((len(labels), rows.shape[1])), np.zeros((n_groups, rows.shape[1], 3))
    # Accumulate in place, because per-block sums would be larger than the block.
    for cells, block in zip(rows.slices, rows.iter_blocks(), strict=True):
        parts = block.data, block.indices.view(np.uint32), block.indptr
        _accumulate_group_sums(*parts, strata[cells], groups[cells], log_size[cells], totals, gene_sums)
    sizes, log_sizes, log_size_squares = (
        np.bincount(strata),
        np.bincount(strata, log_size),
        np.bincount(groups, log_size**2),
    )
    bounds = np.searchsorted(labels // n_samples, np.arange(n_groups + 1))
    return [
        GroupSums(
            labels[group_strata] % n_samples,
            sizes[group_strata],
            log_sizes[group_strata],
            log_size_squares[i],
            totals[group_strata],
            *gene_sums[i].T,
        )
        for i, group_strata in enumerate(map(slice, bounds[:-1], bounds[1:]))
    ]


def compute_sufficient_statistics(first: GroupSums, second: GroupSums) -> SufficientStatistics:
    """Combine the sums of two groups into the sufficient statistics of the mixed model."""
    samples = np.union1d(first.samples, second.samples)
    sizes, x, y = np.zeros(len(samples)), np.zeros((len(samples), 3)), np.zeros((len(samples), len(first.squares)))
    for group, indicator in ((first, 1), (second, 0)):
        sample_indices = np.searchsorted(samples, group.samples)
        sizes[sample_indices] += group.sizes
        x[sample_indices] += np.column_stack([group.sizes, indicator * group.sizes, group.log_size])
        y[sample_indices] += group.totals
    n_first, log_size_first = first.sizes.sum(), first.log_size.sum()
    all_xx = np.array([[n_first, log_size_first], [log_size_first, first.log_size_squares + second.log_size_squares]])
    all_xy = np.stack([first.totals.sum(axis=0), first.log_size_products + second.log_size_products])
    all_yy = first.squares + second.squares
    means = x / sizes[:, None]
    xx, xy = np.zeros((3, 3)), np.zeros((3, y.shape[1]))
    xx[1:, 1:], xy[1:] = all_xx - means[:, 1:].T @ x[:, 1:], all_xy - means[:, 1:].T @ y
    y_means = y / sizes[:, None]
    yy = np.maximum(all_yy - np.einsum("sg,sg->g", y, y_means), 0)
    n_fixed = 3
    if _is_library_size_constant(first, second):
        means[:, 2], xx[2], xx[:, 2], xy[2], xx[2, 2], n_fixed = 0, 0, 0, 0, 1, 2
    return SufficientStatistics(sizes, means, xx, n_fixed, y_means, xy, yy, 1e-12 * all_yy + 1e-100)


def compare_groups(first: GroupSums, second: GroupSums) -> DatasetTest | None:
    """Test every gene in one dataset, or return `None` if there are too few cells or samples."""
    groups = first, second
    if min(group.sizes.sum() for group in groups) < MIN_CELLS:
        return None
    data = compute_sufficient_statistics(first, second)
    # Library size costs a degree of freedom if it varies only between samples.
    if data.between_samples and len(data.sizes) < 3 + (data.xx[2, 2] < 1e-9):
        return None
    # The normal approximation fails for a gene that is detected in one or two cells.
    is_detected = np.stack([group.n_detected >= MIN_CELLS for group in groups])
    estimate, pvalues = np.zeros(len(data.yy)), np.ones((2, len(data.yy)))
    varies = data.yy + data.sizes @ (data.y - data.y[0]) ** 2 > data.floor
    genes = np.flatnonzero(is_detected.any(axis=0) & varies)
    step = max(_ENTRIES_PER_CHUNK // max(len(data.sizes), 8), 256)
    for chunk in (genes[start : start + step] for start in range(0, len(genes), step)):
        contrast = fit_reml(data.select_genes(chunk)).compute_calibrated_test()
        estimate[chunk] = contrast.estimate
        pvalues[:, chunk] = compute_one_sided_pvalues(contrast.estimate / contrast.error, contrast.df)
    return DatasetTest(estimate, np.where(is_detected, pvalues, 1), len(data.sizes), data.between_samples)


def compare_in_datasets(first: dict[int, GroupSums], second: dict[int, GroupSums]) -> CombinedTest | None:
    """Test two groups in each dataset that has both, and combine by Fisher's method; `None` if none is testable."""
    from scipy.stats import combine_pvalues

    attempts = {dataset: compare_groups(first[dataset], second[dataset]) for dataset in first if dataset in second}
    valid_tests = {dataset: comparison for dataset, comparison in attempts.items() if comparison is not None}
    if not valid_tests:
        return None
    pvalues = np.stack([comparison.pvalues for comparison in valid_tests.values()])
    estimate = np.mean([comparison.estimate for comparison in valid_tests.values()], axis=0)
    tests = [(dataset, comparison.n_samples, comparison.between_samples) for dataset, comparison in valid_tests.items()]
    return CombinedTest(estimate, combine_pvalues(pvalues, axis=0).pvalue, pvalues.max(axis=0), tests)


def _is_library_size_constant(first: GroupSums, second: GroupSums) -> bool:
    """Return whether library size is constant within both groups, and so collinear with intercept and group."""
    within = sum(group.log_size_squares - group.log_size.sum() ** 2 / group.sizes.sum() for group in (first, second))
    return bool(within <= 1e-9 * (first.sizes.sum() + second.sizes.sum()))


@jit_kernel
def _accumulate_group_sums(
    data: Array,
    indices: Array,
    indptr: Array,
    strata: Array,
    groups: Array,
    log_size: Array,
    totals: Array,
    gene_sums: Array,
) -> None:
    for row in range(len(strata)):
        stratum_totals, group_sums = totals[strata[row]], gene_sums[groups[row]]
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            gene, value = indices[entry], np.float64(data[entry])
            stratum_totals[gene] += value
            group_sums[gene, 0] += value * value
            group_sums[gene, 1] += value * log_size[row]
            group_sums[gene, 2] += 1
