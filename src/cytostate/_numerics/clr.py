"""The centred log-ratio (CLR) transform, in Seurat's non-negative form and in two signed forms."""

from typing import Literal, TypeAlias

import numpy as np

from .blocks import Array, Block, as_dense
from .moments import compute_row_sums, get_stored_values, round_near_integers, scale_block, with_values
from .row_blocks import RowBlocks, Step
from .sparse_matmul import multiply_transposed_block

Margin: TypeAlias = Literal["gene", "cell"]
Flavor: TypeAlias = Literal["seurat", "stoeckius", "standard"]


def compute_geometric_means(rows: RowBlocks, per: Margin, flavor: Flavor = "seurat") -> Array:
    """Return the float64 geometric mean per gene or cell: of ``x + 1``, or of `x` for the "standard" flavor."""
    if per == "cell":
        return np.exp(rows.map_concat(_sum_logs, per, flavor) / rows.shape[1])
    return np.exp(rows.map_sum(_sum_logs, per, flavor) / rows.shape[0])


def apply_means(rows: RowBlocks, step: Step, means: Array, per: Margin, *args: object) -> RowBlocks:
    """Lazily apply ``step(block, means, per, *args)``. Per-cell means are sliced to each block."""
    return rows.apply(step, per, *args, by_row=[means]) if per == "cell" else rows.apply(step, means, per, *args)


def compute_log_ratios(block: Block, means: Array, per: Margin, flavor: Flavor = "seurat") -> Block:
    """Return the CLR of a block. Only the "seurat" flavor maps 0 to 0 and keeps a sparse block sparse."""
    if flavor != "seurat":
        ratios = as_dense(_scale_margin(as_dense(block) + (flavor == "stoeckius"), 1 / means, per))
        return np.log(ratios, out=ratios)
    ratios = _scale_margin(block, 1 / means, per)
    np.log1p(get_stored_values(ratios), out=get_stored_values(ratios))
    return ratios


def invert_log_ratios(block: Block, means: Array, per: Margin) -> Block:
    """Invert the "seurat" flavor. Values within rounding error of an integer are rounded to it."""
    counts = get_stored_values(_scale_margin(with_values(block, np.expm1(get_stored_values(block))), means, per))
    return with_values(block, round_near_integers(counts))


def _sum_logs(block: Block, per: Margin, flavor: Flavor) -> Array:
    logs = np.log(as_dense(block)) if flavor == "standard" else with_values(block, np.log1p(get_stored_values(block)))
    return (
        compute_row_sums(logs) if per == "cell" else multiply_transposed_block(logs, np.ones((logs.shape[0], 1)))[:, 0]
    )


def _scale_margin(block: Block, factors: Array, per: Margin) -> Block:
    return scale_block(block, factors, None) if per == "cell" else scale_block(block, None, factors)
