"""Merging and dropping of the components of any result."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from cytostate._api import public_function
from cytostate._data.container import Container, Data
from cytostate._errors import InputError, InputTypeError
from cytostate._messages import format_items
from cytostate._methods.topics.scores import compute_cell_scores
from cytostate._numerics.blocks import Array
from cytostate._results.components import Components, build_component_fields, list_component_fields, read_components
from cytostate._results.keys import get_error_key, get_score_key, get_theta_key
from cytostate._results.projection import Projection, Query
from cytostate._results.serialization import serialize_params
from cytostate._results.store import EXCLUDED, UNCOMMITTED, Fields, Writer, expand_to_all_obs, read_result

_SCOPE_COLUMNS = ["scope", "context_key", "context_value"]


@public_function
def merge_components(
    data: Data,
    key: str,
    groups: Mapping[str, Sequence[str]] | None = None,
    *,
    drop: str | Sequence[str] | None = None,
    mod: str | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> "Data | None":
    """Merge or drop components, such as T-cell subsets or redundant topics, and store them as a result of its own.

    A group's weight is the sum of its members' weights; topics are summed as proportions and then z-scored again. Its
    loadings and gene scores are the members' mean, weighted by their mean weights. :func:`project` on the new result
    projects onto the original model, and merges in the same way.

    Parameters
    ----------
    groups
        The components to sum under each new name, as in ``{"T": ["CD4 T", "CD8 T"]}``. A group takes the position of
        its first member. Components that are not listed stay as they are.
    drop
        Components to leave out. Proportions are then rescaled to sum to 1.
    key_added
        The name under which to store the result. By default, `"<key>_merge_components"`.

    Returns
    -------
    `None`, or the changed copy. It sets the fields of a component result, and these if the original has them:

    `.obs["<key_added>"]`
        Each observation's dominant component.
    `.obsm["<key_added>_lower"]`, `.obsm["<key_added>_upper"]`
        The sums of the members' bounds. They are conservative, since the errors of related components partly cancel.
    `.obs["<key_added>_error"]`, `.obsm["<key_added>_theta"]`
        The original's reconstruction error, and the merged topic proportions.

    Examples
    --------
    >>> import cytostate as cs
    >>> bulk, cells = cs.datasets.bulk_mixtures()
    >>> cs.tl.xdec(bulk, reference=cells, reference_key="cell_type")
    >>> cs.tl.merge_components(bulk, "xdec", {"immune": ["Type_2", "Type_3"]}, drop="Type_4", key_added="merged")
    >>> list(cs.get.weights(bulk, "merged"))
    ['Type_1', 'immune']
    """
    params = serialize_params(locals())
    container = Container(data, mod)
    source, entry = read_components(container, key), read_result(container, key)
    key_added = f"{key}_merge_components" if key_added is None else key_added
    output_fields = list_component_fields(key_added)
    writer = Writer(container, key_added, "merge_components", copy=copy, output_fields=output_fields, parents=key)
    names, membership = _build_membership(source, groups, drop)
    adata, paths = container.adata, set(entry["fields"])

    def read_obsm(name: str) -> Array | None:
        return np.asarray(adata.obsm[name])[source.mask] if f"obsm/{name}" in paths and name in adata.obsm else None

    theta = read_obsm(get_theta_key(key))
    weights, merged_theta = _merge_weights(source, source.weights, theta, membership)
    is_signed = theta is None and source.weights_kind not in ("simplex", "usage")
    mean_weights = (
        np.ones(len(source.names)) if is_signed else (source.weights if theta is None else theta).mean(axis=0)
    )
    averaging = membership * (mean_weights[:, None] + 1e-12)
    averaging /= averaging.sum(axis=0)
    is_baseline = np.isin(np.arange(len(source.names)), source.baseline)
    result = replace(
        source,
        names=names,
        weights=weights,
        loadings=source.loadings @ averaging,
        scores=source.scores @ averaging,
        model=_build_model(source, entry["method"], membership, averaging),
        baseline=np.flatnonzero(~is_baseline @ membership == 0).tolist(),
    )
    scope_tables, scope_model = _merge_scopes(entry, names, membership)
    result = replace(result, model={**result.model, **scope_model})
    fields = build_component_fields(container, key_added, result)
    fields.uns |= scope_tables
    for old, new in [(key, key_added), (get_score_key(key), get_score_key(key_added))]:
        if old in adata.varm:  # the model's gene names may be those of a column of .var
            fields.varm[new] = (np.asarray(adata.varm[old]) @ averaging).astype(np.float32)
    if merged_theta is not None:
        fields.obsm[get_theta_key(key_added)] = expand_to_all_obs(merged_theta, source.mask)
    for side in ("lower", "upper"):
        if (bound := read_obsm(f"{key}_{side}")) is not None:
            totals = np.maximum((source.weights @ membership).sum(axis=1, keepdims=True), 1e-12)
            fields.obsm[f"{key_added}_{side}"] = expand_to_all_obs(
                np.minimum(bound @ membership / totals, 1), source.mask
            )
    if f"obs/{key}" in paths:
        fields.obs[key_added] = result.assign_labels(entry.get("assign_threshold"))
    if f"obs/{get_error_key(key)}" in paths and container.has_column(get_error_key(key)):
        fields.obs[get_error_key(key_added)] = container.get_column(get_error_key(key)).to_numpy(copy=True)
    fields.uns |= {name: entry[name] for name in ("interval_kind", "error_kind") if name in entry}
    return writer.write(fields, params)


def restore_source(merged: Components) -> tuple[str, Components]:
    """Return the method and the components of the fit that `merged` comes from, without weights."""
    model, header = merged.model["source"], merged.model["source_header"]
    genes, loadings, scores = np.asarray(model["genes"], dtype=object), model["loadings"], model["scores"]
    names, baseline = header["names"].tolist(), header["baseline"].tolist()
    empty = np.empty(0)
    return header["method"], Components(names, header["kind"], empty, empty, genes, loadings, scores, model, baseline)


def merge_projection(query: Query, merged: Components, source: Components, projection: Projection) -> Projection:
    """Merge a `projection` onto `source` as `merged` was merged."""
    theta, extra = projection.extra.obsm.get(get_theta_key(query.key)), Fields()
    theta = None if theta is None else theta[query.mask]
    weights, theta = _merge_weights(source, projection.weights, theta, np.asarray(merged.model["membership"]))
    if theta is not None:
        extra.obsm[get_theta_key(query.key)] = expand_to_all_obs(theta, query.mask)
    if query.key in projection.extra.obs:
        extra.obs[query.key] = replace(merged, weights=weights, mask=query.mask).assign_labels()
    return replace(projection, weights=weights, extra=extra)


def _build_membership(
    source: Components, groups: Mapping[str, Sequence[str]] | None, drop: str | Sequence[str] | None
) -> tuple[list[str], Array]:
    """Return the new names, and the matrix (n_old, n_new) that has 1 where an old component is part of a new one."""
    if not isinstance(groups, Mapping | None):
        raise InputTypeError(
            f"groups must map each new name to its components, as in {{'T': ['CD4', 'CD8']}}; got {groups!r}."
        )

    def find_indices(components: Any) -> list[int]:
        return [source.get_index(item) for item in ([components] if isinstance(components, str | int) else components)]

    members = [(str(name), find_indices(components)) for name, components in (groups or {}).items()]
    counts = Counter([*find_indices(() if drop is None else drop), *(i for _, indices in members for i in indices)])
    if empty := [name for name, indices in members if not indices]:
        raise InputError(f"The groups {format_items(empty)} have no components. List their members, or remove them.")
    if repeated := [source.names[i] for i, count in counts.items() if count > 1]:
        raise InputError(f"{format_items(repeated)} are listed more than once in groups and drop. List each once.")
    members += [(name, [i]) for i, name in enumerate(source.names) if i not in counts]
    members.sort(key=lambda member: min(member[1]))
    names = [name for name, _ in members]
    if clashes := [name for name, count in Counter([*names, UNCOMMITTED, EXCLUDED]).items() if count > 1]:
        raise InputError(f"The names {format_items(clashes)} are taken. Name the groups differently.")
    if len(names) < 2:
        raise InputError(f"A result needs at least 2 components, but groups and drop leave {len(names)}.")
    return names, np.column_stack([np.isin(np.arange(len(source.names)), indices) for _, indices in members]) * 1.0


def _merge_weights(
    source: Components, weights: Array, theta: Array | None, membership: Array
) -> tuple[Array, Array | None]:
    """Return the merged `weights` and topic proportions `theta`. A sample with only dropped components gets NaN."""
    if theta is None and source.weights_kind != "simplex":
        return weights @ membership, None
    sums = (weights if theta is None else theta) @ membership
    totals = sums.sum(axis=1, keepdims=True)
    proportions = sums / np.where(totals > 0, totals, np.nan)
    return (proportions, None) if theta is None else (compute_cell_scores(proportions), proportions)


def _build_model(source: Components, method: str, membership: Array, averaging: Array) -> dict[str, Any]:
    """Return the model of a merged result. It holds the model of the original fit, however often that was merged."""
    if "source" in source.model:
        model = {name: source.model[name] for name in ("source", "source_header")}
        model["membership"] = source.model["membership"] @ membership
    else:
        baseline = np.asarray(source.baseline, dtype=np.int64)
        header = {"method": method, "names": list(source.names), "kind": source.weights_kind, "baseline": baseline}
        model = {"source": source.model, "source_header": header, "membership": membership}
    if "normalized" in source.model:
        model["normalized"] = source.model["normalized"]
    if "cell_sizes" in source.model:
        model["cell_sizes"] = source.model["cell_sizes"] @ averaging
    return model


def _merge_scopes(
    entry: Mapping[str, Any], names: list[str], membership: Array
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the entries of `.uns[key]` and of its model that `get_program_scope` reads, if the original has them.

    A group of programs from different scopes is active in the data sets of any of them.
    """
    if "programs" not in entry:
        return {}, {}
    scopes = entry["programs"][_SCOPE_COLUMNS].astype(object)
    rows = []
    for is_member in membership.T > 0:
        distinct = scopes[is_member].drop_duplicates()
        scope = "shared" if (distinct["scope"] == "shared").any() else "partial"
        rows.append(distinct.iloc[0].to_dict() if len(distinct) == 1 else {"scope": scope})
    programs = pd.DataFrame(rows, columns=_SCOPE_COLUMNS).assign(component=names)
    datasets = entry["presence"][["dataset"]].drop_duplicates(ignore_index=True)
    model = {"dataset_keys": entry["model"]["dataset_keys"], "reach": entry["model"]["reach"] @ membership > 0}
    return {"programs": programs, "presence": datasets}, model
