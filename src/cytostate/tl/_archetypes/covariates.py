"""The covariates of `tl.aanet` (library size, batches and columns of `.obs`) and their design matrix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from cytostate._data.container import Container
from cytostate._data.matrix import Matrix, find_matrix
from cytostate._data.normalization import LIBRARY_SIZE_COLUMNS
from cytostate._errors import InputError
from cytostate._messages import format_items, warn_user
from cytostate._numerics.blocks import Array, Block
from cytostate._numerics.moments import compute_row_sums
from cytostate._numerics.sparse_matmul import multiply_transposed_block

LIBRARY_SIZE_COVARIATE = "depth"
_MIN_GENES = 30  # the sum of fewer genes reflects the cell state as much as the library size
_MAX_LEVELS = 2000


@dataclass(frozen=True)
class LibrarySizes:
    """Total counts per cell, and the genes that were summed. Totals from a column of `.obs` have no genes."""

    totals: Array
    genes: Array
    gene_fractions: Array
    counts: Matrix | None = None


def compute_library_sizes(counts: Matrix) -> LibrarySizes:
    """Sum `counts` by cell and by gene in one pass."""
    totals, gene_totals = [], np.zeros(len(counts.genes))
    for block_totals, block_gene_totals in counts.rows.map(_compute_margins):
        totals.append(block_totals)
        gene_totals += block_gene_totals
    return LibrarySizes(np.concatenate(totals), counts.genes, gene_totals / max(gene_totals.sum(), 1), counts)


def compute_query_library_sizes(counts: Matrix, columns: Array, gene_fractions: Array) -> Array:
    """Sum `counts` over the `columns` of a model's genes, imputing missing ones (-1) from their `gene_fractions`."""
    is_summed = np.zeros(len(counts.genes), dtype=np.float32)
    is_summed[columns[columns >= 0]] = 1
    return counts.rows.map_concat(_compute_weighted_sums, is_summed) / max(gene_fractions[columns >= 0].sum(), 1e-12)


def find_linear_matrix(container: Container, mask: Array, **read_options: Any) -> Matrix | None:
    """Return the counts or else the linear values of all genes, or `None` if the object has neither."""
    return find_matrix(container, "counts", mask_obs=mask, layout="csr", **read_options)


def find_count_matrix(container: Container, mask: Array, **read_options: Any) -> Matrix | None:
    """Return the raw counts of all genes, or `None` if the object has none."""
    matrix = find_linear_matrix(container, mask, **read_options)
    return matrix if matrix is not None and matrix.scale == "counts" else None


def find_library_sizes(container: Container, mask: Array, **read_options: Any) -> LibrarySizes | None:
    """Return library sizes from raw counts, else from a column of `.obs`, else `None`."""
    counts = find_count_matrix(container, mask, **read_options) if container.adata.n_vars >= _MIN_GENES else None
    if counts is not None and (library_sizes := compute_library_sizes(counts)).totals.any():
        return library_sizes
    totals = read_library_size_column(container, mask)
    return None if totals is None else LibrarySizes(totals, np.empty(0, dtype=object), np.empty(0))


def read_library_size_column(container: Container, mask: Array) -> Array | None:
    """Return the first of `LIBRARY_SIZE_COLUMNS` whose values are all positive, or `None`."""
    columns = (
        container.get_numeric_column(name)[mask] for name in LIBRARY_SIZE_COLUMNS if name in container.adata.obs.columns
    )
    return next((totals for totals in columns if np.isfinite(totals).all() and (totals > 0).all()), None)


def describe_covariates(
    container: Container,
    mask: Array,
    names: Sequence[str],
    batch_key: str | None,
    library_sizes: LibrarySizes | None = None,
) -> dict[str, Any]:
    """Return the stored description of each term of the design matrix, keyed by its index."""
    terms: list[dict[str, Any]] = []
    if (
        library_sizes is not None
        and library_sizes.totals.any()
        and len(library_sizes.genes) not in range(1, _MIN_GENES)
    ):
        terms.append(
            {
                "kind": LIBRARY_SIZE_COVARIATE,
                "name": LIBRARY_SIZE_COVARIATE,
                "genes": library_sizes.genes,
                "shares": library_sizes.gene_fractions,
            }
        )
        terms[-1] |= _summarize_values(np.log1p(library_sizes.totals[library_sizes.totals > 0]))
    for name in dict.fromkeys([*names, *([] if batch_key is None else [batch_key])]):
        if name != batch_key and pd.api.types.is_numeric_dtype(container.get_column(name)):
            terms.append(
                {"kind": "number", "name": name, **_summarize_values(_read_numeric_covariate(container, name, mask))}
            )
            continue
        groups = container.get_groups(name, mask)
        if len(groups) > min(_MAX_LEVELS, mask.sum() // 2):
            raise InputError(
                f".obs[{name!r}] has {len(groups):,} levels among {mask.sum():,} cells, too many to regress out. "
                f"Pass a column with at most {_MAX_LEVELS:,} levels and at least 2 cells per level."
            )
        kind = "batch" if name == batch_key else "labels"
        terms.append({"kind": kind, "name": name, "levels": groups.labels, "shares": groups.sizes / mask.sum()})
    return {str(index): term for index, term in enumerate(terms)}


def build_design(container: Container, mask: Array, terms: Mapping[str, Any], totals: Array | None) -> sparse.csr_array:
    """Build the (n_cells, n_covariates) design matrix. Values that new cells lack get the training mean."""
    parts = [sparse.csr_array((int(mask.sum()), 0))]
    for term in (terms[str(index)] for index in range(len(terms))):
        if term["kind"] == LIBRARY_SIZE_COVARIATE:
            parts.append(_build_library_size_columns(term, totals, int(mask.sum())))
        elif term["kind"] == "number":
            parts.append(
                sparse.csr_array(
                    _standardize_values(_read_numeric_covariate(container, term["name"], mask), term)[:, None]
                )
            )
        else:
            parts.append(_build_indicator_columns(container, mask, term))
    return sparse.hstack(parts, format="csr")


def compute_library_size_terms(term: Mapping[str, Any], totals: Array) -> Array:
    """Return the standardised log library size and its square, as (n_cells, 2)."""
    z_scores = (np.log1p(totals) - term["mean"]) / term["spread"]
    return np.column_stack([z_scores, z_scores**2])


def _summarize_values(values: Array) -> dict[str, float]:
    # An infinite standard deviation sets a column that varies only by rounding error to 0.
    std = values.std() if values.std() > 1e-6 * abs(values.mean()) else np.inf
    return {"mean": values.mean(), "spread": std, "least": values.min(), "most": values.max()}


def _standardize_values(values: Array, term: Mapping[str, Any]) -> Array:
    return (values.clip(term["least"], term["most"]) - term["mean"]) / term["spread"]


def _read_numeric_covariate(container: Container, name: str, mask: Array) -> Array:
    values = container.get_numeric_column(name)[mask]
    if n_missing := np.count_nonzero(~np.isfinite(values)):
        raise InputError(
            f"The covariate .obs[{name!r}] is missing for {n_missing:,} cells. "
            "Impute the values, or exclude these cells with mask_obs."
        )
    return values


def _build_library_size_columns(term: Mapping[str, Any], totals: Array | None, n_cells: int) -> sparse.csr_array:
    if totals is None:
        warn_user(
            "The model was fitted with covariates='depth', but `data` has no raw counts in .X or .layers['counts'] "
            "and no .obs['total_counts']. Using the mean library size of the training cells."
        )
        return sparse.csr_array(np.tile([0.0, 1.0], (n_cells, 1)))
    return sparse.csr_array(compute_library_size_terms(term, totals.clip(*np.expm1([term["least"], term["most"]]))))


def _build_indicator_columns(container: Container, mask: Array, term: Mapping[str, Any]) -> sparse.csr_array:
    name, levels = term["name"], pd.Index(np.asarray(term["levels"]).tolist(), dtype=object)
    codes, problem = np.full(mask.sum(), -1), f".obs has no column {name!r}"
    if container.has_column(name):
        groups = container.get_groups(name, mask)
        level_indices = levels.get_indexer(groups.labels)
        codes = level_indices[groups.codes]
        problem = f"The model has not seen {format_items(np.array(groups.labels)[level_indices < 0])} in .obs[{name!r}]"
    matched = np.flatnonzero(codes >= 0)
    design = sparse.csr_array((np.ones(len(matched)), (matched, codes[matched])), shape=(len(codes), len(levels)))
    if len(matched) == len(codes):
        return design
    warn_user(f"{problem}. Using the mean training effect for these cells. Refit to remove a new batch's effect.")
    return design + sparse.csr_array((codes < 0)[:, None] * 1.0) @ sparse.csr_array(term["shares"][None])


def _compute_margins(block: Block) -> tuple[Array, Array]:
    ones = np.ones((block.shape[0], 1), dtype=np.float32)
    return compute_row_sums(block), multiply_transposed_block(block, ones)[:, 0]


def _compute_weighted_sums(block: Block, weights: Array) -> Array:
    return block @ weights.astype(np.float64)
