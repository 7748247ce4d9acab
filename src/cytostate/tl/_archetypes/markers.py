"""`tl.archetype_markers`: differential expression between the cells most committed to each archetype."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, special

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._data.matrix import InputScale, read_matrix
from cytostate._errors import InputError
from cytostate._messages import format_items, warn_user
from cytostate._methods.archetypes.markers import compute_rank_sum_scores, select_marker_groups
from cytostate._numerics.blocks import Array
from cytostate._numerics.moments import normalize_total, with_values
from cytostate._numerics.parallel import ThreadExecutor
from cytostate._numerics.statistics import compute_fdr
from cytostate._results.components import COMMITMENT_THRESHOLD, read_components
from cytostate._results.serialization import serialize_params
from cytostate._results.store import UNCOMMITTED, Fields, Writer, expand_labels
from cytostate._validation import check_count

from .cell_mask import get_fitted_cell_mask
from .covariates import find_linear_matrix

_MIN_CELLS = 3
_GENES_PER_TASK = 512


@public_function
def archetype_markers(
    data: Data,
    key: str = "aanet",
    *,
    sample_key: str | None = None,
    n_cells: int = 125,
    mod: str | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    input_scale: InputScale = "auto",
    mask_var: Mask = None,
    gene_symbols: str | None = None,
    key_added: str | None = None,
    copy: bool = False,
    n_jobs: int | None = None,
) -> "Data | None":
    """Find marker genes of each archetype by differential expression, as in Venkat et al. (2025).

    From each sample it takes the cells most committed to each archetype, and the least committed cells. Each
    archetype's cells are compared with all the other selected cells by the Wilcoxon rank-sum test of
    `scanpy.tl.rank_genes_groups`, with the correction for ties. The groups are derived from the same genes, so the
    p-values rank genes but overstate the evidence.

    Counts (in `.X` or `.layers["counts"]`), linear values and logs of a known base are converted to log1p of counts per
    10,000. Other values are used unchanged, and should not be smoothed.

    Parameters
    ----------
    key
        The name of a result of `tl.aanet`.
    n_cells
        The maximum number of cells per sample and group. Only committed cells represent an archetype.
    gene_symbols
        The column of `.var` whose names are reported, in place of `.var_names`.
    key_added
        The name under which to store the result. By default, `"<key>_archetype_markers"`.

    Returns
    -------
    `None`, or the copy. It sets `.uns["<key>_archetype_markers"]`:

    `table`
        A row for each archetype and gene, best first: `component`, `gene`, `score` (a z-score),
        `log2_fold_change` (NaN for other values), `fraction` and `fraction_rest` (of cells with a value above 0),
        the two-sided `pvalue`, and the `fdr` within the archetype.
    `cells`
        The selected cells: `cell`, and its `component` or `"uncommitted"`.

    Examples
    --------
    >>> import cytostate as cs
    >>> adata = cs.datasets.pbmc()
    >>> cs.tl.aanet(adata, 4, model="linear")
    >>> cs.tl.archetype_markers(adata)
    >>> table = adata.uns["aanet_archetype_markers"]["table"]
    >>> table.groupby("component", observed=True).head(5).shape
    (20, 8)
    """
    params = serialize_params(locals())
    n_cells = check_count("n_cells", n_cells, minimum=_MIN_CELLS)
    container, threads = Container(data, mod), ThreadExecutor(n_jobs)
    result = read_components(container, key, "aanet")
    key_added = f"{key}_archetype_markers" if key_added is None else key_added
    writer = Writer(container, key_added, "archetype_markers", copy=copy, parents=key)
    is_fitted = get_fitted_cell_mask(container, key, result)
    samples = container.get_groups(sample_key, is_fitted).get_member_indices()
    groups = select_marker_groups(result.weights[is_fitted[result.mask]], samples, n_cells, COMMITMENT_THRESHOLD)
    is_selected = is_fitted.copy()
    is_selected[is_fitted] = groups >= 0
    groups = groups[groups >= 0]
    tested = _find_testable_archetypes(groups, result.names)

    read_options = {
        "layer": layer,
        "use_raw": use_raw,
        "input_scale": input_scale,
        "gene_symbols": gene_symbols,
        "n_jobs": n_jobs,
    }
    values, genes, is_log1p, origin = _read_values(container, is_selected, mask_var, read_options)
    membership = (groups[:, None] == tested).astype(np.float64)
    parts = [
        (values[:, start : start + _GENES_PER_TASK], membership) for start in range(0, len(genes), _GENES_PER_TASK)
    ]
    scores = np.concatenate(list(threads.run(compute_rank_sum_scores, parts)))
    table = _build_table(values, is_log1p, membership, scores, genes, [result.names[j] for j in tested])
    labels = expand_labels(groups, [*result.names, UNCOMMITTED], np.ones(len(groups), dtype=bool))
    cells = pd.DataFrame({"cell": container.adata.obs_names[is_selected].to_numpy(dtype=object), "component": labels})
    return writer.write(Fields(uns={"table": table, "cells": cells, "input": origin}), params)


def _find_testable_archetypes(groups: Array, names: Sequence[str]) -> Array:
    sizes = np.bincount(groups, minlength=len(names))[: len(names)]
    is_testable = np.minimum(sizes, len(groups) - sizes) >= _MIN_CELLS
    if not is_testable.any():
        raise InputError(
            f"No archetype has {_MIN_CELLS} committed cells and as many others to compare them with. "
            "Reduce n_archetypes, or pass more cells."
        )
    if not is_testable.all():
        skipped = format_items(np.array(names)[~is_testable])
        warn_user(f"Not tested, with fewer than {_MIN_CELLS} committed cells: {skipped}. Reduce n_archetypes.")
    return np.flatnonzero(is_testable)


def _read_values(
    container: Container, cells: Array, mask_var: Mask, read_options: dict[str, Any]
) -> tuple[sparse.csc_array, Array, bool, str]:
    """Return the (n_cells, n_genes) values to rank, their genes, whether they are log1p values, and their origin."""
    counts = find_linear_matrix(container, cells, **read_options)
    if counts is None:
        matrix = read_matrix(container, "finite", mask_obs=cells, mask_var=mask_var, layout="csr", **read_options)
        return sparse.csc_array(matrix.rows.collect()), matrix.genes, False, matrix.origin
    genes = container.get_var_mask(mask_var, use_raw=read_options["use_raw"])
    values = sparse.csc_array(counts.rows.map_concat(normalize_total, 1e4, "log1p"))
    return values[:, genes], counts.genes[genes], True, counts.origin


def _build_table(
    values: sparse.csc_array, is_log1p: bool, membership: Array, scores: Array, genes: Array, names: list[str]
) -> pd.DataFrame:
    sides = [side / side.sum(axis=0) for side in (membership, 1 - membership)]
    means = [values.T @ side for side in sides]
    fractions = [with_values(values.T, (values.data > 0).astype(np.float32)) @ side for side in sides]
    change = np.full(scores.shape, np.nan)
    if is_log1p:
        change = np.log2((np.expm1(means[0]) + 1e-9) / (np.expm1(means[1]) + 1e-9))
    pvalues = 2 * special.ndtr(-np.abs(scores))
    columns = {"score": scores, "log2_fold_change": change, "fraction": fractions[0], "fraction_rest": fractions[1]}
    columns |= {"pvalue": pvalues, "fdr": np.column_stack([compute_fdr(column) for column in pvalues.T])}
    order = np.argsort(-scores, axis=0, kind="stable")
    return pd.DataFrame(
        {
            "component": pd.Categorical.from_codes(np.repeat(np.arange(len(names)), len(genes)), names),
            "gene": genes[order].ravel("F"),
            **{name: np.take_along_axis(column, order, axis=0).ravel("F") for name, column in columns.items()},
        }
    )
