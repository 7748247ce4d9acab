"""Flags for components that are likely artefacts."""

from typing import Any

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._data.gene_names import list_gene_identifiers
from cytostate._data.matrix import InputScale, find_matrix, read_matrix
from cytostate._data.normalization import LIBRARY_SIZE_COLUMNS
from cytostate._errors import ValueScaleError
from cytostate._messages import format_items, warn_user
from cytostate._methods.artefacts import (
    compute_sample_concentration,
    correlate_with_library_size,
    find_gene_categories,
    score_gene_category,
)
from cytostate._numerics.blocks import Array
from cytostate._numerics.matching import find_top_rows
from cytostate._numerics.moments import compute_row_sums
from cytostate._results.components import Components, read_components
from cytostate._results.serialization import serialize_params
from cytostate._results.store import Fields, Writer
from cytostate._validation import check_count


@public_function
def annotate(
    data: Data,
    key: str,
    *,
    sample_key: str | None = None,
    depth_key: str | None = None,
    n_genes: int = 30,
    max_depth_correlation: float = 0.6,
    max_sample_share: float = 0.8,
    gene_symbols: str | None = None,
    mod: str | None = None,
    layer: str | None = None,
    input_scale: InputScale = "auto",
    key_added: str | None = None,
    copy: bool = False,
    n_jobs: int | None = None,
) -> "Data | None":
    """Flag likely artefacts: components of library size, of one sample, or of a technical gene category.

    The categories are mitochondrial, ribosomal, dissociation stress and cell-cycle genes, by human or mouse symbol. One
    is flagged if it has five or more of the top genes, with a hypergeometric p below 1e-4. A flag calls for inspection,
    since cycling cells and large cells are also real.

    Parameters
    ----------
    sample_key
        The column of `.obs` that names the samples. Without it, components are not checked for coming from one.
    depth_key
        The column of `.obs` with each observation's total count. By default `total_counts`, `n_counts` or
        `nCount_RNA` if there is one, else the totals of the count matrix; without counts, the number of
        detected genes.
    n_genes
        The number of top genes of each component to test.
    max_depth_correlation
        Flag a component whose absolute correlation with log library size is above this.
    max_sample_share
        Flag a component if one sample holds more than this fraction of its weight above the 90th percentile, once
        samples are given equal size.

    Returns
    -------
    `None`, or the copy. It sets `.uns["<key>_annotate"]["table"]`, with a row per component: `depth_correlation`; the
    fraction of top genes that are `mitochondrial`, `ribosomal`, `stress` and `cell_cycle` (NaN if no gene name is
    recognized); `top_sample` and `sample_share`; the reasons as text in `flags`; and the boolean `flagged`.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 6)
    >>> cs.tl.annotate(cells, "titan")
    >>> len(cells.uns["titan_annotate"]["table"])
    6
    """
    params = serialize_params(locals())
    container = Container(data, mod)
    result = read_components(container, key)
    writer = Writer(container, key_added or f"{key}_annotate", "annotate", copy=copy, parents=key)
    library_sizes = _read_library_sizes(container, result.mask, depth_key, layer, input_scale, n_jobs)
    is_valid = library_sizes >= 0
    table = pd.DataFrame({"component": result.names})
    table["depth_correlation"] = correlate_with_library_size(result.weights[is_valid], library_sizes[is_valid])
    flags = {"depth": table["depth_correlation"].abs().to_numpy() > max_depth_correlation}
    if len(result.genes):
        categories = _score_gene_categories(container, result, check_count("n_genes", n_genes), gene_symbols)
        for category, (fractions, is_flagged) in categories.items():
            table[category], flags[category] = fractions, is_flagged
    if sample_key is not None:
        samples = container.get_groups(sample_key, result.mask)
        top_samples, table["sample_share"] = compute_sample_concentration(result.weights, samples.get_member_indices())
        table["top_sample"] = np.array(samples.labels, dtype=object)[top_samples]
        flags["one_sample"] = (table["sample_share"].to_numpy() > max_sample_share) & (len(samples) > 1)
    table["flags"] = [", ".join(name for name in flags if flags[name][i]) for i in range(len(table))]
    table["flagged"] = table["flags"] != ""
    return writer.write(Fields(uns={"table": table}), params)


def _score_gene_categories(
    container: Container, result: Components, n_genes: int, gene_symbols: str | None
) -> dict[str, tuple[Array, Array]]:
    """Return each category's fraction of the top genes of each component, and whether it is flagged."""

    def find_categories(identifiers: pd.DataFrame) -> dict[str, Array]:
        names = list_gene_identifiers(identifiers)
        return find_gene_categories(names["name"].to_numpy(), names["gene"].to_numpy(), len(identifiers))

    top_genes = find_top_rows(result.scores, n_genes)
    top_genes[np.take_along_axis(result.scores, top_genes, axis=0) <= 0] = -1  # a program may have fewer genes
    masks = find_categories(container.look_up_gene_identifiers(result.genes, gene_symbols))
    scores = {category: score_gene_category(mask, top_genes) for category, mask in masks.items()}
    if np.any([*masks.values()]) or np.any([*find_categories(container.get_gene_identifiers(gene_symbols)).values()]):
        return scores
    warn_user(
        "Gene categories were not checked, because no gene name is a mitochondrial, ribosomal, stress or cell-cycle "
        f"symbol: {format_items(result.genes, 3)}. Run cs.pp.annotate_genes, or pass a column of .var as gene_symbols."
    )
    return {category: (fractions * np.nan, is_flagged) for category, (fractions, is_flagged) in scores.items()}


def _read_library_sizes(
    container: Container,
    mask: Array,
    column: str | None,
    layer: str | None,
    input_scale: InputScale,
    n_jobs: int | None,
) -> Array:
    if column is None and layer is None:
        column = next(filter(container.has_column, LIBRARY_SIZE_COLUMNS), None)
    if column is not None:
        return container.get_numeric_column(column)[mask]
    options: dict[str, Any] = {"layer": layer, "input_scale": input_scale, "mask_obs": mask, "n_jobs": n_jobs}
    try:
        matrix = find_matrix(container, "counts", **options) or read_matrix(container, "nonnegative", **options)
    except ValueScaleError as error:
        raise ValueScaleError(f"{error} Or name a column of total counts with depth_key.") from None
    return matrix.rows.map_concat(compute_row_sums) if matrix.scale == "counts" else matrix.summary.n_positive
