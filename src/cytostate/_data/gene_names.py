"""The gene matcher: matches gene identifiers between a query and a dataset.

Either side is a sequence of names or an identifier table: a DataFrame with a row per gene, whose first column holds
the primary names and whose other columns hold alternative identifiers in descending priority.
"""

import re
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np
import pandas as pd

from cytostate._errors import InputError
from cytostate._messages import format_items, logger, warn_user
from cytostate._numerics.blocks import Array

GeneIdentifiers: TypeAlias = "Iterable[str] | pd.DataFrame"

ALIAS_COLUMN, ALIAS_SEPARATOR = "symbol_aliases", "|"
ANNOTATED_SUFFIX = "_annotated"  # `pp.annotate_genes` appends it to a column name that is already in use
# As written by CELLxGENE, scanpy's 10x readers, GTF readers, `pp.annotate_genes`, Bioconductor, BioMart and Monocle.
_SYMBOL_COLUMNS = (
    *("feature_name", "gene_symbols", "gene_symbol", "gene_name", "symbol", "Symbol", "SYMBOL"),
    *("hgnc_symbol", "external_gene_name", "gene_short_name"),
)
_ENSEMBL_COLUMNS = ("gene_ids", "gene_id", "feature_id", "ensembl_id")
IDENTIFIER_COLUMNS = tuple(
    column + suffix
    for column in (*_SYMBOL_COLUMNS, *_ENSEMBL_COLUMNS, "human_ortholog", ALIAS_COLUMN)
    for suffix in ("", ANNOTATED_SUFFIX)
)
MATCHING_HINT = (
    "Use the same kind of names on both sides: gene_symbols= names a column of .var to match on, and "
    "cs.pp.annotate_genes adds symbols, Ensembl ids and human orthologs."
)

# Cell Ranger prefixes the features of a combined reference, as in "GRCh38_TP53" and "mm10___Trp53". Seurat
# replaces these underscores by dashes.
GENOME_PREFIX = re.compile(r"^(?P<genome>(?:GRC[hm]|hg|mm)\d+(?:[\w.-]*?(?=_)|-20\d\d-A)?)(?:_+|-+)(?=[^_-])")
_ENSEMBL_ID = re.compile(r"ENS[A-Z]*\d{6,}")
# An Ensembl version; the id that CELLxGENE appends to a repeated symbol; the ".0" of an Entrez id stored as a float.
_SUFFIX = re.compile(r"^(ENS[A-Z]*\d{6,})\.\d+$|^(.+)_ENS[A-Z]*\d{6,}$|^(\d+)\.0$")


def build_identifier_table(names: Array, columns: dict[str, pd.Series]) -> pd.DataFrame:
    """Build an identifier table from primary `names` and the `IDENTIFIER_COLUMNS` of `.var`."""
    table = {"name": names}
    for name, column in columns.items():
        values = pd.Series(column.to_numpy(dtype=object))
        # Row numbers or codes in these columns would match between unrelated genes.
        pattern = _ENSEMBL_ID if name.removesuffix(ANNOTATED_SUFFIX) in _ENSEMBL_COLUMNS else re.compile("[A-Za-z]")
        is_valid = [isinstance(value, str) and value not in ("nan", "NA") and pattern.search(value) for value in values]
        table[name] = values.where(np.array(is_valid, dtype=bool)).to_numpy()
    return pd.DataFrame(table, dtype=object)


def format_gene_names(column: pd.Series) -> Array:
    """Convert a column of identifiers to strings. Entrez ids are floats if some are missing, and lose their ".0"."""
    names = column.astype(str)
    return (names.str.removesuffix(".0") if pd.api.types.is_float_dtype(column) else names).to_numpy(dtype=object)


def is_ensembl_id(names: Iterable[object]) -> Array:
    """Return the mask of the names that are Ensembl ids."""
    return np.array(["ENS" in str(name) and bool(_ENSEMBL_ID.match(trim_gene_name(name))) for name in names], bool)


def get_display_names(identifiers: pd.DataFrame) -> Array:
    """Return the primary names, with a symbol in place of each Ensembl id that has one."""
    names = identifiers.iloc[:, 0].to_numpy(dtype=object, copy=True)
    for column in identifiers.columns[1:]:
        if column.removesuffix(ANNOTATED_SUFFIX) in _SYMBOL_COLUMNS:
            names = np.where(is_ensembl_id(names) & identifiers[column].notna(), identifiers[column], names)
    return names


def trim_gene_name(name: object) -> str:
    """Remove whitespace, a genome prefix and a version suffix from a gene name."""
    text = str(name).strip()
    if "_" not in text and "." not in text and "-" not in text:
        return text
    return _SUFFIX.sub(r"\1\2\3", GENOME_PREFIX.sub("", text))


def list_gene_identifiers(
    genes: GeneIdentifiers, normalize: Callable[[object], str] = trim_gene_name, *, aliases: bool = False
) -> pd.DataFrame:
    """Return a row per identifier: the `gene` index, the normalized `name` and the `priority` of its column."""
    columns = []
    for name, column in _as_identifier_table(genes).items():
        if not str(name).startswith(ALIAS_COLUMN):
            columns.append(column.dropna())
        elif aliases:
            columns.append(column.dropna().map(lambda text: text.split(ALIAS_SEPARATOR)).explode())
    return pd.DataFrame(
        {
            "gene": np.concatenate([column.index for column in columns]).astype(np.int64),
            "name": pd.Series([normalize(name) for column in columns for name in column.tolist()], dtype=object),
            "priority": np.repeat(np.arange(len(columns)), [len(column) for column in columns]),
        }
    )


def find_gene_pairs(query: GeneIdentifiers, available: GeneIdentifiers) -> pd.DataFrame:
    """Return the best matches of each query gene, as rows of `query` index, `available` index and match `rank`.

    In ascending rank, names match exactly; after `trim_gene_name`; ignoring letter case; or through an alias. At
    each of these levels, earlier columns rank first. A query gene has several rows if its best matches are tied.
    """
    query, available = _as_identifier_table(query), _as_identifier_table(available)
    n_ranks = query.shape[1] + available.shape[1]
    levels: list[tuple[Callable[[object], str], bool]]  # the normalization, and whether aliases count
    levels = [(str, False), (trim_gene_name, False), (_fold_gene_name, False)]
    if any(str(name).startswith(ALIAS_COLUMN) for name in (*query.columns, *available.columns)):
        levels.append((_fold_gene_name, True))
    matches, unmatched = [], np.arange(len(query))
    for level, (normalize, aliases) in enumerate(levels):
        left = list_gene_identifiers(query.take(unmatched), normalize, aliases=aliases)
        merged = left.merge(list_gene_identifiers(available, normalize, aliases=aliases), on="name")
        rank = level * n_ranks + merged["priority_x"] + merged["priority_y"]
        pairs = pd.DataFrame({"query": unmatched[merged["gene_x"]], "available": merged["gene_y"], "rank": rank})
        matches.append(pairs[rank == rank.groupby(pairs["query"]).transform("min")].drop_duplicates())
        if len(unmatched := np.setdiff1d(unmatched, pairs["query"])) == 0:
            break
    return pd.concat(matches, ignore_index=True)


def find_genes(query: GeneIdentifiers, available: GeneIdentifiers) -> Array:
    """Return the index in `available` of each query gene, or -1 if it has no match or an ambiguous one.

    Identical sequences match one to one, even if they contain duplicates.
    """
    return _find_unique_matches(_as_identifier_table(query), _as_identifier_table(available))[0]


def find_genes_in_order(selected: Array, available: pd.Index) -> Array:
    """Match `selected`, a subsequence of `available`, pairing duplicate names in order."""
    indices = find_genes(selected, available)
    ambiguous = []
    for name in set(selected[indices < 0]) & set(available):
        selected_indices, available_indices = np.flatnonzero(selected == name), np.flatnonzero(available == name)
        if len(selected_indices) == len(available_indices):
            indices[selected_indices] = available_indices
        else:
            ambiguous.append(name)
    if ambiguous:
        warn_user(
            f"Genes whose names are repeated get 0 in .varm: {format_items(sorted(ambiguous))}. Make the names unique."
        )
    return indices


def match_genes(
    query: GeneIdentifiers,
    available: GeneIdentifiers,
    *,
    source: str,
    min_fraction: float = 0.5,
    min_genes: int = 1,
    obs_names: Iterable[str] = (),
    transposed_hint: str = "genes must be in the columns",
) -> Array:
    """Match the genes of a model or reference one to one, and raise `InputError` if too few match.

    `source` names the query in messages. `obs_names` are the observations of either side, to detect a transposed table.
    """
    query, available = _as_identifier_table(query), _as_identifier_table(available)
    indices, ranks, is_ambiguous = _find_unique_matches(query, available)
    # Of several query genes with the same match, only a unique best one keeps it.
    is_best = ranks == pd.Series(ranks).groupby(indices).transform("min").to_numpy()
    indices[~is_best] = -1
    is_ambiguous |= pd.Index(indices).duplicated(keep=False) & (indices >= 0)
    indices[is_ambiguous] = -1
    query_names, available_names = query.iloc[:, 0], available.iloc[:, 0]
    n_matched = np.count_nonzero(indices >= 0)
    if n_matched < max(min_genes, min_fraction * len(query)):
        names = pd.Index(list(obs_names), dtype=object)
        if max(names.isin(query_names).sum(), names.isin(available_names).sum()) > max(n_matched, 1):
            hint = f"One table seems to be transposed: {transposed_hint}, so pass its .T."
        elif is_ambiguous.any():
            hint = f"{is_ambiguous.sum():,} names are repeated: call .var_names_make_unique() on both."
        else:
            hint = MATCHING_HINT
        raise InputError(
            f"Only {n_matched:,} of the {len(query):,} genes of {source} match the data. Unmatched there: "
            f"{format_items(query_names[indices < 0], 4)}. In the data: {format_items(available_names, 4)}. {hint}"
        )
    if is_ambiguous.any():
        warn_user(
            f"Skipped genes whose names are repeated: {format_items(query_names[is_ambiguous])}. Make them unique."
        )
    logger.info("%d of the %d genes of %s are in the data.", n_matched, len(query), source)
    return indices


def _find_unique_matches(query: pd.DataFrame, available: pd.DataFrame) -> tuple[Array, Array, Array]:
    """Return each query gene's index in `available` or -1, the rank of that match, and whether it is ambiguous."""
    ranks, is_ambiguous = np.zeros(len(query), dtype=np.int64), np.zeros(len(query), dtype=bool)
    if query.iloc[:, 0].equals(available.iloc[:, 0]):
        return np.arange(len(query)), ranks, is_ambiguous
    pairs, indices = find_gene_pairs(query, available), np.full(len(query), -1)
    if (is_tied := pairs["query"].duplicated(keep=False)).any():
        # Among the paralogs of an ortholog, prefer the one with the same symbol: ENO1 is Eno1 rather than Eno1b.
        tied = pairs[is_tied]
        sides = query.take(tied["query"]), available.take(tied["available"])
        symbols = [[_fold_gene_name(name) for name in get_display_names(side)] for side in sides]
        is_same = pd.Series(np.equal(*np.array(symbols, dtype=object)), tied.index)
        pairs = pairs.drop(tied.index[~is_same & is_same.groupby(tied["query"]).transform("any")])
    indices[pairs["query"]], ranks[pairs["query"]] = pairs["available"], pairs["rank"]
    is_ambiguous[pairs["query"]] = pairs["query"].duplicated(keep=False)
    return np.where(is_ambiguous, -1, indices), ranks, is_ambiguous


def _as_identifier_table(genes: GeneIdentifiers) -> pd.DataFrame:
    if isinstance(genes, pd.DataFrame):
        return genes.reset_index(drop=True).astype(object)
    return pd.DataFrame({"name": pd.Series(list(genes), dtype=object)})


def _fold_gene_name(name: object) -> str:
    return trim_gene_name(name).upper()
