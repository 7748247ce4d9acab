"""Lookup of approved symbols, Ensembl ids and human orthologs in the HGNC and Ensembl BioMart tables."""

from functools import cache
from pathlib import Path
from typing import Literal, TypeAlias

import pandas as pd

from cytostate._data.gene_names import ALIAS_COLUMN, ALIAS_SEPARATOR, GENOME_PREFIX, list_gene_identifiers
from cytostate._errors import InputError
from cytostate._messages import format_items

from .resources import fetch_resource, read_r_data

Species: TypeAlias = Literal["human", "mouse"]

_BIOMART_FILES: dict[Species, str] = {"human": "human_to_mouse.csv", "mouse": "mouse_to_human.csv"}
_BIOMART_COLUMNS = {"Gene stable ID": "ensembl_id", "Gene name": "symbol", "Human gene name": "human_ortholog"}


def annotate_identifiers(identifiers: pd.DataFrame, species: Species | None) -> pd.DataFrame:
    """Return `species`, `symbol`, `ensembl_id`, `human_ortholog` and aliases for each row of an identifier table.

    A value is NaN where the tables have none, or more than one.
    """
    names = list_gene_identifiers(identifiers)
    gene_species = pd.Series(species, identifiers.index) if species else _infer_species(identifiers, names)
    tables = [
        _annotate_species(names[names["gene"].isin(genes)], name)
        for name, genes in gene_species.groupby(gene_species).groups.items()
    ]
    table = pd.concat(tables).reindex(identifiers.index).assign(species=gene_species)
    table[ALIAS_COLUMN] = table["human_ortholog"].map(_read_hgnc(fetch_resource("hgnc.table.rda"))[1])
    return table


def _infer_species(identifiers: pd.DataFrame, names: pd.DataFrame) -> pd.Series:
    """Return each gene's species: the one whose table lists more of the genes with the same genome prefix."""
    genomes = identifiers.iloc[:, 0].str.extract(GENOME_PREFIX)["genome"].fillna("")
    is_listed = pd.DataFrame(
        {
            species: names["name"].isin(_read_biomart(fetch_resource(file))[["ensembl_id", "symbol"]].stack().dropna())
            for species, file in _BIOMART_FILES.items()
        }
    )
    if not is_listed.any(axis=None):
        raise InputError(
            f"No gene name is a human or mouse symbol or Ensembl id: {format_items(identifiers.iloc[:, 0], 4)}. "
            "Pass the column of .var that holds them as gene_symbols."
        )
    return genomes.map(is_listed.groupby(names["gene"].map(genomes)).sum().idxmax(axis=1))


def _annotate_species(names: pd.DataFrame, species: Species) -> pd.DataFrame:
    biomart = _read_biomart(fetch_resource(_BIOMART_FILES[species]))
    approved = _read_hgnc(fetch_resource("hgnc.table.rda"))[0]

    def approve_symbols(symbols: pd.Series) -> pd.Series:
        return symbols.str.upper().map(approved).fillna(symbols)

    def look_up_genes(values: pd.Series) -> pd.Series:
        return values.groupby(names["gene"]).first()

    if species == "human":
        biomart = biomart.assign(symbol=approve_symbols(biomart["symbol"]))
    symbols = _build_unique_map(biomart["symbol"].str.upper(), biomart["symbol"])
    if species == "human":
        symbols = approved.combine_first(symbols)
    # An Ensembl id is stable, so it takes precedence over a symbol, which may have been reassigned.
    ensembl_id = look_up_genes(names["name"].where(names["name"].isin(biomart["ensembl_id"])))
    symbol = ensembl_id.map(_build_unique_map(biomart["ensembl_id"], biomart["symbol"])).astype(object)
    symbol = symbol.where(symbol.notna(), look_up_genes(names["name"].str.upper().map(symbols)))
    ids_by_symbol = _build_unique_map(biomart["symbol"], biomart["ensembl_id"])
    ensembl_id = ensembl_id.where(ensembl_id.notna(), symbol.map(ids_by_symbol))
    if species == "human":
        ortholog = symbol
    else:
        ortholog = symbol.map(_build_unique_map(biomart["symbol"], approve_symbols(biomart["human_ortholog"])))
    return pd.DataFrame({"symbol": symbol, "ensembl_id": ensembl_id, "human_ortholog": ortholog}, dtype=object)


def _build_unique_map(keys: pd.Series, values: pd.Series) -> pd.Series:
    """Return `values` indexed by `keys`, omitting the keys that have several distinct values."""
    pairs = pd.DataFrame({"key": keys, "value": values}, dtype=object).dropna().drop_duplicates()
    return pairs.drop_duplicates("key", keep=False).set_index("key")["value"]


@cache
def _read_biomart(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, usecols=lambda column: column in _BIOMART_COLUMNS).rename(columns=_BIOMART_COLUMNS)


@cache
def _read_hgnc(path: Path) -> tuple[pd.Series, pd.Series]:
    """Return the approved symbol of each unambiguous upper-case name, and the aliases of each approved symbol.

    An approved symbol always denotes its own gene, even if it is also an alias of another.
    """
    table = read_r_data(path)["hgnc.table"].astype(object)
    names, symbols = table["Symbol"].str.upper(), table["Approved.Symbol"]
    approved = _build_unique_map(symbols.str.upper(), symbols)
    aliases = _build_unique_map(names[~names.isin(approved.index)], symbols)
    joined = (aliases.index.to_series() + ALIAS_SEPARATOR).groupby(aliases).sum().str[:-1]
    return pd.concat([approved, aliases]), joined
