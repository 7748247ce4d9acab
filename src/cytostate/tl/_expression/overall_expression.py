"""Gene signature scores per cell or sample."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from cytostate._api import public_function
from cytostate._data.container import Container, Data, Mask
from cytostate._data.gene_names import MATCHING_HINT, find_gene_pairs
from cytostate._data.matrix import InputScale
from cytostate._errors import InputError, InputTypeError
from cytostate._messages import format_items, warn_user
from cytostate._methods.expression.scores import score_signatures
from cytostate._numerics.moments import compute_column_moments
from cytostate._numerics.signatures import build_set_mean_weights
from cytostate._results.keys import get_weights_key
from cytostate._results.serialization import deserialize_param, serialize_params
from cytostate._results.store import Fields, Writer, expand_to_all_obs
from cytostate._validation import as_names, check_count, check_memory
from cytostate.tl._gene_sets import read_gene_sets

from .log_expression import read_log_expression

_DIRECTIONS = ("up", "down")
_GENES_PER_BIN = 10


@public_function
def overall_expression(
    data: Data,
    signatures: Mapping[str, Iterable[str] | Mapping[str, Iterable[str]]] | pd.DataFrame | str | Path,
    *,
    dataset_key: str | None = None,
    n_bins: int = 50,
    bulk: bool = False,
    gene_symbols: str | None = None,
    mod: str | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    input_scale: InputScale = "auto",
    mask_obs: Mask = None,
    mask_var: Mask = None,
    key_added: str = "overall_expression",
    copy: bool = False,
    n_jobs: int | None = None,
) -> "Data | None":
    """Score gene signatures against control genes of the same expression level.

    This is the Overall Expression of Jerby-Arnon et al. (2018, Cell 175:984), with the exact mean over all sets of
    control genes in place of 1,000 random ones. Counts and TPM are turned into log2(TPM/10 + 1); log values are used
    unchanged. The matrix may be in memory, backed or a Dask array. Keep all genes in it, since they are the controls.

    Parameters
    ----------
    signatures
        A dict from each name to its genes or, for a two-sided signature, to ``{"up": genes, "down": genes}``. Or a
        table: a column of genes for each signature, as from :func:`cytostate.get.top_genes`; or columns `source` and
        `target`, with negative values of `weight` for down genes. Or a GMT file, or the name of a collection in
        :func:`~cytostate.datasets.load_gene_sets`.
    dataset_key
        A column of `.obs`. Genes are binned, and scores centred, in each of its datasets.
    n_bins
        The number of bins of expression; fewer, if a bin would have under 10 genes.
    bulk
        Bin genes by their mean log value and allow negative values, as suits bulk samples.
    mask_var
        The genes from which signatures and controls are taken.

    Returns
    -------
    `None`, or a changed copy if `copy`. These fields are written:

    `.obsm["X_overall_expression"]`
        Observations x signatures, with mean 0 in each dataset. Other tools find a score by its signature's name.
    `.obs["overall_expression_fit_id"]`
        A hash of the signatures, by which scores of other signatures are noticed after objects are joined.
    `.uns["overall_expression"]`
        The `names` of the columns, and a `table` of each `signature` with its `n_genes` and `n_found`.

    Examples
    --------
    >>> import cytostate as cs
    >>> adata = cs.datasets.pbmc()
    >>> cs.tl.overall_expression(adata, {"B cell": ["CD79A", "CD79B", "MS4A1"]})
    >>> adata.obs["cell_type"].iloc[adata.obsm["X_overall_expression"].argmax()]
    'CD19+ B'
    """
    params = serialize_params(locals())
    gene_lists = _read_signatures(deserialize_param(signatures))
    params |= serialize_params({"signatures": gene_lists})
    container = Container(data, mod)
    writer = Writer(
        container, key_added, "overall_expression", copy=copy, output_fields=[f"obsm/{get_weights_key(key_added)}"]
    )
    check_count("n_bins", n_bins)
    mask = container.get_obs_mask(mask_obs)
    datasets = container.get_groups(dataset_key, mask)
    check_memory(
        4 * len(mask) * len(gene_lists), f"A table of {len(gene_lists):,} scores", "Score fewer signatures at a time."
    )
    expression = read_log_expression(
        container,
        layer=layer,
        use_raw=use_raw,
        input_scale=input_scale,
        mask_obs=mask,
        mask_var=mask_var,
        gene_symbols=gene_symbols,
        n_jobs=n_jobs,
        signed=bulk,
    )
    if (n_genes := len(expression.genes)) < _GENES_PER_BIN:
        raise InputError(f"There are only {n_genes} genes, too few to draw controls from. Pass all genes.")
    weights, table = _match_signatures(gene_lists, expression.identifiers)
    levels = compute_column_moments(
        expression.rows if bulk else expression.linear_rows, datasets.codes, len(datasets)
    ).mean
    scores = score_signatures(expression.rows, datasets.codes, weights, levels, min(n_bins, n_genes // _GENES_PER_BIN))
    names = table.loc[table["n_found"] > 0, "signature"].tolist()
    entry = {"names": names, "table": table, "input": expression.matrix.origin}
    fields = Fields(uns=entry, obsm={get_weights_key(key_added): expand_to_all_obs(scores, mask)})
    # Scores are centred on the scored cells, so runs are comparable only if their gene means are equal.
    fields.set_fit_id(key_added, len(mask), {"signatures": params["signatures"], "levels": levels})
    return writer.write(fields, params)


def _read_signatures(signatures: Any) -> dict[str, dict[str, list[str]]]:
    """Convert every accepted format to ``{name: {"up": genes, "down": genes}}``."""
    if isinstance(signatures, str | Path):
        signatures = read_gene_sets(signatures, "signatures")
    if isinstance(signatures, pd.DataFrame) and {"source", "target"} <= set(signatures.columns):
        signed = signatures.assign(down=signatures.get("weight", 1) < 0)
        signatures = {
            name: {"up": rows["target"][~rows["down"]], "down": rows["target"][rows["down"]]}
            for name, rows in signed.groupby("source", observed=True, sort=False)
        }
    if not isinstance(signatures, Mapping | pd.DataFrame) or len(signatures) == 0:
        raise InputTypeError(
            "signatures must give a name to each list of genes, as in {'cytotoxic': ['GZMB', 'PRF1']}."
        )
    gene_lists = {}
    for name, genes in signatures.items():
        parts = genes if isinstance(genes, Mapping) else {"up": genes}
        if unknown := [direction for direction in parts if direction not in _DIRECTIONS]:
            raise InputError(
                f"The signature {name!r} has the keys {format_items(unknown)}. Use 'up' and 'down', or a list."
            )
        gene_lists[str(name)] = {
            direction: [str(g) for g in as_names(parts.get(direction)) if pd.notna(g)] for direction in _DIRECTIONS
        }
    return gene_lists


def _match_signatures(
    gene_lists: dict[str, dict[str, list[str]]], identifiers: pd.DataFrame
) -> tuple[sparse.csr_array, pd.DataFrame]:
    """Return (n_genes, n_signatures) weights of the signatures with a matched gene, and a table of match counts."""
    lists = [
        list(dict.fromkeys(signature[direction])) for signature in gene_lists.values() for direction in _DIRECTIONS
    ]
    codes, requested = pd.factorize(np.array([gene for names in lists for gene in names], dtype=object))
    pairs, genes = find_gene_pairs(requested, identifiers), identifiers["name"]
    if (is_repeated := genes.duplicated(keep=False).to_numpy()[pairs["available"]]).any():
        repeated = pd.unique(requested[pairs["query"][is_repeated]])
        warn_user(f"Skipped genes whose names are repeated: {format_items(repeated)}. Make them unique.")
    queries, columns = pairs[~is_repeated][["query", "available"]].to_numpy().T
    sizes = np.array([len(names) for names in lists])
    # A gene may have several matches, such as the mouse paralogs of a human gene.
    masks = (np.isin(queries, part) for part in np.split(codes, np.cumsum(sizes)[:-1]))
    matches = [np.unique(columns[mask]) for mask in masks]
    n_genes, n_matched = sizes.reshape(-1, 2), np.minimum([len(part) for part in matches], sizes).reshape(-1, 2)
    table = pd.DataFrame(
        {"signature": list(gene_lists), "n_genes": n_genes.sum(axis=1), "n_found": n_matched.sum(axis=1)}
    )
    has_matches = n_matched.any(axis=1)
    if not has_matches.any():
        raise InputError(
            f"No gene of the signatures ({format_items(requested, 4)}) is in the data ({format_items(genes, 4)}). "
            + MATCHING_HINT
        )
    if not has_matches.all():
        warn_user(f"Skipped signatures with no gene in the data: {format_items(table['signature'][~has_matches])}.")
    if (is_partial := has_matches & (2 * n_matched < n_genes).any(axis=1)).any():
        warn_user(
            "Fewer than half of the up or down genes are in the data for "
            f"{format_items(table['signature'][is_partial])}."
        )
    weights = build_set_mean_weights(matches[0::2], len(genes)) - build_set_mean_weights(matches[1::2], len(genes))
    return weights[:, np.flatnonzero(has_matches)], table
