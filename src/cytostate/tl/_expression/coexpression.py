"""Co-expression with a target gene."""

import numpy as np
import pandas as pd
from scipy import sparse

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._data.gene_names import MATCHING_HINT, find_gene_pairs
from cytostate._data.matrix import InputScale
from cytostate._errors import InputError
from cytostate._messages import format_items, warn_user
from cytostate._methods.expression.partial_spearman import (
    MIN_CELLS,
    compute_correlation_pvalues,
    compute_partial_correlations,
    compute_rank_directions,
)
from cytostate._numerics.blocks import Array
from cytostate._numerics.moments import compute_column_moments
from cytostate._numerics.statistics import compute_fdr
from cytostate._results.serialization import serialize_params
from cytostate._results.store import Fields, Writer
from cytostate._validation import check_memory, make_key_error

from .log_expression import read_log_expression

_MAX_CORRELATION = 1 - 1e-15


@public_function
def coexpression(
    data: Data,
    gene: str,
    *,
    dataset_key: str | None = None,
    max_fdr: float = 1e-3,
    max_dataset_fdr: float = 0.05,
    gene_symbols: str | None = None,
    mod: str | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    input_scale: InputScale = "auto",
    mask_obs: Mask = None,
    mask_var: Mask = None,
    key_added: str = "coexpression",
    copy: bool = False,
    n_jobs: int | None = None,
) -> "Data | None":
    """Find the genes that are co-expressed with one gene in every dataset.

    The measure is the partial Spearman correlation given the number of genes detected in each cell, by which Tooley
    et al. (2024) defined their CXCL16 program. Counts and TPM are normalised by library size; log values are used
    unchanged. Ranking needs 8 bytes of memory per non-zero value, for any backend.

    Parameters
    ----------
    gene
        The gene with which all others are correlated.
    dataset_key
        A column of `.obs`. Correlations are taken in each of its datasets, and combined by Fisher's method.
    max_fdr, max_dataset_fdr
        A co-expressed gene has a combined false discovery rate below the first, and in every dataset a positive
        correlation with a rate below the second.

    Returns
    -------
    `None`, or a changed copy if `copy`. `.uns["coexpression"]` holds:

    `table`
        A row per other `gene`, by decreasing `rho`, the mean over datasets on Fisher's z scale, weighted by size;
        the two-sided combined `pvalue`, its `fdr`, and whether the gene is `coexpressed`.
    `by_dataset`
        A row per `dataset` and `gene`, with `rho`, `pvalue` and `fdr`. A gene that is constant there has 0, 1 and 1.

    Examples
    --------
    >>> import cytostate as cs
    >>> adata = cs.datasets.pbmc()
    >>> cs.tl.coexpression(adata, "CD79A")
    >>> "MS4A1" in set(adata.uns["coexpression"]["table"].query("coexpressed")["gene"])
    True
    """
    params = serialize_params(locals())
    container = Container(data, mod)
    writer = Writer(container, key_added, "coexpression", copy=copy)
    column = _find_target(gene, container.get_gene_identifiers(gene_symbols, use_raw=use_raw))
    mask = container.get_obs_mask(mask_obs)
    datasets = container.get_groups(dataset_key, mask)
    expression = read_log_expression(
        container,
        layer=layer,
        use_raw=use_raw,
        input_scale=input_scale,
        mask_obs=mask,
        mask_var=mask_var,
        gene_symbols=gene_symbols,
        n_jobs=n_jobs,
    )
    is_other_gene = (np.arange(len(expression.genes)) if expression.columns is None else expression.columns) != column
    if not is_other_gene.any():
        raise InputError(f"There is no gene besides {gene!r} to correlate with it. Pass more genes.")
    target, members = expression.with_all_genes().rows.map_concat(_take_column, column), datasets.get_member_indices()
    directions = compute_rank_directions(target, expression.count_detected_genes(), members)
    is_usable, names = np.array([directions[cells, 1].any() for cells in members]), np.array(datasets.labels)
    requirement = (
        f"{gene!r} must vary among {MIN_CELLS} cells or more, beyond what the number of detected genes explains"
    )
    if not is_usable.any():
        raise InputError(f"{requirement}. Choose a gene that is expressed in these cells.")
    if not is_usable.all():
        warn_user(f"Skipped the datasets {format_items(names[~is_usable])}: {requirement}.")

    n_detected = compute_column_moments(expression.rows, datasets.codes, len(datasets)).n_nonzero
    check_memory(8 * n_detected.sum(), "Ranking the genes", "Pass fewer with mask_var, or fewer cells with mask_obs.")
    rho = compute_partial_correlations(
        expression.rows, datasets.codes, n_detected, directions, expression.matrix.threads
    )
    rho = np.clip(rho[np.ix_(is_usable, is_other_gene)], -_MAX_CORRELATION, _MAX_CORRELATION)
    table, by_dataset = _build_tables(
        rho, datasets.sizes[is_usable] - 3, expression.genes[is_other_gene], names[is_usable]
    )
    is_significant = ((by_dataset["fdr"] < max_dataset_fdr) & (by_dataset["rho"] > 0)).to_numpy().reshape(rho.shape)
    table["coexpressed"] = (table["fdr"] < max_fdr) & is_significant.all(axis=0)
    table = table.sort_values("rho", ascending=False, kind="stable", ignore_index=True)
    return writer.write(
        Fields(uns={"table": table, "by_dataset": by_dataset, "input": expression.matrix.origin}), params
    )


def _find_target(gene: str, identifiers: pd.DataFrame) -> int:
    matches = find_gene_pairs([gene], identifiers)["available"]
    if len(matches) > 1:
        raise InputError(f"{len(matches)} genes are named {gene!r}. Call .var_names_make_unique() first.")
    if matches.empty:
        raise make_key_error(gene, "the genes", identifiers["name"], MATCHING_HINT)
    return int(matches.item())


def _take_column(block: sparse.csr_array, column: int) -> Array:
    return block[:, column : column + 1].toarray()[:, 0]


def _build_tables(rho: Array, df: Array, genes: Array, datasets: Array) -> tuple[pd.DataFrame, pd.DataFrame]:
    dataset_pvalues, combined = compute_correlation_pvalues(rho, df)
    mean = np.tanh(np.average(np.arctanh(rho), axis=0, weights=df))
    codes, names = pd.factorize(genes)
    by_dataset = {
        "dataset": pd.Categorical(datasets).repeat(len(genes)),
        "gene": pd.Categorical.from_codes(np.tile(codes, len(datasets)), names),
        "rho": rho.ravel(),
        "pvalue": dataset_pvalues.ravel(),
        "fdr": np.concatenate([compute_fdr(row) for row in dataset_pvalues]),
    }
    table = {
        "gene": pd.Categorical.from_codes(codes, names),
        "rho": mean,
        "pvalue": combined,
        "fdr": compute_fdr(combined),
    }
    return pd.DataFrame(table), pd.DataFrame(by_dataset)
