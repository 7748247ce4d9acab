"""Gene rankings from component results and from tables of per-gene tests, for `tl.enrich`."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cytostate._data.container import Container
from cytostate._errors import InputError
from cytostate._numerics.blocks import Array
from cytostate._numerics.matching import find_top_rows
from cytostate._results.components import is_components, read_components, require_genes
from cytostate._results.store import read_result

_MARKER_FDR = 0.05
_STATISTIC_COLUMNS = ("score", "effect", "rho")  # positive for an up-regulated gene


@dataclass(frozen=True)
class GeneRankings:
    """The ranked features of each component or group."""

    names: list[str]
    features: Array  # (n_features,)
    statistics: Array | None  # (n_features, n_names); None for a table without a signed statistic
    top_features: list[Array]  # for each name, indices into `features`
    is_component_result: bool


def read_gene_rankings(container: Container, key: str, n_top: int) -> GeneRankings:
    """Read the rankings of the result `key`, with at most `n_top` top features for each."""
    entry = read_result(container, key)
    table = entry.get("table")
    if entry["method"] == "markers" and "gene" not in entry["table"]:
        raise InputError(f"{key!r} tests scores, not genes. Run cs.tl.markers without key= for gene markers.")
    if is_components(entry) or table is None or not {"gene", "pvalue"} <= set(table.columns):
        result = require_genes(read_components(container, key), key)
        # A program may have fewer than `n_top` genes; the others tie at zero.
        ranked = zip(find_top_rows(result.scores, n_top).T, result.scores.T, strict=True)
        top_features = [top[scores[top] > 0] for top, scores in ranked]
        return GeneRankings(list(result.names), result.genes, result.scores, top_features, True)

    feature_codes, features = pd.factorize(table["gene"].to_numpy(dtype=object))
    group_codes, names = pd.factorize(get_table_groups(table, key).to_numpy(dtype=object))
    statistics = None
    if column := next((name for name in _STATISTIC_COLUMNS if name in table.columns), None):
        statistics = np.zeros((len(features), len(names)))
        statistics[feature_codes, group_codes] = table[column].fillna(0)
    order = np.argsort(table["pvalue"].to_numpy(), kind="stable")
    order = order[is_upregulated(table)[order]]
    top_features = [feature_codes[order[group_codes[order] == code]][:n_top] for code in range(len(names))]
    return GeneRankings(names.tolist(), features, statistics, top_features, False)


def get_table_groups(table: pd.DataFrame, key: str) -> pd.Series:
    """Return the group or component of each row of a table of tests; `key` if it has no groups."""
    return table.get("group", table.get("component", pd.Series(key, table.index, name="group"))).astype(str)


def is_upregulated(table: pd.DataFrame) -> Array:
    """Return the mask of the rows of a table of tests that are significant in the positive direction."""
    is_significant = table.get("marker", table.get("coexpressed", table["fdr"] <= _MARKER_FDR))
    return (is_significant & (table.filter(_STATISTIC_COLUMNS) > 0).all(axis=1)).to_numpy(dtype=bool)
