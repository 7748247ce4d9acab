"""Renaming of components."""

from collections import Counter
from collections.abc import Mapping, Sequence

import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._errors import InputError
from cytostate._messages import format_items
from cytostate._methods.enrichment.overlap import MIN_OVERLAP
from cytostate._results.components import Components, read_components
from cytostate._results.store import (
    EXCLUDED,
    UNCOMMITTED,
    read_result,
)

from .enrich import select_best_gene_sets
from .name_propagation import rename_components


@public_function
def rename(
    data: Data,
    key: str,
    names: Sequence[str] | Mapping[str, str] | None = None,
    *,
    enrich_key: str | None = None,
    max_fdr: float = 0.05,
    min_overlap: float = MIN_OVERLAP,
    mod: str | None = None,
    copy: bool = False,
) -> "Data | None":
    """Rename components, manually or after their enriched gene sets. Derived tables, labels and plots are updated.

    Parameters
    ----------
    names
        A name for every component, or ``{old: new}`` for some. `None` takes each component's most significant gene
        set from :func:`~cytostate.tl.enrich` among those that pass `max_fdr` and `min_overlap`. A component without
        such a set keeps its name, as does a baseline program. A repeated name gets a number.
    enrich_key
        The enrichment result to take names from. By default, `"<key>_enrich"`.
    max_fdr
        The largest false discovery rate of a set.
    min_overlap
        The smallest overlap coefficient of a set with the top genes, adjusted for chance. They must also share 10
        genes, or half of the shorter list. 0 disables both conditions.

    Returns
    -------
    `None`, or the copy. It changes `.uns[key]["names"]`, and the names in all results derived from this one.

    Examples
    --------
    >>> import cytostate as cs
    >>> cells = cs.datasets.pbmc()
    >>> cs.tl.titan(cells, 3)
    >>> cs.tl.rename(cells, "titan", {"Topic_2": "T/NK"})
    >>> list(cs.get.weights(cells, "titan"))
    ['Topic_1', 'T/NK', 'Topic_3']
    """
    container = Container(data, mod)
    result = read_components(container, key)
    if names is None:
        if not 0 <= min_overlap <= 1:
            raise InputError(f"min_overlap must be a fraction between 0 and 1; got {min_overlap!r}.")
        enrichment = read_result(container, enrich_key or f"{key}_enrich", "enrich", made_by="cs.tl.enrich")
        names = _choose_gene_set_names(select_best_gene_sets(enrichment, max_fdr, min_overlap), result)
    new_names = _resolve_names(result, names)
    if repeated := [name for name, count in Counter([*new_names, UNCOMMITTED, EXCLUDED]).items() if count > 1]:
        raise InputError(
            f"Component names must be unique and differ from {UNCOMMITTED!r} and {EXCLUDED!r}; "
            f"change {format_items(repeated)}."
        )
    target = rename_components(container, key, dict(zip(result.names, new_names, strict=True)), copy)
    return target.data if copy else None


def _resolve_names(result: Components, names: Sequence[str] | Mapping[str, str]) -> list[str]:
    if isinstance(names, Mapping):
        changed = {result.get_index(old): str(name) for old, name in names.items()}
        return [changed.get(i, name) for i, name in enumerate(result.names)]
    if isinstance(names, str) or len(names) != len(result.names):
        raise InputError(
            f"Pass a list of {len(result.names)} names, one for each component, or a dict {{old: new_name}}."
        )
    return [str(name) for name in names]


def _choose_gene_set_names(best_sets: pd.DataFrame, result: Components) -> dict[str, str]:
    baseline = [result.names[i] for i in result.baseline]
    best_sets = best_sets[best_sets["is_strong"] & ~best_sets["component"].isin(baseline)]
    name_counts = Counter(set(result.names) - set(best_sets["component"]))
    names = {}
    for component, gene_set in zip(best_sets["component"], best_sets["gene_set"], strict=True):
        name_counts[gene_set] += 1
        names[component] = gene_set if name_counts[gene_set] == 1 else f"{gene_set} ({name_counts[gene_set]})"
    return names
