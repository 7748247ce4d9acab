"""Standard gene identifiers in `.var`."""

from typing import Literal

import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._data.gene_names import ALIAS_COLUMN, ANNOTATED_SUFFIX
from cytostate._domain.gene_annotation import annotate_identifiers
from cytostate._errors import InputError
from cytostate._messages import format_items, warn_user
from cytostate._results.serialization import serialize_params
from cytostate._results.store import Fields, Writer, is_result
from cytostate._validation import check_choice

_KEY = "annotate_genes"
_COLUMNS = ("symbol", "ensembl_id", "human_ortholog", ALIAS_COLUMN)


@public_function
def annotate_genes(
    data: Data,
    *,
    species: Literal["human", "mouse"] | None = None,
    gene_symbols: str | None = None,
    mod: str | None = None,
    copy: bool = False,
) -> "Data | None":
    """Add approved gene symbols, Ensembl ids and human orthologs to `.var`, which all gene matching then uses.

    The genes may be named by Ensembl ids, approved symbols or, for human genes, previous symbols and aliases. An
    alias of several genes is not resolved. `.var_names` do not change. The first call downloads 7 MB of HGNC and
    Ensembl tables; see :doc:`/gene_sets`.

    Parameters
    ----------
    species
        By default, the species whose table lists more of the genes. In a combined Cell Ranger reference, it is
        inferred for each genome prefix.

    Returns
    -------
    `None`, or the copy. It sets these categorical columns of `.var`, with NaN where a gene has no unique value. If
    one of these names is already in use, that column is kept and the new one gets the suffix `_annotated`.

    `symbol`
        The approved symbol in the gene's species.
    `ensembl_id`
        The Ensembl gene id, without version.
    `human_ortholog`
        The approved symbol of the human ortholog; for a human gene, its own.
    `symbol_aliases`
        The unambiguous previous symbols and aliases of `human_ortholog`, joined by `|`.

    `.uns["annotate_genes"]` has the `species` found and the number of genes with a symbol, `n_annotated`.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.pp.annotate_genes(cells)  # doctest: +SKIP
    >>> cells.var.loc["IGJ", "symbol"]  # doctest: +SKIP
    'JCHAIN'
    """
    params = serialize_params(locals())
    check_choice("species", species, ("human", "mouse", None))
    container = Container(data, mod)
    writer = Writer(container, _KEY, _KEY, copy=copy)
    previous = container.adata.uns.get(_KEY)
    written = [path.removeprefix("var/") for path in previous["fields"]] if is_result(previous) else []
    identifiers = container.get_gene_identifiers(gene_symbols).drop(columns=written, errors="ignore")
    table = annotate_identifiers(identifiers, species)
    n_annotated = int(table["symbol"].count())
    if n_annotated == 0:
        raise InputError(
            f"No gene name has an approved symbol with species={species!r}: {format_items(identifiers.iloc[:, 0], 4)}. "
            "Pass the column of .var that holds symbols or Ensembl ids as gene_symbols."
        )
    existing = [name for name in _COLUMNS if name in container.adata.var.columns and name not in written]
    if existing:
        warn_user(f".var already has {format_items(existing)}; the new values get the suffix {ANNOTATED_SUFFIX!r}.")
    columns = {
        name + ANNOTATED_SUFFIX * (name in existing): pd.Categorical(
            table[name], pd.Index(table[name].dropna().unique(), dtype=str)
        )
        for name in _COLUMNS
    }
    entry = {"species": sorted(set(table["species"].dropna())), "n_annotated": n_annotated}
    return writer.write(Fields(uns=entry, var=columns), params)
