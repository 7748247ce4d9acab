"""Gene sets in the forms that users have them."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from cytostate._errors import InputError, InputTypeError
from cytostate._messages import format_items
from cytostate._validation import as_names
from cytostate.datasets._gene_sets import GENE_SET_COLLECTIONS, load_gene_sets

GeneSets: TypeAlias = Mapping[str, Iterable[str]] | pd.DataFrame | str | Path


def read_gene_sets(gene_sets: GeneSets, argument: str) -> dict[str, list[str]]:
    """Convert a dict, table, GMT path or collection name to lists of distinct genes; errors name `argument`."""
    if isinstance(gene_sets, str | Path):
        gene_sets = _load_file_or_collection(gene_sets, argument)
    if isinstance(gene_sets, pd.DataFrame):
        gene_sets = _split_table(gene_sets, argument)
    if not isinstance(gene_sets, Mapping) or not gene_sets:
        raise InputTypeError(
            f"{argument} must be a non-empty dict {{name: genes}}, a table, a GMT file or the name of a collection."
        )
    lists = {}
    for name, genes in gene_sets.items():
        if isinstance(genes, Mapping) or not isinstance(genes, Iterable):
            raise InputTypeError(f"{argument}[{name!r}] must be a list of genes; got {type(genes).__name__}.")
        lists[str(name)] = [*dict.fromkeys(str(gene) for gene in as_names(genes) if pd.notna(gene) and gene != "")]
    return lists


def _load_file_or_collection(source: str | Path, argument: str) -> dict[str, list[str]]:
    from cytostate.io import read_gmt

    if isinstance(source, Path) or os.path.isfile(source) or Path(source).suffix:
        return read_gmt(source)
    if source.lower() not in GENE_SET_COLLECTIONS:
        raise InputError(
            f"{argument}={source!r} is neither a file nor one of {format_items(GENE_SET_COLLECTIONS, limit=20)}."
        )
    return load_gene_sets(source.lower())


def _split_table(table: pd.DataFrame, argument: str) -> dict[str, pd.Series]:
    if {"source", "target"} <= set(table.columns):
        return dict(iter(table.groupby("source", observed=True, sort=False)["target"]))
    # Repeated values in a column indicate a long table with other column names, or a table of scores.
    values = {name: column[column.notna() & (column != "")] for name, column in table.items()}
    is_list = [
        2 * column.nunique() > len(column) and not (pd.api.types.is_float_dtype(column) and (column % 1).any())
        for column in values.values()
        if len(column)
    ]
    if not all(is_list) or not table.columns.is_unique:
        raise InputError(
            f"A table of {argument} needs a uniquely named column of genes for each set, or the columns 'source' "
            f"(the set) and 'target' (the gene); this one has {format_items(table.columns)}."
        )
    return values
