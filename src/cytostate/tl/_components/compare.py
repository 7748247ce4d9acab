"""Matching of components between results."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations_with_replacement, permutations
from typing import Any, Literal

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, align_by_name
from cytostate._data.gene_names import match_genes
from cytostate._errors import InputError, InputTypeError
from cytostate._numerics.blocks import Array
from cytostate._numerics.matching import compute_top_overlap, correlate_columns, group_similar
from cytostate._results.components import Components, read_components, require_genes
from cytostate._results.store import expand_to_all_obs
from cytostate._validation import check_choice, check_count

_THRESHOLDS = {"cosine": 0.4, "overlap": 0.3, "correlation": 0.5}
_MIN_SHARED = 10


@dataclass(frozen=True)
class Comparison:
    """The result of :func:`~cytostate.tl.compare`."""

    metric: str
    """How similarity was measured."""
    similarity: pd.DataFrame
    """All components against all, indexed both ways by (`label`, `component`)."""
    matches: pd.DataFrame
    """Each component's most similar one in every other result, with `label`, `component`, `other_label`,
    `other_component`, `similarity`, `mutual` (each is the other's best) and `n_shared` genes or cells."""
    groups: pd.DataFrame
    """Each `label` and `component`, with its `group` (0 recurs most) and the `n_results` that share the group."""


@public_function
def compare(
    results: Mapping[str, tuple[Any, ...]],
    *,
    metric: Literal["cosine", "overlap", "correlation"] = "cosine",
    n_genes: int = 50,
    threshold: float | None = None,
    gene_symbols: str | None = None,
) -> Comparison:
    """Match components across samples, datasets, modalities and methods, and group those that recur.

    Parameters
    ----------
    results
        ``{label: (data, key)}``, or ``(mdata, key, modality)`` for a MuData.
    metric
        `"cosine"` of the gene scores, or `"overlap"` (the fraction) of the top genes, both over the genes that two
        models share; or `"correlation"` of the weights over the cells that two results share, matched by name.
    n_genes
        How many top genes `"overlap"` takes.
    threshold
        Components are grouped, by average linkage, down to this similarity. The default is 0.4 for `"cosine"`, 0.3
        for `"overlap"` and 0.5 for `"correlation"`.
    gene_symbols
        A column of `.var` to match genes on, in the objects that have it.

    Returns
    -------
    A :class:`Comparison`. Nothing is stored, since it belongs to no one object.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> one, two = cells[::2].copy(), cells[1::2].copy()
    >>> cs.tl.titan(one, 4)
    >>> cs.tl.titan(two, 4)
    >>> cs.tl.compare({"one": (one, "titan"), "two": (two, "titan")}).similarity.loc["one", "two"].shape
    (4, 4)
    """
    check_choice("metric", metric, list(_THRESHOLDS))
    check_count("n_genes", n_genes)
    if (
        not isinstance(results, Mapping)
        or not results
        or not all(isinstance(v, tuple | list) for v in results.values())
    ):
        raise InputTypeError("Pass the results as {label: (data, key), ...}.")
    components, tables = {}, {}
    for label, (data, key, *mod) in results.items():
        container = Container(data, *mod)
        components[label] = read_components(container, key)
        tables[label] = _read_profiles(container, key, components[label], metric, gene_symbols)
    index = pd.MultiIndex.from_tuples(
        [(label, name) for label, result in components.items() for name in result.names], names=["label", "component"]
    )
    blocks, n_shared = {}, {}
    for a, b in combinations_with_replacement(results, 2):
        first, second = (_align_cells if metric == "correlation" else _align_genes)(tables[a], tables[b], a, b)
        if metric == "overlap":
            blocks[a, b] = compute_top_overlap(first, second, n_genes)
        else:
            blocks[a, b] = correlate_columns(first, second, center=metric == "correlation")
        blocks[b, a] = blocks[a, b].T
        n_shared[a, b] = n_shared[b, a] = len(first)
    similarity = np.block([[blocks[a, b] for b in results] for a in results])
    groups = _cluster_components(index, similarity, _THRESHOLDS[metric] if threshold is None else threshold)
    return Comparison(
        metric, pd.DataFrame(similarity, index, index), _find_best_matches(components, blocks, n_shared), groups
    )


def _read_profiles(
    container: Container, key: str, result: Components, metric: str, gene_symbols: str | None
) -> pd.DataFrame:
    if metric == "correlation":
        return pd.DataFrame(expand_to_all_obs(result.weights, result.mask), index=container.adata.obs_names)
    column = gene_symbols if gene_symbols in container.adata.var.columns else None
    identifiers = container.look_up_gene_identifiers(require_genes(result, key).genes, column)
    return pd.DataFrame(result.scores, index=pd.MultiIndex.from_frame(identifiers))


def _align_genes(first: pd.DataFrame, second: pd.DataFrame, label: str, _other_label: str) -> tuple[Array, Array]:
    query_genes, available = first.index.to_frame(index=False), second.index.to_frame(index=False)
    min_genes = min(_MIN_SHARED, len(first), len(second))
    try:
        indices = match_genes(query_genes, available, source=repr(label), min_fraction=0, min_genes=min_genes)
    except ValueError as error:
        raise InputError(f"{error} To compare modalities of the same cells, pass metric='correlation'.") from None
    return first.to_numpy()[indices >= 0], second.to_numpy()[indices[indices >= 0]]


def _align_cells(first: pd.DataFrame, second: pd.DataFrame, label: str, other_label: str) -> tuple[Array, Array]:
    a, b = first.to_numpy(), align_by_name(second, first.index, f"The cells of {other_label!r}").to_numpy()
    shared = ~np.isnan(a[:, 0] + b[:, 0])
    if shared.sum() < min(_MIN_SHARED, len(first), len(second)):
        raise InputError(
            f"{label!r} and {other_label!r} share only {shared.sum()} cells by name. "
            "To compare results on different cells, pass metric='cosine' or 'overlap'."
        )
    return a[shared], b[shared]


def _find_best_matches(
    components: Mapping[str, Components],
    blocks: Mapping[tuple[str, str], Array],
    n_shared: Mapping[tuple[str, str], int],
) -> pd.DataFrame:
    rows = [
        (
            a,
            components[a].names[i],
            b,
            components[b].names[j],
            blocks[a, b][i, j],
            blocks[b, a][j].argmax() == i,
            n_shared[a, b],
        )
        for a, b in permutations(components, 2)
        for i, j in enumerate(blocks[a, b].argmax(axis=1))
    ]
    columns = ["label", "component", "other_label", "other_component", "similarity", "mutual", "n_shared"]
    return pd.DataFrame(rows, columns=columns)


def _cluster_components(index: pd.MultiIndex, similarity: Array, threshold: float) -> pd.DataFrame:
    table = index.to_frame(index=False).assign(group=group_similar(similarity, threshold))
    table["n_results"] = table.groupby("group")["label"].transform("nunique")
    table = table.sort_values(["n_results", "group"], ascending=[False, True], kind="stable", ignore_index=True)
    return table.assign(group=pd.factorize(table["group"])[0])
