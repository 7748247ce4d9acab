"""Conversion of an external table of loadings to a component result, and its projection."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._data.gene_names import match_genes
from cytostate._data.matrix import InputScale, Matrix, read_matrix
from cytostate._errors import InputError, InputTypeError
from cytostate._messages import format_items, warn_user
from cytostate._methods.regression import LinearModel, apply_linear_model, fit_linear_model
from cytostate._methods.topics.scores import compute_gene_scores
from cytostate._numerics.blocks import Array
from cytostate._numerics.row_blocks import take_columns
from cytostate._results.components import Components, WeightsKind, build_component_fields, list_component_fields
from cytostate._results.projection import Projection, Query
from cytostate._results.serialization import deserialize_dataclass, serialize_params, serialize_value
from cytostate._results.store import Fields, Writer, expand_to_all_obs
from cytostate._validation import MAX_COMPONENTS, check_count
from cytostate.tl._gene_sets import GeneSets, read_gene_sets

ERROR_KIND = "share of standardised expression left unexplained"


@public_function
def from_loadings(
    data: Data,
    loadings: GeneSets,
    *,
    min_overlap: float = 0.25,
    gene_symbols: str | None = None,
    mod: str | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    input_scale: InputScale = "auto",
    mask_obs: Mask = None,
    key_added: str = "from_loadings",
    copy: bool = False,
    n_jobs: int | None = None,
) -> "Data | None":
    """Score published gene programs or gene lists by least squares, and store them as a component result.

    `data` holds counts or other linear values. Non-negative loadings (cNMF spectra, topic-gene counts) give
    non-negative usages, by least squares on counts per 10,000 with each gene scaled to unit variance; whether the
    table is in units of expression or of standard deviations is decided by which fits better. Loadings with negative
    entries (z-scores, principal components) give signed weights, by least squares on standardised log expression.

    Parameters
    ----------
    loadings
        A numeric table of genes (the index) x programs, or ``{program: {gene: loading}}``; missing entries count as
        0. Or gene lists, whose genes get loading 1, in any form that :func:`~cytostate.tl.enrich` takes: a dict, a
        table with a column of genes per program, a GMT file or the name of a collection.
    min_overlap
        The fraction of the table's genes that `data` must have.

    Returns
    -------
    `None`, or the copy. It sets the fields of a component result for the genes that matched, and the fraction of each
    observation's expression that is left unexplained in `.obs["<key_added>_error"]`.

    Examples
    --------
    >>> import cytostate as cs, pandas as pd
    >>> cells = cs.datasets.pbmc()
    >>> table = pd.DataFrame({"B": {"CD79A": 1, "MS4A1": 0.8}, "NK": {"NKG7": 1, "GNLY": 0.9}})
    >>> cs.tl.from_loadings(cells, table, key_added="published")
    >>> cs.get.weights(cells, "published")["B"].groupby(cells.obs["cell_type"], observed=True).mean().idxmax()
    'CD19+ B'
    """
    params = serialize_params(locals())
    container = Container(data, mod)
    table = _read_loadings(loadings)
    writer = Writer(container, key_added, "from_loadings", copy=copy, output_fields=list_component_fields(key_added))
    matrix = read_matrix(
        container,
        "linear",
        layer=layer,
        use_raw=use_raw,
        input_scale=input_scale,
        mask_obs=mask_obs,
        gene_symbols=gene_symbols,
        layout="csr",
        n_jobs=n_jobs,
    )
    columns = match_genes(
        table.index.astype(str),
        matrix.identifiers,
        source="the table",
        min_fraction=min_overlap,
        obs_names=table.columns,
        transposed_hint="the genes must be in the index of loadings and in the columns of data",
    )
    check_count("The number of programs", table.shape[1], maximum=MAX_COMPONENTS)
    has_genes, signed = (table[columns >= 0] != 0).any().to_numpy(), bool((table < 0).any(axis=None))
    if not has_genes.any():
        raise InputError("All loadings of the genes that are in the data are 0. Check the table.")
    if not has_genes.all():
        warn_user(f"Skipped programs with no gene in the data: {format_items(table.columns[~has_genes])}.")
    values, names = table.to_numpy()[columns >= 0][:, has_genes], [str(name) for name in table.columns[has_genes]]
    scores = values if signed or len(names) == 1 else compute_gene_scores(values)
    fields = build_linear_fields(
        container, key_added, matrix, columns[columns >= 0], names, values, scores, signed=signed
    )
    return writer.write(fields, params)


def build_linear_fields(
    container: Container,
    key: str,
    matrix: Matrix,
    columns: Array,
    names: Sequence[str],
    loadings: Array,
    scores: Array,
    *,
    signed: bool,
) -> Fields:
    """Build a component result with fixed `loadings`, whose rows are the `columns` of `matrix`."""
    model = fit_linear_model(matrix.rows, columns, loadings, signed=signed)
    weights, error = apply_linear_model(model, matrix.rows, columns)
    genes, stored = container.get_gene_names(use_raw=matrix.use_raw)[matrix.var_mask], serialize_value(model)
    if not matrix.var_mask.all():
        stored["count_genes"] = genes  # the genes that were summed to the library size
    kind: WeightsKind = "zscore" if signed else "usage"
    result = Components(names, kind, weights, matrix.obs_mask, genes[columns], loadings, scores, stored)
    fields = build_component_fields(
        container, key, result, None if matrix.use_raw else np.flatnonzero(matrix.var_mask)[columns]
    )
    fields.obs[f"{key}_error"] = expand_to_all_obs(error, matrix.obs_mask)
    fields.uns |= {"input": matrix.origin, "error_kind": ERROR_KIND}
    return fields


def _read_loadings(loadings: GeneSets) -> pd.DataFrame:
    """Convert any accepted form to a finite float64 table of genes x programs."""
    if isinstance(loadings, Mapping) and all(map(_is_weighted, loadings.values())):
        loadings = pd.DataFrame(loadings)
    elif isinstance(loadings, pd.DataFrame) and {"source", "target", "weight"} <= set(loadings.columns):
        loadings = loadings.pivot_table("weight", "target", "source", observed=True, sort=False)
    if not isinstance(loadings, pd.DataFrame) or not _has_numbers(loadings):
        gene_lists = read_gene_sets(loadings, "loadings")
        loadings = pd.DataFrame({name: dict.fromkeys(genes, 1.0) for name, genes in gene_lists.items()})
    if loadings.empty:
        raise InputError("loadings has no genes. Pass a table of genes x programs, or a dict of gene lists.")
    if text := [name for name, column in loadings.items() if not pd.api.types.is_numeric_dtype(column)]:
        raise InputTypeError(
            f"The columns {format_items(text)} are not numbers. Gene names go in the index: use .set_index()."
        )
    if not loadings.columns.astype(str).is_unique:
        raise InputError("loadings has duplicate column names. Give each program a unique name.")
    values = loadings.to_numpy(dtype=np.float64, na_value=0.0)
    if not np.isfinite(values).all():
        raise InputError("loadings contains infinite values. Replace them.")
    return pd.DataFrame(values, loadings.index, loadings.columns)


def _is_weighted(genes: object) -> bool:
    return isinstance(genes, Mapping) or (isinstance(genes, pd.Series) and pd.api.types.is_float_dtype(genes))


def _has_numbers(table: pd.DataFrame) -> bool:
    return any(pd.api.types.is_numeric_dtype(column) and column.notna().any() for _, column in table.items())


def project_loadings(query: Query, result: Components) -> Projection:
    """Fit the weights of new observations by least squares, with the stored gene scales."""
    matrix, columns = query.read("linear", result.genes, layout="csr")
    rows = matrix.rows
    if "count_genes" in result.model:
        summed = np.union1d(query.find_genes(result.model["count_genes"], matrix), columns)
        summed = summed[summed >= 0]
        rows, columns = take_columns(rows, summed), np.where(columns >= 0, np.searchsorted(summed, columns), -1)
    weights, error = apply_linear_model(deserialize_dataclass(LinearModel, result.model), rows, columns)
    return Projection(weights, error, ERROR_KIND)
