"""Reading of counts as the tokens of a topic model."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cytostate._data.container import Container, Mask
from cytostate._data.matrix import InputScale, Matrix, read_matrix, to_linear
from cytostate._domain.peaks import are_peaks
from cytostate._errors import InputError
from cytostate._messages import format_items, logger, warn_user
from cytostate._methods.topics.tokenize import (
    NORMALIZED_LIBRARY_SIZE,
    Tokenizer,
    Transform,
    select_genes,
    tokenize_counts,
)
from cytostate._numerics.blocks import Array
from cytostate._numerics.clr import Margin, apply_means, invert_log_ratios
from cytostate._numerics.moments import compute_row_sums, scale_block
from cytostate._numerics.row_blocks import RowBlocks
from cytostate._results.keys import get_means_key
from cytostate._results.store import list_result_keys, read_result


@dataclass(frozen=True)
class Corpus:
    """The tokens of the selected genes, as lazy CSR blocks, and their preprocessing."""

    tokens: RowBlocks
    matrix: Matrix
    columns: Array  # of `matrix`
    tokenizer: Tokenizer


def get_default_transform(container: Container, *, layer: str | None, use_raw: bool, mask_var: Mask) -> Transform:
    """Return "binary" for peaks, whose counts are too low for gene selection and CLR, and "clr" otherwise."""
    names = container.get_gene_names(use_raw=use_raw)[container.get_var_mask(mask_var, use_raw=use_raw)]
    if layer in list_result_keys(container.adata, "clr") or not are_peaks(names):
        return "clr"
    logger.info("The features are peaks; using transform='binary'.")
    return "binary"


def read_corpus(
    container: Container,
    transform: Transform,
    per: Margin,
    n_top_genes: int | None,
    batches: Array | None,
    *,
    layer: str | None,
    use_raw: bool,
    input_scale: InputScale,
    mask_obs: Mask,
    mask_var: Mask,
    n_jobs: int | None,
) -> Corpus:
    """Select genes and tokenize them. A layer from `pp.clr` is inverted to counts, and its means are reused."""
    from_clr = layer is not None and layer in list_result_keys(container.adata, "clr")
    if from_clr:
        per = _get_clr_margin(container, str(layer), transform)
    matrix = read_matrix(
        container,
        "nonnegative" if from_clr or transform == "binary" else "counts",
        layer=layer,
        use_raw=use_raw,
        input_scale=input_scale,
        mask_obs=mask_obs,
        mask_var=mask_var,
        layout="csr",
        n_jobs=n_jobs,
    )
    if from_clr:
        name = get_means_key(str(layer))
        stored = (
            container.get_var_column(name)[matrix.var_mask]
            if per == "gene"
            else container.get_column(name)[matrix.obs_mask]
        )
        means = stored.to_numpy(dtype=np.float64)
        matrix = replace(matrix, rows=apply_means(matrix.rows, invert_log_ratios, means, per))
    library_size, is_normalized = None, matrix.scale == "normalized" and transform == "clr" and not from_clr
    if transform == "clr" and not from_clr:
        totals = _compute_library_sizes(container, matrix, input_scale)
        library_size = NORMALIZED_LIBRARY_SIZE if is_normalized else float(totals.mean())
        if is_normalized:
            factors = NORMALIZED_LIBRARY_SIZE / np.where(totals > 0, totals, 1)
            matrix = replace(matrix, rows=matrix.rows.apply(scale_block, by_row=[factors]))
    columns, gene_means = select_genes(matrix.rows, transform, n_top_genes, batches)
    tokenizer = Tokenizer(
        transform, per, means[columns] if from_clr and per == "gene" else gene_means, library_size, is_normalized
    )
    tokens = tokenize_counts(matrix.rows, columns, tokenizer, means if from_clr and per == "cell" else None)
    return Corpus(tokens, matrix, columns, tokenizer)


def expand_factors(factors: Array, var_indices: Array, n_vars: int) -> Array:
    """Expand (n_batches, n_genes) `factors` to (n_vars, n_batches), with 1 for other genes. Index -1 is skipped."""
    expanded = np.ones((n_vars, len(factors)), dtype=np.float32)
    expanded[var_indices[var_indices >= 0]] = factors.T[var_indices >= 0]
    return expanded


def warn_of_empty_cells(container: Container, mask: Array, totals: Array) -> None:
    """Warn if any cell has no tokens."""
    if n_empty := np.count_nonzero(totals == 0):
        names = format_items(container.adata.obs_names[mask][totals == 0], 4)
        warn_user(
            f"{n_empty:,} of the {len(totals):,} cells have no counts in the modelled genes: {names}. They keep their "
            "rows, with scores of 0 and uniform topic proportions. Exclude them with mask_obs."
        )


def _compute_library_sizes(container: Container, matrix: Matrix, input_scale: InputScale) -> Array:
    """Return the row sums over all genes, including those outside `mask_var` unless they hold NaN."""
    if not matrix.var_mask.all():
        options: dict[str, Any] = {"layer": matrix.layer, "use_raw": matrix.use_raw, "n_jobs": matrix.threads.n_jobs}
        full = to_linear(
            read_matrix(container, "anything", mask_obs=matrix.obs_mask, input_scale=input_scale, **options)
        )
        matrix = full if full.finite and full.is_linear else matrix
    return matrix.rows.map_concat(compute_row_sums)


def _get_clr_margin(container: Container, layer: str, transform: Transform) -> Margin:
    params = read_result(container, layer)["params"]
    if params["flavor"] != "seurat":
        raise InputError(
            f".layers[{layer!r}] holds the signed {params['flavor']!r} form of CLR, which cannot be counted as "
            "tokens. Omit layer: tl.titan applies CLR to the counts."
        )
    if transform != "clr":
        raise InputError(f".layers[{layer!r}] holds CLR values, but transform={transform!r}. Omit layer or transform.")
    return params["per"]
