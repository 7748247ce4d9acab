"""The presence test: in which datasets a program's top genes are expressed and correlate.

The top genes of a noise program also correlate in the cells that it was fitted to, so the test uses held-out cells.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from cytostate._numerics.blocks import Array
from cytostate._numerics.moments import compute_column_moments
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._numerics.sparse_matmul import multiply_block

from .design import PARTIAL, SHARED, Design

MIN_CELLS = 30
_TOP_GENES = 30
_FAMILYWISE_ERROR = 0.01
_MIN_RELATIVE_STRENGTH = 0.25
# A noise program gets a small correlation from library size, and from the few genes of real programs that it includes.
_MIN_UNIQUE_CORRELATION, _DOMINANCE_RATIO = 0.03, 2


@dataclass(frozen=True)
class Presence:
    """The outcome of the presence test. Arrays are datasets x programs unless stated."""

    correlation: Array
    level: Array  # relative to the highest dataset
    present: Array
    decided: Array  # False where neither presence nor absence is significant
    confirmed: Array  # (programs,): whether the program is significant in some dataset, or in all pooled
    constitutive: Array  # (programs,): whether it is confirmed by its level alone
    n_cells: Array  # the held-out cells behind each estimate; 0 for a dataset that is too small to test
    min_correlation: Array  # (programs,): the correlation that presence requires
    n_top_genes: int

    def classify_pooled(self, datasets: Array, program: int) -> tuple[bool, bool]:
        """Return whether `program` is present, and whether it is absent, in the masked `datasets` taken together."""
        n_cells = self.n_cells[datasets, program]
        if not n_cells.any():
            return False, False
        correlation = np.average(self.correlation[datasets, program], weights=n_cells)
        total, minimum = n_cells.sum(), self.min_correlation[program]
        critical = _compute_critical_correlation(total, self.n_top_genes, _FAMILYWISE_ERROR)
        lower_quantile = _compute_critical_correlation(total, self.n_top_genes, 1 - _FAMILYWISE_ERROR, minimum)
        absent = correlation < lower_quantile or correlation < critical <= minimum
        return bool(correlation >= max(critical, minimum)), bool(absent)


def compute_specificity(programs: Array, mean: Array) -> Array:
    """Remove the projection on the mean cell from each program."""
    return programs - np.outer(mean, mean @ programs / (mean @ mean))


def measure_programs(
    scaled: sparse.csr_array, cells_by_dataset: list[Array], programs: Array, mean: Array, units: Array
) -> Array:
    """Return 3 x datasets x programs: the top genes' mean correlation, its unique part, and their level.

    The level is the root mean square of the genes' sum, after `units` (datasets x genes) has put the datasets on one
    scale. Unlike the mean, it decreases slowly as the cells that express a program become rare.
    """
    n_top = _count_top_genes(len(programs))
    # The mean cell's top genes represent all genes whose fractions fall together when strong programs rise.
    scores = np.column_stack([compute_specificity(programs, mean), mean])
    is_top = _mark_top_genes(scores)
    measures = np.zeros((3, len(cells_by_dataset), scores.shape[1]))
    for dataset, cells in enumerate(cells_by_dataset):
        if len(cells) > 2:
            block = scaled[cells]
            inverse_std = _compute_inverse_std(block)
            weights = np.stack([inverse_std, units[dataset]], axis=1)
            weights = (weights.astype(np.float32)[:, :, None] * is_top[:, None]).reshape(len(is_top), -1)
            z_sums, level_sums = np.hsplit(multiply_block(block, weights), 2)
            measures[:2, dataset] = _sum_correlations(z_sums, (inverse_std > 0).astype(np.float32) @ is_top)
            measures[2, dataset] = np.sqrt(np.mean(level_sums**2, axis=0))
    measures[:2] /= n_top * (n_top - 1)
    return measures[..., :-1]


def classify_presence(measures: Array, n_cells: Array, n_genes: int) -> Presence:
    """Test the output of `measure_programs`, given the held-out `n_cells` (datasets x programs).

    A program is present where its correlation is significant and, like its level, at least a quarter of the maximum.
    It is absent where the level, or the upper confidence bound of the correlation, is below that. Tests are
    Bonferroni-corrected for the number of datasets, and the confirmation also for the number of programs.
    """
    correlation, unique, level = measures
    n_top, error = _count_top_genes(n_genes), _FAMILYWISE_ERROR / len(n_cells)
    n_cells = np.where(n_cells >= MIN_CELLS / 2, n_cells, 0)
    level = level / np.where(n_cells > 0, level, 0).max(axis=0, initial=np.finfo(np.float32).tiny)
    silent = (n_cells > 0) & (level < _MIN_RELATIVE_STRENGTH)
    expressed = (n_cells > 0) & ~silent

    # The last row pools the datasets, for a program that each is too small to show.
    weights = n_cells * expressed
    all_cells = np.vstack([weights, weights.sum(axis=0)])
    all_correlation, all_unique = (
        np.vstack([values, (weights * values).sum(axis=0) / np.maximum(all_cells[-1], 1)])
        for values in (correlation, unique)
    )
    significant = all_correlation > _compute_critical_correlation(all_cells, n_top, error)
    # The maximum over many small datasets overestimates; remove the error that is expected of a maximum.
    bias = _compute_critical_correlation(np.maximum(all_cells, 1), n_top, 1 / len(all_cells))
    unbiased = (all_correlation - bias) / (1 + (n_top - 1) * bias)
    min_correlation = _MIN_RELATIVE_STRENGTH * np.where(significant, unbiased, 0).max(axis=0, initial=0)
    correlated = significant & (all_correlation >= min_correlation)
    critical = _compute_critical_correlation(all_cells, n_top, error / max(n_cells.shape[1], 1))
    varying = (correlated & (all_unique >= np.maximum(critical, _MIN_UNIQUE_CORRELATION))).any(axis=0)

    # Genes that are expressed in every cell of some datasets, and not in the others, need not correlate within any.
    constitutive = ~varying & silent.any(axis=0)
    present = np.where(constitutive, expressed, correlated[:-1])
    lower_quantile = _compute_critical_correlation(n_cells, n_top, 1 - error, min_correlation)
    decided = present | silent | (expressed & (correlation < lower_quantile))
    confirmed = varying | constitutive
    return Presence(correlation, level, present, decided, confirmed, constitutive, n_cells, min_correlation, n_top)


def assign_scope(presence: Presence, program: int, origin: int, design: Design) -> int:
    """Return SHARED, the context whose datasets are exactly those with `program`, or PARTIAL.

    The undecided datasets inside and outside a scope are tested as two pools. If several scopes remain, `origin`, the
    context in whose factors the program was found, takes precedence.
    """
    present, decided = presence.present[:, program], presence.decided[:, program]
    scopes = np.append(origin, np.arange(SHARED, design.membership.shape[1]))
    masks = design.get_active_mask(scopes)
    for index in np.flatnonzero((masks == present[:, None])[decided].all(axis=0)):
        present_inside, absent_inside = presence.classify_pooled(masks[:, index] & ~decided, program)
        present_outside, _ = presence.classify_pooled(~masks[:, index] & ~decided, program)
        is_supported = present_inside or present.sum() >= (2 if scopes[index] == SHARED else 1)
        if is_supported and not absent_inside and not present_outside:
            return int(scopes[index])
    return PARTIAL


def find_nonredundant(
    scaled: sparse.csr_array,
    cells_by_dataset: list[Array],
    programs: Array,
    mean: Array,
    presence: Presence,
    threads: ThreadExecutor,
) -> Array:
    """Return the mask of programs whose top genes still correlate after regressing out all stronger programs.

    The factors of a small context fit noisy mixtures of real programs, which pass the presence test in every dataset.
    """
    is_top, n_top = _mark_top_genes(compute_specificity(programs, mean)), presence.n_top_genes

    def sum_z_scores(cells: Array) -> tuple[Array, Array]:
        block = scaled[cells]
        inverse_std = _compute_inverse_std(block)
        z_sums = multiply_block(block, (inverse_std[:, None] * is_top).astype(np.float32))
        return z_sums - z_sums.mean(axis=0), (inverse_std > 0) @ is_top

    parts, n_varying = zip(*threads.map(sum_z_scores, cells_by_dataset), strict=True)
    z_sums, datasets = np.vstack(parts), np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    in_scope = presence.present | (~presence.decided & (presence.n_cells > 0))
    strength = np.where(presence.present, presence.correlation, 0).sum(axis=0) / presence.present.sum(axis=0).clip(1)
    selected = np.zeros(programs.shape[1], dtype=bool)
    for program in np.argsort(-strength, kind="stable"):
        cells = in_scope[datasets, program]
        df = cells.sum() - in_scope[:, program].sum() - selected.sum()
        if presence.constitutive[program] or not selected.any() or df < MIN_CELLS / 2:
            selected[program] = True
            continue
        stronger, target = z_sums[np.ix_(cells, selected)], z_sums[cells, program]
        residual = target - stronger @ np.linalg.lstsq(stronger, target)[0]
        null_variance = np.array(n_varying)[datasets[cells], program].mean()
        selected[program] = residual @ residual / df - null_variance >= _MIN_UNIQUE_CORRELATION * n_top * (n_top - 1)
    return selected


def _mark_top_genes(scores: Array) -> Array:
    n_top, is_top = _count_top_genes(len(scores)), np.zeros(scores.shape, dtype=np.float32)
    np.put_along_axis(is_top, np.argpartition(-scores, n_top - 1, axis=0)[:n_top], 1, axis=0)
    return is_top


def _compute_inverse_std(block: sparse.csr_array) -> Array:
    variance = compute_column_moments(RowBlocks.from_matrix(block)).variance
    return 1 / np.sqrt(np.where(variance > 1e-10, variance, np.inf))


def _count_top_genes(n_genes: int) -> int:
    return int(np.clip(n_genes // 4, 2, _TOP_GENES))


def _compute_critical_correlation(n_cells: Array, n_top: int, tail: float, true_value: Array | float = 0.0) -> Array:
    """Return the mean correlation of `n_top` genes that is exceeded with probability `tail`; inf without cells.

    The variance of the genes' summed z-scores, ``n_top * (1 + (n_top - 1) * r)``, is taken as scaled chi-squared.
    """
    from scipy.special import chdtri

    df = np.maximum(n_cells, 1)
    variance = (1 + (n_top - 1) * true_value) * chdtri(df, tail) / df
    return np.where(n_cells > 0, (variance - 1) / (n_top - 1), np.inf)


def _sum_correlations(z_sums: Array, n_genes: Array) -> tuple[Array, Array]:
    """Return each program's sum of gene-gene correlations, and the part that no dominant program explains."""
    centered = z_sums - z_sums.mean(axis=0)
    covariance = centered.T @ centered / (len(centered) - 1)
    variance = covariance.diagonal()
    summed = variance - n_genes  # the variance of a sum of z-scores is their number plus their correlations
    explained = np.maximum(covariance, 0) ** 2 / np.where(variance > 0, variance, np.inf)
    return summed, summed - (explained * (summed > _DOMINANCE_RATIO * np.abs(summed)[:, None])).max(axis=1)
